//! The workloads of operators, by built-in rules and by the input's WorkloadRules.

use serde_json::{Value, json};

use crate::{apply_merge_patch, build_pod, build_template, count_pods, plan_objects, run_plan_command, serialize_list};

fn build_object(api_version: &str, kind: &str, spec: Value) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "a"}, "spec": spec})
}

#[test]
fn built_in_rules_give_the_pods_of_operators() {
    let workers = json!([{"groupName": "cpu", "replicas": 3, "template": build_template("ray", "1")}]);
    let ray = json!({"headGroupSpec": {"template": build_template("ray", "1")}, "workerGroupSpecs": workers});
    let executor = json!({"instances": 5, "cores": 4, "memory": "8g", "labels": {"elotl-luna": "true"}});
    let target = json!({"apiVersion": "argoproj.io/v1alpha1", "kind": "Rollout", "name": "a"});
    let plan = plan_objects(&[
        build_object("ray.io/v1", "RayCluster", ray),
        build_object("sparkoperator.k8s.io/v1beta2", "SparkApplication", json!({"executor": executor})),
        build_object("argoproj.io/v1alpha1", "Rollout", json!({"template": build_template("web", "1")})),
        build_object(
            "autoscaling/v2",
            "HorizontalPodAutoscaler",
            json!({"minReplicas": 7, "maxReplicas": 9, "scaleTargetRef": target}),
        ),
    ]);
    assert_eq!(
        ["a/head", "a/worker-cpu", "a/executor", "a"].map(|name| count_pods(&plan, "nodes", name)),
        [1, 3, 5, 7]
    );
}

#[test]
fn a_rule_in_the_input_applies_wherever_it_appears() {
    let database = build_object("a.example/v1", "Database", json!({"size": 2, "pod": build_template("db", "1")}));
    let build_rule = |count: &str| {
        let pod_sets = json!([{"template": "spec.pod", "count": count}]);
        let spec = json!({"group": "a.example", "kinds": ["Database"], "lifecycle": "Batch", "podSets": pod_sets});
        build_object("berth.dev/v1alpha1", "WorkloadRule", spec)
    };
    assert_eq!(count_pods(&plan_objects(&[database.clone(), build_rule("spec.size + 1")]), "nodes", "a"), 3);
    let output = run_plan_command(&["-f", "-"], serialize_list(&[database, build_rule("spec.size +")]));
    assert!(
        output.exit_code == 2 && output.stderr.contains("spec.podSets[0].count: the expression is incomplete"),
        "{}",
        output.stderr
    );
}

#[test]
fn the_pods_and_jobs_that_an_operator_has_created_count_once() {
    let labels = json!({"jobset.sigs.k8s.io/jobset-name": "a", "jobset.sigs.k8s.io/replicatedjob-name": "workers"});
    let job_spec = json!({"parallelism": 3, "template": build_template("train", "1")});
    let build_metadata = |kind: &str| json!({"uid": kind, "ownerReferences": [{"apiVersion": "v1", "kind": kind, "name": "a", "uid": "1", "controller": true}]});
    let job_set = build_object(
        "jobset.x-k8s.io/v1alpha2",
        "JobSet",
        json!({"replicatedJobs": [{"name": "workers", "template": {"spec": job_spec}}]}),
    );
    let job_patch =
        json!({"metadata": build_metadata("JobSet"), "spec": {"template": {"metadata": {"labels": labels}}}});
    let pod = apply_merge_patch(build_pod("train", "1"), json!({"metadata": {"labels": labels}}));
    let plan = plan_objects(&[
        apply_merge_patch(pod, json!({"metadata": build_metadata("Job")})),
        apply_merge_patch(build_object("batch/v1", "Job", job_spec), job_patch),
        apply_merge_patch(job_set, json!({"metadata": {"uid": "1"}})),
    ]);
    assert_eq!(["a/workers", "a"].map(|name| count_pods(&plan, "nodes", name)), [3, 0]);
}

#[test]
fn a_misspelt_field_of_a_template_is_reported_with_its_line() {
    let input = "apiVersion: argoproj.io/v1alpha1\nkind: Rollout\nmetadata: {name: a}\nspec:\n  template:\n    spec:\n      containers:\n      - name: a\n        resource: {}\n";
    let output = run_plan_command(&["-f", "-"], input);
    assert!(
        output.exit_code == 2 && output.stderr.contains(":9") && output.stderr.contains("resources"),
        "{}",
        output.stderr
    );
}
