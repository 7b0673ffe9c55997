//! The instance profile of a class. For a class with a `role`, berth creates one under a path of that class.

use aws_sdk_iam::{Client, types::InstanceProfile};
use berth_api::node_class::EC2NodeClassSpec;
use berth_config::AwsConfig;
use sha2::{Digest, Sha256};

use crate::{CallError, Error, clients::Clients};

const NOT_FOUND: &str = "NoSuchEntity";

/// IAM is global, so the path has the region.
fn build_path(clients: &Clients, class_name: &str, settings: &AwsConfig) -> String {
    format!("/berth/{}/{}/{class_name}/", clients.region, settings.cluster_name)
}

/// A role may be given with its path.
fn get_role_name(spec: &EC2NodeClassSpec) -> Option<&str> {
    spec.role.as_ref()?.rsplit('/').next()
}

/// Each role has its own profile, so that running nodes keep their credentials when `role` changes.
pub fn get_name(clients: &Clients, class_name: &str, spec: &EC2NodeClassSpec, settings: &AwsConfig) -> String {
    spec.instance_profile.clone().unwrap_or_else(|| {
        let identity = build_path(clients, class_name, settings) + get_role_name(spec).unwrap_or_default();
        format!("berth-{}-{}", settings.cluster_name, hex::encode(&Sha256::digest(identity)[..8]))
    })
}

pub async fn find(clients: &Clients, name: &str) -> Result<Option<InstanceProfile>, CallError> {
    let request = Client::new(&clients.config).get_instance_profile().instance_profile_name(name);
    match clients.call("iam:GetInstanceProfile", request.send()).await {
        Err(error) if error.code == NOT_FOUND => Ok(None),
        response => Ok(response?.instance_profile),
    }
}

/// Creates the profile for `spec.role` unless it exists, or checks that `spec.instanceProfile` exists. Returns whether it has changed IAM.
pub async fn ensure(
    clients: &Clients,
    class_name: &str,
    spec: &EC2NodeClassSpec,
    settings: &AwsConfig,
) -> Result<bool, Error> {
    let name = get_name(clients, class_name, spec, settings);
    let found = find(clients, &name).await;
    let Some(role) = get_role_name(spec) else {
        // A failed call is ignored, since a private cluster may not reach IAM.
        return match found {
            Ok(None) => {
                Err(Error::setting("spec.instanceProfile", format_args!("IAM has no instance profile {name:?}")))
            }
            _ => Ok(false),
        };
    };
    let (iam, found) = (Client::new(&clients.config), found?);
    if found.is_none() {
        let request =
            iam.create_instance_profile().instance_profile_name(&name).path(build_path(clients, class_name, settings));
        ignore_code(clients.call("iam:CreateInstanceProfile", request.send()).await, "EntityAlreadyExists")?;
    }
    let lacks_role = found.is_none_or(|profile| profile.roles.is_empty());
    if lacks_role {
        let request = iam.add_role_to_instance_profile().instance_profile_name(&name).role_name(role);
        // A profile holds one role, so this code means that a retried call has added it.
        let result = ignore_code(clients.call("iam:AddRoleToInstanceProfile", request.send()).await, "LimitExceeded");
        result.map_err(|error| {
            error.map_code_to_setting(NOT_FOUND, "spec.role", format_args!("IAM has no role {role:?}"))
        })?;
    }
    Ok(lacks_role)
}

/// Deletes the profiles that berth has created for the class `class_name`.
pub async fn delete_all(clients: &Clients, class_name: &str, settings: &AwsConfig) -> Result<(), CallError> {
    let iam = Client::new(&clients.config);
    let request = iam.list_instance_profiles().path_prefix(build_path(clients, class_name, settings));
    for profile in
        clients.call("iam:ListInstanceProfiles", request.into_paginator().items().send().try_collect()).await?
    {
        let name = &profile.instance_profile_name;
        for role in &profile.roles {
            let request =
                iam.remove_role_from_instance_profile().instance_profile_name(name).role_name(&role.role_name);
            ignore_code(clients.call("iam:RemoveRoleFromInstanceProfile", request.send()).await, NOT_FOUND)?;
        }
        let request = iam.delete_instance_profile().instance_profile_name(name);
        ignore_code(clients.call("iam:DeleteInstanceProfile", request.send()).await, NOT_FOUND)?;
    }
    Ok(())
}

fn ignore_code<T>(result: Result<T, CallError>, code: &str) -> Result<(), CallError> {
    match result {
        Err(error) if error.code != code => Err(error),
        _ => Ok(()),
    }
}
