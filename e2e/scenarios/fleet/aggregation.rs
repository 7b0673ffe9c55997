//! Objects that have a copy on each member.

use super::*;

pub async fn a_job_that_fails_on_one_member_has_failed(hub: &TestHub) -> Result<()> {
    let fields = json!([{"fieldPath": "spec.activeDeadlineSeconds", "value": {"staticValue": 1}}]);
    let resources = json!([{"apiVersion": "batch/v1", "kind": "Job", "name": "migrate", "override": fields}]);
    let constraints =
        json!({"spreadMode": "Duplicate", "overrides": [{"topologyValue": "member-2", "resources": resources}]});
    let container = json!({"name": "main", "image": "busybox", "command": ["sleep", "3"]});
    let spec = json!({"backoffLimit": 0, "template": {"spec": {"restartPolicy": "Never", "containers": [container]}}});
    let job = with_label(with_spec(build_object("batch/v1", "Job", "migrate"), spec), "everywhere", "a");
    hub.apply(build_list([&build_policy("everywhere", "everywhere", json!({"spreadConstraints": constraints})), &job]))
        .await?;
    hub.kubectl(&["wait", "--for=condition=Failed", "job/migrate", "--timeout=2m"]).await?;
    assert!(hub.get_copy(0, &job).await?["status"]["completionTime"].is_string());
    assert_eq!(hub.get_object(&job).await?["status"]["succeeded"], 1);
    assert_eq!(hub.wait_for_condition(&job, "Failed").await?, "member-2: Job default/migrate has failed");
    hub.run_berth(&["fleet", "status"]).await.unwrap_err();
    hub.delete_workloads().await
}

pub async fn an_autoscaler_and_a_budget_are_divided_with_their_workload(hub: &TestHub) -> Result<()> {
    let web = with_label(build_test_deployment("halved", "100m", 4), "halved", "a");
    let build_companion =
        |api_version, kind, spec| with_label(with_spec(build_object(api_version, kind, "halved"), spec), "halved", "a");
    let build_autoscaler = |min: u32, max: u32| {
        let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "halved"});
        build_companion(
            "autoscaling/v2",
            "HorizontalPodAutoscaler",
            json!({"minReplicas": min, "maxReplicas": max, "scaleTargetRef": target}),
        )
    };
    let budget = build_companion(
        "policy/v1",
        "PodDisruptionBudget",
        json!({"minAvailable": 2, "selector": {"matchLabels": {"app": "halved"}}}),
    );
    let build_split =
        |percentages| build_policy("halved", "halved", json!({"spreadConstraints": {"percentageSplit": percentages}}));
    let autoscaler = build_autoscaler(4, 6);
    hub.apply(build_list([&build_split(json!({"member-1": 50, "member-2": 50})), &web, &autoscaler, &budget])).await?;
    hub.wait_until_only_on(&[0, 1], &autoscaler).await?;
    hub.wait_for_replicas(&web, [Some(2), Some(2)]).await?;
    for member in 0..2 {
        let (range, budget) =
            (hub.get_copy(member, &autoscaler).await?["spec"].take(), hub.get_copy(member, &budget).await?);
        assert_eq!(
            json!([range["minReplicas"], range["maxReplicas"], budget["spec"]["minAvailable"]]),
            json!([2, 3, 1])
        );
    }
    wait_until("the hub to show the whole budget", async || {
        Ok(hub.get_object(&budget).await?["status"]["currentHealthy"] == 4)
    })
    .await?;

    // Only the hub can take an autoscaled copy to zero replicas, and back.
    hub.apply(build_autoscaler(1, 1)).await?;
    hub.wait_for_replicas(&web, [Some(1), Some(0)]).await?;
    hub.apply(build_autoscaler(2, 2)).await?;
    hub.wait_for_replicas(&web, [Some(1), Some(1)]).await?;
    hub.delete(&autoscaler).await?;
    hub.delete(&budget).await?;
    hub.delete_workloads().await
}
