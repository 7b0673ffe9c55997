//! The custom resource that tells the hub and `berth plan` which pods a custom kind runs.

use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::fleet::PolicyStatus;

#[derive(Clone, Debug, Default, PartialEq, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(group = "berth.dev", version = "v1alpha1", kind = "WorkloadRule", status = "PolicyStatus")]
#[kube(doc = "Describes the pods and the readiness of custom kinds. It replaces any built-in rule for them.")]
#[kube(printcolumn = r#"{"name": "Group", "type": "string", "jsonPath": ".spec.group"}"#)]
#[kube(printcolumn = r#"{"name": "Valid", "type": "string", "jsonPath": ".status.conditions[0].status"}"#)]
#[serde(rename_all = "camelCase")]
pub struct WorkloadRuleSpec {
    /// The API group of the kinds.
    pub group: String,
    /// `*` stands for every kind of the group that no other rule names.
    pub kinds: Vec<String>,
    /// `Service` by default.
    pub lifecycle: Option<Lifecycle>,
    /// Whether `spec.replicas` multiplies the count of each pod set, and may be divided between clusters.
    pub scalable: Option<bool>,
    /// The path that `base` names in other expressions; `spec` by default.
    pub base: Option<String>,
    /// Empty for a kind that runs no pods.
    #[serde(default)]
    pub pod_sets: Vec<PodSetRule>,
    /// An expression that is true while the object is meant to have no pods.
    pub suspended: Option<String>,
    /// An expression that is true while the object is ready. By default, its `Ready` or `Available` condition.
    pub ready: Option<String>,
    /// An expression that is true once the object has succeeded.
    pub succeeded: Option<String>,
    /// An expression that is true if the object has failed.
    pub failed: Option<String>,
}

/// A `Service` can be recreated on another cluster. A `Batch` would lose its progress. A `Periodic` has pods at times.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Lifecycle {
    #[default]
    Service,
    Batch,
    Periodic,
}

/// Equivalent pods. Every string but a label's key is an expression.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSetRule {
    /// The path of a list or a map. Each of its values is the `item` of one pod set.
    pub for_each: Option<String>,
    /// The path of the only `item`. If the object lacks it, there is no pod set.
    pub with: Option<String>,
    /// If it is false, there is no pod set.
    pub when: Option<String>,
    /// Unique within the object. By default the key or index of `item`.
    pub name: Option<String>,
    /// The path of the pod template.
    pub template: Option<String>,
    /// The number of pods; 1 by default.
    pub count: Option<String>,
    /// The path of the labels that the pods get; those of the template by default.
    pub labels: Option<String>,
    /// The labels that identify these pods in their namespace; those of the template by default.
    pub selector: BTreeMap<String, String>,
    /// Fields that the operator sets in the template. A null value sets nothing.
    pub set: Vec<TemplateField>,
    /// Paths in the object that an autoscaler on a member changes, and that the hub therefore does not restore.
    pub autoscaled: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TemplateField {
    /// A path in the pod template.
    pub path: String,
    pub value: String,
}
