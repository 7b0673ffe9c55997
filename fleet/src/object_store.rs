//! Keeps the objects of one kind in a store, from the shared informer.

use std::{collections::BTreeSet, fmt::Debug, hash::Hash, pin::pin, time::Duration};

use berth_runtime::{decode::Decoded, informer::watch_valid};
use futures::StreamExt;
use kube::{
    Api, Resource,
    runtime::watcher::{self, Event},
};
use rustc_hash::FxHashMap;
use serde::de::DeserializeOwned;
use tracing::warn;

use crate::model::ObjectKey;

const RETRY_DELAY: Duration = Duration::from_secs(1);

pub enum StoreChange<Id, T> {
    /// A complete list, which replaces all items atomically.
    Replace(FxHashMap<Id, T>),
    /// Sets one item or, with `None`, removes it.
    Update(Id, Option<T>),
}

pub struct ObjectStore<Id, T> {
    pub items: FxHashMap<Id, T>,
    pub has_synced: bool,
    /// The namespaces that have been listed, if each has its own watch.
    synced_namespaces: BTreeSet<String>,
}

impl<Id, T> Default for ObjectStore<Id, T> {
    fn default() -> Self {
        Self { items: FxHashMap::default(), has_synced: false, synced_namespaces: BTreeSet::new() }
    }
}

impl<Id: Hash + Eq, T> ObjectStore<Id, T> {
    pub fn apply_change(&mut self, change: StoreChange<Id, T>) {
        match change {
            StoreChange::Replace(items) => (self.items, self.has_synced) = (items, true),
            StoreChange::Update(id, Some(item)) => drop(self.items.insert(id, item)),
            StoreChange::Update(id, None) => drop(self.items.remove(&id)),
        }
    }

    /// Keeps the items, which may now be stale.
    pub fn mark_unsynced(&mut self) {
        self.has_synced = false;
        self.synced_namespaces.clear();
    }

    /// Whether `change` would leave the items as they are, as the update of an unread field does.
    pub fn is_redundant(&self, change: &StoreChange<Id, T>) -> bool
    where
        T: PartialEq,
    {
        matches!(change, StoreChange::Update(id, item) if self.items.get(id) == item.as_ref())
    }
}

/// The part of a cluster that one watch covers.
#[derive(Clone)]
pub enum WatchScope {
    Cluster,
    /// One of `count` namespaces whose watches share a store.
    Namespace {
        name: String,
        count: usize,
    },
}

impl WatchScope {
    pub fn get_namespace(&self) -> Option<&str> {
        if let Self::Namespace { name, .. } = self { Some(name) } else { None }
    }
}

impl<T> ObjectStore<ObjectKey, T> {
    pub fn apply_scoped_change(&mut self, scope: &WatchScope, change: StoreChange<ObjectKey, T>) {
        match (scope, change) {
            (WatchScope::Namespace { name, .. }, StoreChange::Replace(items)) => {
                self.items.retain(|key, _| key.namespace.as_deref() != Some(name));
                self.items.extend(items);
                self.mark_synced(scope);
            }
            (_, change) => self.apply_change(change),
        }
    }

    pub fn mark_synced(&mut self, scope: &WatchScope) {
        self.has_synced = match scope {
            WatchScope::Cluster => true,
            WatchScope::Namespace { name, count } => {
                self.synced_namespaces.insert(name.clone());
                self.synced_namespaces.len() == *count
            }
        };
    }
}

/// Calls `on_change` for each change, with the objects mapped by `transform`. Never returns. A kind that `cluster` does
/// not serve is treated as empty. Any other error is logged, unless `handle_error` returns true for its HTTP status
/// code.
pub async fn run_informer<K, Id: Hash + Eq, T, F: Future<Output = bool>>(
    cluster: &str,
    api: Api<Decoded<K>>,
    config: watcher::Config,
    transform: impl Fn(K) -> (Id, Option<T>),
    on_change: impl Fn(StoreChange<Id, T>),
    handle_error: impl Fn(u16) -> F,
) where
    K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let path = api.resource_url().to_owned();
    let mut events = pin!(watch_valid(api, config));
    let (mut initial_items, mut is_kind_missing) = (FxHashMap::default(), false);
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => initial_items.clear(),
            Ok(Event::InitApply(object)) => {
                let (id, item) = transform(object);
                initial_items.extend(item.map(|item| (id, item)));
            }
            Ok(Event::InitDone) => {
                is_kind_missing = false;
                on_change(StoreChange::Replace(std::mem::take(&mut initial_items)));
            }
            Ok(Event::Apply(object)) => {
                let (id, item) = transform(object);
                is_kind_missing = false;
                on_change(StoreChange::Update(id, item));
            }
            Ok(Event::Delete(object)) => on_change(StoreChange::Update(transform(object).0, None)),
            Err(error) => {
                match get_status_code(&error) {
                    Some(404) if std::mem::replace(&mut is_kind_missing, true) => {}
                    Some(404) => on_change(StoreChange::Replace(FxHashMap::default())),
                    // The watcher relists.
                    Some(410) => continue,
                    Some(code) if handle_error(code).await => {}
                    _ => warn!(cluster, path, %error, "a watch failed"),
                }
                tokio::time::sleep(RETRY_DELAY).await;
            }
        }
    }
}

fn get_status_code(error: &watcher::Error) -> Option<u16> {
    use watcher::Error::{InitialListFailed, WatchError, WatchStartFailed};
    match error {
        InitialListFailed(kube::Error::Api(status))
        | WatchStartFailed(kube::Error::Api(status))
        | WatchError(status) => Some(status.code),
        _ => None,
    }
}
