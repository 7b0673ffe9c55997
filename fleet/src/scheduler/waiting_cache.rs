//! Remembers why groups are waiting, so that a group is tried again only on the clusters that have changed.

use std::sync::Arc;

use berth_cloudprovider::published_catalog::PublishedCatalog;
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::{
    cycle::SchedulingCycle,
    group_state::GroupState,
    index::ClusterIndex,
    member_snapshot::{MemberCapacity, MemberSnapshot},
    result::{ScheduleResult, ScheduleStatus},
};
use crate::model::{ObjectGroup, compute_digest};

/// All that a fit on one member depends on.
struct MemberInputs {
    capacity: Option<Arc<MemberCapacity>>,
    published_catalog: Option<Arc<PublishedCatalog>>,
    reservations_digest: u64,
}

impl PartialEq for MemberInputs {
    fn eq(&self, other: &Self) -> bool {
        let to_key = |inputs: &Self| {
            let addresses =
                (inputs.capacity.as_ref().map(Arc::as_ptr), inputs.published_catalog.as_ref().map(Arc::as_ptr));
            (addresses, inputs.reservations_digest)
        };
        to_key(self) == to_key(other)
    }
}

struct WaitingGroup {
    group_digest: u64,
    /// The revision of each member when it last rejected the group.
    revisions: Vec<u64>,
    result: ScheduleResult,
}

/// It is kept from one scheduling cycle to the next, and is valid for one set of options.
#[derive(Default)]
pub struct WaitingGroupCache {
    /// Of the names, labels and scopes of the members, in order.
    members_digest: u64,
    /// For each member. `None` once a group has been committed to it.
    inputs: Vec<Option<MemberInputs>>,
    revisions: Vec<u64>,
    /// By group ID, the groups that were waiting in the previous cycle, and those that are in this one.
    previous: FxHashMap<String, WaitingGroup>,
    current: FxHashMap<String, WaitingGroup>,
}

fn compute_group_digest(group: &ObjectGroup) -> u64 {
    let objects = group.objects.iter().map(|object| (&object.key, object.has_volumes)).collect_vec();
    let workloads = group.workloads.iter().map(|workload| {
        let template = &workload.template;
        (
            &workload.id,
            workload.replicas,
            workload.max_replicas,
            template.digest,
            template.pods_per_replica,
            template.is_divisible,
        )
    });
    compute_digest((group.constraints.digest, objects, workloads.collect_vec(), &group.validation_error))
}

impl WaitingGroupCache {
    /// Increments the revision of each member that has changed. Every group must be registered with `cycle`.
    pub(super) fn start_cycle(&mut self, cycle: &SchedulingCycle, members: &[MemberSnapshot]) {
        let identities = members.iter().map(|it| (&it.name, &it.labels, it.is_leaving, &it.namespaces));
        let members_digest = compute_digest(identities.collect_vec());
        if members_digest != self.members_digest {
            let inputs = members.iter().map(|_| None).collect();
            *self = Self { members_digest, inputs, revisions: vec![0; members.len()], ..Self::default() };
        }
        self.previous = std::mem::take(&mut self.current);
        for (index, (member, reservations_digest)) in members.iter().zip(cycle.list_reservation_digests()).enumerate() {
            let inputs = Some(MemberInputs {
                capacity: member.capacity.clone(),
                published_catalog: member.published_catalog.clone(),
                reservations_digest,
            });
            self.revisions[index] += u64::from(self.inputs[index] != inputs);
            self.inputs[index] = inputs;
        }
    }

    pub(super) fn mark_changed(&mut self, cluster: ClusterIndex) {
        self.inputs[cluster.0] = None;
        self.revisions[cluster.0] += 1;
    }

    /// Returns the previous result of a waiting group if neither it nor any of its candidate clusters has changed.
    /// Otherwise adds to `state` the rejections that still hold.
    pub(super) fn reuse_result(
        &mut self,
        cycle: &mut SchedulingCycle,
        state: &mut GroupState,
    ) -> Option<ScheduleResult> {
        let (id, waiting) = self.previous.remove_entry(&state.group.id)?;
        if !state.current.targets.is_empty() || waiting.group_digest != compute_group_digest(state.group) {
            return None;
        }
        let is_unchanged = |cluster: ClusterIndex| waiting.revisions[cluster.0] == self.revisions[cluster.0];
        if cycle.list_candidates(state.group).iter().all(|candidate| is_unchanged(candidate.cluster)) {
            return Some(self.current.entry(id).or_insert(waiting).result.clone());
        }
        // The replicas that a spread asks of one cluster depend on the others.
        if state.group.constraints.spread.is_none() {
            state.known_rejections = (0..self.revisions.len()).map(ClusterIndex).map(is_unchanged).collect();
            let reasons = waiting.result.filter_reasons.by_name.iter();
            state
                .filter_reasons
                .extend(reasons.filter(|(name, _)| cycle.find_cluster(name).is_some_and(is_unchanged)).cloned());
        }
        None
    }

    pub(super) fn record_result(&mut self, group: &ObjectGroup, result: &ScheduleResult) {
        if result.status == ScheduleStatus::Waiting {
            let (group_digest, revisions) = (compute_group_digest(group), self.revisions.clone());
            self.current.insert(group.id.clone(), WaitingGroup { group_digest, revisions, result: result.clone() });
        }
    }
}
