//! The NodePool custom resource, whose `spec` is a superset of that of Karpenter's kind.
//!
//! Scalars stay text here, so that every stored object can be decoded. [`values`] parses them.

mod disruption_policy;
mod schedule;
mod validation;
pub mod values;

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::Display;

pub use self::{
    disruption_policy::{ConsolidationDelay, DisruptionPolicy},
    schedule::Schedule,
    validation::PoolError,
    values::{LimitValue, NodeShare},
};
use crate::node::{Labels, Taint};

/// The key of `spec.limits` for dollars an hour.
pub const HOURLY_COST_LIMIT: &str = "hourlyCost";
/// The key of `spec.limits` for the node count.
pub const NODE_COUNT_LIMIT: &str = "nodes";
pub const NODE_CLASS_KIND: &str = "EC2NodeClass";
pub const READY_CONDITION: &str = "Ready";

/// A set of nodes that berth may launch, with their labels, taints, limits and rules for disruption.
#[derive(Clone, Debug, Default, PartialEq, Eq, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(group = "berth.dev", version = "v1alpha1", kind = "NodePool", status = "NodePoolStatus", shortname = "bnp")]
#[kube(doc = "A set of nodes that berth may launch.")]
#[kube(scale(spec_replicas_path = ".spec.replicas", status_replicas_path = ".status.nodes"))]
#[kube(printcolumn = r#"{"name": "NodeClass", "type": "string", "jsonPath": ".spec.template.spec.nodeClassRef.name"}"#)]
#[kube(printcolumn = r#"{"name": "Nodes", "type": "integer", "jsonPath": ".status.nodes"}"#)]
#[kube(printcolumn = r#"{"name": "Cost", "type": "string", "jsonPath": ".status.hourlyCost"}"#)]
#[kube(
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[?(@.type=='Ready')].status"}"#
)]
#[kube(printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#)]
#[kube(printcolumn = r#"{"name": "Weight", "type": "integer", "jsonPath": ".spec.weight", "priority": 1}"#)]
#[kube(printcolumn = r#"{"name": "CPU", "type": "string", "jsonPath": ".status.resources.cpu", "priority": 1}"#)]
#[kube(printcolumn = r#"{"name": "Memory", "type": "string", "jsonPath": ".status.resources.memory", "priority": 1}"#)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "!has(self.replicas) || !has(self.weight)", "message": "a pool with replicas has no weight"},
    {
        "rule": "!has(self.replicas) || !has(self.limits) || size(self.limits) == ('nodes' in self.limits ? 1 : 0)",
        "message": "a pool with replicas has no limit but nodes",
    },
]))]
#[serde(rename_all = "camelCase")]
pub struct NodePoolSpec {
    pub template: PoolTemplate,
    #[serde(default, skip_serializing_if = "is_default")]
    pub disruption: Disruption,
    /// Limits on the total capacity of the pool's nodes: `cpu`, `memory` or any other resource, `nodes`, and
    /// `hourlyCost` in dollars.
    #[serde(default, skip_serializing_if = "is_default")]
    pub limits: BTreeMap<String, LimitValue>,
    /// A pod gets its node from the pools of the highest weight that can launch one. If unset, 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 100))]
    pub weight: Option<i32>,
    /// A fixed node count. Such a pool launches nothing for pods, and is never consolidated.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub replicas: Option<i64>,
    /// The most replicas of one workload that a plan puts on one node: a count, or a percentage of its replicas.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_replicas_per_node: Option<LimitValue>,
}

