//! Seeded rounds in which AWS faults are injected and the scaler is killed at each step of a launch and of a removal.

use std::{collections::BTreeSet, time::Duration};

use anyhow::Context;
use berth_api::labels;
use berth_e2e::{
    ZONES,
    aws::{CallStage, Scope},
};
use fastrand::Rng;
use futures::{FutureExt, future::BoxFuture};
use k8s_openapi::api::core::v1::{Node, NodeSpec};
use tokio::time::sleep;

use super::*;
use crate::harness::{build_deployment, build_pod, read_env_number};

const NODE_LIMIT: usize = 5;

#[tokio::test]
async fn kills_and_faults_leak_nothing_and_launch_nothing_twice() -> Result<()> {
    run_rounds(15).await
}

#[tokio::test]
#[ignore = "takes minutes"]
async fn long_two_hundred_kills() -> Result<()> {
    run_rounds(200).await
}

async fn run_rounds(min_kill_count: usize) -> Result<()> {
    let limit = format!("limits.nodes={NODE_LIMIT}");
    let cluster = start_with_instance_types(&EQUIVALENT_TYPES, &[&limit, "launch.avoidDuration=2s"]).await?;
    let mut kill_count = 0;
    for seed in read_env_number("BERTH_SEED", 1).. {
        kill_count += run_round(&cluster, seed).await.with_context(|| format!("in the round of BERTH_SEED={seed}"))?;
        if kill_count >= min_kill_count {
            break;
        }
    }
    println!("{kill_count} kills, {} instances", cluster.aws().list_instances().len());
    Ok(())
}

