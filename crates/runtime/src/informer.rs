//! Lists a kind and then watches it. Unlike kube's `watcher` it skips undecodable objects, and lists with
//! [`pagination::get_page`], which reads each byte once.

use std::{fmt::Debug, time::Duration, vec};

use futures::{Stream, StreamExt, stream::BoxStream};
use kube::{
    Api, Resource,
    api::{ListParams, WatchEvent, WatchParams},
    runtime::watcher::{Config, Error, Event, Result},
};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use crate::{
    decode::Decoded,
    pagination::{self, PAGE_SIZE},
};

/// The server ends a watch after 290 s, so a connection that is idle for longer is broken.
const IDLE_TIMEOUT: Duration = Duration::from_secs(295);

enum State<K> {
    Unlisted,
    /// The rest of a page. `next_page` is `None` on the last one.
    Listing {
        items: vec::IntoIter<K>,
        next_page: Option<ListParams>,
    },
    Disconnected,
    Watching(BoxStream<'static, kube::Result<WatchEvent<Decoded<K>>>>),
}

struct Informer<K> {
    api: Api<Decoded<K>>,
    list_params: ListParams,
    watch_params: WatchParams,
    resource_version: String,
    state: State<K>,
}

/// The objects that the selectors of `config` match. After an error it resumes, or lists again if it must.
pub fn watch_valid<K>(api: Api<Decoded<K>>, config: Config) -> impl Stream<Item = Result<Event<K>>> + Send
where
    K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let Config { label_selector, field_selector, .. } = config;
    let watch_params = WatchParams {
        label_selector: label_selector.clone(),
        field_selector: field_selector.clone(),
        ..Default::default()
    };
    let list_params = ListParams { label_selector, field_selector, limit: Some(PAGE_SIZE), ..Default::default() };
    let informer = Informer { api, list_params, watch_params, resource_version: String::new(), state: State::Unlisted };
    futures::stream::unfold(informer, async |mut informer| {
        loop {
            if let Some(event) = informer.advance().await.transpose() {
                return Some((event, informer));
            }
        }
    })
}

impl<K: Resource + Clone + Debug + DeserializeOwned + Send + 'static> Informer<K> {
    async fn advance(&mut self) -> Result<Option<Event<K>>> {
        match &mut self.state {
            State::Unlisted => {
                self.state = State::Listing { items: Default::default(), next_page: Some(self.list_params.clone()) };
                Ok(Some(Event::Init))
            }
            State::Listing { items, next_page } => {
                if let Some(item) = items.next() {
                    return Ok(Some(Event::InitApply(item)));
                }
                let Some(params) = next_page.take() else {
                    self.state = State::Disconnected;
                    return Ok(Some(Event::InitDone));
                };
                self.state = State::Unlisted;
                let page = pagination::get_page(&self.api, params).await.map_err(Error::InitialListFailed)?;
                self.resource_version = page.resource_version.ok_or(Error::NoResourceVersion)?;
                self.state = State::Listing { items: page.items.into_iter(), next_page: page.next_page };
                Ok(None)
            }
            State::Disconnected => {
                let request = self.api.watch(&self.watch_params, &self.resource_version);
                if let Ok(events) = timeout(IDLE_TIMEOUT, request).await {
                    self.state = State::Watching(events.map_err(Error::WatchStartFailed)?.boxed());
                }
                Ok(None)
            }
            State::Watching(events) => match timeout(IDLE_TIMEOUT, events.next()).await {
                Ok(Some(event)) => self.handle_event(event.map_err(Error::WatchFailed)?),
                Ok(None) | Err(_) => {
                    self.state = State::Disconnected;
                    Ok(None)
                }
            },
        }
    }

    fn handle_event(&mut self, event: WatchEvent<Decoded<K>>) -> Result<Option<Event<K>>> {
        let (object, into_event): (_, fn(K) -> Event<K>) = match event {
            WatchEvent::Added(object) | WatchEvent::Modified(object) => (object, Event::Apply),
            WatchEvent::Deleted(object) => (object, Event::Delete),
            WatchEvent::Bookmark(bookmark) => {
                self.resource_version = bookmark.metadata.resource_version;
                return Ok(None);
            }
            WatchEvent::Error(status) => {
                // 410 Gone: the server has compacted `resource_version`.
                self.state = if status.code == 410 { State::Unlisted } else { State::Disconnected };
                return Err(Error::WatchError(status));
            }
        };
        if let Some(version) = &object.meta().resource_version {
            self.resource_version.clone_from(version);
        }
        Ok(object.into_valid().map(into_event))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use axum::{Router, extract::Query};
    use k8s_openapi::api::core::v1::ConfigMap;
    use kube::{Client, ResourceExt};
    use serde_json::{Value, json};

    use super::*;

    fn build_object(name: &str, version: &str, data: Value) -> Value {
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "resourceVersion": version}, "data": data})
    }

    async fn respond(Query(query): Query<HashMap<String, String>>) -> String {
        assert_eq!(query["labelSelector"], "a=b");
        let build_event = |kind: &str, object: Value| json!({"type": kind, "object": object}).to_string() + "\n";
        let build_page = |token: &str, items: Value| {
            json!({"metadata": {"resourceVersion": "1", "continue": token}, "items": items}).to_string()
        };
        match (query.get("resourceVersion").map(String::as_str), query.contains_key("continue")) {
            (None, false) => build_page("next", json!([build_object("a", "1", json!({}))])),
            (None, true) => {
                build_page("", json!([build_object("invalid", "1", json!(5)), build_object("b", "1", json!({}))]))
            }
            (Some("1"), _) => {
                build_event("DELETED", build_object("a", "2", json!({})))
                    + &build_event("ADDED", build_object("invalid", "3", json!(5)))
            }
            (Some("3"), _) => build_event("BOOKMARK", build_object("", "4", Value::Null)),
            (Some("4"), _) => {
                build_event("ERROR", json!({"status": "Failure", "reason": "Expired", "message": "", "code": 410}))
            }
            (Some(other), _) => unreachable!("resumed from version {other}"),
        }
    }

    #[tokio::test]
    async fn it_lists_all_pages_resumes_from_the_last_version_and_lists_again_once_that_has_expired() {
        let api = Api::all(Client::new(Router::new().fallback(respond), "default"));
        let events = watch_valid::<ConfigMap>(api, Config::default().labels("a=b")).map(|event| match event {
            Ok(Event::Init) => "begin".to_owned(),
            Ok(Event::InitApply(object) | Event::Apply(object)) => format!("+{}", object.name_any()),
            Ok(Event::Delete(object)) => format!("-{}", object.name_any()),
            Ok(Event::InitDone) => "end".to_owned(),
            Err(_) => "error".to_owned(),
        });
        assert_eq!(
            events.take(8).collect::<Vec<_>>().await,
            ["begin", "+a", "+b", "end", "-a", "error", "begin", "+a"]
        );
    }
}
