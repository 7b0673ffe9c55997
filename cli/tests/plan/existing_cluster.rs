//! Nodes, bound pods, volumes and claims in the input are the existing cluster.

use berth_api::labels;
use berth_e2e::kubelets::build_foreign_node;
use serde_json::{Value, json};

use crate::{apply_merge_patch, build_controller, build_pod, count_pods, plan_objects};

/// Builds a shared node with 8 CPUs.
fn build_shared_node() -> Value {
    apply_merge_patch(
        build_foreign_node("old", "us-east-1a"),
        json!({"metadata": {"labels": {labels::TENANCY: "shared", labels::CAPACITY_TYPE: "on-demand"}}}),
    )
}

fn set_owner(object: Value, kind: &str, name: &str) -> Value {
    apply_merge_patch(
        object,
        json!({"metadata": {"uid": "1", "ownerReferences": [{"kind": kind, "name": name, "controller": true}]}}),
    )
}

fn bind_to_node(pod: Value) -> Value {
    apply_merge_patch(pod, json!({"spec": {"nodeName": "old"}, "status": {"phase": "Running"}}))
}

fn count_placements(objects: &[Value], workload: &str) -> [u64; 2] {
    let plan = plan_objects(objects);
    ["existing", "nodes"].map(|section| count_pods(&plan, section, workload))
}

#[test]
fn free_capacity_on_existing_nodes_is_used_first() {
    let web = || build_controller("Deployment", "web", 10, "1");
    assert_eq!(count_placements(&[build_shared_node(), web()], "web"), [8, 2]);
    assert_eq!(
        count_placements(&[bind_to_node(build_pod("resident", "5")), web(), build_shared_node()], "web"),
        [3, 7]
    );
    let finished = apply_merge_patch(bind_to_node(build_pod("resident", "5")), json!({"status": {"phase": "Failed"}}));
    assert_eq!(count_placements(&[build_shared_node(), finished, web()], "web"), [8, 2]);
    // The webhook's node selector excludes nodes that berth does not manage.
    assert_eq!(count_placements(&[build_foreign_node("old", "us-east-1a"), web()], "web"), [0, 10]);
}

#[test]
fn a_stateful_set_follows_its_local_volume_to_a_foreign_node() {
    let term = json!({"matchExpressions": [{"key": labels::HOSTNAME, "operator": "In", "values": ["old"]}]});
    let volume = json!({
        "apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "disk"},
        "spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}},
    });
    let claim = json!({
        "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data-db-0"},
        "spec": {"volumeName": "disk"},
    });
    let templates = json!({"spec": {"volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": {}}]}});
    let set = apply_merge_patch(build_controller("StatefulSet", "db", 1, "1"), templates);
    assert_eq!(count_placements(&[build_foreign_node("old", "us-east-1a"), volume, claim, set], "db"), [1, 0]);
}

#[test]
fn a_bound_pod_with_a_numeric_toleration_consumes_capacity() {
    let tolerations = json!({"spec": {"tolerations": [{"key": "sla", "operator": "Gt", "value": "9"}]}});
    let bound_pod = bind_to_node(apply_merge_patch(build_pod("resident", "5"), tolerations));
    assert_eq!(
        count_placements(&[build_shared_node(), bound_pod, build_controller("Deployment", "web", 10, "1")], "web"),
        [3, 7]
    );
}

#[test]
fn daemon_set_requests_are_counted_once() {
    let objects = [
        build_shared_node(),
        build_controller("DaemonSet", "agent", 0, "2"),
        build_controller("Deployment", "web", 7, "1"),
    ];
    assert_eq!(count_placements(&objects, "web"), [6, 1]);
    let running = bind_to_node(set_owner(build_pod("agent-x", "2"), "DaemonSet", "agent"));
    assert_eq!(count_placements(&[&objects[..], &[running]].concat(), "web"), [6, 1]);
}

