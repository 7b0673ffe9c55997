//! Calls the router as the API server would, with a real socket to a fake scaler.

mod caching;
mod fuzz;
mod http;
mod mutation;
mod validation;

use std::{
    convert::Infallible,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use axum::{
    Router,
    body::{Body, to_bytes},
    http::{Request, Response, StatusCode},
};
use base64::prelude::{BASE64_STANDARD, Engine};
use berth_api::{
    ipc::{PodAdmissionNotification, ScalerStatus},
    labels,
};
use berth_config::Settings;
use berth_runtime::ipc;
use serde_json::{Value, json};
use tokio::{
    sync::{mpsc, watch},
    task::JoinHandle,
};
use tower::ServiceExt;

use crate::{metrics::WebhookMetrics, routes::AdmissionHandler, scaler_client::ScalerClient};

const SOCKET_NAME: &str = "scaler.sock";

struct WebhookFixture {
    router: Router,
    registry: prometheus::Registry,
    scaler: ScalerClient,
    socket_directory: tempfile::TempDir,
    ready: Arc<AtomicBool>,
}

impl WebhookFixture {
    /// Starts without a scaler. The fake API server returns one object: a Deployment with a zone spread.
    fn new() -> Self {
        Self::with_settings(Settings::default())
    }

    fn with_settings(settings: Settings) -> Self {
        let registry = prometheus::Registry::new();
        let metrics = WebhookMetrics::register(&registry).unwrap();
        let socket_directory = tempfile::tempdir().unwrap();
        let (scaler, scaler_connection) = ScalerClient::new(socket_directory.path().join(SOCKET_NAME), metrics.clone());
        tokio::spawn(scaler_connection);
        let source = build_deployment(&build_pod(json!({"spec": build_zone_spread()}))).to_string();
        let api_server = tower::service_fn(move |_| {
            std::future::ready(Ok::<_, Infallible>(Response::new(Body::from(source.clone()))))
        });
        let client = kube::Client::new(api_server, "default");
        let (body_reader, ready) = (Default::default(), Arc::new(AtomicBool::new(true)));
        let router =
            AdmissionHandler { settings, client, scaler: scaler.clone(), metrics, body_reader, ready: ready.clone() }
                .into_router();
        Self { router, registry, scaler, socket_directory, ready }
    }

    fn get_socket_path(&self) -> PathBuf {
        self.socket_directory.path().join(SOCKET_NAME)
    }

    async fn start_scaler(
        &self,
    ) -> (JoinHandle<std::io::Result<()>>, mpsc::UnboundedReceiver<PodAdmissionNotification>) {
        let path = self.get_socket_path();
        let (sender, notifications) = mpsc::unbounded_channel();
        let scaler_status = watch::channel(build_scaler_status()).1;
        let task = tokio::spawn(async move {
            ipc::serve(&path, scaler_status, move |notification| _ = sender.send(notification)).await
        });
        self.wait_until_can_launch(true).await;
        (task, notifications)
    }

    async fn wait_until_can_launch(&self, expected: bool) {
        while self.scaler.borrow_state().status.can_launch != expected {
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
    }

    async fn post(&self, path: &str, body: impl Into<Body>) -> (StatusCode, String) {
        let response = self.router.clone().oneshot(Request::post(path).body(body.into()).unwrap()).await.unwrap();
        let status = response.status();
        (status, String::from_utf8(to_bytes(response.into_body(), usize::MAX).await.unwrap().into()).unwrap())
    }

    /// Returns `pod` with the patch of `/mutate` applied.
    async fn mutate_pod(&self, pod: &Value) -> Value {
        apply_patch(pod, &self.send_review("/mutate", &build_create_review(pod)).await)
    }

    /// Posts `review`, and returns the `response` field of the result.
    async fn send_review(&self, path: &str, review: &Value) -> Value {
        let (status, body) = self.post(path, review.to_string()).await;
        assert_eq!(status, StatusCode::OK, "{body}");
        let response_review: Value = serde_json::from_str(&body).unwrap();
        assert_eq!(
            (&response_review["apiVersion"], &response_review["kind"]),
            (&review["apiVersion"], &review["kind"])
        );
        assert_eq!(response_review["response"]["uid"], review["request"]["uid"]);
        response_review["response"].clone()
    }

    fn has_metric(&self, expected_line: &str) -> bool {
        let text = prometheus::TextEncoder::new().encode_to_string(&self.registry.gather()).unwrap();
        text.lines().any(|line| line == expected_line)
    }
}

/// The status of a scaler that can launch in two zones, one of which has a shared node.
fn build_scaler_status() -> ScalerStatus {
    ScalerStatus {
        can_launch: true,
        zones: ["a".into(), "b".into()].into(),
        shared: ["a".into()].into(),
        ..ScalerStatus::default()
    }
}

fn merge_json(mut base: Value, changes: Value) -> Value {
    json_patch::merge(&mut base, &changes);
    base
}

/// Builds a small opted-in pod, with the merge patch `changes` applied.
fn build_pod(changes: Value) -> Value {
    let metadata = json!({"generateName": "web-", "labels": {"elotl-luna": "true"}});
    let spec = build_spec_with_requests(json!({"cpu": "200m"}));
    merge_json(json!({"kind": "Pod", "metadata": metadata, "spec": spec}), changes)
}

fn build_spec_with_requests(requests: Value) -> Value {
    json!({"containers": [{"name": "main", "resources": {"requests": requests}}]})
}

fn build_zone_spread() -> Value {
    let spread = json!({"maxSkew": 1, "topologyKey": labels::ZONE, "whenUnsatisfiable": "ScheduleAnyway"});
    json!({"topologySpreadConstraints": [spread]})
}

fn build_node_affinity(key: &str) -> Value {
    let term = json!({"matchExpressions": [{"key": key, "operator": "In", "values": ["a"]}]});
    let node_affinity = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}});
    json!({"affinity": {"nodeAffinity": node_affinity}})
}

fn build_deployment(template: &Value) -> Value {
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "spec": {"selector": {}, "template": template}})
}

fn build_create_review(object: &Value) -> Value {
    let request = json!({
        "uid": "review \"1\"",
        "kind": {"kind": object["kind"]},
        "operation": "CREATE",
        "namespace": "shop",
        "object": object,
        "oldObject": null,
    });
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request})
}

fn build_update_review(old: &Value, new: &Value) -> Value {
    merge_json(build_create_review(new), json!({"request": {"operation": "UPDATE", "oldObject": old}}))
}

fn apply_patch(object: &Value, response: &Value) -> Value {
    assert_eq!(response["patchType"], "JSONPatch");
    let patch = BASE64_STANDARD.decode(response["patch"].as_str().unwrap()).unwrap();
    let mut object = object.clone();
    json_patch::patch(&mut object, &serde_json::from_slice::<json_patch::Patch>(&patch).unwrap()).unwrap();
    object
}
