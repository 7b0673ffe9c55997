//! The controller process: leader election, and the leader's background tasks.

use std::{convert::Infallible, sync::Arc};

use berth_runtime::{health, leader_election::LeaderElector};
use futures::future::{BoxFuture, LocalBoxFuture};
use tokio::task::JoinSet;
use tracing::info;

use crate::{
    client::{CONTROLLER_NAME, NAMESPACE, build_client},
    context::{ControllerContext, ControllerOptions},
    discovery::load_propagated_kinds,
    error::{FleetError, wrap_error},
    hub::{initialize_hub, watch_hub},
    readiness::probe_hub,
    reconciler::run_reconcile_loop,
    state::UpdateReceiver,
};

/// Runs until `shutdown` completes or a task fails. The future is boxed so that it is compiled in this crate.
pub fn run_controller(
    config: kube::Config,
    options: ControllerOptions,
    shutdown: BoxFuture<'static, ()>,
) -> LocalBoxFuture<'static, Result<(), FleetError>> {
    Box::pin(async move {
        let client = build_client(config).map_err(wrap_error("create a client for the hub"))?;
        let hub_id = initialize_hub(&client).await?;
        let elector = LeaderElector::new(client.clone(), NAMESPACE, CONTROLLER_NAME, options.identity.clone());
        let (context, updates) = ControllerContext::new(client, hub_id, options);
        let (address, registry) = (context.options.metrics_address, context.metrics.registry.clone());
        let is_ready = {
            let context = context.clone();
            move || context.readiness.is_ready()
        };
        let result = tokio::select! {
            () = shutdown => Ok(()),
            never = probe_hub(&context) => never,
            Err(error) = run_leader(&context, &elector, updates) => Err(error),
            result = health::serve(address, registry, is_ready) => result.map_err(FleetError::Metrics),
        };
        elector.release_lease(&context.leadership_deadline).await;
        result
    })
}

/// Starts the watches only after acquiring the Lease, so that they include every write of the previous leader.
async fn run_leader(
    context: &Arc<ControllerContext>,
    elector: &LeaderElector,
    updates: UpdateReceiver,
) -> Result<Infallible, FleetError> {
    *context.leadership_deadline.lock() = elector.acquire().await;
    let propagated_kinds =
        load_propagated_kinds(&context.hub).await.map_err(wrap_error("read the propagated kinds"))?;
    context.metrics.leader.set(1);
    info!("became the leader");
    let mut tasks = JoinSet::new();
    tasks.spawn(watch_hub(context.clone()));
    tasks.spawn(run_reconcile_loop(context.clone(), propagated_kinds, updates));
    tokio::select! {
        () = elector.renew_until_lost(&context.leadership_deadline) => Err(FleetError::LeaseLost),
        () = context.event_recorder.run_sender(&context.hub) => Err(FleetError::TaskExited),
        _ = tasks.join_next() => Err(FleetError::TaskExited),
    }
}
