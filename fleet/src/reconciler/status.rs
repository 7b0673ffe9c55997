//! Keeps the finalizer, the target-cluster label and the status of a hub object up to date.

use berth_api::fleet::{GroupPlacement, labels};
use futures::FutureExt;
use itertools::Itertools;
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};

use super::cycle::ReconcileCycle;
use crate::{
    model::{DeliveryState, HubObject, aggregate_status, compute_digest},
    write_queue::{TaskError, WorkKey},
};

pub fn is_missing_data_finalizer(object: &HubObject) -> bool {
    object.key.kind.is_storage() && !object.finalizers().iter().any(|finalizer| finalizer == labels::DATA_FINALIZER)
}

impl ReconcileCycle<'_> {
    /// Enqueues at most one patch of `object`. Without a `placement`, only the status is updated.
    pub fn sync_hub_object(&mut self, object: &HubObject, placement: Option<&GroupPlacement>, delivery: DeliveryState) {
        if placement.is_some() && is_missing_data_finalizer(object) {
            let finalizers =
                object.finalizers().iter().map(String::as_str).chain([labels::DATA_FINALIZER]).collect_vec();
            return self.patch_hub_object(object, json!({"metadata": {"finalizers": finalizers}}));
        }
        let (kind, copies) = (&object.key.kind, self.get_copies(&object.key));
        let current_label = object.labels().get(labels::TARGET_CLUSTER).map(String::as_str);
        let desired_label = match placement.filter(|placement| !placement.targets.is_empty()) {
            // The label changes only once the new cluster has a copy.
            Some(placement) => placement.get_single_cluster().and_then(|target| {
                if copies.iter().any(|(cluster, _)| *cluster == target) { Some(target) } else { current_label }
            }),
            None => current_label,
        };
        if desired_label != current_label {
            return self
                .patch_hub_object(object, json!({"metadata": {"labels": {labels::TARGET_CLUSTER: desired_label}}}));
        }
        // The status of a Namespace or a CRD describes the hub's own object. That of a finished Job or Pod is final.
        let has_subresource = self.state.served_kinds.get(kind).is_some_and(|kind| kind.has_status);
        if !has_subresource && !kind.is_custom()
            || kind.is_namespace_or_crd()
            || object.has_finished() && !kind.is_custom()
        {
            return;
        }
        let is_target = |cluster: &str| placement.is_none_or(|placement| placement.find_target(cluster).is_some());
        let is_replaced = object.is_batch() && copies.iter().any(|(cluster, _)| is_target(cluster));
        let current_copies = copies.iter().filter(|(cluster, copy)| match kind.is_storage() {
            // A claim or a volume outlives both a relocation and the recreation of its hub object.
            true => current_label.is_none_or(|target| target == *cluster),
            // A previous copy counts while it is known to serve. The outcome of a run is that of its targets.
            false => copy.is_copy_of(object) && (is_target(cluster) || !is_replaced && !self.is_in_outage(cluster)),
        });
        // Without the subresource each write is a new generation, so following it would never end.
        let delivery = DeliveryState { is_up_to_date: delivery.is_up_to_date && has_subresource, ..delivery };
        let status = aggregate_status(object, &current_copies.map(|(_, copy)| *copy).collect_vec(), delivery);
        if let Some(status) = status.filter(|status| *status != object.status) {
            self.patch_hub_object(object, json!({"status": build_merge_patch(&object.status, status)}));
        }
    }

    /// Enqueues a merge `patch` of the metadata or the status, conditional on the resourceVersion of `object`.
    pub fn patch_hub_object(&mut self, object: &HubObject, mut patch: Value) {
        let Some(kind) = self.state.served_kinds.get(&object.key.kind) else { return };
        patch["metadata"]["resourceVersion"] = json!(object.metadata.resource_version);
        self.queue.enqueue(WorkKey::HubObject(object.key.clone()), compute_digest(&patch), |context| {
            let (key, is_subresource) = (object.key.clone(), kind.has_status && patch.get("status").is_some());
            let api = kind.build_api(&context.hub, key.namespace.as_deref());
            async move {
                let result = match is_subresource {
                    true => api.patch_status(&key.name, &PatchParams::default(), &Patch::Merge(patch)).await,
                    false => api.patch(&key.name, &PatchParams::default(), &Patch::Merge(patch)).await,
                };
                match result {
                    // The watch will deliver the deletion or the conflicting update.
                    Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(()),
                    result => result.map(drop).map_err(|error| TaskError::from_object_error(&key, error)),
                }
            }
            .boxed()
        });
    }
}

/// Returns the JSON merge patch that turns `current` into `desired`.
fn build_merge_patch(current: &Value, mut desired: Value) -> Value {
    if let Some((current_fields, desired_fields)) = current.as_object().zip(desired.as_object_mut()) {
        for (field, current_value) in current_fields {
            let desired_value = desired_fields.entry(field).or_insert(Value::Null);
            *desired_value = build_merge_patch(current_value, desired_value.take());
        }
    }
    desired
}
