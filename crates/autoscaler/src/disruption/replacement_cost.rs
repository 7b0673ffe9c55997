//! Limits the hourly cost of the additional nodes that a consolidation needs when kube-scheduler deviates from the
//! plan. This is a price limit, not a disruption budget.
//!
//! Until its first eviction a consolidation may launch additional nodes. After that, the eviction of pods without
//! capacity is deferred, the others are evicted, and a later consolidation replaces the partly drained node.

use berth_api::price::Price;
use itertools::Itertools;

use super::DisruptionController;
use crate::{
    Now, Set,
    command::{ReplacementCostLimit, ReschedulingResult},
    state::{ClusterState, Cohort, DisruptionReason, Key},
};

#[derive(Default)]
pub struct ActiveConsolidation {
    /// The saving in excess of `scaleDown.minSavingPercent` that has not been spent.
    remaining_budget: Price,
    pub has_evicted: bool,
}

impl ActiveConsolidation {
    pub fn new(remaining_budget: Price) -> Self {
        Self { remaining_budget, has_evicted: false }
    }
}

impl DisruptionController {
    /// The cohort (the equivalent pods of one workload) of each pod that a consolidation has yet to reschedule.
    pub(super) fn list_consolidating_cohorts<'a>(
        &'a self,
        state: &'a ClusterState,
        now: &Now,
    ) -> impl Iterator<Item = Cohort> {
        list_consolidating_nodes(state)
            .flat_map(move |node| self.list_pods_to_reschedule(state, node, now))
            .map(|pod| pod.cohort)
    }

    pub fn get_replacement_cost_limit(&self, state: &ClusterState, now: &Now) -> ReplacementCostLimit {
        ReplacementCostLimit {
            cohorts: self.list_consolidating_cohorts(state, now).collect(),
            max_cost: if self.active_consolidation.has_evicted {
                Price::ZERO
            } else {
                self.active_consolidation.remaining_budget
            },
        }
    }

    /// Deducts the cost of the plan's additional nodes, or defers the eviction of the over-budget pods. Returns the
    /// cohorts for which neither is possible.
    pub(super) fn update_budget(&mut self, rescheduling: &ReschedulingResult, state: &ClusterState) -> Set<Cohort> {
        if rescheduling.over_budget_pods.is_empty() {
            self.active_consolidation.remaining_budget =
                self.active_consolidation.remaining_budget - rescheduling.additional_cost;
            return Set::default();
        }
        let over_budget_counts = rescheduling.over_budget_pods.iter().copied().into_grouping_map().sum();
        let deferred_cost: Price = self.drains.values().flat_map(|drain| drain.deferred_pods.values()).copied().sum();
        if deferred_cost + rescheduling.additional_cost > self.active_consolidation.remaining_budget {
            return over_budget_counts.into_keys().collect();
        }
        let cost_per_pod =
            rescheduling.additional_cost.scaled(1.0 / f64::from(over_budget_counts.values().sum::<u32>()));
        let mut blocked_cohorts = Set::default();
        for (cohort, count) in over_budget_counts {
            let drains = list_consolidating_nodes(state).filter_map(|node| Some((node, self.drains.get(node)?)));
            let deferrable = drains.filter(|(_, drain)| drain.abort_reason.is_none()).flat_map(|(node, drain)| {
                let non_terminating_pods = state.list_workload_pods(node).filter(|pod| !pod.is_terminating());
                let cohort_pods = non_terminating_pods.filter(|pod| state.get_replacement_pod(pod).cohort == cohort);
                cohort_pods.filter(|pod| !drain.deferred_pods.contains_key(&pod.uid)).map(move |pod| (node, pod))
            });
            let pods_to_defer = deferrable.take(count as usize).collect_vec();
            // A pod that has been evicted already cannot be deferred.
            if pods_to_defer.len() < count as usize {
                blocked_cohorts.insert(cohort);
                continue;
            }
            for (node, pod) in pods_to_defer {
                self.drains
                    .entry(node.clone())
                    .and_modify(|drain| _ = drain.deferred_pods.insert(pod.uid.clone(), cost_per_pod));
            }
        }
        blocked_cohorts
    }
}

fn list_consolidating_nodes(state: &ClusterState) -> impl Iterator<Item = &Key> {
    state
        .list_terminating_nodes()
        .filter(|(_, reason)| *reason == DisruptionReason::Consolidated)
        .map(|(node, _)| &node.name)
}
