//! What happens to a node over time: its kubelet's reports, its add-ons, and the controllers that act on its health.

use std::time::Duration;

use berth_api::labels;
use berth_autoscaler::{Now, add_duration};
use k8s_openapi::api::core::v1::{self as core, NodeCondition, Taint};

use super::{Cluster, NodeId, Timer, kubelet, object_store::to_api_time};

pub const NOT_READY_TAINT: &str = "node.kubernetes.io/not-ready";
pub const UNREACHABLE_TAINT: &str = "node.kubernetes.io/unreachable";
pub const CORDON_TAINT: &str = "node.kubernetes.io/unschedulable";
/// kube-controller-manager's `--node-monitor-grace-period`.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(50);
/// From readiness until the device plugin reports GPUs and the add-ons remove their startup taints.
const ADD_ON_DELAY: Duration = Duration::from_secs(2);
/// How long the pod garbage collector waits before it deletes the pods of a missing node.
const ORPHANED_POD_DELAY: Duration = Duration::from_secs(40);

impl Cluster {
    pub(super) fn sync_node(&mut self, id: NodeId) {
        let (node, now) = (&self.nodes[id.0], Now::new(self.now));
        if node.current.is_none() {
            return self.start_timer(ORPHANED_POD_DELAY, Timer::PodGarbageCollection(id));
        }
        let is_unreachable = node.failure_time.is_some_and(|time| now.has_elapsed(time, HEARTBEAT_TIMEOUT));
        let has_been_ready = |delay| node.ready_time.is_some_and(|time| now.has_reached(add_duration(time, delay)));
        let readiness = match has_been_ready(Duration::ZERO) {
            _ if is_unreachable => "Unknown",
            true => "True",
            false => "False",
        };
        let instance = node.instance.map(|instance| &self.history.instances[instance.0]);
        let is_instance_gone = instance.is_some_and(|instance| instance.termination_time.is_some());
        let gpu_count = instance.map_or(0, |instance| instance.allocatable.gpus());
        let startup_taints = node.instance.map_or_default(|id| self.cloud.instances[id.0].startup_taints.clone());
        let has_add_ons = (gpu_count == 0 && startup_taints.is_empty()) || has_been_ready(ADD_ON_DELAY);
        self.update_node(id, |object| {
            set_readiness(object, readiness, &now);
            if has_add_ons {
                let taints = object.spec.get_or_insert_default().taints.get_or_insert_default();
                taints.retain(|taint| !startup_taints.contains(&taint.key));
                let gpus = (gpu_count > 0).then(|| (labels::GPU.into(), to_quantity(gpu_count)));
                object.status.get_or_insert_default().allocatable.get_or_insert_default().extend(gpus);
            }
        });
        if is_unreachable {
            self.handle_unreachable_node(id, &now);
            // The cloud controller checks only the nodes that are not Ready.
            if is_instance_gone {
                self.delete_node(id);
            }
        }
        self.timers.push_optional(now.next_deadline(), Timer::NodeLifecycle(id));
    }

    /// Marks the pods as not Ready, and deletes those whose toleration has expired.
    fn handle_unreachable_node(&mut self, id: NodeId, now: &Now) {
        let Some(failure_time) = self.nodes[id.0].failure_time else { return };
        let taint = build_taint(UNREACHABLE_TAINT, "NoExecute");
        for pod_id in self.nodes[id.0].pods.clone() {
            let Some(pod) = self.pods.get(pod_id) else { continue };
            let seconds = pod.rules().find_toleration(&taint).map_or(Some(0), |it| it.toleration_seconds);
            if pod.ready_time.is_some() {
                self.update_pod(pod_id, |pod| pod.ready_time = None);
            }
            let timeout = seconds.map(|seconds| HEARTBEAT_TIMEOUT + Duration::from_secs(seconds.unsigned_abs()));
            if timeout.is_some_and(|timeout| now.has_elapsed(failure_time, timeout)) {
                self.delete_pod(pod_id);
            }
        }
    }

    pub(super) fn collect_orphaned_pods(&mut self, id: NodeId) {
        self.nodes[id.0].pods.clone().into_iter().for_each(|pod| self.remove_pod(pod));
    }

    pub fn stop_kubelet(&mut self, id: NodeId) {
        self.nodes[id.0].failure_time.get_or_insert(self.now);
        self.nodes[id.0].is_condemned = true;
        self.start_timer(HEARTBEAT_TIMEOUT, Timer::NodeLifecycle(id));
    }

    /// Has no effect once the instance has been terminated.
    pub fn restart_kubelet(&mut self, id: NodeId) {
        let node = &mut self.nodes[id.0];
        if node.instance.is_none_or(|instance| self.history.instances[instance.0].termination_time.is_none()) {
            node.failure_time = None;
            node.pods.clone().into_iter().for_each(|pod| self.start_timer(kubelet::SYNC_DELAY, Timer::Kubelet(pod)));
            self.start_timer(Duration::ZERO, Timer::NodeLifecycle(id));
        }
    }
}

fn to_quantity(count: u64) -> k8s_openapi::apimachinery::pkg::api::resource::Quantity {
    k8s_openapi::apimachinery::pkg::api::resource::Quantity(count.to_string())
}

pub fn build_taint(key: &str, effect: &str) -> Taint {
    Taint { key: key.into(), effect: effect.into(), ..Default::default() }
}

/// Sets the Ready condition, and the taints that follow from it and from a cordon.
fn set_readiness(node: &mut core::Node, readiness: &str, now: &Now) {
    let conditions = &mut node.status.get_or_insert_default().conditions;
    if conditions.iter().flatten().all(|condition| condition.status != readiness) {
        let (type_, status, last_transition_time) = ("Ready".into(), readiness.into(), Some(to_api_time(now.time())));
        *conditions = Some(vec![NodeCondition { type_, status, last_transition_time, ..Default::default() }]);
    }
    let spec = node.spec.get_or_insert_default();
    let rules = [
        (NOT_READY_TAINT, "NoSchedule", readiness == "False"),
        (UNREACHABLE_TAINT, "NoSchedule", readiness == "Unknown"),
        (UNREACHABLE_TAINT, "NoExecute", readiness == "Unknown"),
        (CORDON_TAINT, "NoSchedule", spec.unschedulable == Some(true)),
    ];
    let taints = spec.taints.get_or_insert_default();
    for (key, effect, is_desired) in rules {
        match taints.iter().position(|taint| taint.key == key && taint.effect == effect) {
            Some(index) if !is_desired => _ = taints.remove(index),
            None if is_desired => taints.push(build_taint(key, effect)),
            _ => {}
        }
    }
}
