//! The five NodePools of the example: selection, limits, status, drift and deletion within budgets, and a static pool.

use anyhow::{Result, ensure};
use berth_api::labels;
use berth_e2e::manifests::apply_merge_patch;
use itertools::Itertools;
use k8s_openapi::api::core::v1::Node;
use serde_json::{Value, json};

use crate::{
    harness::{
        BERTH, Scenario, build_deployment, build_pod, get_example, get_label, get_node_name, retry_until_ok, wait_until,
    },
    recorders::{CountRangeRecorder, record_writes, wait_for_event},
};

fn build_pool(name: &str, spec: Value) -> Value {
    let spec = apply_merge_patch(json!({"template": {"spec": {"requirements": []}}}), spec);
    json!({"apiVersion": "berth.dev/v1alpha1", "kind": "NodePool", "metadata": {"name": name}, "spec": spec})
}

/// Applies a Deployment whose pods have no opt-in label.
async fn apply_workload(cluster: &Scenario, name: &str, cpu: &str, replicas: usize, spec: Value) -> Result<()> {
    let overrides = json!({"metadata": {"labels": {"elotl-luna": null}}, "spec": spec});
    cluster.apply(build_deployment(apply_merge_patch(build_pod(name, cpu, "256Mi"), overrides), replicas)).await?;
    Ok(())
}

/// Waits until `count` pods of `app` run, and returns the distinct values of the label `key` on their nodes.
async fn list_node_labels(cluster: &Scenario, app: &str, count: usize, key: &str) -> Result<Vec<String>> {
    let mut values = Vec::new();
    for pod in cluster.wait_until_running(&format!("app={app}"), count).await? {
        values.push(get_label(&cluster.get_node_of(&pod).await?, key).to_owned());
    }
    Ok(values.into_iter().sorted().dedup().collect())
}

async fn patch_pool(cluster: &Scenario, name: &str, spec: Value) -> Result<String> {
    cluster.kubectl(&["patch", "bnp", name, "--type=merge", "-p", &json!({"spec": spec}).to_string()]).await
}

fn is_draining(node: &Node) -> bool {
    let mut taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
    taints.any(|taint| taint.key == labels::DISRUPTION_TAINT)
}

#[tokio::test]
async fn five_pools_serve_unlabelled_pods_within_their_limits_and_budgets() -> Result<()> {
    let cluster = Scenario::start(&["allPods=true", "scaleDown.settleDuration=0s"]).await?;
    check_validation(&cluster).await?;
    cluster.apply(get_example("node-pools")?).await?;
    for pool in ["spot", "on-demand", "arm64", "gpu", "payments"] {
        cluster.wait_for("condition=Ready", &format!("bnp/{pool}")).await?;
    }
    check_selection_and_limits(&cluster).await?;
    check_drift_and_deletion(&cluster).await?;
    check_static_pool(&cluster).await?;
    assert_eq!(cluster.list_forbidden_requests()?, [].into());
    Ok(())
}

