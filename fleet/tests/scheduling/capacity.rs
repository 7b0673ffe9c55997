use std::time::Duration;

use serde_json::json;

use crate::test_fleet::{TestFleet, build_deployment, build_manifest};

/// Returns a fleet in which `web` runs two 1-CPU pods on `a`, which has 4 CPUs. `b` has 8 CPUs and no pods.
fn build_running_fleet() -> TestFleet {
    let mut fleet = TestFleet::new(&[&[4]]);
    assert_eq!(fleet.apply(build_deployment("web", 1, 2)).schedule_and_describe("web"), "Placed a=2");
    fleet.members[0].add_pods("web", 1, 2, Some(0));
    fleet.members.extend(TestFleet::new(&[&[8]]).members);
    assert_eq!(fleet.run_cycle()["web"].placement.reserved_until, None);
    fleet
}

#[test]
fn fit_is_per_node_and_an_unscheduled_group_has_a_filter_reason_for_each_cluster() {
    let mut fleet = TestFleet::new(&[&[3, 3, 3, 3], &[4]]);
    assert_eq!(fleet.apply(build_deployment("wide", 4, 1)).schedule_and_describe("wide"), "Placed b=1");
    fleet.members.extend(TestFleet::new(&[&[99], &[99]]).members);
    fleet.members[2].is_unreachable = true;
    fleet.policy = json!({"clusterSelector": {"matchExpressions": [{"key": "slow", "operator": "DoesNotExist"}]}});
    fleet.members[3].labels.insert("slow".into(), "yes".into());
    let message = fleet.apply(build_deployment("pairs", 2, 5)).run_cycle()["pairs"].format_message();
    let no_capacity = "insufficient capacity for the pods of [cpu=2], and the cluster runs no berth to add nodes";
    let other_reasons = "c: the cluster is unreachable; d: not selected by the group's policy or annotation";
    assert_eq!(
        message,
        format!("no cluster is available for the group; a: {no_capacity}; b: {no_capacity}; {other_reasons}")
    );
}

#[test]
fn existing_capacity_is_preferred_to_the_cheapest_scale_up_within_limits() {
    let mut fleet = TestFleet::new(&[&[], &[], &[], &[1]]);
    fleet.members[0].enable_autoscaler(1.0, json!({}));
    fleet.members[1].enable_autoscaler(0.5, json!({"limits": {"cpu": 4}}));
    fleet.members[2].enable_autoscaler(0.8, json!({}));
    assert_eq!(fleet.apply(build_deployment("free", 1, 1)).schedule_and_describe("free"), "Placed d=1");
    assert_eq!(fleet.apply(build_deployment("cheap", 3, 1)).schedule_and_describe("cheap"), "Placed b=1");
    assert_eq!(
        fleet.apply(build_deployment("next", 3, 1)).schedule_and_describe("next"),
        "Placed c=1",
        "a reservation counts against limits"
    );
}

#[test]
fn a_burst_fills_the_cheapest_clusters_first_and_exceeds_no_limit() {
    let mut fleet = TestFleet::new(&[&[][..]; 20]);
    for (index, member) in fleet.members.iter_mut().enumerate() {
        member.enable_autoscaler(2.0 - index as f64 / 20.0, json!({"limits": {"nodes": 10}}));
    }
    (0..201).for_each(|index| _ = fleet.apply(build_deployment(&format!("{index:03}"), 3, 1)));
    let results = Vec::from_iter(fleet.run_cycle().into_values());
    for (batch, cluster) in results.chunks(10).zip(('a'..='t').rev()) {
        assert!(
            batch.iter().all(|result| result.placement.get_single_cluster() == Some(&cluster.to_string())),
            "{cluster}"
        );
    }
    assert_eq!(results[200].format_message().matches("a node for it would pass limits.nodes").count(), 20);
}

