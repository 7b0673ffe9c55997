//! The copy of a hub object on a member.

use berth_api::fleet::labels;
use berth_workload_rules::Health;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Value, json};

use super::{
    hash::compute_digest,
    health::compute_health,
    json::{parse_count, take_status},
    key::ObjectKey,
    object::HubObject,
};

pub(super) const OBSERVED_GENERATION: &str = "observedGeneration";

#[derive(Clone, Debug)]
pub struct PropagatedObject {
    pub uid: String,
    /// The UID of the hub object.
    pub source_uid: Option<String>,
    pub revision: Option<u64>,
    /// A digest of everything but the status, which detects drift on the member.
    pub content_digest: u64,
    pub replicas: Option<u32>,
    pub ready_replicas: u32,
    pub is_terminating: bool,
    /// Whether its controller has observed its latest generation.
    pub(crate) is_observed: bool,
    /// As it is without a rule.
    health: Health,
    /// The status, and the spec of a custom kind.
    fields: Value,
}

impl PropagatedObject {
    /// Returns `None` unless the hub `hub_id` created this object, rather than an owner that passed its labels on.
    pub fn new(key: &ObjectKey, metadata: &ObjectMeta, mut fields: Value, hub_id: &str) -> Option<Self> {
        let get_annotation = |key| metadata.annotations.as_ref()?.get(key);
        if metadata.labels.as_ref()?.get(labels::HUB_ID)? != hub_id
            || *get_annotation(labels::COPY_OF)? != key.format_id()
        {
            return None;
        }
        let status = take_status(&mut fields);
        // Argo Rollouts reports it as a string.
        let observed = &status[OBSERVED_GENERATION];
        let observed = observed.as_i64().or_else(|| observed.as_str()?.parse().ok());
        let is_observed = observed.is_none_or(|observed| Some(observed) >= metadata.generation);
        let revision = get_annotation(labels::REVISION);
        Some(Self {
            uid: metadata.uid.clone()?,
            source_uid: get_annotation(labels::SOURCE_UID).cloned(),
            revision: revision.and_then(|text| u64::from_str_radix(text, 16).ok()),
            content_digest: compute_digest((&fields, &metadata.labels, &metadata.uid, revision)),
            replicas: parse_count(&fields["spec"]["replicas"]),
            ready_replicas: parse_count(&status["readyReplicas"]).unwrap_or(0),
            health: compute_health(&key.kind, &fields["spec"], &status),
            is_terminating: metadata.deletion_timestamp.is_some(),
            is_observed,
            fields: json!({"spec": fields.get("spec").filter(|_| key.kind.is_custom()), "status": status}),
        })
    }

    pub(super) fn get_status(&self) -> &Value {
        &self.fields["status"]
    }

    /// `object` is its source on the hub. A finished run stays finished, whichever generation it describes.
    pub fn get_health(&self, object: &HubObject) -> Health {
        let health = object.rule.as_ref().map_or(self.health, |rule| rule.compute_health(&self.fields));
        if self.is_observed || object.is_batch() && health.is_terminal() { health } else { Health::NotReady }
    }

    /// Whether it was propagated from `object`, and not from a deleted object of the same name.
    pub(crate) fn is_copy_of(&self, object: &HubObject) -> bool {
        self.source_uid.is_some() && self.source_uid == object.metadata.uid
    }
}
