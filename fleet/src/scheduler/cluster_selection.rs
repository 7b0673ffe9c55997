//! Selects one cluster for a whole group, or for its replicas in one topology domain.

use std::{cmp::Reverse, collections::BinaryHeap};

use berth_api::{price::Price, workload_rule::Lifecycle};
use itertools::Itertools;
use jiff::SignedDuration;

use super::{
    cluster_simulation::{FitResult, FitScope},
    cycle::{CandidateCluster, SchedulingCycle},
    group_state::{AssignmentOutcome, GroupState},
    index::ClusterIndex,
    request::{PlacementRequest, ReplicaRequest},
    result::{FilterReason, ScheduleStatus},
};
use crate::model::GroupWorkload;

/// An unchanged group is rescheduled once a pod has been pending this long. Until then, a node may be restarting.
const PENDING_POD_TIMEOUT: SignedDuration = SignedDuration::from_secs(60);

pub type ClusterSelection = (ClusterIndex, AssignmentOutcome);

impl<'a> SchedulingCycle<'a> {
    /// Keeps `current_cluster` if possible, and otherwise selects one of `candidates`. Returns `None` if there is
    /// neither a current nor a feasible cluster.
    pub fn select_cluster(
        &mut self,
        state: &mut GroupState<'a>,
        current_cluster: Option<ClusterIndex>,
        candidates: &[CandidateCluster],
        replica_counts: &[u32],
    ) -> Option<ClusterSelection> {
        let Some(current) = current_cluster else { return self.select_best_cluster(state, candidates, replica_counts) };
        if self.is_unreachable(current) {
            return Some((current, AssignmentOutcome::Retained(ScheduleStatus::Unreachable)));
        }
        if !self.needs_rescheduling(state, current, replica_counts) {
            let failback = self.try_failback(state, current, candidates, replica_counts);
            return failback.or(Some((current, AssignmentOutcome::Unchanged)));
        }
        if let Some(selection) = self.try_cluster(state, current, replica_counts) {
            return Some(selection);
        }
        if let Some(blocker) = self.find_relocation_blocker(state) {
            return Some((current, AssignmentOutcome::Retained(blocker)));
        }
        let alternatives = candidates.iter().copied().filter(|candidate| candidate.cluster != current).collect_vec();
        self.select_best_cluster(state, &alternatives, replica_counts)
            .or(Some((current, AssignmentOutcome::Retained(ScheduleStatus::InsufficientCapacity))))
    }

    /// Returns the reason, if any, that the group may not be relocated for insufficient capacity.
    pub fn find_relocation_blocker(&self, state: &GroupState) -> Option<ScheduleStatus> {
        if state.reserved_until.is_some() {
            Some(ScheduleStatus::Reserved)
        } else if state.is_pinned_by_volumes() {
            Some(ScheduleStatus::HasVolumes)
        } else if self.options.skip_capacity_relocate || self.has_running_job(state) {
            Some(ScheduleStatus::InsufficientCapacity)
        } else {
            None
        }
    }

    /// Whether a run-once workload of the group is running, or has a bound pod on any of its targets.
    fn has_running_job(&self, state: &GroupState) -> bool {
        let targets = state.current.targets.iter();
        let capacities = targets.filter_map(|target| self.get_capacity(self.find_cluster(&target.cluster)?));
        let workloads = state.group.workloads.iter();
        let jobs = workloads.filter(|workload| workload.template.lifecycle == Lifecycle::Batch);
        capacities.cartesian_product(jobs).any(|(capacity, job)| capacity.count_bound_pods(&job.id) > 0)
            || state.group.objects.iter().any(|object| object.is_running_batch())
    }

    /// Whether `replica_counts` or a shape differs from what was fitted on `cluster`, or a pod there has been pending
    /// for [`PENDING_POD_TIMEOUT`].
    pub fn needs_rescheduling(&self, state: &GroupState<'a>, cluster: ClusterIndex, replica_counts: &[u32]) -> bool {
        let target = self.find_target(state, cluster);
        let is_fitted = |workload: &GroupWorkload, count: u32| {
            let assignment = target.and_then(|target| target.workloads.get(&workload.id));
            assignment
                .is_some_and(|assignment| assignment.fitted >= count && assignment.shape == workload.template.shape)
        };
        let is_steady = state.reserved_until.is_none() && !state.is_relocating;
        let has_timed_out = |workload: &GroupWorkload| {
            let pods = self.get_capacity(cluster).and_then(|capacity| capacity.pods_by_workload.get(&workload.id));
            let pending_since = pods.and_then(|pods| pods.pending_since);
            pending_since.is_some_and(|since| self.now.duration_since(since) >= PENDING_POD_TIMEOUT)
        };
        let mut workloads = state.group.workloads.iter().zip(replica_counts).filter(|(_, count)| **count > 0);
        workloads.any(|(workload, &count)| !is_fitted(workload, count) || is_steady && has_timed_out(workload))
    }

