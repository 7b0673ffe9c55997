//! Validates an ElasticWorkload's spec, for the webhook, the controller and `berth plan`.

use berth_api::{
    elastic_workload::{Bounds, ElasticWorkloadSpec},
    partial_pod::Partial,
};
use berth_config::Settings;
use berth_scheduling::{find_zone_conflict, is_marked, is_opted_in};
use k8s_openapi::{api::core::v1::PodTemplateSpec, apimachinery::pkg::apis::meta::v1::LabelSelector};
use serde::Deserialize;
use serde_json::Value;

use crate::pod_template::build_unit_template;

const MAX_NAME_LENGTH: usize = 253;
const MAX_LABEL_LENGTH: usize = 63;
/// Each unit holds a copy of the pod template, and the check for duplicate names is quadratic.
const MAX_UNIT_COUNT: usize = 100;

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{path}: {message}")]
pub struct FieldError {
    path: String,
    message: String,
}

impl FieldError {
    fn new(path: impl Into<String>, message: String) -> Self {
        Self { path: path.into(), message }
    }
}

/// Returns the errors in `spec` that do not depend on the source Deployment.
pub fn validate_spec(spec: &ElasticWorkloadSpec) -> Vec<FieldError> {
    if spec.elastic_unit.len() > MAX_UNIT_COUNT {
        return vec![FieldError::new("spec.elasticUnit", format!("there may be at most {MAX_UNIT_COUNT} units"))];
    }
    let mut errors = Vec::new();
    let source = &spec.source_target;
    if source.kind != "Deployment" {
        let message = format!("{:?} is not supported; use Deployment", source.kind);
        errors.push(FieldError::new("spec.sourceTarget.kind", message));
    }
    // Older manifests refer to the Deployment by API versions that are no longer served.
    if !matches!(source.api_version.split_once('/'), Some(("apps" | "extensions", _))) {
        let message = format!("{:?} is not supported; use apps/v1", source.api_version);
        errors.push(FieldError::new("spec.sourceTarget.apiVersion", message));
    }
    if !source.name.split('.').all(has_dns_label_syntax) {
        let message = format!("{:?} is not the name of a Deployment", source.name);
        errors.push(FieldError::new("spec.sourceTarget.name", message));
    }
    errors.extend(validate_bounds("spec.sourceTarget", source.bounds));
    for (index, unit) in spec.elastic_unit.iter().enumerate() {
        errors.extend(validate_bounds(&format_unit_path(index), unit.bounds));
    }
    errors.extend((0..spec.elastic_unit.len()).filter_map(|index| validate_unit_name(spec, index)));
    errors
}

fn validate_bounds(tier_path: &str, bounds: Bounds) -> Option<FieldError> {
    let (min, max) = (bounds.min?, bounds.max?);
    (min > max).then(|| FieldError::new(format!("{tier_path}.min"), format!("{min} is above max, {max}")))
}

fn validate_unit_name(spec: &ElasticWorkloadSpec, index: usize) -> Option<FieldError> {
    let name = &spec.elastic_unit[index].name;
    let clone_name = spec.format_clone_name(name);
    let message = if !has_dns_label_syntax(name) || name.len() > MAX_LABEL_LENGTH {
        format!("{name:?} is not valid; use up to {MAX_LABEL_LENGTH} lower-case letters, digits and inner hyphens")
    } else if spec.elastic_unit[..index].iter().any(|previous| previous.name == *name) {
        format!("{name:?} is repeated")
    } else if clone_name.len() > MAX_NAME_LENGTH {
        format!("the clone's name {clone_name:?} is longer than {MAX_NAME_LENGTH} characters")
    } else {
        return None;
    };
    Some(FieldError::new(format!("{}.name", format_unit_path(index)), message))
}

