//! The ElasticWorkload controller: the watches and writes around `berth_elastic_workload`, which has the logic.
//!
//! All state is stored in the objects, so a new leader needs no recovery step.

mod cache;
mod reconciler;

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt};
use kube::runtime::{Config, applier};

use self::cache::ObjectCache;
use self::reconciler::{ControllerContext, handle_error, reconcile};
use crate::context::Context;

const MAX_CONCURRENT_RECONCILES: u16 = 16;
const GAUGE_UPDATE_INTERVAL: Duration = Duration::from_secs(2);

/// Reconciles every ElasticWorkload until the future is dropped. Only the leader may run it.
pub async fn run(context: Arc<Context>) {
    let metrics = &context.elastic_metrics;
    metrics.update_gauges(&[]);
    let (cache, requests) = ObjectCache::start(&context.client).await;
    let reconciliations = applier(
        |workload, controller| reconcile(workload, controller).boxed(),
        handle_error,
        Arc::new(ControllerContext { context: context.clone(), cache: cache.clone() }),
        cache.workloads.clone(),
        requests.map(Ok::<_, Infallible>),
        Config::default().concurrency(MAX_CONCURRENT_RECONCILES),
    );
    let gauge_updates = async {
        loop {
            metrics.update_gauges(&cache.workloads.state());
            tokio::time::sleep(GAUGE_UPDATE_INTERVAL).await;
        }
    };
    tokio::select! {
        () = reconciliations.for_each(|_| async {}) => {}
        () = gauge_updates => {}
    }
}
