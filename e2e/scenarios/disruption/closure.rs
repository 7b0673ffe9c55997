//! No pod can bind to a node whose instance is about to be terminated.

use anyhow::Result;
use berth_e2e::{NAME, NAMESPACE, aws::CallStage};
use serde_json::json;

use super::{
    DO_NOT_EVICT, add_annotation, build_disruption_budget, find_node_of, has_disruption_taint, is_ready,
    tolerate_all_taints, wait_until_ready, wait_until_removed,
};
use crate::{
    harness::{Scenario, build_deployment, build_pod, wait_until},
    recorders::{CountRangeRecorder, wait_for_event},
};

/// Tries both ways by which a pod reaches a node, and returns whether each is denied.
async fn try_to_bind(cluster: &Scenario, node: &str) -> [bool; 2] {
    let mut named = build_pod("named", "10m", "16Mi");
    named["spec"]["nodeName"] = json!(node);
    let binding = json!({"apiVersion": "v1", "kind": "Binding", "metadata": {"name": "any"}, "target": {"name": node}});
    let is_denied = async |args: &[&str], object: serde_json::Value| {
        let reply = cluster.kubectl_with_input(args, &object.to_string()).await;
        reply.is_err_and(|error| error.to_string().contains("closed to new pods"))
    };
    [
        is_denied(&["create", "--dry-run=server", "-f=-"], named).await,
        is_denied(&["create", "--raw=/api/v1/namespaces/default/pods/any/binding", "-f=-"], binding).await,
    ]
}

#[tokio::test]
async fn a_pod_that_tolerates_every_taint_keeps_its_budget_and_none_binds_after_the_last_read() -> Result<()> {
    let cluster = Scenario::start(&["scaleDown.settleDuration=0s"]).await?;
    cluster.apply(add_annotation(build_pod("holder", "100m", "64Mi"), DO_NOT_EVICT, "true")).await?;
    wait_until_ready(&cluster, "", 1).await?;
    let node = find_node_of(&cluster, "holder").await?;
    let name = node.instance.node.name.as_str();
    cluster.kubectl(&["delete", "node", name, "--wait=false"]).await?;
    wait_until("the node to be tainted", async || Ok(cluster.list_nodes().await?.iter().any(has_disruption_taint)))
        .await?;
    assert_eq!(try_to_bind(&cluster, name).await, [false; 2]);

    let mut critical = build_deployment(tolerate_all_taints(build_pod("critical", "100m", "64Mi")), 2);
    critical["spec"]["template"]["spec"]["nodeName"] = json!(name);
    cluster.apply(build_disruption_budget("critical", "critical", 2)).await?;
    cluster.apply(critical).await?;
    wait_until_ready(&cluster, "app=critical", 2).await?;
    let ready = CountRangeRecorder::start(&cluster, "app=critical", is_ready).await?;
    cluster.kubectl(&["delete", "pod", "holder"]).await?;
    wait_for_event(&cluster, name, &["RemovalBlocked", "disruption budget critical"]).await?;
    assert_eq!(ready.get_min(), 2);

    // The node is closed before its instance is terminated, and stays so when it is gone and the leader changes.
    let termination = cluster.aws().pause_next_call("ec2:TerminateInstances", CallStage::Received);
    cluster.kubectl(&["delete", "deployment", "critical"]).await?;
    let termination = termination.await;
    assert_eq!(try_to_bind(&cluster, name).await, [true; 2]);
    termination.release();
    wait_until_removed(&cluster, &node).await?;
    cluster.start_berth().await?;
    cluster.apply(build_pod("next", "100m", "64Mi")).await?;
    wait_until_ready(&cluster, "app=next", 1).await?;
    assert_eq!(try_to_bind(&cluster, name).await, [true; 2]);

    let as_berth = ["run", "real", "--image=busybox", &format!("--as=system:serviceaccount:{NAMESPACE}:{NAME}")];
    assert!(cluster.kubectl(&as_berth).await.is_err_and(|error| error.to_string().contains("only as dry runs")));
    Ok(())
}
