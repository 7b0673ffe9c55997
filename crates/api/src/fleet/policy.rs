use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector};
use kube::CustomResource;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Debug, Default, PartialEq, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(group = "policy.elotl.co", version = "v1alpha1", kind = "SchedulePolicy", plural = "schedulepolicies")]
#[kube(doc = "Selects objects on the hub, groups them, and selects the clusters to which they are propagated.")]
#[kube(status = "PolicyStatus")]
#[kube(printcolumn = r#"{"name": "Group by", "type": "string", "jsonPath": ".spec.groupBy.labelKey"}"#)]
#[kube(printcolumn = r#"{"name": "Valid", "type": "string", "jsonPath": ".status.conditions[0].status"}"#)]
#[kube(printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#)]
#[serde(rename_all = "camelCase")]
pub struct PolicySpec {
    /// The namespaces whose objects it selects; absent means all. Cluster-scoped objects always match.
    pub namespace_selector: Option<LabelSelector>,
    /// Absent means all that `namespaceSelector` selects, or nothing if that is absent too.
    pub resource_selectors: Option<ResourceSelectors>,
    /// The clusters that may be used; absent means all.
    pub cluster_selector: Option<LabelSelector>,
    /// Like `clusterSelector`, but the `In` values rank the clusters: the first with enough capacity is selected.
    pub ordered_cluster_selector: Option<LabelSelector>,
    /// An alias of `orderedClusterSelector`.
    #[serde(rename = "OrderedClusterSelector")]
    pub capitalised_cluster_selector: Option<LabelSelector>,
    /// Without it, each object is scheduled individually.
    pub group_by: Option<GroupBy>,
    pub spread_constraints: Option<SpreadConstraints>,
    /// Starts groups without volumes elsewhere while their cluster is unreachable. Off if absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failover: Option<Failover>,
    /// Relocates groups without volumes to a cluster that `orderedClusterSelector` prefers. Off if absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failback: Option<Failback>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Failover {
    /// How long the cluster must have been unreachable.
    #[schemars(with = "i64", range(min = 0))]
    pub after_seconds: u32,
}

impl Default for Failover {
    fn default() -> Self {
        Self { after_seconds: 300 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Failback {
    /// How long the preferred cluster must have been reachable.
    #[schemars(with = "i64", range(min = 0))]
    pub after_seconds: u32,
    /// No group starts to return while this many of the policy's groups are being relocated.
    #[schemars(with = "i64", range(min = 1))]
    pub max_concurrent_groups: u32,
}

impl Default for Failback {
    fn default() -> Self {
        Self { after_seconds: 300, max_concurrent_groups: 1 }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ResourceSelectors {
    /// An object must match at least one.
    #[serde(default)]
    pub label_selectors: Vec<LabelSelector>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GroupBy {
    /// Each value of this label defines one group.
    pub label_key: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SpreadConstraints {
    #[serde(default)]
    pub spread_mode: SpreadMode,
    /// The Cluster label whose values are the topology domains. By default, each cluster is a domain.
    pub topology_key: Option<String>,
    /// A list of `{topologyValue, percentage}`, or a map, that totals 100. Absent means even.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    #[schemars(schema_with = "build_untyped_schema")]
    pub percentage_split: Value,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub overrides: Vec<DomainOverrides>,
}

/// `Divide` splits replicas and copies other objects; `Duplicate` copies all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::EnumString)]
pub enum SpreadMode {
    #[default]
    Divide,
    Duplicate,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DomainOverrides {
    pub topology_value: String,
    #[serde(default)]
    pub resources: Vec<ResourceOverrides>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ResourceOverrides {
    pub api_version: String,
    pub kind: String,
    pub name: String,
    /// Absent means any.
    pub namespace: Option<String>,
    #[serde(default, rename = "override")]
    pub fields: Vec<FieldOverride>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FieldOverride {
    /// Such as `spec.ports[0].port` or `metadata.labels['example.com/tier']`.
    pub field_path: String,
    pub value: OverrideValue,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct OverrideValue {
    #[schemars(schema_with = "build_untyped_schema")]
    pub static_value: Value,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PolicyStatus {
    /// `Valid`, whose message names the invalid field.
    #[serde(default)]
    pub conditions: Vec<Condition>,
}

fn build_untyped_schema(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"x-kubernetes-preserve-unknown-fields": true})
}
