//! Change notifications for a single object.

use std::{fmt::Debug, time::Duration};

use futures::{StreamExt, stream::BoxStream};
use k8s_openapi::serde::de::DeserializeOwned;
use kube::{
    Api, Resource,
    runtime::{WatchStreamExt, watcher},
};

/// The maximum wait for a change. Expiry is then checked against the wall clock, since a long timer drifts while the
/// machine is suspended.
pub const RESYNC_INTERVAL: Duration = Duration::from_secs(60);

/// Yields whenever the object `name` is created, updated or deleted, and after each watch error.
pub fn watch_changes<K>(api: &Api<K>, name: &str) -> BoxStream<'static, ()>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let config = watcher::Config::default().fields(&format!("metadata.name={name}"));
    watcher(api.clone(), config).default_backoff().touched_objects().map(drop).boxed()
}
