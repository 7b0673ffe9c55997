//! Scheduling when a limit is reached.

use berth_api::{labels, price::Price};
use berth_scheduling::{Limit, UnschedulableReason};
use serde_json::json;

use crate::test_cluster::*;

#[test]
fn an_excessive_replica_count_is_capped_by_the_cost_limit() {
    let result = TestCluster::with_settings(json!({"limits": {"hourlyCost": 100}}))
        .with_pods(100_000, build_pod("a", "1", "1Gi").with_spread(labels::ZONE))
        .schedule();
    assert!((Price::from_dollars(99)..=Price::from_dollars(100)).contains(&result.plan.get_hourly_cost()));
    assert_eq!(result.list_unschedulable()[&0].1, UnschedulableReason::Limit(Limit::HourlyCost));
    let by_zone = result.count_pods_by_zone(0);
    assert!(by_zone.iter().all(|pods| pods.abs_diff(by_zone[0]) <= 1), "{by_zone:?}");
}

#[test]
fn the_maximum_replicas_that_kubernetes_stores_are_planned_only_up_to_the_limit() {
    let max_replicas = i32::MAX as u32;
    let cluster = TestCluster::with_settings(json!({"limits": {"hourlyCost": 100}}))
        .with_pods(max_replicas, build_pod("a", "4", "1Gi"));
    let result = cluster
        .with_pods(
            max_replicas,
            build_small_pod("b").with_spread(labels::ZONE).with_pod_anti_affinity("b", labels::HOSTNAME),
        )
        .schedule();
    assert!((Price::from_dollars(99)..=Price::from_dollars(100)).contains(&result.plan.get_hourly_cost()));
    assert_eq!(result.list_unschedulable()[&0], (max_replicas - 326, UnschedulableReason::Limit(Limit::HourlyCost)));
}

#[test]
fn higher_priority_is_provisioned_first() {
    let large = |app, priority: i32| build_pod(app, "4", "1Gi").with_field("priority", json!(priority));
    let result = TestCluster::with_settings(json!({"limits": {"cpu": 24}}))
        .with_pods(3, large("low", 0))
        .with_pods(2, large("high", 9))
        .schedule();
    assert_eq!(
        result.list_unschedulable().into_iter().collect::<Vec<_>>(),
        [(0, (2, UnschedulableReason::Limit(Limit::Cpu)))]
    );
}

#[test]
fn a_pod_that_a_limit_blocks_does_not_block_those_behind_it() {
    let gpu = build_small_pod("gpu").with_limit(labels::GPU, "1").with_field("priority", json!(9));
    let result = TestCluster::with_settings(json!({"limits": {"gpus": 2}}))
        .with_pods(5, gpu)
        .with_pods(9, build_small_pod("cpu"))
        .schedule();
    assert_eq!(result.expect_unschedulable(3), "a node for it would pass limits.gpus");
}

#[test]
fn nodes_that_exist_count_and_their_free_capacity_is_still_used() {
    let result = TestCluster::with_settings(json!({"limits": {"nodes": 1}}))
        .with_node("c5.large", 0, &[])
        .with_pods(12, build_small_pod("a"))
        .schedule();
    assert_eq!((result.count_on_existing_nodes(), result.plan.new_nodes.len()), (9, 0));
    assert!(result.expect_unschedulable(3).contains("limits.nodes"));
}

#[test]
fn a_node_whose_type_is_no_longer_offered_still_counts_at_its_price() {
    let mut cluster = TestCluster::new();
    cluster.catalog.types.iter_mut().for_each(|it| it.offerings.clear());
    assert_eq!(cluster.with_node("c6a.large", 0, &[]).snapshot.get_usage().hourly_cost, Price::from_micros(76_500));
}

#[test]
fn a_limit_on_nodes_launches_larger_ones() {
    let result = TestCluster::with_settings(json!({"limits": {"nodes": 1}}))
        .with_pods(17, build_pod("a", "1", "1Gi"))
        .schedule();
    assert_eq!((result.plan.new_nodes.len(), result.plan.unschedulable.len()), (1, 0));
}

#[test]
fn a_limit_that_another_group_has_used_up_is_the_reported_reason() {
    let annotated =
        ["100m", "101m"].map(|cpu| build_pod("a", cpu, "128Mi").with_instance_annotation("family-inclusions", "m6a"));
    let large = ["5000m", "5001m"].map(|cpu| build_pod("a", cpu, "128Mi"));
    for ([first, second], limit) in [(annotated, "0.1"), (large, "0.5")] {
        let result = TestCluster::with_settings(json!({"limits": {"hourlyCost": limit}}))
            .with_pods(1, first)
            .with_pods(1, second)
            .schedule();
        assert_eq!(result.expect_unschedulable(1), "a node for it would pass limits.hourlyCost");
    }
    let result = TestCluster::with_settings(json!({"limits": {"hourlyCost": "0.5"}}))
        .with_pods(3, build_pod("a", "5", "1Gi"))
        .schedule();
    assert_eq!(result.expect_unschedulable(2), "a node for it would pass limits.hourlyCost");
}
