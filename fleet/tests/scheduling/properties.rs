use berth_fleet::{
    model::FieldPath,
    scheduler::{ScheduleStatus, divide_replicas},
};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};

use crate::test_fleet::{
    TestFleet, build_deployment, build_manifest, compile_policy, count_replicas_by_cluster, parse_object,
};

fn arbitrary_value() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        "[a1]{0,2}".prop_map(Value::from)
    ];
    leaf.prop_recursive(4, 24, 3, |inner| {
        let fields = vec(("a|spec|template|metadata|labels|ports|replicas", inner.clone()), 0..3);
        prop_oneof![vec(inner, 0..3).prop_map(Value::from), fields.prop_map(Value::from_iter)]
    })
}

fn arbitrary_path() -> impl Strategy<Value = String> {
    let well_formed = r"(a|spec|metadata)(\.(a|spec|labels|annotations|ports)|\[[0-2]\]|\['é\.a'\]){0,4}";
    prop_oneof![well_formed, r#"(a|é|\.|\[|\]|'|"|0|-| |99999999999999999999){0,9}"#, ".{0,20}"]
}

/// The nodes of each cluster, whether groups may be split, and whether they are spread.
type FleetSpec = (Vec<Vec<u32>>, bool, bool);

fn arbitrary_fleet() -> impl Strategy<Value = FleetSpec> {
    (vec(vec(1..9u32, 0..4), 1..5), any::<bool>(), prop::bool::weighted(0.3))
}

fn build_fleet((members, may_split, is_spread): FleetSpec) -> TestFleet {
    let mut fleet = TestFleet::new(&Vec::from_iter(members.iter().map(Vec::as_slice)));
    fleet.options.multi_cluster_capacity = may_split;
    fleet.policy = if is_spread { json!({"spreadConstraints": {}}) } else { json!({}) };
    fleet
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 500, rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

    #[test]
    fn an_override_sets_its_value_or_fails_and_never_panics(text in arbitrary_path(), mut root in arbitrary_value(), new in arbitrary_value()) {
        let overrides = json!([{"fieldPath": text, "value": {"staticValue": new}}]);
        let resource = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "web", "override": overrides});
        let mut fleet = TestFleet::new(&[]);
        fleet.policy = json!({"spreadConstraints": {"overrides": [{"topologyValue": "a", "resources": [resource]}]}});
        let web = build_manifest("apps/v1", "Deployment", "web", root.clone());
        if compile_policy(fleet.policy.clone()).is_ok() {
            let (groups, web) = (fleet.apply(web.clone()).build_groups(), parse_object(web));
            if let Ok(rendered) = groups[0].constraints.get_overrides(&web, Some("a")).render_manifest(&web, "hub") {
                prop_assert_eq!(&rendered["metadata"]["name"], "web");
                prop_assert_eq!(&rendered["metadata"]["labels"]["berth.dev/hub"], "hub");
            }
        }
        if let Ok(path) = text.parse::<FieldPath>() && path.set_value(&mut root, &json!([new])).is_ok() {
            prop_assert_eq!(path.get_or_insert(&mut root).cloned(), Ok(json!([new])));
        }
    }

    #[test]
    fn replica_counts_sum_to_the_total_and_are_within_one_of_their_quota(total in prop_oneof![0..50u32, any::<u32>()], weights in vec(0..101u32, 1..8)) {
        let (counts, total_weight) = (divide_replicas(total, &weights), weights.iter().map(|weight| u64::from(*weight)).sum::<u64>());
        prop_assert_eq!(counts.iter().sum::<u32>(), total);
        for (count, weight) in counts.into_iter().zip(weights).filter(|_| total_weight > 0) {
            prop_assert!((u64::from(count) * total_weight).abs_diff(u64::from(total) * u64::from(weight)) < total_weight);
        }
    }

    #[test]
    fn a_burst_overcommits_no_cluster_and_a_second_cycle_is_idempotent(spec in arbitrary_fleet(), deployments in vec((1..5u32, 1..7u32), 1..8)) {
        let mut fleet = build_fleet(spec);
        for (index, (cpu, replicas)) in deployments.iter().enumerate() {
            fleet.apply(build_deployment(&index.to_string(), *cpu, *replicas));
        }
        let results = fleet.run_cycle();
        for (member, name) in fleet.members.iter().zip('a'..) {
            let list_pod_cpus = |(result, (cpu, _)): (_, &(u32, u32))| vec![*cpu; count_replicas_by_cluster(result).get(&*name.to_string()).map_or(0, |count| *count as usize)];
            let mut pods = Vec::from_iter(results.values().zip(&deployments).flat_map(list_pod_cpus));
            pods.sort_unstable_by(|a, b| b.cmp(a));
            prop_assert!(can_pack(&pods, &mut member.nodes.clone()), "{pods:?} on {:?}", member.nodes);
        }
        for (team, second_result) in fleet.run_cycle() {
            prop_assert!(results[&team].status == ScheduleStatus::Waiting || second_result.placement == results[&team].placement);
        }
    }

    #[test]
    fn no_replica_is_lost_and_an_unreachable_cluster_keeps_its_replicas(spec in arbitrary_fleet(), steps in vec((1..4u32, 0..14u32, 0..8usize, 0..120i64), 1..8)) {
        let mut fleet = build_fleet(spec);
        let mut previous = std::collections::BTreeMap::new();
        for (cpu, replicas, unreachable, seconds) in steps {
            fleet.members.iter_mut().enumerate().for_each(|(index, member)| member.is_unreachable = index == unreachable);
            let result = &fleet.advance_time(seconds).apply(build_deployment("web", cpu, replicas)).run_cycle()["web"];
            let (current, unreachable) = (count_replicas_by_cluster(result), char::from(b'a' + unreachable as u8).to_string());
            prop_assert!(previous.is_empty() || !current.is_empty());
            prop_assert_eq!(previous.get(&unreachable), current.get(&*unreachable));
            if result.status.allows_propagation() {
                let (placed, retained) = (current.values().sum::<u32>(), current.get(&*unreachable).copied());
                let has_no_other_target = retained.is_some() && current.len() == 1;
                prop_assert!(has_no_other_target || placed == replicas.max(retained.unwrap_or(0)), "{current:?} of {replicas}");
            }
            previous = current.into_iter().map(|(cluster, replicas)| (cluster.to_owned(), replicas)).collect();
        }
    }
}

/// Whether `pods` fit on nodes with `free` CPUs, by exhaustive search.
fn can_pack(pods: &[u32], free: &mut [u32]) -> bool {
    let Some((pod, remaining_pods)) = pods.split_first() else { return true };
    (0..free.len()).any(|index| {
        let Some(remaining_cpu) = free[index].checked_sub(*pod) else { return false };
        free[index] = remaining_cpu;
        let fits = can_pack(remaining_pods, free);
        free[index] += pod;
        fits
    })
}
