//! Leader election on a Lease.
//!
//! Every write is a compare-and-swap, and expiry is measured on this process's own clock. A leader that cannot renew
//! steps down well before a follower may take over, which `kube-lease-manager` does not do.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime};
use kube::{
    Api, Client,
    api::{ObjectMeta, PostParams},
};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::warn;

pub const LEASE_DURATION: Duration = Duration::from_secs(15);
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const RENEW_PERIOD: Duration = Duration::from_secs(2);
const POLL_PERIOD: Duration = Duration::from_secs(1);
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct LeaderElector {
    api: Api<Lease>,
    name: String,
    identity: String,
}

/// The instant until which no other candidate can be acting.
#[derive(Clone, Copy)]
pub struct LeadershipDeadline(Instant);

impl LeadershipDeadline {
    pub fn ended() -> Self {
        Self(Instant::now())
    }

    pub fn has_ended(self) -> bool {
        Instant::now() >= self.0
    }
}

impl LeaderElector {
    pub fn new(client: Client, namespace: &str, name: &str, identity: String) -> Self {
        Self { api: Api::namespaced(client, namespace), name: name.to_owned(), identity }
    }

    /// Waits until this process holds the Lease.
    pub async fn acquire(&self) -> LeadershipDeadline {
        let mut last_change = (None, Instant::now());
        loop {
            let deadline = LeadershipDeadline(Instant::now() + RENEW_DEADLINE);
            let attempt = async {
                let Some(lease) = self.api.get_opt(&self.name).await? else {
                    let metadata = ObjectMeta { name: Some(self.name.clone()), ..Default::default() };
                    let lease = self.mark_as_held(Lease { metadata, spec: None });
                    return self.api.create(&PostParams::default(), &lease).await.map(|_| true);
                };
                if last_change.0 != lease.metadata.resource_version {
                    last_change = (lease.metadata.resource_version.clone(), Instant::now());
                }
                let is_expired = last_change.1.elapsed() >= get_duration(&lease);
                if get_holder(&lease).is_some_and(|holder| holder != self.identity) && !is_expired {
                    return Ok(false);
                }
                self.replace(&self.mark_as_held(lease)).await.map(|()| true)
            };
            match timeout_at(deadline.0, attempt).await {
                Ok(Ok(true)) => return deadline,
                Ok(Ok(false)) | Err(_) => {}
                Ok(Err(error)) => warn!(%error, "cannot acquire the lease"),
            }
            sleep(POLL_PERIOD).await;
        }
    }

    /// Renews the Lease and extends `deadline` periodically. Returns once leadership is lost.
    pub async fn renew_until_lost(&self, deadline: &parking_lot::Mutex<LeadershipDeadline>) {
        loop {
            let current_deadline = deadline.lock().0;
            let renewal = async {
                sleep(RENEW_PERIOD).await;
                let extended = LeadershipDeadline(Instant::now() + RENEW_DEADLINE);
                let Some(lease) = self.get_held_lease().await? else { return Ok(None) };
                self.replace(&self.mark_as_held(lease)).await.map(|()| Some(extended))
            };
            match timeout_at(current_deadline, renewal).await {
                Ok(Ok(Some(extended))) => *deadline.lock() = extended,
                Ok(Ok(None)) | Err(_) => return,
                Ok(Err(error)) => warn!(%error, "cannot renew the lease"),
            }
        }
    }

    /// Expires `deadline` and releases the Lease, so that a follower can take over immediately.
    pub async fn release_lease(&self, deadline: &parking_lot::Mutex<LeadershipDeadline>) {
        *deadline.lock() = LeadershipDeadline::ended();
        if let Ok(Err(error)) = timeout(RELEASE_TIMEOUT, self.clear_holder()).await {
            warn!(%error, "cannot release the lease");
        }
    }

    async fn clear_holder(&self) -> kube::Result<()> {
        let Some(mut lease) = self.get_held_lease().await? else { return Ok(()) };
        lease.spec.get_or_insert_default().holder_identity = None;
        self.replace(&lease).await
    }

    async fn get_held_lease(&self) -> kube::Result<Option<Lease>> {
        Ok(self.api.get_opt(&self.name).await?.filter(|lease| get_holder(lease) == Some(&self.identity)))
    }

    async fn replace(&self, lease: &Lease) -> kube::Result<()> {
        self.api.replace(&self.name, &PostParams::default(), lease).await.map(drop)
    }

    fn mark_as_held(&self, mut lease: Lease) -> Lease {
        let now = MicroTime(Timestamp::now());
        let spec = lease.spec.get_or_insert_default();
        if spec.holder_identity.as_ref() != Some(&self.identity) {
            spec.holder_identity = Some(self.identity.clone());
            spec.acquire_time = Some(now.clone());
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        spec.renew_time = Some(now);
        spec.lease_duration_seconds = Some(LEASE_DURATION.as_secs() as i32);
        lease
    }
}

pub fn get_holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}

/// The holder's `leaseDurationSeconds`, which another release may have set to other than [`LEASE_DURATION`].
pub fn get_duration(lease: &Lease) -> Duration {
    let seconds = lease.spec.as_ref().and_then(|spec| spec.lease_duration_seconds).filter(|seconds| *seconds > 0);
    seconds.map_or(LEASE_DURATION, |seconds| Duration::from_secs(seconds.unsigned_abs().into()))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn the_duration_is_the_holders_if_it_is_positive() {
        let get_seconds =
            |seconds| get_duration(&from_value(json!({"spec": {"leaseDurationSeconds": seconds}})).unwrap()).as_secs();
        assert_eq!([json!(60), json!(5), json!(0), json!(-1), json!(null)].map(get_seconds), [60, 5, 15, 15, 15]);
    }
}
