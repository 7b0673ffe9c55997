//! A voluntary drain evicts only pods that will be recreated, and leaks nothing when it fails.

use anyhow::{Result, ensure};
use berth_api::labels;
use berth_e2e::kubelets::{READY_AFTER, RUN_FOR};
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use super::{
    DO_NOT_EVICT, add_annotation, find_node_of, has_disruption_taint, is_ready, tolerate_all_taints, wait_until_ready,
    wait_until_removed,
};
use crate::{
    harness::{LaunchedNode, Scenario, build_deployment, build_pod, retry_until_ok, wait_until},
    recorders::{CountRangeRecorder, list_evicted_pods, wait_for_event},
};

const SHORT_DELAYS: [&str; 3] =
    ["scaleDown.nodeUnneededDuration=2s", "scaleDown.minNodeAge=0s", "scaleDown.settleDuration=0s"];

/// Launches a shared node that is far too large once the Deployment `filler` is deleted.
async fn launch_oversized_node(cluster: &Scenario) -> Result<LaunchedNode> {
    let mut filler = add_annotation(build_pod("filler", "5", "64Mi"), DO_NOT_EVICT, "true");
    filler["spec"]["nodeSelector"] = json!({labels::TENANCY: "shared"});
    cluster.apply(build_deployment(filler, 1)).await?;
    wait_until_ready(cluster, "app=filler", 1).await?;
    find_node_of(cluster, "filler").await
}

/// A pod whose controller is a ConfigMap, and so never recreates it.
async fn build_custom_controller_pod(cluster: &Scenario, name: &str) -> Result<Value> {
    let uid = cluster.kubectl(&["create", "configmap", name, "-o=jsonpath={.metadata.uid}"]).await?;
    let mut pod = build_pod(name, "10m", "16Mi");
    pod["metadata"]["ownerReferences"] =
        json!([{"apiVersion": "v1", "kind": "ConfigMap", "name": name, "uid": uid, "controller": true}]);
    Ok(pod)
}

