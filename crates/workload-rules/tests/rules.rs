//! The built-in rules, and the expressions and errors of users' rules.

// Clippy exempts only the test functions themselves, not their helpers.
#![allow(clippy::unwrap_used)]

use std::sync::Arc;

use berth_workload_rules::{Health, PodSetIndex, Rule, RuleError, RuleSet};
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};

fn find_rule(group: &str, kind: &str) -> Arc<Rule> {
    RuleSet::default().find_rule(group, kind).unwrap().clone().unwrap()
}

fn compile_rule(pod_set: Value) -> Result<Rule, RuleError> {
    Rule::new(&serde_json::from_value(json!({"group": "a.example", "kinds": ["A"], "podSets": [pod_set]})).unwrap())
}

fn build_template() -> Value {
    json!({"metadata": {"labels": {"app": "a"}}, "spec": {"containers": [{"name": "main"}]}})
}

/// Returns the pod sets as in `head=1 worker=4`, or `unknown`.
fn describe_pods(rule: &Rule, spec: Value) -> String {
    let Some(workload) = rule.read_workload(&json!({"metadata": {"name": "a"}, "spec": spec})).unwrap() else {
        return "unknown".into();
    };
    let replicas = workload.replicas.unwrap_or(1);
    Vec::from_iter(workload.pod_sets.iter().map(|it| format!("{}={}", it.name, it.count * replicas))).join(" ")
}

#[test]
fn built_in_rules_count_pods_as_their_operators_do() {
    let template = build_template();
    let ray = json!({"headGroupSpec": {"template": template}, "workerGroupSpecs": [
        {"groupName": "a", "replicas": 3, "numOfHosts": 4, "template": template},
        {"groupName": "b", "minReplicas": 2, "template": template},
        {"groupName": "c", "replicas": 9, "maxReplicas": 5, "template": template},
        {"groupName": "d", "replicas": 9, "suspend": true, "template": template},
    ]});
    let ray_pods = "head=1 worker-a=12 worker-b=2 worker-c=5 worker-d=0";
    let job = |parallelism: u32, completions: u32| json!({"spec": {"parallelism": parallelism, "completions": completions, "template": template}});
    let jobs = json!([{"name": "a", "replicas": 3, "template": job(4, 2)}, {"name": "b", "template": job(2, 8)}]);
    let replica_specs = json!({"Master": {"template": template}, "Worker": {"replicas": 4, "template": template}});
    let mpi = json!({"Launcher": {"template": template}, "Worker": {"template": template}});
    let spark =
        json!({"driver": {}, "executor": {"instances": 2}, "dynamicAllocation": {"enabled": true, "minExecutors": 5}});
    let trainer = json!({"numNodes": 4, "resourcesPerNode": {"limits": {"cpu": "1"}}});
    let with_leader = json!({"size": 4, "leaderTemplate": template, "workerTemplate": template});
    let without_leader = json!({"size": 4, "workerTemplate": template});
    for (kind, spec, expected) in [
        ("ray.io/RayCluster", ray.clone(), ray_pods),
        ("ray.io/RayService", json!({"rayClusterConfig": ray}), ray_pods),
        ("ray.io/RayJob", json!({"rayClusterSpec": ray}), &format!("{ray_pods} submitter=1")),
        ("ray.io/RayJob", json!({"rayClusterSpec": ray, "submissionMode": "HTTPMode"}), ray_pods),
        ("sparkoperator.k8s.io/SparkApplication", spark.clone(), "driver=1 executor=5"),
        ("sparkoperator.k8s.io/ScheduledSparkApplication", json!({"template": spark}), "driver=1 executor=5"),
        ("kubeflow.org/PyTorchJob", json!({"pytorchReplicaSpecs": replica_specs}), "master=1 worker=4"),
        (
            "kubeflow.org/TFJob",
            json!({"tfReplicaSpecs": replica_specs, "runPolicy": {"suspend": true}}),
            "master=0 worker=0",
        ),
        ("kubeflow.org/MPIJob", json!({"mpiReplicaSpecs": mpi}), "launcher=1 worker=0"),
        ("trainer.kubeflow.org/TrainJob", json!({"trainer": trainer}), "node=4"),
        ("trainer.kubeflow.org/TrainJob", json!({"runtimeRef": {"name": "torch"}}), "unknown"),
        ("jobset.x-k8s.io/JobSet", json!({"replicatedJobs": jobs}), "a=6 b=2"),
        (
            "leaderworkerset.x-k8s.io/LeaderWorkerSet",
            json!({"replicas": 2, "leaderWorkerTemplate": with_leader}),
            "leader=2 worker=6",
        ),
        ("leaderworkerset.x-k8s.io/LeaderWorkerSet", json!({"leaderWorkerTemplate": without_leader}), "worker=4"),
        ("argoproj.io/Rollout", json!({"replicas": 7, "template": template}), "=7"),
        ("argoproj.io/Rollout", json!({"workloadRef": {"name": "a"}}), "unknown"),
        ("cert-manager.io/Certificate", json!({}), ""),
    ] {
        let (group, name) = kind.split_once('/').unwrap();
        assert_eq!(describe_pods(&find_rule(group, name), spec), expected, "{kind}");
    }
}