async fn check_validation(cluster: &Scenario) -> Result<()> {
    let with_requirement = |requirement: Value| json!({"template": {"spec": {"requirements": [requirement]}}});
    for (spec, expected) in [
        (with_requirement(json!({"key": "a", "operator": "In"})), "the operator In needs a value"),
        (with_requirement(json!({"key": "a", "operator": "Gt", "values": ["1", "2"]})), "exactly one value"),
        (json!({"replicas": 1, "weight": 1}), "a pool with replicas has no weight"),
        (json!({"disruption": {"budgets": [{"nodes": "1", "duration": "1h"}]}}), "schedule"),
        (json!({"template": {"spec": {"expireAfter": "30d"}}}), "expireAfter"),
    ] {
        let error = cluster.apply(build_pool("refused", spec)).await.unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    let budget = json!({"nodes": "1", "schedule": "61 * * * *", "duration": "1h"});
    cluster.apply(build_pool("invalid", json!({"disruption": {"budgets": [budget]}}))).await?;
    wait_for_event(cluster, "invalid", &["NodePoolNotReady", "spec.disruption.budgets[0].schedule"]).await?;
    cluster.wait_for("condition=ValidationSucceeded=false", "bnp/invalid").await
}

async fn check_selection_and_limits(cluster: &Scenario) -> Result<()> {
    let in_team = json!({
        "nodeSelector": {"team": "payments"}, "tolerations": [{"key": "team", "value": "payments"}],
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [
            {"topologyKey": labels::HOSTNAME, "labelSelector": {"matchLabels": {"app": "ledger"}}},
        ]}},
    });
    let with_gpu = json!({
        "tolerations": [{"key": labels::GPU, "operator": "Exists"}],
        "containers": [{"name": "main", "image": "busybox", "resources": {"limits": {labels::GPU: 1}}}],
    });
    apply_workload(cluster, "web", "1500m", 8, json!({"nodeSelector": {labels::ARCH: "amd64"}})).await?;
    apply_workload(cluster, "proxy", "1", 1, json!({"nodeSelector": {labels::ARCH: "arm64"}})).await?;
    apply_workload(cluster, "ledger", "1", 3, in_team).await?;
    apply_workload(cluster, "train", "1", 2, with_gpu).await?;
    apply_workload(cluster, "intruder", "1", 1, json!({"nodeSelector": {"team": "payments"}})).await?;
    wait_for_event(cluster, "train-", &["LimitReached", "limits.nvidia.com/gpu of the NodePool gpu"]).await?;
    cluster.kubectl(&["scale", "deployment", "train", "--replicas=1"]).await?;
    for (app, count, expected) in [
        ("web", 8, &["on-demand", "spot"][..]),
        ("proxy", 1, &["arm64"]),
        ("ledger", 3, &["payments"]),
        ("train", 1, &["gpu"]),
    ] {
        assert_eq!(list_node_labels(cluster, app, count, labels::NODE_POOL).await?, expected, "{app}");
    }
    wait_for_event(cluster, "intruder-", &["NoNode", "payments", "taint"]).await?;
    let intruder = cluster.list_pods("app=intruder").await?.remove(0);
    assert_eq!(get_node_name(&intruder), None);
    let mut explain = cluster.command(BERTH.as_ref());
    let output = explain.args(["explain", "pod", intruder.metadata.name.as_ref().unwrap()]).output().await?;
    let explanation = String::from_utf8(output.stdout)?;
    println!("{explanation}");
    assert!(["spot", "on-demand", "arm64", "gpu", "payments"].iter().all(|pool| explanation.contains(pool)));

    let instances =
        cluster.aws().list_instances().into_iter().into_group_map_by(|it| it.tags[labels::NODE_POOL].clone());
    assert!(instances["spot"].iter().map(|instance| instance.vcpus).sum::<u32>() <= 8);
    assert!(instances["spot"].iter().all(|instance| instance.capacity_type.to_string() == "spot"));
    assert_eq!(instances["gpu"].len(), 1);
    for (pool, instances) in &instances {
        let count = instances.iter().filter(|instance| instance.is_alive()).count();
        cluster.wait_for(&format!("jsonpath={{.status.nodes}}={count}"), &format!("bnp/{pool}")).await?;
    }
    println!("{}", cluster.kubectl(&["get", "bnp", "-o=wide"]).await?);
    cluster.kubectl(&["delete", "deployment", "intruder"]).await?;
    Ok(())
}

async fn check_drift_and_deletion(cluster: &Scenario) -> Result<()> {
    let selector = format!("{}=payments", labels::NODE_POOL);
    let draining = CountRangeRecorder::start(cluster, &selector, is_draining).await?;
    let change =
        json!({"template": {"metadata": {"labels": {"tier": "2"}}}, "disruption": {"budgets": [{"nodes": "0"}]}});
    patch_pool(cluster, "payments", change).await?;
    record_writes(cluster, 2).await?;
    assert_eq!(draining.get_max(), 0, "a node was drained with a budget of 0");

    patch_pool(cluster, "payments", json!({"disruption": {"budgets": [{"nodes": "1"}]}})).await?;
    retry_until_ok("the drifted nodes to be replaced", async || {
        let tiers = cluster.kubectl(&["get", "nodes", "-l", &selector, "-o=jsonpath={..labels.tier}"]).await?;
        ensure!(cluster.kubectl(&["get", "nodes", "-l", &format!("{selector},!tier"), "-o=name"]).await?.is_empty());
        ensure!(tiers.split_whitespace().eq(["2"; 3]), "{tiers}");
        Ok(())
    })
    .await?;
    assert_eq!(list_node_labels(cluster, "ledger", 3, "tier").await?, ["2"]);
    assert_eq!(draining.get_max(), 1);

    cluster.kubectl(&["delete", "bnp", "spot", "--wait=false"]).await?;
    cluster.wait_for("delete", "bnp/spot").await?;
    assert_eq!(list_node_labels(cluster, "web", 8, labels::NODE_POOL).await?, ["on-demand"]);
    Ok(())
}

async fn check_static_pool(cluster: &Scenario) -> Result<()> {
    let template = json!({"spec": {"taints": [{"key": "reserve", "effect": "NoSchedule"}]}});
    cluster.apply(build_pool("reserve", json!({"replicas": 2, "template": template}))).await?;
    for replicas in [2, 1] {
        cluster.kubectl(&["scale", "bnp", "reserve", &format!("--replicas={replicas}")]).await?;
        wait_until(&format!("{replicas} static nodes"), async || {
            let nodes = cluster.list_nodes().await?;
            Ok(nodes.iter().filter(|node| get_label(*node, labels::NODE_POOL) == "reserve").count() == replicas)
        })
        .await?;
    }
    let instances = cluster.aws().list_instances();
    assert_eq!(instances.iter().filter(|instance| instance.tags[labels::NODE_POOL] == "reserve").count(), 2);
    Ok(())
}
