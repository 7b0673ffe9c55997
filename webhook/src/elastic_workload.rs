//! Validates an ElasticWorkload at admission. The controller repeats the checks, for objects that are admitted while
//! the webhook is down or before their source exists.

use std::time::Duration;

use berth_admission::AdmissionResult;
use berth_api::elastic_workload::ElasticWorkloadSpec;
use berth_config::Settings;
use berth_elastic_workload::{FieldError, validate_spec, validate_zone_constraints};
use itertools::Itertools;
use k8s_openapi::api::apps::v1::Deployment;
use kube::{Api, Client};
use serde::Deserialize;
use serde_json::{json, value::RawValue};

use crate::review::AdmissionRequest;

const SOURCE_LOOKUP_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
struct PartialElasticWorkload {
    spec: ElasticWorkloadSpec,
}

pub async fn validate_elastic_workload(
    request: &AdmissionRequest<'_, &RawValue>,
    settings: &Settings,
    client: &Client,
) -> AdmissionResult {
    let Some(spec) = request.object.and_then(parse_spec) else { return AdmissionResult::Ignored };
    // An existing object can always be scaled, relabelled and deleted.
    let old_spec = request.old_object.and_then(parse_spec);
    if old_spec.is_some_and(|old_spec| ElasticWorkloadSpec { replicas: spec.replicas, ..old_spec } == spec) {
        return AdmissionResult::allow(None);
    }
    let mut errors = validate_spec(&spec);
    if errors.is_empty() {
        let deployments = Api::namespaced(client.clone(), request.namespace.as_deref().unwrap_or("default"));
        errors = validate_against_source(&spec, &deployments, settings).await;
    }
    if errors.is_empty() { AdmissionResult::allow(None) } else { AdmissionResult::Denied(errors.iter().join("; ")) }
}

fn parse_spec(object: &RawValue) -> Option<ElasticWorkloadSpec> {
    Some(serde_json::from_str::<PartialElasticWorkload>(object.get()).ok()?.spec)
}

/// This is the only check that calls the API server: a cache could miss a source that was just applied from the same
/// file. It finds no errors if the source cannot be read within `SOURCE_LOOKUP_TIMEOUT`.
async fn validate_against_source(
    spec: &ElasticWorkloadSpec,
    deployments: &Api<Deployment>,
    settings: &Settings,
) -> Vec<FieldError> {
    let has_node_constraints =
        spec.elastic_unit.iter().any(|unit| unit.affinity.is_some() || !unit.node_selector.is_empty());
    if !has_node_constraints {
        return Vec::new();
    }
    match tokio::time::timeout(SOURCE_LOOKUP_TIMEOUT, deployments.get(&spec.source_target.name)).await {
        Ok(Ok(source)) => {
            validate_zone_constraints(spec, &json!(source.spec.template), &source.spec.selector, settings)
        }
        Ok(Err(_)) | Err(_) => Vec::new(),
    }
}
