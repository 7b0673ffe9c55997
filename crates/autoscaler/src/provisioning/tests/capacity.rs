//! What counts as capacity and as overhead, so that nothing is launched twice or too large.

use super::*;
use crate::provisioning::NextPlan;

/// The plan of a scaler that has just started.
fn plan_after_restart(fixture: &TestCluster) -> berth_scheduling::SchedulingPlan {
    Provisioner::from_state(&fixture.state, &build_catalog(fixture), &build_now(0))
        .build_scheduling_input(&fixture.state, &build_now(0))
        .solve()
}

#[test]
fn pods_that_differ_from_the_predicted_ones_use_their_capacity_and_nothing_is_launched_twice() {
    let mut fixture = TestCluster::new(|_| {});
    fixture.put_deployment("web", 3, json!({}));
    let mutated_cohort =
        fixture.put_pending_pod("web-0", json!({"spec": {"nodeSelector": {labels::TENANCY: "shared"}}})).cohort;
    // These were admitted while the scaler was down, and so select no node group.
    for name in ["web-1", "web-2"] {
        fixture.put_pending_pod(name, json!({}));
    }
    let of_another_release = "0123456789abcdef".to_owned();
    for cohort in [mutated_cohort.to_string(), of_another_release] {
        fixture.put_launch("l", json!(vec![json!({cohort: 1}); 3]), None, json!([]));
        let plan = plan_after_restart(&fixture);
        assert!(plan.new_nodes.is_empty() && plan.unschedulable.is_empty(), "{plan:?}");
    }
}

#[test]
fn a_taint_whose_cause_has_passed_launches_no_second_node() {
    let mut fixture = TestCluster::new(|_| {});
    fixture.put_pending_pod("web-0", json!({}));
    for key in [CORDON_TAINT, NOT_READY_TAINT] {
        fixture.put_tainted_node("n", key, "");
        assert_eq!(plan_after_restart(&fixture).new_nodes.len(), 0, "{key}");
    }
}

#[test]
fn a_launch_that_is_deleted_while_its_instances_boot_is_stored_again() {
    for (phase, expected) in [("Booting", 1), ("Lost", 0)] {
        let mut fixture = TestCluster::new(|_| {});
        let launch = fixture.put_launch("l", json!([{}]), Some(&[("i-n", phase)]), json!([]));
        let mut provisioner = Provisioner::from_state(&fixture.state, &build_catalog(&fixture), &build_now(0));
        fixture.state.remove::<Launch>(&"l".into(), seconds_after_start(0));
        provisioner.restore_deleted_launches(&fixture.state);
        assert_eq!(provisioner.unpersisted_launches.len(), expected);
        assert!(
            provisioner
                .unpersisted_launches
                .values()
                .all(|restored| restored.status == launch.status && restored.metadata.uid.is_none())
        );
    }
}

#[test]
fn an_empty_node_is_kept_for_an_hour_for_a_pod_that_the_scheduler_has_yet_to_bind() {
    let mut fixture = TestCluster::new(|_| {});
    let (node, pod) = (fixture.put_node("n", json!({})), fixture.put_pending_pod("web-0", json!({})));
    let mut provisioner = Provisioner::from_state(&fixture.state, &build_catalog(&fixture), &build_now(0));
    assert!(!provisioner.is_needed_by_plan(&node, &build_now(0)));
    provisioner.existing_assignments.push((pod.cohort, "n".into()));
    assert_eq!([3500, 3700].map(|seconds| provisioner.is_needed_by_plan(&node, &build_now(seconds))), [true, false]);
}

#[test]
fn daemon_set_overhead_follows_real_pods_then_dry_runs_and_ignores_what_cannot_run() {
    let build_spec = |cpu: &str| json!({"containers": [{"name": "main", "resources": {"requests": {"cpu": cpu}}}]});
    let get_overhead = |template_cpu: &str, dry_run: Option<Result<&str, &str>>, pod: Option<(&str, Option<&str>)>| {
        let mut fixture = TestCluster::new(|_| {});
        fixture.put::<DaemonSet>("agent", json!({"spec": {"template": {"spec": build_spec(template_cpu)}}}));
        if let Some(result) = dry_run {
            let admit =
                |cpu| serde_json::from_value(json!({"metadata": {"uid": "new"}, "spec": build_spec(cpu)})).unwrap();
            fixture.state.record_daemon_dry_run(
                &"default/agent".into(),
                None,
                result.map(admit).map_err(Into::into),
                &build_now(0),
            );
        }
        if let Some((cpu, node)) = pod {
            let spec = merge_json(build_spec(cpu), json!({"nodeName": node}));
            fixture.put_pending_pod(
                "agent-0",
                json!({"metadata": {"ownerReferences": build_owner_references("DaemonSet", "agent")}, "spec": spec}),
            );
        }
        snapshot::list_daemon_templates(&fixture.state).first().map(|(_, pod_info)| pod_info.requests.cpu().milli())
    };
    assert_eq!(get_overhead("100m", None, None), Some(100));
    assert_eq!(get_overhead("100m", Some(Ok("300m")), None), Some(300));
    assert_eq!(get_overhead("100m", Some(Err("exceeded quota")), None), None);
    assert_eq!(get_overhead("100m", Some(Err("exceeded quota")), Some(("200m", Some("n")))), Some(200));
    assert_eq!(get_overhead("100", Some(Ok("100")), Some(("100", None))), None);
    assert_eq!(get_overhead("8", None, Some(("8", Some("n")))), Some(8000));
}

#[test]
fn the_nodes_and_launches_of_another_release_are_neither_managed_nor_counted() {
    let mut fixture = TestCluster::new(|_| {});
    fixture.state.ownership = Ownership::new("berth", vec!["berth".into(), "other".into()], seconds_after_start(0));
    let labelled = |release: &str| json!({"metadata": {"labels": {labels::RELEASE: release}}});
    let [own, other, inherited] = ["berth", "other", "uninstalled"].map(|name| fixture.put_node(name, labelled(name)));
    assert_eq!(
        [own, other, inherited].map(|it| (it.is_managed, it.is_foreign)),
        [(true, false), (false, true), (false, false)]
    );
    let launch = merge_json(json!(fixture.put_launch("l", json!([{}]), None, json!([]))), labelled("other"));
    fixture.put_cluster_scoped::<Launch>("l", merge_json(launch, json!({"metadata": {"resourceVersion": "99"}})));
    let provisioner = Provisioner::from_state(&fixture.state, &build_catalog(&fixture), &build_now(0));
    assert_eq!(provisioner.build_snapshot(&fixture.state).cluster.get_usage().nodes, 2);
}

#[test]
fn consecutive_plans_over_the_replacement_budget_back_off() {
    let mut fixture = TestCluster::new(|_| {});
    fixture.put_pending_pod("web-0", json!({}));
    let mut provisioner = Provisioner::from_state(&fixture.state, &build_catalog(&fixture), &build_now(0));
    provisioner.build_scheduling_input(&fixture.state, &build_now(0));
    let delays = [1, 2, 3, 100].map(|count| {
        (provisioner.needs_replan, provisioner.over_budget_plan_count) = (true, count);
        let NextPlan::Batch(time) = provisioner.get_next_plan(&fixture.state, &build_now(0)) else {
            panic!("expected a plan at a fixed time")
        };
        time.duration_since(seconds_after_start(0)).as_millis()
    });
    assert_eq!(delays, [10, 20, 40, 1000]);
}
