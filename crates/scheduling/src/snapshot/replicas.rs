//! Where the replicas of a workload run.

use super::ClusterSnapshot;
use crate::{Map, NodeInfo, node::PodIndexKey, pod::WorkloadKey};

/// The replicas of one workload that are on nodes and not terminating.
#[derive(Clone, Copy, Default)]
pub(crate) struct RunningReplicas {
    pub count: u32,
    pub node_count: u32,
}

impl NodeInfo {
    pub(crate) fn count_replicas(&self, workload: WorkloadKey) -> u32 {
        self.pods().iter().filter(|pod| pod.replica_of.0 == Some(workload) && !pod.terminating).count() as u32
    }
}

impl ClusterSnapshot {
    /// Returns an entry for each of `workloads`.
    pub(crate) fn count_replicas(
        &self,
        workloads: impl Iterator<Item = WorkloadKey>,
    ) -> Map<WorkloadKey, RunningReplicas> {
        let mut replicas: Map<_, _> = workloads.map(|key| (key, RunningReplicas::default())).collect();
        let query = replicas.keys().copied().map(PodIndexKey::Workload).collect();
        let mut seen_on_node = Vec::new();
        for (_, nodes, summary) in self.nodes.iter_blocks() {
            for (_, node) in nodes.iter().enumerate().filter(|(offset, _)| summary.may_contain(*offset, &query)) {
                seen_on_node.clear();
                let pods = node.bloom_filters.find_matching_pods(&query).map(|index| &node.pods()[index]);
                for key in pods.filter(|pod| !pod.terminating).filter_map(|pod| pod.replica_of.0) {
                    let Some(running) = replicas.get_mut(&key) else { continue };
                    running.count += 1;
                    if !seen_on_node.contains(&key) {
                        seen_on_node.push(key);
                        running.node_count += 1;
                    }
                }
            }
        }
        replicas
    }
}
