//! Decides the answer of `/readyz`.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use kube::Api;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    client::{CONTROLLER_NAME, NAMESPACE, get_lease_holder},
    context::ControllerContext,
};

const PROBE_INTERVAL: Duration = Duration::from_secs(2);
/// Applies while the process is not ready.
const FAST_PROBE_INTERVAL: Duration = Duration::from_millis(200);
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);
/// A reconcile loop that completes no cycle for this long is stuck.
const MAX_CYCLE_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
enum Role {
    Leader,
    Follower,
}

#[derive(Default)]
pub struct Readiness {
    /// `None` if the hub does not answer, or no process holds the Lease.
    role: Mutex<Option<Role>>,
    last_cycle_time: Mutex<Option<Instant>>,
}

impl Readiness {
    /// Records a reconcile cycle that ran on synced caches.
    pub fn record_cycle(&self) {
        *self.last_cycle_time.lock() = Some(Instant::now());
    }

    /// A follower is ready if it could take over, and the leader if it is scheduling.
    pub fn is_ready(&self) -> bool {
        match *self.role.lock() {
            Some(Role::Leader) => self.last_cycle_time.lock().is_some_and(|time| time.elapsed() < MAX_CYCLE_INTERVAL),
            Some(Role::Follower) => true,
            None => false,
        }
    }
}

/// Keeps the role in `context.readiness` up to date.
pub async fn probe_hub(context: &ControllerContext) -> ! {
    let leases = Api::<Lease>::namespaced(context.hub.clone(), NAMESPACE);
    loop {
        let lease = timeout(PROBE_TIMEOUT, leases.get(CONTROLLER_NAME)).await.ok().and_then(Result::ok);
        let to_role = |holder| if holder == context.options.identity { Role::Leader } else { Role::Follower };
        *context.readiness.role.lock() = lease.and_then(get_lease_holder).map(to_role);
        sleep(if context.readiness.is_ready() { PROBE_INTERVAL } else { FAST_PROBE_INTERVAL }).await;
    }
}
