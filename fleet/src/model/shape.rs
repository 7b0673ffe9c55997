//! The `shape` field of a ScheduleGroup: a stable hash of the scheduling-relevant fields of a pod template.

use berth_api::{labels, resources::Resources};
use serde_json::{Map, Value, json};

use super::hash::hash_json;

const SHAPE_PREFIX: &str = "sha256:";
const SCHEDULING_FIELDS: [&str; 4] = ["affinity", "nodeSelector", "tolerations", "topologySpreadConstraints"];

/// `requests` are the effective requests of `template`.
pub fn compute_shape(template: &Value, requests: &Resources) -> String {
    let spec = &template["spec"];
    let containers = ["initContainers", "containers"].into_iter().filter_map(|field| spec[field].as_array()).flatten();
    let ports = containers.filter_map(|container| container["ports"].as_array()).flatten();
    let host_ports = ports.filter(|port| spec["hostNetwork"] == true || !port["hostPort"].is_null());
    let annotations = template["metadata"]["annotations"].as_object().into_iter().flatten();
    let annotations = annotations.filter(|(key, _)| key.starts_with(labels::LUNA_NODE_PREFIX));
    let mut fields = json!({
        "annotations": Map::from_iter(annotations.map(|(key, value)| (key.clone(), value.clone()))),
        "hostPorts": Vec::from_iter(host_ports),
        "milliRequests": Map::from_iter(requests.iter().map(|(name, amount)| (name.to_string(), json!(amount.milli())))),
    });
    for field in SCHEDULING_FIELDS {
        fields[field] = spec[field].clone();
    }
    format!("{SHAPE_PREFIX}{:016x}", hash_json(fields))
}

/// Version 0.1.0 stored a hash without a prefix, which cannot be recomputed. A workload that was never fitted is stored
/// with an empty shape.
pub fn is_legacy_shape(shape: &str) -> bool {
    !shape.is_empty() && !shape.starts_with(SHAPE_PREFIX)
}