/// Returns an error for each unit whose pods admission would deny for having both zone spread and zone affinity.
pub fn validate_zone_constraints(
    spec: &ElasticWorkloadSpec,
    source_template: &Value,
    source_selector: &LabelSelector,
    settings: &Settings,
) -> Vec<FieldError> {
    let validate_unit = |(index, unit)| {
        let template = build_unit_template(source_template, source_selector, unit);
        let Partial(pod) = Partial::<PodTemplateSpec>::deserialize(template).ok()?;
        let conflict = find_zone_conflict(&pod.spec?, settings)?;
        let metadata = pod.metadata?;
        (is_opted_in(&metadata, settings) && is_marked(&metadata, settings))
            .then(|| FieldError::new(format_unit_path(index), conflict.to_string()))
    };
    spec.elastic_unit.iter().enumerate().filter_map(validate_unit).collect()
}

fn format_unit_path(index: usize) -> String {
    format!("spec.elasticUnit[{index}]")
}

/// Checks the characters of an RFC 1123 label, but not its length.
fn has_dns_label_syntax(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    !text.is_empty() && text.bytes().all(is_allowed) && !text.starts_with('-') && !text.ends_with('-')
}

#[cfg(test)]
mod tests {
    use berth_api::labels;
    use serde_json::json;

    use super::*;

    fn build_spec(source: Value, units: Value) -> ElasticWorkloadSpec {
        let mut target = json!({"kind": "Deployment", "name": "shop"});
        target.as_object_mut().unwrap().extend(source.as_object().unwrap().clone());
        serde_json::from_value(json!({"sourceTarget": target, "elasticUnit": units})).unwrap()
    }

    fn build_selector() -> LabelSelector {
        serde_json::from_value(json!({"matchLabels": {"app": "shop"}})).unwrap()
    }

    #[test]
    fn each_error_names_its_field() {
        let cases = [
            (json!({"min": 5, "max": 4}), json!([]), "spec.sourceTarget.min: 5 is above max, 4"),
            (json!({"kind": "StatefulSet"}), json!([]), "spec.sourceTarget.kind: "),
            (json!({"apiVersion": "apps.kruise.io/v1"}), json!([]), "spec.sourceTarget.apiVersion: "),
            (json!({"name": "../shop"}), json!([]), "spec.sourceTarget.name: "),
            (json!({}), json!([{"name": "a"}, {"name": "b", "min": 2, "max": 1}]), "spec.elasticUnit[1].min: "),
            (json!({}), json!([{"name": "a"}, {"name": "a"}]), r#"spec.elasticUnit[1].name: "a" is repeated"#),
            (json!({}), json!([{"name": "Spot_1"}]), "spec.elasticUnit[0].name: "),
            (json!({}), json!([{"name": "a".repeat(64)}]), "spec.elasticUnit[0].name: "),
            (json!({"name": "s".repeat(247)}), json!([{"name": "a"}]), "spec.elasticUnit[0].name: the clone's name"),
        ];
        for (source, units, expected) in cases {
            let errors = validate_spec(&build_spec(source, units));
            assert!(matches!(&errors[..], [error] if error.to_string().starts_with(expected)), "{errors:?}");
        }
        let legacy_spec =
            build_spec(json!({"apiVersion": "apps/v1beta2", "name": "s".repeat(246)}), json!([{"name": "a"}]));
        assert_eq!(validate_spec(&legacy_spec), []);
    }

    #[test]
    fn a_unit_that_pins_spread_pods_to_a_zone_is_denied_unless_it_opts_them_out() {
        let source = json!({
            "metadata": {"labels": {"elotl-luna": "true"}},
            "spec": {"topologySpreadConstraints": [{"topologyKey": labels::ZONE}]},
        });
        let term = json!({"matchExpressions": [{"key": labels::ZONE, "operator": "In", "values": ["a"]}]});
        let affinity =
            json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}});
        let spec = build_spec(
            json!({}),
            json!([
                {"name": "free"},
                {"name": "pinned", "affinity": affinity},
                {"name": "ignored", "affinity": affinity, "annotations": {labels::IGNORE: "true"}},
            ]),
        );
        let errors = validate_zone_constraints(&spec, &source, &build_selector(), &Settings::default());
        assert!(
            matches!(&errors[..], [error] if error.to_string().starts_with("spec.elasticUnit[1]: topologySpread")),
            "{errors:?}"
        );
    }
}
