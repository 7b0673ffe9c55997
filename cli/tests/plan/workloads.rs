//! Each kind counts as many pods as its controller would run, as the API server and the webhook would admit them.

use serde_json::{Value, json};

use crate::{
    apply_merge_patch, build_controller, build_pod, build_template, count_pods, plan_input, plan_objects,
    run_plan_command, serialize_list,
};

fn build_job(name: &str, spec: Value) -> Value {
    let spec = apply_merge_patch(json!({"template": build_template(name, "100m")}), spec);
    json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec})
}

fn build_cron_job(name: &str, suspend: bool) -> Value {
    let job_template = json!({"spec": build_job(name, json!({"parallelism": 2}))["spec"]});
    let spec = json!({"schedule": "@daily", "suspend": suspend, "jobTemplate": job_template});
    json!({"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": name}, "spec": spec})
}

#[test]
fn each_kind_has_its_number_of_pods() {
    let replication_controller = json!({"apiVersion": "v1", "spec": {"selector": {"matchLabels": null, "app": "rc"}}});
    let owned = json!({"metadata": {"ownerReferences": [{"kind": "CronJob", "name": "running"}]}});
    let cases = [
        (build_pod("pod", "100m"), 1),
        (apply_merge_patch(build_pod("done", "100m"), json!({"status": {"phase": "Succeeded"}})), 0),
        (apply_merge_patch(build_controller("Deployment", "unset", 0, "100m"), json!({"spec": {"replicas": null}})), 1),
        (build_controller("Deployment", "none", 0, "100m"), 0),
        (build_controller("Deployment", "scaled", 1, "100m"), 4),
        (build_controller("ReplicaSet", "set", 2, "100m"), 2),
        (apply_merge_patch(build_controller("ReplicationController", "rc", 3, "100m"), replication_controller), 3),
        (build_controller("StatefulSet", "db", 3, "100m"), 3),
        (build_controller("DaemonSet", "agent", 0, "100m"), 0),
        (build_job("plain", json!({})), 1),
        (build_job("wide", json!({"parallelism": 9, "completions": 4})), 4),
        (build_job("long", json!({"parallelism": 2, "completions": 40})), 2),
        (build_job("held", json!({"suspend": true})), 0),
        (
            apply_merge_patch(
                build_job("late", json!({"parallelism": 5, "completions": 9})),
                json!({"status": {"succeeded": 7}}),
            ),
            2,
        ),
        (
            apply_merge_patch(
                build_job("lost", json!({})),
                json!({"status": {"conditions": [{"type": "Failed", "status": "True"}]}}),
            ),
            0,
        ),
        (build_cron_job("nightly", false), 2),
        (build_cron_job("paused", true), 0),
        (build_cron_job("running", false), 0),
        (apply_merge_patch(build_job("running-1", json!({"parallelism": 2})), owned), 2),
    ];
    let autoscaler = json!({
        "apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler", "metadata": {"name": "scaled"},
        "spec": {"minReplicas": 4, "maxReplicas": 9, "scaleTargetRef": {"kind": "Deployment", "name": "scaled"}},
    });
    let plan = plan_objects(&cases.iter().map(|(object, _)| object.clone()).chain([autoscaler]).collect::<Vec<_>>());
    for (object, expected_count) in cases {
        let name = object["metadata"]["name"].as_str().unwrap();
        assert_eq!(count_pods(&plan, "nodes", name), expected_count, "{name}");
    }
}

#[test]
fn defaults_apply_regardless_of_input_order() {
    let pod_without_requests = apply_merge_patch(
        build_pod("bare", "0"),
        json!({"spec": {"runtimeClassName": "boxed", "containers": [{"name": "main"}]}}),
    );
    let range = json!({
        "apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "usual"},
        "spec": {"limits": [{"type": "Container", "default": {"cpu": "1500m"}}]},
    });
    let class = json!({
        "apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "boxed"},
        "handler": "boxed", "overhead": {"podFixed": {"cpu": "1"}},
    });
    let plan = plan_objects(&[range.clone(), class.clone(), pod_without_requests.clone()]);
    assert_eq!(plan["nodes"][0]["cpuMilli"]["requested"], 2500);
    assert_eq!(plan_objects(&[pod_without_requests.clone(), class, range]), plan);
    assert!(
        plan_objects(&[pod_without_requests])["unplaced"][0]["reason"].as_str().unwrap().contains("RuntimeClass boxed")
    );
}

#[test]
fn a_pod_level_limit_is_requested_despite_a_limit_range() {
    let spec = json!({"resources": {"limits": {"cpu": "1200m"}}, "containers": [{"name": "main"}]});
    let range = json!({
        "apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "usual"},
        "spec": {"limits": [{"type": "Container", "defaultRequest": {"cpu": "100m"}}]},
    });
    let plan = plan_objects(&[range, apply_merge_patch(build_pod("whole", "0"), json!({"spec": spec}))]);
    assert_eq!(plan["nodes"][0]["cpuMilli"]["requested"], 1200);
}