/// Karpenter's own kind, which berth reads and never writes.
#[derive(Clone, Debug, Default, PartialEq, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(group = "karpenter.sh", version = "v1", kind = "NodePool", root = "KarpenterNodePool")]
#[kube(status = "KarpenterNodePoolStatus")]
#[serde(transparent)]
pub struct KarpenterNodePoolSpec(pub NodePoolSpec);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct KarpenterNodePoolStatus {
    #[serde(default)]
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct PoolTemplate {
    #[serde(default, skip_serializing_if = "is_default")]
    pub metadata: TemplateMetadata,
    #[serde(default)]
    pub spec: TemplateSpec,
}

/// The labels and annotations of the pool's nodes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct TemplateMetadata {
    #[serde(default, skip_serializing_if = "is_default")]
    pub labels: Labels,
    #[serde(default, skip_serializing_if = "is_default")]
    pub annotations: Labels,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TemplateSpec {
    /// The EC2NodeClass of the nodes. If unset, the `aws` settings apply.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_class_ref: Option<NodeClassRef>,
    /// Requirements on the nodes' labels. A key that no instance determines becomes a label whose value pods select.
    #[serde(default)]
    #[schemars(length(max = 100))]
    pub requirements: Vec<PoolRequirement>,
    /// Taints that the nodes keep. The pool launches nodes only for pods that tolerate them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub taints: Vec<Taint>,
    /// Taints that the nodes register with and an add-on removes. Pods need not tolerate them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub startup_taints: Vec<Taint>,
    /// The age at which a node is replaced, or `Never`. If unset, 720h.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(pattern(r"^(([0-9]+[smh])+|Never)$"))]
    pub expire_after: Option<String>,
    /// The drain deadline: a node is terminated this long after its drain began, whatever protects its pods.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(pattern(r"^([0-9]+[smh])+$"))]
    pub termination_grace_period: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct NodeClassRef {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    #[schemars(length(min = 1, max = 63))]
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": "self.operator != 'In' || has(self.values) && size(self.values) >= (has(self.minValues) ? self.minValues : 1)",
        "message": "the operator In needs a value, and at least minValues of them",
    },
    {
        "rule": "!(self.operator in ['Gt', 'Lt', 'Gte', 'Lte']) || has(self.values) && size(self.values) == 1",
        "message": "the operators Gt, Lt, Gte and Lte need exactly one value",
    },
]))]
#[serde(rename_all = "camelCase")]
pub struct PoolRequirement {
    #[schemars(length(min = 1, max = 316))]
    pub key: String,
    pub operator: RequirementOperator,
    #[serde(default, skip_serializing_if = "is_default")]
    pub values: Vec<String>,
    /// The fewest distinct values of `key` among the instance types that fit a node's pods.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 50))]
    pub min_values: Option<i32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, Display)]
pub enum RequirementOperator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
    Gt,
    Lt,
    Gte,
    Lte,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Disruption {
    /// Which nodes consolidation may remove. If unset, `WhenEmptyOrUnderutilized`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub consolidation_policy: Option<ConsolidationPolicy>,
    /// How long a node must be empty, or lose no pod, before it may be removed; or `Never`. If unset, the `scaleDown`
    /// settings apply.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(pattern(r"^(([0-9]+[smh])+|Never)$"))]
    pub consolidate_after: Option<String>,
    /// How many nodes may be disrupted at once. The smallest active budget applies. If unset, 10%.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 50))]
    pub budgets: Option<Vec<PoolBudget>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ConsolidationPolicy {
    WhenEmpty,
    #[default]
    WhenEmptyOrUnderutilized,
    Balanced,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "has(self.schedule) == has(self.duration)", "message": "schedule and duration must be set together"},
]))]
pub struct PoolBudget {
    /// A count, or a percentage of the pool's nodes that is rounded up. If unset, 10%.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(pattern(r"^((100|[0-9]{1,2})%|[0-9]+)$"))]
    pub nodes: Option<String>,
    /// When the budget becomes active, in cron syntax and UTC. If unset, it always is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schedule: Option<String>,
    /// How long the budget stays active.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(pattern(r"^([0-9]+[smh])+$"))]
    pub duration: Option<String>,
    /// The disruptions that it limits. If unset, all but `Unhealthy`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reasons: Vec<BudgetReason>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema, Display)]
pub enum BudgetReason {
    Underutilized,
    Empty,
    Drifted,
    Unhealthy,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NodePoolStatus {
    /// `ValidationSucceeded`, `NodeClassReady` and `Ready`.
    pub conditions: Vec<Condition>,
    /// The node count, including nodes that are launched and have not registered.
    pub nodes: i64,
    /// The total capacity of the nodes.
    pub resources: BTreeMap<String, LimitValue>,
    /// The price of the nodes in USD per hour.
    pub hourly_cost: String,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
