//! Takes groups off a cluster that is in an outage, and returns them to a preferred cluster.

use berth_api::fleet::{GroupPlacement, TargetCluster};
use itertools::Itertools;
use jiff::Timestamp;
use rustc_hash::FxHashMap;

use super::{
    cluster_selection::ClusterSelection,
    cycle::{CandidateCluster, SchedulingCycle},
    group_state::GroupState,
    index::ClusterIndex,
    member_snapshot::Contact,
};
use crate::model::ObjectGroup;

fn has_elapsed(start: Timestamp, seconds: u32, now: Timestamp) -> bool {
    now.duration_since(start).as_secs() >= seconds.into()
}

/// Returns `placement` without the targets that `group` does not wait for, or `None` if there is no such target. Those
/// are in an outage, and either never received the group or have exceeded its policy's failover delay.
pub fn remove_abandoned_targets(
    group: &ObjectGroup,
    placement: &GroupPlacement,
    outage_starts: &FxHashMap<&str, Timestamp>,
    now: Timestamp,
) -> Option<GroupPlacement> {
    let is_abandoned = |target: &TargetCluster| {
        outage_starts.get(target.cluster.as_str()).is_some_and(|start| {
            let failover = group.constraints.failover.filter(|_| !group.may_have_data());
            target.undelivered || failover.is_some_and(|failover| has_elapsed(*start, failover.after_seconds, now))
        })
    };
    (!group.constraints.is_pinned() && placement.targets.iter().any(is_abandoned)).then(|| GroupPlacement {
        targets: placement.targets.iter().filter(|target| !is_abandoned(target)).cloned().collect(),
        ..placement.clone()
    })
}

impl<'a> SchedulingCycle<'a> {
    /// Selects one of `candidates` that is preferred to `current`, if the group's policy lets it return now.
    pub fn try_failback(
        &mut self,
        state: &mut GroupState<'a>,
        current: ClusterIndex,
        candidates: &[CandidateCluster],
        replica_counts: &[u32],
    ) -> Option<ClusterSelection> {
        let (failback, policy_name) = (state.group.constraints.failback?, state.group.policy_name.as_deref());
        let relocation_count = self.relocations_by_policy.get(&policy_name).copied().unwrap_or(0);
        if relocation_count >= failback.max_concurrent_groups
            || state.is_relocating
            || state.reserved_until.is_some()
            || !state.group.is_stateless()
        {
            return None;
        }
        let current_rank = candidates.iter().find(|candidate| candidate.cluster == current)?.rank;
        let is_stable = |candidate: &CandidateCluster| {
            matches!(self.get_member(candidate.cluster).contact,
                Some(Contact::ReachableSince(start)) if has_elapsed(start, failback.after_seconds, self.now))
        };
        let preferred = candidates.iter().copied().filter(|it| it.rank < current_rank && is_stable(it)).collect_vec();
        let selection = self.select_best_cluster(state, &preferred, replica_counts)?;
        self.relocations_by_policy.insert(policy_name, relocation_count + 1);
        Some(selection)
    }
}
