//! NodePools in the input of `berth plan`.

use berth_e2e::manifests::{apply_merge_patch, get_example};
use serde_json::{Value, json};

use super::{build_controller, plan_input, plan_objects, run_plan_command, serialize_list};

fn build_pool(api_version: &str, name: &str, requirements: Value) -> Value {
    let spec = json!({"template": {"spec": {"requirements": requirements}}});
    json!({"apiVersion": api_version, "kind": "NodePool", "metadata": {"name": name}, "spec": spec})
}

fn build_unlabelled_workload(name: &str, node_selector: Value) -> Value {
    let template = json!({"metadata": {"labels": {"elotl-luna": null}}, "spec": {"nodeSelector": node_selector}});
    apply_merge_patch(build_controller("Deployment", name, 1, "1"), json!({"spec": {"template": template}}))
}

fn list_pool_names(plan: &Value) -> Vec<&str> {
    plan["nodes"].as_array().unwrap().iter().map(|node| node["nodePool"].as_str().unwrap()).collect()
}

#[test]
fn without_pools_every_node_is_in_the_default_pool() {
    assert_eq!(list_pool_names(&plan_objects(&[build_controller("Deployment", "web", 1, "1")])), ["default"]);
}

#[test]
fn both_kinds_of_pool_give_the_same_plan_with_the_label_that_a_pod_selects() {
    let [own, karpenters] = ["berth.dev/v1alpha1", "karpenter.sh/v1"].map(|api_version| {
        let pool = build_pool(api_version, "teams", json!([{"key": "team", "operator": "Exists"}]));
        plan_input(&["--all"], serialize_list(&[pool, build_unlabelled_workload("web", json!({"team": "red"}))]))
    });
    assert_eq!((list_pool_names(&own), &own["nodes"][0]["labels"]), (vec!["teams"], &json!({"team": "red"})));
    assert_eq!(own, karpenters);
}

#[test]
fn the_example_gives_each_pod_its_pool_or_the_reason_of_each_pool() {
    let workloads = serialize_list(&[
        build_unlabelled_workload("proxy", json!({"kubernetes.io/arch": "arm64"})),
        build_unlabelled_workload("intruder", json!({"team": "payments"})),
    ]);
    let input = format!("{}\n---\n{workloads}", get_example("node-pools").unwrap());
    let plan = plan_input(&["--all"], &input);
    assert_eq!(list_pool_names(&plan), ["arm64"]);
    let reason = plan["unplaced"][0]["reason"].as_str().unwrap();
    assert!(reason.contains("payments") && reason.contains("taint"), "{reason}");
    assert!(run_plan_command(&["--all", "-f", "-"], &input).stdout.trim_start().starts_with("POOL"));
}

#[test]
fn an_invalid_pool_is_an_error_and_with_validate_warn_costs_only_itself() {
    let invalid = build_pool("berth.dev/v1alpha1", "invalid", json!([{"key": "a", "operator": "Gt", "values": ["x"]}]));
    let valid = build_pool("berth.dev/v1alpha1", "valid", json!([]));
    let input = serialize_list(&[invalid, valid, build_unlabelled_workload("web", json!({}))]);
    assert_eq!(list_pool_names(&plan_input(&["--all", "--validate=warn"], &input)), ["valid"]);
    let output = run_plan_command(&["--all", "-f", "-"], &input);
    assert!(output.exit_code == 2 && output.stderr.contains("spec.template.spec.requirements[0]"), "{}", output.stderr);
}

#[test]
fn a_misspelt_kind_of_pool_is_an_error() {
    let pool = apply_merge_patch(build_pool("berth.dev/v1alpha1", "web", json!([])), json!({"kind": "Nodepool"}));
    let stderr = run_plan_command(&["-f", "-"], pool.to_string()).stderr;
    assert!(stderr.contains(r#"did you mean "NodePool"?"#), "{stderr}");
}
