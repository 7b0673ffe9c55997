//! Prepares a manifest from the hub for propagation to any member.

use berth_api::fleet::labels;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry;
use serde_json::Value;

use super::{field_path::FieldPath, key::GroupKind};

const GENERATED_JOB_LABELS: [&str; 4] =
    ["controller-uid", "job-name", "batch.kubernetes.io/controller-uid", "batch.kubernetes.io/job-name"];

/// Removes `fields` from the map at the JSON pointer `parent`.
fn remove_fields(value: &mut Value, parent: &str, fields: &[&str]) {
    if let Some(parent) = value.pointer_mut(parent).and_then(Value::as_object_mut) {
        parent.retain(|field, _| !fields.contains(&field.as_str()));
    }
}

/// Removes or resets the fields of `manifest` that must apply only on the hub.
pub fn remove_hub_specific_fields(kind: &GroupKind, manifest: &mut Value, managed_fields: &[ManagedFieldsEntry]) {
    remove_fields(manifest, "/metadata/labels", &[labels::TARGET_CLUSTER]);
    match kind.as_tuple() {
        ("", "Namespace") => remove_fields(manifest, "", &["spec"]),
        ("rbac.authorization.k8s.io", "ClusterRole") if manifest["aggregationRule"].is_object() => {
            remove_fields(manifest, "", &["rules"]);
        }
        ("", "Service") => remove_service_allocations(manifest, managed_fields),
        ("batch", "Job") => {
            // The hub expires a finished Job. If a member did so first, the Job would be recreated and run again.
            remove_fields(manifest, "/spec", &["ttlSecondsAfterFinished"]);
            if manifest["spec"]["manualSelector"] != true {
                remove_fields(manifest, "/spec", &["selector"]);
                remove_fields(manifest, "/metadata/labels", &GENERATED_JOB_LABELS);
                remove_fields(manifest, "/spec/template/metadata/labels", &GENERATED_JOB_LABELS);
            }
        }
        ("apps", "StatefulSet") => {
            if let Some(retention) = manifest.pointer_mut("/spec/persistentVolumeClaimRetentionPolicy/whenDeleted") {
                *retention = "Retain".into();
            }
        }
        _ => {}
    }
}

/// Opts the pod template of `manifest` in to berth on the members, unless it already has the opt-in label.
pub fn add_opt_in_labels(kind: &GroupKind, manifest: &mut Value) {
    let Some(template_path) = kind.get_pod_template_path() else { return };
    let labels_path = FieldPath::from_fields(template_path.iter().copied().chain(["metadata", "labels"]));
    if let Ok(pod_labels) = labels_path.get_or_insert(manifest) {
        insert_opt_in_labels(pod_labels);
    }
}

/// Adds the opt-in labels to the map `pod_labels`, unless it already has the first.
pub fn insert_opt_in_labels(pod_labels: &mut Value) {
    if (pod_labels.is_null() || pod_labels.is_object()) && pod_labels[labels::OPT_IN].is_null() {
        for key in [labels::OPT_IN, labels::ANY_NODE] {
            pod_labels[key] = "true".into();
        }
    }
}

/// Removes the addresses and ports that the hub's API server allocated. It records no field manager for those.
fn remove_service_allocations(service: &mut Value, managed_fields: &[ManagedFieldsEntry]) {
    let field_sets = managed_fields.iter().filter_map(|entry| entry.fields_v1.as_ref());
    let managed_specs = field_sets.map(|fields| &fields.0["f:spec"]);
    for field in ["clusterIP", "clusterIPs", "ipFamilies", "ipFamilyPolicy", "healthCheckNodePort"] {
        let is_headless = field == "clusterIP" && service["spec"][field] == "None";
        if !is_headless && managed_specs.clone().all(|spec| spec[format!("f:{field}")].is_null()) {
            remove_fields(service, "/spec", &[field]);
        }
    }
    for port in service.pointer_mut("/spec/ports").and_then(Value::as_array_mut).into_iter().flatten() {
        let port_key = format!(r#"k:{{"port":{},"protocol":{}}}"#, port["port"], port["protocol"]);
        if managed_specs.clone().all(|spec| spec["f:ports"][&port_key]["f:nodePort"].is_null()) {
            remove_fields(port, "", &["nodePort"]);
        }
    }
}
