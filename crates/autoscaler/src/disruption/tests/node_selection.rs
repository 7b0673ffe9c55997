//! Which nodes are candidates for removal.

use berth_api::node_pool::BudgetReason;

use super::*;
use crate::disruption::budgets::Budgets;

#[test]
fn only_a_node_that_has_long_been_empty_is_removed_and_each_zone_may_keep_one() {
    for (is_zone_spread, expected) in [(false, 3), (true, 1)] {
        let mut fixture = TestCluster::new(|settings| settings.aws.bin_packing_zone_spread = is_zone_spread);
        for (name, zone) in [("a1", "a"), ("a2", "a"), ("b1", "b"), ("used", "c"), ("nominated", "c")] {
            fixture.put_node(name, json!({"metadata": {"labels": {labels::ZONE: zone}}}));
        }
        fixture.put_node("foreign", json!({"metadata": {"finalizers": null}}));
        let kept = json!({"cluster-autoscaler.kubernetes.io/scale-down-disabled": "true"});
        fixture.put_node("marked", json!({"metadata": {"annotations": kept, "labels": {labels::ZONE: "c"}}}));
        fixture.put_running_pod("web-0", "used", json!({}));
        fixture.put_pending_pod("web-1", json!({"status": {"nominatedNodeName": "nominated"}}));
        assert_eq!(
            [290, 310].map(|seconds| candidates::find_empty_nodes(&fixture.state, &build_now(seconds)).len()),
            [0, expected]
        );
    }
}

#[test]
fn repair_stops_when_many_nodes_fail_and_failures_count_against_the_budget() {
    let mut fixture = TestCluster::new(|_| {});
    for name in 0..30 {
        fixture.put_node(&name.to_string(), json!({}));
        fixture.put_running_pod(&format!("web-{name}"), &name.to_string(), json!({}));
    }
    for (failed, repaired, allowed_count) in [(0, 0, 3), (2, 2, 1), (6, 6, 0), (7, 0, 0)] {
        (0..failed).for_each(|name| drop(fixture.put_node(&name.to_string(), build_not_ready_patch())));
        assert_eq!(candidates::find_unhealthy_nodes(&fixture.state, &build_now(60)).count(), 0);
        assert_eq!(
            candidates::find_unhealthy_nodes(&fixture.state, &build_now(1000)).count(),
            repaired,
            "{failed} failed"
        );
        assert_eq!(
            Budgets::new(&fixture.state, |_| false, &build_now(0)).count_remaining(None, BudgetReason::Drifted),
            allowed_count,
            "{failed} failed"
        );
    }
    fixture.remove_pod("web-0");
    fixture.put_running_pod("web-1", "1", json!({"metadata": {"deletionTimestamp": seconds_after_start(0)}}));
    assert_eq!(
        candidates::find_unhealthy_nodes(&fixture.state, &build_now(1000)).count(),
        2,
        "these have no pod left to lose"
    );
}

#[test]
fn a_node_is_replaced_when_the_pod_of_a_daemon_set_does_not_fit() {
    use k8s_openapi::api::apps::v1::DaemonSet;
    let term = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n"]}]});
    let affinity =
        json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}});
    for (cpu, owner, seconds, expected) in [
        ("2", "agent", 60, Some("it has too little cpu left for DaemonSet default/agent")),
        ("2", "agent", 0, None),
        ("1", "agent", 60, None),
        ("2", "forged", 60, None),
        ("50", "agent", 60, None),
    ] {
        let mut fixture = build_cluster(&["web"]);
        (0..3).for_each(|number| drop(fixture.put_running_pod(&format!("web-{number}"), "n", json!({}))));
        let mut pod = build_resources(json!({"requests": {"cpu": cpu}}));
        fixture.put::<DaemonSet>("agent", json!({"spec": {"selector": {}, "template": pod}}));
        pod["metadata"] = json!({"ownerReferences": build_owner_references("DaemonSet", owner), "creationTimestamp": seconds_after_start(0)});
        pod["spec"]["affinity"] = affinity.clone();
        fixture.put_pending_pod("agent-0", pod);
        let reason =
            candidates::find_overfull_nodes(&fixture.state, &build_now(seconds)).map(|(.., reason)| reason).next();
        assert_eq!(reason.as_deref(), expected, "{cpu} CPUs, {owner}, after {seconds} s");
    }
}
