//! Connects to one member, and probes it.

use std::{sync::Arc, time::Duration};

use futures::future;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, Client};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};
use tracing::{info, warn};

use crate::{
    client::{DEFAULT_SCALER_LEASE, get_lease_holder},
    context::ControllerContext,
    credentials::{MemberCredentials, SharedToken},
    discovery::ResourceKinds,
    state::{ConnectionState, MemberCache},
    write_queue::TaskError,
};

const PROBE_INTERVAL: Duration = Duration::from_secs(2);
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, PartialEq)]
struct ProbeResult {
    version: String,
    has_scaler: bool,
}

pub struct MemberConnection {
    pub context: Arc<ControllerContext>,
    pub cluster: String,
    /// As they were when the connection was made. `client` has the current token.
    pub credentials: MemberCredentials,
    pub client: Client,
    /// The name of the Lease of the scaler that last published a catalog.
    pub scaler_lease: Mutex<Option<String>>,
    pub catalog_published: Notify,
}

/// Returns an empty cache for `cluster`, with a task that connects and fills it if there are `credentials`.
pub fn connect_member(
    context: &Arc<ControllerContext>,
    cluster: &str,
    credentials: Option<MemberCredentials>,
    kinds: watch::Receiver<ResourceKinds>,
) -> MemberCache {
    let mut member = MemberCache::new(credentials.clone());
    if let Some(credentials) = credentials {
        member.token.replace(&credentials.token);
        let task = maintain_connection(context.clone(), cluster.to_owned(), credentials, member.token.clone(), kinds);
        member.connection_task.spawn(task);
    } else {
        let secret_name = MemberCredentials::format_secret_name(cluster);
        member.mark_unreachable(format!("the hub's Secret {secret_name} is missing or incomplete"));
    }
    member
}

/// Restarts the watches on every reconnection, since a broken connection may never report an error.
async fn maintain_connection(
    context: Arc<ControllerContext>,
    cluster: String,
    credentials: MemberCredentials,
    token: SharedToken,
    mut kinds: watch::Receiver<ResourceKinds>,
) {
    let mut reported_reason = None;
    loop {
        let reason = match credentials.build_client(token.clone()).await {
            Ok(client) => {
                let connection = MemberConnection {
                    context: context.clone(),
                    cluster: cluster.clone(),
                    credentials: credentials.clone(),
                    client,
                    scaler_lease: Mutex::new(credentials.scaler_name.clone()),
                    catalog_published: Notify::new(),
                };
                match connection.probe_health().await {
                    Ok(probe_result) => {
                        reported_reason = None;
                        connection.run_until_disconnected(probe_result, &mut kinds).await
                    }
                    Err(reason) => reason,
                }
            }
            Err(reason) => reason,
        };
        if reported_reason.as_ref() != Some(&reason) {
            warn!(cluster, reason, "the member is unreachable");
            reported_reason = Some(reason.clone());
            context.send_member_update(&cluster, |member| member.mark_unreachable(reason));
        }
        sleep(PROBE_INTERVAL).await;
    }
}

impl MemberConnection {
    /// Returns the reason for the disconnection.
    async fn run_until_disconnected(
        &self,
        first_probe: ProbeResult,
        kinds: &mut watch::Receiver<ResourceKinds>,
    ) -> String {
        info!(cluster = self.cluster, "connected to the member");
        tokio::select! {
            reason = self.probe_until_failure(first_probe) => reason,
            _ = future::join(self.watch_capacity(), self.watch_copies(kinds)) => "the watches exited".into(),
        }
    }

    /// Publishes `latest`, and then each probe result that differs. Returns the error of the first probe that fails.
    async fn probe_until_failure(&self, mut latest: ProbeResult) -> String {
        loop {
            let ProbeResult { version, has_scaler } = latest.clone();
            let state = ConnectionState::Connected { client: self.client.clone(), version, has_scaler };
            self.send_update(move |member| member.connection_state = state);
            latest = loop {
                let _ = timeout(PROBE_INTERVAL, self.catalog_published.notified()).await;
                match self.probe_health().await {
                    Ok(result) if result == latest => {}
                    Ok(result) => break result,
                    Err(reason) => return reason,
                }
            };
        }
    }

    async fn probe_health(&self) -> Result<ProbeResult, String> {
        let lease_name = self.scaler_lease.lock().clone().unwrap_or_else(|| DEFAULT_SCALER_LEASE.into());
        let requests = async {
            let lease = Api::<Lease>::default_namespaced(self.client.clone()).get_opt(&lease_name).await?;
            let version = self.client.apiserver_version().await?.git_version;
            kube::Result::Ok(ProbeResult { version, has_scaler: lease.and_then(get_lease_holder).is_some() })
        };
        let result = timeout(PROBE_TIMEOUT, requests).await.map_err(|_| "the health probe timed out")?;
        result.map_err(|error: kube::Error| match error {
            kube::Error::Api(status) if status.code == 401 => {
                "the hub's token has expired or was revoked; run `berth fleet join` again".into()
            }
            error => TaskError::from(error).0,
        })
    }

    pub fn send_update(&self, update: impl FnOnce(&mut MemberCache) + Send + 'static) {
        self.context.send_member_update(&self.cluster, update);
    }
}
