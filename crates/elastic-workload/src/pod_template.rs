//! Builds the pod template of a unit's clone.
//!
//! Templates are untyped JSON, so that a clone preserves the fields of Kubernetes versions newer than berth.

use berth_api::{elastic_workload::Unit, labels};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde_json::{Value, json};

/// Applies the overrides of `unit` to the `source` template. Labels that `selector` refers to keep their values, so
/// that the source's Service also selects the unit's pods.
pub fn build_unit_template(source: &Value, selector: &LabelSelector, unit: &Unit) -> Value {
    let is_selector_key = |key: &String| {
        selector.match_labels.iter().flatten().any(|(label_key, _)| label_key == key)
            || selector.match_expressions.iter().flatten().any(|expression| expression.key == *key)
    };
    let mut template = source.clone();
    for (key, value) in unit.labels.iter().filter(|(key, _)| !is_selector_key(key)) {
        template["metadata"]["labels"][key] = json!(value);
    }
    template["metadata"]["labels"][labels::UNIT] = json!(unit.name);
    for (key, value) in &unit.annotations {
        template["metadata"]["annotations"][key] = json!(value);
    }
    let spec = &mut template["spec"];
    for (key, value) in &unit.node_selector {
        spec["nodeSelector"][key] = json!(value);
    }
    if let Some(affinity) = &unit.affinity {
        spec["affinity"] = remove_empty_fields(json!(affinity));
    }
    if !unit.tolerations.is_empty() {
        let source_tolerations = spec["tolerations"].as_array().into_iter().flatten().cloned();
        let unit_tolerations = unit.tolerations.iter().map(|toleration| remove_empty_fields(json!(toleration)));
        spec["tolerations"] = source_tolerations.chain(unit_tolerations).collect();
    }
    template
}

/// Removes the empty fields that the API server omits. Otherwise a stored clone would never equal its desired template.
fn remove_empty_fields(value: Value) -> Value {
    let is_omitted = |name: &str, value: &Value| {
        *value == json!("") || *value == json!([]) || (name == "matchLabels" && *value == json!({}))
    };
    match value {
        Value::Array(items) => items.into_iter().map(remove_empty_fields).collect(),
        Value::Object(fields) => (fields.into_iter())
            .filter(|(name, value)| !is_omitted(name, value))
            .map(|(name, value)| if name == "matchLabels" { (name, value) } else { (name, remove_empty_fields(value)) })
            .collect(),
        scalar => scalar,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::from_value;

    use super::*;

    #[test]
    fn maps_merge_tolerations_append_affinity_replaces_and_selected_labels_stay() {
        let source = json!({
            "metadata": {"labels": {"app": "shop", "tier": "base"}},
            "spec": {
                "nodeSelector": {"a": "1", "b": "1"},
                "tolerations": [{"key": "own"}],
                "affinity": {"podAffinity": {}},
                "fieldOfALaterKubernetes": true,
            },
        });
        let unit = json!({
            "name": "spot",
            "labels": {"app": "other", "tier": "spot"},
            "annotations": {"note": "x"},
            "nodeSelector": {"b": "2"},
            "tolerations": [{"key": "added"}],
            "affinity": {"nodeAffinity": {}},
        });
        let selector = from_value(json!({"matchLabels": {"app": "shop"}})).unwrap();
        let expected = json!({
            "metadata": {"labels": {"app": "shop", "tier": "spot", labels::UNIT: "spot"}, "annotations": {"note": "x"}},
            "spec": {
                "nodeSelector": {"a": "1", "b": "2"},
                "tolerations": [{"key": "own"}, {"key": "added"}],
                "affinity": {"nodeAffinity": {}},
                "fieldOfALaterKubernetes": true,
            },
        });
        assert_eq!(build_unit_template(&source, &selector, &from_value(unit).unwrap()), expected);
    }
}
