//! The mutating webhook: adds labels and scheduling constraints to a new pod.

use berth_api::{
    ipc::{PodAdmissionNotification, ScalerStatus},
    labels,
    node::Tenancy,
};
use berth_config::Settings;
use berth_scheduling::{PodInfo, PodMutation, classify_pod_with_status, find_zone_conflict, is_marked, is_opted_in};
use k8s_openapi::api::core::v1::PodSchedulingGate;

use crate::{
    AdmissionResult,
    incoming_pod::IncomingPod,
    node_constraints::{edit_node_affinity, edit_node_selector, edit_spreads},
    patch::{JsonPatch, LABELS, SCHEDULING_GATES, TOLERATIONS},
    pools::{is_left_to_pools, needs_claim},
    validate::format_warning,
};

/// Returns the result, and a notification for the scaler if berth can provision a node for `pod`.
pub fn mutate_pod(
    pod: &IncomingPod,
    settings: &Settings,
    scaler_status: &ScalerStatus,
) -> (AdmissionResult, Option<PodAdmissionNotification>) {
    if !is_opted_in(pod.metadata, settings) {
        return (AdmissionResult::Ignored, None);
    }
    // The API server validates after mutation, and gives a better error message for an invalid quantity.
    let pod_info =
        PodInfo::new(pod.metadata, &pod.restore_original_spec(), None).ok().filter(|it| !it.has_invalid_quantity());
    let is_marked = is_marked(pod.metadata, settings);
    if !is_marked || pod_info.as_ref().is_some_and(|it| is_left_to_pools(it, settings, scaler_status)) {
        let patch = pod_info
            .filter(|_| !pod.is_bound())
            .map(|it| build_pool_patch(pod, &it, is_marked, settings, scaler_status));
        return (
            patch.map_or(AdmissionResult::Ignored, |patch| AdmissionResult::Allowed { patch, warning: None }),
            None,
        );
    }
    if let Some(conflict) = find_zone_conflict(pod.spec, settings) {
        return (AdmissionResult::Denied(conflict.to_string()), None);
    }
    let Some(pod_info) = pod_info else { return (AdmissionResult::Ignored, None) };

    match classify_pod_with_status(&pod_info, settings, scaler_status) {
        Ok(mutation) if !pod.is_bound() => {
            let mutation = mutation.with_unique_group(&pod_info, pod.request_uid, settings);
            // The controller of a foreign gate may still select any nodes, and the API server only lets it add
            // constraints.
            let may_restrict_nodes = scaler_status.can_launch && !pod.has_foreign_gate();
            let mutation = if may_restrict_nodes { mutation } else { mutation.remove_restrictions() };
            let patch = build_managed_patch(pod, &pod_info, &mutation, scaler_status);
            let controller = pod.get_controller_uid();
            let notification =
                PodAdmissionNotification { namespace: pod_info.namespace, controller, group: mutation.group, pods: 1 };
            (AdmissionResult::Allowed { patch, warning: None }, Some(notification))
        }
        classification => {
            let warning = classification.err().as_ref().and_then(format_warning);
            (AdmissionResult::Allowed { patch: build_unmanaged_patch(pod, &pod_info), warning }, None)
        }
    }
}

/// Builds the patch for a pod that is not restricted to a node group. If Karpenter would launch a node for it too, it
/// gets a selector that no node of Karpenter's satisfies. Otherwise a marked pod gets what it needs to fall back to the
/// default pool.
fn build_pool_patch(
    pod: &IncomingPod,
    pod_info: &PodInfo,
    is_marked: bool,
    settings: &Settings,
    scaler_status: &ScalerStatus,
) -> JsonPatch {
    let mut patch = JsonPatch::default();
    if scaler_status.can_launch && !pod.has_foreign_gate() && needs_claim(pod_info, settings, scaler_status) {
        edit_node_selector(&mut patch, pod, None, &[(labels::TENANCY, Tenancy::Pool.to_string())]);
    } else if is_marked && let Ok(mutation) = classify_pod_with_status(pod_info, settings, scaler_status) {
        // With the default status, no gate is added.
        patch = build_managed_patch(pod, pod_info, &mutation.remove_restrictions(), &ScalerStatus::default());
    }
    patch
}

/// Builds the patch that applies `mutation` to a pod that berth provisions for.
fn build_managed_patch(
    pod: &IncomingPod,
    pod_info: &PodInfo,
    mutation: &PodMutation,
    scaler_status: &ScalerStatus,
) -> JsonPatch {
    let mut patch = JsonPatch::default();
    let labels = mutation.get_pod_labels().map(|(key, value)| (key, Some(value)));
    patch.edit_map(LABELS, pod.metadata.labels.as_ref(), labels.into_iter().chain(mutation.get_selector_labels()));
    let stale_node_group = pod_info.get_stamped_node_group().filter(|_| mutation.get_retained_node_group().is_none());
    edit_node_selector(&mut patch, pod, stale_node_group, &mutation.get_node_selector());
    edit_node_affinity(&mut patch, pod, mutation.get_own_node_labels());
    edit_spreads(&mut patch, pod, &mutation.list_spreads_to_rewrite(pod_info));

    if let Some(toleration) = mutation.get_toleration() {
        patch.append_item(TOLERATIONS, &pod.spec.tolerations, toleration);
    }
    let has_gate = |name| pod.find_gate_index(name).is_some();
    if needs_zone_gate(pod_info, mutation, scaler_status)
        && !has_gate(labels::ZONE_GATE)
        && !has_gate(labels::COST_ESTIMATE_GATE)
    {
        let gate = PodSchedulingGate { name: labels::ZONE_GATE.into() };
        patch.append_item(SCHEDULING_GATES, &pod.spec.scheduling_gates, gate);
    }
    patch
}

/// Whether the pod spreads over zones, and must wait until each zone has a node of its node group.
fn needs_zone_gate(pod_info: &PodInfo, mutation: &PodMutation, scaler_status: &ScalerStatus) -> bool {
    // A gated pod cannot preempt.
    let may_preempt_in_every_zone =
        || scaler_status.allows_preemption(pod_info.priority) && scaler_status.has_node_in_every_zone();
    scaler_status.can_launch
        && mutation.get_spread_node_group(pod_info).is_some_and(|node_group| scaler_status.has_zone_without(node_group))
        && !may_preempt_in_every_zone()
}

/// Builds the patch for a pod that berth does not provision for. It adds the QoS label, and removes every constraint
/// of a previous invocation, which could make the pod unschedulable.
fn build_unmanaged_patch(pod: &IncomingPod, pod_info: &PodInfo) -> JsonPatch {
    let mut patch = JsonPatch::default();
    let removals =
        [labels::TENANCY, labels::GROUP, labels::USER_NODE_GROUP, labels::INJECTED_ARCH].map(|key| (key, None));
    let labels = removals.into_iter().chain([(labels::QOS, Some(pod_info.qos.into()))]);
    patch.edit_map(LABELS, pod.metadata.labels.as_ref(), labels);
    edit_node_selector(&mut patch, pod, pod_info.get_stamped_node_group(), &[]);
    edit_node_affinity(&mut patch, pod, None);
    edit_spreads(&mut patch, pod, &[]);
    if let Some(index) = pod.find_gate_index(labels::ZONE_GATE) {
        patch.remove_item(SCHEDULING_GATES, index);
    }
    patch
}
