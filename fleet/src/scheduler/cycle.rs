//! The state that all groups share during one scheduling cycle.

use std::{rc::Rc, time::Duration};

use berth_api::{fleet::TargetCluster, workload_rule::Lifecycle};
use itertools::Itertools;
use jiff::Timestamp;
use rustc_hash::FxHashMap;

use super::{
    cluster_simulation::ClusterSimulation,
    group_state::GroupState,
    index::{ClusterIndex, GroupIndex},
    member_snapshot::{MemberCapacity, MemberSnapshot},
    request::{PlacementRequest, ReplicaRequest, ScheduleRequest},
    result::FilterReason,
};
use crate::model::{GroupWorkload, ObjectGroup, PlacementConstraints, compute_digest};

#[derive(Clone, Copy, Debug, Default)]
pub struct SchedulerOptions {
    pub reservation_ttl: Duration,
    pub skip_capacity_relocate: bool,
    pub multi_cluster_capacity: bool,
    /// Simulates a scale-up on every cluster. It is slow, and serves to verify that the bounds change no choice.
    pub is_exhaustive: bool,
}

/// A cluster that satisfies a group's constraints.
#[derive(Clone, Copy)]
pub struct CandidateCluster {
    pub cluster: ClusterIndex,
    /// Its rank under the ordered cluster selector. A lower rank is preferred.
    pub rank: usize,
}

pub struct SchedulingCycle<'a> {
    pub options: SchedulerOptions,
    pub now: Timestamp,
    /// How many groups of each policy are being relocated.
    pub relocations_by_policy: FxHashMap<Option<&'a str>, u32>,
    members: &'a [MemberSnapshot],
    has_namespaced_members: bool,
    clusters_by_name: FxHashMap<&'a str, ClusterIndex>,
    /// One for each member. They are built lazily, so that a cycle without changes simulates nothing.
    simulations: Vec<Option<ClusterSimulation<'a>>>,
    /// For each member, the replicas that are assigned to it and not yet bound.
    reservations: Vec<Vec<PlacementRequest<'a>>>,
    /// By the address of the constraints, which all the groups of a policy share.
    candidate_cache: FxHashMap<*const PlacementConstraints, Rc<[CandidateCluster]>>,
}

impl<'a> SchedulingCycle<'a> {
    pub fn new(members: &'a [MemberSnapshot], options: SchedulerOptions, now: Timestamp) -> Self {
        let names = members.iter().map(|member| member.name.as_str());
        Self {
            options,
            now,
            relocations_by_policy: FxHashMap::default(),
            members,
            has_namespaced_members: members.iter().any(|member| member.namespaces.is_some()),
            clusters_by_name: names.zip((0..).map(ClusterIndex)).collect(),
            simulations: members.iter().map(|_| None).collect(),
            reservations: members.iter().map(|_| Vec::new()).collect(),
            candidate_cache: FxHashMap::default(),
        }
    }

    /// Records the unbound replicas of `request` as reservations. The group's own reservation ends if it has expired,
    /// or if all its replicas are known to be bound. Every group must be registered before any is scheduled.
    pub fn register_group(&mut self, index: GroupIndex, request: ScheduleRequest<'a>) -> GroupState<'a> {
        let ScheduleRequest { group, current, is_relocating } = request;
        let reserved_until = current.reserved_until.as_ref().map(|time| time.0).filter(|expiry| *expiry > self.now);
        let mut is_fully_bound = true;
        for target in &current.targets {
            let Some(cluster) = self.find_cluster(&target.cluster) else { continue };
            let Some(capacity) = self.get_capacity(cluster) else {
                is_fully_bound = false;
                continue;
            };
            let request_unbound_replicas = |workload: &'a GroupWorkload| {
                let pod_count = workload.count_pods(target.get_replicas(&workload.id));
                let unbound = pod_count.saturating_sub(capacity.count_bound_pods(&workload.id));
                // Without a reservation, only the pods that exist count.
                let count = match reserved_until {
                    Some(_) => unbound,
                    None => unbound.min(capacity.count_pending_pods(&workload.id)),
                };
                let is_periodic = workload.template.lifecycle == Lifecycle::Periodic;
                (count > 0 && !is_periodic).then(|| ReplicaRequest::new(workload, count, false))
            };
            let replicas = group.workloads.iter().filter_map(request_unbound_replicas).collect_vec();
            if !replicas.is_empty() {
                is_fully_bound = false;
                self.reservations[cluster.0].push(PlacementRequest::new(index, replicas));
            }
        }
        let reserved_until = reserved_until.filter(|_| !is_fully_bound);
        *self.relocations_by_policy.entry(group.policy_name.as_deref()).or_default() += u32::from(is_relocating);
        let (filter_reasons, known_rejections) = Default::default();
        GroupState { index, group, current, is_relocating, reserved_until, filter_reasons, known_rejections }
    }