#[test]
fn a_spark_pod_requests_its_heap_and_its_overhead() {
    let rule = find_rule("sparkoperator.k8s.io", "SparkApplication");
    let gpu = json!({"name": "nvidia.com/gpu", "quantity": 2});
    for (spec, expected) in [
        (
            json!({"type": "Scala", "executor": {"memory": "512m"}}),
            json!({"requests": {"cpu": "1"}, "limits": {"memory": "896Mi"}}),
        ),
        (
            json!({"type": "Java", "executor": {"memory": "8g", "cores": 4, "gpu": gpu}}),
            json!({"requests": {"cpu": "4"}, "limits": {"memory": "9011Mi", "nvidia.com/gpu": "2"}}),
        ),
        (
            json!({
                "type": "Python", "executor": {"coreRequest": "500m"},
                "sparkConf": {"spark.executor.memory": "10g", "spark.executor.pyspark.memory": "100"},
            }),
            json!({"requests": {"cpu": "500m"}, "limits": {"memory": "14436Mi"}}),
        ),
    ] {
        let workload = rule.read_workload(&json!({"spec": spec})).unwrap().unwrap();
        assert_eq!(workload.pod_sets[0].template["spec"]["containers"][0]["resources"], expected);
    }
}

#[test]
fn only_an_autoscaling_ray_cluster_owns_its_replicas() {
    for (is_autoscaling, expected) in [(true, json!([3, null])), (false, json!([]))] {
        let workers = json!([{"groupName": "a", "replicas": 3, "template": build_template()}]);
        let manifest = json!({"spec": {"enableInTreeAutoscaling": is_autoscaling, "workerGroupSpecs": workers}});
        let workload = find_rule("ray.io", "RayCluster").read_workload(&manifest).unwrap().unwrap();
        let values = workload.pod_sets[0].autoscaled_locations.iter().map(|it| it.get_value(&manifest).clone());
        assert_eq!(Value::from_iter(values), expected);
    }
}

#[test]
fn health_follows_each_operators_status() {
    let with_condition = |name: &str| json!({"conditions": [{"type": name, "status": "True"}]});
    for (kind, status, expected) in [
        ("ray.io/RayCluster", json!(null), Health::NotReady),
        ("ray.io/RayCluster", json!({"state": "ready", "desiredWorkerReplicas": 2}), Health::NotReady),
        (
            "ray.io/RayCluster",
            json!({"state": "ready", "desiredWorkerReplicas": 2, "readyWorkerReplicas": 2}),
            Health::Ready,
        ),
        ("ray.io/RayJob", json!({"jobDeploymentStatus": "Complete", "jobStatus": "FAILED"}), Health::Failed),
        (
            "sparkoperator.k8s.io/SparkApplication",
            json!({"applicationState": {"state": "COMPLETED"}}),
            Health::Succeeded,
        ),
        ("kubeflow.org/PyTorchJob", with_condition("Created"), Health::NotReady),
        ("kubeflow.org/PyTorchJob", with_condition("Running"), Health::Ready),
        ("kubeflow.org/PyTorchJob", with_condition("Failed"), Health::Failed),
        ("jobset.x-k8s.io/JobSet", with_condition("Completed"), Health::Succeeded),
        ("leaderworkerset.x-k8s.io/LeaderWorkerSet", json!({"readyReplicas": 1, "updatedReplicas": 1}), Health::Ready),
        ("argoproj.io/Rollout", json!({"phase": "Degraded"}), Health::Failed),
        ("argoproj.io/Rollout", with_condition("Completed"), Health::NotReady),
        ("monitoring.coreos.com/ServiceMonitor", json!(null), Health::Unknown),
    ] {
        let (group, name) = kind.split_once('/').unwrap();
        assert_eq!(find_rule(group, name).compute_health(&json!({"status": status})), expected, "{kind} {status}");
    }
}

