//! Patches a pod's node selector, node affinity and topology spread constraints. Each edit replaces that of a previous
//! invocation.

use std::collections::BTreeSet;

use berth_api::{
    labels,
    node::{Labels, NodeGroup},
};
use berth_scheduling::{StampedAffinity, get_required_affinity};
use itertools::Itertools;
use serde_json::json;

use crate::{
    incoming_pod::IncomingPod,
    patch::{ANNOTATIONS, JsonPatch, NODE_SELECTOR},
};

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";

/// Adds `entries` to `nodeSelector`, and removes `stale_node_group` and the architecture of a previous invocation.
pub fn edit_node_selector(
    patch: &mut JsonPatch,
    pod: &IncomingPod,
    stale_node_group: Option<&NodeGroup>,
    entries: &[(&'static str, String)],
) {
    let node_group_key = stale_node_group.map(|node_group| node_group.get_selector().0);
    let stale_keys = node_group_key.into_iter().chain(pod.has_injected_arch().then_some(labels::ARCH));
    let removed_keys = stale_keys.filter(|stale_key| entries.iter().all(|(key, _)| key != stale_key));
    let additions = entries.iter().map(|(key, value)| (*key, Some(value.as_str())));
    patch.edit_map(
        NODE_SELECTOR,
        pod.spec.node_selector.as_ref(),
        additions.chain(removed_keys.map(|key| (key, None))),
    );
}

/// Requires `managed_node_labels` on berth's nodes, or for `None` restores the pod's original node affinity.
pub fn edit_node_affinity(patch: &mut JsonPatch, pod: &IncomingPod, managed_node_labels: Option<Labels>) {
    let injected = StampedAffinity::parse(pod.metadata.labels.as_ref(), pod.spec);
    if injected.as_ref().map(|injected| &injected.labels) == managed_node_labels.as_ref() {
        return;
    }
    let original = injected.map_or_else(|| get_required_affinity(pod.spec).cloned(), |injected| injected.original);
    let required = match managed_node_labels {
        Some(labels) => Some(StampedAffinity { original, labels }.to_node_selector()),
        None => original,
    };
    match pod.spec.affinity.as_ref().map(|affinity| &affinity.node_affinity) {
        None => patch.set_value(&["/spec/affinity"], Some(json!({"nodeAffinity": {REQUIRED: required}}))),
        Some(None) => patch.set_value(&["/spec/affinity/nodeAffinity"], Some(json!({REQUIRED: required}))),
        Some(Some(_)) => patch.set_value(&["/spec/affinity/nodeAffinity/", REQUIRED], required),
    }
}

/// Sets `nodeAffinityPolicy: Ignore` in the spread constraints at `indexes`, and restores the policy of the others.
pub fn edit_spreads(patch: &mut JsonPatch, pod: &IncomingPod, indexes: &[usize]) {
    let (previous, desired) = (pod.list_rewritten_spreads(), BTreeSet::from_iter(indexes.iter().copied()));
    for index in previous.symmetric_difference(&desired) {
        let path = ["/spec/topologySpreadConstraints/", &index.to_string(), "/nodeAffinityPolicy"];
        patch.set_value(&path, desired.contains(index).then_some("Ignore"));
    }
    let annotation = (!desired.is_empty()).then(|| desired.iter().join(","));
    patch.edit_map(
        ANNOTATIONS,
        pod.metadata.annotations.as_ref(),
        [(labels::REWRITTEN_SPREADS, annotation.as_deref())],
    );
}