#[test]
fn an_elastic_workload_is_split_between_its_tiers() {
    let build_elastic_input = |max_key: &str| {
        let spot = json!({"name": "spot", "annotations": {"node.elotl.co/instance-offerings": "spot"}});
        let source = json!({"kind": "Deployment", "name": "shop", max_key: 4});
        let spec = json!({"replicas": 6, "sourceTarget": source, "elasticUnit": [spot]});
        let type_meta = json!({"apiVersion": "autoscaling.alibabacloud.com/v1beta1", "kind": "ElasticWorkload"});
        let workload = apply_merge_patch(type_meta, json!({"metadata": {"name": "shop"}, "spec": spec}));
        serialize_list(&[build_controller("Deployment", "shop", 1, "100m"), workload])
    };
    let plan = plan_input(&[], build_elastic_input("max"));
    assert_eq!(["shop", "shop-unit-spot"].map(|tier| count_pods(&plan, "nodes", tier)), [4, 2]);
    assert!(plan["nodes"].as_array().unwrap().iter().any(|node| node["market"] == "spot"), "{plan}");
    assert!(run_plan_command(&["-f", "-"], build_elastic_input("maxx")).stderr.contains(r#"did you mean "max"?"#));
}

#[test]
fn only_opted_in_pods_are_planned_unless_all_are() {
    let input =
        apply_merge_patch(build_pod("plain", "1"), json!({"metadata": {"labels": {"elotl-luna": null}}})).to_string();
    let plan = plan_input(&[], &input);
    assert_eq!((&plan["nodes"], &plan["notOptedIn"][0]["workload"]), (&json!([]), &json!("plain")));
    assert!(run_plan_command(&["-f", "-"], &input).stdout.contains("--all"));
    assert_eq!(count_pods(&plan_input(&["--all"], &input), "nodes", "plain"), 1);
}

#[test]
fn a_denied_workload_is_unplaced_and_does_not_affect_others() {
    let input =
        format!("{}\n---\n{}", include_str!("../../../manifests/examples/rejected.yaml"), build_pod("fine", "1"));
    let plan = plan_input(&[], &input);
    assert_eq!((count_pods(&plan, "nodes", "fine"), &plan["unplaced"][1]["count"]), (1, &json!(3)));
    let reason = plan["unplaced"][1]["reason"].as_str().unwrap();
    assert!(reason.contains("topologySpreadConstraints") && reason.contains("nodeAffinity"), "{reason}");
    assert_eq!(count_pods(&plan_input(&["--set", "allowZoneSpreadWithAffinity=true"], &input), "nodes", "torn"), 3);
}

#[test]
fn the_mutation_separates_large_pods_from_small_pods() {
    let input = serialize_list(&[build_controller("Deployment", "large", 2, "3"), build_pod("small", "100m")]);
    let count_groups = |settings: &[&str]| {
        let plan = plan_input(settings, &input);
        let groups = plan["nodes"].as_array().unwrap().iter().map(|node| node["group"].to_string());
        groups.collect::<std::collections::BTreeSet<_>>().len()
    };
    assert_eq!(count_groups(&[]), 2);
    assert_eq!(count_groups(&["--set", "reuseBinSelectNodes=false"]), 3);
    assert_eq!(count_groups(&["--set", "dedicatedNodes=false"]), 1);
}

#[test]
fn a_gated_pod_gets_no_node() {
    let build_gated_pod =
        |gate: &str| apply_merge_patch(build_pod(gate, "1"), json!({"spec": {"schedulingGates": [{"name": gate}]}}));
    let plan = plan_objects(&[build_gated_pod("nodecostestimate"), build_gated_pod("quota")]);
    assert_eq!(plan["nodes"], json!([]));
    assert!(plan["unplaced"][0]["reason"].as_str().unwrap().contains("Estimated cost $"), "{plan}");
    assert!(plan["unplaced"][1]["reason"].as_str().unwrap().contains("gate quota"), "{plan}");
}

#[test]
fn an_unknown_kind_that_runs_pods_is_reported() {
    let clone_set = apply_merge_patch(
        build_controller("CloneSet", "canary", 2, "1"),
        json!({"apiVersion": "apps.kruise.io/v1alpha1"}),
    );
    let output = run_plan_command(&["-f", "-"], clone_set.to_string());
    assert!(output.exit_code == 0 && output.stderr.contains("leaves out this CloneSet"), "{}", output.stderr);
}

#[test]
fn a_pod_that_names_no_namespace_is_in_the_default_one() {
    for namespace in [json!(null), json!("")] {
        let input =
            serialize_list(&[apply_merge_patch(build_pod("a", "1"), json!({"metadata": {"namespace": namespace}}))]);
        assert_eq!(plan_input(&["--set", "namespaces=default"], &input)["notOptedIn"], json!([]));
        assert_eq!(plan_input(&["--set", "namespacesExclude=default"], &input)["nodes"], json!([]));
    }
}
