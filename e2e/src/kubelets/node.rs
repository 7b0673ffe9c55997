//! A kubelet's Node: its readiness, Lease and allocated resources.

use std::sync::Arc;

use berth_api::{labels, node::CapacityType, resources::Resources};
use jiff::Timestamp;
use k8s_openapi::{
    api::{coordination::v1::Lease, core::v1::Node},
    apimachinery::pkg::apis::meta::v1::{MicroTime, Time},
};
use kube::{
    Api, Resource, ResourceExt,
    api::{Patch, PatchParams},
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{sync::watch, time::MissedTickBehavior};

use super::{HEARTBEAT_INTERVAL, Kubelets};

/// Annotation of a Node whose kubelet has stopped: it turns `Unknown`, and its pods neither start nor end.
pub const STOPPED: &str = "sandbox.berth.dev/stopped";
/// Annotation of a Node whose kubelet runs, and reports that the node is not ready.
pub const NOT_READY: &str = "sandbox.berth.dev/not-ready";
/// Annotation of a spot instance's Node: EC2 sends the interruption warning, and terminates it two minutes later.
pub const INTERRUPT: &str = "sandbox.berth.dev/interrupt";

/// What a kubelet with default feature gates declares since Kubernetes 1.36. The API server requires this order.
const DECLARED_FEATURES: [&str; 4] = [
    "ExtendWebSocketsToKubelet",
    "InPlacePodLevelResourcesVerticalScaling",
    "InPlacePodVerticalScalingInitContainers",
    "RestartAllContainersOnContainerExits",
];

#[derive(Clone, Copy, PartialEq)]
enum Health {
    Ready,
    NotReady,
    Stopped,
}

/// A Node that berth did not launch, with 8 CPUs and 32Gi, for a test to adjust and apply.
pub fn build_foreign_node(name: &str, zone: &str) -> Value {
    let resources = json!({"cpu": "8", "memory": "32Gi", "ephemeral-storage": "80Gi", "pods": "110"});
    json!({
        "apiVersion": "v1", "kind": "Node",
        "metadata": {
            "name": name,
            "labels": {labels::HOSTNAME: name, labels::ZONE: zone, labels::OS: "linux", labels::ARCH: "amd64"},
        },
        "status": {"capacity": resources, "allocatable": resources},
    })
}

pub(super) struct NodeState {
    pub node: watch::Receiver<Arc<Node>>,
    used: Mutex<Resources>,
}

/// The resources allocated to one pod. Dropping it releases them.
pub(super) struct Allocation(Arc<NodeState>, Resources);

impl NodeState {
    pub fn is_stopped(&self) -> bool {
        self.get_health() == Health::Stopped
    }

    fn get_health(&self) -> Health {
        let node = self.node.borrow();
        let faults = [(STOPPED, Health::Stopped), (NOT_READY, Health::NotReady)];
        faults.into_iter().find(|(key, _)| node.annotations().contains_key(*key)).map_or(Health::Ready, |fault| fault.1)
    }

    /// Allocates `requests`, or returns the name of an insufficient resource.
    pub fn allocate(self: &Arc<Self>, requests: &Resources) -> Result<Allocation, String> {
        let node = self.node.borrow().clone();
        let allocatable = node.status.as_ref().and_then(|status| status.allocatable.as_ref());
        let allocatable = Resources::parse(allocatable).unwrap_or_default();
        let mut used = self.used.lock();
        let insufficient =
            requests.iter().find(|(resource, amount)| used.get(resource) + *amount > allocatable.get(resource));
        if let Some((resource, _)) = insufficient {
            return Err(resource.to_string());
        }
        *used += requests;
        Ok(Allocation(self.clone(), requests.clone()))
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        *self.0.used.lock() -= &self.1;
    }
}

pub(super) async fn run(kubelets: Arc<Kubelets>, mut updates: watch::Receiver<Arc<Node>>) {
    let node = updates.borrow().clone();
    let node_state = Arc::new(NodeState { node: updates.clone(), used: Mutex::default() });
    kubelets.node_states.lock().insert(node.name_any(), node_state.clone());

    let mut heartbeat = tokio::time::interval(HEARTBEAT_INTERVAL);
    heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut reported, mut is_interrupted) = (None, false);
    loop {
        if !is_interrupted && node_state.node.borrow().annotations().contains_key(INTERRUPT) {
            is_interrupted = true;
            match kubelets.find_instance(&node).filter(|instance| instance.capacity_type == CapacityType::Spot) {
                Some(instance) => kubelets.aws.interrupt(&instance.id),
                None => tracing::warn!("{INTERRUPT} has no effect on {}, which is no spot instance", node.name_any()),
            }
        }
        let health = node_state.get_health();
        if reported.replace(health) != Some(health) {
            report_status(&kubelets, &node, health).await;
        }
        tokio::select! {
            _ = heartbeat.tick(), if health != Health::Stopped => renew_lease(&kubelets, &node).await,
            changed = updates.changed() => if changed.is_err() { break },
        }
    }
    let mut node_states = kubelets.node_states.lock();
    if node_states.get(&node.name_any()).is_some_and(|current| Arc::ptr_eq(current, &node_state)) {
        node_states.remove(&node.name_any());
    }
}

/// For a stopped kubelet this writes what the node controller would after its grace period.
async fn report_status(kubelets: &Kubelets, node: &Node, health: Health) {
    let (status, reason) = match health {
        Health::Ready => ("True", "KubeletReady"),
        Health::NotReady => ("False", "KubeletNotReady"),
        Health::Stopped => ("Unknown", "NodeStatusUnknown"),
    };
    let now = Time(Timestamp::now());
    let ready = json!({
        "type": "Ready", "status": status, "reason": reason, "lastHeartbeatTime": now, "lastTransitionTime": now,
    });
    let mut status = json!({"conditions": [ready]});
    // A Node that a user creates with a version stands for another kubelet.
    if node.status.as_ref().and_then(|it| it.node_info.as_ref()).is_none_or(|it| it.kubelet_version.is_empty()) {
        status["nodeInfo"] = json!({"kubeletVersion": kubelets.version.full});
        if kubelets.version.minor >= 36 {
            status["declaredFeatures"] = json!(DECLARED_FEATURES);
        }
    }
    let patch = Patch::Strategic(json!({"status": status}));
    let (nodes, name, params) = (Api::<Node>::all(kubelets.client.clone()), node.name_any(), PatchParams::default());
    kubelets.call_with_retry(|| nodes.patch_status(&name, &params, &patch)).await;
}

async fn renew_lease(kubelets: &Kubelets, node: &Node) {
    let name = node.name_any();
    let lease = Patch::Apply(json!({
        "apiVersion": "coordination.k8s.io/v1", "kind": "Lease",
        "metadata": {"name": name, "ownerReferences": [node.owner_ref(&())]},
        "spec": {"holderIdentity": name, "renewTime": MicroTime(Timestamp::now())},
    }));
    let leases = Api::<Lease>::namespaced(kubelets.client.clone(), "kube-node-lease");
    let params = PatchParams::apply("kubelet").force();
    kubelets.call_with_retry(|| leases.patch(&name, &params, &lease)).await;
}
