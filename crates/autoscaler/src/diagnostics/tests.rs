use std::sync::Arc;

use berth_api::{labels, node::CapacityType, price::Price};
use berth_cloudprovider::catalog::{Catalog, InstanceTypeSpec};
use k8s_openapi::api::apps::v1::DaemonSet;
use serde_json::{Value, json};

use super::{
    ClusterReport, Comparison, ComparisonInput, ExclusionReason, ExplainStatus, Explanation, explain_node, explain_pod,
};
use crate::{
    provisioning::Forecast,
    test_support::{TestCluster, build_not_ready_patch, build_now, build_owner_references, seconds_after_start},
};

fn build_catalog(cluster: &TestCluster) -> Arc<Catalog> {
    Catalog::offline(&InstanceTypeSpec::built_in(), &["a"], &cluster.state.settings).into()
}

fn build_forecast(cluster: &TestCluster) -> Forecast {
    Forecast::new(&cluster.state, &build_catalog(cluster), &build_now(0))
}

fn get_pod_explanation(cluster: &TestCluster, name: &str) -> Explanation {
    let pod = cluster.state.pods.get(&format!("default/{name}")).unwrap();
    explain_pod::explain(&cluster.state, &build_forecast(cluster), pod, &build_now(0))
}

fn get_node_explanation(cluster: &TestCluster, name: &str) -> Explanation {
    explain_node::explain(
        &cluster.state,
        &build_forecast(cluster),
        cluster.state.nodes.get(name).unwrap(),
        &build_now(0),
    )
}

#[track_caller]
fn assert_explanation(explanation: Explanation, expected_status: ExplainStatus, expected_text: &str) {
    let text = format!("{}. {}", explanation.summary, explanation.details.join(". "));
    assert!(explanation.status == expected_status && text.contains(expected_text), "{:?}: {text}", explanation.status);
}

fn with_requests(requests: Value) -> Value {
    json!({"spec": {"containers": [{"name": "main", "resources": {"requests": requests}}]}})
}

#[test]
fn each_pod_of_a_workload_has_its_own_outcome() {
    let mut cluster = TestCluster::new(|settings| settings.limits.nodes = Some(2));
    let pods = ["web-0", "web-1", "web-2"].map(|name| {
        let mut large = with_requests(json!({"cpu": "1500m"}));
        large["spec"]["containers"][0]["ports"] = json!([{"containerPort": 80, "hostPort": 80}]);
        cluster.put_pending_pod(name, large)
    });
    cluster.put_launch("first", json!([{pods[0].cohort.to_string(): 1}]), Some(&[("i-1", "Booting")]), json!([]));
    assert_explanation(
        get_pod_explanation(&cluster, "web-0"),
        ExplainStatus::NodeInFlight,
        "Launch first buys a c6a.large (on-demand) in a for it; the instance i-1 is",
    );
    assert_explanation(get_pod_explanation(&cluster, "web-1"), ExplainStatus::NodePlanned, "The plan has a ");
    assert_explanation(get_pod_explanation(&cluster, "web-2"), ExplainStatus::NoNode, "To fix it, raise limits.nodes");

    let status = ClusterReport::new(&cluster.state, &build_forecast(&cluster), None, &build_now(0));
    let rows: Vec<_> = status.pending.iter().map(|row| (row.status, row.pods.count)).collect();
    assert_eq!(rows, [(ExplainStatus::NodeInFlight, 1), (ExplainStatus::NodePlanned, 1), (ExplainStatus::NoNode, 1)]);
    let [launch] = &status.launches[..] else { unreachable!() };
    assert_eq!((launch.nodes, launch.pods, launch.hourly_cost), (1, 1, status.usage.hourly_cost));
    assert_eq!(status.usage.hourly_cost.0, Price::from_micros(76_500));
    assert_eq!(ClusterReport::new(&cluster.state, &build_forecast(&cluster), Some("other"), &build_now(0)).pending, []);
}

#[test]
fn a_pod_without_a_launch_reports_the_reason() {
    let mut cluster = TestCluster::new(|_| {});
    cluster.put_node("one", json!({}));
    cluster.put_pending_pod("fits-0", json!({}));
    cluster.put_pending_pod("unmanaged-0", json!({"metadata": {"labels": {"elotl-luna": "false"}}}));
    cluster.put_pending_pod("gated-0", json!({"spec": {"schedulingGates": [{"name": "example.com/queue"}]}}));
    let build_toleration = |reservation| json!({"key": labels::RESERVATION_TAINT, "value": reservation});
    let mut exhausted =
        json!({"spec": {"tolerations": (0..9).map(|n| build_toleration(n.to_string())).collect::<Vec<_>>()}});
    cluster.put_pending_pod("retried-0", exhausted.clone());
    exhausted["metadata"] = json!({"creationTimestamp": build_now(0).time()});
    cluster.put_pending_pod("exhausted-0", exhausted);
    assert_explanation(get_pod_explanation(&cluster, "fits-0"), ExplainStatus::FitsExistingNode, "room for it on one");
    assert_explanation(
        get_pod_explanation(&cluster, "unmanaged-0"),
        ExplainStatus::NotProvisionable,
        "the label elotl-luna=true",
    );
    assert_explanation(get_pod_explanation(&cluster, "gated-0"), ExplainStatus::Gated, "not berth's");
    assert_explanation(get_pod_explanation(&cluster, "exhausted-0"), ExplainStatus::NoNode, "launch.maxAttempts");
    // This pod is old enough for its backoff to have expired.
    assert_explanation(
        get_pod_explanation(&cluster, "retried-0"),
        ExplainStatus::FitsExistingNode,
        "room for it on one",
    );
}

