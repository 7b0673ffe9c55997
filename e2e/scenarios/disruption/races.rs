//! Protected pods are bound to nodes at each step of their removal, and the scaler is killed in the middle of drains.
//! `BERTH_SEED` picks another order, and `BERTH_ROUNDS` repeats it.

use anyhow::{Context, Result, ensure};
use berth_api::labels;
use berth_e2e::kubelets::{READY_AFTER, STOP_AFTER};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, ResourceExt};
use serde_json::json;

use super::{DO_NOT_EVICT, add_annotation, build_disruption_budget, has_disruption_taint, is_ready, wait_until_ready};
use crate::{
    harness::{Scenario, build_deployment, build_pod, get_node_name, read_env_number, retry_until_ok, wait_until},
    recorders::{CountRangeRecorder, list_evicted_pods},
};

/// Every node is always expired, and a cancelled drain is retried soon.
const CONTINUOUS_EXPIRATION: [&str; 5] = [
    "scaleDown.maxNodeAge=0s",
    "scaleDown.budget=1",
    "scaleDown.settleDuration=1s",
    "scaleDown.nodeUnneededDuration=2s",
    "scaleDown.consolidate=false",
];

#[derive(Clone, Copy, Debug)]
enum DrainPhase {
    Tainted,
    Evicting,
    SurgingSingleReplica,
}

impl DrainPhase {
    fn is_reached(self, pods: &[&Pod]) -> bool {
        match self {
            Self::Tainted => pods.iter().filter(|pod| is_ready(pod)).count() > 1,
            Self::Evicting => {
                pods.iter().any(|pod| pod.metadata.deletion_timestamp.is_some()) && pods.iter().any(|pod| is_ready(pod))
            }
            Self::SurgingSingleReplica => {
                pods.iter().any(|pod| pod.annotations().contains_key(labels::SURGE_ANNOTATION) && is_ready(pod))
            }
        }
    }

    /// Waits for a node to be at this step, and returns its name.
    async fn wait_for_node(self, cluster: &Scenario) -> Result<String> {
        retry_until_ok(&format!("a node at the step {self:?}"), async || {
            let (nodes, pods) = (cluster.list_nodes().await?, cluster.list_pods("").await?);
            let list_pods_on =
                |node: &str| pods.iter().filter(|pod| get_node_name(pod) == Some(node)).collect::<Vec<_>>();
            let mut tainted_nodes = nodes.iter().filter(|node| has_disruption_taint(node)).map(Node::name_any);
            tainted_nodes.find(|node| self.is_reached(&list_pods_on(node))).context("none is")
        })
        .await
    }
}

async fn create_protected_pod_on(cluster: &Scenario, name: &str, node: &str) -> Result<()> {
    let mut protected = add_annotation(build_pod(name, "10m", "16Mi"), DO_NOT_EVICT, "true");
    protected["spec"]["nodeName"] = json!(node);
    Api::<Pod>::default_namespaced(cluster.client())
        .create(&Default::default(), &serde_json::from_value(protected)?)
        .await?;
    Ok(())
}

async fn check_removal_is_cancelled(cluster: &Scenario, name: &str, node: &str) -> Result<()> {
    let nodes = Api::<Node>::all(cluster.client());
    wait_until("the removal to be undone", async || Ok(!has_disruption_taint(&nodes.get(node).await?))).await?;
    wait_until_ready(cluster, &format!("app={name}"), 1).await?;
    cluster.kubectl(&["delete", "pod", name]).await.map(drop)
}

/// If an eviction's client is killed, Kubernetes counts the eviction against the budget for two minutes. The patch
/// clears that.
async fn crash_and_restart(cluster: &Scenario) -> Result<()> {
    cluster.scaler().kill();
    let clear_disrupted_pods = r#"--patch={"status": {"disruptedPods": null}}"#;
    cluster.kubectl(&["patch", "pdb", "web", "--subresource=status", "--type=merge", clear_disrupted_pods]).await?;
    cluster.scaler().restart().await
}

