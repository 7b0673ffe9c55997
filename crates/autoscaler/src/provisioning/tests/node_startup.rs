//! The phases of a new node, and the zone gate.

use super::*;

#[test]
fn a_node_accepts_daemon_pods_then_nominated_pods_then_all_pods() {
    use node_initialization::InitializationStep::*;
    let mut fixture = TestCluster::new(|_| {});
    let (catalog, mut nominations) = (build_catalog(&fixture), Nominations::default());
    let cohort = fixture.put_pending_pod("web-0", json!({})).cohort;
    fixture.put_launch("l", json!([{cohort.to_string(): 1}]), Some(&[("i-n", "Booting")]), json!([]));
    for (name, selector) in [("agent", json!({})), ("elsewhere", json!({"other": "nodes"}))] {
        fixture.put::<DaemonSet>(
            name,
            json!({"spec": {"template": {"spec": {"nodeSelector": selector, "containers": []}}}}),
        );
    }
    let mut get_step = |fixture: &TestCluster, node: &StateNode, seconds| {
        let (inflight_nodes, demands, _) = assign_nominations(fixture, &mut nominations, 0);
        let (state, daemon_sets, instance_snapshot) =
            (&fixture.state, &snapshot::list_daemon_templates(&fixture.state), &InstanceSnapshot::default());
        let inflight_name = inflight_nodes.keys().next().filter(|_| *node.name == *"n");
        NodeInitializer {
            state,
            catalog: &catalog,
            daemon_sets,
            nominations: &nominations,
            demands: &demands,
            instance_snapshot,
            last_binding_time: Default::default(),
            unbound_pod_count: 1,
            now: &build_now(seconds),
        }
        .get_next_step(node, inflight_name)
    };
    let startup_taint = json!({"key": labels::STARTUP_TAINT, "effect": "NoSchedule"});
    let registered = json!({"metadata": {"finalizers": null}, "spec": {"taints": [startup_taint]}});
    let (managed, unmanaged) = (fixture.put_node("n", registered.clone()), fixture.put_node("x", registered));
    assert_eq!((get_step(&fixture, &managed, 0), get_step(&fixture, &unmanaged, 0)), (Some(Adopt), None));

    // It is cordoned only while that lets a DaemonSet in, and a user's cordon is not taken for berth's.
    let mut adopted =
        merge_json(build_not_ready_patch(), json!({"metadata": {"creationTimestamp": seconds_after_start(0)}}));
    adopted["spec"]["taints"] = json!([startup_taint, {"key": NOT_READY_TAINT, "effect": "NoSchedule"}]);
    let node = fixture.put_node("n", adopted);
    assert_eq!(get_step(&fixture, &node, 0), None);
    let node = fixture.put_tainted_node("n", labels::STARTUP_TAINT, "");
    assert_eq!(get_step(&fixture, &node, 0), Some(Cordon));
    let node = fixture.put_node("n", json!({"spec": {"unschedulable": true, "taints": [startup_taint]}}));
    assert_eq!(get_step(&fixture, &node, 0), Some(Release));
    assert_eq!(crate::patches::build_opening_patch(&node, None), json!({"spec": {"taints": []}}));

    let mut initializing = json!({"metadata": {"annotations": {labels::INITIALIZING_ANNOTATION: "true"}, "creationTimestamp": seconds_after_start(0)}, "spec": {"unschedulable": true}});
    let node = fixture.put_node("n", initializing.clone());
    assert_eq!((get_step(&fixture, &node, 0), get_step(&fixture, &node, 60)), (None, Some(Reserve)));
    fixture.put_running_pod(
        "agent-0",
        "n",
        json!({"metadata": {"ownerReferences": build_owner_references("DaemonSet", "agent")}}),
    );
    assert_eq!(get_step(&fixture, &node, 0), Some(Reserve));
    initializing["status"] = build_not_ready_patch()["status"].take();
    let node = fixture.put_node("n", initializing);
    assert!(matches!((get_step(&fixture, &node, 60), get_step(&fixture, &node, 700)), (Some(Uncordon), Some(Fail(_)))));

    let node = fixture.put_tainted_node("n", labels::RESERVATION_TAINT, "l-0");
    assert_eq!((get_step(&fixture, &node, 0), get_step(&fixture, &node, 60)), (None, Some(Release)));
    fixture.put_running_pod("web-0", "n", json!({}));
    assert_eq!(get_step(&fixture, &node, 0), Some(Release));
}

