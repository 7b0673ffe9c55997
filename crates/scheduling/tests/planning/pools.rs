//! Which NodePool gets a pod's node.

use std::collections::BTreeMap;

use berth_api::{labels, node::CapacityType};
use berth_scheduling::{Pool, UnschedulableReason, explain_pools, is_contested};
use serde_json::{Value, json};

use crate::test_cluster::*;

const FAMILY: &str = "karpenter.k8s.aws/instance-family";
const CPU: &str = "karpenter.k8s.aws/instance-cpu";

fn require(key: &str, operator: &str, values: &[&str]) -> Value {
    json!({"key": key, "operator": operator, "values": values})
}

/// An on-demand pool of `families`.
fn build_spec(families: &[&str]) -> Value {
    let requirements =
        [require(FAMILY, "In", families), require(labels::KARPENTER_CAPACITY_TYPE, "In", &["on-demand"])];
    json!({"template": {"spec": {"requirements": requirements}}})
}

fn add_requirement(mut spec: Value, requirement: Value) -> Value {
    spec["template"]["spec"]["requirements"].as_array_mut().expect("the spec has requirements").push(requirement);
    spec
}

fn with_field(mut spec: Value, path: &str, value: Value) -> Value {
    *path.split('/').fold(&mut spec, |parent, field| &mut parent[field]) = value;
    spec
}

fn build_team_spec() -> Value {
    let spec = with_field(build_spec(&["m6a"]), "template/metadata/labels", json!({"team": "a"}));
    with_field(spec, "template/spec/taints", json!([{"key": "team", "value": "a", "effect": "NoSchedule"}]))
}

fn select(pod: PodBuilder, key: &str, value: &str) -> PodBuilder {
    pod.with_field("nodeSelector", json!({key: value}))
}

fn tolerate(pod: PodBuilder, key: &str) -> PodBuilder {
    pod.with_field("tolerations", json!([{"key": key, "operator": "Exists"}]))
}

/// By pool, the pod count of `batch` on new nodes.
fn count_by_pool(result: &PlanResult, batch: usize) -> Vec<(&str, u32)> {
    let mut counts = BTreeMap::new();
    for node in result.plan.new_nodes.iter().filter(|node| count_batch_pods(&node.pods, batch) > 0) {
        *counts.entry(node.node_group.get_pool_name().unwrap_or("-")).or_default() +=
            count_batch_pods(&node.pods, batch);
    }
    counts.into_iter().collect()
}

#[test]
fn pods_select_by_label_name_capacity_type_and_attribute() {
    let spot =
        json!({"template": {"spec": {"requirements": [require(labels::KARPENTER_CAPACITY_TYPE, "In", &["spot"])]}}});
    let pools = [
        ("general", with_field(build_spec(&["c6a", "r6a"]), "weight", json!(10))),
        ("arm", build_spec(&["c7g"])),
        ("spot", spot),
        ("team", build_team_spec()),
    ];
    let result = TestCluster::with_pools(&pools)
        .with_pods(3, build_small_pod("any"))
        .with_pods(3, select(build_small_pod("named"), labels::KARPENTER_NODE_POOL, "arm"))
        .with_pods(3, select(build_small_pod("spot"), labels::KARPENTER_CAPACITY_TYPE, "spot"))
        .with_pods(3, tolerate(select(build_small_pod("team"), "team", "a"), "team"))
        .with_pods(3, select(build_small_pod("family"), FAMILY, "r6a"))
        .schedule();
    let pools = [0, 1, 2, 3, 4].map(|batch| count_by_pool(&result, batch));
    assert_eq!(pools, ["general", "arm", "spot", "team", "general"].map(|pool| vec![(pool, 3)]));
    assert!(result.list_instance_types().contains(&"r6a.large"));
}

