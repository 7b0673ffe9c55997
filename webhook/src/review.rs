//! The AdmissionReview wire format: the request fields that berth reads, and the response.

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_admission::AdmissionResult;
use serde::{Deserialize, Serialize};
use strum::{EnumIter, IntoStaticStr};

/// The variant's name is the `hook` label of the metrics.
#[derive(Clone, Copy, PartialEq, Eq, Hash, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum AdmissionPhase {
    Mutate,
    Validate,
}

#[derive(Deserialize)]
struct AdmissionReview<'a, Object> {
    #[serde(borrow)]
    request: AdmissionRequest<'a, Object>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AdmissionRequest<'a, Object> {
    #[serde(borrow)]
    pub uid: Cow<'a, str>,
    kind: GroupVersionKind,
    pub operation: AdmissionOperation,
    pub namespace: Option<String>,
    pub dry_run: Option<bool>,
    pub object: Option<Object>,
    pub old_object: Option<Object>,
}

impl<'a, Object: Deserialize<'a>> AdmissionRequest<'a, Object> {
    pub fn parse(body: &'a str) -> serde_json::Result<Self> {
        serde_json::from_str(body).map(|review: AdmissionReview<Object>| review.request)
    }

    pub fn get_kind(&self) -> RequestKind {
        self.kind.kind
    }
}

#[derive(Deserialize)]
struct GroupVersionKind {
    kind: RequestKind,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
pub enum RequestKind {
    Pod,
    #[serde(alias = "Deployment", alias = "StatefulSet", alias = "ReplicaSet", alias = "Job", alias = "CronJob")]
    Workload,
    ElasticWorkload,
    #[serde(other)]
    Other,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum AdmissionOperation {
    Create,
    Update,
    #[serde(other)]
    Other,
}

/// The JSON of a response without its `uid`, so that it can be cached.
pub struct SerializedResponse(String);

impl SerializedResponse {
    pub fn from_result(result: &AdmissionResult) -> Self {
        let mut response = AdmissionResponse { allowed: true, ..AdmissionResponse::default() };
        match result {
            AdmissionResult::Ignored => {}
            AdmissionResult::Allowed { patch, warning } => {
                response.warnings = warning.as_slice();
                response.patch = patch.as_json().map(|json| BASE64_STANDARD.encode(json));
                response.patch_type = patch.as_json().and(Some("JSONPatch"));
            }
            AdmissionResult::Denied(message) => {
                response.allowed = false;
                response.status = Some(DenialStatus { code: 400, message });
            }
        }
        Self(serde_json::to_string(&response).expect("a response contains no map, so serialisation cannot fail"))
    }

    /// Returns the AdmissionReview that responds to the request `uid`.
    pub fn to_review_json(&self, uid: &str) -> serde_json::Result<String> {
        const PREFIX: &str = r#"{"apiVersion":"admission.k8s.io/v1","kind":"AdmissionReview","response":{"uid":"#;
        let after_opening_brace = &self.0[1..];
        Ok([PREFIX, &serde_json::to_string(uid)?, ",", after_opening_brace, "}"].concat())
    }

    pub fn count_heap_bytes(&self) -> usize {
        self.0.capacity()
    }
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct AdmissionResponse<'a> {
    allowed: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<DenialStatus<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    patch_type: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    patch: Option<String>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    warnings: &'a [String],
}

#[derive(Serialize)]
struct DenialStatus<'a> {
    code: u16,
    message: &'a str,
}
