//! Runs one task for each watched Kubernetes object.

use std::{collections::HashMap, fmt::Debug, sync::Arc, time::Duration};

use futures::StreamExt;
use kube::{
    Api, Resource, ResourceExt,
    runtime::{
        WatchStreamExt,
        watcher::{self, Event},
    },
};
use serde::de::DeserializeOwned;
use tokio::{sync::watch, task::JoinSet};

/// The delay before a task retries a failed API call.
pub(crate) const RETRY_DELAY: Duration = Duration::from_millis(500);

/// Starts a task for each object and sends it each new version. The channel closes once the object is gone.
pub(crate) async fn spawn_task_per_object<K, F>(
    api: Api<K>,
    config: watcher::Config,
    task: impl Fn(watch::Receiver<Arc<K>>) -> F,
) where
    K: Resource + Clone + DeserializeOwned + Debug + Send + Sync + 'static,
    F: Future<Output: Send> + Send + 'static,
{
    let mut tasks = JoinSet::new();
    let mut senders: HashMap<_, watch::Sender<Arc<K>>> = HashMap::new();
    let mut stale_senders = HashMap::new();
    let mut events = watcher::watcher(api, config).default_backoff().boxed();
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => stale_senders.extend(senders.drain()),
            Ok(Event::InitDone) => stale_senders.clear(),
            Ok(Event::Delete(object)) => drop(senders.remove(&object.uid())),
            Ok(Event::Apply(mut object) | Event::InitApply(mut object)) => {
                object.meta_mut().managed_fields = None;
                let object = Arc::new(object);
                let sender = senders.entry(object.uid()).or_insert_with_key(|uid| {
                    stale_senders.remove(uid).unwrap_or_else(|| {
                        let (sender, receiver) = watch::channel(object.clone());
                        tasks.spawn(task(receiver));
                        sender
                    })
                });
                sender.send_replace(object);
            }
            Err(error) => tracing::debug!(%error, "the simulated kubelets watch again"),
        }
        while tasks.try_join_next().is_some() {}
    }
}
