//! The checks of a NodePool, including those that its schema cannot express.

use std::{fmt::Display, str::FromStr};

use super::{
    HOURLY_COST_LIMIT, NODE_CLASS_KIND, NODE_COUNT_LIMIT, NodePoolSpec, NodeShare, PoolRequirement,
    RequirementOperator, Schedule,
    values::{parse_duration, parse_optional_duration},
};
use crate::{labels, price::Price, quantity::Quantity};

const MAX_REQUIREMENTS: usize = 100;
const MAX_BUDGETS: usize = 50;
const MAX_MIN_VALUES: i32 = 50;
const MAX_LABEL_BYTES: usize = 63;
const MAX_PREFIX_BYTES: usize = 253;
/// The node limit of a Kubernetes cluster is 5,000.
const MAX_REPLICAS: i64 = 100_000;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{path}: {message}")]
pub struct PoolError {
    pub path: String,
    pub message: String,
}

#[derive(Default)]
struct Errors(Vec<PoolError>);

impl Errors {
    fn check<T>(&mut self, path: impl Display, result: Result<T, impl Display>) {
        self.0.extend(result.err().map(|error| PoolError { path: path.to_string(), message: error.to_string() }));
    }

    fn require(&mut self, path: impl Display, is_valid: bool, message: impl Display) {
        self.check(path, if is_valid { Ok(()) } else { Err(message) });
    }
}

impl NodePoolSpec {
    /// Returns every invalid field of the pool `name`.
    pub fn validate(&self, name: &str) -> Vec<PoolError> {
        let mut errors = Errors::default();
        errors.require("metadata.name", !name.is_empty(), "it is missing");
        errors.check("metadata.name", check_label_value(name));
        self.validate_template(&mut errors);
        self.validate_disruption(&mut errors);
        for (key, limit) in &self.limits {
            let path = format!("spec.limits.{key}");
            let is_known = ["cpu", "memory", "pods", "ephemeral-storage", NODE_COUNT_LIMIT, HOURLY_COST_LIMIT]
                .contains(&key.as_str())
                || key.starts_with("hugepages-")
                || key.contains('/');
            errors.require(&path, is_known, "use cpu, memory, nodes, hourlyCost or a resource like nvidia.com/gpu");
            match key.as_str() {
                HOURLY_COST_LIMIT => errors.check(&path, limit.0.parse::<Price>()),
                _ => errors.check(&path, limit.0.parse::<Quantity>()),
            }
            let is_allowed = self.replicas.is_none() || key == NODE_COUNT_LIMIT;
            errors.require(&path, is_allowed, "a pool with replicas has no limit but nodes");
        }
        errors.require("spec.weight", self.weight.is_none_or(|it| (1..=100).contains(&it)), "it must be 1 to 100");
        errors.require("spec.weight", self.weight.and(self.replicas).is_none(), "a pool with replicas has no weight");
        let is_in_range = self.replicas.is_none_or(|replicas| (0..=MAX_REPLICAS).contains(&replicas));
        errors.require("spec.replicas", is_in_range, format_args!("it must be 0 to {MAX_REPLICAS}"));
        if let Some(share) = self.max_replicas_per_node.as_ref().map(|share| share.0.parse::<NodeShare>()) {
            let is_zero = share.as_ref().is_ok_and(|share| share.resolve(1) == 0);
            errors.require("spec.maxReplicasPerNode", !is_zero, "it must be above 0");
            errors.check("spec.maxReplicasPerNode", share);
        }
        errors.0
    }

