//! Feeds the autoscaler from the API server and from the cloud's interruption queue.

use std::{sync::Arc, time::Duration};

use berth_autoscaler::Event;
use kube::runtime::watcher::{DefaultBackoff, Error};
use tokio::time::sleep;
use tracing::warn;

use crate::{
    context::Context,
    informers::{InformerContext, MAX_RETRY_DELAY, WatchErrorPolicy, list_releases, run_informers},
};

const EVENT_PRUNE_INTERVAL: Duration = Duration::from_secs(60);
const QUEUE_RETRY_DELAY: Duration = Duration::from_secs(5);
const SYNC_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Keeps the cluster state current. Does not return.
pub async fn watch_cluster(context: Arc<Context>) {
    // Shadow mode changes nothing, and reports on the whole cluster.
    if !context.settings.shadow.enabled {
        context.handle_event(Event::ReleasesListed(read_releases(&context).await));
    }
    let handle_event = |event| context.handle_event(Event::Resource(event));
    let handle_error = |kind: &str, error: Error| {
        warn!(kind, %error, "a watch failed");
        WatchErrorPolicy::Retry
    };
    let informers = InformerContext {
        client: &context.client,
        handle_event: &handle_event,
        changed: &context.wake,
        handle_error: &handle_error,
    };
    let prune_events = async {
        loop {
            sleep(EVENT_PRUNE_INTERVAL).await;
            context.events.prune(context.autoscaler.lock().state());
        }
    };
    tokio::select! {
        () = run_informers(&informers) => {}
        () = prune_events => {}
    }
}

async fn read_releases(context: &Context) -> Vec<String> {
    let mut backoff = DefaultBackoff::default();
    loop {
        match list_releases(&context.client).await {
            Ok(releases) => return releases,
            Err(error) => warn!(%error, "cannot list berth's webhook registrations"),
        }
        sleep(backoff.next().unwrap_or(MAX_RETRY_DELAY)).await;
    }
}

/// Does not return.
pub async fn receive_interruptions(context: &Context) {
    loop {
        // While the autoscaler cannot act, messages stay in the cloud's queue.
        while !context.autoscaler.lock().state().is_synced() {
            sleep(SYNC_POLL_INTERVAL).await;
        }
        match context.cloud.receive_messages().await {
            Ok(messages) => {
                messages.into_iter().for_each(|message| context.handle_event(Event::Interruption(message)));
                context.wake.notify_one();
            }
            Err(error) => {
                warn!(%error, "cannot read the interruption queue");
                sleep(QUEUE_RETRY_DELAY).await;
            }
        }
    }
}