#[test]
fn a_node_reports_what_blocks_its_removal() {
    let mut cluster = TestCluster::new(|_| {});
    cluster.put_deployment("web", 1, json!({}));
    cluster.put_node("one", json!({}));
    assert_explanation(get_node_explanation(&cluster, "one"), ExplainStatus::Removable, "is empty, and goes after 5m");
    cluster.put_running_pod("web-0", "one", json!({}));
    cluster.put_node("two", json!({}));
    assert_explanation(get_node_explanation(&cluster, "one"), ExplainStatus::Needed, "would cost no less elsewhere");
    cluster.put_deployment("web", 2, json!({}));
    assert_explanation(get_node_explanation(&cluster, "one"), ExplainStatus::Blocked, "no available replica to spare");
    cluster.put_running_pod("web-1", "two", json!({}));
    assert_explanation(
        get_node_explanation(&cluster, "one"),
        ExplainStatus::Removable,
        "saves $0.0765 an hour. Its pods fit on other nodes",
    );

    cluster.put_running_pod("bare", "one", json!({"metadata": {"ownerReferences": []}}));
    cluster.put_running_pod(
        "job-0",
        "one",
        json!({"metadata": {"ownerReferences": build_owner_references("Job", "job")}, "spec": {"restartPolicy": "Never"}}),
    );
    assert_explanation(
        get_node_explanation(&cluster, "one"),
        ExplainStatus::Blocked,
        "evictBarePods). The pod default/job-0 runs to completion",
    );
    assert_explanation(
        get_pod_explanation(&cluster, "bare"),
        ExplainStatus::Bound,
        "keeps its node from being drained, since it has no controller",
    );
    cluster.put_tainted_node("two", labels::DISRUPTION_TAINT, "expired");
    assert_explanation(get_node_explanation(&cluster, "two"), ExplainStatus::Disrupted, "scaleDown.maxNodeAge");
    cluster.put_node("two", build_not_ready_patch());
    assert_explanation(get_node_explanation(&cluster, "two"), ExplainStatus::Removable, "scaleDown.repairAfter");
    add_foreign_node(&mut cluster, "other", "m5.large", json!({}));
    assert_explanation(get_node_explanation(&cluster, "other"), ExplainStatus::Foreign, "never removes it");
}

fn add_foreign_node(cluster: &mut TestCluster, name: &str, instance_type: &str, mut labels: Value) {
    (labels[labels::TENANCY], labels[labels::INSTANCE_TYPE]) = (Value::Null, instance_type.into());
    cluster.put_node(name, json!({"metadata": {"labels": labels, "finalizers": null}}));
}

fn build_comparison(cluster: &TestCluster) -> Comparison {
    let catalog = build_catalog(cluster);
    ComparisonInput::from_state(&cluster.state, &catalog, seconds_after_start(0)).compare(&catalog)
}

fn count_excluded_nodes(comparison: &Comparison) -> Vec<(ExclusionReason, usize)> {
    comparison.excluded_nodes.iter().map(|it| (it.reason, it.nodes)).collect()
}

