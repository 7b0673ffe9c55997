//! Assigns each group to its clusters. Pure: no I/O, clock or async.
//!
//! [`schedule_groups`] runs one scheduling cycle over a snapshot of the members. Groups that are already placed go
//! first, and keep their clusters unless they must be rescheduled. A group is scheduled either on a single cluster or
//! by its spread constraints. In both cases, cluster selection tests each candidate by simulating the group's pods
//! there with berth's own node scheduler, and the result is then committed to the simulation.

mod admission;
mod available_resources;
mod catalog_cache;
mod cluster_selection;
mod cluster_simulation;
mod commit;
mod covering_cost;
mod cycle;
mod divided_workloads;
mod failover;
mod fit_simulation;
mod group_division;
mod group_state;
mod index;
mod limit_range;
mod member_snapshot;
mod quota;
mod replica_division;
mod request;
mod result;
mod scale_up_bound;
mod single_cluster;
mod split;
mod spread;
mod waiting_cache;

use berth_api::fleet::GroupPlacement;
use itertools::Itertools;
use jiff::Timestamp;

pub use self::{
    covering_cost::CoveringCost,
    cycle::SchedulerOptions,
    divided_workloads::DividedWorkloads,
    group_division::{DivisionRow, divide_rows},
    member_snapshot::{Contact, MemberCapacity, MemberPod, MemberSnapshot, index_pod_sets, resolve_pools},
    replica_division::{compute_next_replicas, divide_replicas},
    request::ScheduleRequest,
    result::{FilterReason, FilterReasons, ScheduleResult, ScheduleStatus},
    waiting_cache::WaitingGroupCache,
};
use self::{
    cycle::SchedulingCycle,
    failover::remove_abandoned_targets,
    group_state::{AssignmentOutcome, GroupState, ProposalResult},
    index::GroupIndex,
};
use crate::model::migrate_shapes;

/// Returns one result for each of `requests`. Earlier requests have priority.
pub fn schedule_groups(
    requests: &[ScheduleRequest],
    members: &[MemberSnapshot],
    options: SchedulerOptions,
    now: Timestamp,
    cache: &mut WaitingGroupCache,
) -> Vec<ScheduleResult> {
    let placements = requests.iter().map(|request| migrate_shapes(request.current, request.group)).collect_vec();
    let outage_starts = members.iter().filter_map(|it| Some((it.name.as_str(), it.get_outage_start()?))).collect();
    let surviving_placements = (requests.iter().zip(&placements))
        .map(|(request, placement)| remove_abandoned_targets(request.group, placement, &outage_starts, now))
        .collect_vec();
    let mut cycle = SchedulingCycle::new(members, options, now);
    let mut queue = Vec::with_capacity(requests.len());
    for (index, (request, current)) in requests.iter().zip(&placements).enumerate() {
        queue.push(cycle.register_group(GroupIndex(index), ScheduleRequest { current, ..*request }));
    }
    cache.start_cycle(&cycle, members);
    queue.sort_by_key(|state| state.current.targets.is_empty());
    let results = queue.into_iter().map(|mut state| {
        let (index, group) = (state.index, state.group);
        let result = cache.reuse_result(&mut cycle, &mut state).unwrap_or_else(|| {
            let result = schedule_group(&mut cycle, state, surviving_placements[index.0].as_ref(), cache);
            cache.record_result(group, &result);
            result
        });
        (index, result)
    });
    results.sorted_by_key(|(index, _)| *index).map(|(_, result)| result).collect()
}

fn propose_placement<'a>(cycle: &mut SchedulingCycle<'a>, state: &mut GroupState<'a>) -> ProposalResult {
    let proposal = match &state.group.constraints.spread {
        _ if state.group.validation_error.is_some() => Err(ScheduleStatus::Invalid),
        Some(spread) => cycle.schedule_spread(state, spread),
        None => cycle.schedule_single_cluster(state),
    }?;
    let mut outcomes = proposal.assignments.iter().map(|assignment| &assignment.outcome);
    match outcomes.any(|outcome| matches!(outcome, AssignmentOutcome::Retained(ScheduleStatus::Reserved))) {
        true => Err(ScheduleStatus::Reserved),
        false => Ok(proposal),
    }
}

/// `surviving` is the group's placement without the targets that it abandons, if it has any. It keeps those targets
/// unless other clusters take their replicas.
fn schedule_group<'a>(
    cycle: &mut SchedulingCycle<'a>,
    mut state: GroupState<'a>,
    surviving: Option<&'a GroupPlacement>,
    cache: &mut WaitingGroupCache,
) -> ScheduleResult {
    let failover = surviving.and_then(|current| {
        let (filter_reasons, known_rejections) = Default::default();
        let mut trial = GroupState { current, reserved_until: None, filter_reasons, known_rejections, ..state };
        let proposal = propose_placement(cycle, &mut trial).ok();
        state.filter_reasons.append(&mut trial.filter_reasons);
        let proposal = proposal.filter(|it| it.status.is_complete() || it.assignments.len() > current.targets.len())?;
        (state.current, state.reserved_until) = (current, None);
        Some(proposal)
    });
    let (placement, mut status) = match failover.map_or_else(|| propose_placement(cycle, &mut state), Ok) {
        Ok(proposal) => {
            let fitted = proposal.assignments.iter().filter(|it| matches!(it.outcome, AssignmentOutcome::Fitted(_)));
            fitted.for_each(|assignment| cache.mark_changed(assignment.cluster));
            cycle.commit_placement(&state, proposal)
        }
        Err(status) => cycle.keep_placement(&state, status),
    };
    let mut reasons = state.filter_reasons;
    match status {
        ScheduleStatus::Placed | ScheduleStatus::Split => {
            reasons =
                state.group.list_unverified_objects().map(|key| (key.to_string(), FilterReason::NoRule)).collect();
            if !reasons.is_empty() {
                status = ScheduleStatus::Unverified;
            }
        }
        ScheduleStatus::Invalid | ScheduleStatus::Reserved | ScheduleStatus::Unreachable => {}
        _ => reasons.extend(cycle.list_filtered_clusters(state.group)),
    }
    ScheduleResult { placement, status, filter_reasons: FilterReasons::new(reasons).into() }
}
