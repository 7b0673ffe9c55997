//! The rule of each kind.

use std::{
    collections::BTreeMap,
    sync::{Arc, LazyLock},
};

use berth_api::workload_rule::WorkloadRuleSpec;

use crate::{Rule, RuleError};

const ANY_KIND: &str = "*";
/// The API groups of Kubernetes and of its standard add-ons that run no pods, without their suffix `.k8s.io`.
const KUBERNETES_GROUPS: [&str; 15] = [
    "admissionregistration",
    "apiextensions",
    "apiregistration",
    "certificates",
    "coordination",
    "discovery",
    "events",
    "flowcontrol.apiserver",
    "gateway.networking",
    "metrics",
    "networking",
    "node",
    "rbac.authorization",
    "snapshot.storage",
    "storage",
];

static BUILT_IN_RULES: LazyLock<RuleSet> = LazyLock::new(|| {
    let specs: Vec<WorkloadRuleSpec> =
        serde_saphyr::from_str(include_str!("built_in.yaml")).expect("the built-in rules are valid YAML");
    let mut rules = RuleSet { rules_by_group: BTreeMap::new() };
    for spec in &specs {
        rules.insert(spec, Ok(Rule::new(spec).expect("the built-in rules compile").into()));
    }
    rules
});

/// Whether `group` is outside the groups that Kubernetes itself serves without a domain.
pub fn is_custom_group(group: &str) -> bool {
    group.contains('.')
}

/// An operator can create pods from any custom kind, also under `k8s.io`, so only the listed groups are exempt.
pub fn may_run_pods(group: &str) -> bool {
    is_custom_group(group) && !group.strip_suffix(".k8s.io").is_some_and(|name| KUBERNETES_GROUPS.contains(&name))
}

/// The default has the built-in rules.
#[derive(Clone, Debug)]
pub struct RuleSet {
    rules_by_group: BTreeMap<String, BTreeMap<String, Result<Arc<Rule>, RuleError>>>,
}

impl Default for RuleSet {
    fn default() -> Self {
        BUILT_IN_RULES.clone()
    }
}

impl RuleSet {
    /// Makes `rule` that of the kinds of `spec`. An invalid rule also replaces a valid one, so that those kinds fail.
    pub fn insert(&mut self, spec: &WorkloadRuleSpec, rule: Result<Arc<Rule>, RuleError>) {
        if is_custom_group(&spec.group) {
            let rules = self.rules_by_group.entry(spec.group.clone()).or_default();
            rules.extend(spec.kinds.iter().map(|kind| (kind.clone(), rule.clone())));
        }
    }

    pub fn find_rule(&self, group: &str, kind: &str) -> Option<&Result<Arc<Rule>, RuleError>> {
        let rules = self.rules_by_group.get(group)?;
        rules.get(kind).or_else(|| rules.get(ANY_KIND))
    }

    /// Returns the group and the name of each kind whose rule has pod sets.
    pub fn list_workload_kinds(&self) -> impl Iterator<Item = (&str, &str)> {
        self.rules_by_group.iter().flat_map(|(group, rules)| {
            let workloads = rules.iter().filter(|(_, rule)| rule.as_ref().is_ok_and(|it| !it.spec.pod_sets.is_empty()));
            workloads.map(move |(kind, _)| (group.as_str(), kind.as_str()))
        })
    }
}
