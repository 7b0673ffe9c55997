//! PodDisruptionBudgets, and which of them cover a pod.

use std::hash::BuildHasher;

use berth_scheduling::Selector;
use k8s_openapi::{api::policy::v1::PodDisruptionBudget, apimachinery::pkg::util::intstr::IntOrString};
use kube::ResourceExt;
use rustc_hash::FxBuildHasher;

use super::{ClusterState, Key, StatePod, Store, Watched};

pub struct DisruptionBudget {
    pub name: String,
    namespace: String,
    /// `None` selects no pod.
    selector: Option<Selector>,
    index_key: PdbIndexKey,
    pub allows_disruption: bool,
    /// Whether it would allow a disruption if one more pod were healthy.
    pub allows_disruption_after_surge: bool,
    pub always_allows_unready: bool,
}

/// A hash of a budget's namespace and, if it has any, of one of its `matchLabels`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct PdbIndexKey(u64);

impl PdbIndexKey {
    fn new(namespace: &str, label: Option<(&String, &String)>) -> Self {
        Self(FxBuildHasher.hash_one((namespace, label)))
    }
}

impl DisruptionBudget {
    fn new(budget: PodDisruptionBudget) -> Self {
        let (name, namespace) = (budget.name_any(), budget.namespace().unwrap_or_default());
        let (spec, status) = (budget.spec.unwrap_or_default(), budget.status.unwrap_or_default());
        let allows_a_disruption = status.disruptions_allowed > Some(0);
        let meets_min_available =
            matches!(spec.min_available, Some(IntOrString::Int(count)) if Some(count) <= status.current_healthy);
        Self {
            index_key: PdbIndexKey::new(
                &namespace,
                spec.selector.iter().flat_map(|it| &it.match_labels).flatten().last(),
            ),
            name,
            namespace,
            selector: spec.selector.as_ref().and_then(|selector| Selector::new(Some(selector)).ok()),
            allows_disruption: allows_a_disruption,
            allows_disruption_after_surge: allows_a_disruption || meets_min_available,
            always_allows_unready: spec.unhealthy_pod_eviction_policy.as_deref() == Some("AlwaysAllow")
                || status.desired_healthy > Some(0) && status.current_healthy >= status.desired_healthy,
        }
    }

    fn covers(&self, pod: &StatePod) -> bool {
        self.namespace == pod.namespace() && self.selector.as_ref().is_some_and(|it| it.selects(&pod.info.labels))
    }
}

impl ClusterState {
    pub fn list_disruption_budgets<'a>(&'a self, pod: &'a StatePod) -> impl Iterator<Item = &'a DisruptionBudget> {
        let index_keys =
            pod.info.labels.iter().map(Some).chain([None]).map(|label| PdbIndexKey::new(pod.namespace(), label));
        let keys = index_keys.filter_map(|index_key| self.budgets_by_label.get(&index_key)).flatten();
        keys.filter_map(|key| self.budgets.get(key)).filter(|budget| budget.covers(pod))
    }
}

impl Watched for PodDisruptionBudget {
    type Record = DisruptionBudget;

    fn store(state: &mut ClusterState) -> &mut Store<DisruptionBudget> {
        &mut state.budgets
    }

    fn update(
        state: &mut ClusterState,
        key: &Key,
        old: Option<Self::Record>,
        new: Option<Self>,
    ) -> Option<Self::Record> {
        if let Some(keys) = old.and_then(|old| state.budgets_by_label.get_mut(&old.index_key)) {
            keys.remove(key);
        }
        new.map(DisruptionBudget::new)
            .inspect(|new| _ = state.budgets_by_label.entry(new.index_key).or_default().insert(key.clone()))
    }
}
