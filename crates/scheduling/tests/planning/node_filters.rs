//! Numeric tolerations and declared node features.

use std::sync::Arc;

use berth_api::labels;
use berth_scheduling::NodeInfo;
use serde_json::{Value, json};

use crate::test_cluster::*;

fn build_node(cluster: &TestCluster, taints: Value, declared_features: &[&str]) -> NodeInfo {
    let metadata = json!({"name": "old", "labels": {labels::TENANCY: "shared", labels::ZONE: ZONES[0]}});
    let allocatable = json!({"cpu": "4", "memory": "8Gi", "pods": "29"});
    let status = json!({"allocatable": allocatable, "declaredFeatures": declared_features});
    let stored = from_json(json!({"metadata": metadata, "spec": {"taints": taints}, "status": status}));
    NodeInfo::new(&stored, &cluster.catalog).expect("the node is valid")
}

#[test]
fn gt_and_lt_compare_the_taints_value_with_the_tolerations() {
    let cluster = TestCluster::new();
    for (operator, taint_value, expected) in [
        ("Gt", "1000", true),
        ("Gt", "900", false),
        ("Gt", "95", false),
        ("Lt", "95", true),
        ("Lt", "-3", true),
        ("Lt", "900", false),
        ("Gt", "0950", false),
        ("Gt", "+950", false),
        ("Lt", "low", false),
    ] {
        let node = build_node(&cluster, json!([{"key": "sla", "value": taint_value, "effect": "NoSchedule"}]), &[]);
        let pod = build_small_pod("a")
            .with_field("tolerations", json!([{"key": "sla", "operator": operator, "value": "900"}]));
        assert_eq!(
            node.matches_node_constraints(&cluster.admit(&pod)),
            expected,
            "{operator} 900 against {taint_value}"
        );
    }
}

#[test]
fn a_pod_that_needs_a_feature_skips_nodes_that_do_not_declare_it() {
    let restarting =
        build_small_pod("a").with_field("containers/0/restartPolicyRules", json!([{"action": "RestartAllContainers"}]));
    let namespaced = build_small_pod("a").with_field("hostNetwork", json!(true)).with_field("hostUsers", json!(false));
    let count_on_existing_node = |pod: &PodBuilder, declared_features: &[&str]| {
        let mut cluster = TestCluster::new();
        let node = build_node(&cluster, json!([]), declared_features);
        cluster.snapshot.nodes.push(Arc::new(node));
        let result = cluster.with_pods(1, pod.clone()).schedule();
        assert_eq!(result.plan.unschedulable, []);
        assert_eq!(
            result.apply_plan().with_pods(1, pod.clone()).schedule().plan.new_nodes.len(),
            0,
            "a booting node is used"
        );
        result.count_on_existing_nodes()
    };
    for (pod, feature) in
        [(restarting, "RestartAllContainersOnContainerExits"), (namespaced, "UserNamespacesHostNetworkSupport")]
    {
        assert_eq!(
            [count_on_existing_node(&pod, &["Other"]), count_on_existing_node(&pod, &["Other", feature])],
            [0, 1]
        );
    }
    assert_eq!(count_on_existing_node(&build_small_pod("a").with_field("hostUsers", json!(false)), &[]), 1);
}
