//! The shortcuts that make a cycle fast change no choice.

use std::sync::Arc;

use berth_api::price::Price;
use berth_fleet::scheduler::CoveringCost;
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use serde_json::json;

use crate::test_fleet::{TestFleet, build_deployment};

#[test]
fn a_waiting_group_is_tried_again_only_when_it_or_a_candidate_changes() {
    let mut fleet = TestFleet::new(&[&[1], &[1], &[1]]);
    fleet.policy = json!({"clusterSelector": {"matchExpressions": [{"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": ["c"]}]}});
    let mut members = fleet.apply(build_deployment("web", 2, 1)).take_snapshots();
    let first = fleet.run_cycle_on(&members).remove("web").unwrap();
    members[2] = fleet.take_snapshots().remove(2);
    assert!(Arc::ptr_eq(&first.filter_reasons, &fleet.advance_time(999).run_cycle_on(&members)["web"].filter_reasons));

    members[1] = fleet.take_snapshots().remove(1);
    let retried = fleet.run_cycle_on(&members).remove("web").unwrap();
    assert!(!Arc::ptr_eq(&first.filter_reasons, &retried.filter_reasons));
    assert_eq!(retried.format_message(), first.format_message());

    fleet.members[1].nodes = vec![2];
    members[1] = fleet.take_snapshots().remove(1);
    assert_eq!(fleet.run_cycle_on(&members)["web"].placement.get_single_cluster(), Some("b"));

    // Neither an edit nor the end of a reservation changes a snapshot.
    assert!(!fleet.apply(build_deployment("next", 3, 1)).run_cycle_on(&members)["next"].status.is_complete());
    assert!(!fleet.apply(build_deployment("next", 2, 1)).run_cycle_on(&members)["next"].status.is_complete());
    assert!(fleet.advance_time(90).run_cycle_on(&members)["next"].status.is_complete());
    assert!(!fleet.apply(build_deployment("edited", 3, 1)).run_cycle_on(&members)["edited"].status.is_complete());
    assert!(fleet.apply(build_deployment("edited", 1, 1)).run_cycle_on(&members)["edited"].status.is_complete());
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

    #[test]
    fn the_bounds_select_the_same_clusters_as_an_exhaustive_search(
        members in vec((vec(1..9u32, 0..3), 80..120u32, any::<bool>(), prop::option::of(4..80u32), 1..6u32), 2..6),
        groups in vec(vec((0..6u32, 0..7u32, 1..6u32), 1..4), 5..20),
    ) {
        let mut fleet = TestFleet::new(&Vec::from_iter(members.iter().map(|member| &member.0[..])));
        for (member, (_, percentage, is_dedicated, cpu, dollars)) in fleet.members.iter_mut().zip(&members) {
            let settings = json!({"dedicatedNodes": is_dedicated, "limits": {"cpu": cpu, "hourlyCost": dollars}});
            member.enable_autoscaler(f64::from(*percentage) / 100.0, settings);
        }
        for (group, deployments) in groups.iter().enumerate() {
            for (index, (cpu, memory, replicas)) in deployments.iter().enumerate() {
                let mut deployment = build_deployment(&group.to_string(), 1, *replicas);
                deployment["metadata"]["name"] = format!("{group}-{index}").into();
                deployment["spec"]["template"]["spec"]["containers"][0]["resources"]["requests"] =
                    json!({"cpu": format!("{}m", 250 << cpu), "memory": format!("{}Mi", 256 << memory)});
                fleet.apply(deployment);
            }
        }
        fleet.run_cycle();
        let bounded = std::mem::take(&mut fleet.placements);
        fleet.options.is_exhaustive = true;
        fleet.run_cycle();
        prop_assert_eq!(bounded, fleet.placements);
    }

    #[test]
    fn a_covering_cost_is_the_optimum_or_a_lower_bound(items in vec((1..50u64, 1..12u64), 1..5), amounts in vec(0..3000usize, 1..9)) {
        let mut optima = vec![0];
        for amount in 1..3000usize {
            optima.push(items.iter().map(|(price, size)| price + optima[amount.saturating_sub(*size as usize)]).min().unwrap());
        }
        let mut cost = CoveringCost::new(items.iter().map(|(price, size)| (Price::from_micros(*price), *size)));
        for amount in amounts {
            let bound = cost.compute_lower_bound(amount as u64).micros();
            prop_assert!(bound == optima[amount] || amount > 500 && bound < optima[amount]);
        }
    }
}
