//! Involuntary disruption: node deletion, interruption notices and unhealthy nodes.

use anyhow::Result;
use berth_e2e::{
    aws::Notice,
    kubelets::{NOT_READY, STOP_AFTER},
};
use kube::ResourceExt;
use serde_json::json;

use super::{
    DO_NOT_EVICT, add_annotation, build_disruption_budget, find_node_of, is_ready, wait_until_ready, wait_until_removed,
};
use crate::{
    harness::{Scenario, build_deployment, build_pod, get_example, wait_until},
    recorders::{CountRangeRecorder, list_evicted_pods, wait_for_event},
};

#[tokio::test]
async fn a_deleted_node_drains_in_qos_order_and_respects_protections() -> Result<()> {
    let cluster = Scenario::start(&["scaleDown.settleDuration=0s"]).await?;
    cluster.apply(get_example("qos")?).await?;
    wait_until_ready(&cluster, "", 3).await?;
    let node = find_node_of(&cluster, "guaranteed").await?;
    let mut ready_counts = Vec::new();
    for app in ["besteffort", "burstable", "guaranteed"] {
        ready_counts.push(CountRangeRecorder::start(&cluster, &format!("app={app}"), is_ready).await?);
    }
    cluster.kubectl(&["delete", "node", &node.instance.node.name, "--timeout=2m"]).await?;
    wait_until_removed(&cluster, &node).await?;
    let order: Vec<_> =
        list_evicted_pods(&cluster)?.iter().map(|name| name.split('-').next().unwrap().to_owned()).collect();
    assert_eq!(order, ["besteffort", "burstable", "guaranteed"]);
    assert!(ready_counts.iter().all(|ready| ready.get_min() == 1), "a single-replica workload was unavailable");
    assert_eq!(cluster.aws().list_instances().len(), 2);
    cluster.delete_workloads().await?;

    cluster.apply(build_deployment(add_annotation(build_pod("web", "100m", "64Mi"), STOP_AFTER, "500ms"), 2)).await?;
    cluster.apply(build_disruption_budget("both", "web", 2)).await?;
    cluster.apply(add_annotation(build_pod("precious", "100m", "64Mi"), DO_NOT_EVICT, "true")).await?;
    wait_until_ready(&cluster, "", 3).await?;
    let node = find_node_of(&cluster, "web").await?;
    let name = node.instance.node.name.as_str();
    let attachment =
        json!({"attacher": "ebs.csi.aws.com", "nodeName": name, "source": {"persistentVolumeName": "data"}});
    cluster.apply(json!({"apiVersion": "storage.k8s.io/v1", "kind": "VolumeAttachment", "metadata": {"name": "data"}, "spec": attachment})).await?;
    cluster.kubectl(&["delete", "node", name, "--wait=false"]).await?;
    wait_for_event(&cluster, name, &["RemovalBlocked", "default/precious", DO_NOT_EVICT]).await?;
    cluster.kubectl(&["annotate", "pod", "precious", &format!("{DO_NOT_EVICT}-")]).await?;
    wait_for_event(&cluster, name, &["RemovalBlocked", "disruption budget both"]).await?;
    let ready = CountRangeRecorder::start(&cluster, "app=web", is_ready).await?;
    cluster.apply(build_disruption_budget("both", "web", 1)).await?;
    wait_until("the node to be empty", async || {
        Ok(cluster
            .list_launched_nodes()
            .await?
            .iter()
            .any(|it| it.instance.id == node.instance.id && it.pods.is_empty()))
    })
    .await?;
    wait_until_ready(&cluster, "app=web", 2).await?;
    assert_eq!(cluster.list_launched_nodes().await?.len(), 2, "the instance waits for its volume");
    cluster.kubectl(&["delete", "volumeattachment", "data"]).await?;
    wait_until_removed(&cluster, &node).await?;
    assert!(ready.get_min() >= 1);
    assert_eq!(cluster.aws().list_instances().len(), 3);
    assert!(cluster.list_writes()?.iter().all(|write| write.action != "delete pods"));
    Ok(())
}

#[tokio::test]
async fn interrupted_and_unhealthy_nodes_are_replaced() -> Result<()> {
    let cluster = Scenario::start(&["scaleDown.settleDuration=0s", "scaleDown.repairAfter=2s"]).await?;
    cluster
        .apply(build_deployment(
            add_annotation(build_pod("web", "100m", "64Mi"), "node.elotl.co/instance-offerings", "spot"),
            2,
        ))
        .await?;
    wait_until_ready(&cluster, "app=web", 2).await?;

    let notices = [
        (Notice::Rebalance, "rebalanced"),
        (Notice::Maintenance, "maintenance"),
        (Notice::Interruption, "interrupted"),
    ];
    for (notice, reason) in notices {
        let (node, ready) =
            (find_node_of(&cluster, "web").await?, CountRangeRecorder::start(&cluster, "app=web", is_ready).await?);
        for id in [&node.instance.id, "i-0123456789abcdef0", &node.instance.id] {
            cluster.aws().notify(id, notice);
        }
        wait_until_removed(&cluster, &node).await?;
        wait_until_ready(&cluster, "app=web", 2).await?;
        assert!(ready.get_min() >= 1, "{reason}");
        wait_for_event(&cluster, &node.instance.node.name, &["Removing as", reason]).await?;
    }
    assert_eq!(cluster.aws().list_instances().len(), 4);
    wait_until("every notice to be acknowledged", async || Ok(cluster.aws().count_queued_notices() == 0)).await?;

    let node = find_node_of(&cluster, "web").await?;
    cluster.kubectl(&["annotate", "node", &node.instance.node.name, &format!("{NOT_READY}=true")]).await?;
    wait_until_removed(&cluster, &node).await?;
    // Kubernetes collects the pods of a node that has gone only after a minute.
    for pod in &node.pods {
        cluster.kubectl(&["delete", "pod", &pod.name_any(), "--force", "--ignore-not-found"]).await?;
    }
    wait_until_ready(&cluster, "app=web", 2).await?;
    assert_eq!(cluster.scaler().sum_metric(r#"berth_node_removals_total{reason="unhealthy""#).await?, 1.0);
    assert_eq!(cluster.aws().list_instances().len(), 5);
    Ok(())
}
