//! Writes the finalizer, the status and the Events of each NodePool.

use std::sync::Arc;

use berth_api::{
    condition::build_condition,
    labels,
    node_pool::{LimitValue, NodePoolStatus, READY_CONDITION},
    price::Price,
    resources::Resources,
};
use berth_scheduling::{ClusterSnapshot, NodeInfo};
use itertools::Itertools;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{Resource, ResourceExt};
use serde_json::json;

use crate::{
    Now,
    action::{Action, ActionKey},
    context::{Context, build_event_action},
    kubernetes_event::EventReason,
    state::{ClusterState, StatePool},
    uninstall::build_finalizer_removal_patch,
};

/// `cluster` includes the nodes that are in flight. Of several releases, only the oldest writes.
pub fn reconcile_pools(state: &ClusterState, cluster: &ClusterSnapshot, context: &mut Context, now: &Now) {
    if state.pools.is_empty() || !state.ownership.owns(None, now.time()) {
        return;
    }
    let named = cluster.nodes.iter().filter_map(|node| Some((node.node_group.as_ref()?.get_pool_name()?, &**node)));
    let nodes_by_pool = named.into_group_map();
    for pool in state.pools.values() {
        let nodes = nodes_by_pool.get(&*pool.name).map_or(&[][..], Vec::as_slice);
        context.start(ActionKey::NodePool(pool.name.clone()), |_| list_actions(pool, nodes, state, now));
    }
}

fn list_actions(pool: &Arc<StatePool>, nodes: &[&NodeInfo], state: &ClusterState, now: &Now) -> Vec<Action> {
    let (object, finalizer) = (&pool.object, labels::TERMINATION_FINALIZER);
    if pool.is_deleted() && nodes.is_empty() {
        let patch = build_finalizer_removal_patch(object, finalizer);
        return Vec::from_iter(patch.map(|patch| Action::PatchNodePool { pool: pool.clone(), patch }));
    }
    if !pool.is_deleted() && !object.finalizers().iter().any(|it| it == finalizer) {
        let finalizers = object.finalizers().iter().map(String::as_str).chain([finalizer]).collect_vec();
        // The write's reply causes the next scan, which writes the status.
        return vec![Action::PatchNodePool {
            pool: pool.clone(),
            patch: json!({"metadata": {"finalizers": finalizers}}),
        }];
    }
    let (old, status) = (object.status.clone().unwrap_or_default(), build_status(pool, nodes, state, now));
    if status == old {
        return Vec::new();
    }
    let is_new = |ready: &&Condition| {
        !old.conditions.iter().any(|it| (&it.type_, &it.message) == (&ready.type_, &ready.message))
    };
    let event = status.conditions.last().filter(is_new).map(|ready| {
        let reason = if ready.status == "True" { EventReason::NodePoolReady } else { EventReason::NodePoolNotReady };
        build_event_action(object.object_ref(&()), reason, &ready.message)
    });
    // A merge patch keeps the entries that it does not name.
    let mut patch = json!({"status": status});
    old.resources
        .keys()
        .filter(|key| !status.resources.contains_key(*key))
        .for_each(|key| patch["status"]["resources"][key] = json!(null));
    [Action::PatchNodePoolStatus { pool: pool.clone(), patch }].into_iter().chain(event).collect()
}

/// The last condition is `Ready`.
fn build_status(pool: &StatePool, nodes: &[&NodeInfo], state: &ClusterState, now: &Now) -> NodePoolStatus {
    let pools = state.get_pools();
    let cause = pools.unavailable.iter().find(|(name, _)| **name == *pool.name).map(|(_, cause)| cause.as_str());
    let validation = pool.pool.as_ref().err().map(|error| ("ValidationFailed", error.as_str()));
    let deletion = cause.filter(|_| pool.is_deleted()).map(|cause| ("Terminating", cause));
    let class = cause.filter(|_| validation.or(deletion).is_none()).map(|cause| ("NodeClassNotReady", cause));

    let previous = pool.object.status.as_ref().map_or(&[][..], |status| &status.conditions);
    let build = |(name, failure, success): (&str, Option<(&str, &str)>, &str)| {
        let (reason, message) = failure.unwrap_or((name, success));
        let condition = build_condition(previous, name, failure.is_none(), reason, message, now.time());
        Condition { observed_generation: pool.object.metadata.generation, ..condition }
    };
    let conditions = [
        ("ValidationSucceeded", validation, ""),
        ("NodeClassReady", class.or(validation), ""),
        (READY_CONDITION, deletion.or(validation).or(class), "the pool can launch nodes"),
    ];
    let mut resources = Resources::default();
    nodes.iter().for_each(|node| resources += &node.list_capacity());
    NodePoolStatus {
        conditions: conditions.map(build).into(),
        nodes: nodes.len() as i64,
        resources: resources.to_list().into_iter().map(|(name, amount)| (name, LimitValue(amount.0))).collect(),
        hourly_cost: format!("{:.4}", nodes.iter().map(|node| node.usage.hourly_cost).sum::<Price>()),
    }
}
