//! Removes zone gates. kube-scheduler spreads only over zones that have a node, so it must not see these pods early.

use std::sync::Arc;

use berth_config::LaunchConfig;
use berth_scheduling::build_gate_removal_patch;
use kube::core::params::Patch;

use super::{
    UnnominatedByCohort, inflight_nodes::InflightNodes, nominations::Nominations, tolerations::tolerates_reservation,
};
use crate::{
    Now, Set,
    action::{Action, ActionKey},
    context::Context,
    state::StatePod,
};

/// The nominated pods whose gate can be removed: all in-flight nodes of their cohort are reserved, and kube-scheduler
/// has attempted the cohort's other pods. A reserved node waits for that for at most half of `launch.slotDeadline`.
pub fn list_releasable_pods<'a>(
    nominations: &'a Nominations,
    inflight_nodes: &InflightNodes,
    unnominated_pods: &UnnominatedByCohort,
    settings: &LaunchConfig,
    now: &Now,
) -> Vec<&'a Arc<StatePod>> {
    let is_reserved =
        |inflight_name: &str| inflight_nodes.get(inflight_name).is_some_and(|inflight| inflight.is_reserved());
    let booting = nominations
        .iter()
        .filter(|(inflight_name, _)| !is_reserved(inflight_name))
        .map(|(_, nomination)| nomination.cohort);
    let unattempted =
        unnominated_pods.iter().filter(|(_, unnominated)| unnominated.pods.iter().any(|pod| !pod.is_unschedulable));
    let blocked_cohorts: Set<_> = booting.chain(unattempted.map(|(cohort, _)| *cohort)).collect();
    let is_timed_out = |inflight_name: &str| {
        let node = inflight_nodes.get(inflight_name).and_then(|inflight| inflight.node.as_ref());
        node.is_some_and(|node| now.has_elapsed(node.phase_start_time, settings.slot_deadline.0 / 2))
    };
    (nominations.iter())
        .filter_map(|(inflight_name, nomination)| {
            Some((inflight_name, nomination.pod.as_ref().filter(|pod| pod.gate.is_some())?))
        })
        .filter(|(inflight_name, pod)| {
            is_reserved(inflight_name)
                && tolerates_reservation(pod, inflight_name)
                && (!blocked_cohorts.contains(&pod.cohort) || is_timed_out(inflight_name))
        })
        .map(|(_, pod)| pod)
        .collect()
}

pub fn remove_gate(pod: &Arc<StatePod>, context: &mut Context) {
    context.start(ActionKey::Pod(pod.key.clone()), |_| {
        [Action::PatchPod { pod: pod.clone(), patch: Patch::Strategic(build_gate_removal_patch(&pod.uid)) }]
    });
}