    /// Returns an in-process digest of the reservations on each member.
    pub fn list_reservation_digests(&self) -> impl Iterator<Item = u64> {
        self.reservations.iter().map(|reservations| {
            let replicas = reservations.iter().flat_map(|reservation| &reservation.replicas);
            compute_digest(replicas.map(|it| (&it.workload.id, it.workload.template.digest, it.count)).collect_vec())
        })
    }

    pub fn find_cluster(&self, name: &str) -> Option<ClusterIndex> {
        self.clusters_by_name.get(name).copied()
    }

    pub fn get_member(&self, cluster: ClusterIndex) -> &'a MemberSnapshot {
        &self.members[cluster.0]
    }

    /// Returns `None` if `cluster` is unreachable.
    pub fn get_capacity(&self, cluster: ClusterIndex) -> Option<&'a MemberCapacity> {
        self.get_member(cluster).capacity.as_deref()
    }

    pub fn is_unreachable(&self, cluster: ClusterIndex) -> bool {
        self.get_capacity(cluster).is_none()
    }

    /// Returns the group's current target on `cluster`.
    pub fn find_target(&self, state: &GroupState<'a>, cluster: ClusterIndex) -> Option<&'a TargetCluster> {
        state.current.find_target(&self.get_member(cluster).name)
    }

    /// Returns `None` if `cluster` is unreachable.
    pub fn get_simulation(&mut self, cluster: ClusterIndex) -> Option<&mut ClusterSimulation<'a>> {
        let capacity = self.get_capacity(cluster)?;
        let published_catalog = self.get_member(cluster).published_catalog.as_deref();
        let build = || ClusterSimulation::new(capacity, published_catalog, &self.reservations[cluster.0]);
        Some(self.simulations[cluster.0].get_or_insert_with(build))
    }

    /// Returns the clusters that `group` may use, reachable or not, in ascending order of rank.
    pub fn list_candidates(&mut self, group: &ObjectGroup) -> Rc<[CandidateCluster]> {
        let candidates = self.list_selected_clusters(&group.constraints);
        if !self.has_namespaced_members {
            return candidates;
        }
        candidates.iter().copied().filter(|it| self.get_member(it.cluster).accepts_objects(group)).collect()
    }

    fn list_selected_clusters(&mut self, constraints: &PlacementConstraints) -> Rc<[CandidateCluster]> {
        let get_preference_key = |index: &usize| constraints.compute_preference_key(&self.members[*index].labels);
        let rank_clusters = || {
            let feasible = self.members.iter().positions(|member| filter_cluster(constraints, member).is_none());
            let tiers = feasible.sorted_by_key(get_preference_key).chunk_by(get_preference_key);
            let candidates = tiers.into_iter().enumerate().flat_map(|(rank, (_, indices))| {
                indices.map(move |index| CandidateCluster { cluster: ClusterIndex(index), rank })
            });
            candidates.collect()
        };
        self.candidate_cache.entry(std::ptr::from_ref(constraints)).or_insert_with(rank_clusters).clone()
    }

    /// Returns the name of each member that is not a candidate for `group`, with the reason.
    pub fn list_filtered_clusters(&self, group: &ObjectGroup) -> impl Iterator<Item = (String, FilterReason)> {
        self.members.iter().filter_map(|member| {
            let reason = filter_cluster(&group.constraints, member)
                .or_else(|| (!member.accepts_objects(group)).then_some(FilterReason::OutsideNamespaces))?;
            Some((member.name.clone(), reason))
        })
    }
}

fn filter_cluster(constraints: &PlacementConstraints, member: &MemberSnapshot) -> Option<FilterReason> {
    if !constraints.selects_cluster(&member.labels) {
        return Some(FilterReason::NotSelected);
    }
    member.is_leaving.then_some(FilterReason::Leaving)
}
