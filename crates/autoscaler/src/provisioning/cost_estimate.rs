//! Records an Event with a cost estimate on the pods that have the `nodecostestimate` gate. It launches nothing.

use berth_api::labels;
use berth_cloudprovider::catalog::Catalog;
use berth_scheduling::{PodBatch, SchedulingGate, describe_cost_estimate};
use itertools::Itertools;

use super::{demand::is_provisionable, snapshot};
use crate::{
    Now, Set,
    context::Context,
    kubernetes_event::EventReason,
    state::{ClusterState, Key},
    timeouts::COST_ESTIMATE_DELAY,
};

#[derive(Default)]
pub struct CostEstimator {
    /// The UIDs of the pods that have their Event.
    estimated_pods: Set<Key>,
}

impl CostEstimator {
    pub fn reconcile(&mut self, context: &mut Context, state: &ClusterState, catalog: &Catalog, now: &Now) {
        let gated_pods = state
            .list_unbound_pods()
            .filter(|pod| is_provisionable(pod) && pod.gate == Some(SchedulingGate::CostEstimate));
        let estimated_pods = std::mem::take(&mut self.estimated_pods);
        for pods in
            gated_pods.into_group_map_by(|pod| pod.info.labels.get(labels::GROUP).ok_or(pod.cohort)).into_values()
        {
            if pods.iter().any(|pod| !now.has_elapsed(pod.created, COST_ESTIMATE_DELAY)) {
                continue;
            }
            if pods.iter().any(|pod| !estimated_pods.contains(&pod.uid)) {
                let cohorts =
                    pods.iter().sorted_by_key(|pod| pod.cohort).dedup_by_with_count(|a, b| a.cohort == b.cohort);
                let batches: Vec<_> =
                    cohorts.map(|(count, pod)| PodBatch { pod_info: pod.info.clone(), count: count as u32 }).collect();
                let note =
                    describe_cost_estimate(&snapshot::build_empty_snapshot(state), &batches, catalog, &state.settings);
                pods.iter().for_each(|pod| {
                    context.record_event(pod.to_object_reference(), EventReason::NodeCostEstimate, &note)
                });
            }
            self.estimated_pods.extend(pods.iter().map(|pod| pod.uid.clone()));
        }
    }
}
