use serde_json::{Value, json};

use crate::test_fleet::{TestFleet, build_deployment, build_manifest};

fn build_spread_fleet(members: &[&[u32]], constraints: Value) -> TestFleet {
    let mut fleet = TestFleet::new(members);
    fleet.policy = json!({"spreadConstraints": constraints});
    fleet
}

#[test]
fn percentages_lose_no_replica() {
    let mut fleet = build_spread_fleet(&[&[9], &[9], &[9]], json!({"percentageSplit": {"a": 70, "b": 30, "c": 0}}));
    assert_eq!(fleet.apply(build_deployment("web", 1, 5)).schedule_and_describe("web"), "Placed a=4 b=1");
    assert_eq!(fleet.apply(build_deployment("large", 1, 12)).schedule_and_describe("large"), "Waiting");
}

#[test]
fn each_domain_gets_one_cluster_that_has_capacity() {
    let mut fleet = build_spread_fleet(&[&[1], &[9], &[9], &[9]], json!({"topologyKey": "region"}));
    for (member, region) in fleet.members.iter_mut().zip(["east", "east", "west"]) {
        member.labels.insert("region".into(), region.into());
    }
    assert_eq!(fleet.apply(build_deployment("web", 1, 6)).schedule_and_describe("web"), "Placed b=3 c=3");
}

#[test]
fn a_full_domain_is_excluded_from_an_even_division_and_makes_a_duplication_partial() {
    let members: [&[u32]; 3] = [&[9], &[1], &[9]];
    assert_eq!(
        build_spread_fleet(&members, json!({})).apply(build_deployment("web", 1, 6)).schedule_and_describe("web"),
        "Placed a=3 c=3"
    );
    let mut fleet = build_spread_fleet(&members, json!({"spreadMode": "Duplicate"}));
    assert_eq!(fleet.apply(build_deployment("web", 1, 6)).schedule_and_describe("web"), "Partial a=6 c=6");
}

#[test]
fn an_unreachable_cluster_keeps_its_replicas_and_only_additional_ones_are_placed() {
    let mut fleet = build_spread_fleet(&[&[20], &[20]], json!({}));
    assert_eq!(fleet.apply(build_deployment("web", 1, 10)).schedule_and_describe("web"), "Placed a=5 b=5");
    fleet.members[0].is_unreachable = true;
    assert_eq!(fleet.apply(build_deployment("web", 1, 20)).schedule_and_describe("web"), "OutOfContact a=5 b=15");
    fleet.members[0].is_unreachable = false;
    assert_eq!(fleet.schedule_and_describe("web"), "Placed a=10 b=10");
}

#[test]
fn replicas_blocked_by_an_unreachable_cluster_are_placed_on_a_new_member() {
    let mut fleet = build_spread_fleet(&[&[20]], json!({}));
    fleet.apply(build_deployment("web", 1, 5)).run_cycle();
    fleet.members[0].is_unreachable = true;
    assert_eq!(fleet.apply(build_deployment("web", 1, 10)).schedule_and_describe("web"), "OutOfContact a=5");
    fleet.members.extend(TestFleet::new(&[&[20]]).members);
    assert_eq!(fleet.schedule_and_describe("web"), "OutOfContact a=5 b=5");
}

#[test]
fn a_new_cluster_takes_no_replicas_from_a_group_with_volumes() {
    for (has_claim, expected) in [(false, "Placed a=2 b=2"), (true, "Placed a=4")] {
        let mut fleet = build_spread_fleet(&[&[9]], json!({}));
        fleet.apply(build_manifest(
            "v1",
            if has_claim { "PersistentVolumeClaim" } else { "ConfigMap" },
            "web",
            json!({}),
        ));
        fleet.apply(build_deployment("web", 1, 4)).run_cycle();
        fleet.members.extend(TestFleet::new(&[&[9]]).members);
        assert_eq!(fleet.schedule_and_describe("web"), expected);
    }
}

#[test]
fn annotations_take_precedence_over_policies_and_capacity() {
    let mut fleet = TestFleet::new(&[&[9], &[1], &[9]]);
    let mut schedule_and_describe = |key: &str, value: &str| {
        let mut web = build_deployment("web", 1, 3);
        web["metadata"]["annotations"] = json!({format!("nova.elotl.co/{key}"): value});
        fleet.advance_time(100).apply(web).schedule_and_describe("web")
    };
    assert_eq!(schedule_and_describe("cluster", "z"), "Waiting");
    assert_eq!(schedule_and_describe("cluster", "b"), "Outgrown b=3");
    assert_eq!(schedule_and_describe("cluster", "c"), "Placed c=3");
    assert_eq!(schedule_and_describe("cluster", "z"), "Misplaced c=3");
    assert_eq!(schedule_and_describe("spread-onto", "a, c"), "Placed a=2 c=1");
    assert_eq!(schedule_and_describe("spread-onto", "a,c::Twice"), "Invalid a=2 c=1");
    assert_eq!(schedule_and_describe("spread-onto", "a,c::Duplicate"), "Placed a=3 c=3");
}
