//! A member is stopped and resumed, and the hub is killed at each step.

use super::*;

/// Returns a Deployment whose pods can be created only on a member that has the service account `gate`.
fn build_gated_deployment(name: &str) -> Value {
    with_spec(build_team_deployment(name, "100m", 2), json!({"template": {"spec": {"serviceAccountName": "gate"}}}))
}

async fn wait_for_target(hub: &TestHub, name: &str, cluster: &str) -> Result<()> {
    wait_until(&format!("{name} to be placed on {cluster}"), async || {
        let mut groups = hub.list_groups().await?.into_iter();
        Ok(groups.any(|group| group.id.ends_with(name) && group.placement.get_single_cluster() == Some(cluster)))
    })
    .await
}

#[tokio::test]
async fn no_group_is_lost_or_left_twice_by_an_outage() -> Result<()> {
    let hub = TestHub::start(&[]).await?;
    let (first, second, controller) = (&hub.members()[0], &hub.members()[1], hub.controller());
    hub.add_node(0, "first", json!({"cpu": "8"})).await?;
    hub.add_node(1, "second", json!({"cpu": "8"})).await?;
    let policy =
        with_spec(build_policy("teams", "team", build_member_order()), json!({"failover": {"afterSeconds": 2}}));
    hub.apply(build_list([&policy, &build_policy("manual", "manual", build_member_order())])).await?;
    first.kubectl(&["create", "serviceaccount", "gate"]).await?;
    let movable = ["web", "api"].map(build_gated_deployment);
    let (database, claim) = (build_team_deployment("db", "100m", 2), with_label(build_claim("db"), "team", "db"));
    let build_manual = |name| with_label(build_test_deployment(name, "100m", 2), "manual", name);
    let (edited, deleted, early) = (build_manual("edited"), build_manual("deleted"), build_manual("early"));
    hub.apply(build_list(movable.iter().chain([&database, &claim, &edited, &deleted]))).await?;
    for workload in movable.iter().chain([&database, &edited, &deleted]) {
        hub.wait_for_replicas(workload, [Some(2), None]).await?;
    }

    // Kill once a group is placed on the stopped member, before the outage is detected.
    first.api_server().pause()?;
    hub.apply(build_list([&early, &with_replicas(&edited, 3)])).await?;
    hub.delete(&deleted).await?;
    wait_for_target(&hub, "early", "member-1").await?;
    controller.restart().await?;
    second.wait_until_running("app=early", 2).await?;
    // Kill once the failover is stored, before the new copies are ready.
    wait_for_target(&hub, "web", "member-2").await?;
    controller.restart().await?;
    second.kubectl(&["create", "serviceaccount", "gate"]).await?;
    for workload in &movable {
        second.wait_until_running(&format!("app={}", get_name(workload)), 2).await?;
        hub.wait_for_condition(workload, "Ready").await?;
        wait_until("the hub to count only the new copy", async || {
            Ok(count_ready_replicas(&hub.get_object(workload).await?) == 2)
        })
        .await?;
    }
    assert_eq!(hub.list_groups().await?.iter().filter(|group| group.leaving == ["member-1"]).count(), 3);
    for workload in [&database, &edited] {
        hub.wait_for_condition(workload, "OutOfContact").await?;
        assert!(hub.get_copy(1, workload).await.is_err());
    }
    // Kill while the member returns with its stale copies.
    controller.kill();
    first.api_server().resume()?;
    controller.restart().await?;
    for workload in movable.iter().chain([&early]) {
        hub.wait_for_replicas(workload, [None, Some(2)]).await?;
    }
    hub.wait_for_replicas(&edited, [Some(3), None]).await?;
    hub.wait_until_only_on(&[], &deleted).await?;

    first.kubectl(&["delete", "serviceaccount", "gate"]).await?;
    first.wait_until_running("app in (web, api)", 0).await?;
    tokio::try_join!(return_groups(&hub, policy, &movable), wait_for_return(&hub, &movable))?;
    hub.wait_for_replicas(&database, [Some(2), None]).await?;
    hub.wait_for_replicas(&early, [None, Some(2)]).await
}

async fn return_groups(hub: &TestHub, policy: Value, workloads: &[Value]) -> Result<()> {
    let (first, controller) = (&hub.members()[0], hub.controller());
    let count_returned = async || {
        let copies = futures::future::join_all(workloads.iter().map(|workload| hub.get_copy(0, workload))).await;
        copies.iter().flatten().count()
    };
    // Kill while one group has both copies. The other must not start before that one is done.
    hub.apply(with_spec(policy, json!({"failback": {"afterSeconds": 1}}))).await?;
    wait_until("a group to start its return", async || Ok(count_returned().await > 0)).await?;
    controller.restart().await?;
    hub.wait_for_reconcile(0).await?;
    assert_eq!(count_returned().await, 1);
    // Kill until its new copy is ready.
    controller.kill();
    first.kubectl(&["create", "serviceaccount", "gate"]).await?;
    first.wait_until_running("app in (web, api)", 2).await?;
    controller.restart().await
}

/// Waits until only the first member has `workloads`. Each must have its two ready pods on some member throughout.
async fn wait_for_return(hub: &TestHub, workloads: &[Value]) -> Result<()> {
    wait_until("the groups to return", async || {
        let mut has_returned = true;
        for workload in workloads {
            let old = count_ready_pods(&hub.members()[1], get_name(workload)).await?;
            let new = count_ready_pods(&hub.members()[0], get_name(workload)).await?;
            assert!(old == 2 || new == 2, "{old} old and {new} new pods are ready");
            has_returned &= old == 0 && hub.list_members_with(workload).await? == [0];
        }
        Ok(has_returned)
    })
    .await
}
