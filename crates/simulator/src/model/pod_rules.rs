//! The fields of a pod that kube-scheduler reads. They are parsed without berth's code, so that its errors show.

use std::hash::BuildHasher;

use berth_api::{
    node::Labels,
    quantity::Quantity,
    resources::{Resource, Resources},
};
use k8s_openapi::{
    api::core::v1::{
        NodeSelectorRequirement, NodeSelectorTerm, Pod, PodAffinityTerm, PodSpec, PreferredSchedulingTerm,
        ResourceRequirements, Taint, Toleration, TopologySpreadConstraint, WeightedPodAffinityTerm,
    },
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};
use rustc_hash::FxBuildHasher;

#[derive(Clone, Default)]
pub struct PodRules {
    pub namespace: String,
    pub labels: Labels,
    /// One for each label, and [`LabelKey::ANY`].
    pub label_keys: Vec<LabelKey>,
    pub requests: Resources,
    pub priority: i32,
    /// False with a scheduling gate or another scheduler.
    pub is_queued: bool,
    node_selector: Labels,
    required_terms: Option<Vec<NodeSelectorTerm>>,
    preferred_terms: Vec<PreferredSchedulingTerm>,
    tolerations: Vec<Toleration>,
    pub host_ports: Vec<i32>,
    pub affinity: Vec<PodTerm>,
    pub anti_affinity: Vec<PodTerm>,
    /// The weight of a preferred anti-affinity is negative.
    pub preferences: Vec<(i32, PodTerm)>,
    pub spreads: Vec<Spread>,
}

/// The hash of a label, by which pods are indexed.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct LabelKey(Option<u64>);

impl LabelKey {
    /// Every pod has it.
    pub const ANY: Self = Self(None);

    fn from_label(label: (&String, &String)) -> Self {
        Self(Some(FxBuildHasher.hash_one(label)))
    }
}

#[derive(Clone)]
pub struct PodSelector {
    /// `None` selects all namespaces.
    namespaces: Option<Vec<String>>,
    /// `None` selects no pod.
    selector: Option<Selector>,
    /// Every selected pod has it.
    pub label_key: LabelKey,
}

impl PodSelector {
    pub fn new(selector: Option<LabelSelector>, namespaces: Option<Vec<String>>) -> Self {
        let first_label = selector.iter().flat_map(|selector| &selector.match_labels).flatten().next();
        let label_key = first_label.map_or(LabelKey::ANY, LabelKey::from_label);
        Self { namespaces, selector: selector.and_then(|selector| selector.try_into().ok()), label_key }
    }

    pub fn selects(&self, pod: &PodRules) -> bool {
        self.namespaces.as_ref().is_none_or(|namespaces| namespaces.contains(&pod.namespace))
            && self.selector.as_ref().is_some_and(|selector| selector.matches(&pod.labels))
    }
}

#[derive(Clone)]
pub struct PodTerm {
    pub selector: PodSelector,
    pub topology_key: String,
}

#[derive(Clone)]
pub struct Spread {
    pub term: PodTerm,
    pub max_skew: u32,
    pub min_domains: usize,
    pub is_required: bool,
    pub honors_affinity: bool,
    pub honors_taints: bool,
}

impl PodRules {
    pub fn from_pod(pod: &Pod) -> Self {
        let Some(spec) = &pod.spec else { return Self::default() };
        let (namespace, labels) = (pod.namespace().unwrap_or_default(), pod.labels());
        let add_label_keys = |selector: &Option<LabelSelector>, keys: &Option<Vec<String>>| {
            let own_labels = keys.iter().flatten().filter_map(|key| Some((key.clone(), labels.get(key)?.clone())));
            let mut selector = selector.clone()?;
            selector.match_labels.get_or_insert_default().extend(own_labels);
            Some(selector)
        };
        // Namespaces have no labels in the model, so a namespace selector selects all of them.
        let parse_term = |term: &PodAffinityTerm| {
            let listed = term.namespaces.clone().filter(|namespaces| !namespaces.is_empty());
            let namespaces = term.namespace_selector.is_none().then(|| listed.unwrap_or(vec![namespace.clone()]));
            let selector = PodSelector::new(add_label_keys(&term.label_selector, &term.match_label_keys), namespaces);
            PodTerm { selector, topology_key: term.topology_key.clone() }
        };
        let parse_spread = |spread: &TopologySpreadConstraint| {
            let selector = add_label_keys(&spread.label_selector, &spread.match_label_keys);
            let selector = PodSelector::new(selector, Some(vec![namespace.clone()]));
            Spread {
                term: PodTerm { selector, topology_key: spread.topology_key.clone() },
                max_skew: spread.max_skew.unsigned_abs(),
                min_domains: spread.min_domains.unwrap_or(1).unsigned_abs() as usize,
                is_required: spread.when_unsatisfiable != "ScheduleAnyway",
                honors_affinity: spread.node_affinity_policy.as_deref() != Some("Ignore"),
                honors_taints: spread.node_taints_policy.as_deref() == Some("Honor"),
            }
        };
        let parse_required = |terms: Option<Vec<PodAffinityTerm>>| terms.iter().flatten().map(parse_term).collect();
        let parse_preferred = |terms: Option<Vec<WeightedPodAffinityTerm>>, sign: i32| {
            terms.into_iter().flatten().map(move |it| (it.weight * sign, parse_term(&it.pod_affinity_term)))
        };
        let all = spec.affinity.clone().unwrap_or_default();
        let (node, affinity, anti_affinity) = (
            all.node_affinity.unwrap_or_default(),
            all.pod_affinity.unwrap_or_default(),
            all.pod_anti_affinity.unwrap_or_default(),
        );
        let ports = spec.containers.iter().flat_map(|container| container.ports.iter().flatten());
        Self {
            label_keys: labels.iter().map(LabelKey::from_label).chain([LabelKey::ANY]).collect(),
            labels: labels.clone(),
            requests: compute_requests(spec),
            priority: spec.priority.unwrap_or_default(),
            is_queued: spec.scheduling_gates.as_ref().is_none_or(Vec::is_empty)
                && spec.scheduler_name.as_ref().is_none_or(|name| name == "default-scheduler"),
            node_selector: spec.node_selector.clone().unwrap_or_default(),
            required_terms: node.required_during_scheduling_ignored_during_execution.map(|it| it.node_selector_terms),
            preferred_terms: node.preferred_during_scheduling_ignored_during_execution.unwrap_or_default(),
            tolerations: spec.tolerations.clone().unwrap_or_default(),
            host_ports: ports.filter_map(|port| port.host_port).filter(|port| *port != 0).collect(),
            affinity: parse_required(affinity.required_during_scheduling_ignored_during_execution),
            anti_affinity: parse_required(anti_affinity.required_during_scheduling_ignored_during_execution),
            preferences: parse_preferred(affinity.preferred_during_scheduling_ignored_during_execution, 1)
                .chain(parse_preferred(anti_affinity.preferred_during_scheduling_ignored_during_execution, -1))
                .collect(),
            spreads: spec.topology_spread_constraints.iter().flatten().map(parse_spread).collect(),
            namespace: namespace.clone(),
        }
    }

