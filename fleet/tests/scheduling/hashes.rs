//! Stored hashes, and the migration of those that version 0.1.0 stored.

use berth_api::fleet::ScheduleGroup;
use berth_fleet::model::{ClusterOverrides, clear_outgrown_shapes, hash_json};
use serde_json::{Value, json};

use crate::test_fleet::{TestFleet, build_deployment, deserialize, parse_object};

const LEGACY_SHAPE: &str = "74ce9db6824dfe82";

fn get_shape(manifest: Value) -> String {
    let results = TestFleet::new(&[&[8]]).apply(manifest).run_cycle();
    results["web"].placement.targets[0].workloads["Deployment/default/web"].shape.clone()
}

#[test]
fn stored_hashes_are_sha_256_of_sorted_json() {
    assert_eq!(hash_json(json!({"b": [1, null], "a": "x"})), 0xa8d7_1f64_d3dc_772b);
    assert_eq!(get_shape(build_deployment("web", 1, 2)), "sha256:1e6eba5b706ef02e");
    assert_eq!(
        ClusterOverrides::default().compute_revision(&parse_object(build_deployment("web", 1, 2))),
        0xa9f8_858e_62a8_3257
    );
}

#[test]
fn a_shape_changes_only_with_the_fields_that_decide_fit() {
    let cases = [
        ("/spec/containers/0", "image", json!("web:2"), false),
        ("/spec/containers/0", "ports", json!([{"containerPort": 80}]), false),
        ("/spec/containers/0/resources/requests", "cpu", json!("1000m"), false),
        ("/metadata", "annotations", json!({"restartedAt": "now"}), false),
        ("/spec/containers/0", "ports", json!([{"containerPort": 80, "hostPort": 80}]), true),
        ("/spec/containers/0/resources/requests", "cpu", json!("2"), true),
        ("/metadata", "annotations", json!({"node.elotl.co/instance-offerings": "spot"}), true),
        ("/spec", "tolerations", json!([{"operator": "Exists"}]), true),
    ];
    for (parent, field, value, is_changed) in cases {
        let mut manifest = build_deployment("web", 1, 1);
        manifest["spec"]["template"].pointer_mut(parent).unwrap()[field] = value.clone();
        assert_eq!(get_shape(manifest) != get_shape(build_deployment("web", 1, 1)), is_changed, "{value}");
    }
}

#[test]
fn a_legacy_shape_is_migrated_and_relocates_no_group() {
    // The first cluster has lost its node, so a group that is rescheduled is relocated.
    for (stored_shape, expected) in [(LEGACY_SHAPE, "Placed a=2"), ("sha256:0000000000000000", "Placed b=2")] {
        let mut fleet = TestFleet::new(&[&[8], &[4]]);
        assert_eq!(fleet.apply(build_deployment("web", 1, 2)).schedule_and_describe("web"), "Placed a=2");
        let placement = fleet.advance_time(100).run_cycle().remove("web").unwrap().placement;
        fleet.members[0].nodes.clear();
        let targets = fleet.placements.values_mut().flat_map(|placement| &mut placement.targets);
        targets
            .flat_map(|target| target.workloads.values_mut())
            .for_each(|assignment| assignment.shape = stored_shape.into());

        assert_eq!(fleet.schedule_and_describe("web"), expected);
        assert_eq!(fleet.placements.values().next() == Some(&placement), stored_shape == LEGACY_SHAPE);
    }
}

#[test]
fn the_legacy_shape_of_a_group_with_insufficient_capacity_is_cleared() {
    for (reason, expected) in [("Placed", LEGACY_SHAPE), ("OutOfContact", LEGACY_SHAPE), ("Outgrown", "")] {
        let workloads = json!({"web": {"replicas": 2, "fitted": 2, "shape": LEGACY_SHAPE}});
        let mut schedule_group: ScheduleGroup = deserialize(json!({
            "conditions": [{"type": "Scheduled", "reason": reason, "lastTransitionTime": "2027-01-01T00:00:00Z"}],
            "placement": {"targets": [{"cluster": "a", "workloads": workloads}]},
        }));
        clear_outgrown_shapes(&mut schedule_group);
        assert_eq!(schedule_group.placement.targets[0].workloads["web"].shape, expected);
    }
}
