//! Simulated kubelets. No container runs: they only tell the API server what a kubelet would.
//!
//! Each instance registers a Node, and every Node gets a kubelet, also one that a user creates. Two watches feed one
//! task for each Node and one for each bound pod.

mod instance;
mod node;
mod pod;
mod pod_behavior;

use std::{collections::HashMap, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, Client, runtime::watcher};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

pub use self::node::{INTERRUPT, NOT_READY, STOPPED, build_foreign_node};
pub use self::pod_behavior::{READY_AFTER, RUN_FOR, STOP_AFTER};
use crate::{
    aws::{Instance, SimulatedAws},
    object_tasks::{RETRY_DELAY, spawn_task_per_object},
    version::Version,
};

/// How often a lease is renewed. Real kubelets take 10 s, which for 1,000 nodes would keep a small machine busy.
pub(crate) const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(40);
const CONCURRENT_CALLS: usize = 24;

struct Kubelets {
    client: Client,
    version: Version,
    aws: SimulatedAws,
    calls: Semaphore,
    node_states: Mutex<HashMap<String, Arc<node::NodeState>>>,
}

pub(crate) async fn run(client: Client, version: Version, aws: SimulatedAws, boot: Duration) {
    let kubelets = Arc::new(Kubelets {
        client: client.clone(),
        version,
        aws: aws.clone(),
        calls: Semaphore::new(CONCURRENT_CALLS),
        node_states: Mutex::default(),
    });
    let bound = watcher::Config::default().fields("spec.nodeName!=");
    tokio::join!(
        instance::run(&kubelets, aws, boot),
        spawn_task_per_object(Api::<Node>::all(client.clone()), Default::default(), |node| node::run(
            kubelets.clone(),
            node
        )),
        spawn_task_per_object(Api::<Pod>::all(client), bound, |pod| pod::run(kubelets.clone(), pod)),
    );
}

impl Kubelets {
    /// `None` for a Node that a user has created.
    fn find_instance(&self, node: &Node) -> Option<Instance> {
        self.aws.get_instance(node.spec.as_ref()?.provider_id.as_deref()?.rsplit('/').next()?)
    }

    /// Retries `call` until the API server accepts or rejects it. A rejection means that the object was deleted or
    /// changed.
    async fn call_with_retry<T, F: Future<Output = kube::Result<T>>>(&self, call: impl Fn() -> F) {
        loop {
            let permit = self.calls.acquire().await;
            match call().await {
                Ok(_) => return,
                Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => return,
                Err(kube::Error::Api(status)) if matches!(status.code, 400 | 403 | 422) => {
                    return tracing::warn!("a simulated kubelet was refused: {}", status.message);
                }
                Err(error) => tracing::debug!(%error, "a simulated kubelet tries again"),
            }
            drop(permit);
            tokio::time::sleep(RETRY_DELAY).await;
        }
    }
}
