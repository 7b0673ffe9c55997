//! Node pools, as the planner reads them. The settings are the default pool, which has no [`Pool`].

mod limit;
mod matching;
mod queries;
mod set;

use berth_api::{
    labels,
    node::{Labels, NodeGroup, Taint, Tenancy},
    node_pool::{
        ConsolidationPolicy, NODE_CLASS_KIND, NodePoolSpec, NodeShare, PoolError, PoolRequirement, RequirementOperator,
    },
};
use itertools::Itertools;

pub(crate) use self::{
    limit::{NodeCapacity, PoolLimit},
    matching::{LabelChoice, is_offering_label},
};
pub use self::{
    queries::{explain_pools, is_contested},
    set::{PoolVariant, Pools, ReadyPool},
};
use crate::{
    admission::compute_short_hash,
    selector::{Operator, Requirement, Selector},
};

/// A valid NodePool.
#[derive(Clone, Debug, PartialEq)]
pub struct Pool {
    pub name: String,
    pub node_group: NodeGroup,
    pub node_class: Option<String>,
    /// The labels that all its nodes have.
    pub labels: Labels,
    pub annotations: Labels,
    pub taints: Vec<Taint>,
    pub startup_taints: Vec<Taint>,
    pub weight: i32,
    pub replicas: Option<usize>,
    pub(crate) limits: Vec<PoolLimit>,
    pub(crate) max_replicas_per_node: Option<NodeShare>,
    pub(crate) consolidation_policy: ConsolidationPolicy,
    /// The requirements on labels that an offering determines.
    pub(crate) offering_selector: Selector,
    /// The fewest distinct values of each of these labels among the offerings that fit a node's pods.
    pub(crate) min_values: Vec<(String, usize)>,
    /// The other requirements, by key. Each becomes a label, whose value is chosen for each node.
    custom_labels: Vec<(String, Selector)>,
}

impl Pool {
    pub fn new(name: &str, spec: &NodePoolSpec) -> Result<Self, PoolError> {
        if let Some(error) = spec.validate(name).into_iter().next() {
            return Err(error);
        }
        let (metadata, template) = (&spec.template.metadata, &spec.template.spec);
        let node_class = template.node_class_ref.as_ref().map(|class| class.name.clone());
        let sort_taints = |taints: &[Taint]| taints.iter().map(ToString::to_string).sorted().collect_vec();
        // Nodes store this hash, so its input must not change between releases.
        let hashed = (&metadata.labels, &metadata.annotations, &node_class);
        let hashed = serde_json::json!([hashed, sort_taints(&template.taints), sort_taints(&template.startup_taints)]);
        let hash = compute_short_hash(&hashed.to_string());

        let (offering_labels, mut labels): (Labels, Labels) =
            metadata.labels.clone().into_iter().partition(|(key, _)| is_offering_label(key));
        let own_labels = [
            (labels::TENANCY, Tenancy::Pool.into()),
            (labels::CREATED_BY, labels::CREATED_BY_VALUE),
            (labels::NODE_POOL, name),
            (labels::KARPENTER_NODE_POOL, name),
            (labels::NODE_POOL_HASH, &hash),
        ];
        labels.extend(own_labels.map(|(key, value)| (key.to_owned(), value.to_owned())));
        labels.extend(node_class.clone().map(|class| (labels::KARPENTER_NODE_CLASS.to_owned(), class)));

        let mut offering_selector = Selector::from_labels(offering_labels.iter());
        let mut custom_labels = std::collections::BTreeMap::<String, Selector>::new();
        for (index, requirement) in template.requirements.iter().map(convert_requirement).enumerate() {
            if is_offering_label(&requirement.key) {
                offering_selector.0.push(requirement);
            } else if !labels.contains_key(&requirement.key) {
                custom_labels.entry(requirement.key.clone()).or_default().0.push(requirement);
            } else if !requirement.matches(&labels) {
                let path = format!("spec.template.spec.requirements[{index}]");
                return Err(PoolError { path, message: format!("it contradicts the label {}", requirement.key) });
            }
        }
        let min_values = template.requirements.iter().filter(|it| is_offering_label(&it.key));
        Ok(Self {
            name: name.to_owned(),
            node_group: NodeGroup::Pool(name.to_owned()),
            node_class,
            labels,
            annotations: metadata.annotations.clone(),
            taints: template.taints.clone(),
            startup_taints: template.startup_taints.clone(),
            weight: spec.weight.unwrap_or(0),
            replicas: spec.replicas.and_then(|replicas| replicas.try_into().ok()),
            limits: spec.limits.iter().filter_map(|(key, limit)| PoolLimit::parse(key, &limit.0)).collect(),
            max_replicas_per_node: spec.max_replicas_per_node.as_ref().and_then(|share| share.0.parse().ok()),
            consolidation_policy: spec.disruption.consolidation_policy.unwrap_or_default(),
            offering_selector,
            min_values: min_values.filter_map(|it| Some((it.key.clone(), it.min_values? as usize))).collect(),
            custom_labels: custom_labels.into_iter().collect(),
        })
    }