#[tokio::test]
async fn no_protected_pod_is_evicted_no_budget_broken_and_no_node_left_tainted() -> Result<()> {
    let cluster = Scenario::start(&["scaleDown.nodeUnneededDuration=0s", "scaleDown.settleDuration=3s"]).await?;
    // An empty node.
    cluster.apply(build_pod("brief", "100m", "64Mi")).await?;
    let node = cluster.get_node_of(&cluster.wait_until_running("app=brief", 1).await?[0]).await?.name_any();
    cluster.kubectl(&["delete", "pod", "brief", "--wait=false"]).await?;
    wait_until("the empty node to be tainted", async || {
        Ok(cluster.list_nodes().await?.iter().any(has_disruption_taint))
    })
    .await?;
    create_protected_pod_on(&cluster, "protected", &node).await?;
    let build_slow_pod =
        |name| add_annotation(add_annotation(build_pod(name, "100m", "64Mi"), STOP_AFTER, "1s"), READY_AFTER, "1s");
    for object in [
        build_deployment(build_slow_pod("web"), 3),
        build_deployment(build_slow_pod("lone"), 1),
        build_disruption_budget("web", "web", 2),
    ] {
        cluster.apply(object).await?;
    }
    wait_until_ready(&cluster, "app in (web, lone)", 4).await?;
    check_removal_is_cancelled(&cluster, "protected", &node).await?;
    assert_eq!(cluster.aws().list_instances().len(), 1);

    let (single_replica, web) = (
        CountRangeRecorder::start(&cluster, "app=lone", is_ready).await?,
        CountRangeRecorder::start(&cluster, "app=web", is_ready).await?,
    );
    let is_disrupted = |node: &Node| {
        node.spec.iter().flat_map(|spec| spec.taints.iter().flatten()).any(|it| it.value.as_deref() == Some("expired"))
    };
    let disrupted = CountRangeRecorder::start(&cluster, "", is_disrupted).await?;
    cluster.install(&CONTINUOUS_EXPIRATION).await?;
    let mut rng = fastrand::Rng::with_seed(read_env_number("BERTH_SEED", 1));
    for round in 0..read_env_number("BERTH_ROUNDS", 1) {
        let mut phases = [DrainPhase::Tainted, DrainPhase::Evicting, DrainPhase::SurgingSingleReplica];
        rng.shuffle(&mut phases);
        for (step, phase) in phases.into_iter().enumerate() {
            // The restart also clears the backoff of a node whose drain was cancelled.
            crash_and_restart(&cluster).await?;
            let (name, node) = (format!("protected-{round}-{step}"), phase.wait_for_node(&cluster).await?);
            let crashes = step == 0 || rng.bool();
            if crashes {
                cluster.scaler().kill();
            }
            create_protected_pod_on(&cluster, &name, &node).await?;
            if crashes {
                crash_and_restart(&cluster).await?;
            }
            check_removal_is_cancelled(&cluster, &name, &node)
                .await
                .with_context(|| format!("at {phase:?}; crashes: {crashes}"))?;
        }
    }

    // Killed wherever it is, and restarted with nothing to do.
    cluster.install(&[]).await?;
    crash_and_restart(&cluster).await?;
    retry_until_ok("every node to be plain again", async || {
        for node in cluster.list_nodes().await? {
            let spec = node.spec.unwrap_or_default();
            ensure!(spec.taints.is_none() && spec.unschedulable.is_none(), "{spec:?}");
        }
        ensure!(
            cluster
                .list_pods("")
                .await?
                .iter()
                .all(|pod| pod.owner_references().iter().any(|it| it.kind == "ReplicaSet"))
        );
        Ok(())
    })
    .await?;
    wait_until_ready(&cluster, "", 4).await?;
    assert!(list_evicted_pods(&cluster)?.iter().all(|name| !name.starts_with("protected")));
    assert_eq!((single_replica.get_min(), disrupted.get_max()), (1, 1));
    assert!(web.get_min() >= 2);
    Ok(())
}