    /// Returns the replicas that are missing on `cluster`, or all of them if it is `None`. Bound pods count only if the
    /// workload's shape is unchanged.
    fn build_request(
        &self,
        state: &GroupState<'a>,
        cluster: Option<ClusterIndex>,
        replica_counts: &[u32],
    ) -> PlacementRequest<'a> {
        let target = cluster.and_then(|cluster| self.find_target(state, cluster));
        let capacity = cluster.and_then(|cluster| self.get_capacity(cluster));
        let replicas = state.group.workloads.iter().zip(replica_counts).filter_map(|(workload, &count)| {
            let assignment = target.and_then(|target| target.workloads.get(&workload.id));
            let replaces_existing = assignment.is_none_or(|assignment| assignment.shape != workload.template.shape);
            let reusable_count =
                capacity.filter(|_| !replaces_existing).map_or(0, |capacity| capacity.count_bound_pods(&workload.id));
            let missing_count = workload.count_pods(count).saturating_sub(reusable_count);
            (missing_count > 0).then(|| ReplicaRequest::new(workload, missing_count, replaces_existing))
        });
        PlacementRequest::new(state.index, replicas.collect())
    }

    pub fn try_fit(
        &mut self,
        state: &GroupState<'a>,
        cluster: ClusterIndex,
        replica_counts: &[u32],
        scope: FitScope,
    ) -> Result<FitResult, FilterReason> {
        let request = self.build_request(state, Some(cluster), replica_counts);
        self.get_simulation(cluster).ok_or(FilterReason::Unreachable)?.try_fit(&request, scope)
    }

    /// Tries `cluster`, with scale-up if necessary. A reachable cluster accepts a pinned group regardless of capacity.
    pub fn try_cluster(
        &mut self,
        state: &mut GroupState<'a>,
        cluster: ClusterIndex,
        replica_counts: &[u32],
    ) -> Option<ClusterSelection> {
        let mut try_fit = |scope| self.try_fit(state, cluster, replica_counts, scope);
        match try_fit(FitScope::ExistingNodes).or_else(|_| try_fit(FitScope::WithScaleUp)) {
            Ok(fit) => Some((cluster, AssignmentOutcome::Fitted(fit))),
            Err(reason) => {
                state.filter_reasons.push((self.get_member(cluster).name.clone(), reason));
                let is_forced = state.is_pinned() && !self.is_unreachable(cluster);
                is_forced.then_some((cluster, AssignmentOutcome::Retained(ScheduleStatus::InsufficientCapacity)))
            }
        }
    }

    /// Prefers a cluster whose existing nodes suffice, and otherwise the cheapest scale-up.
    pub fn select_best_cluster(
        &mut self,
        state: &mut GroupState<'a>,
        candidates: &[CandidateCluster],
        replica_counts: &[u32],
    ) -> Option<ClusterSelection> {
        if state.is_pinned() {
            return self.try_cluster(state, candidates.first()?.cluster, replica_counts);
        }
        let request = self.build_request(state, None, replica_counts);
        let is_untried = |candidate: &CandidateCluster| state.known_rejections.get(candidate.cluster.0) != Some(&true);
        let candidates = candidates.iter().copied().filter(is_untried).collect_vec();
        let (cluster, fit) = self
            .select_existing_capacity(&candidates, &request)
            .or_else(|| self.select_cheapest_scale_up(state, &candidates, &request))?;
        Some((cluster, AssignmentOutcome::Fitted(fit)))
    }

    /// Tries `candidates` in ascending order of rank, then in descending order of available CPU.
    fn select_existing_capacity(
        &mut self,
        candidates: &[CandidateCluster],
        request: &PlacementRequest,
    ) -> Option<(ClusterIndex, FitResult)> {
        let get_priority = |&CandidateCluster { cluster, rank }: &CandidateCluster| {
            Some((Reverse(rank), self.get_simulation(cluster)?.get_available_cpu(), Reverse(cluster)))
        };
        let mut queue: BinaryHeap<_> = candidates.iter().filter_map(get_priority).collect();
        while let Some((.., Reverse(cluster))) = queue.pop() {
            let simulation = self.get_simulation(cluster)?;
            if simulation.may_fit(request)
                && let Ok(fit) = simulation.try_fit(request, FitScope::ExistingNodes)
            {
                return Some((cluster, fit));
            }
        }
        None
    }

    /// Branch and bound: simulates `candidates` in ascending order of a lower bound on their price, until no other can
    /// be cheaper. Rank breaks ties. If none can scale up, records a filter reason for each.
    fn select_cheapest_scale_up(
        &mut self,
        state: &mut GroupState,
        candidates: &[CandidateCluster],
        request: &PlacementRequest,
    ) -> Option<(ClusterIndex, FitResult)> {
        let uses_bound = !self.options.is_exhaustive;
        let get_priority = |&CandidateCluster { cluster, rank }: &CandidateCluster| {
            let simulation = self.get_simulation(cluster);
            let bound =
                simulation.and_then(|it| if uses_bound { it.bound_scale_up_price(request) } else { Some(Price::ZERO) });
            // A cluster that is certain to fail comes last, and is visited only for its reason.
            Reverse((bound.is_none(), bound.unwrap_or_default(), rank, cluster))
        };
        let mut queue: BinaryHeap<_> = candidates.iter().map(get_priority).collect();
        let (mut best, mut reasons) = (None::<(_, FitResult)>, Vec::new());
        while let Some(Reverse(priority @ (.., rank, cluster))) = queue.pop()
            && best.as_ref().is_none_or(|(best_priority, _)| priority < *best_priority)
        {
            let simulation = self.get_simulation(cluster).ok_or(FilterReason::Unreachable);
            match simulation.and_then(|simulation| simulation.try_scale_up(request, uses_bound)) {
                Ok(fit) => {
                    debug_assert!(priority.1 <= fit.price, "the bound {} exceeds the price {}", priority.1, fit.price);
                    let found = ((false, fit.price, rank, cluster), fit);
                    best = best.into_iter().chain([found]).min_by_key(|(priority, _)| *priority);
                }
                Err(reason) => reasons.push((cluster, reason)),
            }
        }
        if best.is_none() {
            let reasons = reasons.into_iter().map(|(cluster, reason)| (self.get_member(cluster).name.clone(), reason));
            state.filter_reasons.extend(reasons);
        }
        best.map(|((.., cluster), fit)| (cluster, fit))
    }
}
