//! The admission webhook.
//!
//! `server` accepts connections and `body_reader` reads request bodies, each bounded by an `lru_limiter`. `routes`
//! dispatches each AdmissionReview to `mutate` or `validate`. Those depend only on the request, the settings and the
//! scaler's last status, so `response_cache` can reuse a pod's response for its replicas. `scaler_client` receives that
//! status and notifies the scaler of admitted pods. `gate_timeout` removes the zone gates that the scaler did not.

mod body_reader;
mod elastic_workload;
mod gate_timeout;
mod lru_limiter;
mod metrics;
mod response_cache;
mod review;
mod routes;
mod scaler_client;
mod server;
#[cfg(test)]
mod tests;

use std::{
    io,
    net::{SocketAddr, TcpListener},
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use berth_certs::{CertificateResolver, CertificateSource};
use berth_config::Settings;
use berth_runtime::health;
use futures::future::{BoxFuture, LocalBoxFuture};

pub use crate::server::serve;
use crate::{body_reader::BodyReader, metrics::WebhookMetrics, routes::AdmissionHandler, scaler_client::ScalerClient};

pub struct WebhookConfig {
    pub settings: Settings,
    pub listen: SocketAddr,
    pub metrics_listen: SocketAddr,
    /// The path of the scaler's Unix socket.
    pub socket: PathBuf,
    pub namespace: String,
    /// The name of the Service and of both webhook configurations.
    pub name: String,
    /// How long to keep serving after the shutdown signal, until the API server stops routing to this replica.
    pub drain_delay: Duration,
}

#[derive(Debug, thiserror::Error)]
pub enum WebhookError {
    #[error("cannot listen or serve on {0}")]
    Serve(SocketAddr, #[source] io::Error),
    #[error(transparent)]
    Certificates(#[from] berth_certs::CertificateError),
    #[error("cannot register the metrics")]
    Metrics(#[from] prometheus::Error),
}

/// Serves until `shutdown` completes and the in-flight requests finish, or until a task fails.
pub fn run(
    config: WebhookConfig,
    client: kube::Client,
    shutdown: BoxFuture<'static, ()>,
) -> LocalBoxFuture<'static, Result<(), WebhookError>> {
    // Boxing compiles the future in this crate instead of the caller's.
    Box::pin(run_tasks(config, client, shutdown))
}

async fn run_tasks(
    config: WebhookConfig,
    client: kube::Client,
    shutdown: BoxFuture<'static, ()>,
) -> Result<(), WebhookError> {
    let registry = prometheus::Registry::new();
    let metrics = WebhookMetrics::register(&registry)?;
    let ready = Arc::new(AtomicBool::new(false));
    let is_ready = {
        let ready = ready.clone();
        move || ready.load(Ordering::Relaxed)
    };
    let (scaler, scaler_connection) = ScalerClient::new(config.socket, metrics.clone());
    let gate_removal = gate_timeout::remove_expired_gates(client.clone(), scaler.clone(), metrics.clone());
    let certificate_source = if config.settings.cert_manager.enabled {
        CertificateSource::CertManager
    } else {
        CertificateSource::SelfSigned
    };
    let handler = AdmissionHandler {
        settings: config.settings,
        client: client.clone(),
        scaler,
        metrics: metrics.clone(),
        body_reader: BodyReader::default(),
        ready: ready.clone(),
    };
    let router = handler.into_router().merge(health::build_health_router(is_ready.clone()));

    let server = async {
        tokio::pin!(shutdown);
        let (certificates, certificate_refresh) = tokio::select! {
            result = CertificateResolver::start(client, &config.namespace, &config.name, certificate_source) => result?,
            () = &mut shutdown => return Ok(()),
        };
        let to_serve_error = |error| WebhookError::Serve(config.listen, error);
        let listener = TcpListener::bind(config.listen).map_err(to_serve_error)?;
        ready.store(true, Ordering::Relaxed);
        tracing::info!(address = %config.listen, "serving admission reviews");
        let drained = async {
            shutdown.await;
            ready.store(false, Ordering::Relaxed);
            tracing::info!("draining connections before shutdown");
            tokio::time::sleep(config.drain_delay).await;
        };
        tokio::select! {
            result = serve(listener, Arc::new(certificates.clone()), router, drained) => result.map_err(to_serve_error),
            error = certificate_refresh => Err(error.into()),
            never = metrics.track_certificate_expiry(&certificates) => match never {},
        }
    };
    tokio::select! {
        result = server => result,
        result = health::serve(config.metrics_listen, registry, is_ready) => {
            result.map_err(|error| WebhookError::Serve(config.metrics_listen, error))
        }
        never = scaler_connection => match never {},
        never = gate_removal => match never {},
    }
}
