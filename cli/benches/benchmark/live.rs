//! The scaler on the sandbox: a real control plane, with simulated AWS and kubelets.

use std::{
    io::{Write, stdout},
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use berth_api::launch::Launch;
use berth_cloudprovider::catalog::InstanceTypeSpec;
use berth_e2e::{Sandbox, retry_with_timeout};
use jiff::Timestamp;
use k8s_openapi::api::{
    apps::v1::{DaemonSet, ReplicaSet},
    core::v1::Pod,
};
use kube::Api;
use serde_json::json;

use crate::{
    compute_median, count_writes, get_hourly_cost,
    planning::{CatalogArgs, load_workload, run_plan_command},
    print_header, start_sandbox,
    steady_state::wait_for_steady_state,
};

pub const SHARED_NODES_SETTING: &str = "dedicatedNodes=false";
pub const NO_COST_LIMIT_SETTING: &str = "limits.hourlyCost=1000000";
pub const TIMEOUT: Duration = Duration::from_secs(1800);
const IDLE_MEASUREMENT_DURATION: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct LiveArgs {
    /// Workloads to apply, each to a new sandbox; as for the part `plan`
    #[arg(default_value = "web-2k")]
    workloads: Vec<String>,
    #[command(flatten)]
    catalog: CatalogArgs,
    /// Lone pods to time
    #[arg(long, default_value = "21")]
    lone_pods: usize,
    /// A further setting, as `KEY=VALUE`, for the workloads
    #[arg(long)]
    set: Vec<String>,
    /// How long consolidation may go on, once every pod runs, before the wait for rest is given up
    #[arg(long, value_name = "DURATION", default_value = "30m")]
    rest_within: humantime::Duration,
}

#[tokio::main]
pub async fn run(args: &LiveArgs) -> Result<()> {
    let temporary_directory = tempfile::tempdir()?;
    let catalog = args.catalog.resolve_path(temporary_directory.path())?;
    if args.lone_pods > 0 {
        measure_single_pod_latency(&start_with_catalog(&catalog, &[]).await?, args.lone_pods).await?;
    }

    let settings: Vec<_> = args.set.iter().map(String::as_str).chain([SHARED_NODES_SETTING]).collect();
    let cost_columns = ["Workload", "Offline, $/h", "Live, $/h", "÷ offline", "Nodes", "Applied, s", "All Running, s"];
    let usage_columns = ["berth's CPU, s", "kube-scheduler's, s", "Scaler's peak, MB", "Writes a pod"];
    let steady_state_columns = ["At rest after, s", "Then, $/h", "÷ offline", "Writes at rest"];
    print_header(&[&cost_columns[..], &usage_columns, &steady_state_columns].concat());
    for name in &args.workloads {
        let (workload, file) = load_workload(name, temporary_directory.path())?;
        let offline_cost = run_plan_command(&file, &catalog, &settings)?.plan.hourly_cost;
        let sandbox = start_with_catalog(&catalog, &settings).await?;
        let start_time = Instant::now();
        sandbox.kubectl(&["apply", "-f", &file.to_string_lossy()]).await?;
        let apply_seconds = start_time.elapsed().as_secs_f64();
        wait_until_all_running(&sandbox, workload.count_pods()).await?;
        let (running_seconds, live_cost) = (start_time.elapsed().as_secs_f64(), get_hourly_cost(&sandbox));
        let nodes = sandbox.aws().list_instances().iter().filter(|instance| instance.is_alive()).count();
        let name = file.file_name().unwrap_or_default().display();
        print!(
            "| {name} | {offline_cost:.2} | {live_cost:.2} | {:.4} | {nodes} | {apply_seconds:.1} | {running_seconds:.1} |",
            live_cost / offline_cost
        );

        retry_with_timeout(TIMEOUT, "every Launch to end", async || {
            ensure!(Api::<Launch>::all(sandbox.client()).list_metadata(&Default::default()).await?.items.is_empty());
            Ok(())
        })
        .await?;
        let [webhook, scaler] = [sandbox.webhook().get_resource_usage()?, sandbox.scaler().get_resource_usage()?];
        print!(
            " {:.1} | {:.1} | {} | {:.2} |",
            (webhook.cpu + scaler.cpu).as_secs_f64(),
            sandbox.find_component("kube-scheduler")?.get_resource_usage()?.cpu.as_secs_f64(),
            scaler.peak_bytes / 1_000_000,
            count_writes(&sandbox)? as f64 / workload.count_pods() as f64,
        );
        stdout().flush()?;

        let settle_duration = wait_for_steady_state(&sandbox, args.rest_within.into()).await?;
        let (cost, write_count) = (get_hourly_cost(&sandbox), count_writes(&sandbox)?);
        let cost = format!("{cost:.2} | {:.4}", cost / offline_cost);
        match settle_duration {
            Some(after) => {
                tokio::time::sleep(IDLE_MEASUREMENT_DURATION).await;
                println!(" {} | {cost} | {} |", after.as_secs(), count_writes(&sandbox)? - write_count);
            }
            None => println!(" Not within {} | {cost} | |", args.rest_within),
        }
    }
    Ok(())
}

/// Reads the controllers' status, since listing the pods would use more CPU than berth does.
pub async fn wait_until_all_running(sandbox: &Sandbox, pods: u64) -> Result<()> {
    retry_with_timeout(TIMEOUT, "every pod to run", async || {
        let sets = Api::<ReplicaSet>::all(sandbox.client()).list(&Default::default()).await?;
        let ready: i32 = sets.into_iter().filter_map(|set| set.status?.ready_replicas).sum();
        ensure!(ready as u64 == pods, "{ready} are ready");
        let daemons = Api::<DaemonSet>::all(sandbox.client()).list(&Default::default()).await?;
        let unavailable_count: i32 = daemons.into_iter().filter_map(|set| set.status?.number_unavailable).sum();
        ensure!(unavailable_count == 0, "{unavailable_count} nodes lack a DaemonSet's pod");
        Ok(())
    })
    .await
}

pub async fn start_with_catalog(catalog: &Path, settings: &[&str]) -> Result<Sandbox> {
    let set = settings.iter().chain(&[NO_COST_LIMIT_SETTING]).map(ToString::to_string).collect();
    let instance_types = InstanceTypeSpec::read_csv(std::fs::File::open(catalog)?)?;
    start_sandbox(|options| (options.set, options.instance_types) = (set, instance_types)).await
}

/// Measures from before each create request. The pods use the same host port, so each needs a new node.
async fn measure_single_pod_latency(sandbox: &Sandbox, count: usize) -> Result<()> {
    let pods = Api::<Pod>::default_namespaced(sandbox.client());
    let mut delays = Vec::new();
    // For 5 s after a CRD is established, the API server delays each creation of its kind by 2 s.
    tokio::time::sleep(Duration::from_secs(5)).await;
    for index in 0..count {
        let pod = serde_json::from_value(json!({
            "metadata": {"name": format!("lone-{index}"), "labels": {"app": "lone", "elotl-luna": "true"}},
            "spec": {"containers": [{
                "name": "main", "image": "busybox", "ports": [{"containerPort": 80, "hostPort": 80}],
                "resources": {"requests": {"cpu": "500m", "memory": "512Mi"}},
            }]},
        }))?;
        let send_time = Timestamp::now();
        pods.create(&Default::default(), &pod).await?;
        // Poll the simulator, so that the API server has no other load during the measurement.
        let launched = retry_with_timeout(TIMEOUT, "a launch", async || {
            let calls = sandbox.aws().list_calls("ec2:CreateFleet");
            calls.iter().map(|call| call.time).find(|time| *time > send_time).context("there is none")
        });
        delays.push(launched.await?.duration_since(send_time).as_secs_f64() * 1e3);
        sandbox.wait_until_running("app=lone", index + 1).await?;
        // Wait for the batch window to close, so that the next pod starts a new batch.
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
    print_header(&["Lone pods", "To CreateFleet: median, ms", "Slowest, ms"]);
    println!("| {count} | {:.1} | {:.1} |", compute_median(delays.clone()), delays.into_iter().fold(0.0, f64::max));
    Ok(())
}
