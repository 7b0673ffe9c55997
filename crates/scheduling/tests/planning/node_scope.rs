//! The mutation makes no pod unschedulable, and preserves the meaning of its constraints.

use berth_api::{
    ipc::ScalerStatus,
    labels::{self, HOSTNAME, INSTANCE_TYPE, ZONE},
    node::{CapacityType, NodeGroup},
};
use berth_scheduling::{NodeInfo, PodBatch, PodInfo, classify_pod, classify_pod_with_status};
use serde_json::{Value, json};

use crate::test_cluster::*;

fn build_node(labels: Value) -> NodeInfo {
    NodeInfo::new(&from_json(json!({"metadata": {"labels": labels}})), &TestCluster::new().catalog)
        .expect("the node is valid")
}

/// The kinds of node that admit `pod` after admission under `scaler_status`.
fn list_admitting_nodes(pod: &PodBuilder, scaler_status: &ScalerStatus) -> Vec<&'static str> {
    let TestCluster { settings, defaults, .. } = TestCluster::with_settings(json!({"placeNodeSelector": true}));
    let pod_info = pod.to_pod_info(&defaults);
    let mutation = classify_pod_with_status(&pod_info, &settings, scaler_status).expect("berth serves the pod");
    let other_group = NodeGroup::Dedicated("other".into());
    let nodes = [
        ("own", settings.build_node_labels(&mutation.get_node_group(), CapacityType::OnDemand)),
        ("other", settings.build_node_labels(&other_group, CapacityType::OnDemand)),
        ("spot", settings.build_node_labels(&other_group, CapacityType::Spot)),
        ("foreign", Default::default()),
    ];
    let mutated = mutation.apply_mutation(pod_info);
    let admits = |labels| {
        let mut labels = json!(labels);
        (labels[ZONE], labels[INSTANCE_TYPE]) = (json!("z"), json!("m4.large"));
        build_node(labels).matches_node_constraints(&mutated)
    };
    nodes.into_iter().filter_map(|(kind, labels)| admits(labels).then_some(kind)).collect()
}

#[test]
fn a_pod_keeps_the_nodes_that_it_may_depend_on() {
    let (any_group, any_node) = (["own", "other", "foreign"], ["own", "other", "spot", "foreign"]);
    let cases: [(PodBuilder, &[&str]); 11] = [
        (build_small_pod("a"), &["own"]),
        (build_small_pod("a").with_pod_anti_affinity("a", HOSTNAME), &["own"]),
        (build_small_pod("a").with_claim("data"), &any_group),
        (
            build_small_pod("a").with_claim("data").with_instance_annotation("family-inclusions", "m5"),
            &["own", "foreign"],
        ),
        (build_small_pod("a").with_field("priority", json!(1)), &any_group),
        (build_small_pod("a").with_spread(ZONE), &["own", "foreign"]),
        (build_small_pod("a").with_spread(HOSTNAME), &any_group),
        (build_small_pod("a").with_pod_anti_affinity("a", "rack"), &any_group),
        (build_small_pod("a").with_node_affinity(INSTANCE_TYPE, "In", &["m4.large"]), &["own", "foreign"]),
        (build_small_pod("a").with_pod_affinity("b", "rack"), &any_node),
        (build_small_pod("a").with_spread(HOSTNAME).with_node_affinity(ZONE, "In", &["z"]), &any_node),
    ];
    for (pod, expected) in cases {
        assert_eq!(list_admitting_nodes(&pod, &ScalerStatus::default()), expected, "{pod:?}");
    }
}

#[test]
fn zones_and_priorities_of_the_cluster_widen_the_scope() {
    let scaler_status = ScalerStatus { zones: ["a".into()].into(), ..ScalerStatus::default() };
    let with_other_zones = ScalerStatus { has_other_zones: true, ..scaler_status.clone() };
    assert_eq!(
        list_admitting_nodes(&build_small_pod("a").with_node_affinity(ZONE, "In", &["a", "z"]), &scaler_status),
        ["own"]
    );
    assert_eq!(
        list_admitting_nodes(&build_small_pod("a").with_node_affinity(ZONE, "In", &["z"]), &scaler_status),
        ["own", "foreign"]
    );
    for pod in
        [build_small_pod("a").with_pod_affinity("b", ZONE), build_small_pod("a").with_pod_anti_affinity("a", ZONE)]
    {
        assert_eq!(list_admitting_nodes(&pod, &scaler_status), ["own"]);
        assert_eq!(list_admitting_nodes(&pod, &with_other_zones), ["own", "foreign"]);
    }
    let overprovisioned = ScalerStatus { lowest_priority: -10, ..scaler_status };
    assert_eq!(list_admitting_nodes(&build_small_pod("a"), &overprovisioned), ["own", "other", "foreign"]);
    assert_eq!(
        list_admitting_nodes(&build_small_pod("a").with_field("priority", json!(-10)), &overprovisioned),
        ["own"]
    );
}

