//! PodDisruptionBudgets: the disruption controller and the Eviction API.

use std::{collections::BTreeMap, rc::Rc, time::Duration};

use berth_autoscaler::{
    action::ActionError,
    state::{Key, get_object_key},
};
use itertools::Itertools;
use k8s_openapi::{
    api::policy::v1::{PodDisruptionBudget, PodDisruptionBudgetStatus},
    apimachinery::pkg::util::intstr::IntOrString,
};
use kube::ResourceExt;

use super::{
    Cluster, Timer,
    object_store::ApiResult,
    pod::PodId,
    pod_rules::{LabelKey, PodRules, PodSelector},
};
use crate::Map;

const SYNC_DELAY: Duration = Duration::from_millis(20);

/// The selectors of the budgets, by a label that they require and by their key.
#[derive(Default)]
pub struct BudgetIndex(Map<LabelKey, BTreeMap<Key, Rc<PodSelector>>>);

impl BudgetIndex {
    pub fn list_covering<'a>(&'a self, pod: &'a PodRules) -> impl Iterator<Item = &'a Key> {
        let candidates = pod.label_keys.iter().filter_map(|label| self.0.get(label)).flatten();
        candidates.filter(|(_, selector)| selector.selects(pod)).map(|(key, _)| key)
    }
}

fn parse_selector(budget: &PodDisruptionBudget) -> PodSelector {
    let selector = budget.spec.as_ref().and_then(|spec| spec.selector.clone());
    PodSelector::new(selector, Some(vec![budget.namespace().unwrap_or_default()]))
}

/// Resolves a count or a percentage of `total`.
pub fn resolve_count(value: &IntOrString, total: u32, rounds_up: bool) -> u32 {
    match value {
        IntOrString::Int(count) => count.unsigned_abs(),
        IntOrString::String(text) => {
            let hundredths = total.saturating_mul(text.trim_end_matches('%').parse().unwrap_or_default());
            if rounds_up { hundredths.div_ceil(100) } else { hundredths / 100 }
        }
    }
}

impl Cluster {
    pub fn apply_budget(&mut self, budget: PodDisruptionBudget) {
        let (key, selector) = (get_object_key(&budget.metadata), parse_selector(&budget));
        if let Ok(old) = self.store.get::<PodDisruptionBudget>(&key) {
            self.budgets.0.entry(parse_selector(&old).label_key).or_default().remove(&key);
        }
        self.budgets.0.entry(selector.label_key).or_default().insert(key.clone(), selector.into());
        self.store.write(PodDisruptionBudget { status: None, ..budget }, self.now);
        self.start_timer(SYNC_DELAY, Timer::Budget(key));
    }

    pub fn delete_budget(&mut self, key: &str) {
        self.budgets.0.values_mut().for_each(|budgets| _ = budgets.remove(key));
        self.store.remove::<PodDisruptionBudget>(key);
    }

    pub(super) fn enqueue_budgets(&mut self, pod: &PodRules) {
        for key in Vec::from_iter(self.budgets.list_covering(pod).cloned()) {
            if self.stale_budgets.insert(key.clone()) {
                self.start_timer(SYNC_DELAY, Timer::Budget(key));
            }
        }
    }

    pub(super) fn sync_budget(&mut self, key: &Key) {
        self.stale_budgets.remove(key);
        let Ok(budget) = self.store.get::<PodDisruptionBudget>(key) else { return };
        let (spec, selector) = (budget.spec.clone().unwrap_or_default(), parse_selector(&budget));
        let pods = self.pods.select(&selector).collect_vec();
        let healthy_count = pods.iter().filter(|pod| pod.is_ready()).count() as u32;
        // Pods without a controller do not count towards the scale.
        let workloads = pods.iter().filter(|pod| !pod.is_orphaned).map(|pod| pod.workload).sorted().dedup();
        let scale: u32 = workloads.map(|workload| self.workloads[workload.0].spec.replicas).sum();
        let (expected_count, desired_count) = match (&spec.max_unavailable, &spec.min_available) {
            (Some(value), _) => (scale, scale.saturating_sub(resolve_count(value, scale, true))),
            (_, Some(IntOrString::Int(count))) => (pods.len() as u32, count.unsigned_abs()),
            (_, Some(percentage)) => (scale, resolve_count(percentage, scale, true)),
            (None, None) => (0, 0),
        };
        let allowed_count = if expected_count == 0 { 0 } else { healthy_count.saturating_sub(desired_count) };
        let [current_healthy, desired_healthy, disruptions_allowed, expected_pods] =
            [healthy_count, desired_count, allowed_count, expected_count].map(|count| count.try_into().ok());
        let status = Some(PodDisruptionBudgetStatus {
            current_healthy,
            desired_healthy,
            disruptions_allowed,
            expected_pods,
            ..Default::default()
        });
        if status != budget.status {
            self.store.write(PodDisruptionBudget { status, ..PodDisruptionBudget::clone(&budget) }, self.now);
        }
    }

    /// Spends the disruption budget of the pod, as the Eviction API does before it deletes it.
    pub fn reserve_disruption(&mut self, id: PodId) -> ApiResult<()> {
        let Some(pod) = self.pods.get(id).filter(|pod| pod.start_time.is_some() && !pod.is_terminating()) else {
            return Ok(());
        };
        let key = self.budgets.list_covering(pod.rules()).at_most_one();
        let key = key.map_err(|_| ActionError::Failed("the pod has more than one PodDisruptionBudget".into()))?;
        let Some(key) = key else { return Ok(()) };
        let mut budget = Rc::unwrap_or_clone(self.store.get::<PodDisruptionBudget>(key)?);
        let policy = budget.spec.as_ref().and_then(|spec| spec.unhealthy_pod_eviction_policy.as_deref());
        let status = budget.status.get_or_insert_default();
        let is_satisfied = status.desired_healthy > Some(0) && status.current_healthy >= status.desired_healthy;
        if !pod.is_ready() && (is_satisfied || policy == Some("AlwaysAllow")) {
            return Ok(());
        }
        let allowed_count = status.disruptions_allowed.as_mut().filter(|count| **count > 0);
        *allowed_count.ok_or_else(|| ActionError::Stale("a PodDisruptionBudget refused the eviction".into()))? -= 1;
        self.store.write(budget, self.now);
        Ok(())
    }

    /// Deletes a pod whose disruption has been reserved.
    pub fn evict_pod(&mut self, id: PodId) {
        if let Some(pod) = self.pods.get(id).filter(|pod| !pod.is_terminating() && !pod.is_daemon()) {
            self.history.pods[id.0].eviction_time = Some(self.now);
            let (workload, was_ready) = (pod.workload, pod.is_ready());
            if !pod.is_orphaned {
                self.workloads[workload.0].record_disruption();
            }
            self.delete_pod(id);
            if was_ready {
                self.workloads[workload.0].discard_loss();
            }
        }
        self.delete_pod(id);
    }
}
