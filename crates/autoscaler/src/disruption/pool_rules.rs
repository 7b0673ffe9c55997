//! The rules by which a node is removed, from its NodePool or else from the `scaleDown` settings.

use std::{sync::Arc, time::Duration};

use berth_api::{
    labels,
    node_pool::{ConsolidationDelay, ConsolidationPolicy},
};
use itertools::Itertools;

use super::{candidates::Candidate, eviction_blockers::list_blockers};
use crate::{
    Now,
    state::{ClusterState, DisruptionReason, NodePhase, StateNode},
};

/// How long `node` must be empty, or lose no pod, before it may be removed. `None` if it never may.
pub fn get_idle_delay(state: &ClusterState, node: &StateNode) -> Option<Duration> {
    match state.get_node_pool(node).map_or(ConsolidationDelay::FromSettings, |pool| pool.policy.delay) {
        ConsolidationDelay::FromSettings => Some(state.settings.scale_down.node_unneeded_duration.0),
        ConsolidationDelay::After(delay) => Some(delay),
        ConsolidationDelay::Never => None,
    }
}

/// The age from which the pods of `node` may be moved to save money. `None` if they never may.
pub fn get_consolidation_age(state: &ClusterState, node: &StateNode) -> Option<Duration> {
    let settings = &state.settings.scale_down;
    let Some(pool) = state.get_node_pool(node) else { return settings.consolidate.then_some(settings.min_node_age.0) };
    match pool.policy.delay {
        _ if pool.policy.consolidation == ConsolidationPolicy::WhenEmpty => None,
        ConsolidationDelay::FromSettings => Some(settings.min_node_age.0),
        _ => get_idle_delay(state, node),
    }
}

pub fn get_max_age(state: &ClusterState, node: &StateNode) -> Option<Duration> {
    let from_settings = state.settings.scale_down.max_node_age.map(|age| age.0);
    state.get_node_pool(node).map_or(from_settings, |pool| pool.policy.expire_after)
}

/// The time after which a drain of `node` that cannot be cancelled ends, whatever protects its pods.
pub fn get_drain_deadline(state: &ClusterState, node: &StateNode) -> Option<Duration> {
    state.get_node_pool(node)?.policy.termination_grace_period
}

/// The nodes of deleted pools, and those that exceed the `replicas` of theirs. Those with the fewest pods come first.
pub fn find_retired_nodes<'a>(state: &'a ClusterState, now: &Now) -> Vec<Candidate<'a>> {
    let mut candidates = Vec::new();
    for pool in state.pools.values() {
        let (retained_count, message) = match pool.pool.as_ref().ok().and_then(|pool| pool.replicas) {
            _ if pool.is_deleted() => (0, format!("its NodePool {} is being deleted", pool.name)),
            Some(replicas) => (replicas, format!("its NodePool {} has more than {replicas} nodes", pool.name)),
            None => continue,
        };
        let is_member = |node: &&Arc<StateNode>| {
            node.phase == NodePhase::Active && node.get_label(labels::NODE_POOL) == Some(&pool.name)
        };
        let nodes = state.list_managed_nodes().filter(is_member).collect_vec();
        let surplus_count = nodes.len().saturating_sub(retained_count);
        let ordered = nodes.into_iter().filter(|_| surplus_count > 0).sorted_by_cached_key(|node| {
            let is_blocked = find_retirement_blocker(state, node, now).is_some();
            (is_blocked, node.is_ready, state.list_workload_pods(&node.name).count(), node.name.clone())
        });
        candidates.extend(ordered.take(surplus_count).map(|node| (node, DisruptionReason::Deleted, message.clone())));
    }
    candidates
}

/// A message for the user on what keeps a retired node. Without a drain deadline, no work is lost for it.
pub fn find_retirement_blocker(state: &ClusterState, node: &StateNode, now: &Now) -> Option<String> {
    if get_drain_deadline(state, node).is_some() {
        return None;
    }
    node.get_protection(now).map(|mark| format!("the node is marked {mark}")).or_else(|| {
        let blockers = list_blockers(state, node, DisruptionReason::Drifted, now).filter(|(_, it)| it.protects_work());
        blockers.min_by_key(|(pod, _)| *pod).map(|(pod, blocker)| format!("pod {pod} {blocker}"))
    })
}
