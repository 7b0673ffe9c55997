//! Splits the replicas of a group that fits on no single cluster.

use std::cmp::Reverse;

use itertools::Itertools;

use super::{
    cluster_simulation::FitScope,
    cycle::{CandidateCluster, SchedulingCycle},
    group_state::{AssignmentOutcome, ClusterAssignment, GroupState, list_assigned_replicas},
    index::ClusterIndex,
    result::ScheduleStatus,
};

/// The phases of a split, in order. Each assigns as many of the remaining replicas as possible.
#[derive(Clone, Copy, PartialEq, Eq)]
enum SplitPhase {
    KeepCurrentReplicas,
    FillExistingNodes,
    ScaleUp,
}

impl<'a> SchedulingCycle<'a> {
    /// Divides the divisible workloads over as few of `candidates` as possible, and duplicates the other workloads. An
    /// unreachable cluster keeps its replicas. Returns `None` if any replica remains unassigned.
    pub fn split_by_capacity(
        &mut self,
        state: &GroupState<'a>,
        candidates: &[CandidateCluster],
    ) -> Option<Vec<ClusterAssignment>> {
        let (mut remaining_counts, duplicated_counts): (Vec<u32>, Vec<u32>) = (state.group.workloads.iter())
            .map(|workload| if workload.is_divisible() { (workload.replicas, 0) } else { (0, workload.replicas) })
            .unzip();
        let clusters = self.sort_clusters_for_split(state, candidates);
        let mut counts_by_cluster = vec![duplicated_counts.clone(); clusters.len()];
        for phase in [SplitPhase::KeepCurrentReplicas, SplitPhase::FillExistingNodes, SplitPhase::ScaleUp] {
            for (&cluster, replica_counts) in clusters.iter().zip(&mut counts_by_cluster) {
                self.fill_cluster(state, cluster, phase, replica_counts, &mut remaining_counts);
            }
        }
        if remaining_counts.iter().any(|count| *count > 0) {
            return None;
        }
        let mut assignments = Vec::new();
        for (cluster, replica_counts) in clusters.into_iter().zip(counts_by_cluster) {
            if replica_counts == duplicated_counts {
                continue;
            }
            let outcome = match self.is_unreachable(cluster) {
                true => AssignmentOutcome::Retained(ScheduleStatus::Unreachable),
                false => AssignmentOutcome::Fitted(
                    self.try_fit(state, cluster, &replica_counts, FitScope::WithScaleUp).ok()?,
                ),
            };
            assignments.push(ClusterAssignment { cluster, domain: None, replica_counts, outcome });
        }
        (!assignments.is_empty()).then_some(assignments)
    }

    /// Current targets come first, then unreachable clusters, then lower ranks, then more available CPU.
    fn sort_clusters_for_split(
        &mut self,
        state: &GroupState<'a>,
        candidates: &[CandidateCluster],
    ) -> Vec<ClusterIndex> {
        let get_sort_key = |&CandidateCluster { cluster, rank }: &CandidateCluster| {
            let is_new_target = self.find_target(state, cluster).is_none();
            let is_reachable = !self.is_unreachable(cluster);
            let available_cpu = self.get_simulation(cluster).map(|simulation| Reverse(simulation.get_available_cpu()));
            (is_new_target, is_reachable, rank, available_cpu, cluster)
        };
        candidates.iter().map(get_sort_key).sorted_unstable().map(|(.., cluster)| cluster).collect()
    }

    /// Transfers as many replicas as `phase` allows on `cluster` from `remaining_counts` to `replica_counts`.
    fn fill_cluster(
        &mut self,
        state: &GroupState<'a>,
        cluster: ClusterIndex,
        phase: SplitPhase,
        replica_counts: &mut [u32],
        remaining_counts: &mut [u32],
    ) {
        let current_counts = list_assigned_replicas(state.group, self.find_target(state, cluster));
        let is_keeping = phase == SplitPhase::KeepCurrentReplicas;
        let scope = if phase == SplitPhase::ScaleUp { FitScope::WithScaleUp } else { FitScope::ExistingNodes };
        let workloads = &state.group.workloads;
        for index in 0..workloads.len() {
            // The pod sets of one object share its replica count, and the first stands for all.
            let pod_sets =
                workloads.iter().positions(|it| it.key == workloads[index].key && it.is_divisible()).collect_vec();
            if pod_sets.first() != Some(&index) {
                continue;
            }
            let (base_count, remaining) = (replica_counts[index], remaining_counts[index]);
            let max_added = if is_keeping { current_counts[index].min(remaining) } else { remaining };
            let added = if is_keeping && self.is_unreachable(cluster) {
                max_added
            } else {
                find_max_feasible(max_added, |added| {
                    pod_sets.iter().for_each(|index| replica_counts[*index] = base_count + added);
                    self.try_fit(state, cluster, replica_counts, scope).is_ok()
                })
            };
            for index in pod_sets {
                (replica_counts[index], remaining_counts[index]) = (base_count + added, remaining - added);
            }
        }
    }
}

/// Returns the largest count in `1..=max` that `is_feasible`, or zero, by a binary search that probes `max` first.
fn find_max_feasible(max: u32, mut is_feasible: impl FnMut(u32) -> bool) -> u32 {
    let (mut feasible, mut infeasible) = (0, u64::from(max) + 1);
    let mut probe = max;
    while u64::from(feasible) + 1 < infeasible {
        if is_feasible(probe) {
            feasible = probe;
        } else {
            infeasible = probe.into();
        }
        probe = u64::from(feasible).midpoint(infeasible) as u32;
    }
    feasible
}
