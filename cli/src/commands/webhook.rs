//! `berth webhook`.

use std::net::SocketAddr;

use anyhow::Context;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{
    args::{config::ConfigArgs, server::ServerArgs},
    process::listen_for_shutdown,
};

#[derive(clap::Args)]
pub struct WebhookArgs {
    /// Where to serve /mutate and /validate, over TLS
    #[arg(long, value_name = "ADDR", default_value = "0.0.0.0:8443")]
    listen: SocketAddr,
    /// Where to serve /metrics, /healthz and /readyz
    #[arg(long, value_name = "ADDR", default_value = "0.0.0.0:8080")]
    metrics_listen: SocketAddr,
    #[command(flatten)]
    server: ServerArgs,
    /// How long to go on serving after SIGTERM, while the API server learns of it
    #[arg(long, value_name = "DURATION", default_value = "5s")]
    drain_delay: humantime::Duration,
    #[command(flatten)]
    settings: ConfigArgs,
}

pub async fn run(args: WebhookArgs) -> anyhow::Result<()> {
    let WebhookArgs { listen, metrics_listen, server: ServerArgs { socket, namespace, name }, drain_delay, settings } =
        args;
    let (settings, drain_delay) = (settings.load_settings()?, drain_delay.into());
    anyhow::ensure!(!settings.shadow.enabled, "shadow mode has no webhook, and shadow.enabled is true");
    let stop = listen_for_shutdown()?;

    // With the default soft limit, 1,024 idle connections would leave no file descriptor for the API server.
    let files = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }) {
        tracing::warn!(%error, "cannot raise the limit on open files");
    }
    let client = kube::Client::try_default().await.context("cannot find the cluster")?;
    let config =
        berth_webhook::WebhookConfig { settings, listen, metrics_listen, socket, namespace, name, drain_delay };
    Ok(berth_webhook::run(config, client, stop).await?)
}