    /// Reads one of Karpenter's NodePools as if it were berth's. A node class of another provider is ignored.
    pub fn from_karpenter(name: &str, spec: &NodePoolSpec) -> Result<Self, PoolError> {
        let mut spec = spec.clone();
        spec.template
            .spec
            .node_class_ref
            .take_if(|class| class.kind.as_deref().is_some_and(|it| it != NODE_CLASS_KIND));
        Self::new(name, &spec)
    }

    /// Reads one of Karpenter's NodePools as Karpenter runs it. `None` if it launches no node for pods.
    pub fn as_competitor(name: &str, spec: &NodePoolSpec) -> Option<Self> {
        let mut limits = spec.limits.iter().filter_map(|(key, limit)| PoolLimit::parse(key, &limit.0));
        if spec.replicas.is_some() || limits.any(|limit| limit.allows_no_node()) {
            return None;
        }
        let spec = NodePoolSpec { template: spec.template.clone(), ..NodePoolSpec::default() };
        let mut pool = Self::from_karpenter(name, &spec).ok()?;
        pool.labels.retain(|key, _| !key.starts_with(labels::PREFIX) && key != labels::CREATED_BY);
        Some(pool)
    }

    /// Whether a node with `node_labels` was launched from another template, or violates the requirements.
    pub fn has_drifted(&self, node_labels: &Labels) -> bool {
        // A label that an offering determines may be missing on a node, as the zone's id is without a cloud controller.
        let is_violated = |requirement: &Requirement| {
            let value = node_labels.get(labels::normalize_label(&requirement.key));
            value.is_some_and(|value| !requirement.matches_value(Some(value)))
        };
        node_labels.get(labels::NODE_POOL_HASH) != self.labels.get(labels::NODE_POOL_HASH)
            || self.offering_selector.0.iter().any(is_violated)
            || self.custom_labels.iter().any(|(_, selector)| !selector.selects(node_labels))
    }

    /// Returns the labels with which the pool would launch a node like the one with `node_labels`.
    pub fn build_labels_like(&self, node_labels: &Labels) -> Labels {
        let custom = self.custom_labels.iter().filter_map(|(key, _)| node_labels.get_key_value(key));
        self.labels.iter().chain(custom).map(|(key, value)| (key.clone(), value.clone())).collect()
    }
}

fn convert_requirement(PoolRequirement { key, operator, values, .. }: &PoolRequirement) -> Requirement {
    let shift_bound =
        |offset: i64| values.iter().filter_map(move |it| Some((it.parse::<i64>().ok()? + offset).to_string()));
    let (operator, values) = match operator {
        RequirementOperator::In => (Operator::In, values.clone()),
        RequirementOperator::NotIn => (Operator::NotIn, values.clone()),
        RequirementOperator::Exists => (Operator::Exists, Vec::new()),
        RequirementOperator::DoesNotExist => (Operator::DoesNotExist, Vec::new()),
        RequirementOperator::Gt => (Operator::Gt, values.clone()),
        RequirementOperator::Lt => (Operator::Lt, values.clone()),
        RequirementOperator::Gte => (Operator::Gt, shift_bound(-1).collect()),
        RequirementOperator::Lte => (Operator::Lt, shift_bound(1).collect()),
    };
    Requirement { key: key.clone(), operator, values }
}