#[test]
fn a_dumped_deployment_its_replica_set_and_its_pods_count_once() {
    let deployment = build_controller("Deployment", "web", 5, "1");
    let set = set_owner(build_controller("ReplicaSet", "web-abc", 5, "1"), "Deployment", "web");
    let build_replica = |name| {
        apply_merge_patch(
            set_owner(build_pod(name, "1"), "ReplicaSet", "web-abc"),
            json!({"metadata": {"labels": {"pod-template-hash": "abc"}}}),
        )
    };
    let terminating = apply_merge_patch(
        bind_to_node(build_replica("web-abc-0")),
        json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}),
    );
    let pods = [
        build_shared_node(),
        terminating,
        bind_to_node(build_replica("web-abc-1")),
        bind_to_node(build_replica("web-abc-2")),
        build_replica("web-abc-3"),
    ];
    let count_with_pods = |controllers: &[&Value], name| {
        count_placements(&pods.iter().chain(controllers.iter().copied()).cloned().collect::<Vec<_>>(), name)
    };
    assert_eq!(count_with_pods(&[&deployment, &set], "web"), [3, 0]);
    assert_eq!(count_with_pods(&[&deployment], "web"), [3, 0]);
    assert_eq!(count_with_pods(&[&set], "web-abc"), [3, 0]);
    assert_eq!(count_with_pods(&[], "web"), [1, 0]);
}

#[test]
fn a_stateful_pod_follows_the_volume_of_its_ordinal() {
    let claims = json!({"spec": {"ordinals": {"start": 1}, "volumeClaimTemplates": [{"metadata": {"name": "data"}}]}});
    let set = apply_merge_patch(build_controller("StatefulSet", "db", 2, "1"), claims);
    let claim = json!({
        "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data-db-2"}, "spec": {"volumeName": "disk"},
    });
    let in_zone = json!({"matchExpressions": [{"key": labels::ZONE, "operator": "In", "values": ["us-east-1c"]}]});
    let volume = json!({
        "apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "disk"},
        "spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": [in_zone]}}},
    });
    let plan = plan_objects(&[
        set,
        claim,
        volume,
        build_shared_node(),
        bind_to_node(set_owner(build_pod("db-1", "1"), "StatefulSet", "db")),
    ]);
    assert_eq!([count_pods(&plan, "existing", "db"), count_pods(&plan, "nodes", "db")], [0, 1]);
    assert_eq!(plan["nodes"][0]["zone"], "us-east-1c");
}

#[test]
fn claim_templates_count_against_the_attach_limit() {
    let claims =
        json!({"spec": {"volumeClaimTemplates": [{"metadata": {"name": "data"}}, {"metadata": {"name": "log"}}]}});
    let drivers = json!({
        "apiVersion": "storage.k8s.io/v1", "kind": "CSINode", "metadata": {"name": "old"},
        "spec": {"drivers": [{"name": labels::EBS_DRIVER, "nodeID": "old", "allocatable": {"count": 5}}]},
    });
    assert_eq!(
        count_placements(
            &[
                build_shared_node(),
                drivers,
                apply_merge_patch(build_controller("StatefulSet", "db", 3, "100m"), claims)
            ],
            "db"
        ),
        [2, 1]
    );
}

#[test]
fn zones_default_to_those_of_the_nodes() {
    let plan = plan_objects(&[build_foreign_node("old", "eu-west-1b"), build_pod("web", "1")]);
    assert_eq!(plan["nodes"][0]["zone"], "eu-west-1b");
}

#[test]
fn a_missing_driver_or_an_unused_attachment_keeps_a_volume_off_a_node() {
    let build = |kind, name, spec| {
        let api_version = if kind == "PersistentVolume" { "v1" } else { "storage.k8s.io/v1" };
        json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec})
    };
    let driver = build("CSIDriver", labels::EBS_DRIVER, json!({"preventPodSchedulingIfMissing": true}));
    let registered = json!({"name": labels::EBS_DRIVER, "nodeID": "i-1", "allocatable": {"count": 1}});
    let csi_node = build("CSINode", "old", json!({"drivers": [registered]}));
    let volume = build("PersistentVolume", "v", json!({"csi": {"driver": labels::EBS_DRIVER, "volumeHandle": "v"}}));
    let source = json!({"persistentVolumeName": "v"});
    let attachment = build("VolumeAttachment", "a", json!({"attacher": "ebs", "nodeName": "old", "source": source}));
    let volumes = json!([{"name": "data", "ephemeral": {"volumeClaimTemplate": {"spec": {}}}}]);
    let objects = [
        build_shared_node(),
        apply_merge_patch(build_pod("db", "1"), json!({"spec": {"volumes": volumes}})),
        driver,
        csi_node,
        volume,
        attachment,
    ];
    assert_eq!([2, 3, 5, 6].map(|length| count_placements(&objects[..length], "db")), [[1, 0], [0, 1], [1, 0], [0, 1]]);
}