    pub fn with_tolerations_of(&self, other: &Self) -> Self {
        Self { tolerations: other.tolerations.clone(), ..self.clone() }
    }

    pub fn selects_node(&self, labels: &Labels) -> bool {
        self.node_selector.iter().all(|(key, value)| labels.get(key) == Some(value))
            && self.required_terms.as_ref().is_none_or(|terms| terms.iter().any(|term| matches_term(term, labels)))
    }

    pub fn sum_preferred_weights(&self, labels: &Labels) -> i32 {
        self.preferred_terms.iter().filter(|it| matches_term(&it.preference, labels)).map(|it| it.weight).sum()
    }

    pub fn find_toleration(&self, taint: &Taint) -> Option<&Toleration> {
        let matches =
            |field: &Option<String>, actual: &str| field.as_ref().is_none_or(|it| it.is_empty() || it == actual);
        self.tolerations.iter().find(|toleration| {
            matches(&toleration.key, &taint.key)
                && matches(&toleration.effect, &taint.effect)
                && (toleration.operator.as_deref() == Some("Exists")
                    || toleration.value.as_deref().unwrap_or_default() == taint.value.as_deref().unwrap_or_default())
        })
    }

    pub fn tolerates_all(&self, taints: &[Taint]) -> bool {
        taints.iter().all(|taint| taint.effect == "PreferNoSchedule" || self.find_toleration(taint).is_some())
    }
}

/// A term without expressions matches no node.
fn matches_term(term: &NodeSelectorTerm, labels: &Labels) -> bool {
    let matches = |requirement: &NodeSelectorRequirement| {
        let (value, values) = (labels.get(&requirement.key), requirement.values.as_deref().unwrap_or_default());
        let compare = || Some(value?.parse::<i64>().ok()?.cmp(&values.first()?.parse().ok()?));
        match requirement.operator.as_str() {
            "In" => value.is_some_and(|value| values.contains(value)),
            "NotIn" => value.is_none_or(|value| !values.contains(value)),
            "Exists" => value.is_some(),
            "DoesNotExist" => value.is_none(),
            "Gt" => compare().is_some_and(|order| order.is_gt()),
            "Lt" => compare().is_some_and(|order| order.is_lt()),
            _ => false,
        }
    };
    term.match_expressions.as_ref().is_some_and(|all| !all.is_empty() && all.iter().all(matches))
}

/// The resources that a pod occupies on its node, including one unit of `pods`.
pub fn compute_requests(spec: &PodSpec) -> Resources {
    let get_requests =
        |resources: &Option<ResourceRequirements>| resources.as_ref().and_then(|all| all.requests.clone());
    let parse_requests = |resources| Resources::parse(get_requests(resources).as_ref()).unwrap_or_default();
    let (mut total, mut peak) = (Resources::default(), Resources::default());
    for init in spec.init_containers.iter().flatten() {
        let mut init_requests = parse_requests(&init.resources);
        init_requests += &total;
        peak.max_assign(&init_requests);
        if init.restart_policy.as_deref() == Some("Always") {
            total = init_requests;
        }
    }
    spec.containers.iter().for_each(|container| total += &parse_requests(&container.resources));
    total.max_assign(&peak);
    parse_requests(&spec.resources).iter().for_each(|(resource, amount)| total.set(resource.clone(), amount));
    total += &Resources::parse(spec.overhead.as_ref()).unwrap_or_default();
    total.set(Resource::Pods, Quantity::from_units(1));
    total
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_init_container_runs_beside_the_sidecars_before_it() {
        let build_container = |cpu: &str, policy: Option<&str>| json!({"name": "any", "restartPolicy": policy, "resources": {"requests": {"cpu": cpu}}});
        let spec = json!({
            "initContainers": [build_container("1", Some("Always")), build_container("3", None), build_container("500m", Some("Always"))],
            "containers": [build_container("1", None)],
            "overhead": {"cpu": "250m"},
        });
        assert_eq!(compute_requests(&serde_json::from_value(spec).unwrap()).cpu(), Quantity::from_milli(4250));
    }
}
