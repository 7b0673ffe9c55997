//! Keeps the cloud provider's EC2NodeClasses and NodeOverlays current. Every replica resolves them, so that a new leader
//! has their catalogs; only the leader writes to them.

mod reconciler;
mod snapshot;
mod store;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use berth_api::{node_class::EC2NodeClass, node_overlay::NodeOverlay};
use berth_cloudprovider::node_class::Overlays;
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time::{sleep, timeout},
};
use tracing::warn;

pub use self::snapshot::ClassSnapshot;
use self::store::{Objects, watch_objects};
use crate::context::Context;

/// A change of leader, and the end of a class's last use, are noticed within this time.
const POLL_INTERVAL: Duration = Duration::from_secs(2);
const SHADOW_REFRESH_INTERVAL: Duration = Duration::from_secs(30);
/// After this time, planning starts without the classes that AWS has not answered for.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(15);

/// Held by each task that the first plan waits for. Nothing is sent: the channel closes when the last one is dropped.
type StartupGuard = mpsc::Sender<()>;

/// Returns the controller, which does not return, and a future that completes once the existing classes are resolved.
pub fn create_controller(context: Arc<Context>) -> (impl Future<Output = ()>, impl Future<Output = ()>) {
    let (guard, mut receiver) = mpsc::channel(1);
    let controller = async move {
        if context.settings.shadow.enabled {
            return estimate_periodically(&context, guard).await;
        }
        let (classes, overlays) = (watch::Sender::default(), watch::Sender::default());
        tokio::select! {
            () = watch_objects(&context.client, &classes) => {}
            () = watch_objects(&context.client, &overlays) => {}
            () = supervise_classes(&context, classes.subscribe(), guard.clone()) => {}
            () = apply_overlays(&context, overlays.subscribe(), guard) => {}
        }
    };
    (controller, async move { _ = timeout(STARTUP_TIMEOUT, receiver.recv()).await })
}

/// Runs one task for each class, so that a slow or failing class delays no other.
async fn supervise_classes(
    context: &Arc<Context>,
    mut classes: watch::Receiver<Objects<EC2NodeClass>>,
    guard: StartupGuard,
) {
    let (mut tasks, mut running_names, mut guard) = (JoinSet::new(), BTreeSet::new(), Some(guard));
    loop {
        let names = classes.borrow_and_update().as_ref().map(|classes| Vec::from_iter(classes.keys().cloned()));
        if let Some(names) = names {
            let guard = guard.take();
            for name in names.into_iter().filter(|name| running_names.insert(name.clone())) {
                tasks.spawn(reconciler::run_class(context.clone(), name, classes.clone(), guard.clone()));
            }
        }
        tokio::select! {
            _ = classes.changed() => {}
            Some(result) = tasks.join_next() => match result {
                Ok(name) => _ = running_names.remove(&name),
                Err(_) => return,
            },
        }
    }
}

async fn apply_overlays(context: &Context, mut overlays: watch::Receiver<Objects<NodeOverlay>>, guard: StartupGuard) {
    let mut guard = Some(guard);
    loop {
        let current = overlays.borrow_and_update().clone();
        if let Some(current) = current {
            let valid = Overlays::new(current.values().map(Arc::as_ref));
            if context.cloud.get_class_catalogs().overlays != valid {
                context.cloud.set_overlays(valid);
                context.wake.notify_one();
            }
            drop(guard.take());
            for overlay in current.values().filter(|_| context.check_leading().is_ok()) {
                reconciler::report_failure(reconciler::update_overlay_status(context, overlay).await);
            }
        }
        _ = timeout(POLL_INTERVAL, overlays.changed()).await;
    }
}

/// Shadow mode launches nothing, so it estimates berth's and Karpenter's classes from their specs.
async fn estimate_periodically(context: &Context, guard: StartupGuard) {
    let mut guard = Some(guard);
    loop {
        match ClassSnapshot::fetch(&context.client).await {
            Ok(snapshot) => snapshot.apply(&*context.cloud),
            Err(error) => warn!(%error, "cannot list the EC2NodeClasses and NodeOverlays"),
        }
        drop(guard.take());
        sleep(SHADOW_REFRESH_INTERVAL).await;
    }
}
