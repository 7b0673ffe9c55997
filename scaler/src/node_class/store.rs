//! Caches the objects of a kind whose CRD may be absent.

use std::{collections::BTreeMap, fmt::Debug, pin::pin, sync::Arc};

use berth_runtime::informer::watch_valid;
use futures::StreamExt;
use kube::{
    Api, Client, Resource, ResourceExt,
    runtime::watcher::{Config, DefaultBackoff, Error, Event},
};
use serde::de::DeserializeOwned;
use tokio::{sync::watch, time::sleep};
use tracing::warn;

use crate::informers::MAX_RETRY_DELAY;

/// By name. `None` until the first list has ended.
pub type Objects<K> = Option<BTreeMap<String, Arc<K>>>;

/// Does not return. While the CRD is absent, as after a Helm upgrade, there are no objects.
pub async fn watch_objects<K>(client: &Client, objects: &watch::Sender<Objects<K>>)
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
{
    let mut events = pin!(watch_valid::<K>(Api::all(client.clone()), Config::default()));
    let (mut listed, mut backoff) = (BTreeMap::new(), DefaultBackoff::default());
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => listed.clear(),
            Ok(Event::InitApply(object)) => _ = listed.insert(object.name_any(), Arc::new(object)),
            Ok(Event::InitDone) => _ = objects.send_replace(Some(std::mem::take(&mut listed))),
            Ok(Event::Apply(object)) => {
                objects.send_modify(|all| _ = all.get_or_insert_default().insert(object.name_any(), object.into()));
            }
            Ok(Event::Delete(object)) => {
                objects.send_modify(|all| _ = all.get_or_insert_default().remove(&object.name_any()));
            }
            Err(error) => {
                match error {
                    Error::InitialListFailed(kube::Error::Api(status)) if status.code == 404 => {
                        objects.send_replace(Some(BTreeMap::new()));
                    }
                    error => warn!(kind = &*K::plural(&()), %error, "a watch failed"),
                }
                sleep(backoff.next().unwrap_or(MAX_RETRY_DELAY)).await;
            }
        }
    }
}