#[test]
fn a_scheduler_backlog_extends_a_reservation_up_to_a_timeout() {
    let mut fixture = TestCluster::new(|_| {});
    let cohort = fixture.put_pending_pod("web-0", json!({})).cohort;
    fixture.put_launch("l", json!([{cohort.to_string(): 1}]), Some(&[("i-n", "Booting")]), json!([]));
    fixture.put::<DaemonSet>("agent", json!({"spec": {"template": {"spec": {"containers": []}}}}));
    let (node, catalog, mut nominations) = (
        fixture.put_tainted_node("n", labels::RESERVATION_TAINT, "l-0"),
        build_catalog(&fixture),
        Nominations::default(),
    );
    let mut is_released = |fixture: &TestCluster, unbound_pod_count, last_binding_time, now| {
        let ((inflight_nodes, demands, _), daemon_sets) =
            (assign_nominations(fixture, &mut nominations, 0), &snapshot::list_daemon_templates(&fixture.state));
        let (state, instance_snapshot, last_binding_time, now) =
            (&fixture.state, &InstanceSnapshot::default(), seconds_after_start(last_binding_time), &build_now(now));
        let (catalog, nominations, demands) = (&catalog, &nominations, &demands);
        let initializer = NodeInitializer {
            state,
            catalog,
            daemon_sets,
            nominations,
            demands,
            instance_snapshot,
            last_binding_time,
            unbound_pod_count,
            now,
        };
        initializer.get_next_step(&node, inflight_nodes.keys().next()).is_some()
    };
    assert_eq!([140, 160].map(|now| is_released(&fixture, 1, now, now)), [false, true]);
    assert_eq!([1800, 1900].map(|now| is_released(&fixture, 500, now, now)), [false, true]);
    assert!(is_released(&fixture, 500, 200, 240), "no pod has been bound for a while");

    fixture.put_running_pod("web-0", "n", json!({}));
    assert_eq!(
        [500, 1].map(|unbound_pod_count| is_released(&fixture, unbound_pod_count, 0, 0)),
        [false, true],
        "its daemon is still queued"
    );
    fixture.put_running_pod(
        "agent-0",
        "n",
        json!({"metadata": {"ownerReferences": build_owner_references("DaemonSet", "agent")}}),
    );
    assert!(is_released(&fixture, 500, 0, 0));
}

#[test]
fn gated_pods_wait_for_the_nodes_of_all_their_zones() {
    let mut fixture = TestCluster::new(|_| {});
    let mut cohort = String::new();
    for (pod, inflight_name) in [("web-0", "l-0"), ("web-1", "l-1")] {
        let mut gated = build_toleration(inflight_name);
        gated["spec"]["schedulingGates"] = json!([{"name": labels::ZONE_GATE}]);
        cohort = fixture.put_pending_pod(pod, gated).cohort.to_string();
    }
    fixture.put_launch(
        "l",
        json!([{&cohort: 1}, {&cohort: 1}]),
        Some(&[("i-m", "Booting"), ("i-n", "Booting")]),
        json!([]),
    );
    let count_releasable_pods = |fixture: &TestCluster, seconds| {
        let mut nominations = Nominations::default();
        let (inflight_nodes, _, unnominated_pods) = assign_nominations(fixture, &mut nominations, 0);
        scheduling_gates::list_releasable_pods(
            &nominations,
            &inflight_nodes,
            &unnominated_pods,
            &fixture.state.settings.launch,
            &build_now(seconds),
        )
        .len()
    };
    fixture.put_tainted_node("m", labels::RESERVATION_TAINT, "l-0");
    assert_eq!((count_releasable_pods(&fixture, 0), count_releasable_pods(&fixture, 60)), (0, 1));
    fixture.put_tainted_node("n", labels::RESERVATION_TAINT, "l-1");
    assert_eq!(count_releasable_pods(&fixture, 0), 2);
}
