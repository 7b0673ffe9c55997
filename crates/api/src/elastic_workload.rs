//! ElasticWorkload: one replica count, split between a Deployment and ordered clones of it.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{Affinity, Toleration},
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
};
use kube::CustomResource;
use schemars::{JsonSchema, Schema, transform::RecursiveTransform};
use serde::{Deserialize, Serialize};

use crate::node::Labels;

/// Changing the source would orphan the clones of the previous one.
const IMMUTABLE_SOURCE_RULE: &str = "!has(oldSelf.status) || !has(oldSelf.status.sourceTarget) \
    || self.spec.sourceTarget.name == oldSelf.spec.sourceTarget.name";

/// Splits a replica count between a source Deployment and clones of it, which fill in order.
#[derive(Clone, Debug, PartialEq, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(group = "autoscaling.alibabacloud.com", version = "v1beta1", kind = "ElasticWorkload", shortname = "ew")]
#[kube(doc = "Splits a replica count between a source Deployment and clones of it, which fill in order.")]
#[kube(namespaced, status = "ElasticWorkloadStatus")]
#[kube(validation = Rule::new(IMMUTABLE_SOURCE_RULE)
    .field_path(".spec.sourceTarget.name")
    .message("cannot change while the source is split; delete the ElasticWorkload first"))]
#[kube(scale(
    spec_replicas_path = ".spec.replicas",
    status_replicas_path = ".status.replicas",
    label_selector_path = ".status.selector"
))]
#[kube(printcolumn = r#"{"name": "Source", "type": "string", "jsonPath": ".spec.sourceTarget.name"}"#)]
#[kube(printcolumn = r#"{"name": "Desired", "type": "integer", "jsonPath": ".spec.replicas"}"#)]
#[kube(printcolumn = r#"{"name": "Ready", "type": "integer", "jsonPath": ".status.readyReplicas"}"#)]
#[kube(printcolumn = r#"{"name": "Split", "type": "string", "jsonPath": ".status.split"}"#)]
#[kube(
    printcolumn = r#"{"name": "State", "type": "string", "jsonPath": ".status.conditions[?(@.type=='Ready')].reason"}"#
)]
#[kube(printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = RecursiveTransform(bound_integers))]
pub struct ElasticWorkloadSpec {
    /// The total replica count. Defaults to the number of replicas that already run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 0))]
    pub replicas: Option<u32>,
    pub source_target: SourceTarget,
    /// The clones of the source Deployment, in the order in which they receive replicas.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub elastic_unit: Vec<Unit>,
    /// If set, the next unit runs a substitute for each replica that stays unschedulable, until that replica runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spillover: Option<Spillover>,
}

/// The API server does not enforce `format: int32`, and an out-of-range number would fail to deserialize.
fn bound_integers(schema: &mut Schema) {
    if schema.get("format").is_some_and(|format| format == "int32") {
        let keywords = schema.ensure_object();
        keywords.entry("minimum").or_insert(i32::MIN.into());
        keywords.entry("maximum").or_insert(i32::MAX.into());
    }
}

/// The Deployment that receives replicas first and that the units clone. It is in the ElasticWorkload's namespace.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SourceTarget {
    /// Only `apps/v1` is supported.
    #[serde(default = "SourceTarget::supported_api_version")]
    pub api_version: String,
    /// Only `Deployment` is supported.
    pub kind: String,
    pub name: String,
    #[serde(flatten)]
    pub bounds: Bounds,
}

impl SourceTarget {
    fn supported_api_version() -> String {
        "apps/v1".to_owned()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Bounds {
    /// The minimum replica count. A unit has no replicas until the preceding tiers reach their `max`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 0))]
    pub min: Option<u32>,
    /// The maximum replica count. If unset, this tier receives all remaining replicas.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 0))]
    pub max: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Unit {
    /// The clone is named `<source>-unit-<name>`.
    pub name: String,
    #[serde(flatten)]
    pub bounds: Bounds,
    /// Added to the pods' labels. Labels that the source's selector names keep their value.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: Labels,
    /// Added to the pods' annotations.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: Labels,
    /// Added to the pods' node selector.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub node_selector: Labels,
    /// Replaces the pods' affinity.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub affinity: Option<Affinity>,
    /// Added to the pods' tolerations.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tolerations: Vec<Toleration>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Spillover {
    /// How long a replica must be unschedulable before it spills over. It should exceed the startup time of a node.
    #[serde(default = "Spillover::default_delay")]
    #[schemars(with = "i32", range(min = 1))]
    pub after_seconds: u32,
}

impl Spillover {
    fn default_delay() -> u32 {
        300
    }
}

impl ElasticWorkloadSpec {
    /// The source's bounds, then those of each unit.
    pub fn list_bounds(&self) -> Vec<Bounds> {
        [self.source_target.bounds].into_iter().chain(self.elastic_unit.iter().map(|unit| unit.bounds)).collect()
    }

    pub fn format_clone_name(&self, unit: &str) -> String {
        format!("{}-unit-{unit}", self.source_target.name)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ElasticWorkloadStatus {
    pub observed_generation: i64,
    /// The pod count of all tiers.
    #[schemars(with = "i32")]
    pub replicas: u32,
    #[schemars(with = "i32")]
    pub ready_replicas: u32,
    /// Selects the pods of all tiers.
    pub selector: String,
    /// The desired replicas of each tier, such as `4+2`.
    pub split: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source_target: Option<SourceStatus>,
    pub elastic_units_status: Vec<TierStatus>,
    /// The most recent changes that other field managers made to the source's `spec.replicas`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resets: Option<Resets>,
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SourceStatus {
    pub api_version: String,
    pub kind: String,
    #[serde(flatten)]
    pub tier: TierStatus,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TierStatus {
    pub name: String,
    /// The `spec.replicas` of this tier's Deployment.
    #[schemars(with = "i32")]
    pub desired_replicas: u32,
    /// When `desiredReplicas` last changed.
    pub update_timestamp: Time,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Resets {
    /// The field manager that made the last change.
    pub manager: String,
    #[schemars(with = "i32")]
    pub count: u32,
    pub last_time: Time,
    /// The source's generation after the last change.
    pub generation: i64,
}