#[test]
fn every_operator_restricts_the_instance_types() {
    for (operator, values, expected) in [
        ("Gt", &["4"][..], "c6a.2xlarge"),
        ("Gte", &["4"], "c6a.xlarge"),
        ("NotIn", &["2", "4", "8"], "c6a.4xlarge"),
        ("Lte", &["2"], "c6a.large"),
        ("Exists", &[], "c6a.large"),
    ] {
        let pool = add_requirement(build_spec(&["c6a"]), require(CPU, operator, values));
        let result = TestCluster::with_pools(&[("a", pool)]).with_pods(1, build_small_pod("a")).schedule();
        assert_eq!(result.list_instance_types(), [expected], "{operator}");
    }
    for requirement in [require(CPU, "Lt", &["2"]), require(CPU, "DoesNotExist", &[])] {
        let cluster = TestCluster::with_pools(&[("a", add_requirement(build_spec(&["c6a"]), requirement))]);
        let reason = cluster.with_pods(1, build_small_pod("a")).schedule().expect_unschedulable(1);
        assert!(reason.contains("In a, no instance type on offer matches the pool's requirements"), "{reason}");
    }
}

#[test]
fn a_weight_outranks_the_price_and_equal_weights_share_one_packing() {
    let plan = |weight: i32| {
        let pools = [
            ("cheap", with_field(build_spec(&["c6a"]), "weight", json!(5))),
            ("dear", with_field(build_spec(&["r6i"]), "weight", json!(weight))),
        ];
        TestCluster::with_pools(&pools).with_pods(2, build_small_pod("any"))
    };
    assert_eq!(count_by_pool(&plan(6).schedule(), 0), [("dear", 2)]);
    assert_eq!(count_by_pool(&plan(5).schedule(), 0), [("cheap", 2)]);
    let shared =
        plan(5).with_pods(1, select(build_small_pod("pinned"), labels::KARPENTER_NODE_POOL, "dear")).schedule();
    assert_eq!(shared.list_instance_types(), ["r6i.large"]);
}

#[test]
fn pods_of_any_size_share_a_node() {
    let cluster = TestCluster::with_pools(&[("a", build_spec(&["g5"]))]);
    let result = cluster
        .with_pods(1, build_pod("gpu", "2", "8Gi").with_limit(labels::GPU, "1"))
        .with_pods(1, build_small_pod("b"))
        .schedule();
    assert_eq!(result.list_instance_types(), ["g5.xlarge"]);
}

#[test]
fn a_limit_holds_for_its_own_pool_and_the_rest_goes_to_a_lower_weight() {
    for (limits, expected) in [
        (json!({"cpu": 8}), 7),
        (json!({"memory": "16Gi"}), 7),
        (json!({"hourlyCost": "0.31"}), 7),
        (json!({"nodes": 1, "cpu": "4"}), 3),
        (json!({"cpu": 0}), 0),
    ] {
        let first = with_field(with_field(build_spec(&["c6a"]), "weight", json!(9)), "limits", limits.clone());
        let pod = build_pod("a", "1", "1Gi");
        let cluster = TestCluster::with_pools(&[("first", first.clone()), ("second", build_spec(&["m6a"]))]);
        let result = cluster.with_pods(20, pod.clone()).schedule();
        let in_first =
            count_by_pool(&result, 0).iter().find(|(pool, _)| *pool == "first").map_or(0, |(_, count)| *count);
        assert!(
            (expected.max(1) - 1..=expected).contains(&in_first) && result.plan.unschedulable.is_empty(),
            "{limits}: {in_first}"
        );

        let alone = TestCluster::with_pools(&[("first", first)]).with_pods(20, pod).schedule();
        assert!(alone.expect_unschedulable(20 - in_first).ends_with("of the NodePool first"), "{limits}");
        assert_eq!(alone.apply_plan().schedule().plan.new_nodes, [], "{limits}");
    }
}

#[test]
fn a_pod_chooses_the_value_of_a_custom_label_and_spreads_over_it() {
    let open = add_requirement(build_spec(&["c6a"]), require("team", "Exists", &[]));
    let cluster = TestCluster::with_pools(&[("a", add_requirement(open, require("slot", "In", &["1", "2", "3"])))]);
    let list_values = |result: PlanResult, key: &str| {
        let mut values: Vec<_> =
            result.plan.new_nodes.iter().map(|node| node.pool.as_ref().unwrap().labels[key].clone()).collect();
        values.sort();
        values
    };
    let teams = ["x", "y"]
        .iter()
        .fold(cluster.clone(), |it, team| it.with_pods(1, select(build_small_pod(team), "team", team)));
    assert_eq!(list_values(teams.schedule(), "team"), ["x", "y"]);
    assert_eq!(
        list_values(cluster.with_pods(6, build_small_pod("a").with_spread("slot")).schedule(), "slot"),
        ["1", "2", "3"]
    );
}