#[test]
fn a_spread_holds_over_workloads_in_different_node_groups() {
    for when_unsatisfiable in ["DoNotSchedule", "ScheduleAnyway"] {
        let build = |cpu| {
            build_pod("store", cpu, "128Mi").with_custom_spread(ZONE, json!({"whenUnsatisfiable": when_unsatisfiable}))
        };
        let large = [build("2"), build("2500m"), build("3")];
        let mixed = [build("3"), build("100m"), build("100m").with_instance_annotation("offerings", "spot")];
        for pods in [large, mixed] {
            let result = pods.into_iter().fold(TestCluster::new(), |cluster, pod| cluster.with_pods(2, pod)).schedule();
            let counts = [0, 1, 2].map(|zone| (0..3).map(|batch| result.count_pods_by_zone(batch)[zone]).sum::<u32>());
            assert_eq!(counts, [2, 2, 2], "{when_unsatisfiable}");
        }
    }
}

#[test]
fn a_soft_spread_launches_in_a_zone_that_has_only_nodes_of_other_node_groups() {
    let cluster = TestCluster::new()
        .with_node("c5.xlarge", 0, &[])
        .with_pods(3, build_pod("large", "4", "1Gi").with_pod_anti_affinity("large", ZONE));
    let spread = build_small_pod("a").with_custom_spread(ZONE, json!({"whenUnsatisfiable": "ScheduleAnyway"}));
    assert_eq!(cluster.schedule().apply_plan().with_pods(3, spread).schedule().count_pods_by_zone(0), [1, 1, 1]);
}

fn plan_ten_sizes(offerings: Option<&str>) -> PlanResult {
    let pods = (0..10).map(|index| build_pod(&format!("app-{index}"), &format!("{}m", 100 + 10 * index), "128Mi"));
    let pods = pods.map(|pod| {
        offerings.into_iter().fold(pod, |pod, offerings| pod.with_instance_annotation("offerings", offerings))
    });
    pods.fold(TestCluster::new(), |cluster, pod| cluster.with_pods(1, pod)).schedule()
}

#[test]
fn small_spot_pods_share_nodes_that_no_other_pod_is_planned_on() {
    let spot = plan_ten_sizes(Some("spot"));
    assert_eq!(spot.plan.new_nodes.iter().map(|node| node.capacity_type).collect::<Vec<_>>(), [CapacityType::Spot]);
    assert!(spot.plan.get_hourly_cost() < plan_ten_sizes(None).plan.get_hourly_cost());

    let cluster = spot.apply_plan();
    assert_eq!(
        cluster
            .clone()
            .with_pods(1, build_small_pod("a").with_instance_annotation("offerings", "spot"))
            .schedule()
            .count_on_existing_nodes(),
        1
    );
    let unmutated = PodBatch { pod_info: build_small_pod("b").to_pod_info(&cluster.defaults).into(), count: 1 };
    let others = TestCluster { batches: vec![unmutated], ..cluster }.with_pods(1, build_small_pod("c"));
    assert_eq!(
        others.with_pods(1, build_small_pod("d").with_field("priority", json!(1))).schedule().count_on_existing_nodes(),
        0
    );
}

#[test]
fn large_and_gpu_spot_pods_keep_a_group_for_each_size() {
    let TestCluster { settings, defaults, .. } = TestCluster::new();
    for pod in [build_pod("a", "2", "1Gi"), build_small_pod("a").with_limit(labels::GPU, "1")] {
        let mutation =
            classify_pod(&pod.with_instance_annotation("offerings", "spot").to_pod_info(&defaults), &settings).unwrap();
        assert_eq!(mutation.get_selected_node_group(), Some(NodeGroup::Dedicated(mutation.group)));
    }
}

#[test]
fn a_small_spot_pod_that_selects_its_own_group_is_still_provisioned_there() {
    let cluster = TestCluster::new();
    let pod_info = build_small_pod("a").with_instance_annotation("offerings", "spot").to_pod_info(&cluster.defaults);
    let mutation = classify_pod(&pod_info, &cluster.settings).unwrap();
    let node_group = NodeGroup::Dedicated(mutation.group.clone());
    let mut stored: PodInfo = mutation.apply_mutation(pod_info);
    stored.selected_node_group = Some(node_group.clone());
    let result = TestCluster { batches: vec![PodBatch { pod_info: stored.into(), count: 1 }], ..cluster }.schedule();
    assert_eq!(result.plan.new_nodes.iter().map(|node| &node.node_group).collect::<Vec<_>>(), [&node_group]);
}
