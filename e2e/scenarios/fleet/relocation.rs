//! Relocation of groups that exceed their cluster's capacity, including leader and member failures.

use berth_e2e::kubelets::READY_AFTER;

use super::*;

#[tokio::test]
async fn groups_are_relocated_without_downtime_and_survive_failures() -> Result<()> {
    let hub = TestHub::start(&[]).await?;
    hub.add_node(0, "small", json!({"cpu": "4"})).await?;
    hub.add_node(1, "large", json!({"cpu": "8"})).await?;
    let ordered = build_policy("teams", "team", build_member_order());
    hub.apply(&ordered).await?;
    wait_until("the hub to observe the policy", async || {
        let stored = hub.get_object(&ordered).await?;
        Ok(stored["status"]["conditions"][0]["observedGeneration"] == stored["metadata"]["generation"])
    })
    .await?;
    a_scaled_out_group_is_relocated_once_its_new_copy_is_ready(&hub).await?;
    a_crash_at_any_step_of_a_relocation_leaves_one_copy(&hub).await?;
    a_group_with_volumes_is_not_relocated(&hub).await?;
    an_unreachable_cluster_keeps_its_replicas_and_only_additional_ones_are_placed(&hub).await?;

    let leader = hub.restart_leader_with_flag(hub.controller(), "--skip-capacity-relocate").await?;
    skip_capacity_relocate_keeps_the_placement(&hub).await?;
    let _leader = hub.restart_leader_with_flag(&leader, "--multi-cluster-capacity").await?;
    multi_cluster_capacity_splits_the_group(&hub).await
}

/// Waits until only the second member has `web`. The first must keep `previous_replicas` ready pods until `replicas`
/// are ready there.
async fn wait_for_relocation(hub: &TestHub, web: &Value, previous_replicas: usize, replicas: usize) -> Result<()> {
    wait_until("the relocation to complete", async || {
        let old = count_ready_pods(&hub.members()[0], get_name(web)).await?;
        let new = count_ready_pods(&hub.members()[1], get_name(web)).await?;
        assert!(old == previous_replicas || new == replicas, "{old} old and {new} new pods are ready");
        Ok(old == 0 && hub.list_members_with(web).await? == [1])
    })
    .await
}

async fn a_scaled_out_group_is_relocated_once_its_new_copy_is_ready(hub: &TestHub) -> Result<()> {
    let slow_readiness = json!({"spec": {"template": {"metadata": {"annotations": {READY_AFTER: "2s"}}}}});
    let web = apply_merge_patch(build_team_deployment("web", "1", 2), slow_readiness);
    let settings = with_label(build_object("v1", "ConfigMap", "web"), "team", "web");
    hub.apply(build_list([&web, &settings])).await?;
    hub.wait_for_replicas(&web, [Some(2), None]).await?;
    hub.apply(with_replicas(&web, 6)).await?;
    wait_for_relocation(hub, &web, 2, 6).await?;
    hub.wait_until_only_on(&[1], &settings).await?;
    wait_until("the hub to aggregate the status", async || {
        let on_hub = hub.get_object(&web).await?;
        Ok(count_ready_replicas(&on_hub) == 6 && on_hub["metadata"]["labels"][labels::TARGET_CLUSTER] == "member-2")
    })
    .await?;
    hub.wait_for_events(&["ReschedulingTriggered", "rescheduled from member-1 to member-2"]).await?;
    assert_eq!(hub.controller().sum_metric("berth_fleet_moves_total").await?, 1.0);
    assert!(hub.run_berth(&["fleet", "status"]).await?.contains("member-2 (6)"));
    hub.delete(&settings).await?;
    hub.delete_workloads().await
}

async fn a_crash_at_any_step_of_a_relocation_leaves_one_copy(hub: &TestHub) -> Result<()> {
    // The new copy has no pods until its cluster has this account too.
    let web = apply_merge_patch(
        build_team_deployment("crash", "1", 2),
        json!({"spec": {"template": {"spec": {"serviceAccountName": "crash"}}}}),
    );
    hub.members()[0].kubectl(&["create", "serviceaccount", "crash"]).await?;
    hub.apply(&web).await?;
    hub.wait_for_replicas(&web, [Some(2), None]).await?;
    let (controller, target) = (hub.controller(), &hub.members()[1]);
    let kills = async {
        // Kill after the placement is stored, and before the new copy can be created.
        target.api_server().pause()?;
        hub.apply(with_replicas(&web, 6)).await?;
        hub.wait_for_condition(&web, "Moving").await?;
        controller.kill();
        target.api_server().resume()?;
        controller.restart().await?;
        // Kill while both copies exist, and restart once the new one is ready.
        hub.wait_until_only_on(&[0, 1], &web).await?;
        controller.kill();
        target.kubectl(&["create", "serviceaccount", "crash"]).await?;
        hub.wait_for_replicas(&web, [Some(2), Some(6)]).await?;
        controller.restart().await
    };
    tokio::try_join!(kills, wait_for_relocation(hub, &web, 2, 6))?;
    hub.wait_for_condition(&web, "Ready").await?;
    hub.wait_for_replicas(&web, [None, Some(6)]).await?;
    hub.delete_workloads().await
}

