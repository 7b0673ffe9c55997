//! The instance types and capacity types that a plan selects.

use serde_json::{Value, json};

use crate::{apply_merge_patch, build_controller, plan_input, plan_objects, serialize_list};

fn list_node_values<'a>(plan: &'a Value, field: &str) -> Vec<&'a str> {
    plan["nodes"].as_array().unwrap().iter().map(|node| node[field].as_str().unwrap()).collect()
}

#[test]
fn spot_pods_of_different_sizes_cost_less_than_on_demand_ones() {
    let get_cost = |offerings: Option<&str>| {
        let metadata = json!({"annotations": {"node.elotl.co/instance-offerings": offerings}});
        let build = |index| {
            let deployment = build_controller("Deployment", &format!("s{index}"), 2, &format!("{}m", 100 + 10 * index));
            apply_merge_patch(deployment, json!({"spec": {"template": {"metadata": metadata}}}))
        };
        plan_objects(&Vec::from_iter((0..10).map(build)))["hourlyCost"].as_f64().unwrap()
    };
    assert!(get_cost(Some("spot,on-demand")) < get_cost(None));
}

#[test]
fn not_in_holds_on_karpenters_labels() {
    let plan_excluding = |key, value| {
        let terms = json!([{"matchExpressions": [{"key": key, "operator": "NotIn", "values": [value]}]}]);
        let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
        let patch = json!({"spec": {"template": {"spec": {"affinity": {"nodeAffinity": required}}}}});
        plan_objects(&[apply_merge_patch(build_controller("Deployment", "web", 1, "1500m"), patch)])
    };
    for (family, expects_c6a) in [("m5", true), ("c6a", false)] {
        let plan = plan_excluding("karpenter.k8s.aws/instance-family", family);
        assert_eq!(list_node_values(&plan, "instanceType")[0].starts_with("c6a."), expects_c6a, "{plan}");
    }
    assert_eq!(list_node_values(&plan_excluding("karpenter.sh/capacity-type", "spot"), "market"), ["on-demand"]);
    assert_eq!(plan_excluding("karpenter.sh/capacity-type", "on-demand")["nodes"], json!([]));
}

#[test]
fn the_a1_family_is_not_planned() {
    let plan = plan_input(
        &["--set", "nodeArchitecture=arm64"],
        serialize_list(&[build_controller("Deployment", "web", 12, "2")]),
    );
    let types = list_node_values(&plan, "instanceType");
    assert!(!types.is_empty() && types.iter().all(|name| !name.starts_with("a1.")), "{types:?}");
}
