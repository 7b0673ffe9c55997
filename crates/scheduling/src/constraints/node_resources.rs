//! The NodeResourcesFit plugin: the resources that a node has available, after the reservation for DaemonSets.

use std::sync::Arc;

use berth_api::resources::Resources;

use crate::{
    NodeInfo, NodeState, PodInfo,
    binpacking::{GPUS, PODS, ResourceVector},
};

impl NodeInfo {
    /// Iterates over the node's pods. If it is initializing, its DaemonSet pods are predicted from `daemon_sets`.
    pub(crate) fn iter_expected_pods<'a>(
        &'a self,
        daemon_sets: &'a [Arc<PodInfo>],
    ) -> impl Iterator<Item = &'a PodInfo> {
        let is_initializing = self.state == NodeState::Initializing;
        let bound_pods = self.pods().iter().filter(move |pod| !(is_initializing && pod.is_daemon));
        let daemon_pods = daemon_sets.iter().filter(move |pod| is_initializing && self.matches_node_constraints(pod));
        bound_pods.chain(daemon_pods).map(|pod| &**pod)
    }

    /// Returns `allocatable` less the requests of the expected pods, or zero if the node is unschedulable.
    /// `to_vector` maps resources to the dimensions of `allocatable`.
    pub(crate) fn subtract_pod_requests(
        &self,
        allocatable: ResourceVector,
        daemon_sets: &[Arc<PodInfo>],
        to_vector: impl Fn(&Resources) -> ResourceVector,
    ) -> ResourceVector {
        let to_request_vector = |requests: &Resources, pod_count: usize| {
            let mut vector = to_vector(requests);
            vector.0[PODS] = pod_count as u64;
            vector
        };
        match self.state {
            NodeState::Schedulable => allocatable - to_request_vector(self.requested(), self.pods().len()),
            NodeState::Initializing => {
                let requests = self.iter_expected_pods(daemon_sets).map(|pod| to_request_vector(&pod.requests, 1));
                allocatable - requests.sum()
            }
            NodeState::Unschedulable => ResourceVector::default(),
        }
    }

    /// Returns the available CPU, memory, pod count and GPUs. The other dimensions are unbounded, so the result is an
    /// upper bound. An initializing node reserves resources for `daemon_sets`.
    pub fn compute_available(&self, daemon_sets: &[Arc<PodInfo>]) -> ResourceVector {
        let mut allocatable = ResourceVector::from_standard_resources(&self.allocatable);
        allocatable.0[GPUS + 1..].fill(u64::MAX);
        self.subtract_pod_requests(allocatable, daemon_sets, ResourceVector::from_standard_resources)
    }
}
