//! Consolidation and drift.

use anyhow::Result;
use berth_api::price::Price;
use berth_e2e::{aws::Scope, kubelets::READY_AFTER};
use serde_json::json;

use super::{
    add_annotation, build_disruption_budget, find_node_of, has_disruption_taint, is_ready, wait_until_ready,
    wait_until_removed,
};
use crate::{
    harness::{Scenario, build_deployment, build_pod},
    recorders::{CountRangeRecorder, list_evicted_pods, record_writes, wait_for_event},
};

const SHORT_DELAYS: [&str; 7] = [
    "scaleDown.nodeUnneededDuration=2s",
    "scaleDown.minNodeAge=0s",
    "scaleDown.settleDuration=0s",
    "launch.sweepPeriod=1s",
    "launch.avoidDuration=1s",
    "binPackingNodeTypeRegexp=^c6a\\.(large|2xlarge)$",
    "limits.nodes=2",
];

#[tokio::test]
async fn a_node_is_replaced_only_when_nothing_blocks_it_and_its_replacement_is_ready() -> Result<()> {
    let cluster = Scenario::start(&SHORT_DELAYS).await?;
    cluster.apply(build_deployment(build_pod("filler", "1100m", "64Mi"), 6)).await?;
    wait_until_ready(&cluster, "", 6).await?;
    cluster.apply(build_deployment(build_pod("web", "100m", "64Mi"), 3)).await?;
    cluster.apply(build_deployment(add_annotation(build_pod("lone", "100m", "64Mi"), READY_AFTER, "1s"), 1)).await?;
    let mut recreated = build_deployment(build_pod("recreated", "100m", "64Mi"), 1);
    recreated["spec"]["strategy"] = json!({"type": "Recreate"});
    for object in [
        recreated,
        build_disruption_budget("first", "web", 2),
        build_disruption_budget("second", "web", 1),
        build_disruption_budget("lone", "lone", 1),
    ] {
        cluster.apply(object).await?;
    }
    wait_until_ready(&cluster, "", 11).await?;
    let large = find_node_of(&cluster, "lone").await?;
    let name = large.instance.node.name.as_str();
    assert_eq!(large.instance.instance_type, "c6a.2xlarge");
    let (single_replica, web) = (
        CountRangeRecorder::start(&cluster, "app=lone", is_ready).await?,
        CountRangeRecorder::start(&cluster, "app=web", is_ready).await?,
    );

    // An Event names what blocks the removal, and the node is not tainted.
    let tainted_nodes = CountRangeRecorder::start(&cluster, "", has_disruption_taint).await?;
    cluster.kubectl(&["delete", "deployment", "filler"]).await?;
    wait_for_event(&cluster, name, &["RemovalBlocked", "default/recreated-", "only replica"]).await?;
    cluster.kubectl(&["delete", "deployment", "recreated"]).await?;
    wait_for_event(&cluster, name, &["RemovalBlocked", "budgets first and second"]).await?;
    assert_eq!(tainted_nodes.get_max(), 0);

    // The cheaper type has insufficient capacity.
    cluster.aws().update_faults(|faults| faults.exhaust_capacity(Scope::types("c6a.large")));
    cluster.kubectl(&["delete", "pdb", "second"]).await?;
    wait_for_event(&cluster, name, &["RemovalCancelled"]).await?;
    assert_eq!((list_evicted_pods(&cluster)?.len(), cluster.aws().list_instances().len()), (0, 1));

    // A restart clears the node's disruption backoff.
    cluster.aws().update_faults(|faults| faults.capacity.clear());
    cluster.scaler().restart().await?;
    wait_until_removed(&cluster, &large).await?;
    wait_until_ready(&cluster, "", 4).await?;
    let small = find_node_of(&cluster, "lone").await?;
    wait_for_event(
        &cluster,
        name,
        &["Removing as consolidated", &format!("saves ${:.4}", large.instance.price - small.instance.price)],
    )
    .await?;
    assert_eq!(
        cluster.list_launched_nodes().await?.iter().map(|node| node.instance.price).sum::<Price>(),
        small.instance.price
    );
    assert_eq!((list_evicted_pods(&cluster)?.len(), cluster.aws().list_instances().len()), (4, 2));

    // A steady load evicts nothing, and neither does a new image until drifted nodes are to be replaced.
    cluster.aws().update_faults(|faults| faults.image_release += 1);
    cluster.scaler().restart().await?;
    record_writes(&cluster, 3).await?;
    assert_eq!(list_evicted_pods(&cluster)?.len(), 4);
    cluster.install(&["scaleDown.replaceDrifted=true"]).await?;
    cluster.scaler().restart().await?;
    wait_until_removed(&cluster, &small).await?;
    record_writes(&cluster, 2).await?;
    assert_ne!(find_node_of(&cluster, "lone").await?.instance.image, small.instance.image);
    assert_eq!((list_evicted_pods(&cluster)?.len(), cluster.aws().list_instances().len()), (8, 3));

    assert_eq!((single_replica.get_min(), web.get_min()), (1, 2));
    assert_eq!(cluster.kubectl(&["get", "deployment", "lone", "-o=jsonpath={.metadata.generation}"]).await?, "1");
    Ok(())
}
