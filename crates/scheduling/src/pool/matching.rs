//! Matches a pod against a pool's labels and taints. That leaves its requirements on offerings, such as the zone.

use std::iter;

use berth_api::{labels, node::Labels};
use berth_cloudprovider::catalog::Attribute;
use itertools::Itertools;

use super::Pool;
use crate::{
    PodInfo, UnschedulableReason,
    constraints::tolerates,
    pod::NodeConstraints,
    selector::{Label, Labelled, NAME_FIELD, NodeSelectorTerms, Operator, Requirement, Selector},
};

/// The most combinations of label values that are tried for one pod in one pool.
const MAX_CHOICES: usize = 64;
/// The value of a label that must exist, if neither the pool nor the pod names one.
const DEFAULT_LABEL_VALUE: &str = "default";

/// Values for the labels that a pool leaves open.
pub(crate) type LabelChoice = Labels;

/// Whether the instance type, zone or capacity type of a node determines its label `key`.
pub(crate) fn is_offering_label(key: &str) -> bool {
    use labels::*;
    let key = normalize_label(key);
    matches!(key, ZONE | ZONE_ID | REGION | INSTANCE_TYPE | ARCH | OS | GPU_PRESENT)
        || matches!(key, CAPACITY_TYPE | KARPENTER_CAPACITY_TYPE | EKS_CAPACITY_TYPE)
        || key.starts_with("karpenter.k8s.aws/") && key != KARPENTER_NODE_CLASS
        || Attribute::from_label(key).is_some()
}

/// The labels of a pool's node, before its offering is chosen.
struct PoolNode<'a> {
    pool: &'a Pool,
    choice: &'a LabelChoice,
}

impl Labelled for PoolNode<'_> {
    fn get_label(&self, key: &str) -> Label<'_> {
        match self.pool.labels.get(key).or_else(|| self.choice.get(key)) {
            Some(value) => Label::Is(value),
            None if matches!(key, labels::HOSTNAME | NAME_FIELD) => Label::Unique,
            None => Label::Absent,
        }
    }
}

impl PoolNode<'_> {
    /// Whether some node of the pool may satisfy `requirement`.
    fn allows(&self, requirement: &Requirement) -> bool {
        if !is_offering_label(&requirement.key) {
            return requirement.matches(self);
        }
        let key = labels::normalize_label(&requirement.key);
        let own = self.pool.offering_selector.0.iter().filter(|it| labels::normalize_label(&it.key) == key);
        let all = own.chain([requirement]);
        let list = all.clone().find(|it| it.operator == Operator::In);
        list.is_none_or(|list| list.values.iter().any(|value| all.clone().all(|it| it.matches_value(Some(value)))))
    }

    fn allows_term(&self, term: &Selector) -> bool {
        term.0.iter().all(|requirement| self.allows(requirement))
    }

    fn allows_terms(&self, terms: &NodeSelectorTerms) -> bool {
        terms.0.iter().any(|term| self.allows_term(term))
    }

    fn is_selected_by(&self, pod: &PodInfo) -> bool {
        let constraints = &pod.node_constraints;
        self.pool.is_in_node_group_of(pod)
            && self.allows_term(&constraints.selector)
            && constraints.affinity.as_ref().is_none_or(|affinity| self.allows_terms(affinity))
    }
}

fn retain_offering_requirements(term: &Selector) -> Selector {
    Selector(term.0.iter().filter(|requirement| is_offering_label(&requirement.key)).cloned().collect())
}

impl Pool {
    fn is_in_node_group_of(&self, pod: &PodInfo) -> bool {
        let is_berths = self.labels.contains_key(labels::NODE_POOL);
        pod.selected_node_group.as_ref().is_none_or(|selected| is_berths && *selected == self.node_group)
    }

    fn is_tolerated_by(&self, pod: &PodInfo) -> bool {
        self.taints.iter().all(|taint| tolerates(&pod.node_constraints.tolerations, taint))
    }

    /// Whether the pool launches nodes for pods, and its labels and taints allow `pod`.
    pub fn may_launch_for(&self, pod: &PodInfo) -> bool {
        !self.list_matching_choices(pod).is_empty()
    }

    /// Returns the values of the custom labels with which the pool can launch a node for `pod`.
    pub(crate) fn list_matching_choices(&self, pod: &PodInfo) -> Vec<LabelChoice> {
        if self.replicas.is_some() || !self.is_tolerated_by(pod) {
            return Vec::new();
        }
        let is_selected = |choice: &LabelChoice| PoolNode { pool: self, choice }.is_selected_by(pod);
        if self.custom_labels.is_empty() {
            return Vec::from_iter(Some(LabelChoice::new()).filter(is_selected));
        }
        self.iter_choices(pod).filter(is_selected).collect()
    }

