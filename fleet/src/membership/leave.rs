//! `berth fleet leave`.

use std::time::Duration;

use berth_api::fleet::{Cluster, ScheduleGroup};
use futures::future::LocalBoxFuture;
use itertools::Itertools;
use k8s_openapi::api::{
    core::v1::{Secret, ServiceAccount},
    rbac::v1::{ClusterRole, ClusterRoleBinding},
};
use kube::{
    Api, Client, Resource,
    api::{DeleteParams, Patch, PatchParams},
};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use super::{fetch_credentials, set_leaving};
use crate::{
    client::{CONTROLLER_NAME, NAMESPACE},
    credentials::{MemberCredentials, SharedToken},
    error::{FleetError, wrap_error},
    rbac::LEGACY_KINDS_ROLE,
    status::fetch_status,
    write_queue::TaskError,
};

const REVOKE_TIMEOUT: Duration = Duration::from_secs(15);
const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(500);

pub struct LeaveOptions {
    pub name: String,
    /// How long to wait for its groups to be relocated. `None` skips the drain and leaves them running.
    pub drain_timeout: Option<Duration>,
}

/// Drains a member, deletes its Cluster and credentials, and revokes the hub's service account there. Returns a warning
/// if the account could not be revoked.
pub fn remove_member(
    hub: Client,
    LeaveOptions { name, drain_timeout }: LeaveOptions,
) -> LocalBoxFuture<'static, Result<Option<String>, FleetError>> {
    Box::pin(async move {
        let clusters = Api::<Cluster>::all(hub.clone());
        if clusters.get_opt(&name).await.map_err(wrap_error("read the hub"))?.is_none() {
            return Err(FleetError::FailedPrecondition(format!("no cluster has joined as {name}")));
        }
        if let Some(drain_timeout) = drain_timeout {
            set_leaving(&clusters, &name, true).await?;
            wait_until_drained(&hub, &name, Instant::now() + drain_timeout).await?;
        }
        let secrets = Api::<Secret>::namespaced(hub.clone(), NAMESPACE);
        let secret_name = MemberCredentials::format_secret_name(&name);
        let credentials = fetch_credentials(&hub, &name).await?;
        clusters.delete_opt(&name, &Default::default()).await.map_err(wrap_error("delete the Cluster"))?;
        let revocation = match credentials {
            Some(credentials) => {
                timeout(REVOKE_TIMEOUT, revoke_service_account(&credentials)).await.unwrap_or(Err("timed out".into()))
            }
            None => Err("the hub has no credentials for it".into()),
        };
        secrets.delete_opt(&secret_name, &Default::default()).await.map_err(wrap_error("delete the credentials"))?;
        let remedy =
            format!("delete its ServiceAccount, ClusterRoles and ClusterRoleBindings named {CONTROLLER_NAME}*");
        Ok(revocation.err().map(|error| format!("cannot revoke the hub's account on {name} ({error}): {remedy}")))
    })
}

async fn wait_until_drained(hub: &Client, cluster: &str, deadline: Instant) -> Result<(), FleetError> {
    loop {
        let mut groups = fetch_status(hub.clone()).await?.groups;
        groups.retain(|_, group| {
            group.placement.find_target(cluster).is_some() || group.leaving.iter().any(|previous| previous == cluster)
        });
        if groups.is_empty() {
            return Ok(());
        }
        if Instant::now() >= deadline {
            let format_group = |(name, group): (String, ScheduleGroup)| {
                format!("\n  {name}: {}", group.conditions.iter().map(|condition| &condition.message).join("; "))
            };
            return Err(FleetError::FailedPrecondition(format!(
                "{cluster} accepts no new groups, but still has these. Relocate them, leave with --force, or join again:{}",
                groups.into_iter().map(format_group).join("")
            )));
        }
        sleep(DRAIN_POLL_INTERVAL).await;
    }
}

/// The account loses its permissions when its main ClusterRole is deleted, so that role owns the remaining objects,
/// which the garbage collector then deletes.
async fn revoke_service_account(credentials: &MemberCredentials) -> Result<(), String> {
    let token = SharedToken::default();
    token.replace(&credentials.token);
    let member = credentials.build_client(token).await?;
    let requests = async {
        if credentials.schedule.is_none() {
            prepare_legacy_revocation(&member).await?;
        }
        Api::<ClusterRole>::all(member.clone()).delete(CONTROLLER_NAME, &DeleteParams::background()).await
    };
    requests.await.map(drop).map_err(|error| TaskError::from(error).0)
}

/// The objects of an account of version 0.1.0 have no owner.
async fn prepare_legacy_revocation(member: &Client) -> kube::Result<()> {
    let roles = Api::<ClusterRole>::all(member.clone());
    let bindings = Api::<ClusterRoleBinding>::all(member.clone());
    let accounts = Api::<ServiceAccount>::default_namespaced(member.clone());
    let owner = roles.get(CONTROLLER_NAME).await?.owner_ref(&());
    let set_owner = Patch::Merge(json!({"metadata": {"ownerReferences": [owner]}}));
    accounts.patch(CONTROLLER_NAME, &PatchParams::default(), &set_owner).await?;
    bindings.patch(CONTROLLER_NAME, &PatchParams::default(), &set_owner).await?;
    bindings.delete_opt(LEGACY_KINDS_ROLE, &DeleteParams::default()).await?;
    roles.delete_opt(LEGACY_KINDS_ROLE, &DeleteParams::default()).await.map(drop)
}
