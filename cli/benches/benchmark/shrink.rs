//! Halves every Deployment of a running workload, and lets consolidation settle.

use anyhow::{Context, Result};

use crate::{
    get_hourly_cost,
    live::{SHARED_NODES_SETTING, TIMEOUT, start_with_catalog, wait_until_all_running},
    planning::{CatalogArgs, load_workload, run_plan_command},
    print_header,
    steady_state::{count_evictions, wait_for_steady_state},
};

/// Shortens the default delays. The disruption budget and the minimum saving keep their defaults.
const SHORT_DELAY_SETTINGS: [&str; 4] = [
    SHARED_NODES_SETTING,
    "scaleDown.nodeUnneededDuration=8s",
    "scaleDown.minNodeAge=16s",
    "scaleDown.settleDuration=200ms",
];

#[derive(clap::Args)]
pub struct ShrinkArgs {
    /// Workloads, each on a new sandbox; as for the part `plan`
    #[arg(default_value = "web-2k")]
    workloads: Vec<String>,
    #[command(flatten)]
    catalog: CatalogArgs,
}

#[tokio::main]
pub async fn run(args: &ShrinkArgs) -> Result<()> {
    let temporary_directory = tempfile::tempdir()?;
    let catalog = args.catalog.resolve_path(temporary_directory.path())?;
    let cost_columns = ["Workload", "Pods left", "Before, $/h", "Settled, $/h", "Offline, $/h", "÷ offline"];
    print_header(&[&cost_columns[..], &["Evictions", "Nodes removed", "Launched", "Took, s"]].concat());
    for name in &args.workloads {
        let (mut workload, file) = load_workload(name, temporary_directory.path())?;
        let sandbox = start_with_catalog(&catalog, &SHORT_DELAY_SETTINGS).await?;
        sandbox.kubectl(&["apply", "-f", &file.to_string_lossy()]).await?;
        wait_until_all_running(&sandbox, workload.count_pods()).await?;
        let (initial_cost, initial_instance_count) = (get_hourly_cost(&sandbox), sandbox.aws().list_instances().len());

        workload.services.iter_mut().for_each(|service| service.replicas = service.replicas.div_ceil(2));
        let halved = temporary_directory.path().join("halved.json");
        workload.write(&halved)?;
        sandbox.kubectl(&["apply", "-f", &halved.to_string_lossy()]).await?;
        let settle_duration = wait_for_steady_state(&sandbox, TIMEOUT).await?.context("it has not settled")?;
        let evictions = count_evictions(&sandbox).await?;
        wait_until_all_running(&sandbox, workload.count_pods()).await?;

        let (settled_cost, offline_cost) =
            (get_hourly_cost(&sandbox), run_plan_command(&halved, &catalog, &[SHARED_NODES_SETTING])?.plan.hourly_cost);
        let instances = sandbox.aws().list_instances();
        println!(
            "| {} | {} | {initial_cost:.2} | {settled_cost:.2} | {offline_cost:.2} | {:.3} | {evictions} | {} | {} | {} |",
            file.file_name().unwrap_or_default().display(),
            workload.count_pods(),
            settled_cost / offline_cost,
            instances.iter().filter(|instance| !instance.is_alive()).count(),
            instances.len() - initial_instance_count,
            settle_duration.as_secs(),
        );
    }
    Ok(())
}
