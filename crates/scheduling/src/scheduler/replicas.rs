//! Bounds the blast radius: how many replicas of one workload a plan puts on one node.

use std::cell::OnceCell;

use berth_api::node_pool::NodeShare;

use super::{
    context::SchedulingContext,
    ids::{PodClassId, SimulatedNodeId},
    state::SchedulingState,
    types::PodBatch,
};
use crate::{
    ClusterSnapshot, Map,
    node::NodeRef,
    pod::WorkloadKey,
    snapshot::RunningReplicas,
    typed_index::{IdMap, define_ids},
};

define_ids! {
    /// A long-running workload that has pending pods.
    WorkloadId;
}

pub(super) struct Workloads<'a> {
    snapshot: &'a ClusterSnapshot,
    pending_counts: IdMap<WorkloadId, WorkloadKey, u32>,
    /// By the index of a batch.
    batch_workloads: Vec<Option<WorkloadId>>,
    /// Few plans need it, and it visits every node.
    running: OnceCell<Map<WorkloadKey, RunningReplicas>>,
}

impl<'a> Workloads<'a> {
    pub fn new(snapshot: &'a ClusterSnapshot, batches: &[PodBatch]) -> Self {
        let mut pending_counts = IdMap::<WorkloadId, _, u32>::default();
        let add_batch = |batch: &PodBatch| {
            let id = pending_counts.intern(batch.pod_info.replica_of.0?);
            pending_counts[id] = pending_counts[id].saturating_add(batch.count);
            Some(id)
        };
        let batch_workloads = batches.iter().map(add_batch).collect();
        Self { snapshot, pending_counts, batch_workloads, running: OnceCell::new() }
    }

    pub fn get_workload(&self, class_id: PodClassId) -> Option<WorkloadId> {
        *self.batch_workloads.get(crate::typed_index::TypedIndex::to_index(class_id))?
    }

    pub fn count_pending(&self, id: WorkloadId) -> u32 {
        self.pending_counts[id]
    }

    pub fn count_running(&self, id: WorkloadId) -> u32 {
        let running = self.running.get_or_init(|| self.snapshot.count_replicas(self.pending_counts.keys().copied()));
        running[self.pending_counts.get_key(id)].count
    }

    /// Returns the most replicas of the workload that `share` allows on one node.
    pub fn resolve_share(&self, id: WorkloadId, share: NodeShare) -> u32 {
        let total = self.count_pending(id) as usize + self.count_running(id) as usize;
        share.resolve(total).try_into().unwrap_or(u32::MAX)
    }
}

/// The replicas of one workload on one node.
struct ReplicasOnNode<'a, 's> {
    state: &'s SchedulingState<'a>,
    node_id: SimulatedNodeId,
    workload: WorkloadId,
}

impl ReplicasOnNode<'_, '_> {
    fn count_assigned(&self) -> u32 {
        let workloads = &self.state.context.workloads;
        let assigned = self.state.nodes[self.node_id].assigned_pods.iter();
        assigned.filter(|pods| workloads.get_workload(pods.class_id) == Some(self.workload)).map(|it| it.count).sum()
    }

    fn count_running(&self) -> u32 {
        match self.state.nodes[self.node_id].node_ref {
            NodeRef::Existing(node) => {
                node.count_replicas(*self.state.context.workloads.pending_counts.get_key(self.workload))
            }
            NodeRef::New(_) => 0,
        }
    }
}

/// Returns how many more pods of the class the `maxReplicasPerNode` of the node's pool allows on it.
pub(super) fn count_allowed_replicas(state: &SchedulingState, class_id: PodClassId, node_id: SimulatedNodeId) -> u32 {
    let SchedulingContext { workloads, pool_shares, .. } = state.context;
    let node_group = state.nodes[node_id].node_ref.get_node_group().filter(|_| !pool_shares.is_empty());
    let Some((share, workload)) = node_group.and_then(|it| pool_shares.get(it)).zip(workloads.get_workload(class_id))
    else {
        return u32::MAX;
    };
    let replicas = ReplicasOnNode { state, node_id, workload };
    workloads.resolve_share(workload, *share).saturating_sub(replicas.count_assigned() + replicas.count_running())
}

/// Returns whether `count` more pods of the class would put all replicas of a replicated workload on the node.
pub(super) fn would_concentrate(
    state: &SchedulingState,
    class_id: PodClassId,
    node_id: SimulatedNodeId,
    count: u32,
) -> bool {
    let workloads = &state.context.workloads;
    workloads.get_workload(class_id).is_some_and(|workload| {
        let (replicas, pending_count) =
            (ReplicasOnNode { state, node_id, workload }, workloads.count_pending(workload));
        replicas.count_assigned() + count == pending_count && {
            let running_count = replicas.count_running();
            pending_count + running_count > 1 && running_count == workloads.count_running(workload)
        }
    })
}
