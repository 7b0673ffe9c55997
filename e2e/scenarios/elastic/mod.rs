//! ElasticWorkloads with the real Deployment controller, garbage collector and HorizontalPodAutoscaler controller. The
//! cases run concurrently.

mod autoscaling;
mod availability;
mod conflicts;
mod nodes;

use anyhow::{Result, ensure};
use berth_api::{
    elastic_workload::{ElasticWorkload, ElasticWorkloadStatus},
    labels,
};
use berth_e2e::{
    ZONES,
    kubelets::{READY_AFTER, build_foreign_node},
};
use futures::{FutureExt, future::try_join_all};
use kube::Api;
use serde_json::{Value, json};

use crate::harness::{Scenario, build_deployment, build_pod, retry_until_ok};

#[tokio::test]
async fn elastic_workloads_distribute_replicas_and_report_status() -> Result<()> {
    let cluster = &Scenario::start(&[]).await?;
    cluster.apply(build_foreign_node("own", ZONES[0])).await?;
    let cases = [
        autoscaling::check_autoscaler_scales_all_tiers(cluster).boxed_local(),
        conflicts::check_invalid_specs_are_denied(cluster).boxed_local(),
        conflicts::check_blocked_workloads_write_nothing(cluster).boxed_local(),
        conflicts::check_edits_and_resets_are_reverted(cluster).boxed_local(),
        availability::check_adoption_rollout_and_deletion_preserve_availability(cluster).boxed_local(),
        availability::check_stuck_rollout_scales_with_previous_template(cluster).boxed_local(),
        nodes::check_example_runs_on_demand_and_on_spot(cluster).boxed_local(),
        nodes::check_virtual_kubelet_unit_launches_no_node(cluster).boxed_local(),
        nodes::check_unschedulable_replicas_overflow_and_return(cluster).boxed_local(),
    ];
    try_join_all(cases).await?;
    assert!(cluster.scaler().sum_metric(r#"berth_elastic_workloads{state="ready""#).await? > 0.0);
    cluster.servers().try_for_each(|server| server.check())
}

/// Builds a Deployment that runs on a foreign node. Its pods become ready after one second.
fn build_source(name: &str, replicas: usize) -> Value {
    let mut pod = build_pod(name, "100m", "16Mi");
    pod["metadata"]["labels"] = json!({"app": name});
    pod["metadata"]["annotations"] = json!({READY_AFTER: "1s"});
    pod["spec"]["nodeSelector"] = json!({labels::HOSTNAME: "own"});
    build_deployment(pod, replicas)
}

/// Builds an ElasticWorkload for the Deployment `name`, which gets up to `max` replicas, with one unit called `extra`.
fn build_workload(name: &str, replicas: u32, max: u32) -> Value {
    json!({
        "apiVersion": "autoscaling.alibabacloud.com/v1beta1", "kind": "ElasticWorkload",
        "metadata": {"name": name},
        "spec": {
            "replicas": replicas,
            "sourceTarget": {"apiVersion": "apps/v1", "kind": "Deployment", "name": name, "max": max},
            "elasticUnit": [{"name": "extra"}],
        },
    })
}

fn build_list(items: &[&Value]) -> Value {
    json!({"apiVersion": "v1", "kind": "List", "items": items})
}

async fn get_status(cluster: &Scenario, name: &str) -> Result<ElasticWorkloadStatus> {
    Ok(Api::<ElasticWorkload>::default_namespaced(cluster.client()).get(name).await?.status.unwrap_or_default())
}

/// Waits until the condition `type_` has `reason`, and returns its message.
async fn wait_for_condition(cluster: &Scenario, name: &str, type_: &str, reason: &str) -> Result<String> {
    retry_until_ok(&format!("{name} to be {reason}"), async || {
        let conditions = get_status(cluster, name).await?.conditions;
        let condition = conditions.iter().find(|condition| condition.type_ == type_ && condition.reason == reason);
        condition.map(|condition| condition.message.clone()).ok_or_else(|| anyhow::anyhow!("{conditions:?}"))
    })
    .await
}

/// Waits until the source and its one unit have exactly these pod counts, and the status reports them.
async fn wait_for_split(cluster: &Scenario, name: &str, [source, unit]: [usize; 2]) -> Result<()> {
    retry_until_ok(&format!("{name} to converge on {source}+{unit}"), async || {
        let status = get_status(cluster, name).await?;
        let is_available = status.conditions.iter().any(|condition| condition.reason == "Available");
        ensure!(status.split == format!("{source}+{unit}") && is_available, "{status:?}");
        for (selector, expected) in [("!", source), ("", unit)] {
            let pod_count = cluster.list_pods(&format!("app={name},{selector}{}", labels::UNIT)).await?.len();
            ensure!(pod_count == expected, "a tier has {pod_count} pods, expected {expected}");
        }
        Ok(())
    })
    .await
}

async fn get_field(cluster: &Scenario, object: &str, path: &str) -> Result<String> {
    cluster.kubectl(&["get", object, &format!("-o=jsonpath={{{path}}}")]).await
}
