//! Per-node capacity, reservations, and members that can scale up.

use berth_api::labels::GPU;

use super::*;
use crate::harness::get_example;

#[tokio::test]
async fn groups_are_placed_on_existing_capacity_or_by_scale_up() -> Result<()> {
    let hub = TestHub::start(&["limits.gpus=1"]).await?;
    hub.add_node(0, "one", json!({"cpu": "2", GPU: "1"})).await?;
    hub.add_node(1, "two", json!({"cpu": "1"})).await?;
    hub.add_node(1, "three", json!({"cpu": "1"})).await?;
    a_burst_overcommits_no_cluster(&hub).await?;
    capacity_is_counted_per_node(&hub).await?;
    a_reservation_survives_a_leader_restart_and_defers_a_scale_out(&hub).await?;

    hub.members()[1].start_berth().await?;
    hub.start_controller().await?;
    a_gpu_job_is_placed_on_the_cluster_that_can_scale_up_within_its_limits(&hub).await?;
    a_group_waits_for_a_node_pool_that_it_selects(&hub).await?;
    an_elastic_workload_is_propagated_with_its_source(&hub).await
}

async fn a_burst_overcommits_no_cluster(hub: &TestHub) -> Result<()> {
    let deployments: Vec<_> = (0..20).map(|index| build_team_deployment(&format!("burst-{index}"), "1", 1)).collect();
    hub.apply(build_list(&deployments)).await?;
    for member in hub.members() {
        member.wait_until_running("app", 2).await?;
    }
    wait_until("16 groups to be Waiting, and the reservations to end", async || {
        let waiting = hub.controller().sum_metric(r#"berth_fleet_groups{state="Waiting"}"#).await?;
        Ok(waiting == 16.0 && hub.controller().sum_metric("berth_fleet_reservations").await? == 0.0)
    })
    .await?;
    for member in hub.members() {
        assert_eq!(member.kubectl(&["get", "deployments", "-oname"]).await?.lines().count(), 2);
    }
    hub.delete_workloads().await
}

async fn capacity_is_counted_per_node(hub: &TestHub) -> Result<()> {
    let (first, second) = (build_team_deployment("first", "1500m", 1), build_team_deployment("second", "1500m", 1));
    hub.apply(&first).await?;
    hub.wait_for_replicas(&first, [Some(1), None]).await?;
    hub.apply(&second).await?;
    let message = hub.wait_for_condition(&second, "Waiting").await?;
    for member in ["member-1", "member-2"] {
        assert!(
            message.contains(&format!("{member}: insufficient capacity for the pods of [cpu=1500m, memory=64Mi]")),
            "{message}"
        );
    }
    hub.delete(&first).await?;
    hub.wait_for_replicas(&second, [Some(1), None]).await?;
    hub.delete_workloads().await
}

async fn a_reservation_survives_a_leader_restart_and_defers_a_scale_out(hub: &TestHub) -> Result<()> {
    // Its pods cannot be created before their service account is, so only the reservation accounts for them.
    let late = apply_merge_patch(
        build_team_deployment("late", "1500m", 1),
        json!({"spec": {"template": {"spec": {"serviceAccountName": "late"}}}}),
    );
    let competitor = build_team_deployment("competitor", "1500m", 1);
    hub.apply(&late).await?;
    hub.wait_until_only_on(&[0], &late).await?;
    hub.controller().kill();
    hub.apply(&competitor).await?;
    hub.start_controller().await?;
    hub.wait_for_condition(&competitor, "Waiting").await?;
    hub.delete(&competitor).await?;

    hub.add_node(1, "large", json!({"cpu": "4"})).await?;
    hub.apply(with_replicas(&late, 2)).await?;
    hub.wait_for_condition(&late, "Reserved").await?;
    hub.wait_for_reconcile(1).await?;
    assert_eq!(
        (hub.list_members_with(&late).await?, &hub.get_copy(0, &late).await?["spec"]["replicas"]),
        (vec![0], &json!(1))
    );
    for member in hub.members().iter().rev() {
        member.kubectl(&["create", "serviceaccount", "late"]).await?;
    }
    hub.wait_for_replicas(&late, [None, Some(2)]).await?;
    hub.delete_workloads().await
}

async fn a_gpu_job_is_placed_on_the_cluster_that_can_scale_up_within_its_limits(hub: &TestHub) -> Result<()> {
    let build_job = |name: &str| {
        let main = json!({"name": "main", "image": "cuda", "command": ["sleep", "infinity"], "resources": {"limits": {GPU: "1"}}});
        let template =
            json!({"metadata": {"labels": {"app": name}}, "spec": {"restartPolicy": "Never", "containers": [main]}});
        with_label(
            apply_merge_patch(build_object("batch/v1", "Job", name), json!({"spec": {"template": template}})),
            "team",
            name,
        )
    };
    for (name, member) in [("first", 0), ("second", 1)] {
        hub.apply(build_job(name)).await?;
        hub.members()[member].wait_until_running(&format!("app={name}"), 1).await?;
    }
    hub.apply(build_job("third")).await?;
    let message = hub.wait_for_condition(&build_job("third"), "Waiting").await?;
    assert!(message.contains("runs no berth") && message.contains("would pass limits.gpus"), "{message}");
    assert_eq!(hub.members()[1].list_launched_nodes().await?.len(), 1);
    hub.delete_workloads().await
}

async fn a_group_waits_for_a_node_pool_that_it_selects(hub: &TestHub) -> Result<()> {
    let selector = json!({"template": {"spec": {"nodeSelector": {"tier": "pooled"}}}});
    let web = with_spec(build_team_deployment("pooled", "1", 1), selector);
    hub.apply(&web).await?;
    hub.wait_for_condition(&web, "Waiting").await?;
    let spec = json!({"template": {"metadata": {"labels": {"tier": "pooled"}}, "spec": {}}});
    hub.members()[1].apply(with_spec(build_object("berth.dev/v1alpha1", "NodePool", "pooled"), spec)).await?;
    hub.wait_for_replicas(&web, [None, Some(1)]).await?;
    hub.delete_workloads().await
}

async fn an_elastic_workload_is_propagated_with_its_source(hub: &TestHub) -> Result<()> {
    let match_all =
        json!({"namespaceSelector": {}, "clusterSelector": {"matchLabels": {labels::CLUSTER_NAME: "member-2"}}});
    hub.apply(apply_merge_patch(
        build_object("policy.elotl.co/v1alpha1", "SchedulePolicy", "all"),
        json!({"spec": match_all}),
    ))
    .await?;
    hub.apply(get_example("elastic-workload")?).await?;
    hub.members()[1].wait_until_running("app=shop", 6).await?;
    let elastic = build_object("autoscaling.alibabacloud.com/v1beta1", "ElasticWorkload", "shop");
    wait_until("the status to be aggregated", async || Ok(count_ready_replicas(&hub.get_object(&elastic).await?) == 6))
        .await?;
    hub.kubectl(&["scale", "ew/shop", "--replicas=3"]).await?;
    hub.wait_for_replicas(&build_object("apps/v1", "Deployment", "shop"), [None, Some(3)]).await?;

    let groups = hub.list_groups().await?;
    let objects: Vec<Vec<_>> =
        groups.iter().map(|group| group.object_refs.iter().map(|object| &object.kind).collect()).collect();
    assert_eq!(
        objects,
        [["Deployment", "ElasticWorkload"]],
        "a match-all policy matches none of the hub's system objects"
    );
    Ok(())
}
