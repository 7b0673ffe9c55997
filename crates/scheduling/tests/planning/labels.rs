//! The labels and taints of new nodes, as plans predict them.

use std::sync::Arc;

use berth_api::{labels, node::Taint};
use serde_json::json;

use crate::test_cluster::*;

const FAMILY: &str = "karpenter.k8s.aws/instance-family";

fn list_types(pod: PodBuilder) -> String {
    TestCluster::new().with_pods(1, pod).schedule().list_instance_types().join(" ")
}

fn build_gpu_pod() -> PodBuilder {
    let mut pod = build_pod("gpu", "1", "1Gi");
    pod.0["spec"]["containers"][0]["resources"]["limits"] = json!({labels::GPU: 1});
    pod
}

#[test]
fn instance_attributes_select_the_type() {
    for (key, operator, value, expected) in [
        (FAMILY, "NotIn", "c6a", "c5a.large"),
        (FAMILY, "In", "m5", "m5.large"),
        ("eks.amazonaws.com/instance-category", "In", "r", "r5a.large"),
        ("karpenter.k8s.aws/instance-cpu", "Gt", "4", "c6a.2xlarge"),
        ("karpenter.k8s.aws/instance-memory", "In", "8192", "m5a.large"),
        ("karpenter.k8s.aws/instance-gpu-name", "DoesNotExist", "", "c6a.large"),
    ] {
        let values = Vec::from_iter(Some(value).filter(|value| !value.is_empty()));
        assert_eq!(
            list_types(build_pod("a", "1", "2Gi").with_node_affinity(key, operator, &values)),
            expected,
            "{key}"
        );
    }
    assert_eq!(list_types(build_pod("a", "1", "2Gi").with_node_affinity(FAMILY, "In", &["t3", "m5"])), "t3.medium");
}

#[test]
fn xen_types_are_used_only_on_request() {
    let pod = build_pod("a", "1", "2Gi").with_node_affinity("karpenter.k8s.aws/instance-category", "In", &["i"]);
    assert_eq!(list_types(pod.clone()), "i4i.large");
    assert_eq!(list_types(pod.with_instance_annotation("family-inclusions", "i3,i4i")), "i3.large");
}

#[test]
fn the_capacity_type_is_known_in_both_spellings() {
    for (key, spot) in [(labels::KARPENTER_CAPACITY_TYPE, "spot"), (labels::EKS_CAPACITY_TYPE, "SPOT")] {
        let either = build_pod("a", "3", "2Gi").with_instance_annotation("offerings", "spot,on-demand");
        let get_capacity_type = |operator| {
            TestCluster::new()
                .with_pods(1, either.clone().with_node_affinity(key, operator, &[spot]))
                .schedule()
                .plan
                .new_nodes[0]
                .capacity_type
                .to_string()
        };
        assert_eq!(["In", "NotIn"].map(get_capacity_type), ["spot", "on-demand"]);
    }
}

#[test]
fn an_in_flight_node_has_the_predicted_labels() {
    let pod = build_small_pod("a").with_node_affinity(FAMILY, "In", &["m5"]);
    let result = TestCluster::new().with_pods(1, pod.clone()).schedule().apply_plan().with_pods(1, pod).schedule();
    assert_eq!((result.count_on_existing_nodes(), result.plan.new_nodes.len()), (1, 0));
}

#[test]
fn gpu_nodes_have_nvidias_label_and_the_configured_taint() {
    let mut selecting = build_gpu_pod();
    selecting.0["spec"]["nodeSelector"] = json!({labels::GPU_PRESENT: "true"});
    assert_eq!(list_types(selecting), "g4dn.xlarge");

    let mut daemon = build_pod("discovery", "3", "1Gi").with_node_affinity(labels::GPU_PRESENT, "In", &["true"]);
    daemon.0["spec"]["tolerations"] = json!([{"key": labels::GPU, "value": "present", "effect": "NoSchedule"}]);
    for (value, expected) in [("", "g4dn.xlarge"), ("present", "g4dn.2xlarge")] {
        let cluster = TestCluster::with_settings(json!({"gpuTaintValue": value}))
            .with_daemon_set(daemon.clone())
            .with_pods(1, build_gpu_pod());
        assert_eq!(cluster.schedule().list_instance_types(), [expected]);
    }
}

#[test]
fn an_initializing_node_counts_despite_a_startup_taint() {
    let mut cluster = TestCluster::new()
        .with_pods(1, build_small_pod("a"))
        .schedule()
        .apply_plan()
        .with_pods(1, build_small_pod("b"));
    Arc::make_mut(&mut cluster.snapshot.nodes[0]).taints.push(Taint::no_schedule("cni.istio.io/not-ready", "true"));
    assert_eq!(cluster.schedule().plan.new_nodes.len(), 0);
    Arc::make_mut(&mut cluster.snapshot.nodes[0]).state = berth_scheduling::NodeState::Schedulable;
    assert_eq!(cluster.schedule().plan.new_nodes.len(), 1);
}

#[test]
fn a_zone_id_selects_its_zone_and_a_maximum_cost_leaves_out_the_disk() {
    let mut cluster = TestCluster::new();
    cluster.catalog = cluster.catalog.with_disk_price(cluster.settings.aws.get_disk_price(), &cluster.settings);
    cluster.catalog.zone_ids =
        ZONES.iter().zip(["az3", "az1", "az2"]).map(|(zone, id)| (zone.to_string(), id.into())).collect();
    for (operator, ids, expected) in [("In", &["az1"][..], ZONES[1]), ("NotIn", &["az1", "az3"], ZONES[2])] {
        let pod = build_pod("a", "1", "2Gi")
            .with_node_affinity(labels::ZONE_ID, operator, ids)
            .with_instance_annotation("max-cost", "0.0765");
        let plan = cluster.clone().with_pods(1, pod).schedule();
        assert_eq!((plan.list_instance_types(), &*plan.plan.new_nodes[0].zone), (vec!["c6a.large"], expected));
    }
}
