//! Outages: undelivered groups, failover and failback.

use serde_json::{Value, json};

use crate::test_fleet::{TestFleet, build_deployment, build_manifest, compile_policy};

/// Returns a fleet that prefers `a` to `b`, with the other fields of `policy`.
fn build_ordered_fleet(mut policy: Value) -> TestFleet {
    let order = json!([{"key": "kubernetes.io/metadata.name", "operator": "In", "values": ["a", "b"]}]);
    policy["orderedClusterSelector"] = json!({"matchExpressions": order});
    let mut fleet = TestFleet::new(&[&[8], &[8]]);
    fleet.policy = policy;
    fleet
}

#[test]
fn a_group_that_was_never_delivered_does_not_wait() {
    let weighted = json!({"spreadConstraints": {"percentageSplit": {"a": 50, "b": 50}}});
    for policy in [json!({}), json!({"spreadConstraints": {}}), weighted] {
        let mut fleet = build_ordered_fleet(policy);
        fleet.is_delivery_paused = true;
        assert!(fleet.apply(build_deployment("early", 1, 4)).schedule_and_describe("early").starts_with("Placed a="));
        assert_eq!(fleet.set_unreachable(0, true).schedule_and_describe("early"), "Placed b=4");
        assert_eq!(fleet.apply(build_deployment("late", 1, 4)).schedule_and_describe("late"), "Placed b=4");
    }
}

#[test]
fn failover_follows_its_delay_and_needs_capacity() {
    let mut fleet = build_ordered_fleet(json!({"failover": {"afterSeconds": 60}}));
    fleet.apply(build_deployment("web", 1, 4)).run_cycle();
    assert_eq!(fleet.set_unreachable(0, true).advance_time(59).schedule_and_describe("web"), "OutOfContact a=4");
    fleet.members[1].nodes = vec![3];
    let message = fleet.advance_time(1).run_cycle()["web"].format_message();
    assert!(message.contains("keeps its replicas (a)") && message.contains("b: insufficient capacity"), "{message}");
    fleet.members[1].nodes = vec![4];
    assert_eq!(fleet.schedule_and_describe("web"), "Placed b=4");
    assert_eq!(fleet.set_unreachable(0, false).advance_time(3600).schedule_and_describe("web"), "Placed b=4");
}

#[test]
fn a_divided_group_fails_over_and_regains_its_shares() {
    let mut fleet =
        build_ordered_fleet(json!({"failover": {}, "spreadConstraints": {"percentageSplit": {"a": 75, "b": 25}}}));
    fleet.apply(build_deployment("web", 1, 4)).run_cycle();
    assert_eq!(fleet.set_unreachable(0, true).advance_time(299).schedule_and_describe("web"), "OutOfContact a=3 b=1");
    for _ in 0..2 {
        assert_eq!(fleet.advance_time(1).schedule_and_describe("web"), "Placed b=4");
    }
    assert_eq!(fleet.set_unreachable(0, false).schedule_and_describe("web"), "Placed a=3 b=1");
}

#[test]
fn a_group_that_may_have_volumes_neither_fails_over_nor_returns() {
    for (api_version, kind, status) in
        [("v1", "PersistentVolumeClaim", "Placed"), ("a.example/v1", "Database", "Unverified")]
    {
        let mut fleet = build_ordered_fleet(json!({"failover": {}, "failback": {}}));
        fleet.apply(build_deployment("web", 1, 2)).apply(build_manifest(api_version, kind, "web", json!({})));
        assert_eq!(fleet.set_unreachable(0, true).schedule_and_describe("web"), format!("{status} b=2"));
        assert_eq!(
            fleet.set_unreachable(0, false).advance_time(3600).schedule_and_describe("web"),
            format!("{status} b=2")
        );
        assert_eq!(fleet.set_unreachable(1, true).advance_time(3600).schedule_and_describe("web"), "OutOfContact b=2");
    }
}

#[test]
fn groups_return_one_at_a_time_once_the_preferred_cluster_is_stable() {
    let mut fleet = build_ordered_fleet(json!({"failback": {"afterSeconds": 120}}));
    fleet.set_unreachable(0, true).apply(build_deployment("p", 1, 2)).apply(build_deployment("q", 1, 2)).run_cycle();
    let list_clusters = |fleet: &mut TestFleet| {
        String::from_iter(fleet.run_cycle().values().filter_map(|result| result.placement.get_single_cluster()))
    };
    assert_eq!(list_clusters(fleet.set_unreachable(0, false).advance_time(119)), "bb");
    assert_eq!(list_clusters(fleet.advance_time(1)), "ab");
    fleet.relocating.insert("p".into());
    assert_eq!(list_clusters(fleet.advance_time(3600)), "ab");
    fleet.relocating.clear();
    assert_eq!(list_clusters(&mut fleet), "aa");

    assert_eq!(compile_policy(json!({"failback": {}})).unwrap_err().field, "spec.failback");
}
