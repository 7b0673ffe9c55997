//! The sequences of actions that evict a pod and terminate a node, and the checks between their steps.

use std::sync::Arc;

use berth_api::partial_pod::Partial;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tracing::info;

use super::eviction_blockers::{EvictionStrategy, select_eviction_strategy};
use crate::{
    Now, Set,
    action::{Action, ActionError, LiveOwner, LiveWorkload, WorkloadRead},
    action_queue::Expectation,
    context::{Context, build_event_action},
    kubernetes_event::EventReason,
    patches::build_untaint_patch,
    state::{ClusterState, DisruptionReason, Key, StateNode, StatePod},
};

/// A larger workload is judged by the cache alone: its list is slow, and one replica matters little to it.
const MAX_LISTED_REPLICAS: usize = 500;

pub fn build_cancellation(node: &Arc<StateNode>, reason: &str) -> [Action; 2] {
    let event = build_event_action(
        node.to_object_reference(),
        EventReason::RemovalCancelled,
        format!("The node stays: {reason}"),
    );
    [Action::PatchNode { node: node.clone(), patch: build_untaint_patch(node) }, event]
}

/// Reads from the API server first, since the cache may not show yet that the pod has been protected or replaced, or
/// that its workload has lost other replicas.
pub fn build_eviction(pod: &Arc<StatePod>, reason: DisruptionReason, state: &ClusterState) -> Vec<Action> {
    let note = format!("Node {} is being removed as {reason}", pod.node.as_deref().unwrap_or_default());
    let event = build_event_action(pod.to_object_reference(), EventReason::Evicted, note);
    let workload_read = build_workload_read(pod, reason, state).map(Action::ReadWorkloadBeforeEviction);
    vec![
        workload_read.unwrap_or_else(|| Action::ReadPodBeforeEviction(pod.clone())),
        Action::EvictPod(pod.clone()),
        event,
    ]
}

/// `None` unless berth alone guards the workload's availability. The Eviction API enforces a PodDisruptionBudget.
fn build_workload_read(pod: &Arc<StatePod>, reason: DisruptionReason, state: &ClusterState) -> Option<WorkloadRead> {
    let controller = pod
        .get_controller()
        .filter(|_| reason.is_voluntary() && state.list_disruption_budgets(pod).next().is_none())?;
    let replicas =
        Some(state.list_replicas(pod, &controller)).filter(|replicas| replicas.len() <= MAX_LISTED_REPLICAS)?;
    let mut selector = pod.info.labels.clone();
    selector.retain(|key, value| replicas.iter().all(|replica| replica.info.labels.get(key) == Some(value)));
    let owner = state.get_parent(&controller).unwrap_or(&controller).clone();
    Some(WorkloadRead { pod: pod.clone(), reason, owner, replicas, selector })
}

/// Caches what the API server has shown of the workload, and returns whether the eviction may proceed.
pub fn record_workload(read: &WorkloadRead, current: LiveWorkload, state: &mut ClusterState, now: &Now) -> bool {
    let listed: Set<_> = current.pods.iter().filter_map(|pod| pod.uid()).collect();
    for replica in read.replicas.iter().filter(|replica| !listed.contains(&*replica.uid)) {
        // A replica that has changed since may only have left the selector.
        if state.pods.get(&replica.key).is_some_and(|cached| cached.version == replica.version) {
            state.remove::<Partial<Pod>>(&replica.key, now.time());
        }
    }
    current.pods.into_iter().for_each(|pod| state.update_if_present(pod, now.time()));
    match current.owner {
        Some(LiveOwner::Deployment(deployment)) => state.update_if_present(*deployment, now.time()),
        Some(LiveOwner::StatefulSet(set)) => state.update_if_present(*set, now.time()),
        None => {}
    }
    let pod = state.pods.get(&read.pod.key).filter(|_| is_still_evictable(&read.pod, state, now));
    pod.is_some_and(|pod| select_eviction_strategy(state, pod, read.reason, now) == Ok(EvictionStrategy::Evict))
}

pub fn is_still_evictable(pod: &StatePod, state: &ClusterState, now: &Now) -> bool {
    let current = state.pods.get(&pod.key).filter(|current| current.uid == pod.uid && !current.is_terminating());
    current.is_some_and(|current| current.get_protection(now).is_none())
}

pub fn record_eviction(pod: &StatePod, state: &mut ClusterState) -> Expectation {
    state.expect_replacement(pod);
    state.metrics.evictions.inc();
    Expectation::PodTerminating { key: pod.key.clone(), uid: pod.uid.clone() }
}

/// Waits for the fence, and then reads from the API server whether `node` is drained. `ignored_pods` are UIDs.
pub fn build_final_check(node: &Arc<StateNode>, reason: DisruptionReason, ignored_pods: Vec<Key>) -> [Action; 2] {
    [Action::ConfirmClosure(node.name.clone()), Action::ReadDrainedNode { node: node.clone(), reason, ignored_pods }]
}

/// Fails unless `current` shows that `node` is still to be removed, and has no workload pod besides `ignored_pods`.
pub fn verify_drained(
    node: &StateNode,
    reason: DisruptionReason,
    ignored_pods: &[Key],
    current: &ClusterState,
    now: &Now,
) -> Result<(), ActionError> {
    let is_unchanged = |current: &Arc<StateNode>| {
        let is_protected = reason.is_voluntary() && current.get_protection(now).is_some();
        current.object.uid() == node.object.uid() && current.get_disruption_reason().is_some() && !is_protected
    };
    let is_empty = current.list_workload_pods(&node.name).all(|pod| ignored_pods.contains(&pod.uid));
    if is_empty && current.nodes.get(&node.name).is_some_and(is_unchanged) {
        Ok(())
    } else {
        Err(ActionError::Stale(format!("node {} or its pods have changed", node.name)))
    }
}

/// Terminates the instance, and only then deletes the Node. Last go the DaemonSet pods that were pending for it, since
/// the deletion of a Node does not make their controller remove them.
pub fn build_termination(
    node: &Arc<StateNode>,
    reason: DisruptionReason,
    state: &ClusterState,
    context: &Context,
) -> Vec<Action> {
    let may_exist =
        |id: &&str| reason != DisruptionReason::Lost || context.instance_snapshot.instances.contains_key(*id);
    let termination =
        node.get_instance_id().filter(may_exist).map(|id| Action::TerminateInstances(vec![id.to_owned()]));
    let pending_daemon_pods = state.list_unbound_pods().filter(|pod| pod.target_node.as_ref() == Some(&node.name));
    let evictions = pending_daemon_pods.cloned().map(Action::EvictPod);
    termination.into_iter().chain([Action::DeleteNode { node: node.clone(), reason }]).chain(evictions).collect()
}

pub fn record_removal(node: &StateNode, reason: DisruptionReason, state: &ClusterState) -> Expectation {
    info!(node = %node.name, %reason, "removed");
    state.metrics.removals.with_label_values(&[<&str>::from(reason)]).inc();
    Expectation::NodeDeleted(node.name.clone())
}
