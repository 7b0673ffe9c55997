//! The leader's loop: it reconciles after events and at deadlines, and has the executor run the actions.

use std::{sync::Arc, time::Duration};

use berth_autoscaler::{Event, ReconcileResult, action::ActionRequest, elapsed};
use berth_runtime::work_queue::WorkQueue;
use jiff::Timestamp;
use tokio::{
    sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    time::{Instant, sleep_until, timeout_at},
};

use crate::{
    context::Context,
    cost_metrics,
    error::CallError,
    executor::{execute_action, select_limiter},
    spawn_scoped,
};

/// The cloud's catalog and subnet capacity change without an event, and are noticed within this time.
const RESYNC_INTERVAL: Duration = Duration::from_secs(2);
/// Frees the key of a call that hangs. Calls to the cloud may queue for minutes behind its rate limits.
const ACTION_TIMEOUT: Duration = Duration::from_secs(300);
/// Under sustained load, the loop idles this many times as long as it works, up to `MAX_IDLE_DURATION`.
const IDLE_TO_BUSY_RATIO: u32 = 9;
const MAX_IDLE_DURATION: Duration = Duration::from_millis(500);

pub async fn run(context: Arc<Context>) {
    let limit = context.settings.limits.with_cluster_defaults().hourly_cost.unwrap_or_default();
    context.metrics.hourly_cost_limit.set(limit.dollars());
    let weak_context = Arc::downgrade(&context);
    let list_nodes = move || weak_context.upgrade().map(|it| it.autoscaler.lock().list_nodes()).unwrap_or_default();
    cost_metrics::register(&context.metrics.registry, list_nodes).expect("a test registers the metrics");
    let (sender, receiver) = unbounded_channel();
    tokio::select! {
        () = spawn_scoped(execute_actions(context.clone(), receiver)) => {}
        () = reconcile_repeatedly(&context, sender) => {}
    }
}

async fn reconcile_repeatedly(context: &Context, executor: UnboundedSender<Vec<ActionRequest>>) {
    let mut previous_duration = Duration::ZERO;
    loop {
        let (start, ReconcileResult { actions, requeue_at }) = {
            let mut autoscaler = context.autoscaler.lock();
            (Instant::now(), autoscaler.reconcile(Timestamp::now()))
        };
        if executor.send(actions).is_err() {
            return;
        }
        // A single long pass, such as a scan of all nodes, is not sustained load and must not delay the next pod.
        let duration = start.elapsed();
        let busy_duration = duration.min(std::mem::replace(&mut previous_duration, duration));
        let idle_duration = (busy_duration * IDLE_TO_BUSY_RATIO).min(MAX_IDLE_DURATION);
        let delay = requeue_at.map_or(RESYNC_INTERVAL, |time| elapsed(Timestamp::now(), time).min(RESYNC_INTERVAL));
        let end = Instant::now();
        sleep_until(end + idle_duration.min(delay)).await;
        _ = timeout_at(end + delay, context.wake.notified()).await;
    }
}

/// Runs each action as a task, and returns its result to the autoscaler.
async fn execute_actions(context: Arc<Context>, mut receiver: UnboundedReceiver<Vec<ActionRequest>>) {
    let mut queue = WorkQueue::<_, Result<_, CallError>>::new(ACTION_TIMEOUT);
    loop {
        let requests = tokio::select! {
            Some(requests) = receiver.recv() => requests,
            completions = queue.wait_for_completions() => {
                let mut autoscaler = context.autoscaler.lock();
                for (key, result) in completions {
                    let result = result.unwrap_or(Err(CallError::TimedOut)).map_err(Into::into);
                    autoscaler.handle_event(Event::ActionFinished(key, result), Timestamp::now());
                }
                context.wake.notify_one();
                autoscaler.take_actions()
            }
        };
        for ActionRequest { key, action } in requests {
            match (key, action) {
                (Some(key), action) => {
                    let (limiter, context) = (select_limiter(&context, &action), context.clone());
                    // A burst has a task for each of thousands of pods, so the large future is allocated only when it runs.
                    queue.spawn(key, limiter, async move { Box::pin(execute_action(&context, action)).await });
                }
                // Only Events have no key, and they are queued without waiting.
                (None, action) => drop(execute_action(&context, action).await),
            }
        }
    }
}
