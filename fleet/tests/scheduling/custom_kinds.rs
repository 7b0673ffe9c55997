//! Capacity for the workloads of operators.

use berth_fleet::scheduler::MemberPod;
use serde_json::{Value, json};

use crate::test_fleet::{TestFleet, build_manifest, build_pod_spec, deserialize};

fn build_ray_cluster(worker_count: u32) -> Value {
    // A custom resource may have numbers for quantities.
    let template = json!({"spec": {"containers": [{"name": "main", "resources": {"limits": {"cpu": 2}}}]}});
    let workers = json!([{"groupName": "cpu", "replicas": worker_count, "template": template}]);
    build_manifest(
        "ray.io/v1",
        "RayCluster",
        "train",
        json!({"headGroupSpec": {"template": template}, "workerGroupSpecs": workers}),
    )
}

#[test]
fn a_custom_kind_needs_capacity_for_all_its_pod_sets() {
    let mut fleet = TestFleet::new(&[&[8]]);
    assert_eq!(fleet.apply(build_ray_cluster(4)).schedule_and_describe("train"), "Waiting");
    fleet.members[0].enable_autoscaler(1.0, json!({}));
    assert_eq!(fleet.schedule_and_describe("train"), "Placed a=5", "its pods are opted in");
}

#[test]
fn the_pods_of_an_operator_end_the_reservation_and_count_once() {
    let mut fleet = TestFleet::new(&[&[6]]);
    assert!(fleet.apply(build_ray_cluster(1)).run_cycle()["train"].placement.reserved_until.is_some());
    for (key, value) in [("ray.io/node-type", "head"), ("ray.io/group", "cpu")] {
        let mut pod = json!({"metadata": {"name": value, "labels": {"ray.io/cluster": "train", key: value}}, "spec": build_pod_spec(2)});
        pod["spec"]["nodeName"] = "node-0".into();
        fleet.members[0].pods.extend(MemberPod::new(&deserialize(pod)));
    }
    assert_eq!(fleet.run_cycle()["train"].placement.reserved_until, None);
    fleet.members.extend(TestFleet::new(&[&[99]]).members);
    assert_eq!(fleet.apply(build_ray_cluster(2)).schedule_and_describe("train"), "Placed a=3");
    assert_eq!(fleet.advance_time(90).apply(build_ray_cluster(3)).schedule_and_describe("train"), "Outgrown a=4");
}

#[test]
fn the_pod_sets_of_a_scalable_kind_are_divided_together() {
    let template = json!({"spec": build_pod_spec(1)});
    let spec = json!({"replicas": 3, "leaderWorkerTemplate": {"size": 4, "leaderTemplate": template, "workerTemplate": template}});
    let manifest = build_manifest("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "llm", spec);
    for (policy, may_split) in [(json!({"spreadConstraints": {}}), false), (json!({}), true)] {
        let mut fleet = TestFleet::new(&[&[11], &[7]]);
        (fleet.policy, fleet.options.multi_cluster_capacity) = (policy, may_split);
        let targets = &fleet.apply(manifest.clone()).run_cycle()["llm"].placement.targets;
        let counts = targets.iter().map(|target| Vec::from_iter(target.workloads.values().map(|it| it.replicas)));
        assert_eq!(Vec::from_iter(counts), [[2, 2], [1, 1]]);
    }
}

#[test]
fn a_kind_without_a_rule_is_never_shown_as_fitting() {
    let describe = |api_version, kind| {
        TestFleet::new(&[&[1]]).apply(build_manifest(api_version, kind, "x", json!({}))).run_cycle()["x"]
            .format_message()
    };
    let reason = "Database default/x: no WorkloadRule describes the pods that it may run";
    assert_eq!(
        describe("a.example/v1", "Database"),
        format!("the group is propagated, but is not known to fit (a); {reason}")
    );
    assert_eq!(describe("cert-manager.io/v1", "Certificate"), "the group is placed (a)");
    assert_eq!(describe("networking.k8s.io/v1", "Ingress"), "the group is placed (a)");
}
