//! The real scaler on clusters up to Kubernetes' size limit, which it lists and watches from a fake API server.

mod commands;
mod fake_api_server;
mod objects;

use std::{
    collections::HashMap,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use berth_cloudprovider::catalog::{Catalog, InstanceTypeSpec};
use berth_config::Settings;
use berth_e2e::{
    Server, Supervisor, ZONES,
    aws::{self, SimulatedAws},
    retry_until_ok,
};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use self::{
    fake_api_server::{FakeApiServer, Listing},
    objects::{NamespacedService, assign_namespaces, build_listings},
};
use crate::{
    BERTH, compute_median,
    live::{NO_COST_LIMIT_SETTING, SHARED_NODES_SETTING},
    planning::{CatalogArgs, load_workload, run_plan_command},
    print_header,
    workload::Service,
};

const SEARCH_METRIC: &str = "berth_consolidation_duration_seconds";
const SAMPLE_COUNT: usize = 21;
const TIMEOUT: Duration = Duration::from_secs(300);

#[derive(clap::Args)]
pub struct ScaleArgs {
    /// Workloads, as for the part `plan`. Each runs on nodes of 16 CPUs
    #[arg(default_values = ["web-15k", "web-30k", "web-150k"])]
    workloads: Vec<String>,
    #[command(flatten)]
    catalog: CatalogArgs,
}

#[tokio::main]
pub async fn run(args: &ScaleArgs) -> Result<()> {
    let temporary_directory = tempfile::tempdir()?;
    let catalog_file = args.catalog.resolve_path(temporary_directory.path())?;
    let instance_types = InstanceTypeSpec::read_csv(std::fs::File::open(&catalog_file)?)?;
    let catalog = Catalog::offline(&instance_types, &ZONES, &Settings::default());
    let memory = ["Nodes", "Pods", "A pod, KB", "Listed in, s", "Resident, MB", "Peak, MB"];
    let times = ["Plain pod, ms", "With rules, ms", "Search, ms", "Pod meanwhile, ms", "Half empty, ms"];
    print_header(&[&memory[..], &times].concat());
    let mut command_rows = Vec::new();
    for name in &args.workloads {
        let (workload, file) = load_workload(name, temporary_directory.path())?;
        let plan =
            run_plan_command(&file, &catalog_file, &[SHARED_NODES_SETTING, "binPackingNodeTypeRegexp=[.]4xlarge$"])?
                .plan;
        let largest = assign_namespaces(&workload)
            .into_iter()
            .filter(|it| it.service.spread)
            .max_by_key(|it| it.service.replicas);
        let largest = largest.context("no workload spreads over zones")?;
        // No node has this much free capacity.
        let with_rules = Service { cpu_milli: 16_000, one_per_host: true, ..largest.service.clone() };
        let plain = Service { name: "plain".into(), spread: false, one_per_host: false, ..with_rules.clone() };
        let [plain, with_rules] = [plain, with_rules]
            .map(|service| NamespacedService { service, namespace: largest.namespace.clone(), ..largest }.build_pod());

        let full_listings = Arc::new(build_listings(&workload, &plan, &catalog, 1)?);
        let (pods, write_pod) = &full_listings["pods"];
        print!("| {} | {pods} | {:.1} |", plan.nodes.len(), write_pod(1).len() as f64 / 1e3);
        let mut idle = BenchmarkFixture::start(&full_listings, &instance_types, "scaleDown.consolidate=false").await?;
        let times = [idle.measure_latency(&plain).await?, idle.measure_latency(&with_rules).await?];
        let resident = idle.scaler.get_resource_usage()?.resident_bytes / 1_000_000;
        idle.relist().await?;
        let peak = idle.scaler.get_resource_usage()?.peak_bytes / 1_000_000;
        print!(" {:.1} | {resident} | {peak} | {:.2} | {:.2} |", idle.list_duration.as_secs_f64(), times[0], times[1]);
        let cells = commands::measure_commands(&idle.supervisor, &full_listings, &catalog_file).await?.join(" | ");
        command_rows.push(format!("| {} | {cells} | {} |", plan.nodes.len(), idle.measure_scrape().await?));
        drop(idle);

        let no_delay_setting = "scaleDown.nodeUnneededDuration=0s";
        let mut searching = BenchmarkFixture::start(&full_listings, &instance_types, no_delay_setting).await?;
        let search = searching.measure_search_duration().await?;
        print!(" {search:.0} | {:.2} |", searching.measure_latency(&with_rules).await?);
        drop(searching);

        let half_listings = Arc::new(build_listings(&workload, &plan, &catalog, 2)?);
        println!(
            " {:.0} |",
            BenchmarkFixture::start(&half_listings, &instance_types, no_delay_setting)
                .await?
                .measure_search_duration()
                .await?
        );
    }
    print_header(&[&["Nodes"][..], &commands::TITLES, &["/metrics"]].concat());
    command_rows.iter().for_each(|row| println!("{row}"));
    Ok(())
}

/// The fields are declared in drop order.
struct BenchmarkFixture {
    scaler: Server,
    supervisor: Supervisor,
    _aws: SimulatedAws,
    api: FakeApiServer,
    list_duration: Duration,
}

impl BenchmarkFixture {
    async fn start(
        objects: &Arc<HashMap<&'static str, Listing>>,
        instance_types: &[InstanceTypeSpec],
        setting: &str,
    ) -> Result<Self> {
        let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join("benchmark");
        std::fs::create_dir_all(&dir)?;
        let (api, supervisor) = (FakeApiServer::start(objects.clone()).await?, Supervisor::new(&dir)?);
        let aws = SimulatedAws::start(aws::AccountConfig {
            cluster_name: "large".into(),
            cluster_endpoint: api.url.clone(),
            cluster_ca: "none".into(),
            instance_types: instance_types.to_vec(),
            zones: ZONES.map(Into::into).into(),
        })
        .await?;
        // Disable the batch window, so that only computation is measured.
        let extra_settings = [setting, "launch.batchIdle=0s", SHARED_NODES_SETTING, NO_COST_LIMIT_SETTING];
        let settings: Vec<_> = aws.get_settings().into_iter().chain(extra_settings.map(String::from)).collect();
        let scaler = Server::new_standalone_scaler(&supervisor, Path::new(BERTH), &aws, &api.url, &settings)?;
        let start_time = Instant::now();
        scaler.restart().await?;
        Ok(Self { list_duration: start_time.elapsed(), scaler, supervisor, _aws: aws, api })
    }

    /// The median, in milliseconds, from the watch event of an unschedulable pod until its Launch arrives.
    async fn measure_latency(&mut self, pod: &Value) -> Result<f64> {
        let mut times = Vec::new();
        for serial in 0..SAMPLE_COUNT {
            // Not a multiple of the scaler's periods.
            sleep(Duration::from_millis(173)).await;
            let mut pod: Value = serde_json::from_str(&pod.to_string().replace("SERIAL", &format!("new-{serial}")))?;
            pod["status"] =
                json!({"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]});
            let send_time = Instant::now();
            self.api.send("pods", "ADDED", &pod)?;
            let (arrival_time, launch) = timeout(TIMEOUT, self.wait_for_single_pod_launch(send_time)).await??;
            times.push((arrival_time - send_time).as_secs_f64() * 1e3);
            self.api.send("pods", "DELETED", &pod)?;
            sleep(Duration::from_millis(300)).await;
            self.api.send("launches", "DELETED", &launch)?;
        }
        Ok(compute_median(times))
    }

    /// Skips the Launches of consolidations, which never complete in this fixture.
    async fn wait_for_single_pod_launch(&mut self, since: Instant) -> Result<(Instant, Value)> {
        loop {
            let (arrival_time, launch) = self.api.launches.recv().await.context("the server ended")?;
            let nominations: Vec<HashMap<String, u32>> = serde_json::from_value(launch["spec"]["seats"].clone())?;
            if arrival_time > since && nominations.iter().flat_map(HashMap::values).sum::<u32>() == 1 {
                return Ok((arrival_time, launch));
            }
            self.api.send("launches", "DELETED", &launch)?;
        }
    }

    async fn relist(&mut self) -> Result<()> {
        let before = *self.api.pod_watches.borrow();
        ["pods", "nodes", "replicasets", "deployments"]
            .into_iter()
            .try_for_each(|resource| self.api.expire(resource))?;
        timeout(TIMEOUT, self.api.pod_watches.wait_for(|count| *count > before)).await??;
        self.scaler.wait_until_ready(async || self.scaler.check_readiness().await).await
    }

    /// The median time of a scrape, and its size.
    async fn measure_scrape(&self) -> Result<String> {
        let (mut times, mut bytes) = (Vec::new(), 0);
        for _ in 0..SAMPLE_COUNT {
            let send_time = Instant::now();
            bytes = self.scaler.metrics().await?.len();
            times.push(send_time.elapsed().as_secs_f64() * 1e3);
        }
        Ok(format!("{:.1} ms, {} KB", compute_median(times), bytes / 1000))
    }

    /// The mean, in milliseconds, of the first searches for a consolidation.
    async fn measure_search_duration(&self) -> Result<f64> {
        retry_until_ok("a search", async || {
            let count = self.scaler.sum_metric(&format!("{SEARCH_METRIC}_count")).await?;
            ensure!(count > 0.0, "none has ended");
            Ok(self.scaler.sum_metric(&format!("{SEARCH_METRIC}_sum")).await? / count * 1e3)
        })
        .await
    }
}