#[test]
fn spreads_span_capacity_types_pools_and_instance_attributes() {
    let both = json!({"template": {"spec": {"requirements": [require(FAMILY, "In", &["c6a", "m6a"])]}}});
    let spread = |key| {
        TestCluster::with_pools(&[("a", both.clone())]).with_pods(4, build_small_pod("a").with_spread(key)).schedule()
    };
    let capacity_types: Vec<_> =
        spread(labels::KARPENTER_CAPACITY_TYPE).plan.new_nodes.iter().map(|node| node.capacity_type).collect();
    assert!(capacity_types.contains(&CapacityType::Spot) && capacity_types.contains(&CapacityType::OnDemand));
    assert_eq!(spread(FAMILY).list_instance_types(), ["c6a.large", "m6a.large"]);

    let one_zone =
        with_field(add_requirement(build_spec(&["c6a"]), require(labels::ZONE, "In", &ZONES[..1])), "weight", json!(9));
    let cluster = TestCluster::with_pools(&[("first", one_zone), ("second", build_spec(&["m6a"]))]);
    let result = cluster.with_pods(6, build_small_pod("a").with_spread(labels::ZONE)).schedule();
    assert_eq!((count_by_pool(&result, 0), result.count_pods_by_zone(0)), (vec![("first", 2), ("second", 4)], [2; 3]));
}

#[test]
fn min_values_keeps_that_many_families_in_each_launch() {
    let mut spec = add_requirement(build_spec(&["c6a", "m6a", "r6a"]), require(CPU, "Lte", &["4"]));
    spec["template"]["spec"]["requirements"][0]["minValues"] = json!(3);
    let cluster = TestCluster::with_pools(&[("a", spec)]);
    let result = cluster.clone().with_pods(10, build_pod("a", "100m", "3Gi")).schedule();
    assert_eq!(result.plan.unschedulable, []);
    for node in &result.plan.new_nodes {
        let indexes = node.alternative_type_indices.iter().chain([&node.instance_type_index]);
        let types: Vec<_> = indexes.map(|index| &cluster.catalog.types[*index]).collect();
        assert!(["c6a", "m6a", "r6a"].iter().all(|family| types.iter().any(|it| it.family() == *family)));
        assert!(types.iter().all(|it| it.allocatable.memory() >= node.requested.memory()));
    }
    assert!(cluster.with_pods(1, build_pod("a", "1", "12Gi")).schedule().expect_unschedulable(1).contains("minValues"));
}

#[test]
fn a_static_pool_keeps_its_replicas_and_launches_nothing_for_pods() {
    let cluster = TestCluster::with_pools(&[("fixed", with_field(build_spec(&["c6a"]), "replicas", json!(3)))]);
    let result = cluster.with_pods(5, build_pod("a", "1500m", "1Gi")).schedule();
    assert_eq!((result.list_instance_types(), result.count_pods_by_zone(0)), (vec!["c6a.large"; 3], [1; 3]));
    assert!(result.expect_unschedulable(2).contains("fixed number of nodes"));
    assert_eq!(result.apply_plan().schedule().plan.new_nodes, []);
}

#[test]
fn only_a_labelled_pod_falls_back_to_the_default_pool() {
    let mut labelled = build_small_pod("labelled");
    labelled.0["metadata"]["labels"]["elotl-luna"] = json!("true");
    let cluster = TestCluster::with_pools(&[("team", build_team_spec())]);
    let result = cluster.with_pods(1, labelled).with_pods(2, build_small_pod("other")).schedule();
    assert_eq!(count_by_pool(&result, 0), [("-", 1)]);
    assert!(result.expect_unschedulable(2).ends_with("In team, it does not tolerate the taint team=a:NoSchedule"));
}

#[test]
fn a_daemon_set_counts_only_in_the_pools_that_it_runs_in() {
    let daemon = tolerate(select(build_pod("agent", "1500m", "64Mi"), "team", "a"), "team");
    let cluster = TestCluster::with_pools(&[("plain", build_spec(&["m6a"])), ("team", build_team_spec())])
        .with_daemon_set(daemon);
    let result = cluster
        .with_pods(1, build_pod("a", "1", "1Gi"))
        .with_pods(1, tolerate(select(build_pod("b", "1", "1Gi"), "team", "a"), "team"))
        .schedule();
    assert_eq!(result.list_instance_types(), ["m6a.large", "m6a.xlarge"]);
}

