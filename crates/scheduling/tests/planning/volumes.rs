//! Claims, zones and attachments.

use std::sync::Arc;

use berth_api::labels;
use serde_json::{Value, json};

use crate::test_cluster::*;

fn with_claim(mut cluster: TestCluster, name: &str, spec: Value) -> TestCluster {
    let claim = from_json(json!({"metadata": {"uid": name}, "spec": spec}));
    Arc::make_mut(&mut cluster.snapshot.storage).claims.insert(("default".into(), name.into()), claim);
    cluster
}

fn with_volume(mut cluster: TestCluster, name: &str, zone: &str) -> TestCluster {
    let terms = [build_expression("topology.ebs.csi.aws.com/zone", "In", &[zone])];
    let spec = json!({"csi": {"driver": labels::EBS_DRIVER, "volumeHandle": name}, "nodeAffinity": {"required": {"nodeSelectorTerms": terms}}});
    Arc::make_mut(&mut cluster.snapshot.storage).volumes.insert(name.into(), from_json(json!({"spec": spec})));
    with_claim(cluster, name, json!({"volumeName": name}))
}

fn with_class(mut cluster: TestCluster, mode: &str, zones: &[&str]) -> TestCluster {
    let topologies = json!([{"matchLabelExpressions": [{"key": labels::ZONE, "values": zones}]}]);
    let class = from_json(
        json!({"provisioner": labels::EBS_DRIVER, "volumeBindingMode": mode, "allowedTopologies": topologies}),
    );
    Arc::make_mut(&mut cluster.snapshot.storage).classes.insert("ebs".into(), class);
    with_claim(cluster, "data", json!({"storageClassName": "ebs"}))
}

#[test]
fn a_bound_claim_gives_the_zone_unless_the_option_is_off() {
    let plan = |cluster, zone| {
        with_volume(cluster, "data", zone).with_pods(1, build_small_pod("a").with_claim("data")).schedule()
    };
    assert_eq!(plan(TestCluster::new(), ZONES[1]).count_pods_by_zone(0), [0, 1, 0]);
    assert!(plan(TestCluster::new(), "us-east-1f").expect_unschedulable(1).contains("us-east-1f"));
    assert!(
        plan(TestCluster::with_settings(json!({"placeBoundPVC": false})), ZONES[1])
            .expect_unschedulable(1)
            .contains("placeBoundPVC")
    );
}

#[test]
fn an_unbound_claim_follows_its_class() {
    let plan = |mode| {
        with_class(TestCluster::new(), mode, &ZONES[2..])
            .with_pods(1, build_small_pod("a").with_claim("data"))
            .schedule()
    };
    assert_eq!(plan("WaitForFirstConsumer").count_pods_by_zone(0), [0, 0, 1]);
    assert!(plan("Immediate").expect_unschedulable(1).contains("data is not bound yet"));
}

#[test]
fn pods_that_share_an_unbound_claim_share_a_zone() {
    let result = with_class(TestCluster::new(), "WaitForFirstConsumer", &ZONES)
        .with_pods(3, build_pod("a", "4", "1Gi").with_claim("data"))
        .schedule();
    assert!(result.count_pods_by_zone(0).contains(&3));
}

#[test]
fn a_missing_claim_costs_only_its_pod() {
    let result = TestCluster::new()
        .with_node("c5.large", 0, &[])
        .with_pods(1, build_small_pod("a").with_claim("gone"))
        .with_pods(20, build_small_pod("b"))
        .schedule();
    assert_eq!(result.expect_unschedulable(1), "its volume claim gone does not exist");
    assert_eq!(result.count_pods_by_zone(1).iter().sum::<u32>(), 20);
}

#[test]
fn attachments_limit_new_and_existing_nodes() {
    let build_volume_pod = |index: u32| build_pod("a", "1m", "1Mi").with_claim(&format!("v{index}"));
    let cluster = (0..60).fold(TestCluster::new().with_instance_types(&["m5.4xlarge"]), |cluster, index| {
        with_volume(cluster, &format!("v{index}"), ZONES[0])
    });
    let cluster = cluster.with_node("m5.4xlarge", 0, &(0..20).map(build_volume_pod).collect::<Vec<_>>());
    let result = (20..60).fold(cluster, |cluster, index| cluster.with_pods(1, build_volume_pod(index))).schedule();
    assert_eq!((result.count_on_existing_nodes(), result.plan.new_nodes.len()), (5, 2));
}

#[test]
fn a_claim_for_one_pod_serves_one() {
    let cluster = with_claim(
        with_volume(TestCluster::new(), "data", ZONES[0]),
        "data",
        json!({"volumeName": "data", "accessModes": ["ReadWriteOncePod"]}),
    );
    assert!(
        cluster
            .with_pods(3, build_small_pod("a").with_claim("data"))
            .schedule()
            .expect_unschedulable(2)
            .contains("ReadWriteOncePod")
    );
}
