use serde_json::Value;

use super::*;
use crate::{action::ClosedNodes, disruption::node_fences::NodeFences};

fn build_patch(fences: &mut NodeFences, fixture: &TestCluster, stored: &[&str], is_busy: bool, seconds: u64) -> Value {
    let stored: ClosedNodes = stored.iter().map(|name| (name.to_string(), name.to_string())).collect();
    json!(fences.build_patch(&stored, &fixture.state, |_| is_busy, &build_now(seconds)))
}

#[test]
fn a_node_is_fenced_while_it_is_terminated_and_unfenced_if_it_stays() {
    let (mut fixture, mut fences) = (build_cluster(&[]), NodeFences::default());
    let node = fixture.put_tainted_node("n", labels::DISRUPTION_TAINT, "empty");
    fences.request_fence(&node, &build_now(0));
    assert_eq!(build_patch(&mut fences, &fixture, &[], false, 0), json!({"n": "n"}));
    assert_eq!(build_patch(&mut fences, &fixture, &["n"], true, 200), Value::Null);
    assert_eq!(build_patch(&mut fences, &fixture, &["n"], false, 240), json!({"n": null}));

    fences.request_fence(&node, &build_now(0));
    fixture.put_node("n", json!({}));
    assert_eq!(build_patch(&mut fences, &fixture, &["n"], true, 0), json!({"n": null}));
}

#[test]
fn a_new_leader_keeps_a_removed_node_fenced_until_the_scheduler_has_recovered_or_its_name_is_reused() {
    let mut fixture = build_cluster(&[]);
    let remove_another = |fixture: &TestCluster, seconds| {
        let mut fences = NodeFences::default();
        fences.request_fence(fixture.state.nodes.get("n").unwrap(), &build_now(seconds));
        build_patch(&mut fences, fixture, &["gone"], false, seconds)
    };
    fixture.put_tainted_node("n", labels::DISRUPTION_TAINT, "empty");
    assert_eq!(remove_another(&fixture, 100), json!({"n": "n"}));
    assert_eq!(remove_another(&fixture, 200), json!({"n": "n", "gone": null}));
    fixture.state.listed_at = seconds_after_start(150);
    assert_eq!(remove_another(&fixture, 200), json!({"n": "n"}), "an outage has just ended");

    assert_eq!(
        build_patch(&mut NodeFences::default(), &fixture, &["gone"], false, 9999),
        Value::Null,
        "no write at rest"
    );
    fixture.put_node("gone", json!({"metadata": {"uid": "another"}}));
    assert_eq!(build_patch(&mut NodeFences::default(), &fixture, &["gone"], false, 0), json!({"gone": null}));
}
