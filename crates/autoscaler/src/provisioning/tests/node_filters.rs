//! CSI drivers, volume attachments and declared features, from the watched objects to the plan.

use berth_scheduling::{PodBatch, compute_plan};
use k8s_openapi::api::{
    core::v1::{PersistentVolume, PersistentVolumeClaim},
    storage::v1::{CSIDriver, CSINode, VolumeAttachment},
};

use super::*;
use crate::{instance_snapshot::InstanceSnapshot, state::StatePod};

/// Stores a bound claim and its volume, both called `name`. Returns the patch for a pod that uses them.
fn put_volume(fixture: &mut TestCluster, name: &str) -> Value {
    fixture.put::<PersistentVolumeClaim>(name, json!({"spec": {"volumeName": name}}));
    let spec = json!({"csi": {"driver": labels::EBS_DRIVER, "volumeHandle": name}});
    fixture.put_cluster_scoped::<PersistentVolume>(name, json!({"spec": spec}));
    json!({"spec": {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": name}}]}})
}

fn put_driver(fixture: &mut TestCluster, is_required: bool) {
    fixture.put_cluster_scoped::<CSIDriver>(
        labels::EBS_DRIVER,
        json!({"spec": {"preventPodSchedulingIfMissing": is_required}}),
    );
}

fn register_driver(fixture: &mut TestCluster, attachment_limit: u32) {
    let driver = json!({"name": labels::EBS_DRIVER, "nodeID": "i-n", "allocatable": {"count": attachment_limit}});
    fixture.put_cluster_scoped::<CSINode>("n", json!({"spec": {"drivers": [driver]}}));
}

fn fits_existing_node(fixture: &TestCluster, pod: &StatePod) -> bool {
    let (catalog, settings) = (build_catalog(fixture), &fixture.state.settings);
    let cluster = snapshot::build_snapshot(
        &fixture.state,
        &InflightNodes::default(),
        &Nominations::default(),
        &Demands::new(),
        &catalog,
    )
    .cluster;
    let plan = compute_plan(
        &cluster,
        &[PodBatch { pod_info: pod.info.clone(), count: 1 }],
        &catalog,
        settings,
        &settings.limits,
    );
    assert_eq!(plan.unschedulable, []);
    plan.new_nodes.is_empty()
}

#[test]
fn a_node_without_a_required_driver_takes_no_pod_with_its_volumes() {
    let mut fixture = TestCluster::new(|_| {});
    fixture.put_node("n", json!({}));
    let patch = put_volume(&mut fixture, "data");
    let (with_volume, without_volume) =
        (fixture.put_pending_pod("db-0", patch), fixture.put_pending_pod("web-0", json!({})));
    put_driver(&mut fixture, false);
    assert!(fits_existing_node(&fixture, &with_volume));
    put_driver(&mut fixture, true);
    assert!(!fits_existing_node(&fixture, &with_volume) && fits_existing_node(&fixture, &without_volume));
    register_driver(&mut fixture, 1);
    assert!(fits_existing_node(&fixture, &with_volume));
}

#[test]
fn an_attachment_counts_once_with_or_without_its_pod() {
    let mut fixture = TestCluster::new(|_| {});
    fixture.put_node("n", json!({}));
    register_driver(&mut fixture, 2);
    let [used, _, new] = ["used", "unused", "new"].map(|name| put_volume(&mut fixture, name));
    fixture.put_running_pod("db-0", "n", used);
    let pod = fixture.put_pending_pod("db-1", new);
    for (volume, expected) in [("used", true), ("unused", false)] {
        let spec = json!({"attacher": labels::EBS_DRIVER, "nodeName": "n", "source": {"persistentVolumeName": volume}});
        fixture.put_cluster_scoped::<VolumeAttachment>(volume, json!({"spec": spec}));
        assert_eq!(fits_existing_node(&fixture, &pod), expected, "{volume}");
    }
    fixture.state.remove::<VolumeAttachment>(&"unused".into(), seconds_after_start(0));
    assert!(fits_existing_node(&fixture, &pod));
}

#[test]
fn declared_features_reach_the_plan() {
    let mut fixture = TestCluster::new(|_| {});
    let container = json!({"name": "main", "restartPolicyRules": [{"action": "RestartAllContainers"}]});
    let pod = fixture.put_pending_pod("web-0", json!({"spec": {"containers": [container]}}));
    fixture.put_node("n", json!({}));
    assert!(!fits_existing_node(&fixture, &pod));
    fixture.put_node("n", json!({"status": {"declaredFeatures": ["RestartAllContainersOnContainerExits"]}}));
    assert!(fits_existing_node(&fixture, &pod));
}

#[test]
fn a_new_node_waits_for_a_required_driver_until_the_ready_deadline() {
    let mut fixture = TestCluster::new(|_| {});
    let patch = put_volume(&mut fixture, "data");
    let pod = fixture.put_pending_pod("db-0", patch);
    fixture.put_launch("l", json!([{pod.cohort.to_string(): 1}]), Some(&[("i-n", "Booting")]), json!([]));
    let taints = json!([{"key": labels::STARTUP_TAINT, "effect": "NoSchedule"}]);
    let node = fixture
        .put_node("n", json!({"metadata": {"creationTimestamp": seconds_after_start(0)}, "spec": {"taints": taints}}));
    let get_step = |fixture: &TestCluster, seconds| {
        let (catalog, mut nominations) = (&build_catalog(fixture), Nominations::default());
        let (inflight_nodes, demands, _) = assign_nominations(fixture, &mut nominations, 0);
        let (state, nominations, demands, instance_snapshot) =
            (&fixture.state, &nominations, &demands, &InstanceSnapshot::default());
        let (last_binding_time, now) = (Default::default(), &build_now(seconds));
        NodeInitializer {
            state,
            catalog,
            daemon_sets: &[],
            nominations,
            demands,
            instance_snapshot,
            last_binding_time,
            unbound_pod_count: 1,
            now,
        }
        .get_next_step(&node, inflight_nodes.keys().next())
    };
    put_driver(&mut fixture, false);
    assert_eq!(get_step(&fixture, 0), Some(node_initialization::InitializationStep::Reserve));
    put_driver(&mut fixture, true);
    assert_eq!(get_step(&fixture, 120), None);
    assert!(fits_existing_node(&fixture, &pod), "no second node is launched meanwhile");
    assert!(
        matches!(get_step(&fixture, 700), Some(node_initialization::InitializationStep::Fail(cause)) if cause.contains("CSI driver"))
    );
    register_driver(&mut fixture, 1);
    assert_eq!(get_step(&fixture, 120), Some(node_initialization::InitializationStep::Reserve));
}
