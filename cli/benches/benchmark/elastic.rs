//! Many ElasticWorkloads on the sandbox: the latency from a scale request to its Deployment, and the writes while idle.

use std::{
    num::NonZeroUsize,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use berth_api::elastic_workload::ElasticWorkload;
use berth_e2e::{Sandbox, ZONES, kubelets::build_foreign_node, retry_with_timeout};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::apps::v1::Deployment;
use kube::{
    Api,
    api::{ListParams, Patch, PatchParams, WatchEvent, WatchParams},
};
use serde_json::json;

use crate::{compute_median, count_writes, print_header, start_sandbox};

const CONVERGENCE_TIMEOUT: Duration = Duration::from_secs(900);
const IDLE_DURATION: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct ElasticArgs {
    /// ElasticWorkloads, each with one running pod in its source and one in its unit
    #[arg(long, default_value = "500")]
    workloads: NonZeroUsize,
    /// Scale requests to measure
    #[arg(long, default_value = "51")]
    scales: NonZeroUsize,
}

#[tokio::main]
pub async fn run(args: &ElasticArgs) -> Result<()> {
    let sandbox = start_sandbox(|_| {}).await?;
    let workload_count = args.workloads.get();
    create_workloads(&sandbox, workload_count).await?;
    wait_until_converged(&sandbox).await?;

    let initial_write_count = count_writes(&sandbox)?;
    tokio::time::sleep(IDLE_DURATION).await;
    let idle_write_count = count_writes(&sandbox)? - initial_write_count;

    let (mut write_latencies, mut scale_latencies) = (Vec::new(), Vec::new());
    for index in 0..args.scales.get() {
        let (name, replicas) = (format!("app-{}", index % workload_count), 3 + index / workload_count);
        write_latencies.push(measure_write_latency(&sandbox, index).await?);
        scale_latencies.push(measure_scale_latency(&sandbox, &name, replicas as i32).await?);
        // Lets the new pod start, so that each scale request is measured in isolation.
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    let (median_write, median_scale) = (compute_median(write_latencies), compute_median(scale_latencies.clone()));
    let max_scale = scale_latencies.into_iter().fold(0.0, f64::max);
    let idle_header = format!("Writes in {IDLE_DURATION:?} at rest");
    print_header(&[
        "ElasticWorkloads",
        "One API write, ms",
        "Scale: median, ms",
        "÷ write",
        "Slowest, ms",
        &idle_header,
    ]);
    println!(
        "| {workload_count} | {median_write:.1} | {median_scale:.1} | {:.1} | {max_scale:.1} | {idle_write_count} |",
        median_scale / median_write
    );
    Ok(())
}

fn build_deployment(name: &str, replicas: u32) -> Result<Deployment> {
    let labels = json!({"app": name});
    let pod = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "main", "image": "busybox"}]}});
    let spec = json!({"replicas": replicas, "selector": {"matchLabels": labels}, "template": pod});
    Ok(serde_json::from_value(json!({"metadata": {"name": name}, "spec": spec}))?)
}

async fn create_workloads(sandbox: &Sandbox, workload_count: usize) -> Result<()> {
    let nodes: Vec<_> =
        (0..workload_count / 40 + 2).map(|index| build_foreign_node(&format!("own-{index}"), ZONES[0])).collect();
    sandbox.apply(json!({"apiVersion": "v1", "kind": "List", "items": nodes})).await?;
    let (deployments, workloads) =
        (Api::default_namespaced(sandbox.client()), Api::default_namespaced(sandbox.client()));
    deployments.create(&Default::default(), &build_deployment("plain", 0)?).await?;
    let create_workload = async |index| {
        let name = format!("app-{index}");
        let source = json!({"kind": "Deployment", "name": name, "max": 1});
        let spec = json!({"replicas": 2, "sourceTarget": source, "elasticUnit": [{"name": "extra"}]});
        deployments.create(&Default::default(), &build_deployment(&name, 1)?).await?;
        workloads.create(&Default::default(), &ElasticWorkload::new(&name, serde_json::from_value(spec)?)).await?;
        anyhow::Ok(())
    };
    stream::iter(0..workload_count).map(create_workload).buffer_unordered(4).try_collect().await
}

/// Waits until every workload is available and berth has stopped writing.
async fn wait_until_converged(sandbox: &Sandbox) -> Result<()> {
    retry_with_timeout(CONVERGENCE_TIMEOUT, "every workload to be available", async || {
        let initial_write_count = count_writes(sandbox)?;
        for workload in Api::<ElasticWorkload>::all(sandbox.client()).list(&Default::default()).await? {
            let conditions = workload.status.unwrap_or_default().conditions;
            ensure!(conditions.iter().any(|condition| condition.reason == "Available"), "{conditions:?}");
        }
        ensure!(count_writes(sandbox)? == initial_write_count, "berth is still writing");
        Ok(())
    })
    .await
}

/// Returns the round-trip time in milliseconds of a patch to a Deployment that berth does not manage.
async fn measure_write_latency(sandbox: &Sandbox, index: usize) -> Result<f64> {
    let patch = Patch::Merge(json!({"metadata": {"labels": {"write": index.to_string()}}}));
    let start_time = Instant::now();
    Api::<Deployment>::default_namespaced(sandbox.client()).patch("plain", &PatchParams::default(), &patch).await?;
    Ok(start_time.elapsed().as_secs_f64() * 1e3)
}

/// Returns the milliseconds from the request to `/scale` until a watch shows the clone's new replica count.
async fn measure_scale_latency(sandbox: &Sandbox, name: &str, replicas: i32) -> Result<f64> {
    let deployments = Api::<Deployment>::default_namespaced(sandbox.client());
    let field_selector = format!("metadata.name={name}-unit-extra");
    let list = deployments.list(&ListParams::default().fields(&field_selector)).await?;
    let version = list.metadata.resource_version.unwrap_or_default();
    let mut changes = deployments.watch(&WatchParams::default().fields(&field_selector), &version).await?.boxed();

    let workloads = Api::<ElasticWorkload>::default_namespaced(sandbox.client());
    // The watch has taken the pooled connection, and a new one would cost a handshake and a delayed ACK.
    workloads.get(name).await?;
    let patch = Patch::Merge(json!({"spec": {"replicas": replicas}}));
    let start_time = Instant::now();
    workloads.patch_scale(name, &PatchParams::default(), &patch).await?;
    loop {
        match changes.try_next().await?.context("the watch ended before the clone was scaled")? {
            WatchEvent::Modified(Deployment { spec, .. }) if spec.replicas == Some(replicas - 1) => {
                return Ok(start_time.elapsed().as_secs_f64() * 1e3);
            }
            WatchEvent::Error(status) => bail!("the watch failed: {status:?}"),
            _ => {}
        }
    }
}