async fn a_group_with_volumes_is_not_relocated(hub: &TestHub) -> Result<()> {
    let (db, data) = (build_team_deployment("db", "1", 2), with_label(build_claim("db"), "team", "db"));
    hub.apply(build_list([&db, &data])).await?;
    hub.wait_for_replicas(&db, [Some(2), None]).await?;
    hub.apply(with_replicas(&db, 6)).await?;
    hub.wait_for_condition(&db, "HasVolumes").await?;
    hub.wait_for_reconcile(1).await?;
    assert_eq!((hub.list_members_with(&db).await?, hub.list_members_with(&data).await?), (vec![0], vec![0]));
    hub.delete(&data).await?;
    hub.delete_workloads().await
}

async fn an_unreachable_cluster_keeps_its_replicas_and_only_additional_ones_are_placed(hub: &TestHub) -> Result<()> {
    let only_first = json!({"matchLabels": {labels::CLUSTER_NAME: "member-1"}});
    let spread_policy = build_policy("wide", "wide", json!({"spreadConstraints": {}}));
    let (divided, undivided) = (
        with_label(build_test_deployment("divided", "100m", 5), "wide", "a"),
        build_team_deployment("whole", "100m", 5),
    );
    hub.apply(build_list([
        &apply_merge_patch(spread_policy.clone(), json!({"spec": {"clusterSelector": only_first}})),
        &divided,
        &undivided,
    ]))
    .await?;
    hub.wait_for_replicas(&divided, [Some(5), None]).await?;
    hub.wait_for_replicas(&undivided, [Some(5), None]).await?;
    let (first, second) = (&hub.members()[0], &hub.members()[1]);
    let list_pod_uids =
        async || anyhow::Ok(Vec::from_iter(first.list_pods("app").await?.into_iter().map(|pod| pod.metadata.uid)));
    let before = list_pod_uids().await?;

    first.api_server().pause()?;
    hub.wait_for_condition(&undivided, "OutOfContact").await?;
    hub.apply(build_list([&with_replicas(&divided, 10), &with_replicas(&undivided, 10), &spread_policy])).await?;
    second.wait_until_running("app=divided", 5).await?;
    assert!(hub.get_copy(1, &undivided).await.is_err());
    first.api_server().resume()?;
    hub.wait_for_replicas(&undivided, [Some(10), None]).await?;
    hub.wait_for_replicas(&divided, [Some(5), Some(5)]).await?;
    let after = list_pod_uids().await?;
    assert!(before.iter().all(|uid| after.contains(uid)));
    hub.delete_workloads().await
}

async fn skip_capacity_relocate_keeps_the_placement(hub: &TestHub) -> Result<()> {
    let web = build_team_deployment("stays", "1", 2);
    hub.apply(&web).await?;
    hub.wait_for_replicas(&web, [Some(2), None]).await?;
    hub.apply(with_replicas(&web, 6)).await?;
    hub.wait_for_condition(&web, "Outgrown").await?;
    wait_until("the group to fill its cluster", async || Ok(count_ready_pods(&hub.members()[0], "stays").await? == 4))
        .await?;
    assert_eq!(hub.list_members_with(&web).await?, [0]);
    hub.delete_workloads().await
}

async fn multi_cluster_capacity_splits_the_group(hub: &TestHub) -> Result<()> {
    let (web, service) =
        (build_team_deployment("split", "1", 3), with_label(build_service("split", json!({})), "team", "split"));
    hub.apply(build_list([&web, &service])).await?;
    hub.wait_for_replicas(&web, [Some(3), None]).await?;
    hub.apply(with_replicas(&web, 11)).await?;
    hub.wait_for_replicas(&web, [Some(4), Some(7)]).await?;
    hub.wait_until_only_on(&[0, 1], &service).await?;
    assert!(
        hub.wait_for_condition(&web, "NeedsAttention")
            .await?
            .contains("Service default/split is missing service.cilium.io/global")
    );
    wait_until("the hub to show all replicas", async || Ok(count_ready_replicas(&hub.get_object(&web).await?) == 11))
        .await?;
    hub.apply(with_replicas(&web, 2)).await?;
    hub.wait_for_replicas(&web, [Some(2), None]).await
}
