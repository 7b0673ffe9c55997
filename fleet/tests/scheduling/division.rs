//! Shares over a whole group, and the objects that scale or protect a divided workload.

use berth_fleet::scheduler::{DividedWorkloads, DivisionRow, divide_rows};
use itertools::Itertools;
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};

use crate::test_fleet::{TestFleet, build_deployment, build_manifest, parse_object};

fn build_divided_fleet(percentages: Value) -> TestFleet {
    let mut fleet = TestFleet::new(&[&[99], &[99]]);
    fleet.policy = json!({"spreadConstraints": {"percentageSplit": percentages}});
    fleet
}

/// Returns the spec of `manifest` on `a` and on `b`, and its warning, beside a Deployment `web` of `replicas`.
fn divide_manifest(percentage: u32, replicas: u32, manifest: Value) -> ([Value; 2], Option<String>) {
    let mut fleet = build_divided_fleet(json!({"a": percentage, "b": 100 - percentage}));
    let placement =
        fleet.apply(build_deployment("web", 1, replicas)).apply(manifest.clone()).run_cycle()["web"].placement.clone();
    let (groups, object, mut divided) = (fleet.build_groups(), parse_object(manifest), DividedWorkloads::default());
    divided.insert(&groups[0], &placement);
    let specs = ["a", "b"].map(|cluster| {
        let mut overrides = Default::default();
        divided.divide_object(&object, cluster, &mut overrides, |_| 0);
        overrides.render_manifest(&object, "hub").unwrap()["spec"].take()
    });
    (specs, divided.find_budget_warning(&object))
}

fn build_autoscaler(min: u32, max: u32) -> Value {
    let spec = json!({"minReplicas": min, "maxReplicas": max, "scaleTargetRef": {"kind": "Deployment", "name": "web"}});
    build_manifest("autoscaling/v2", "HorizontalPodAutoscaler", "web", spec)
}

#[test]
fn shares_hold_over_a_group_and_an_unrelated_change_moves_no_replica() {
    let mut fleet = build_divided_fleet(json!({"a": 70, "b": 30}));
    let build_named = |index: u32, replicas| {
        let mut deployment = build_deployment("web", 1, replicas);
        deployment["metadata"]["name"] = format!("web-{index}").into();
        deployment
    };
    (0..10).for_each(|index| _ = fleet.apply(build_named(index, 1)));
    assert_eq!(fleet.schedule_and_describe("web-0"), "Placed a=7 b=3");
    let list_counts = |fleet: &mut TestFleet| {
        fleet.run_cycle()["web-0"].placement.targets[0].workloads.values().map(|it| it.replicas).collect_vec()
    };
    let before = list_counts(&mut fleet);
    assert_eq!(fleet.apply(build_named(0, 11)).schedule_and_describe("web-0"), "Placed a=14 b=6");
    assert_eq!(list_counts(&mut fleet)[1..], before[1..]);
}

#[test]
fn an_autoscalers_range_follows_the_policys_shares() {
    let get_ranges = |percentage, replicas, min, max| {
        divide_manifest(percentage, replicas, build_autoscaler(min, max))
            .0
            .map(|it| format!("{}-{}", it["minReplicas"], it["maxReplicas"]))
    };
    assert_eq!(get_ranges(50, 4, 4, 6), ["2-3", "2-3"]);
    assert_eq!(get_ranges(70, 1, 1, 100), ["1-70", "1-30"]);

    let spec = json!({"minReplicaCount": 0, "scaleTargetRef": {"name": "web"}});
    let (specs, _) = divide_manifest(50, 2, build_manifest("keda.sh/v1alpha1", "ScaledObject", "web", spec));
    assert_eq!(specs.map(|it| json!([it["minReplicaCount"], it["maxReplicaCount"]])), [json!([0, 50]), json!([0, 50])]);
}

