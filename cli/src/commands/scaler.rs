//! `berth scaler`.

use std::{net::SocketAddr, sync::Arc};

use anyhow::Context;
use berth_aws::Aws;

use crate::{
    args::{config::ConfigArgs, server::ServerArgs},
    process::listen_for_shutdown,
};

#[derive(clap::Args)]
pub struct ScalerArgs {
    /// Where to serve /metrics, /healthz and /readyz
    #[arg(long, value_name = "ADDR", default_value = "0.0.0.0:8081")]
    metrics_listen: SocketAddr,
    #[command(flatten)]
    server: ServerArgs,
    /// The name of this pod or machine, which must differ between scalers that run on different ones
    #[arg(long, env = "HOSTNAME", default_value = "localhost")]
    host: String,
    #[command(flatten)]
    settings: ConfigArgs,
}

pub async fn run(args: ScalerArgs) -> anyhow::Result<()> {
    let ScalerArgs { metrics_listen, server: ServerArgs { socket, namespace, name }, host, settings } = args;
    let settings = Arc::new(settings.load_settings()?);
    let cluster = kube::Config::infer().await.context("cannot find the cluster")?;
    let cloud = Arc::new(Aws::connect(settings.clone()).await.context("cannot set up AWS")?);
    // Only one scaler on a host can bind `socket`, so the identity is unique, and stable across restarts.
    let identity = format!("{host}:{}", std::path::absolute(&socket)?.display());
    let options =
        berth_scaler::ScalerOptions { settings, metrics_address: metrics_listen, socket, namespace, name, identity };
    Ok(berth_scaler::run(cluster, cloud, options, listen_for_shutdown()?).await?)
}
