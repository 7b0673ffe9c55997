//! berth's own processes, run as a kubelet would run the chart's pod.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use berth_config::loader::load_settings;
use serde_json::json;

use crate::{Port, Process, Supervisor, aws::SimulatedAws, http::fetch_text, proxy::Endpoint};

pub const NAMESPACE: &str = "berth-system";
/// The Helm release, and so most of its objects.
pub const NAME: &str = "berth";

/// The file name of berth's kubeconfig in the scratch directory.
pub const KUBECONFIG: &str = "berth.kubeconfig";
pub(crate) const CONFIG: &str = "berth.yaml";

/// One of berth's two processes.
pub struct Server {
    process: Process,
    metrics: Port,
}

impl Server {
    /// Prepares a scaler without a webhook, for an API server at `url` that asks for no credentials.
    pub fn new_standalone_scaler(
        supervisor: &Supervisor,
        program: &Path,
        aws: &SimulatedAws,
        url: &str,
        set: &[String],
    ) -> Result<Self> {
        let kubeconfig = json!({
            "current-context": NAME, "clusters": [{"name": NAME, "cluster": {"server": url}}],
            "contexts": [{"name": NAME, "context": {"cluster": NAME}}],
        });
        std::fs::write(supervisor.scratch().join(KUBECONFIG), kubeconfig.to_string())?;
        std::fs::write(supervisor.scratch().join(CONFIG), serde_json::to_string(&load_settings(&[], set)?.settings)?)?;
        Ok(Replica::new(supervisor, program, aws, 0)?.scaler)
    }

    pub(crate) fn new(process: Process, metrics: Port) -> Self {
        Self { process, metrics }
    }

    pub fn metrics_address(&self) -> SocketAddr {
        self.metrics.address()
    }

    pub fn metrics_url(&self) -> String {
        format!("http://{}/metrics", self.metrics)
    }

    /// The text of `/metrics`.
    pub async fn metrics(&self) -> Result<String> {
        fetch_text(self.metrics.address(), "metrics").await
    }

    /// The sum of the series that start with `prefix`, such as `berth_nodes` or `berth_launches_total{outcome="x"`.
    pub async fn sum_metric(&self, prefix: &str) -> Result<f64> {
        let text = self.metrics().await?;
        let values = text
            .lines()
            .filter_map(|line| line.strip_prefix(prefix))
            .filter(|rest| prefix.contains('{') || rest.starts_with(['{', ' ']));
        values.map(|rest| Ok(rest.rsplit(' ').next().context("a series has no value")?.parse::<f64>()?)).sum()
    }

    /// Succeeds if `/readyz` does.
    pub async fn check_readiness(&self) -> Result<()> {
        fetch_text(self.metrics.address(), "readyz").await.map(drop)
    }

    /// Starts the process, after killing it if it runs, and waits until it is ready.
    pub async fn restart(&self) -> Result<()> {
        self.start()?;
        self.wait_until_ready(async || self.check_readiness().await).await
    }
}

impl std::ops::Deref for Server {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

/// The processes of one pod of the chart.
pub struct Replica {
    pub webhook: Server,
    pub scaler: Server,
    pub admission: Port,
    pub socket: PathBuf,
}

impl Replica {
    /// Prepares the processes. They read their settings and credentials from the scratch directory.
    pub(crate) fn new(supervisor: &Supervisor, program: &Path, aws: &SimulatedAws, index: usize) -> Result<Self> {
        let scratch_directory = supervisor.scratch();
        let suffix = if index == 0 { String::new() } else { format!("-{}", index + 1) };
        let socket = scratch_directory.join(format!("scaler{suffix}.sock"));
        let server = |subcommand: &str, flags: &[&str]| {
            let metrics = Port::reserve()?;
            let mut command = supervisor.command(program);
            command
                .args([subcommand, "--namespace", NAMESPACE, "--name", NAME, "--metrics-listen", &metrics.to_string()])
                .args([Path::new("--config"), &scratch_directory.join(CONFIG), Path::new("--socket"), &socket])
                .args(flags)
                .env("KUBECONFIG", scratch_directory.join(KUBECONFIG))
                .env("HOSTNAME", format!("{NAME}{suffix}"))
                // As in the chart.
                .env("MIMALLOC_ALLOW_THP", "0")
                .envs(aws.get_environment())
                .envs(std::env::var("BERTH_LOG_LEVEL").map(|level| ("BERTH_LOG_LEVEL", level)));
            anyhow::Ok(Server {
                process: supervisor.create_process(&format!("{subcommand}{suffix}"), command)?,
                metrics,
            })
        };
        let admission = Port::reserve()?;
        let webhook = server("webhook", &["--listen", &admission.to_string(), "--drain-delay=2s"])?;
        let scaler = server("scaler", &[])?;
        Ok(Self { webhook, scaler, admission, socket })
    }

    pub fn servers(&self) -> [&Server; 2] {
        [&self.webhook, &self.scaler]
    }

    pub(crate) fn endpoint(&self) -> Endpoint {
        Endpoint { address: self.admission.address(), probes: self.servers().map(Server::metrics_address) }
    }

    pub fn webhook_url(&self) -> String {
        format!("https://{}", self.admission)
    }
}
