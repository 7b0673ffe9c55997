//! Two replicas under a steady stream of pods: no creation fails, and nothing is launched twice.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use berth_api::labels;
use berth_e2e::{NAME, NAMESPACE, Replica, SandboxOptions, Server, aws::CallStage};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, ResourceExt, api::PostParams};
use serde_json::{Value, json};

use crate::harness::{Scenario, build_options, build_pod, retry_until_ok, wait_until};

/// Builds a pod that requires a shared node even without the mutation. On the dedicated node, it could leave the node
/// that was launched for it empty.
fn build_small_pod(name: &str) -> Value {
    let mut pod = build_pod(name, "10m", "8Mi");
    let term = json!({"matchExpressions": [{"key": labels::TENANCY, "operator": "In", "values": ["shared"]}]});
    pod["spec"]["affinity"] =
        json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}});
    pod
}

/// Whether a client that trusts only `authority` can talk to the replica's webhook.
async fn is_signed_by(replica: &Replica, ca: &reqwest::Certificate) -> Result<bool> {
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([ca.clone()]).build()?;
    Ok(client.post(format!("{}/mutate", replica.webhook_url())).send().await.is_ok())
}

async fn fetch_ca_certificates(cluster: &Scenario) -> Result<Vec<reqwest::Certificate>> {
    Ok(reqwest::Certificate::from_pem_bundle(&cluster.fetch_webhook_ca().await?)?)
}

async fn rotate_ca(cluster: &Scenario) -> Result<()> {
    let [old] = &fetch_ca_certificates(cluster).await?[..] else { panic!("the replicas made more than one CA") };
    for replica in cluster.replicas() {
        assert!(is_signed_by(replica, old).await?);
    }
    cluster.kubectl(&["annotate", "-n", NAMESPACE, &format!("secret/{NAME}-tls"), "berth.dev/rotate=now"]).await?;
    retry_until_ok("both replicas to serve from a new CA", async || {
        let trusted = fetch_ca_certificates(cluster).await?;
        ensure!(trusted.len() == 2, "{} CAs are trusted", trusted.len());
        for replica in cluster.replicas() {
            ensure!(is_signed_by(replica, &trusted[0]).await? && !is_signed_by(replica, old).await?);
        }
        Ok(())
    })
    .await
}

/// Waits until a scaler other than `previous_leader` is the leader, and prints how long that took.
async fn wait_for_failover(cluster: &Scenario, previous_leader: &Server, since: Instant, cause: &str) -> Result<()> {
    let other = cluster
        .replicas()
        .iter()
        .map(|replica| &replica.scaler)
        .find(|it| it.name() != previous_leader.name())
        .unwrap();
    wait_until("a new leader", async || Ok(other.sum_metric("berth_leader").await? == 1.0)).await?;
    println!("the other scaler led {:.1?} after {cause}", since.elapsed());
    Ok(())
}

async fn restart_replicas_sequentially(cluster: &Scenario) -> Result<()> {
    for replica in cluster.replicas() {
        // In this order, as the scaler's preStop hook has it.
        let webhook = replica.webhook.terminate().await?;
        let failover = wait_for_failover(cluster, &replica.scaler, Instant::now(), "SIGTERM");
        let (scaler, ()) = tokio::try_join!(replica.scaler.terminate(), failover)?;
        assert!(webhook.success() && scaler.success(), "{webhook}, {scaler}");
        tokio::try_join!(replica.webhook.restart(), replica.scaler.restart())?;
        cluster.wait_for_endpoint(replica).await?;
    }
    Ok(())
}

/// The last replica was the last to restart, so the first leads.
async fn kill_leader(cluster: &Scenario) -> Result<()> {
    let leader = &cluster.replicas()[0];
    assert_eq!(leader.scaler.sum_metric("berth_leader").await?, 1.0);
    let launch = cluster.aws().pause_next_call("ec2:CreateFleet", CallStage::Applied);
    cluster.apply(build_pod("in-flight", "4", "1Gi")).await?;
    let _paused_call = launch.await;
    leader.servers().into_iter().for_each(|server| server.kill());
    wait_for_failover(cluster, &leader.scaler, Instant::now(), "SIGKILL").await
}

#[tokio::test]
async fn a_ca_rotation_a_rolling_restart_and_a_killed_leader_fail_no_creation() -> Result<()> {
    let cluster = Scenario::start_without_berth(SandboxOptions { replicas: 2, ..build_options(&[]) }).await?;
    cluster.start_berth().await?;
    let (expects_mutation, done) = (Cell::new(true), Cell::new(false));
    let create_pods = async |interval: Duration, params: PostParams| {
        let pods = Api::<Pod>::default_namespaced(cluster.client());
        let mut created = 0;
        while !done.get() {
            let next = serde_json::from_value(build_small_pod(&format!("pod-{}-{created}", params.dry_run)))?;
            let stored = pods.create(&params, &next).await?;
            let is_mutated = stored.spec.as_ref().is_some_and(|spec| spec.node_selector.is_some());
            ensure!(is_mutated || !expects_mutation.get(), "{} was not mutated", stored.name_any());
            created += 1;
            tokio::time::sleep(interval).await;
        }
        Ok(created)
    };
    let operations = async {
        rotate_ca(&cluster).await?;
        restart_replicas_sequentially(&cluster).await?;
        expects_mutation.set(false);
        kill_leader(&cluster).await?;
        done.set(true);
        Ok(())
    };
    // Dry runs cost little, so they can come often enough to find a short gap.
    let dry_runs = create_pods(Duration::from_millis(10), PostParams { dry_run: true, ..Default::default() });
    let (stored, dry_run_count, ()) =
        tokio::try_join!(create_pods(Duration::from_millis(400), PostParams::default()), dry_runs, operations)?;

    cluster.wait_until_running("", stored + 1).await?;
    let launched_nodes = cluster.list_launched_nodes().await?;
    println!("{dry_run_count} dry runs, and {stored} pods on {} nodes", launched_nodes.len());
    assert!(launched_nodes.iter().all(|node| !node.pods.is_empty()), "a node was launched twice");
    assert_eq!(cluster.aws().list_instances().len(), launched_nodes.len());
    Ok(())
}
