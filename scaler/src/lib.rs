//! The scaler sidecar. It feeds `berth_autoscaler` with events and executes its actions, and runs the ElasticWorkload
//! controller. It also has the read-only [`inspector`] and the [`uninstall`] procedure.

mod catalog_publisher;
mod context;
mod cost_metrics;
mod elastic_metrics;
mod elastic_workload;
mod error;
mod event_sources;
mod events;
mod executor;
mod informers;
pub mod inspector;
mod leader_election;
mod node_class;
mod reconcile_loop;
mod shadow_mode;
mod status_publisher;
pub mod uninstall;

use std::{convert::Infallible, fmt, io, net::SocketAddr, path::PathBuf, sync::Arc};

use berth_cloudprovider::CloudProvider;
use berth_config::Settings;
use berth_runtime::{health, ipc};
use futures::future::{BoxFuture, LocalBoxFuture};
use kube::Client;
use tokio::sync::watch;
use tracing::info;

pub use crate::node_class::ClassSnapshot;
use crate::{context::Context, leader_election::Election};

/// Where berth is installed. Its ConfigMap and Lease have this name.
#[derive(Clone, Debug)]
pub struct Release {
    pub namespace: String,
    pub name: String,
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

pub struct ScalerOptions {
    pub settings: Arc<Settings>,
    pub metrics_address: SocketAddr,
    pub socket: PathBuf,
    /// The namespace of the Lease.
    pub namespace: String,
    /// The name of the Lease.
    pub name: String,
    /// Unique among running scalers. One that is restarted under the same identity leads again at once.
    pub identity: String,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot make a Kubernetes client")]
    Client(#[from] kube::Error),
    #[error("cannot serve metrics")]
    Metrics(#[source] io::Error),
    #[error("cannot serve the webhook's socket")]
    Socket(#[source] io::Error),
    #[error("cannot start the thread for leader election")]
    Election(#[source] io::Error),
    #[error("lost the lease; another scaler may be leading")]
    LeaseLost,
    #[error("the task for {0} ended")]
    TaskEnded(&'static str),
}

/// Runs until `stop` completes, or until any task fails.
pub fn run(
    config: kube::Config,
    cloud: Arc<dyn CloudProvider>,
    options: ScalerOptions,
    stop: BoxFuture<'static, ()>,
) -> LocalBoxFuture<'static, Result<(), Error>> {
    // Boxed, it is compiled in this crate and not in its caller's.
    Box::pin(run_tasks(config, cloud, options, stop))
}

async fn run_tasks(
    mut config: kube::Config,
    cloud: Arc<dyn CloudProvider>,
    options: ScalerOptions,
    stop: BoxFuture<'static, ()>,
) -> Result<(), Error> {
    // The client's own retries would hide a rejected eviction for minutes, and outlast the lease.
    config.default_retry = false;
    let client = Client::try_from(config.clone())?;
    let release = Release { namespace: options.namespace, name: options.name };
    let context = Arc::new(Context::new(client, cloud, options.settings, release));
    let mut election = Election::start(config, options.identity, context.clone()).map_err(Error::Election)?;
    let (status_sender, status_receiver) = watch::channel(berth_api::ipc::ScalerStatus::default());
    let (health_context, ipc_context) = (context.clone(), context.clone());
    let is_ready = move || health_context.autoscaler.lock().state().is_synced();
    let handle_notification = move |notification| ipc_context.handle_notification(notification);
    let registry = context.metrics.registry.clone();
    let watches = spawn_scoped(event_sources::watch_cluster(context.clone()));
    let (class_controller, classes_resolved) = node_class::create_controller(context.clone());

    let outcome = tokio::select! {
        () = stop => Ok(()),
        () = watches => Err(Error::TaskEnded("watches")),
        () = spawn_scoped(class_controller) => Err(Error::TaskEnded("EC2NodeClasses")),
        Err(error) = run_leader_tasks(&context, &mut election, classes_resolved) => Err(error),
        () = status_publisher::publish(&context, status_sender) => Err(Error::TaskEnded("the scaler status")),
        result = health::serve(options.metrics_address, registry, is_ready) => result.map_err(Error::Metrics),
        result = ipc::serve(&options.socket, status_receiver, handle_notification) => result.map_err(Error::Socket),
    };
    election.resign().await;
    outcome
}

async fn run_leader_tasks(
    context: &Arc<Context>,
    election: &mut Election,
    classes_resolved: impl Future<Output = ()>,
) -> Result<Infallible, Error> {
    if !election.wait_until_leading().await {
        return Err(Error::TaskEnded("leader election"));
    }
    // Otherwise a pod could get a node of a pool with a lower weight.
    classes_resolved.await;
    let release = context.release.clone();
    context.metrics.leader.set(1);
    info!("leading");
    if context.settings.shadow.enabled {
        return tokio::select! {
            () = election.wait_until_lost() => Err(Error::LeaseLost),
            () = spawn_scoped(shadow_mode::run(context.clone(), release)) => Err(Error::TaskEnded("the shadow report")),
        };
    }
    let reconciliation = spawn_scoped(reconcile_loop::run(context.clone()));
    // The tasks that only the leader runs.
    tokio::select! {
        () = election.wait_until_lost() => Err(Error::LeaseLost),
        () = reconciliation => Err(Error::TaskEnded("scaling")),
        () = context.events.run_sender(&context.client) => Err(Error::TaskEnded("events")),
        () = spawn_scoped(elastic_workload::run(context.clone())) => Err(Error::TaskEnded("ElasticWorkloads")),
        () = catalog_publisher::publish(context, &release.namespace, &release.name) => Err(Error::TaskEnded("the catalog")),
        () = event_sources::receive_interruptions(context) => Err(Error::TaskEnded("interruption messages")),
    }
}

/// Runs `work` as a task of its own, so that it cannot delay the other tasks. Ends if it panics; dropping this ends it.
async fn spawn_scoped(work: impl Future<Output = ()> + Send + 'static) {
    let mut task = tokio::task::JoinSet::new();
    task.spawn(work);
    task.join_next().await;
}
