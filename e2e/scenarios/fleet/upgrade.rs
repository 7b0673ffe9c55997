//! A hub that finds the hashes and the accounts of version 0.1.0.

use super::*;

#[tokio::test]
async fn a_fleet_of_version_0_1_0_is_upgraded_and_its_access_narrowed() -> Result<()> {
    let hub = TestHub::start(&[]).await?;
    legacy_hashes_relocate_no_group_and_restart_no_pod(&hub).await?;
    access::a_member_of_version_0_1_0_keeps_working_and_is_upgraded_by_a_join(&hub).await?;
    access::the_default_token_cannot_widen_its_rights(&hub).await?;
    access::the_token_is_rotated_without_a_reconnection(&hub).await?;
    access::a_namespaced_member_refuses_all_else(&hub).await
}

/// Leaves the first member without capacity.
async fn legacy_hashes_relocate_no_group_and_restart_no_pod(hub: &TestHub) -> Result<()> {
    let (member, web) = (&hub.members()[0], build_team_deployment("web", "1", 2));
    hub.add_node(0, "first", json!({"cpu": "4"})).await?;
    hub.apply(&web).await?;
    hub.wait_for_replicas(&web, [Some(2), None]).await?;
    hub.wait_for_condition(&web, "Ready").await?;
    hub.add_node(1, "second", json!({"cpu": "8"})).await?;
    // If the group were rescheduled, it would be relocated.
    member.kubectl(&["cordon", "first"]).await?;
    hub.controller().terminate().await?;

    let list_pod_uids = async || member.kubectl(&["get", "pods", "-o=jsonpath={.items[*].metadata.uid}"]).await;
    let get_revision =
        async || anyhow::Ok(hub.get_copy(0, &web).await?["metadata"]["annotations"][labels::REVISION].clone());
    let (pod_uids, revision, schedule_group) =
        (list_pod_uids().await?, get_revision().await?, hub.list_groups().await?.remove(0));
    let mut legacy = json!(schedule_group);
    legacy["placement"]["targets"][0]["workloads"]["Deployment/default/web"]["shape"] = "74ce9db6824dfe82".into();
    hub.kubectl(&["delete", "schedulegroups", "--all"]).await?;
    hub.apply(apply_merge_patch(build_object("policy.elotl.co/v1alpha1", "ScheduleGroup", "teams-b2700c8c"), legacy))
        .await?;
    member.kubectl(&["annotate", "deployment/web", "--overwrite", "berth.dev/revision=4cf6a7246c3fdc12"]).await?;

    hub.controller().restart().await?;
    wait_until("the revision to be rewritten", async || Ok(get_revision().await? == revision)).await?;
    hub.wait_for_condition(&web, "Ready").await?;
    assert_eq!(hub.list_groups().await?[0].placement.targets, schedule_group.placement.targets);
    assert_eq!(
        hub.kubectl(&["get", "schedulegroups", "-o=jsonpath={.items[*].metadata.name}"]).await?,
        "teams-b2700c8c"
    );
    assert_eq!((list_pod_uids().await?, hub.list_members_with(&web).await?), (pod_uids, vec![0]));
    Ok(())
}
