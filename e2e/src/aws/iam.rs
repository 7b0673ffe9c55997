//! Roles and instance profiles.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    account::{ACCOUNT_ID, Account},
    wire::{ApiError, ApiResult, Parameters, fail},
};

const CREATION_DATE: &str = "2026-01-01T00:00:00Z";

#[derive(Clone, Debug)]
pub struct InstanceProfile {
    pub path: String,
    pub role: Option<String>,
    pub created_at: Timestamp,
}

impl Account {
    /// The roles that have an access entry: that of berth's stack, and that of Karpenter's.
    pub fn list_node_roles(&self) -> [String; 2] {
        [self.get_stack_name(), format!("KarpenterNodeRole-{}", self.config.cluster_name)]
    }
}

pub fn format_role_arn(name: &str) -> String {
    format!("arn:aws:iam::{ACCOUNT_ID}:role/{name}")
}

pub fn call(account: &mut Account, operation: &str, request: &Parameters) -> ApiResult {
    if operation == "ListInstanceProfiles" {
        let prefix = request.get_text("PathPrefix");
        let profiles = account.instance_profiles.iter().filter(|(_, profile)| profile.path.starts_with(prefix));
        let profiles: Value = profiles.map(|(name, profile)| describe_profile(name, profile)).collect();
        return Ok(json!({ "InstanceProfiles": profiles, "IsTruncated": false }));
    }
    let (name, role) = (request.get_required("InstanceProfileName")?, request.get_text("RoleName"));
    let has_role = account.list_node_roles().iter().any(|known| known == role);
    let profiles = &mut account.instance_profiles;
    if operation == "CreateInstanceProfile" {
        if profiles.contains_key(name) {
            return fail("EntityAlreadyExists", format!("Instance Profile {name} already exists."));
        }
        let profile =
            InstanceProfile { path: request.get_text("Path").into(), role: None, created_at: Timestamp::now() };
        profiles.insert(name.to_owned(), profile);
    }
    let missing = || ApiError { code: "NoSuchEntity", message: format!("Instance Profile {name} cannot be found.") };
    let profile = profiles.get_mut(name).ok_or_else(missing)?;
    match (operation, &profile.role) {
        ("CreateInstanceProfile" | "GetInstanceProfile", _) => {
            return Ok(json!({ "InstanceProfile": describe_profile(name, profile) }));
        }
        ("AddRoleToInstanceProfile" | "RemoveRoleFromInstanceProfile", _) if !has_role => {
            return fail("NoSuchEntity", format!("The role with name {role} cannot be found."));
        }
        ("AddRoleToInstanceProfile", Some(_)) => return fail("LimitExceeded", "An instance profile holds one role."),
        ("AddRoleToInstanceProfile", None) => profile.role = Some(role.to_owned()),
        ("RemoveRoleFromInstanceProfile", _) => profile.role = None,
        ("DeleteInstanceProfile", Some(_)) => return fail("DeleteConflict", "Remove the profile's role first."),
        ("DeleteInstanceProfile", None) => _ = profiles.remove(name),
        _ => return fail("InvalidAction", format!("iam:{operation} is not simulated.")),
    }
    Ok(json!({}))
}

fn describe_profile(name: &str, profile: &InstanceProfile) -> Value {
    let describe_role = |role: &String| json!({ "Path": "/", "RoleName": role, "RoleId": "role", "Arn": format_role_arn(role), "CreateDate": CREATION_DATE });
    json!({
        "Path": profile.path, "InstanceProfileName": name, "InstanceProfileId": "profile", "CreateDate": CREATION_DATE,
        "Arn": format!("arn:aws:iam::{ACCOUNT_ID}:instance-profile{}{name}", profile.path),
        "Roles": profile.role.iter().map(describe_role).collect::<Value>(),
    })
}