    /// Iterates over the values of the custom labels that `pod` can tell apart.
    pub(crate) fn iter_choices<'a>(&'a self, pod: &'a PodInfo) -> impl Iterator<Item = LabelChoice> {
        let list_entries = |(key, selector): &'a (String, Selector)| {
            let own = pod.node_constraints.iter_requirements_on(key).collect_vec();
            let is_topology_key = pod.iter_topology_keys().any(|topology_key| topology_key == key);
            // A pod's values come first, since the count is limited.
            let named = own.iter().copied().chain(&selector.0).flat_map(list_boundary_values).map(Some);
            let values = iter::once(None).chain(named).chain([Some(DEFAULT_LABEL_VALUE.to_owned())]).unique();
            let allowed = values.filter(|value| selector.0.iter().all(|it| it.matches_value(value.as_deref())));
            let count = if own.is_empty() && !is_topology_key { 1 } else { MAX_CHOICES };
            allowed.take(count).map(|value| value.map(|value| (key.clone(), value))).collect_vec()
        };
        let combinations = self.custom_labels.iter().map(list_entries).multi_cartesian_product();
        combinations.take(MAX_CHOICES).map(|entries| entries.into_iter().flatten().collect())
    }

    /// Returns the requirements of `pod` on the offering of a node with the labels of `choice`, or `None` if the pod
    /// cannot run on any such node.
    pub(crate) fn reduce_for_daemon(&self, pod: &PodInfo, choice: &LabelChoice) -> Option<NodeConstraints> {
        let matches = self.is_tolerated_by(pod) && PoolNode { pool: self, choice }.is_selected_by(pod);
        matches.then(|| self.reduce_constraints(&pod.node_constraints, choice))
    }

    /// Returns the part of `constraints` that depends on the offering. It is equal for many pods and pools.
    pub(crate) fn reduce_constraints(&self, constraints: &NodeConstraints, choice: &LabelChoice) -> NodeConstraints {
        let affinity = constraints.affinity.as_ref().map(|affinity| self.reduce_terms(affinity, choice));
        NodeConstraints {
            selector: retain_offering_requirements(&constraints.selector),
            affinity: affinity.filter(|terms| !terms.0.is_empty() && terms.0.iter().all(|term| !term.0.is_empty())),
            ..NodeConstraints::default()
        }
    }

    /// Returns the part that depends on the offering, of each of `terms` that a node with `choice` may satisfy.
    pub(crate) fn reduce_terms(&self, terms: &NodeSelectorTerms, choice: &LabelChoice) -> NodeSelectorTerms {
        let node = PoolNode { pool: self, choice };
        let is_possible = |term: &&Selector| term.0.iter().all(|it| is_offering_label(&it.key) || it.matches(&node));
        NodeSelectorTerms(terms.0.iter().filter(is_possible).map(retain_offering_requirements).collect())
    }

    /// Returns every reason, apart from instance types and limits, that the pool launches no node for `pod`.
    pub fn list_mismatches(&self, pod: &PodInfo) -> Vec<UnschedulableReason> {
        if self.replicas.is_some() {
            return vec![UnschedulableReason::StaticPool];
        }
        let constraints = &pod.node_constraints;
        let list_unmet = |choice: LabelChoice| {
            let node = PoolNode { pool: self, choice: &choice };
            let group = pod.selected_node_group.as_ref().filter(|_| !self.is_in_node_group_of(pod));
            let group = group.map(|it| it.get_selector()).map(|(key, value)| format!("{key} In ({value})"));
            let selector = constraints.selector.0.iter().filter(|it| !node.allows(it)).map(ToString::to_string);
            let affinity = constraints.affinity.iter().filter(|it| !node.allows_terms(it)).map(ToString::to_string);
            group.into_iter().chain(selector).chain(affinity).collect_vec()
        };
        let unmet = match self.iter_choices(pod).map(list_unmet).min_by_key(Vec::len) {
            Some(unmet) => (!unmet.is_empty()).then(|| UnschedulableReason::PoolLabels(unmet.join(" and "))),
            None => Some(UnschedulableReason::PoolUnavailable("its requirements contradict each other".into())),
        };
        let taints = self.taints.iter().filter(|taint| !tolerates(&constraints.tolerations, taint));
        unmet.into_iter().chain(taints.cloned().map(UnschedulableReason::PoolTaint)).collect()
    }
}

/// Returns the values that `requirement` lists, or the integer next to its bound.
fn list_boundary_values(requirement: &Requirement) -> Vec<String> {
    let shift_bound = |offset| {
        let bounds = requirement.values.iter().filter_map(|bound| bound.parse::<i64>().ok()?.checked_add(offset));
        bounds.filter(|value| *value >= 0).map(|value| value.to_string()).collect()
    };
    match requirement.operator {
        Operator::In => requirement.values.clone(),
        Operator::Gt => shift_bound(1),
        Operator::Lt => shift_bound(-1),
        Operator::NotIn | Operator::Exists | Operator::DoesNotExist => Vec::new(),
    }
}