#[test]
fn scale_up_counts_existing_capacity_and_only_compatible_instance_types() {
    let mut fleet = TestFleet::new(&[&[], &[6]]);
    fleet.members[0].enable_autoscaler(0.5, json!({}));
    fleet.members[1].enable_autoscaler(1.0, json!({}));
    assert_eq!(fleet.apply(build_deployment("partial-fit", 3, 3)).schedule_and_describe("partial-fit"), "Placed b=3");

    let mut get_failure_message = |team: &str, cpu, annotations| {
        let mut deployment = build_deployment(team, cpu, 1);
        deployment["spec"]["template"]["metadata"]["annotations"] = annotations;
        fleet.apply(deployment).run_cycle()[team].format_message()
    };
    let message = get_failure_message("cost-capped", 7, json!({"node.elotl.co/instance-max-cost": "0.01"}));
    assert!(message.contains("costs $0.153 an hour") && message.contains("costs $0.306 an hour"), "{message}");
    let message =
        get_failure_message("family-restricted", 7, json!({"node.elotl.co/instance-family-inclusions": "m5"}));
    assert!(message.contains("no instance type on offer matches"), "{message}");
    let message = get_failure_message("huge", 999, json!({}));
    assert!(message.contains("no allowed instance type has that much room"), "{message}");
}

#[test]
fn the_first_ordered_cluster_with_capacity_is_selected() {
    let mut fleet = TestFleet::new(&[&[9], &[2], &[4]]);
    let order = json!([{"key": "kubernetes.io/metadata.name", "operator": "In", "values": ["b", "c", "a"]}]);
    fleet.policy = json!({"orderedClusterSelector": {"matchExpressions": order}});
    let placements =
        ["p", "q", "r", "s"].map(|team| fleet.apply(build_deployment(team, 2, 1)).schedule_and_describe(team));
    assert_eq!(placements, ["Placed b=1", "Placed c=1", "Placed c=1", "Placed a=1"]);
}

#[test]
fn a_reservation_lasts_until_its_ttl_and_no_pod_counts_twice() {
    let mut fleet = TestFleet::new(&[&[4]]);
    fleet.apply(build_deployment("first", 1, 3)).run_cycle();
    assert_eq!(
        fleet.apply(build_deployment("second", 2, 1)).advance_time(89).schedule_and_describe("second"),
        "Waiting"
    );
    fleet.members[0].add_pods("first", 1, 1, Some(0));
    fleet.members[0].add_pods("first", 1, 1, None);
    assert_eq!(fleet.apply(build_deployment("small", 1, 1)).schedule_and_describe("small"), "Placed a=1");
    fleet.members[0].pods.pop();
    assert_eq!(fleet.advance_time(100).schedule_and_describe("second"), "Placed a=1");

    let mut fleet = TestFleet::new(&[&[4]]);
    fleet.options.reservation_ttl = Duration::ZERO;
    assert_eq!(fleet.apply(build_deployment("first", 4, 1)).run_cycle()["first"].placement.reserved_until, None);
    assert_eq!(fleet.apply(build_deployment("second", 4, 1)).schedule_and_describe("second"), "Placed a=1");
}

#[test]
fn pod_anti_affinity_is_simulated_on_all_nodes() {
    let mut fleet = TestFleet::new(&[&[9, 9], &[1, 1, 1]]);
    let mut deployment = build_deployment("exclusive", 1, 3);
    let term = json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "exclusive"}}});
    deployment["spec"]["template"]["spec"]["affinity"] =
        json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
    assert_eq!(fleet.apply(deployment).schedule_and_describe("exclusive"), "Placed b=3");
}

#[test]
fn pending_pods_of_other_workloads_consume_capacity() {
    let mut fleet = TestFleet::new(&[&[4]]);
    fleet.members[0].add_pods("foreign", 1, 3, None);
    assert_eq!(fleet.apply(build_deployment("web", 2, 1)).schedule_and_describe("web"), "Waiting");
}

#[test]
fn a_scale_out_beyond_capacity_is_deferred_during_a_reservation() {
    let mut fleet = TestFleet::new(&[&[4]]);
    fleet.apply(build_deployment("web", 1, 2)).run_cycle();
    fleet.members.extend(TestFleet::new(&[&[8]]).members);
    assert_eq!(
        fleet.apply(build_deployment("web", 1, 4)).schedule_and_describe("web"),
        "Placed a=4",
        "its own reservation does not block it"
    );
    assert_eq!(fleet.apply(build_deployment("web", 1, 6)).schedule_and_describe("web"), "Reserved a=4");
    assert_eq!(fleet.advance_time(90).schedule_and_describe("web"), "Placed b=6");
}

