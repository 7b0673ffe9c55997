//! The free resources of each of a member's nodes, in a form that is fast to scan. It is a pre-filter: it rejects
//! clusters and shortlists nodes, but only a fit simulation accepts a cluster.

use std::collections::BTreeMap;

use berth_scheduling::{CPU, ClusterSnapshot, NodeInfo, ResourceVector};
use rustc_hash::FxHashMap;

use super::request::ReplicaRequest;

#[derive(Default)]
pub struct AvailableResources {
    by_node: Vec<ResourceVector>,
    total: ResourceVector,
    /// Every change to `by_node`: the node's index, and its resources before and after.
    changes: Vec<(usize, ResourceVector, ResourceVector)>,
    /// By equivalence key.
    fit_counts: FxHashMap<u64, FitCount>,
}

/// The number of pods that fitted on the nodes after the first `change_count` changes.
#[derive(Default)]
struct FitCount {
    pod_count: u64,
    change_count: usize,
}

/// The first nodes that have capacity for some requests.
pub struct NodeShortlist {
    pub node_indices: Vec<usize>,
    /// Whether they have capacity for all the replicas.
    pub is_sufficient: bool,
}

impl AvailableResources {
    /// Recomputes the node at `node_index` in `snapshot`, which may be a new node.
    pub fn update_node(&mut self, node_index: usize, snapshot: &ClusterSnapshot) {
        let available = snapshot.nodes[node_index].compute_available(&snapshot.daemon_sets);
        self.by_node.resize(self.by_node.len().max(node_index + 1), ResourceVector::default());
        let previous = std::mem::replace(&mut self.by_node[node_index], available);
        self.total = self.total - previous + available;
        self.changes.push((node_index, previous, available));
    }

    pub fn get_total_cpu(&self) -> u64 {
        self.total.0[CPU]
    }

    /// Whether some replicas of `request` definitely do not fit on the existing nodes.
    pub fn is_exceeded_by(&mut self, request: &ReplicaRequest, snapshot: &ClusterSnapshot) -> bool {
        self.count_excess_pods(request, snapshot) > 0
    }

    /// Returns a lower bound on the number of pods of `request` that do not fit on the existing nodes.
    pub fn count_excess_pods(&mut self, request: &ReplicaRequest, snapshot: &ClusterSnapshot) -> u32 {
        // Admission may add a toleration to a GPU pod. Otherwise it only adds constraints.
        let pod_info = &request.pod.pod_info;
        let may_admit = |node_info: &NodeInfo| {
            if pod_info.needs_gpu() {
                node_info.is_selected_by(pod_info)
            } else {
                node_info.matches_node_constraints(pod_info)
            }
        };
        let count_fitting = |node_index: usize, available: &ResourceVector| {
            let is_feasible = available.fits(&request.pod_requests) && may_admit(&snapshot.nodes[node_index]);
            if is_feasible { u64::from(available.count_fitting(&request.pod_requests)) } else { 0 }
        };
        let fit_count = self.fit_counts.entry(request.pod.equivalence_key).or_default();
        let unseen_changes = &self.changes[fit_count.change_count..];
        if unseen_changes.len() > self.by_node.len() {
            fit_count.pod_count = self.by_node.iter().enumerate().map(|(index, it)| count_fitting(index, it)).sum();
        } else {
            for (node_index, before, after) in unseen_changes {
                fit_count.pod_count += count_fitting(*node_index, after);
                fit_count.pod_count -= count_fitting(*node_index, before);
            }
        }
        fit_count.change_count = self.changes.len();
        u64::from(request.count).saturating_sub(fit_count.pod_count) as u32
    }

    /// Returns the first of `requests` that definitely does not fit on the existing nodes.
    pub fn find_unsatisfiable<'r, 'a>(
        &mut self,
        requests: &'r [ReplicaRequest<'a>],
        snapshot: &ClusterSnapshot,
    ) -> Option<&'r ReplicaRequest<'a>> {
        let mut cumulative = ResourceVector::default();
        requests.iter().find(|request| {
            cumulative = cumulative + request.get_total_requests();
            !self.total.fits(&cumulative) || self.is_exceeded_by(request, snapshot)
        })
    }

    /// Assigns `requests` by first fit, to the nodes for which `admits(node_index, request_index)` is true.
    pub fn shortlist_nodes(&self, requests: &[ReplicaRequest], admits: impl Fn(usize, usize) -> bool) -> NodeShortlist {
        let mut allocated_by_node = BTreeMap::<usize, ResourceVector>::new();
        let mut is_sufficient = true;
        for (request_index, ReplicaRequest { count, pod_requests, .. }) in requests.iter().enumerate() {
            let mut remaining = *count;
            let mut feasible_nodes = (self.by_node.iter().enumerate())
                .filter(|(node_index, available)| available.fits(pod_requests) && admits(*node_index, request_index));
            while remaining > 0
                && let Some((node_index, available)) = feasible_nodes.next()
            {
                let allocated = allocated_by_node.entry(node_index).or_default();
                let fit_count = (*available - *allocated).count_fitting(pod_requests).min(remaining);
                *allocated = *allocated + *pod_requests * fit_count;
                remaining -= fit_count;
            }
            is_sufficient &= remaining == 0;
        }
        NodeShortlist { node_indices: allocated_by_node.into_keys().collect(), is_sufficient }
    }
}