    fn validate_template(&self, errors: &mut Errors) {
        let (metadata, spec) = (&self.template.metadata, &self.template.spec);
        for (key, value) in &metadata.labels {
            let path = format!("spec.template.metadata.labels.{key}");
            errors.check(&path, check_label_key(key).and(check_label_value(value)));
            errors.require(&path, !is_reserved_label(key), "berth sets this label");
        }
        for key in metadata.annotations.keys() {
            errors.check(format_args!("spec.template.metadata.annotations.{key}"), check_label_key(key));
        }
        if let Some(class) = &spec.node_class_ref {
            let is_supported = class.kind.as_deref().is_none_or(|kind| kind == NODE_CLASS_KIND);
            errors.require("spec.template.spec.nodeClassRef.kind", is_supported, "berth supports only EC2NodeClass");
            errors.check("spec.template.spec.nodeClassRef.name", check_label_value(&class.name));
        }
        let path = "spec.template.spec.requirements";
        let message = format_args!("the limit is {MAX_REQUIREMENTS} entries");
        errors.require(path, spec.requirements.len() <= MAX_REQUIREMENTS, message);
        for (index, requirement) in spec.requirements.iter().enumerate() {
            errors.check(format_args!("{path}[{index}]"), check_requirement(requirement));
        }
        let mut seen_taints = std::collections::BTreeSet::new();
        for (field, taints) in [("taints", &spec.taints), ("startupTaints", &spec.startup_taints)] {
            for (index, taint) in taints.iter().enumerate() {
                let path = format!("spec.template.spec.{field}[{index}]");
                errors.check(&path, check_label_key(&taint.key).and(check_label_value(&taint.value)));
                errors.require(&path, !taint.key.starts_with(labels::PREFIX), "berth sets the taints of berth.dev");
                let is_new = seen_taints.insert((&taint.key, taint.effect));
                errors.require(&path, is_new, "another taint has the same key and effect");
            }
        }
        let expiry = spec.expire_after.as_deref().map(parse_optional_duration).transpose();
        errors.check("spec.template.spec.expireAfter", expiry);
        let grace_period = spec.termination_grace_period.as_deref().map(parse_duration).transpose();
        errors.check("spec.template.spec.terminationGracePeriod", grace_period);
    }

    fn validate_disruption(&self, errors: &mut Errors) {
        let delay = self.disruption.consolidate_after.as_deref().map(parse_optional_duration).transpose();
        errors.check("spec.disruption.consolidateAfter", delay);
        let budgets = self.disruption.budgets.as_deref().unwrap_or_default();
        let message = format_args!("the limit is {MAX_BUDGETS} entries");
        errors.require("spec.disruption.budgets", budgets.len() <= MAX_BUDGETS, message);
        for (index, budget) in budgets.iter().enumerate() {
            let path = format!("spec.disruption.budgets[{index}]");
            errors.check(format_args!("{path}.nodes"), budget.nodes.as_deref().map(NodeShare::from_str).transpose());
            let schedule = budget.schedule.as_deref().map(Schedule::from_str).transpose();
            errors.check(format_args!("{path}.schedule"), schedule);
            errors.check(format_args!("{path}.duration"), budget.duration.as_deref().map(parse_duration).transpose());
            let is_paired = budget.schedule.is_some() == budget.duration.is_some();
            errors.require(&path, is_paired, "schedule and duration must be set together");
        }
    }
}

fn check_requirement(PoolRequirement { key, operator, values, min_values }: &PoolRequirement) -> Result<(), String> {
    use RequirementOperator::*;
    check_label_key(key)?;
    values.iter().try_for_each(|value| check_label_value(value))?;
    let is_number = matches!(&values[..], [value] if value.parse::<u32>().is_ok());
    Err(match operator {
        _ if is_reserved_label(key) => format!("berth sets the label {key}"),
        _ if min_values.is_some_and(|count| !(1..=MAX_MIN_VALUES).contains(&count)) => {
            format!("minValues must be 1 to {MAX_MIN_VALUES}")
        }
        In if values.len() < min_values.unwrap_or(1) as usize => {
            "the operator In needs a value, and at least minValues of them".into()
        }
        Gt | Lt | Gte | Lte if !is_number => format!("the operator {operator} needs one non-negative integer"),
        _ => return Ok(()),
    })
}

