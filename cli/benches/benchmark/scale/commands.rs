//! The commands that read a whole cluster, as a user runs them.

use std::{
    collections::HashMap,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use berth_e2e::{KUBECONFIG, Supervisor};
use serde_json::Value;

use super::{TIMEOUT, fake_api_server::Listing};
use crate::{
    BERTH,
    live::{NO_COST_LIMIT_SETTING, SHARED_NODES_SETTING},
};

pub const TITLES: [&str; 5] = ["status", "explain pod", "explain node", "plan --cluster", "doctor --only cluster"];
const SAMPLE_PERIOD: Duration = Duration::from_millis(5);

/// Returns a cell for each of [`TITLES`]. Each command's output must show that it read the whole cluster.
pub async fn measure_commands(
    supervisor: &Supervisor,
    objects: &HashMap<&str, Listing>,
    catalog: &Path,
) -> Result<Vec<String>> {
    let ((pods, write_pod), (nodes, _)) = (&objects["pods"], &objects["nodes"]);
    let last: Value = serde_json::from_str(&write_pod(pods - 1))?;
    let [namespace, pod, node] = [&last["metadata"]["namespace"], &last["metadata"]["name"], &last["spec"]["nodeName"]]
        .map(|text| text.as_str().unwrap_or_default());
    let catalog_flag = format!("--catalog={}", catalog.display());
    let commands: [(&[&str], _); TITLES.len()] = [
        (&["status", &catalog_flag], format!("{nodes} nodes: $")),
        (&["explain", "pod", pod, "-n", namespace, &catalog_flag], format!("is on the node {node}")),
        (&["explain", "node", node, &catalog_flag], "It is a shared node".into()),
        (&["plan", "--cluster", &catalog_flag], format!("would replace {nodes} nodes")),
        (&["doctor", "--only=cluster"], "would deny the pods of none".into()),
    ];
    let mut cells = Vec::new();
    for (args, expected) in commands {
        cells.push(measure_command(supervisor, args, &expected).await?);
    }
    Ok(cells)
}

async fn measure_command(supervisor: &Supervisor, args: &[&str], expected: &str) -> Result<String> {
    let mut command = supervisor.command(BERTH);
    command
        .args(args)
        .args(["--set", SHARED_NODES_SETTING, "--set", NO_COST_LIMIT_SETTING])
        .env("KUBECONFIG", supervisor.scratch().join(KUBECONFIG));
    let process = supervisor.create_process(args[0], command)?;
    let (start_time, mut peak) = (Instant::now(), 0);
    process.start()?;
    // Linux reports peak memory only while the process is running.
    while process.exit_status().is_none() && start_time.elapsed() < TIMEOUT {
        peak = process.get_resource_usage().map_or(peak, |usage| usage.peak_bytes);
        tokio::time::sleep(SAMPLE_PERIOD).await;
    }
    let (seconds, succeeded) =
        (start_time.elapsed().as_secs_f64(), process.exit_status().is_some_and(|it| it.success()));
    ensure!(
        succeeded && process.read_log().contains(expected),
        "{args:?} did not say {expected:?}:\n{}",
        process.read_log_tail(9)
    );
    Ok(format!("{seconds:.1} s, {} MB", peak / 1_000_000))
}
