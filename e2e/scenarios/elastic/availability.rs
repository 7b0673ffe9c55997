//! Redistribution and rollouts never leave fewer pods ready than the source's strategy allows.

use std::collections::BTreeSet;

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    ResourceExt,
    runtime::watcher::{self, Event},
};

use super::*;

/// Runs `change`, and fails if fewer than `min_ready_count` pods are ready at any time.
async fn assert_min_ready_during(
    cluster: &Scenario,
    min_ready_count: usize,
    change: impl Future<Output = Result<()>>,
) -> Result<()> {
    let pods = Api::<Pod>::default_namespaced(cluster.client());
    let mut events = kube::runtime::watcher(pods, watcher::Config::default().labels("app=steady")).boxed();
    let mut ready_pods = BTreeSet::new();
    let mut handle_next_event = async || {
        let event = events.try_next().await?;
        if let Some(Event::Apply(pod) | Event::InitApply(pod) | Event::Delete(pod)) = &event {
            let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
            let is_ready = conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True");
            match is_ready && pod.metadata.deletion_timestamp.is_none() {
                true => ready_pods.insert(pod.name_any()),
                false => ready_pods.remove(&pod.name_any()),
            };
        }
        anyhow::Ok(ready_pods.len())
    };
    while handle_next_event().await? < 10 {}
    let watch = async {
        loop {
            let ready_count = handle_next_event().await?;
            ensure!(
                ready_count >= min_ready_count,
                "{ready_count} pods were ready, expected at least {min_ready_count}"
            );
        }
    };
    tokio::select! {
        result = change => result,
        failure = watch => failure,
    }
}

pub async fn check_adoption_rollout_and_deletion_preserve_availability(cluster: &Scenario) -> Result<()> {
    let mut source = build_source("steady", 10);
    source["spec"]["strategy"] = json!({"rollingUpdate": {"maxUnavailable": 1, "maxSurge": 4}});
    cluster.apply(source).await?;

    let adopt = async {
        cluster.apply(build_workload("steady", 10, 2)).await?;
        wait_for_split(cluster, "steady", [2, 8]).await
    };
    assert_min_ready_during(cluster, 10, adopt).await?;

    let roll_out = async {
        cluster.kubectl(&["set", "image", "deployment/steady", "main=new"]).await?;
        retry_until_ok("every pod to be replaced", async || {
            let pods = cluster.list_pods("app=steady").await?;
            ensure!(pods.iter().all(|pod| pod.spec.as_ref().unwrap().containers[0].image.as_deref() == Some("new")));
            Ok(())
        })
        .await?;
        wait_for_split(cluster, "steady", [2, 8]).await
    };
    assert_min_ready_during(cluster, 9, roll_out).await?;

    let owners = "-o=jsonpath={range .items[*]}{.metadata.ownerReferences[*].name} {end}";
    let owners = cluster.kubectl(&["get", "replicasets", "-l=app=steady", owners]).await?;
    let mut owners: Vec<_> = owners.split_whitespace().collect();
    owners.sort_unstable();
    assert_eq!(owners, ["steady", "steady", "steady-unit-extra", "steady-unit-extra"]);

    // The garbage collector discovers new kinds only every 30 s. A completed foreground deletion shows that it has.
    cluster.apply(build_workload("collected", 0, 0)).await?;
    cluster.kubectl(&["delete", "ew/collected", "--cascade=foreground", "--timeout=120s"]).await?;
    // Argo CD deletes in the foreground, where the garbage collector would delete a solely owned clone immediately.
    let delete = async {
        cluster.kubectl(&["delete", "ew/steady", "--cascade=foreground", "--timeout=120s"]).await?;
        cluster.wait_until_running("app=steady", 10).await.map(drop)
    };
    assert_min_ready_during(cluster, 10, delete).await?;
    assert_eq!(get_field(cluster, "deployment/steady", ".spec.replicas").await?, "10");
    assert!(
        get_field(cluster, "deployment/steady-unit-extra", ".kind").await.unwrap_err().to_string().contains("NotFound")
    );
    Ok(())
}

pub async fn check_stuck_rollout_scales_with_previous_template(cluster: &Scenario) -> Result<()> {
    let mut source = build_source("stalled", 2);
    source["spec"]["strategy"] = json!({"rollingUpdate": {"maxUnavailable": 0, "maxSurge": 1}});
    cluster.apply(build_list(&[&source, &build_workload("stalled", 2, 2)])).await?;
    wait_for_split(cluster, "stalled", [2, 0]).await?;
    source["spec"]["template"]["metadata"]["annotations"][READY_AFTER] = "never".into();
    cluster.apply(source).await?;

    // One clone exists at 0 replicas, and the other is created during the rollout.
    let mut workload = build_workload("stalled", 6, 2);
    workload["spec"]["elasticUnit"] = json!([{"name": "extra", "max": 2}, {"name": "added"}]);
    cluster.apply(workload).await?;
    retry_until_ok("6 replicas to be available", async || {
        let status = get_status(cluster, "stalled").await?;
        ensure!(status.split == "2+2+2" && status.ready_replicas == 6, "{status:?}");
        Ok(())
    })
    .await
}