/// Where the scaler is killed.
#[derive(Clone, Copy, Debug)]
enum KillPoint {
    /// Its call is lost.
    Call(&'static str, CallStage),
    /// Its call takes effect after the process is killed.
    LateCall(&'static str),
    ResponseRecorded,
    /// A Node satisfies this predicate.
    NodeMatches(fn(&NodeSpec) -> bool),
}

fn has_taint(node: &NodeSpec, key: &str) -> bool {
    node.taints.iter().flatten().any(|taint| taint.key == key)
}

/// Returns the number of kills.
async fn run_round(cluster: &Scenario, seed: u64) -> Result<usize> {
    let (aws, mut rng) = (cluster.aws(), Rng::with_seed(seed));
    let pod_count = rng.usize(2..=NODE_LIMIT);
    aws.update_faults(|faults| {
        *faults = Faults {
            throttling_probability: 0.1,
            lost_response_probability: 0.25,
            partial_fleet_probability: 0.4,
            page_size: 5,
            ..Faults::default()
        };
        faults.visibility_lag = Duration::from_millis(rng.u64(..2000));
        faults.exhaust_capacity(Scope::zone(ZONES[rng.usize(..ZONES.len())]));
        faults.rng = rng.fork();
    });
    let initial_count = aws.list_instances().len();

    let fleet = if seed.is_multiple_of(2) {
        KillPoint::LateCall("ec2:CreateFleet")
    } else {
        KillPoint::Call("ec2:CreateFleet", CallStage::Applied)
    };
    let launch = [
        KillPoint::Call("ec2:CreateLaunchTemplate", CallStage::Received),
        KillPoint::Call("ec2:CreateLaunchTemplate", CallStage::Applied),
        KillPoint::Call("ec2:CreateFleet", CallStage::Received),
        fleet,
        KillPoint::ResponseRecorded,
        KillPoint::NodeMatches(|_| true),
        KillPoint::NodeMatches(|node| !has_taint(node, labels::STARTUP_TAINT)),
        KillPoint::NodeMatches(|node| {
            !has_taint(node, labels::STARTUP_TAINT) && !has_taint(node, labels::RESERVATION_TAINT)
        }),
    ];
    // A distinct memory request gives each round its own node group and launch template.
    let workload = build_deployment(build_pod("load", "3", &format!("{}Mi", 100 + seed % 5000)), pod_count);
    let start = async || cluster.apply(&workload).await.map(drop);
    let mut kill_count = kill_at_each_point(cluster, &launch, start, async || {
        cluster.wait_until_running("app=load", pod_count).await.map(drop)
    })
    .await?;

    wait_for_garbage_collection(cluster).await?;
    let instances = &aws.list_instances()[initial_count..];
    ensure!(instances.len() == pod_count, "{} instances were launched for {pod_count} pods", instances.len());
    ensure!(instances.iter().all(Instance::is_alive), "an instance was terminated under its pod");
    let provider_id = |node: Node| node.spec.and_then(|spec| spec.provider_id).unwrap_or_default();
    let with_node: BTreeSet<_> = cluster.list_nodes().await?.into_iter().map(provider_id).collect();
    ensure!(
        with_node == instances.iter().map(|it| it.node.provider_id.clone()).collect(),
        "Nodes and instances differ"
    );

    let removal =
        [CallStage::Received, CallStage::Applied].map(|stage| KillPoint::Call("ec2:TerminateInstances", stage));
    let end = async || retry_until_ok("every node to go", async || check_no_nodes(cluster).await).await;
    kill_count += kill_at_each_point(cluster, &removal, async || cluster.delete_workloads().await, end).await?;
    ensure!(aws.list_instances().len() == initial_count + pod_count, "an instance was launched for no pod");
    ensure!(count_peak_instances(&aws.list_instances()) <= NODE_LIMIT, "limits.nodes was exceeded");
    Ok(kill_count)
}

/// Kills and restarts the scaler at each of `kill_points` between `start` and `end`. Injected faults may make it skip
/// one.
async fn kill_at_each_point(
    cluster: &Scenario,
    kill_points: &[KillPoint],
    start: impl AsyncFn() -> Result<()>,
    end: impl AsyncFn() -> Result<()>,
) -> Result<usize> {
    let mut kill_count = 0;
    for kill_point in kill_points {
        let kill = kill_when(cluster, *kill_point);
        let progress = async {
            if kill_count == 0 {
                start().await?
            } else {
                cluster.scaler().start()?
            }
            end().await
        };
        tokio::select! {
            biased;
            result = progress => return result.map(|()| kill_count).with_context(|| format!("before {kill_point:?}")),
            killed = kill => killed?,
        }
        kill_count += 1;
    }
    cluster.scaler().restart().await?;
    end().await.map(|()| kill_count)
}

/// Sets the breakpoint before the returned future is polled.
fn kill_when(cluster: &Scenario, kill_point: KillPoint) -> BoxFuture<'_, Result<()>> {
    let breakpoint = match kill_point {
        KillPoint::Call(action, stage) => Some(cluster.aws().pause_next_call(action, stage)),
        KillPoint::LateCall(action) => Some(cluster.aws().pause_next_call(action, CallStage::Received)),
        _ => None,
    };
    async move {
        let call = match breakpoint {
            Some(breakpoint) => Some(breakpoint.await),
            None => None,
        };
        // Until the scaler has started, a kill would test nothing.
        while call.is_none() && !(cluster.scaler().metrics().await.is_ok() && has_reached(cluster, kill_point).await?) {
            sleep(Duration::from_millis(10)).await;
        }
        cluster.scaler().kill();
        if let (KillPoint::LateCall(_), Some(call)) = (kill_point, call) {
            call.release();
        }
        Ok(())
    }
    .boxed()
}

async fn has_reached(cluster: &Scenario, kill_point: KillPoint) -> Result<bool> {
    let nodes = cluster.list_nodes().await?;
    let mut nodes = nodes.iter().filter_map(|node| node.spec.as_ref());
    let is_filled = |launch: &Launch| launch.status.as_ref().is_some_and(|status| !status.instances.is_empty());
    Ok(match kill_point {
        KillPoint::NodeMatches(stage) => nodes.any(stage),
        _ => nodes.next().is_some() || list_launches(cluster).await?.iter().any(is_filled),
    })
}
