//! Deletes the copies of the objects that users have deleted from the hub.

use berth_api::fleet::labels;
use futures::FutureExt;
use k8s_openapi::{
    api::core::v1::Namespace, apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{Api, Client};
use serde_json::json;

use super::cycle::ReconcileCycle;
use crate::{
    discovery::ResourceKind,
    member::MemberWriter,
    model::{ApplyPhase, HubObject, ObjectKey, compute_digest},
    write_queue::{TaskError, TaskResult, WorkKey},
};

impl ReconcileCycle<'_> {
    pub fn reconcile_deletions(&mut self) {
        let state = self.state;
        for (&key, copies) in &self.copies_by_object {
            // A missing claim or volume may have been lost with the hub's storage, rather than deleted.
            let is_deleted = state.get_object(key).map_or(!key.kind.is_storage(), |object| object.is_terminating());
            if !is_deleted {
                continue;
            }
            let Some(kind) = state.propagated_kinds.borrow().get(&key.kind).cloned() else { continue };
            for &(cluster, copy) in copies.iter().filter(|(_, copy)| !copy.is_terminating) {
                let Some(client) = state.members[cluster].get_client() else { continue };
                let work_key = WorkKey::Delete { key: key.clone(), cluster: cluster.to_owned() };
                self.queue.enqueue(work_key, compute_digest(&copy.uid), |context| {
                    let writer = MemberWriter { context, cluster: cluster.to_owned(), client: client.clone() };
                    delete_orphaned_copy(writer, kind.clone(), key.clone(), copy.uid.clone()).boxed()
                });
            }
        }
        let storage =
            ["PersistentVolumeClaim", "PersistentVolume"].into_iter().flat_map(|kind| state.list_core_objects(kind));
        storage.filter(|object| object.is_terminating()).for_each(|object| self.remove_data_finalizer(object));
    }

    /// Removes the finalizer of a deleted claim or volume once all its copies are terminating. If its namespace is
    /// terminating, the copies are retained and the finalizer is removed immediately.
    fn remove_data_finalizer(&mut self, object: &HubObject) {
        let (own_finalizers, other_finalizers): (Vec<_>, Vec<_>) =
            object.finalizers().iter().partition(|finalizer| *finalizer == labels::DATA_FINALIZER);
        let target_cluster = object.labels().get(labels::TARGET_CLUSTER);
        let may_have_copy = self.state.members.iter().any(|(cluster, member)| match member.get_copy(&object.key) {
            Some(copy) => !copy.is_terminating,
            None => !member.have_copies_synced && target_cluster.is_none_or(|target| target == cluster),
        });
        let namespace = object.key.get_namespace_key().and_then(|key| self.state.get_object(&key));
        let is_namespace_terminating = namespace.is_some_and(|namespace| namespace.is_terminating());
        if !own_finalizers.is_empty() && (!may_have_copy || is_namespace_terminating) {
            self.patch_hub_object(object, json!({"metadata": {"finalizers": other_finalizers}}));
        }
    }
}

async fn delete_orphaned_copy(writer: MemberWriter, kind: ResourceKind, key: ObjectKey, uid: String) -> TaskResult {
    let confirmation = confirm_deletion(&writer.context.hub, &kind, &key).await;
    let is_deleted = confirmation.map_err(|error| TaskError::from_object_error(&key, error))?;
    if is_deleted { writer.delete_copy(&kind, &key, &uid).await } else { Ok(()) }
}

/// Whether a user deleted `key`, by a live read of `hub`, since the cache may be stale. A claim that is deleted with
/// its namespace does not count.
async fn confirm_deletion(hub: &Client, kind: &ResourceKind, key: &ObjectKey) -> kube::Result<bool> {
    let is_storage = key.kind.is_storage();
    match kind.build_api(hub, key.namespace.as_deref()).get_metadata(&key.name).await {
        Ok(object) if object.metadata.deletion_timestamp.is_none() => Ok(false),
        Ok(_) => match key.namespace.as_deref().filter(|_| is_storage) {
            Some(name) => Ok(Api::<Namespace>::all(hub.clone()).get(name).await?.metadata.deletion_timestamp.is_none()),
            None => Ok(true),
        },
        Err(kube::Error::Api(status)) if status.code == 404 => {
            if status.details.is_some_and(|details| *details.name == *key.name) {
                return Ok(!is_storage);
            }
            // The hub does not serve this version of the kind. The object is deleted only if its CRD is.
            let crds = Api::<CustomResourceDefinition>::all(hub.clone());
            let is_custom = key.kind.get_apply_phase() == ApplyPhase::Dependent && kind.group.contains('.');
            Ok(is_custom && crds.get_metadata_opt(&kind.get_crd_key().name).await?.is_none())
        }
        Err(error) => Err(error),
    }
}
