//! Limits are enforced, and a pod that a limit blocks gets an Event.

use berth_api::{labels, price::Price};
use berth_config::Limits;
use serde_json::json;

use super::*;
use crate::harness::{build_deployment, build_pod};

#[tokio::test]
async fn each_limit_holds_and_the_default_stops_a_typo() -> Result<()> {
    let cluster = start_with_instance_types(&["c6a.xlarge", "g4dn.xlarge", "r6a.48xlarge"], &[]).await?;
    let mut gpu = build_pod("limited", "3", "1Gi");
    gpu["spec"]["containers"][0]["resources"]["limits"] = json!({ labels::GPU: 1 });
    let cpu = build_pod("limited", "3", "1Gi");
    // Each allows two nodes. No larger node may hold several pods.
    for (limit, value, mut pod) in
        [("nodes", "2", cpu.clone()), ("cpu", "11", cpu.clone()), ("gpus", "2", gpu), ("hourlyCost", "0.4", cpu)]
    {
        let name = format!("by-{}", limit.to_lowercase());
        (pod["metadata"]["name"], pod["metadata"]["labels"]["app"]) = (json!(name), json!(name));
        pod["metadata"]["annotations"]["node.elotl.co/instance-type-regexp"] = r"\.xlarge$".into();
        cluster.install(&[&format!("limits.{limit}={value}")]).await?;
        cluster.start_berth().await?;
        let initial_count = cluster.aws().list_instances().len();
        cluster.apply(build_deployment(pod, 3)).await?;
        wait_for_event(&cluster, &name, &[&format!("limits.{limit}")]).await?;
        wait_until("the metric to count the pod", async || {
            Ok(cluster.scaler().sum_metric("berth_limited_pods").await? == 1.0)
        })
        .await?;
        wait_until("two pods to be bound", async || {
            Ok(cluster.list_launched_nodes().await?.iter().filter(|it| it.pods.len() == 1).count() == 2)
        })
        .await?;
        assert_eq!(cluster.aws().list_instances().len() - initial_count, 2, "limits.{limit}");
        reset_cluster(&cluster).await?;
    }

    cluster.install(&[]).await?;
    cluster.start_berth().await?;
    cluster.apply(build_deployment(build_pod("typo", "150", "1Gi"), 100_000)).await?;
    let get_hourly_cost = || list_live_instances(&cluster).iter().map(|instance| instance.price).sum::<Price>();
    wait_until("the limit to block pods", async || Ok(cluster.scaler().sum_metric("berth_limited_pods").await? > 0.0))
        .await?;
    wait_until("the launch", async || Ok(get_hourly_cost() > Price::from_dollars(80))).await?;
    // Scaling down avoids creating the remaining pods.
    cluster.kubectl(&["scale", "deployment/typo", "--replicas=20"]).await?;
    wait_for_garbage_collection(&cluster).await?;
    assert!(get_hourly_cost() <= Limits::DEFAULT_HOURLY_COST, "{} dollars an hour", get_hourly_cost());
    Ok(())
}
