//! Which instance types and capacity types are launched.

use berth_api::{labels, node::CapacityType};
use berth_scheduling::{UnschedulableReason, describe_cost_estimate};
use serde_json::json;

use crate::test_cluster::*;

fn select_types(pod: PodBuilder) -> String {
    TestCluster::new().with_pods(1, pod).schedule().list_instance_types().join(" ")
}

#[test]
fn small_pods_share_and_large_ones_get_the_cheapest_node_each() {
    assert_eq!(TestCluster::new().with_pods(6, build_small_pod("a")).schedule().list_instance_types(), ["c6a.large"]);
    assert_eq!(
        TestCluster::new().with_pods(2, build_pod("a", "4", "256Mi")).schedule().list_instance_types(),
        ["c6a.2xlarge"; 2]
    );
    assert_eq!(
        TestCluster::with_settings(json!({"dedicatedNodes": false}))
            .with_pods(3, build_pod("a", "4", "256Mi"))
            .schedule()
            .list_instance_types(),
        ["c6a.4xlarge"]
    );
}

#[test]
fn burstable_flex_and_metal_types_are_used_only_on_request() {
    let pod = build_pod("a", "1", "2Gi");
    assert_eq!(select_types(pod.clone()), "c6a.large");
    assert_eq!(select_types(pod.clone().with_instance_annotation("type-regexp", "^*.large$")), "c6a.large");
    assert_eq!(select_types(pod.clone().with_instance_annotation("family-inclusions", "t3, m5")), "t3.medium");
    assert_eq!(
        select_types(pod.clone().with_instance_annotation("family-inclusions", "c7i-flex,m5")),
        "c7i-flex.large"
    );
    assert_eq!(select_types(pod.clone().with_node_affinity(labels::INSTANCE_TYPE, "In", &["m5.metal"])), "m5.metal");
    assert!(
        TestCluster::new()
            .with_pods(1, pod.with_instance_annotation("max-cost", "0.05"))
            .schedule()
            .expect_unschedulable(1)
            .contains("$0.0765")
    );
}

#[test]
fn annotations_all_hold_and_exclusions_win() {
    let pod = build_pod("a", "1", "2Gi").with_instance_annotation("family-inclusions", "c6a,m5");
    assert_eq!(select_types(pod.clone().with_instance_annotation("family-exclusions", "C6A")), "m5.large");
    assert_eq!(select_types(pod.clone().with_instance_annotation("type-regexp", r"\.2xlarge$")), "c6a.2xlarge");
    assert!(
        TestCluster::new()
            .with_pods(1, pod.with_instance_annotation("type-regexp", "^r"))
            .schedule()
            .expect_unschedulable(1)
            .contains("instance-type-regexp=^r")
    );
}

#[test]
fn gpu_models_are_honoured_and_spare_gpus_capped() {
    let gpu = build_small_pod("a").with_limit(labels::GPU, "1");
    assert_eq!(select_types(gpu.clone().with_instance_annotation("gpu-skus", "V100")), "p3.2xlarge");
    let a100 = gpu.with_instance_annotation("gpu-skus", "a100");
    assert_eq!(
        TestCluster::new().with_pods(1, a100.clone()).schedule().list_unschedulable()[&0],
        (1, UnschedulableReason::SpareGpus)
    );
    assert_eq!(TestCluster::new().with_pods(2, a100.clone()).schedule().list_instance_types(), ["p4d.24xlarge"]);
    assert_eq!(select_types(a100.with_instance_annotation("max-gpus", "8")), "p4d.24xlarge");
}

#[test]
fn cpu_only_pods_neither_launch_nor_join_a_gpu_node() {
    let tolerating_pod = build_pod("cpu", "1", "1Gi").with_field("tolerations", json!([{"operator": "Exists"}]));
    let cluster = TestCluster::with_settings(json!({"dedicatedNodes": false}))
        .with_instance_types(&["g4dn.xlarge", "m5.24xlarge"]);
    assert_eq!(
        cluster
            .clone()
            .with_pods(1, tolerating_pod.clone())
            .with_pods(1, build_small_pod("gpu").with_limit(labels::GPU, "1"))
            .schedule()
            .plan
            .new_nodes
            .len(),
        2
    );
    assert_eq!(
        cluster.with_node("g4dn.xlarge", 0, &[]).with_pods(1, tolerating_pod).schedule().list_instance_types(),
        ["m5.24xlarge"]
    );
}

