//! Records of what happens in the cluster between two assertions.

use std::{
    collections::BTreeMap,
    fmt::Debug,
    pin::pin,
    sync::{Arc, Mutex},
};

use anyhow::Result;
use berth_e2e::inspect::Write;
use futures::StreamExt;
use kube::{
    Api, Resource, ResourceExt,
    runtime::{WatchStreamExt, watcher},
};
use serde::de::DeserializeOwned;
use tokio::task::JoinSet;

use crate::harness::{Scenario, retry_until_ok, wait_until};

/// Records the minimum and the maximum number of objects that satisfy a predicate.
pub struct CountRangeRecorder {
    range: Arc<Mutex<Option<(usize, usize)>>>,
    _watch: JoinSet<()>,
}

impl CountRangeRecorder {
    pub async fn start<K>(cluster: &Scenario, selector: &str, predicate: fn(&K) -> bool) -> Result<Self>
    where
        K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
    {
        let events =
            watcher(Api::<K>::all(cluster.client()), watcher::Config::default().labels(selector)).default_backoff();
        let (range, mut watch) = (Arc::<Mutex<Option<(usize, usize)>>>::default(), JoinSet::new());
        let shared_range = range.clone();
        watch.spawn(async move {
            let (mut events, mut objects) = (pin!(events), BTreeMap::new());
            while let Some(event) = events.next().await {
                let is_synced = !matches!(event, Ok(watcher::Event::Init | watcher::Event::InitApply(_)) | Err(_));
                match event {
                    Ok(watcher::Event::Apply(object) | watcher::Event::InitApply(object)) => {
                        objects.insert(object.uid(), predicate(&object))
                    }
                    Ok(watcher::Event::Delete(object)) => objects.remove(&object.uid()),
                    _ => None,
                };
                if is_synced {
                    let (count, mut range) =
                        (objects.values().filter(|is_match| **is_match).count(), shared_range.lock().unwrap());
                    *range = Some(range.map_or((count, count), |(min, max)| (min.min(count), max.max(count))));
                }
            }
        });
        wait_until("a watch to begin", async || Ok(range.lock().unwrap().is_some())).await?;
        Ok(Self { range, _watch: watch })
    }

    pub fn get_min(&self) -> usize {
        self.range.lock().unwrap().unwrap().0
    }

    pub fn get_max(&self) -> usize {
        self.range.lock().unwrap().unwrap().1
    }
}

/// The names of the pods that berth has evicted, in order.
pub fn list_evicted_pods(cluster: &Scenario) -> Result<Vec<String>> {
    let evictions =
        cluster.list_writes()?.into_iter().filter(|write| write.succeeded && write.action == "create pods/eviction");
    Ok(evictions.map(|write| write.name).collect())
}

/// Waits for `renewal_count` renewals of the scaler's Lease, and returns berth's other writes in that interval.
pub async fn record_writes(cluster: &Scenario, renewal_count: usize) -> Result<Vec<Write>> {
    let initial_count = cluster.list_writes()?.len();
    let is_renewal = |write: &Write| write.action == "update leases";
    wait_until("the Lease to be renewed", async || {
        Ok(cluster.list_writes()?[initial_count..].iter().filter(|it| is_renewal(it)).count() >= renewal_count)
    })
    .await?;
    Ok(cluster.list_writes()?.into_iter().skip(initial_count).filter(|write| !is_renewal(write)).collect())
}

/// Waits for an Event that contains all `substrings`, about an object whose name starts with `name_prefix`.
pub async fn wait_for_event(cluster: &Scenario, name_prefix: &str, substrings: &[&str]) -> Result<String> {
    retry_until_ok(&format!("an Event about {name_prefix} with {substrings:?}"), async || {
        let events = cluster.list_events(name_prefix).await?;
        let found = events.iter().find(|event| substrings.iter().all(|substring| event.contains(substring)));
        found.cloned().ok_or_else(|| anyhow::anyhow!("there are only {events:#?}"))
    })
    .await
}
