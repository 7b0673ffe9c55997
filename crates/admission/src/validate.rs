//! The validating webhook: denies pods and workload templates that have both zone spread and zone affinity.

use berth_api::{ipc::ScalerStatus, labels, partial_pod::Partial};
use berth_config::Settings;
use berth_scheduling::{PodInfo, UnschedulableReason, classify_pod, find_zone_conflict, is_marked, is_opted_in};
use k8s_openapi::{
    api::core::v1::{PodSpec, PodTemplateSpec},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::{AdmissionResult, pools::is_left_to_pools};

pub fn validate_pod(
    metadata: &ObjectMeta,
    spec: &PodSpec,
    settings: &Settings,
    scaler_status: &ScalerStatus,
) -> AdmissionResult {
    if !is_opted_in(metadata, settings) || !is_marked(metadata, settings) {
        return AdmissionResult::Ignored;
    }
    let uses_pools =
        || PodInfo::new(metadata, spec, None).is_ok_and(|it| is_left_to_pools(&it, settings, scaler_status));
    if let Some(conflict) = find_zone_conflict(spec, settings).filter(|_| !uses_pools()) {
        return AdmissionResult::Denied(conflict.to_string());
    }
    let has_instance_annotation =
        metadata.annotations.iter().flatten().any(|(key, _)| key.starts_with(labels::LUNA_NODE_PREFIX));
    let pod_info = has_instance_annotation.then(|| PodInfo::new(metadata, spec, None).ok()).flatten();
    let reason = pod_info.and_then(|pod_info| classify_pod(&pod_info, settings).err());
    AdmissionResult::allow(reason.as_ref().and_then(format_warning))
}

/// Returns a kubectl warning for a malformed annotation. Other reasons, such as selecting foreign nodes, may be
/// intended.
pub fn format_warning(reason: &UnschedulableReason) -> Option<String> {
    matches!(reason, UnschedulableReason::Annotation(_))
        .then(|| format!("berth will launch no node for this pod: {reason}"))
}

pub fn validate_workload(
    object: &RawValue,
    old_object: Option<&RawValue>,
    settings: &Settings,
    scaler_status: &ScalerStatus,
) -> serde_json::Result<AdmissionResult> {
    let Some(template_json) = extract_template_json(object)? else { return Ok(AdmissionResult::Ignored) };
    let Partial(template): Partial<PodTemplateSpec> = serde_json::from_str(template_json)?;
    let result = validate_pod(
        &template.metadata.unwrap_or_default(),
        &template.spec.unwrap_or_default(),
        settings,
        scaler_status,
    );
    let AdmissionResult::Denied(message) = &result else { return Ok(result) };

    // An existing workload can be scaled, relabelled and deleted. A rollout would replace its pods with denied ones.
    // The API server serialises equal templates to equal text.
    let old_template_json = old_object.map(extract_template_json).transpose()?.flatten();
    if old_template_json == Some(template_json) {
        return Ok(AdmissionResult::allow(Some(format!("berth denies the new pods of this workload: {message}"))));
    }
    Ok(result)
}

/// Any object that contains a pod template.
#[derive(Deserialize)]
struct PartialWorkload<'a> {
    #[serde(borrow)]
    spec: Option<PartialWorkloadSpec<'a>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PartialWorkloadSpec<'a> {
    #[serde(borrow)]
    template: Option<&'a RawValue>,
    #[serde(borrow)]
    job_template: Option<Box<PartialWorkload<'a>>>,
}

fn extract_template_json(object: &RawValue) -> serde_json::Result<Option<&str>> {
    let PartialWorkload { spec } = serde_json::from_str(object.get())?;
    let template = spec.and_then(|spec| spec.template.or_else(|| spec.job_template?.spec?.template));
    Ok(template.map(RawValue::get))
}
