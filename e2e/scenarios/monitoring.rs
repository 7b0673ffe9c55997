//! The metrics, the dashboard and the alerts, under a real Prometheus.

use std::{
    fs,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use berth_e2e::{NAME, NAMESPACE, Port, Process, tools::PROMETHEUS};
use serde_json::{Value, json};

use crate::{
    harness::{Scenario, build_pod, get_example, retry_until_ok, wait_until},
    manifests::get_manifest_directory,
};

struct Prometheus {
    port: Port,
    _process: Process,
}

impl Prometheus {
    async fn start(cluster: &Scenario) -> Result<Self> {
        let (port, data) = (Port::reserve()?, cluster.supervisor().scratch());
        let targets: Vec<_> = cluster.servers().map(|server| server.metrics_address()).collect();
        let config = json!({
            "global": {"scrape_interval": "1s"},
            "rule_files": [get_manifest_directory().join("chart/monitoring/alerts.yaml")],
            "scrape_configs": [{"job_name": NAME, "static_configs": [{"targets": targets}]}],
        });
        fs::write(data.join("prometheus.yml"), config.to_string())?;
        let mut command = cluster.supervisor().command(PROMETHEUS.fetch_program("prometheus").await?);
        command.current_dir(data).arg(format!("--web.listen-address={port}"));
        let process = cluster.supervisor().create_process("prometheus", command)?;
        process.start()?;
        Ok(Self { port, _process: process })
    }

    /// Waits until the query gives a series that is a number.
    async fn wait_for_result(&self, query: &str) -> Result<()> {
        let url = reqwest::Url::parse_with_params(&format!("http://{}/api/v1/query", self.port), [("query", query)])?;
        let client = reqwest::Client::builder().no_proxy().build()?;
        retry_until_ok(query, async || {
            let response: Value = client.get(url.clone()).send().await?.json().await?;
            let mut series = response["data"]["result"].as_array().into_iter().flatten();
            ensure!(series.any(|series| series["value"][1] != "NaN"), "{response}");
            Ok(())
        })
        .await
    }
}

/// Causes at least one sample in every metric family.
async fn generate_activity(cluster: &Scenario) -> Result<()> {
    cluster.aws().update_faults(|faults| faults.fleet_errors.push_back("InsufficientInstanceCapacity"));
    cluster.apply(get_example("small-pods")?).await?;
    cluster.wait_until_running("app=small", 6).await?;
    cluster.apply(get_example("rejected")?).await.unwrap_err();
    cluster.apply(build_pod("costly", "90", "1Gi")).await?;
    wait_until("a pod over the limit", async || Ok(cluster.scaler().sum_metric("berth_limited_pods").await? == 1.0))
        .await
}

#[tokio::test]
async fn prometheus_scrapes_both_processes_and_answers_every_query_of_the_dashboard() -> Result<()> {
    let cluster = Scenario::start(&["limits.hourlyCost=1", "monitoring.dashboard=true"]).await?;
    let prometheus = Prometheus::start(&cluster).await?;
    prometheus.wait_for_result("count(up == 1) == 2").await?;
    generate_activity(&cluster).await?;

    let price = cluster.list_launched_nodes().await?[0].instance.price + crate::harness::DISK_HOURLY_PRICE;
    for query in [
        "sum(berth_admissions_total{result='denied'}) == 2",
        "sum(berth_admissions_total{result='patched'}) >= 7",
        "berth_handovers_total{result='sent'} >= 7",
        "berth_pending_pods == 1",
        "berth_launches_total{outcome='failed'} == 1",
        "berth_launches_total{outcome='filled'} == 1",
        "sum(berth_nodes) == 1",
        &format!("berth_hourly_cost_dollars == {price}"),
        "berth_namespace_hourly_cost_dollars{namespace='default',pool='default',capacity_type='on-demand'} > 0",
        &format!("abs(sum(berth_namespace_hourly_cost_dollars or berth_idle_hourly_cost_dollars) - {price}) < 1e-9"),
        "berth_pod_launch_seconds_count == 2",
        "berth_pod_running_seconds_count == 6",
        "berth_certificate_expiry_timestamp_seconds - time() > 89 * 24 * 3600",
    ] {
        prometheus.wait_for_result(query).await?;
    }

    let name = format!("configmap/{NAME}-dashboard");
    let dashboard = cluster.kubectl(&["get", "-n", NAMESPACE, &name, r"-o=jsonpath={.data.berth\.json}"]).await?;
    let dashboard: Value = serde_json::from_str(&dashboard)?;
    for target in dashboard["panels"].as_array().unwrap().iter().flat_map(|it| it["targets"].as_array().unwrap()) {
        prometheus.wait_for_result(&target["expr"].as_str().unwrap().replace("$__rate_interval", "5m")).await?;
    }

    // An alert on a metric that does not exist would never fire. Shadow mode has its own scenario.
    cluster.webhook().kill();
    cluster.apply(build_pod("bypassing", "90", "1Gi")).await?;
    let api_server_metrics = cluster.kubectl(&["get", "--raw=/metrics"]).await?;
    let alerts = fs::read_to_string(get_manifest_directory().join("chart/monitoring/alerts.yaml"))?;
    for word in alerts.split(|character: char| !character.is_alphanumeric() && character != '_') {
        if word.starts_with("berth_") && word != "berth_shadow_hourly_cost_dollars" {
            prometheus.wait_for_result(&format!("last_over_time({word}[5m])")).await?;
        } else if word.starts_with("apiserver_") {
            assert!(api_server_metrics.contains(&format!("\n{word}{{name=\"hints.berth.dev\"")), "{word}");
        }
    }
    Ok(())
}

fn run_promtool(args: &[&str], input: impl Into<Stdio>) -> Result<()> {
    let mut command = Command::new("promtool");
    command.current_dir(get_manifest_directory().join("../e2e/scenarios")).args(args).stdin(input);
    let output = command.output().context("cannot run promtool")?;
    ensure!(output.status.success(), "{}", String::from_utf8([output.stdout, output.stderr].concat())?);
    Ok(())
}

#[tokio::test]
#[ignore = "needs promtool"]
async fn promtool_finds_the_metrics_clean() -> Result<()> {
    let cluster = Scenario::start(&["limits.hourlyCost=1"]).await?;
    generate_activity(&cluster).await?;
    for server in cluster.servers() {
        let path = cluster.dir().join(format!("{}.metrics", server.name()));
        fs::write(&path, server.metrics().await?)?;
        run_promtool(&["check", "metrics"], fs::File::open(path)?)?;
    }
    Ok(())
}

#[test]
#[ignore = "needs promtool"]
fn promtool_finds_that_each_alert_fires_when_it_should() -> Result<()> {
    run_promtool(&["test", "rules", "alerts.yaml"], Stdio::null())
}