#[test]
fn only_nodes_whose_pods_are_all_schedulable_are_compared() {
    let mut cluster = TestCluster::new(|_| {});
    for name in ["free", "mixed", "pinned", "empty", "cordoned"] {
        add_foreign_node(&mut cluster, name, "m5.xlarge", json!({}));
    }
    add_foreign_node(&mut cluster, "unknown", "z99.huge", json!({}));
    add_foreign_node(&mut cluster, "marked", "m5.xlarge", json!({"karpenter.sh/do-not-disrupt": "true"}));
    cluster.put_node("cordoned", json!({"spec": {"unschedulable": true}}));
    let luna_selector = json!({"spec": {"nodeSelector": {"node.elotl.co/destination": "bin-packing"}}});
    for node in ["free", "mixed", "pinned", "cordoned", "unknown", "marked"] {
        cluster.put_running_pod(&format!("web-{node}"), node, luna_selector.clone());
    }
    cluster.put_running_pod("dns-0", "mixed", json!({"metadata": {"labels": {"elotl-luna": "false"}}}));
    cluster.put_running_pod("db-0", "pinned", json!({"spec": {"nodeSelector": {"karpenter.sh/nodepool": "db"}}}));
    cluster.put_pending_pod("web-late", json!({}));

    let comparison = build_comparison(&cluster);
    use ExclusionReason::*;
    assert_eq!(
        count_excluded_nodes(&comparison),
        [NotOptedIn, Unplaced, Protected, Empty, NotInService, Unpriced].map(|it| (it, 1))
    );
    assert!(
        comparison.excluded_nodes[1].examples[0]
            .message
            .starts_with("default/db: its nodeSelector names karpenter.sh/")
    );
    assert_eq!((comparison.present.nodes, comparison.pods, comparison.pending_pods), (1, 1, 1));
    assert_eq!(
        comparison.format_summary(),
        "berth would replace 1 node by 1 and save $0.1155 an hour (60.2%), or $84.31 a month."
    );
}

#[test]
fn all_pods_excludes_system_and_ignored_pods() {
    let mut cluster = TestCluster::new(|settings| (settings.shadow.enabled, settings.shadow.all_pods) = (true, true));
    let pods = [
        ("plain", json!({"labels": {"elotl-luna": "false"}})),
        ("ignored", json!({"labels": {"elotl-luna": "false", labels::IGNORE: "true"}})),
    ];
    for (name, meta) in pods {
        add_foreign_node(&mut cluster, name, "m5.xlarge", json!({}));
        cluster.put_running_pod(name, name, json!({"metadata": meta}));
    }
    let comparison = build_comparison(&cluster);
    assert_eq!(
        (comparison.present.nodes, count_excluded_nodes(&comparison)),
        (1, vec![(ExclusionReason::NotOptedIn, 1)])
    );
    assert!(!cluster.state.settings.shadow.is_namespace_opted_in(Some("kube-system")));
}

#[test]
fn no_saving_comes_from_another_capacity_type_or_gpu_model() {
    let mut cluster = TestCluster::new(|_| {});
    add_foreign_node(&mut cluster, "spot", "c6a.large", json!({"karpenter.sh/capacity-type": "spot"}));
    add_foreign_node(&mut cluster, "on-demand", "c6a.large", json!({"eks.amazonaws.com/capacityType": "ON_DEMAND"}));
    add_foreign_node(&mut cluster, "gpu", "p3.2xlarge", json!({}));
    cluster.put_running_pod("batch-0", "spot", json!({}));
    let either = json!({"node.elotl.co/instance-offerings": "spot,on-demand"});
    cluster.put_running_pod("web-0", "on-demand", json!({"metadata": {"annotations": either}}));
    cluster.put_running_pod("train-0", "gpu", with_requests(json!({"cpu": "1", labels::GPU: "1"})));
    let comparison = build_comparison(&cluster);
    assert_eq!(comparison.planned, comparison.present);
    assert_eq!(
        comparison.present.types.iter().filter(|type_cost| type_cost.capacity_type == CapacityType::Spot).count(),
        1
    );
    assert_eq!((comparison.present.nodes, comparison.hourly_saving), (3, 0.0));
}

#[test]
fn daemon_sets_count_and_a_loss_is_reported_as_one() {
    let mut cluster = TestCluster::new(|settings| settings.limits.cpu = Some(2));
    add_foreign_node(&mut cluster, "one", "c6a.large", json!({}));
    cluster.put_running_pod("web-0", "one", json!({}));
    assert_eq!((build_comparison(&cluster).hourly_saving, build_comparison(&cluster).exceeded_limit), (0.0, None));

    cluster
        .put::<DaemonSet>("agent", json!({"spec": {"selector": {}, "template": with_requests(json!({"cpu": "1"}))}}));
    let comparison = build_comparison(&cluster);
    assert_eq!((comparison.hourly_saving, comparison.exceeded_limit), (-0.0765, Some("limits.cpu")));
    assert!(comparison.format_summary().contains("cost a further $0.0765 an hour (100.0%)"));
}

#[test]
fn a_nomination_and_a_deferred_resize_are_explained() {
    let mut cluster = TestCluster::new(|_| {});
    cluster.put_node("n", json!({}));
    cluster.put_pending_pod("web-0", json!({"status": {"nominatedNodeName": "n"}}));
    assert_explanation(
        get_pod_explanation(&cluster, "web-0"),
        ExplainStatus::Nominated,
        "preempting pods there, or preparing the pod's volumes",
    );
    let deferred = json!({"type": "PodResizePending", "status": "True", "reason": "Deferred"});
    cluster.put_running_pod("web-1", "n", json!({"status": {"conditions": [deferred]}}));
    assert_explanation(get_pod_explanation(&cluster, "web-1"), ExplainStatus::Bound, "Its resize is deferred");
}