#[test]
fn a_disruption_budget_is_divided_if_it_is_a_count_and_selects_the_workload() {
    let divide_budget = |app: &str, field: &str, value: Value| {
        let spec = json!({field: value, "selector": {"matchLabels": {"app": app}}});
        let (specs, warning) = divide_manifest(70, 10, build_manifest("policy/v1", "PodDisruptionBudget", "web", spec));
        (json!(specs.map(|spec| spec[field].clone())), warning)
    };
    assert_eq!(divide_budget("web", "minAvailable", json!(8)), (json!([6, 2]), None));
    assert_eq!(divide_budget("web", "maxUnavailable", json!(3)), (json!([2, 1]), None));
    assert_eq!(divide_budget("web", "minAvailable", json!("80%")), (json!(["80%", "80%"]), None));
    assert_eq!(divide_budget("other", "minAvailable", json!(8)), (json!([8, 8]), None));
    let (counts, warning) = divide_budget("web", "maxUnavailable", json!(1));
    assert!(counts == json!([1, 0]) && warning.unwrap().contains("allows no eviction on b"));
}

#[test]
fn the_tiers_of_an_elastic_workload_are_divided() {
    let source = json!({"kind": "Deployment", "name": "web", "min": 2, "max": 4});
    let spec = json!({"replicas": 10, "sourceTarget": source, "elasticUnit": [{"name": "spot", "max": 20}]});
    let (specs, _) =
        divide_manifest(50, 1, build_manifest("autoscaling.alibabacloud.com/v1beta1", "ElasticWorkload", "web", spec));
    for spec in specs {
        assert_eq!(
            json!([spec["sourceTarget"]["min"], spec["sourceTarget"]["max"], spec["elasticUnit"][0]]),
            json!([1, 2, {"name": "spot", "max": 10}])
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

    #[test]
    fn each_row_and_each_column_is_within_one_of_its_share(totals in vec(0..9u32, 1..12), weights in vec(1..100u32, 1..5)) {
        let rows = totals.iter().map(|total| DivisionRow { total: *total, current: Vec::new() }).collect_vec();
        let (counts, total_weight) = (divide_rows(&rows, &weights, true), weights.iter().sum::<u32>());
        let is_close = |count: u32, total: u32, weight: u32| (count * total_weight).abs_diff(total * weight) < total_weight;
        for (column, weight) in weights.iter().enumerate() {
            prop_assert!(counts.iter().zip(&totals).all(|(row, total)| is_close(row[column], *total, *weight)));
            prop_assert!(is_close(counts.iter().map(|row| row[column]).sum(), totals.iter().sum(), *weight));
        }
        prop_assert!(counts.iter().map(|row| row.iter().sum::<u32>()).eq(totals.iter().copied()));
        let rows = totals.iter().zip(&counts).map(|(total, row)| DivisionRow { total: *total, current: row.clone() }).collect_vec();
        prop_assert_eq!(divide_rows(&rows, &weights, true), counts);
    }

    #[test]
    fn divided_autoscalers_stay_within_the_whole_range(percentage in 1..100u32, replicas in 1..20u32, min in 1..9u32, range in 0..20u32) {
        let (specs, _) = divide_manifest(percentage, replicas, build_autoscaler(min, min + range));
        let mut fleet = build_divided_fleet(json!({"a": percentage, "b": 100 - percentage}));
        let result = &fleet.apply(build_deployment("web", 1, replicas)).apply(build_autoscaler(min, min + range)).run_cycle()["web"];
        let active = specs.iter().zip(&result.placement.targets).filter(|(_, it)| it.get_replicas("Deployment/default/web") > 0);
        let sum_field = |field: &str| active.clone().map(|(spec, _)| spec[field].as_u64().unwrap() as u32).sum::<u32>();
        prop_assert_eq!((sum_field("minReplicas"), sum_field("maxReplicas")), (min.max(active.clone().count() as u32), min + range));
    }
}
