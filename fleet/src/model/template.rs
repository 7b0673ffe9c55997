//! The pod template of a workload.

use std::{error::Error, sync::Arc};

use berth_api::{node::Labels, partial_pod::Partial, workload_rule::Lifecycle};
use berth_scheduling::{PodError, PodInfo, get_job_parallelism};
use berth_workload_rules::{CustomWorkload, Health, Location, PodSet};
use k8s_openapi::{
    api::core::v1::{PodSpec, PodTemplateSpec},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde::Deserialize;
use serde_json::Value;

use super::{
    hash::compute_digest, json::parse_count, key::ObjectKey, sanitize::insert_opt_in_labels, shape::compute_shape,
};

/// Returns the key of a workload in a ScheduleGroup.
pub fn format_workload_id(kind: &str, namespace: &str, name: &str) -> String {
    format!("{kind}/{namespace}/{name}")
}

/// The pods of a template, as the node scheduler sees them.
#[derive(Debug)]
pub struct PodDescription {
    pub pod_info: Arc<PodInfo>,
    pub metadata: ObjectMeta,
    /// Only the fields that affect scheduling and quotas.
    pub spec: PodSpec,
    /// An in-process digest that is equal for pods that fit on the same nodes.
    pub equivalence_key: u64,
    /// An in-process digest of everything but the requested amounts that decides which instance types are compatible.
    pub requirements_key: u64,
}

impl PodDescription {
    pub fn new(metadata: ObjectMeta, spec: PodSpec) -> Result<Self, PodError> {
        let mut pod_info = PodInfo::new(&metadata, &spec, None)?;
        // The hub knows neither a member's volumes nor its other schedulers. The remaining constraints still apply.
        pod_info.claims.clear();
        pod_info.ignore_unsupported_fields();
        let resource_names = Vec::from_iter(pod_info.requests.iter().map(|(resource, _)| resource));
        let requirements_key = compute_digest((resource_names, pod_info.get_node_constraints()));
        let equivalence_key = compute_digest((requirements_key, &pod_info.requests, pod_info.get_pod_constraints()));
        Ok(Self { pod_info: pod_info.into(), metadata, spec, equivalence_key, requirements_key })
    }
}

#[derive(Debug)]
pub struct WorkloadTemplate {
    pub workload_id: String,
    pub pod: Arc<PodDescription>,
    /// The stored hash of the scheduling-relevant fields. A new image does not change it.
    pub shape: String,
    /// An in-process digest of the whole template.
    pub digest: u64,
    pub lifecycle: Lifecycle,
    /// Whether `replicas` is the object's `spec.replicas`, and can be divided between clusters.
    pub is_divisible: bool,
    pub replicas: u32,
    /// At least 1. It is more only for a custom kind, such as a LeaderWorkerSet.
    pub pods_per_replica: u32,
    /// The labels of the pods of a custom kind. Other pods are recognised by their owners.
    pub selector: Labels,
}

impl WorkloadTemplate {
    /// Returns `None` if the kind of `key` has no pod template.
    pub fn from_built_in_kind(
        key: &ObjectKey,
        manifest: &Value,
        status: &Value,
        health: Health,
    ) -> Option<Result<Self, String>> {
        let template = key.kind.get_pod_template_path()?.iter().fold(manifest, |value, field| &value[field]);
        let spec = &manifest["spec"];
        let (lifecycle, replicas) = match &*key.kind.name {
            "Pod" => (Lifecycle::Batch, u32::from(!health.is_terminal())),
            "Job" => (Lifecycle::Batch, count_job_pods(spec, status)),
            "CronJob" => (Lifecycle::Periodic, count_job_pods(&spec["jobTemplate"]["spec"], &Value::Null)),
            _ => (Lifecycle::Service, parse_count(&spec["replicas"]).unwrap_or(1)),
        };
        Some(Self::parse(key, template, lifecycle, replicas).map_err(|error| format!("{key}: {error}")))
    }

    /// Returns a template for each pod set of `workload`.
    pub fn from_custom_kind(
        key: &ObjectKey,
        workload: CustomWorkload,
        lifecycle: Lifecycle,
        opts_in_pods: bool,
    ) -> Result<Vec<Arc<Self>>, String> {
        let labels_location = Location::from_fields(["metadata", "labels"]);
        let parse_pod_set = |PodSet { name, count, mut template, selector, .. }| {
            if let Some(pod_labels) = labels_location.get_or_insert(&mut template) {
                if opts_in_pods {
                    insert_opt_in_labels(pod_labels);
                }
                // The operator adds these, and the pods may select each other by them.
                if let Some(pod_labels) = pod_labels.as_object_mut() {
                    pod_labels.extend(selector.iter().map(|(key, value)| (key.clone(), value.as_str().into())));
                }
            }
            let (replicas, pods_per_replica) = match workload.replicas {
                Some(replicas) if count > 0 => (replicas, count),
                _ => (count, 1),
            };
            let parsed = Self::parse(key, &template, lifecycle, replicas);
            let parsed = parsed.map_err(|error| format!("{key}: pod set {name:?}: {error}"))?;
            let workload_id =
                if name.is_empty() { parsed.workload_id } else { format!("{}/{name}", parsed.workload_id) };
            let is_divisible = workload.replicas.is_some() && count > 0;
            Ok(Arc::new(Self { workload_id, is_divisible, pods_per_replica, selector, ..parsed }))
        };
        workload.pod_sets.into_iter().map(parse_pod_set).collect()
    }

    fn parse(key: &ObjectKey, template: &Value, lifecycle: Lifecycle, replicas: u32) -> Result<Self, Box<dyn Error>> {
        let mut template = template.clone();
        template.get_mut("spec").into_iter().for_each(|spec| convert_quantities_to_strings(spec, false));
        let Partial(PodTemplateSpec { metadata, spec }) = Partial::deserialize(&template)?;
        let metadata =
            ObjectMeta { namespace: Some(key.format_namespace().to_owned()), ..metadata.unwrap_or_default() };
        let active_deadline_seconds = template["spec"]["activeDeadlineSeconds"].as_i64();
        let pod = PodDescription::new(metadata, PodSpec { active_deadline_seconds, ..spec.unwrap_or_default() })?;
        Ok(Self {
            workload_id: format_workload_id(&key.kind.name, key.format_namespace(), &key.name),
            shape: compute_shape(&template, &pod.pod_info.requests),
            digest: compute_digest((&key.namespace, &template)),
            pod: pod.into(),
            lifecycle,
            is_divisible: lifecycle == Lifecycle::Service,
            replicas,
            pods_per_replica: 1,
            selector: Labels::new(),
        })
    }
}

/// The API server stores a custom resource as it was written, so its quantities may be numbers.
fn convert_quantities_to_strings(value: &mut Value, is_quantity: bool) {
    match value {
        Value::Number(number) if is_quantity => *value = number.to_string().into(),
        Value::Array(items) => items.iter_mut().for_each(|item| convert_quantities_to_strings(item, is_quantity)),
        Value::Object(fields) => fields.iter_mut().for_each(|(name, field)| {
            convert_quantities_to_strings(field, is_quantity || matches!(name.as_str(), "resources" | "overhead"));
        }),
        _ => {}
    }
}

/// Returns the number of pods that a Job with this `spec` and `status` runs in parallel.
fn count_job_pods(spec: &Value, status: &Value) -> u32 {
    let spec = Deserialize::deserialize(spec).unwrap_or_default();
    let status = Deserialize::deserialize(status).unwrap_or_default();
    get_job_parallelism(&spec, &status).max(0).unsigned_abs()
}
