//! Which pods the scaler launches nodes for, and leader election between two scalers.

use anyhow::{Result, ensure};
use berth_api::labels;
use berth_e2e::{SandboxOptions, Server, ZONES};
use itertools::Itertools;
use serde_json::json;

use crate::{
    harness::{Scenario, build_deployment, build_options, build_pod, retry_until_ok, wait_until},
    recorders::{record_writes, wait_for_event},
};

#[tokio::test]
async fn nodes_are_launched_for_schedulable_pods_and_the_others_get_events() -> Result<()> {
    let cluster = Scenario::start(&["scaleDown.nodeUnneededDuration=1s", "scaleDown.settleDuration=0s"]).await?;

    // Neither a cost estimate nor an unschedulable pod causes a launch.
    let mut estimated = build_pod("asking", "4", "1Gi");
    estimated["spec"]["schedulingGates"] = json!([{"name": labels::COST_ESTIMATE_GATE}]);
    cluster.apply(build_deployment(estimated, 2)).await?;
    let mut claiming = build_pod("claiming", "100m", "64Mi");
    claiming["spec"]["volumes"] = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "deleted"}}]);
    cluster.apply(claiming).await?;
    cluster.apply(build_pod("huge", "5000", "1Gi")).await?;
    wait_for_event(&cluster, "asking-", &["NodeCostEstimate: Estimated cost $0.", "; estimated node count 2;"]).await?;
    wait_for_event(&cluster, "claiming", &["NoNode", "claim deleted does not exist"]).await?;
    wait_for_event(&cluster, "huge", &["NoNode", "lower the requests"]).await?;
    assert_eq!(cluster.aws().list_instances().len(), 0);

    // Those pods block no others. One launch covers a whole workload, up to its quota.
    cluster.kubectl(&["create", "quota", "few", "--hard=pods=10"]).await?;
    cluster.wait_for("jsonpath={.status.used.pods}=4", "quota/few").await?;
    cluster.apply(build_deployment(build_pod("web", "500m", "64Mi"), 300)).await?;
    cluster.wait_until_running("app=web", 6).await?;
    assert_eq!(cluster.aws().list_calls("ec2:CreateFleet").len(), 1);
    assert_eq!(cluster.aws().list_instances().iter().map(|instance| instance.vcpus).sum::<u32>(), 4);
    assert_eq!(cluster.scaler().sum_metric("berth_unplaced_pods").await?, 2.0);

    wait_until("the Launch to be deleted", async || {
        Ok(cluster.kubectl(&["get", "launches", "-o=name"]).await?.is_empty())
    })
    .await?;
    assert_eq!(record_writes(&cluster, 3).await?, []);

    // Each zone gets a shared node, and keeps it when it is empty.
    cluster.install(&["aws.binPackingZoneSpread=true"]).await?;
    cluster.scaler().restart().await?;
    cluster.delete_workloads().await?;
    wait_until("three open nodes", async || {
        Ok(cluster.scaler().sum_metric(r#"berth_nodes{state="open""#).await? == 3.0)
    })
    .await?;
    record_writes(&cluster, 2).await?;
    assert_eq!(
        cluster.list_launched_nodes().await?.iter().map(|node| &node.instance.zone).sorted().collect_vec(),
        ZONES
    );
    assert_eq!(cluster.aws().list_instances().len(), 3);
    Ok(())
}

async fn find_leader_and_follower(cluster: &Scenario) -> Result<(&Server, &Server)> {
    let (first, second) = (&cluster.replicas()[0].scaler, &cluster.replicas()[1].scaler);
    retry_until_ok("one leader", async || {
        let gauges = (first.sum_metric("berth_leader").await?, second.sum_metric("berth_leader").await?);
        ensure!(gauges.0 + gauges.1 == 1.0, "{gauges:?}");
        Ok(if gauges.0 == 1.0 { (first, second) } else { (second, first) })
    })
    .await
}

#[tokio::test]
async fn a_paused_leader_is_replaced_and_launches_nothing_when_resumed() -> Result<()> {
    let cluster = Scenario::start_without_berth(SandboxOptions { replicas: 2, ..build_options(&[]) }).await?;
    cluster.start_berth().await?;
    let (paused, follower) = find_leader_and_follower(&cluster).await?;
    paused.pause()?;
    cluster.apply(build_pod("first", "4", "1Gi")).await?;
    cluster.wait_until_running("app=first", 1).await?;
    paused.resume()?;
    assert!(!paused.wait_for_exit().await?.success());
    assert!(paused.read_log().contains("lost the lease"));

    paused.restart().await?;
    assert!(follower.terminate().await?.success());
    wait_until("the Lease to be handed over", async || Ok(paused.sum_metric("berth_leader").await? == 1.0)).await?;
    assert_eq!(cluster.aws().list_instances().len(), 1);
    Ok(())
}
