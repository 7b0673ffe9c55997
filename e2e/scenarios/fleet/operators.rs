//! Custom kinds, for which no operator runs here, and what a member would admit. The first member has more capacity.

use berth_api::labels::GPU;

use super::*;

pub async fn custom_kinds_are_placed_by_their_rules(hub: &TestHub) -> Result<()> {
    let build_template = |limits| json!({"spec": {"containers": [{"name": "main", "resources": {"limits": limits}}]}});
    let build_ray_cluster = |replicas: u32, limits| {
        let spec =
            json!({"workerGroupSpecs": [{"groupName": "a", "replicas": replicas, "template": build_template(limits)}]});
        with_label(with_spec(build_object("ray.io/v1", "RayCluster", "train"), spec), "team", "train")
    };
    hub.install_crd("ray.io", "RayCluster").await?;
    let ray = build_ray_cluster(64, json!({GPU: 8}));
    hub.apply(&ray).await?;
    assert!(hub.wait_for_condition(&ray, "Waiting").await?.contains("nvidia.com/gpu=8"));

    hub.apply(build_ray_cluster(2, json!({"cpu": 1}))).await?;
    hub.wait_until_only_on(&[0], &ray).await?;
    hub.wait_for_condition(&ray, "NotReady").await?;
    let copy = hub.get_copy(0, &ray).await?;
    assert_eq!(copy["spec"]["workerGroupSpecs"][0]["template"]["metadata"]["labels"][labels::OPT_IN], "true");
    let status = json!({"state": "ready", "desiredWorkerReplicas": 2, "readyWorkerReplicas": 2});
    hub.members()[0]
        .kubectl(&["patch", "raycluster/train", "--type=merge", "-p", &json!({"status": status}).to_string()])
        .await?;
    hub.wait_for_condition(&ray, "Ready").await?;
    wait_until("the hub to show the status", async || Ok(hub.get_object(&ray).await?["status"] == status)).await?;
    hub.delete(&ray).await?;

    hub.install_crd("example.com", "Database").await?;
    let spec = json!({"size": 99, "pod": build_template(json!({"cpu": 1}))});
    let database = with_label(with_spec(build_object("example.com/v1", "Database", "orders"), spec), "team", "orders");
    hub.apply(&database).await?;
    assert!(
        hub.wait_for_condition(&database, "Unverified").await?.contains("Database default/orders: no WorkloadRule")
    );
    assert!(hub.wait_for_condition(&database, "Failed").await?.contains("Run `berth fleet join` again"));
    let build_rule = |count: &str| {
        let spec = json!({"group": "example.com", "kinds": ["Database"], "podSets": [{"template": "spec.pod", "count": count}]});
        with_spec(build_object("berth.dev/v1alpha1", "WorkloadRule", "databases"), spec)
    };
    hub.apply(build_rule("size")).await?;
    assert!(hub.wait_for_condition(&database, "Invalid").await?.contains("the WorkloadRule databases is invalid"));
    hub.kubectl(&["wait", "--for=condition=Valid=false", "workloadrule/databases"]).await?;
    hub.apply(build_rule("spec.size")).await?;
    hub.wait_for_condition(&database, "Outgrown").await?;
    hub.delete(&database).await
}

pub async fn quotas_and_limit_ranges_restrict_a_member(hub: &TestHub) -> Result<()> {
    let quota = with_spec(build_object("v1", "ResourceQuota", "team"), json!({"hard": {"pods": "1"}}));
    let range = with_spec(
        build_object("v1", "LimitRange", "team"),
        json!({"limits": [{"type": "Container", "max": {"cpu": "100m"}}]}),
    );
    hub.members()[0].apply(&quota).await?;
    hub.members()[1].apply(&range).await?;
    let web = build_team_deployment("limited", "200m", 2);
    hub.apply(&web).await?;
    let message = hub.wait_for_condition(&web, "Waiting").await?;
    assert!(
        message.contains("member-1: the pods would exceed pods=1") && message.contains("member-2: the LimitRange"),
        "{message}"
    );
    hub.members()[1].kubectl(&["delete", "limitrange/team"]).await?;
    hub.wait_for_replicas(&web, [None, Some(2)]).await?;
    hub.members()[0].kubectl(&["delete", "quota/team"]).await?;
    hub.delete_workloads().await
}
