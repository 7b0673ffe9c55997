//! Schedules a group without spread constraints: on a single cluster or, as a fallback, split by capacity.

use itertools::Itertools;

use super::{
    cycle::{CandidateCluster, SchedulingCycle},
    group_state::{
        AssignmentOutcome, ClusterAssignment, GroupState, ProposalResult, ProposedPlacement, list_assigned_replicas,
    },
    index::ClusterIndex,
    result::{FilterReason, ScheduleStatus},
};

impl<'a> SchedulingCycle<'a> {
    pub fn schedule_single_cluster(&mut self, state: &mut GroupState<'a>) -> ProposalResult {
        let candidates = self.list_candidates(state.group);
        let clusters = candidates.iter().map(|candidate| candidate.cluster);
        let current_clusters = clusters.filter(|cluster| self.find_target(state, *cluster).is_some()).collect_vec();
        let has_excluded_target = current_clusters.len() != state.current.targets.len();
        if state.is_pinned_by_volumes() && (has_excluded_target || current_clusters.len() > 1) {
            return Err(ScheduleStatus::HasVolumes);
        }
        let replica_counts = state.group.workloads.iter().map(|workload| workload.replicas).collect_vec();
        if current_clusters.len() > 1 {
            return self.merge_targets(state, &current_clusters, &candidates, replica_counts);
        }

        let selection = self.select_cluster(state, current_clusters.first().copied(), &candidates, &replica_counts);
        let needs_more_capacity = match &selection {
            None => true,
            Some((_, AssignmentOutcome::Retained(ScheduleStatus::InsufficientCapacity))) => {
                self.find_relocation_blocker(state).is_none()
            }
            Some((cluster, AssignmentOutcome::Retained(ScheduleStatus::Unreachable))) => {
                !self.options.skip_capacity_relocate && self.reuse_assignments(state, &[*cluster]).is_none()
            }
            Some(_) => false,
        };
        if needs_more_capacity
            && self.may_split(state)
            && !state.is_pinned()
            && let Some(assignments) = self.split_by_capacity(state, &candidates)
            && assignments.len() > 1
        {
            return Ok(ProposedPlacement::from_split(assignments));
        }
        if let Some(names) = state.group.constraints.pinned_clusters.as_ref().filter(|_| candidates.is_empty()) {
            let unknown_names = names.iter().filter(|name| self.find_cluster(name).is_none());
            state.filter_reasons.extend(unknown_names.map(|name| (name.clone(), FilterReason::NotFound)));
        }
        let (cluster, outcome) = selection.ok_or(ScheduleStatus::ConstraintsViolated)?;
        Ok(ProposedPlacement::from_single_cluster(cluster, replica_counts, outcome))
    }

    fn may_split(&self, state: &GroupState) -> bool {
        self.options.multi_cluster_capacity && !state.group.has_volumes()
    }

    /// Schedules a group that is on several `current_clusters`. In order of preference: keeps an unchanged split,
    /// merges it onto one of those clusters, merges it onto another cluster, or splits it again.
    fn merge_targets(
        &mut self,
        state: &mut GroupState<'a>,
        current_clusters: &[ClusterIndex],
        candidates: &[CandidateCluster],
        replica_counts: Vec<u32>,
    ) -> ProposalResult {
        let current = state.current;
        let is_valid_split = self.may_split(state)
            && current_clusters.len() == current.targets.len()
            && current.divided
            && current.targets[0].domain.is_none();
        if is_valid_split && let Some(assignments) = self.reuse_assignments(state, current_clusters) {
            return Ok(ProposedPlacement::from_split(assignments));
        }
        let are_all_reachable = current_clusters.iter().all(|cluster| !self.is_unreachable(*cluster));
        // This also records the filter reasons, so it runs even if a cluster is unreachable.
        let selection = current_clusters.iter().find_map(|cluster| self.try_cluster(state, *cluster, &replica_counts));
        if are_all_reachable && let Some((cluster, outcome)) = selection {
            return Ok(ProposedPlacement::from_single_cluster(cluster, replica_counts, outcome));
        }
        if is_valid_split && let Some(blocker) = self.find_relocation_blocker(state) {
            return Err(blocker);
        }
        if are_all_reachable
            && let Some((cluster, outcome)) = self.select_best_cluster(state, candidates, &replica_counts)
        {
            return Ok(ProposedPlacement::from_single_cluster(cluster, replica_counts, outcome));
        }
        if self.may_split(state)
            && let Some(assignments) = self.split_by_capacity(state, candidates)
        {
            return Ok(ProposedPlacement::from_split(assignments));
        }
        Err(if is_valid_split { ScheduleStatus::InsufficientCapacity } else { ScheduleStatus::ConstraintsViolated })
    }

    /// Returns the group's current assignments on `clusters`, if they sum to the desired replicas and none needs
    /// rescheduling.
    fn reuse_assignments(&self, state: &GroupState<'a>, clusters: &[ClusterIndex]) -> Option<Vec<ClusterAssignment>> {
        let find_target_index = |cluster: &ClusterIndex| {
            state.current.targets.iter().position(|target| target.cluster == self.get_member(*cluster).name)
        };
        let to_assignment = |cluster| ClusterAssignment {
            cluster,
            domain: None,
            replica_counts: list_assigned_replicas(state.group, self.find_target(state, cluster)),
            outcome: AssignmentOutcome::Unchanged,
        };
        let assignments = clusters.iter().copied().sorted_by_key(find_target_index).map(to_assignment).collect_vec();
        let has_desired_replicas = state.group.workloads.iter().enumerate().all(|(index, workload)| {
            let mut counts = assignments.iter().map(|assignment| assignment.replica_counts[index]);
            match workload.is_divisible() {
                true => counts.sum::<u32>() == workload.replicas,
                false => counts.all(|count| count == workload.replicas),
            }
        });
        let needs_rescheduling = |assignment: &ClusterAssignment| {
            self.needs_rescheduling(state, assignment.cluster, &assignment.replica_counts)
        };
        (has_desired_replicas && !assignments.iter().any(needs_rescheduling)).then_some(assignments)
    }
}