#[test]
fn an_invalid_rule_or_object_names_the_cause() {
    let get_error = |field: &str, text: &str| {
        let mut pod_set = json!({"template": "spec.template"});
        pod_set[field] = text.into();
        compile_rule(pod_set).unwrap_err().to_string()
    };
    assert!(get_error("count", "replicas").starts_with("spec.podSets[0].count: unexpected \"replicas\""));
    assert_eq!(get_error("count", "min(1"), "spec.podSets[0].count: expected \")\"");
    assert_eq!(get_error("template", "1 + 1"), "spec.podSets[0].template: expected a path, such as spec.template");
    assert!(get_error("count", &"(".repeat(100_000)).ends_with("more than 256 tokens"));

    let rule = compile_rule(json!({"name": "'a'", "template": "spec.template", "count": "spec.size"})).unwrap();
    let read_error = |spec: Value| rule.read_workload(&json!({"spec": spec})).unwrap_err().to_string();
    assert_eq!(read_error(json!({"size": -1, "template": build_template()})), "pod set \"a\": \"-1\" is negative");
    assert_eq!(read_error(json!({})), "pod set \"a\": the pod template is missing, or has no spec.containers");
}

#[test]
fn a_pod_belongs_to_the_first_pod_set_that_selects_it() {
    let parse_labels = |labels: Value| serde_json::from_value(labels).unwrap();
    let mut index = PodSetIndex::default();
    index.insert("shop", &parse_labels(json!({"name": "a", "index": "0"})), "leader");
    index.insert("shop", &parse_labels(json!({"name": "a"})), "worker");
    index.insert("shop", &parse_labels(json!({})), "none");
    let find = |namespace, labels| index.find_entry(namespace, &parse_labels(labels)).copied();
    assert_eq!(find("shop", json!({"name": "a", "index": "0"})), Some("leader"));
    assert_eq!(find("shop", json!({"name": "a", "index": "1"})), Some("worker"));
    assert_eq!((find("shop", json!({"name": "b"})), find("other", json!({"name": "a"}))), (None, None));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

    #[test]
    fn an_expression_is_evaluated_or_rejected_by_name(text in r#"(spec|item|\.size|\.|\[|\]|\(|\)|min|sum|,|'|é|1|0\.5|99999999999999999999|\?\?|\?|:|\*|-|>=|!| ){0,8}"#) {
        let manifest = json!({"spec": {"size": 2, "template": build_template()}});
        match compile_rule(json!({"template": "spec.template", "count": text})) {
            Ok(rule) => prop_assert!(rule.read_workload(&manifest).map_or_else(|error| error.context.starts_with("pod set"), |it| it.is_some())),
            Err(error) => prop_assert_eq!(error.context, "spec.podSets[0].count"),
        }
    }

    #[test]
    fn arithmetic_has_the_usual_precedence(a in 0..50u32, b in 0..50u32, c in 0..50u32) {
        let rule = compile_rule(json!({"template": "spec.template", "count": "spec.none ?? spec.a + spec.b * spec.c - 1"})).unwrap();
        let spec = json!({"a": a, "b": b.to_string(), "c": c, "template": build_template()});
        prop_assert_eq!(describe_pods(&rule, spec), format!("={}", (a + b * c).saturating_sub(1)));
    }
}