#[tokio::test]
async fn a_node_is_consolidated_only_once_every_pod_can_be_replaced_and_no_workload_falls_short() -> Result<()> {
    let types = r"binPackingNodeTypeRegexp=^c6a\.(large|xlarge|2xlarge)$";
    let cluster = Scenario::start(&[&SHORT_DELAYS[..], &[types]].concat()).await?;
    let node = launch_oversized_node(&cluster).await?;
    let name = node.instance.node.name.as_str();

    let build_slow_pod = |name| add_annotation(build_pod(name, "50m", "64Mi"), READY_AFTER, "1s");
    let mut cache = build_slow_pod("cache");
    cache["spec"]["containers"][0]["resources"]["limits"] = json!({"cpu": "50m", "memory": "64Mi"});
    let mut follower = build_slow_pod("follower");
    let term = json!({"topologyKey": labels::HOSTNAME, "labelSelector": {"matchLabels": {"app": "cache"}}});
    follower["spec"]["affinity"] = json!({"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
    let mut plain = build_slow_pod("plain");
    plain["metadata"]["labels"] = json!({"app": "plain"});
    let mut legacy = build_deployment(build_slow_pod("legacy"), 3);
    (legacy["apiVersion"], legacy["kind"]) = (json!("v1"), json!("ReplicationController"));
    legacy["spec"]["selector"] = json!({"app": "legacy"});
    let mut step = add_annotation(build_custom_controller_pod(&cluster, "step").await?, RUN_FOR, "forever");
    step["spec"]["restartPolicy"] = json!("Never");
    let tolerant = build_deployment(tolerate_all_taints(build_pod("tolerant", "10m", "16Mi")), 2);
    let workloads = [build_deployment(cache, 1), build_deployment(follower, 4), build_deployment(plain, 2), legacy];
    let unknown = build_custom_controller_pod(&cluster, "unknown").await?;
    let mut sibling = unknown.clone();
    sibling["metadata"]["name"] = json!("unknown-sibling");
    for object in workloads.into_iter().chain([step, tolerant, unknown, sibling]) {
        cluster.apply(object).await?;
    }
    wait_until_ready(&cluster, "", 16).await?;
    let mut ready_counts = Vec::new();
    for app in ["cache", "follower", "plain", "legacy"] {
        ready_counts.push(CountRangeRecorder::start(&cluster, &format!("app={app}"), is_ready).await?);
    }

    // The next replicas of `legacy` need a larger node than those that run.
    cluster.kubectl(&["set", "resources", "rc/legacy", "--requests=cpu=1"]).await?;
    cluster.kubectl(&["delete", "deployment", "filler"]).await?;
    wait_for_event(&cluster, name, &["RemovalBlocked", "default/step runs to completion"]).await?;
    cluster.kubectl(&["delete", "pod", "step"]).await?;
    wait_for_event(&cluster, name, &["RemovalBlocked", "default/tolerant-", "could return"]).await?;
    cluster.kubectl(&["delete", "deployment", "tolerant"]).await?;
    wait_for_event(&cluster, name, &["RemovalBlocked", "default/unknown", "not known to recreate"]).await?;
    // A restart clears the cache of successful dry runs.
    cluster.scaler().kill();
    cluster.kubectl(&["label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted"]).await?;
    cluster.kubectl(&["delete", "pods", "-l=app=unknown"]).await?;
    cluster.scaler().restart().await?;
    wait_for_event(&cluster, name, &["RemovalBlocked", "could not be recreated", "PodSecurity"]).await?;
    assert_eq!((list_evicted_pods(&cluster)?.len(), cluster.aws().list_instances().len()), (0, 1));

    cluster.kubectl(&["label", "namespace", "default", "pod-security.kubernetes.io/enforce-"]).await?;
    wait_until_removed(&cluster, &node).await?;
    wait_until_ready(&cluster, "", 10).await?;
    assert_eq!(Vec::from_iter(ready_counts.iter().map(CountRangeRecorder::get_min)), [1, 4, 2, 2]);
    assert_eq!(list_evicted_pods(&cluster)?.len(), 10);
    wait_for_event(&cluster, name, &["Removing as consolidated", "c6a.xlarge"]).await?;
    assert!(cluster.list_events(name).await?.iter().all(|event| !event.contains("RemovalCancelled")));
    assert_eq!(cluster.list_forbidden_requests()?, [].into());
    Ok(())
}

#[tokio::test]
async fn a_failed_drain_leaves_no_orphaned_pod_and_no_empty_node() -> Result<()> {
    let cluster = Scenario::start(&SHORT_DELAYS).await?;
    launch_oversized_node(&cluster).await?;
    let mut web = build_deployment(add_annotation(build_pod("web", "100m", "64Mi"), READY_AFTER, "never"), 1);
    web["spec"]["revisionHistoryLimit"] = json!(0);
    let start_surge = async || {
        cluster.wait_until_running("app=web", 1).await?;
        cluster.kubectl(&["annotate", "--overwrite", "pods", "-l=app=web", &format!("{READY_AFTER}=0s")]).await?;
        wait_until_ready(&cluster, "app=web", 1).await?;
        cluster.kubectl(&["delete", "deployment", "filler"]).await?;
        cluster.wait_until_running("app=web", 2).await?;
        wait_until("the new node to be open", async || {
            Ok(cluster.kubectl(&["get", "launches", "-o=name"]).await?.is_empty())
        })
        .await
    };

    // A rollout deletes the ReplicaSet that the pod has left, while the scaler is down.
    cluster.apply(&web).await?;
    start_surge().await?;
    cluster.scaler().kill();
    let mut next = web.clone();
    next["spec"]["template"]["metadata"]["annotations"] = json!({DO_NOT_EVICT: "true"});
    cluster.apply(next).await?;
    let has_one_replica_set = async || Ok(cluster.kubectl(&["get", "rs", "-o=name"]).await?.lines().count() == 1);
    wait_until("the old ReplicaSet to be deleted", has_one_replica_set).await?;
    cluster.start_berth().await?;
    let pods = wait_until_ready(&cluster, "app=web", 1).await?;
    assert!(pods.iter().all(|pod: &Pod| json!(pod)["metadata"]["annotations"][DO_NOT_EVICT] == "true"));

    // A drain is aborted, and its node then becomes empty while it backs off.
    cluster.delete_workloads().await?;
    wait_until("every node to go", async || Ok(cluster.list_nodes().await?.is_empty())).await?;
    let node = launch_oversized_node(&cluster).await?;
    cluster.apply(&web).await?;
    start_surge().await?;
    cluster.kubectl(&["annotate", "pods", "-l=app=web", &format!("{DO_NOT_EVICT}=true")]).await?;
    wait_for_event(&cluster, &node.instance.node.name, &["RemovalCancelled"]).await?;
    cluster.delete_workloads().await?;
    retry_until_ok("every node to go", async || {
        let nodes = cluster.list_nodes().await?;
        ensure!(
            nodes.is_empty(),
            "{} of {} are leaving",
            nodes.iter().filter(|it| has_disruption_taint(it)).count(),
            nodes.len()
        );
        Ok(())
    })
    .await
}
