//! Sends Kubernetes Events without blocking the caller.
//!
//! kube's `Recorder` is not used: it deduplicates Events that differ only in their note.

#[cfg(test)]
mod tests;

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use futures::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::{
    api::{core::v1::ObjectReference, events::v1::Event},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::{
    Api, Client,
    api::{ObjectMeta, PostParams},
};
use parking_lot::Mutex;
use tokio::{
    sync::{Mutex as AsyncMutex, Semaphore, mpsc},
    time::{sleep, timeout},
};
use tracing::warn;

/// Limits on undelivered Events and on concurrent requests. No single namespace can exhaust either.
const TOTAL_CAPACITY: usize = 8192;
const NAMESPACE_CAPACITY: usize = 4096;
const TOTAL_CONCURRENCY: usize = 16;
const NAMESPACE_CONCURRENCY: usize = 4;
/// The backoff doubles, so the last attempt starts about two minutes after the first.
const MAX_ATTEMPTS: u32 = 9;
const INITIAL_BACKOFF: Duration = Duration::from_millis(500);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_NOTE_BYTES: usize = 1024;
const MAX_NAME_PREFIX_BYTES: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum EventType {
    Normal,
    Warning,
}

pub struct EventRecorder {
    /// The reporting subcommand.
    component: &'static str,
    action: &'static str,
    queue: mpsc::UnboundedSender<QueuedEvent>,
    receiver: AsyncMutex<mpsc::UnboundedReceiver<QueuedEvent>>,
    /// The strong count of each semaphore is the number of undelivered Events in its namespace.
    namespaces: Mutex<HashMap<String, Weak<Semaphore>>>,
    request_permits: Semaphore,
    initial_backoff: Duration,
}

struct QueuedEvent {
    event: Event,
    namespace_permits: Arc<Semaphore>,
}

#[derive(Debug, thiserror::Error)]
enum SendError {
    #[error(transparent)]
    Request(#[from] kube::Error),
    #[error("no response within {REQUEST_TIMEOUT:?}")]
    Timeout,
}

impl SendError {
    /// A terminating namespace (403), a deleted one (404) and an invalid Event (422) are permanent.
    fn is_transient(&self) -> bool {
        match self {
            Self::Request(kube::Error::Api(status)) => matches!(status.code, 401 | 408 | 429 | 500..),
            Self::Request(_) | Self::Timeout => true,
        }
    }
}

impl EventRecorder {
    pub fn new(component: &'static str, action: &'static str) -> Self {
        let (queue, receiver) = mpsc::unbounded_channel();
        Self {
            component,
            action,
            queue,
            receiver: receiver.into(),
            namespaces: Mutex::default(),
            request_permits: Semaphore::new(TOTAL_CONCURRENCY),
            initial_backoff: INITIAL_BACKOFF,
        }
    }

    /// Queues an Event. Returns false, and drops it, if the queue is full.
    pub fn enqueue_event(&self, object: ObjectReference, event_type: EventType, reason: &str, note: &str) -> bool {
        let truncate = |text: &str, bytes| text[..text.floor_char_boundary(bytes)].to_owned();
        // The names of some kinds may contain characters that are invalid in an Event's name.
        let prefix =
            truncate(object.name.as_deref().unwrap_or_default(), MAX_NAME_PREFIX_BYTES).replace([':', '_'], "-");
        let name = format!("{}.{}", prefix.trim_end_matches(['-', '.']), uuid::Uuid::new_v4().simple());
        let event = Event {
            metadata: ObjectMeta { name: Some(name), namespace: object.namespace.clone(), ..Default::default() },
            event_time: Some(MicroTime(Timestamp::now())),
            type_: Some(event_type.to_string()),
            reason: Some(reason.into()),
            action: Some(self.action.into()),
            note: Some(truncate(note, MAX_NOTE_BYTES)),
            regarding: Some(object),
            reporting_controller: Some(format!("berth.dev/{}", self.component)),
            reporting_instance: Some(format!("berth-{}", self.component)),
            ..Default::default()
        };
        let Some(namespace_permits) = self.reserve_capacity(get_namespace(&event)) else { return false };
        self.queue.send(QueuedEvent { event, namespace_permits }).is_ok()
    }

    /// Counts one more Event in `namespace`, until the result is dropped. `None` if the queue is full.
    fn reserve_capacity(&self, namespace: &str) -> Option<Arc<Semaphore>> {
        let mut namespaces = self.namespaces.lock();
        namespaces.retain(|_, permits| permits.strong_count() > 0);
        let total_count: usize = namespaces.values().map(Weak::strong_count).sum();
        let entry = namespaces.entry(namespace.to_owned()).or_default();
        if total_count >= TOTAL_CAPACITY || entry.strong_count() >= NAMESPACE_CAPACITY {
            return None;
        }
        let permits = entry.upgrade().unwrap_or_else(|| Arc::new(Semaphore::new(NAMESPACE_CONCURRENCY)));
        *entry = Arc::downgrade(&permits);
        Some(permits)
    }

    /// Removes and returns the queued Events. Returns none while the sender is running.
    pub fn drain_events(&self) -> Vec<Event> {
        let Ok(mut receiver) = self.receiver.try_lock() else { return Vec::new() };
        std::iter::from_fn(|| receiver.try_recv().ok()).map(|queued| queued.event).collect()
    }

    /// Sends queued Events to the API server. Does not return.
    pub async fn run_sender(&self, client: &Client) {
        self.run_sender_with(client, |_| ()).await;
    }

    /// Like [`Self::run_sender`], and calls `on_drop` with each Event whose retries are exhausted.
    pub async fn run_sender_with(&self, client: &Client, on_drop: impl Fn(&Event)) {
        let (mut receiver, on_drop) = (self.receiver.lock().await, &on_drop);
        let send = |QueuedEvent { event, namespace_permits }| async move {
            // Held during the backoff too, which limits the request rate of a failing namespace.
            let _permit = namespace_permits.acquire().await;
            if let Err(error) = self.send_with_retries(client, &event).await {
                warn!(%error, note = event.note, "cannot record an event");
                if error.is_transient() {
                    on_drop(&event);
                }
            }
        };
        stream::poll_fn(|cx| receiver.poll_recv(cx)).for_each_concurrent(None, send).await;
    }

    async fn send_with_retries(&self, client: &Client, event: &Event) -> Result<(), SendError> {
        for retry_index in 0..MAX_ATTEMPTS - 1 {
            match self.send_event(client, event).await {
                Err(error) if error.is_transient() => sleep(self.initial_backoff * 2u32.pow(retry_index)).await,
                result => return result,
            }
        }
        self.send_event(client, event).await
    }

    async fn send_event(&self, client: &Client, event: &Event) -> Result<(), SendError> {
        let _permit = self.request_permits.acquire().await;
        let (api, params) = (Api::<Event>::namespaced(client.clone(), get_namespace(event)), PostParams::default());
        // Boxed, so that a queued Event does not hold the memory of a request.
        match timeout(REQUEST_TIMEOUT, Box::pin(api.create(&params, event))).await.map_err(|_| SendError::Timeout)? {
            // The name is unique, so an earlier attempt succeeded and its response was lost.
            Err(kube::Error::Api(status)) if status.code == 409 => Ok(()),
            result => Ok(result.map(drop)?),
        }
    }
}

fn get_namespace(event: &Event) -> &str {
    event.metadata.namespace.as_deref().unwrap_or("default")
}