#[test]
fn a_group_is_relocated_only_if_necessary_and_permitted() {
    assert_eq!(build_running_fleet().apply(build_deployment("web", 1, 4)).schedule_and_describe("web"), "Placed a=4");
    assert_eq!(
        build_running_fleet().apply(build_deployment("web", 2, 2)).schedule_and_describe("web"),
        "Placed a=2",
        "larger pods replace its own"
    );
    assert_eq!(build_running_fleet().apply(build_deployment("web", 3, 2)).schedule_and_describe("web"), "Placed b=2");
    assert_eq!(build_running_fleet().apply(build_deployment("web", 1, 9)).schedule_and_describe("web"), "Outgrown a=9");

    let mut fleet = build_running_fleet();
    fleet.members[0].enable_autoscaler(1.0, json!({}));
    assert_eq!(fleet.apply(build_deployment("web", 1, 6)).schedule_and_describe("web"), "Placed a=6");

    let mut fleet = build_running_fleet();
    fleet.options.skip_capacity_relocate = true;
    assert_eq!(fleet.apply(build_deployment("web", 1, 6)).schedule_and_describe("web"), "Outgrown a=6");
    fleet.policy = json!({"clusterSelector": {"matchLabels": {"kubernetes.io/metadata.name": "b"}}});
    assert_eq!(fleet.schedule_and_describe("web"), "Placed b=6");
    fleet.policy = json!({"clusterSelector": {"matchLabels": {"kubernetes.io/metadata.name": "z"}}});
    assert_eq!(fleet.schedule_and_describe("web"), "Misplaced b=6");
}

#[test]
fn a_group_whose_node_is_deleted_is_relocated_after_the_pending_timeout() {
    let mut fleet = build_running_fleet();
    (fleet.members[0].nodes, fleet.members[0].pods) = Default::default();
    fleet.members[0].add_pods("web", 1, 2, None);
    assert_eq!(fleet.advance_time(59).schedule_and_describe("web"), "Placed a=2");
    assert_eq!(fleet.advance_time(1).schedule_and_describe("web"), "Placed b=2");
}

#[test]
fn volumes_and_an_unreachable_cluster_block_relocation() {
    let mut fleet = build_running_fleet();
    fleet.apply(build_manifest("v1", "PersistentVolumeClaim", "web", json!({})));
    fleet.options.multi_cluster_capacity = true;
    assert_eq!(fleet.apply(build_deployment("web", 1, 6)).schedule_and_describe("web"), "HasVolumes a=6");
    fleet.policy = json!({"clusterSelector": {"matchLabels": {"kubernetes.io/metadata.name": "b"}}});
    assert_eq!(fleet.schedule_and_describe("web"), "HasVolumes a=6");

    let mut fleet = build_running_fleet();
    fleet.members[0].is_unreachable = true;
    assert_eq!(
        fleet.apply(build_deployment("web", 1, 6)).advance_time(3600).schedule_and_describe("web"),
        "OutOfContact a=2"
    );
}

#[test]
fn a_group_that_fits_on_no_cluster_is_split_and_later_merged() {
    let mut fleet = build_running_fleet();
    fleet.options.multi_cluster_capacity = true;
    assert_eq!(fleet.apply(build_deployment("web", 1, 11)).schedule_and_describe("web"), "Split a=4 b=7");
    assert_eq!(
        fleet.advance_time(90).apply(build_deployment("web", 1, 12)).schedule_and_describe("web"),
        "Split a=4 b=8"
    );
    assert_eq!(
        fleet.advance_time(90).apply(build_deployment("web", 1, 13)).schedule_and_describe("web"),
        "Outgrown a=4 b=9"
    );
    assert_eq!(fleet.apply(build_deployment("web", 1, 3)).schedule_and_describe("web"), "Placed a=3");
}

#[test]
fn multi_cluster_capacity_places_only_the_additional_replicas_of_an_unreachable_cluster() {
    let mut fleet = build_running_fleet();
    (fleet.options.multi_cluster_capacity, fleet.members[0].is_unreachable) = (true, true);
    assert_eq!(fleet.schedule_and_describe("web"), "OutOfContact a=2");
    assert_eq!(fleet.apply(build_deployment("web", 1, 7)).schedule_and_describe("web"), "OutOfContact a=2 b=5");
    assert_eq!(
        fleet.advance_time(90).apply(build_deployment("web", 1, 8)).schedule_and_describe("web"),
        "OutOfContact a=2 b=6"
    );
}
