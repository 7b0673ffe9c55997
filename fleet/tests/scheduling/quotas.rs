//! What a member would admit: its ResourceQuotas, its LimitRanges and the namespaces for which it has joined.

use serde_json::{Value, json};

use crate::test_fleet::{TestFleet, build_deployment, build_manifest};

fn build_restricted_fleet(kind: &str, spec: Value) -> TestFleet {
    let mut fleet = TestFleet::new(&[&[8]]);
    fleet.members[0].restrictions.push(build_manifest("v1", kind, "team", spec));
    fleet
}

#[test]
fn a_quota_counts_reservations_and_a_groups_own_pods_once() {
    let mut fleet = build_restricted_fleet("ResourceQuota", json!({"hard": {"requests.cpu": "4", "services": "0"}}));
    fleet.apply(build_deployment("p", 1, 3)).apply(build_deployment("q", 1, 2));
    assert_eq!(fleet.schedule_and_describe("p"), "Placed a=3");
    let message = fleet.run_cycle()["q"].format_message();
    assert!(
        message.ends_with("a: the pods would exceed requests.cpu=4 of the ResourceQuota default/team"),
        "{message}"
    );

    fleet.members[0].add_pods("p", 1, 3, Some(0));
    fleet.members[0].restrictions[0]["status"] = json!({"used": {"requests.cpu": "3"}});
    assert_eq!(fleet.schedule_and_describe("q"), "Waiting");
    assert_eq!(fleet.apply(build_deployment("p", 2, 2)).schedule_and_describe("p"), "Placed a=2");
    fleet.members[0].pods.clear();
    fleet.members[0].add_pods("p", 2, 2, Some(0));
    fleet.members[0].restrictions[0]["status"] = json!({"used": {"requests.cpu": "4"}});
    assert_eq!(fleet.advance_time(90).apply(build_deployment("p", 2, 3)).schedule_and_describe("p"), "Outgrown a=3");
}

#[test]
fn a_quota_applies_by_resource_and_scope() {
    for (spec, expected) in [
        (json!({"hard": {"pods": "1"}}), "Waiting"),
        (json!({"hard": {"pods": "1"}, "scopes": ["BestEffort"]}), "Placed a=2"),
        (json!({"hard": {"count/pods": "1"}, "scopes": ["NotTerminating"]}), "Waiting"),
        (json!({"hard": {"limits.cpu": "99"}}), "Waiting"),
        (json!({"hard": {"cpu": "2", "requests.nvidia.com/gpu": "0"}}), "Placed a=2"),
    ] {
        let mut fleet = build_restricted_fleet("ResourceQuota", spec.clone());
        assert_eq!(fleet.apply(build_deployment("web", 1, 2)).schedule_and_describe("web"), expected, "{spec}");
    }
}

#[test]
fn a_limit_range_adds_requests_and_rejects_pods() {
    let mut unspecified = build_deployment("web", 1, 3);
    unspecified["spec"]["template"]["spec"]["containers"][0]["resources"] = json!({});
    for (limits, manifest, expected) in [
        (json!({"defaultRequest": {"cpu": "2"}}), unspecified.clone(), "the group is placed"),
        (json!({"defaultRequest": {"cpu": "3"}}), unspecified, "insufficient capacity for the pods of [cpu=3]"),
        (json!({"max": {"cpu": "1"}}), build_deployment("web", 2, 1), "by its Container max of cpu=1"),
        (json!({"min": {"cpu": "2"}}), build_deployment("web", 1, 1), "by its Container min of cpu=2"),
        (json!({"default": {"cpu": "1"}}), build_deployment("web", 2, 1), "by its Container default of cpu=1"),
    ] {
        let mut item = limits;
        item["type"] = "Container".into();
        let message =
            build_restricted_fleet("LimitRange", json!({"limits": [item]})).apply(manifest).run_cycle()["web"]
                .format_message();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_namespaced_member_gets_only_groups_within_its_namespaces() {
    let mut fleet = TestFleet::new(&[&[8]]);
    fleet.members[0].namespaces = Some(["shop".into()].into());
    assert!(
        fleet.apply(build_deployment("web", 1, 1)).run_cycle()["web"]
            .format_message()
            .contains("joined only for some namespaces")
    );
    fleet.members[0].namespaces = Some(["default".into()].into());
    assert_eq!(fleet.schedule_and_describe("web"), "Placed a=1");
}
