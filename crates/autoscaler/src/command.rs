//! All that passes between disruption and provisioning. Disruption proposes a [`Command`] and names the pods that it
//! displaces; provisioning launches nodes for them and reports a [`ReschedulingResult`].

use std::sync::Arc;

use berth_api::price::Price;
use berth_cloudprovider::catalog::Catalog;
use berth_scheduling::{ClusterSnapshot, PlannedNode};
use jiff::Timestamp;

use crate::{
    Map, Now, Set,
    catalogs::Catalogs,
    state::{ClusterState, Cohort, StateNode},
};

/// A consolidation: nodes to remove, and the nodes to launch in their place.
pub struct Command {
    pub candidates: Vec<Arc<StateNode>>,
    pub replacements: Replacements,
    /// What it saves beyond the minimum, and so may spend on further nodes if kube-scheduler departs from the plan.
    pub budget: Price,
    /// For the Event on each candidate.
    pub message: String,
}

pub struct Replacements {
    pub nodes: Vec<PlannedNode>,
    /// The cohort of each batch that `nodes` refer to.
    pub cohorts: Vec<Cohort>,
    pub catalog: Arc<Catalog>,
}

/// What further nodes for the pods of a consolidation may cost.
pub struct ReplacementCostLimit {
    pub cohorts: Set<Cohort>,
    pub max_cost: Price,
}

/// The result of a plan for the displaced pods. The cohorts that it does not name fit on existing nodes.
#[derive(Default)]
pub struct ReschedulingResult {
    /// Cohorts whose nodes are in flight.
    pub waiting: Set<Cohort>,
    /// Cohorts that fit on no node, each with the reason.
    pub unschedulable: Map<Cohort, String>,
    /// The price of the further nodes that a consolidation's pods need.
    pub additional_cost: Price,
    /// The pod counts of those nodes, if `additional_cost` exceeds the [`ReplacementCostLimit`].
    pub over_budget_pods: Vec<(Cohort, u32)>,
}

/// What disruption may read of provisioning.
pub trait ProvisioningStatus {
    fn get_catalogs(&self) -> &Catalogs;

    /// Every node, also those that are in flight, with the pods that are planned on it.
    fn build_cluster(&self, state: &ClusterState) -> ClusterSnapshot;

    /// Whether the last plan assigned a displaced or waiting pod to `node`, or the next plan may.
    fn is_needed_by_plan(&self, node: &StateNode, now: &Now) -> bool;

    /// Whether no pod waits for its first plan.
    fn is_batch_closed(&self) -> bool;

    /// Whether so few pods are pending that free capacity will stay free.
    fn has_low_backlog(&self, state: &ClusterState) -> bool;

    fn has_launched_since(&self, time: Timestamp) -> bool;
}
