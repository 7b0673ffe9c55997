//! Turns a proposal, or the lack of one, into the placement that the ScheduleGroup stores.

use berth_api::fleet::{GroupPlacement, TargetCluster, WorkloadAssignment};
use itertools::Itertools;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;

use super::{
    cycle::SchedulingCycle,
    group_state::{AssignmentOutcome, ClusterAssignment, GroupState, ProposedPlacement},
    replica_division::divide_remaining_replicas,
    result::ScheduleStatus,
};
use crate::model::{GroupWorkload, ObjectGroup};

impl<'a> SchedulingCycle<'a> {
    /// Commits the fits of `proposal` to the simulations. Starts a reservation if any workload gains replicas.
    pub fn commit_placement(
        &mut self,
        state: &GroupState<'a>,
        proposal: ProposedPlacement,
    ) -> (GroupPlacement, ScheduleStatus) {
        let ProposedPlacement { assignments, is_divided, mut status } = proposal;
        let mut targets = Vec::new();
        let mut reserved_until = state.reserved_until;
        for ClusterAssignment { cluster, domain, replica_counts, outcome } in assignments {
            let previous = self.find_target(state, cluster);
            let mut target =
                build_target(state.group, &self.get_member(cluster).name, domain, &replica_counts, previous);
            // An unreachable cluster's target keeps recording what was last propagated to it.
            if let Some(previous) = previous.filter(|_| self.is_unreachable(cluster)) {
                target.workloads = previous.workloads.clone();
            }
            match outcome {
                AssignmentOutcome::Retained(reason) if status != ScheduleStatus::Partial => status = reason,
                AssignmentOutcome::Retained(_) | AssignmentOutcome::Unchanged => {}
                AssignmentOutcome::Fitted(fit) => {
                    let has_grown = mark_fitted(&mut target, state.group, &replica_counts);
                    let ttl = self.options.reservation_ttl;
                    if has_grown && !ttl.is_zero() {
                        reserved_until = Some(self.now.checked_add(ttl).unwrap_or(Timestamp::MAX));
                    }
                    if let Some(simulation) = self.get_simulation(cluster) {
                        simulation.commit_fit(fit);
                    }
                }
            }
            targets.push(target);
        }
        // The ScheduleGroup stores whole microseconds.
        let reserved_until =
            reserved_until.and_then(|expiry| Timestamp::from_microsecond(expiry.as_microsecond()).ok());
        (GroupPlacement { targets, divided: is_divided, reserved_until: reserved_until.map(MicroTime) }, status)
    }

    /// Keeps the group's clusters. If `status` allows propagation, the replica counts follow those on the hub.
    pub fn keep_placement(&self, state: &GroupState, status: ScheduleStatus) -> (GroupPlacement, ScheduleStatus) {
        let reserved_until = state.reserved_until.map(MicroTime);
        let mut placement = GroupPlacement { reserved_until, ..state.current.clone() };
        if placement.targets.is_empty() && status != ScheduleStatus::Invalid {
            return (placement, ScheduleStatus::Waiting);
        }
        if status.allows_propagation() {
            let workloads = state.group.workloads.iter();
            let counts_by_workload =
                workloads.map(|workload| self.rescale_workload(workload, state.current)).collect_vec();
            for (index, target) in placement.targets.iter_mut().enumerate() {
                if !self.is_target_unreachable(target) {
                    let replica_counts = counts_by_workload.iter().map(|counts| counts[index]).collect_vec();
                    let domain = target.domain.clone();
                    *target = build_target(state.group, &target.cluster, domain, &replica_counts, Some(target));
                }
            }
        }
        (placement, status)
    }

    /// Returns the replica count of `workload` for each target of `placement`, in the current proportions.
    fn rescale_workload(&self, workload: &GroupWorkload, placement: &GroupPlacement) -> Vec<u32> {
        let targets = &placement.targets;
        if !placement.divided || !workload.is_divisible() {
            return vec![workload.replicas; targets.len()];
        }
        let current_counts = targets.iter().map(|target| target.get_replicas(&workload.id)).collect_vec();
        let fixed_counts = (targets.iter().zip(&current_counts))
            .map(|(target, count)| self.is_target_unreachable(target).then_some(*count))
            .collect_vec();
        divide_remaining_replicas(workload.replicas, &current_counts, &fixed_counts)
    }

    fn is_target_unreachable(&self, target: &TargetCluster) -> bool {
        self.find_cluster(&target.cluster).is_some_and(|cluster| self.is_unreachable(cluster))
    }
}

/// Returns a target with `replica_counts`, which inherits its shapes and at most its fitted counts from `previous`.
fn build_target(
    group: &ObjectGroup,
    cluster_name: &str,
    domain: Option<String>,
    replica_counts: &[u32],
    previous: Option<&TargetCluster>,
) -> TargetCluster {
    let workloads = group.workloads.iter().zip(replica_counts).map(|(workload, &replicas)| {
        let WorkloadAssignment { fitted, shape, .. } =
            previous.and_then(|target| target.workloads.get(&workload.id)).cloned().unwrap_or_default();
        (workload.id.clone(), WorkloadAssignment { replicas, fitted: fitted.min(replicas), shape })
    });
    let undelivered = previous.is_none_or(|target| target.undelivered);
    TargetCluster { cluster: cluster_name.to_owned(), domain, undelivered, workloads: workloads.collect() }
}

/// Records in `target` that all of `replica_counts` fit with the current shapes. Returns whether a fitted count rose.
fn mark_fitted(target: &mut TargetCluster, group: &ObjectGroup, replica_counts: &[u32]) -> bool {
    let mut has_grown = false;
    for (workload, &replicas) in group.workloads.iter().zip(replica_counts) {
        let assignment = WorkloadAssignment { replicas, fitted: replicas, shape: workload.template.shape.clone() };
        let previous = target.workloads.insert(workload.id.clone(), assignment);
        has_grown |= previous.is_none_or(|previous| previous.fitted < replicas);
    }
    has_grown
}