#[test]
fn spot_comes_first_and_on_demand_only_where_allowed() {
    let select_capacity_type = |offerings, is_spot_available: bool| {
        let mut cluster =
            TestCluster::new().with_pods(1, build_small_pod("a").with_instance_annotation("offerings", offerings));
        cluster.catalog.types.iter_mut().for_each(|it| {
            it.offerings.retain(|offering| is_spot_available || offering.capacity_type != CapacityType::Spot)
        });
        cluster
            .schedule()
            .plan
            .new_nodes
            .first()
            .map(|node| (node.capacity_type, !node.alternative_type_indices.is_empty()))
    };
    assert_eq!(select_capacity_type("spot,on-demand", true), Some((CapacityType::Spot, true)));
    assert_eq!(select_capacity_type("spot,on-demand", false), Some((CapacityType::OnDemand, false)));
    assert_eq!(select_capacity_type("spot", false), None);
}

#[test]
fn shared_nodes_follow_their_settings() {
    let select_types = |settings| {
        TestCluster::with_settings(settings)
            .with_pods(1, build_small_pod("a"))
            .schedule()
            .list_instance_types()
            .join(" ")
    };
    assert_eq!(select_types(json!({"binPackingNodeCpu": 8})), "c6a.2xlarge");
    assert_eq!(
        select_types(json!({"binPackingNodeMemory": "32Gi", "binPackingNodeTypeRegexp": "^m5\\."})),
        "m5.2xlarge"
    );
    assert_eq!(
        select_types(json!({"binPackingNodeMinPodCount": 100, "binPackingNodeTypeRegexp": "^c6a"})),
        "c6a.4xlarge"
    );
}

#[test]
fn the_architecture_follows_the_setting() {
    let select_types = |setting, pod| {
        TestCluster::with_settings(json!({"nodeArchitecture": setting}))
            .with_instance_types(&["c6a.large", "c6g.large"])
            .with_pods(1, pod)
            .schedule()
            .list_instance_types()
            .join("")
    };
    assert_eq!(select_types("amd64+arm64", build_small_pod("a")), "c6g.large");
    assert_eq!(select_types("amd64|arm64", build_small_pod("a")), "c6a.large");
    assert_eq!(
        select_types("arm64|amd64", build_small_pod("a").with_field("nodeSelector", json!({labels::ARCH: "amd64"}))),
        "c6a.large"
    );
}

#[test]
fn a_zone_selector_needs_its_option() {
    let pinned = build_small_pod("a").with_field("nodeSelector", json!({labels::ZONE: ZONES[2]}));
    assert!(
        TestCluster::new()
            .with_pods(1, pinned.clone())
            .schedule()
            .expect_unschedulable(1)
            .contains("placeNodeSelector")
    );
    assert_eq!(
        TestCluster::with_settings(json!({"placeNodeSelector": true}))
            .with_pods(1, pinned)
            .schedule()
            .count_pods_by_zone(0),
        [0, 0, 1]
    );
}

#[test]
fn preferences_are_honoured_only_where_free() {
    let preferring = |key, value| {
        build_small_pod("a").with_field(
            &format!("affinity/nodeAffinity/{PREFERRED}"),
            json!([{"weight": 9, "preference": build_expression(key, "In", &[value])}]),
        )
    };
    assert_eq!(
        TestCluster::new().with_pods(2, preferring(labels::ZONE, ZONES[1])).schedule().count_pods_by_zone(0),
        [0, 2, 0]
    );
    assert_eq!(select_types(preferring(labels::INSTANCE_TYPE, "m5.4xlarge")), select_types(build_small_pod("a")));
}

#[test]
fn a_shared_node_is_kept_in_every_zone_on_request() {
    let cluster =
        TestCluster::with_settings(json!({"aws": {"binPackingZoneSpread": true}})).with_node("c5.large", 1, &[]);
    let result = cluster.schedule();
    assert_eq!(result.plan.new_nodes.iter().map(|node| &*node.zone).collect::<Vec<_>>(), [ZONES[0], ZONES[2]]);
    assert_eq!(result.apply_plan().schedule().plan.new_nodes, []);
}

#[test]
fn a_cost_estimate_has_the_fields_that_scripts_read() {
    let estimate = |pod| {
        let cluster = TestCluster::new().with_node("c5.4xlarge", 0, &[]).with_pods(3, pod);
        describe_cost_estimate(&cluster.snapshot, &cluster.batches, &cluster.catalog, &cluster.settings)
    };
    let text = estimate(build_pod("a", "4", "1Gi"));
    assert_eq!((&text[..16], &text[16..24]), ("Estimated cost $", "0.306000"));
    assert_eq!(text.split("; ").nth(1), Some("estimated node count 3"));
    assert!(estimate(build_pod("a", "9999", "1Gi")).starts_with("No node type found"));
}