fn is_reserved_label(key: &str) -> bool {
    key.starts_with(labels::PREFIX) && key != labels::CAPACITY_TYPE
        || [labels::KARPENTER_NODE_POOL, labels::HOSTNAME].contains(&key)
}

fn check_label_key(key: &str) -> Result<(), String> {
    let (prefix, name) = key.split_once('/').map_or((None, key), |(prefix, name)| (Some(prefix), name));
    let is_dns_label = |part: &str| is_name(part, "-") && !part.contains(|c: char| c.is_ascii_uppercase());
    let is_valid = is_name(name, "-_.")
        && prefix.is_none_or(|prefix| prefix.len() <= MAX_PREFIX_BYTES && prefix.split('.').all(is_dns_label));
    if is_valid { Ok(()) } else { Err(format!("{key:?} is not a label key, such as example.com/team")) }
}

fn check_label_value(value: &str) -> Result<(), String> {
    if value.is_empty() || is_name(value, "-_.") {
        return Ok(());
    }
    Err(format!("{value:?} is not a label value: up to {MAX_LABEL_BYTES} letters and digits, with - _ . between them"))
}

fn is_name(text: &str, separators: &str) -> bool {
    let is_alphanumeric = |c: char| c.is_ascii_alphanumeric();
    text.len() <= MAX_LABEL_BYTES
        && text.starts_with(is_alphanumeric)
        && text.ends_with(is_alphanumeric)
        && text.chars().all(|c| is_alphanumeric(c) || separators.contains(c))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn list_invalid_paths(spec: Value) -> Vec<String> {
        let spec: NodePoolSpec = serde_json::from_value(spec).unwrap();
        spec.validate("web").into_iter().map(|error| error.path).collect()
    }

    #[test]
    fn a_pool_that_uses_every_field_is_valid() {
        let spec = json!({
            "template": {
                "metadata": {"labels": {"example.com/team": "a"}, "annotations": {"owner": "any text"}},
                "spec": {
                    "nodeClassRef": {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "default"},
                    "requirements": [{"key": "a", "operator": "Gte", "values": ["3"], "minValues": 2}],
                    "taints": [{"key": "a", "effect": "NoSchedule"}],
                    "expireAfter": "Never",
                    "terminationGracePeriod": "1h30m",
                },
            },
            "disruption": {"consolidateAfter": "0s", "budgets": [{"nodes": "0", "schedule": "@daily", "duration": "1h"}]},
            "limits": {"cpu": 100, "memory": "1Ti", "hourlyCost": "2.5", "nvidia.com/gpu": 4},
            "weight": 10,
            "maxReplicasPerNode": "25%",
        });
        assert_eq!(list_invalid_paths(spec), [""; 0]);
    }

    #[test]
    fn each_invalid_field_is_named() {
        let spec = json!({
            "template": {
                "metadata": {"labels": {"a": "$(reboot)", "karpenter.sh/nodepool": "a"}},
                "spec": {
                    "requirements": [{"key": "a", "operator": "Gt", "values": ["x"]}],
                    "startupTaints": [{"key": "a b", "effect": "NoSchedule"}],
                    "expireAfter": "30d",
                },
            },
            "disruption": {"budgets": [{"nodes": "101%", "schedule": "daily", "duration": "1h"}]},
            "limits": {"cpus": 1, "memory": "much"},
            "maxReplicasPerNode": 0,
        });
        let expected = [
            "spec.template.metadata.labels.a",
            "spec.template.metadata.labels.karpenter.sh/nodepool",
            "spec.template.spec.requirements[0]",
            "spec.template.spec.startupTaints[0]",
            "spec.template.spec.expireAfter",
            "spec.disruption.budgets[0].nodes",
            "spec.disruption.budgets[0].schedule",
            "spec.limits.cpus",
            "spec.limits.memory",
            "spec.maxReplicasPerNode",
        ];
        assert_eq!(list_invalid_paths(spec), expected);
    }
}
