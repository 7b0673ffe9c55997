//! The cost estimate for pods with Luna's `nodecostestimate` gate.

use berth_cloudprovider::catalog::Catalog;
use berth_config::{Limits, Settings};
use itertools::Itertools;

use crate::{ClusterSnapshot, NodeList, PodBatch, compute_plan};

/// Returns the text of the `NodeCostEstimate` Event for the gated pods in `group`, ignoring existing nodes. Scripts
/// parse it: the price of one node is in columns 17 to 24, and the second field is the node count.
pub fn describe_cost_estimate(
    cluster: &ClusterSnapshot,
    group: &[PodBatch],
    catalog: &Catalog,
    settings: &Settings,
) -> String {
    let empty_cluster = ClusterSnapshot { nodes: NodeList::default(), ..cluster.clone() };
    let mut plan = compute_plan(&empty_cluster, group, catalog, settings, &Limits::default());
    plan.new_nodes.retain(|node| !node.pods.is_empty());
    let Some(most_expensive) = plan.new_nodes.iter().max_by_key(|node| node.price) else {
        let reasons =
            plan.unschedulable.iter().map(|unschedulable| unschedulable.reason.to_string()).dedup().join(", and ");
        return format!("No node type found: {reasons}");
    };
    format!(
        "Estimated cost ${:.6} an hour for a node of type {} ({}); estimated node count {}; ${:.6} an hour in all",
        most_expensive.price,
        most_expensive.get_instance_type(catalog).name,
        most_expensive.capacity_type,
        plan.new_nodes.len(),
        plan.get_hourly_cost(),
    )
}
