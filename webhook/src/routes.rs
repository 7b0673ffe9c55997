//! The HTTP handlers of `/mutate` and `/validate`.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Instant,
};

use axum::{
    Router,
    body::Body,
    extract::State,
    http::{HeaderValue, header},
    response::{IntoResponse, Response},
    routing::post,
};
use berth_admission::{AdmissionResult, IncomingPod, mutate_pod, validate_pod, validate_workload};
use berth_api::{
    ipc::ScalerStatus,
    partial_pod::{Partial, PodCacheKey},
};
use berth_config::Settings;
use k8s_openapi::api::core::v1::Pod;
use serde_json::value::RawValue;

use crate::{
    body_reader::{BodyReader, RequestError},
    elastic_workload::validate_elastic_workload,
    metrics::{ResultLabel, WebhookMetrics},
    response_cache::{CacheEntry, CacheKey},
    review::{AdmissionOperation, AdmissionPhase, AdmissionRequest, RequestKind, SerializedResponse},
    scaler_client::ScalerClient,
};

struct CompletedReview {
    result_label: ResultLabel,
    /// The AdmissionReview to respond with.
    json: String,
}

pub struct AdmissionHandler {
    pub settings: Settings,
    pub client: kube::Client,
    pub scaler: ScalerClient,
    pub metrics: WebhookMetrics,
    pub body_reader: BodyReader,
    /// False while the server drains.
    pub ready: Arc<AtomicBool>,
}

impl AdmissionHandler {
    pub fn into_router(self) -> Router {
        let create_route = |phase| {
            post(move |State(handler): State<Arc<Self>>, body: Body| async move {
                handler.handle_request(phase, body).await
            })
        };
        Router::new()
            .route("/mutate", create_route(AdmissionPhase::Mutate))
            .route("/validate", create_route(AdmissionPhase::Validate))
            .with_state(Arc::new(self))
    }

    async fn handle_request(&self, phase: AdmissionPhase, body: Body) -> Response {
        let start_time = Instant::now();
        let (result_label, mut response) = match self.review_body(phase, body).await {
            Ok(CompletedReview { result_label, json }) => {
                let mut response = Response::new(json.into());
                response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
                (result_label, response)
            }
            Err(error) => (ResultLabel::Refused, error.into_response()),
        };
        // While draining, make clients reconnect. A connection that stayed open until shutdown could close just as a
        // request is sent on it, and the API server would then admit that pod without review.
        if !self.ready.load(Ordering::Relaxed) {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        self.metrics.record_admission(phase, result_label, start_time.elapsed());
        response
    }

    async fn review_body(&self, phase: AdmissionPhase, body: Body) -> Result<CompletedReview, RequestError> {
        let body = self.body_reader.read_body(body).await?;
        let body = str::from_utf8(&body.bytes)?;
        match self.review_pod_creation(phase, body) {
            Some(review) => Ok(review),
            // Boxed, so that this large future does not increase the size of every request's future.
            None => Ok(Box::pin(self.review_other_request(phase, body)).await?),
        }
    }

    /// The fast path, for the creation of a well-formed pod. Returns `None` for any other request.
    fn review_pod_creation(&self, phase: AdmissionPhase, body: &str) -> Option<CompletedReview> {
        let request = AdmissionRequest::<PodCacheKey>::parse(body).ok()?;
        if request.get_kind() != RequestKind::Pod || request.operation != AdmissionOperation::Create {
            return None;
        }
        let key = CacheKey { phase, namespace: request.namespace, pod: request.object? };
        let entry = self.get_or_compute_entry(key, &request.uid)?;
        if let Some(notification) = entry.notification.as_ref().filter(|_| request.dry_run != Some(true)) {
            self.scaler.enqueue_notification(notification.clone());
        }
        let json = entry.response.to_review_json(&request.uid).ok()?;
        Some(CompletedReview { result_label: entry.result_label, json })
    }

    fn get_or_compute_entry(&self, key: CacheKey, request_uid: &str) -> Option<Arc<CacheEntry>> {
        let state = self.scaler.borrow_state();
        if let Some(entry) = state.response_cache.get(&key) {
            self.metrics.cache_hits.inc();
            return Some(entry);
        }
        let entry = Arc::new(self.compute_entry(&key, request_uid, &state.status)?);
        // Without node reuse, each replica may need its own node group.
        if self.settings.reuse_bin_select_nodes {
            state.response_cache.insert(key, entry.clone());
        }
        Some(entry)
    }

    fn compute_entry(&self, key: &CacheKey, request_uid: &str, scaler_status: &ScalerStatus) -> Option<CacheEntry> {
        let Partial(Pod { metadata, spec, .. }) = &mut key.pod.parse().ok()?;
        metadata.namespace = key.namespace.clone().or(metadata.namespace.take());
        let spec = spec.as_ref()?;
        let (result, notification) = match key.phase {
            AdmissionPhase::Mutate => {
                mutate_pod(&IncomingPod { metadata, spec, request_uid }, &self.settings, scaler_status)
            }
            AdmissionPhase::Validate => (validate_pod(metadata, spec, &self.settings, scaler_status), None),
        };
        Some(CacheEntry::new(&result, notification))
    }

    async fn review_other_request(&self, phase: AdmissionPhase, body: &str) -> serde_json::Result<CompletedReview> {
        let request = AdmissionRequest::<&RawValue>::parse(body)?;
        let is_excluded =
            request.namespace.as_deref().is_some_and(|namespace| !self.settings.covers_namespace(namespace));
        let result = match (phase, request.get_kind(), request.object) {
            // If the pod is malformed, parsing it again yields the error.
            (_, RequestKind::Pod, _) => {
                AdmissionRequest::<Box<Partial<Pod>>>::parse(body).map(|_| AdmissionResult::Ignored)?
            }
            _ if is_excluded => AdmissionResult::Ignored,
            (AdmissionPhase::Validate, RequestKind::Workload, Some(object)) => {
                validate_workload(object, request.old_object, &self.settings, &self.scaler.borrow_state().status)?
            }
            (AdmissionPhase::Validate, RequestKind::ElasticWorkload, _) => {
                validate_elastic_workload(&request, &self.settings, &self.client).await
            }
            _ => AdmissionResult::Ignored,
        };
        let json = SerializedResponse::from_result(&result).to_review_json(&request.uid)?;
        Ok(CompletedReview { result_label: ResultLabel::from(&result), json })
    }
}
