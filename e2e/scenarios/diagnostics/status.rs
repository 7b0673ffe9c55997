use std::{os::unix::fs::symlink, process::Stdio};

use anyhow::{Context, Result, ensure};
use berth_e2e::aws::CallStage;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{Viewer, assert_contains_all, read_stdout};
use crate::{
    harness::{BERTH, Scenario, build_deployment, build_pod, get_example, get_node_name, retry_until_ok, wait_until},
    recorders::wait_for_event,
};

/// Returns the total pod count of `workloads`.
fn count_pods(workloads: &Value) -> u64 {
    workloads.as_array().unwrap().iter().map(|it| it["count"].as_u64().unwrap()).sum()
}

#[tokio::test]
async fn status_and_explain_say_what_the_scaler_does() -> Result<()> {
    let cluster = Scenario::start(&["limits.hourlyCost=1", "limits.nodes=5"]).await?;
    let viewer = Viewer::new(&cluster).await?;
    cluster.kubectl(&["create", "namespace", "shop"]).await?;
    let offer = ["get", "configmap", "berth-offer", "-n", berth_e2e::NAMESPACE];
    retry_until_ok("the scaler's prices", async || cluster.kubectl(&offer).await).await?;
    let mut watch = viewer.build_command(&["status", "--watch", "-o=json"]).stdout(Stdio::piped()).spawn()?;
    let mut frames = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut wait_for_frame = async |description: &str, predicate: &dyn Fn(&Value) -> bool| {
        retry_until_ok(description, async || {
            let frame: Value = serde_json::from_str(&frames.next_line().await?.context("the watch has ended")?)?;
            ensure!(predicate(&frame), "{frame}");
            Ok(frame)
        })
        .await
    };
    wait_for_frame("an empty cluster", &|frame| frame["nodes"] == json!([]) && frame["warnings"] == json!([])).await?;

    // A launch that EC2 has yet to answer.
    let paused_call = cluster.aws().pause_next_call("ec2:CreateFleet", CallStage::Received);
    let mut protected = build_pod("precious", "3", "1Gi");
    protected["metadata"]["namespace"] = "shop".into();
    protected["metadata"]["annotations"] = json!({"pod.elotl.co/do-not-evict": "true"});
    retry_until_ok("the namespace to take pods", async || cluster.apply(&protected).await).await?;
    let paused_call = paused_call.await;
    let frame = wait_for_frame("the launch", &|frame| frame["launches"][0]["pods"] == 1).await?;
    let launch = frame["launches"][0]["name"].as_str().unwrap();
    assert_contains_all(
        viewer.run_text(&["status"]).await?,
        &[launch, "waiting for EC2", "shop/precious", "1 on the way"],
    );
    assert_contains_all(
        viewer.run_text(&["explain", "pod/precious"]).await?,
        &["its node is on the way", launch, "yet to answer"],
    );
    paused_call.release();

    cluster.apply(get_example("small-pods")?).await?;
    cluster.apply(build_deployment(build_pod("costly", "90", "1Gi"), 2)).await?;
    let mut hostile = build_pod("hostile", "1", "1Gi");
    hostile["metadata"]["annotations"] = json!({"node.elotl.co/instance-type-regexp": "\u{1b}c\u{9b}2J"});
    cluster.apply(hostile).await?;
    let protected_node = cluster.wait_until_running("app=precious", 1).await?;
    let protected_node = get_node_name(&protected_node[0]).unwrap();
    cluster.wait_until_running("app=small", 6).await?;
    // Frames queue up, so the first that is read may be from before the last pod came or was bound.
    let frame = wait_for_frame("both nodes to open, and every pod to show", &|frame| {
        let nodes = frame["nodes"].as_array().unwrap().iter();
        nodes.clone().filter(|node| node["status"] == "open").count() == 2
            && nodes.map(|node| count_pods(&node["pods"])).sum::<u64>() == 7
            && count_pods(&frame["pending"]) == 3
    })
    .await?;

    // The costs match the instances' prices and the scaler's metric. The limits are those of the installed release.
    let launched_nodes = cluster.list_launched_nodes().await?;
    for node in frame["nodes"].as_array().unwrap() {
        let real = launched_nodes.iter().find(|it| node["name"] == it.instance.node.name).unwrap();
        let pods = count_pods(&node["pods"]);
        assert_eq!(
            (&node["hourlyCost"], pods),
            (&json!((real.instance.price + crate::harness::DISK_HOURLY_PRICE).dollars()), real.pods.len() as u64)
        );
    }
    let cost = frame["usage"]["hourlyCost"].as_f64();
    wait_until(
        "the metric",
        async || Ok(Some(cluster.scaler().sum_metric("berth_hourly_cost_dollars").await?) == cost),
    )
    .await?;
    assert_eq!(frame["limits"], json!({"hourlyCost": 1.0, "nodes": 5, "cpu": null, "gpus": null}));
    let status = viewer.run_text(&["status"]).await?;
    assert_contains_all(
        &status,
        &["small ×6", "shop/precious ×1", "would pass limits.hourlyCost", r"\u{1b}c", "3 pods wait"],
    );
    let estimated = viewer.run_text(&["status", "--set=spotPriceRatioEstimate=0.9"]).await?;
    assert!(estimated.contains("with spot at 90%") && !status.contains("Prices are"));
    assert_eq!(viewer.run_json(&["status", "-n=shop"]).await?["pending"], json!([]));

    let costly = cluster.list_pods("app=costly").await?.remove(0).metadata.name.unwrap();
    let event_text = wait_for_event(&cluster, &costly, &["LimitReached"]).await?;
    let explain = ["explain", "pod", &costly, "-n=default"];
    let text = viewer.run_text(&explain).await?;
    assert_contains_all(
        text,
        &["waits: a node for it would pass limits.hourlyCost", event_text.split_once(": ").unwrap().1],
    );
    let raised = viewer.run_json(&[&explain[..], &["--set=limits.hourlyCost=50"]].concat()).await?;
    assert_eq!(raised["verdict"], "node-planned", "{raised}");
    wait_for_event(&cluster, "hostile", &["NoNode"]).await?;
    let text = status + &viewer.run_text(&["explain", "pod/hostile", "-n=default"]).await?;
    assert!(!text.contains(|character: char| character.is_control() && character != '\n'), "{text:?}");

    // As a plugin, under the real kubectl.
    let plugins = cluster.supervisor().scratch();
    symlink(BERTH, plugins.join("kubectl-berth"))?;
    let mut kubectl = cluster.command(cluster.kubectl_path());
    kubectl.env("PATH", plugins).env("KUBECONFIG", &viewer.kubeconfig);
    kubectl.args(["berth", "explain", &format!("node/{protected_node}"), "--context", "viewer"]);
    let text = read_stdout(kubectl).await?;
    println!("$ kubectl berth explain node/{protected_node}\n{text}");
    assert_contains_all(text, &["cannot be removed", "shop/precious is marked pod.elotl.co/do-not-evict"]);
    let shared = launched_nodes.iter().find(|node| node.count_pods("small") > 0).unwrap();
    assert_contains_all(viewer.run_text(&["explain", "no", &shared.instance.node.name]).await?, &["is needed"]);

    let missing = viewer.run_text(&["explain", "pod/small"]).await.unwrap_err();
    assert_contains_all(missing, &[r#"the namespace "shop" has no pod "small""#]);
    let mut unauthorized = cluster.command(BERTH.as_ref());
    unauthorized.arg("status").env("KUBECONFIG", &viewer.kubeconfig);
    let error = read_stdout(unauthorized).await.unwrap_err().to_string();
    assert_contains_all(&error, &["default:nobody", "manifests/viewer.yaml"]);
    assert_eq!(error.lines().count(), 1, "{error}");

    cluster.scaler().terminate().await?;
    wait_for_frame("the warning", &|frame| frame["warnings"].to_string().contains("No scaler leads")).await.map(drop)
}
