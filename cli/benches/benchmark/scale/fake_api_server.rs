//! A fake API server that serves fixed lists, relays changes to watches, and stores only the Lease.

use std::{
    collections::HashMap,
    convert::Infallible,
    net::Ipv4Addr,
    sync::{Arc, Mutex},
    time::Instant,
};

use anyhow::Result;
use axum::{
    Json, Router,
    body::{Body, Bytes},
    extract::{Query, State},
    http::{Method, StatusCode, Uri},
    response::{IntoResponse, Response},
    serve::ListenerExt,
};
use futures::stream;
use serde_json::{Value, json};
use tokio::{
    net::TcpListener,
    sync::{broadcast, mpsc, watch},
    task::JoinSet,
};

/// The object count, and a function that serializes the object at an index.
pub type Listing = (usize, Box<dyn Fn(usize) -> String + Send + Sync>);

pub struct FakeApiServer {
    pub url: String,
    /// Each new Launch, and when it arrived.
    pub launches: mpsc::UnboundedReceiver<(Instant, Value)>,
    /// The number of pod watches started. One follows each list.
    pub pod_watches: watch::Receiver<usize>,
    changes: broadcast::Sender<(&'static str, String)>,
    _server: JoinSet<std::io::Result<()>>,
}

struct ServerState {
    listings: Arc<HashMap<&'static str, Listing>>,
    lease: Mutex<Option<Value>>,
    launches: mpsc::UnboundedSender<(Instant, Value)>,
    pod_watches: watch::Sender<usize>,
    changes: broadcast::Sender<(&'static str, String)>,
}

#[derive(serde::Deserialize)]
struct ListQuery {
    #[serde(default)]
    watch: bool,
    limit: Option<usize>,
    #[serde(default, rename = "continue")]
    start_index: usize,
    /// Only the search for an installed berth has one, and finds none.
    #[serde(rename = "labelSelector")]
    labels: Option<String>,
}

impl FakeApiServer {
    /// `listings` is keyed by plural resource name. Any other resource has no objects.
    pub async fn start(listings: Arc<HashMap<&'static str, Listing>>) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let url = format!("http://{}", listener.local_addr()?);
        let ((launch_sender, launches), (watch_sender, pod_watches)) = (mpsc::unbounded_channel(), watch::channel(0));
        let changes = broadcast::Sender::new(1024);
        let lease = Mutex::default();
        let state = ServerState {
            listings,
            lease,
            launches: launch_sender,
            pod_watches: watch_sender,
            changes: changes.clone(),
        };
        let router = Router::new().fallback(handle_request).with_state(Arc::new(state));
        let mut server = JoinSet::new();
        server.spawn(axum::serve(listener.tap_io(|it| _ = it.set_nodelay(true)), router).into_future());
        Ok(Self { url, launches, pod_watches, changes, _server: server })
    }

    pub fn send(&self, resource: &'static str, event: &str, object: &Value) -> Result<()> {
        self.changes.send((resource, format!("{}\n", json!({"type": event, "object": object}))))?;
        Ok(())
    }

    /// Sends 410 Gone to the watchers of `resource`, so that they relist it.
    pub fn expire(&self, resource: &'static str) -> Result<()> {
        self.send(resource, "ERROR", &build_failure_status(StatusCode::GONE, "Expired"))
    }
}

fn build_failure_status(code: StatusCode, reason: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Status", "status": "Failure", "reason": reason, "code": code.as_u16()})
}

async fn handle_request(
    State(state): State<Arc<ServerState>>,
    method: Method,
    uri: Uri,
    Query(options): Query<ListQuery>,
    body: Bytes,
) -> Response {
    let (arrival_time, resource) = (Instant::now(), uri.path().rsplit('/').next().unwrap_or_default().to_owned());
    let request_object = serde_json::from_slice::<Value>(&body).ok().filter(|_| method != Method::PATCH);
    let found = match request_object {
        _ if uri.path().contains("/leases") => state.lease.lock().ok().and_then(|mut lease| {
            *lease = request_object.or(lease.take());
            lease.clone()
        }),
        None if options.watch => return state.watch(resource),
        None if method == Method::GET => return state.list_page(&resource, &options).into_response(),
        Some(mut launch) if resource == "launches" => {
            launch["metadata"]["resourceVersion"] = "1".into();
            state.launches.send((arrival_time, launch.clone())).ok().map(|()| launch)
        }
        request_object => request_object,
    };
    let missing =
        || (StatusCode::NOT_FOUND, Json(build_failure_status(StatusCode::NOT_FOUND, "NotFound"))).into_response();
    found.map_or_else(missing, |object| Json(object).into_response())
}

impl ServerState {
    fn list_page(&self, resource: &str, options: &ListQuery) -> String {
        let listing = self.listings.get(resource).filter(|_| options.labels.is_none());
        let count = listing.map_or(0, |(count, _)| *count);
        let end = options.limit.map_or(count, |limit| count.min(options.start_index + limit));
        let items: Vec<_> = listing.into_iter().flat_map(|(_, write)| (options.start_index..end).map(write)).collect();
        let metadata = json!({"resourceVersion": "1", "continue": (end < count).then(|| end.to_string())});
        format!(r#"{{"metadata":{metadata},"items":[{}]}}"#, items.join(","))
    }

    fn watch(&self, resource: String) -> Response {
        let lines = stream::unfold((self.changes.subscribe(), resource.clone()), async |(mut changes, resource)| {
            loop {
                let (changed_resource, line) = changes.recv().await.ok()?;
                if changed_resource == resource {
                    return Some((Ok::<_, Infallible>(line), (changes, resource)));
                }
            }
        });
        self.pod_watches.send_modify(|count| *count += usize::from(resource == "pods"));
        Body::from_stream(lines).into_response()
    }
}