#[test]
fn each_pool_is_explained_with_every_change_that_it_needs() {
    let small = add_requirement(build_team_spec(), require(CPU, "Lte", &["2"]));
    let cluster = TestCluster::with_pools(&[
        ("full", with_field(build_spec(&["c6a"]), "limits", json!({"cpu": 2}))),
        ("team", small),
    ]);
    let pod = cluster.admit(&build_pod("a", "3", "1Gi"));
    let reasons = explain_pools(&cluster.snapshot, &pod, &cluster.catalog, &cluster.settings, &Default::default());
    let fixes: Vec<_> = reasons.into_iter().map(|(_, reason)| reason.unwrap().get_remediation()).collect();
    let expected = [
        "raise limits.cpu of the NodePool full, or run fewer pods",
        "for the NodePool team: tolerate team=a:NoSchedule; and lower the requests, or allow larger types or disks",
    ];
    assert_eq!(fixes, expected);
}

#[test]
fn exactly_one_of_berth_and_karpenter_launches_for_a_pod() {
    let mut cluster = TestCluster::with_pools(&[("web", build_spec(&["c6a"]))]);
    let build_competitor = |spec: Value| Pool::as_competitor("theirs", &from_json(spec));
    assert!(build_competitor(with_field(build_spec(&["m6a"]), "limits", json!({"cpu": 0}))).is_none());
    let pools = cluster.snapshot.pools.as_ref().clone().with_competitors(build_competitor(build_spec(&["m6a", "g5"])));
    cluster.snapshot.pools = pools.clone().into();

    let (plain, gpu) = (build_small_pod("a"), build_small_pod("a").with_limit(labels::GPU, "1"));
    let claimed = select(plain.clone(), labels::TENANCY, "pool");
    for (pod, needs_claim, is_berths) in [
        (plain.clone(), true, false),
        (gpu, false, false),
        (claimed, false, true),
        (select(plain, FAMILY, "c6a"), false, true),
    ] {
        let build_catalog = || cluster.catalog.clone();
        assert_eq!(is_contested(&cluster.admit(&pod), pools.clone(), build_catalog, &cluster.settings), needs_claim);
        let reasons = cluster.clone().with_pods(1, pod).schedule().list_unschedulable();
        let expected = (!is_berths).then(|| (1, UnschedulableReason::Karpenter("theirs".into())));
        assert_eq!(reasons.get(&0), expected.as_ref());
    }
}

#[test]
fn a_change_of_the_template_or_a_violated_requirement_is_drift() {
    let build_pool = |spec: Value| Pool::new("a", &from_json(spec)).unwrap();
    let result = TestCluster::with_pools(&[("a", build_spec(&["c6a"]))]).with_pods(1, build_small_pod("a")).schedule();
    let node_labels = result.apply_plan().snapshot.nodes[0].labels.clone();
    for (spec, expected) in [
        (with_field(build_spec(&["c6a", "m6a"]), "limits", json!({"cpu": 1})), false),
        (build_spec(&["m6a"]), true),
        (add_requirement(build_spec(&["c6a"]), require("team", "Exists", &[])), true),
        (with_field(build_spec(&["c6a"]), "template/metadata/labels", json!({"a": "b"})), true),
    ] {
        assert_eq!(build_pool(spec.clone()).has_drifted(&node_labels), expected, "{spec}");
    }
}

#[test]
fn max_replicas_per_node_holds_on_new_and_existing_nodes() {
    let cluster =
        TestCluster::with_pools(&[("a", with_field(build_spec(&["c6a"]), "maxReplicasPerNode", json!("25%")))]);
    let result = cluster.with_pods(8, build_small_pod("a")).schedule();
    assert_eq!(Vec::from_iter(result.plan.new_nodes.iter().map(|node| count_batch_pods(&node.pods, 0))), [2; 4]);
    let grown = result.apply_plan().with_pods(8, build_small_pod("a")).schedule();
    assert_eq!(Vec::from_iter(grown.plan.assignments.iter().map(|it| count_batch_pods(&it.pods, 0))), [2; 4]);
}
