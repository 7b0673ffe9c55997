//! Applies and deletes the copies of hub objects on a member cluster. Each write first reads the live object to verify
//! that the hub owns or may adopt it, and has a precondition, so that no other object is overwritten or deleted.

use std::sync::Arc;

use berth_api::fleet::labels;
use berth_workload_rules::Location;
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, DynamicObject, Patch, Preconditions},
};
use serde_json::{Value, json};
use tracing::info;

use crate::{
    client::build_apply_params,
    context::ControllerContext,
    discovery::{ResourceKind, discover_kinds},
    model::{ApplyPhase, ClusterOverrides, HubObject, ObjectKey, PropagatedObject, insert_opt_in_labels},
    state::AppliedRevision,
    write_queue::{TaskError, TaskResult},
};

/// No user object has this resourceVersion, so an apply that specifies it can only create.
const CREATE_ONLY_RESOURCE_VERSION: &str = "1";

/// One object to apply to one member.
pub struct ApplyRequest {
    pub object: Arc<HubObject>,
    pub kind: ResourceKind,
    pub overrides: ClusterOverrides,
    /// Its Namespace and its CustomResourceDefinition, which are created if the member does not have them.
    pub prerequisites: Vec<(Arc<HubObject>, ResourceKind)>,
}

pub struct MemberWriter {
    pub context: Arc<ControllerContext>,
    pub cluster: String,
    pub client: Client,
}

impl MemberWriter {
    /// Applies `requests` in order, and returns the first error. After an error, objects of later phases are updated
    /// but not created.
    pub async fn apply_objects(&self, requests: Vec<ApplyRequest>) -> TaskResult {
        let mut first_failure: Option<(ApplyPhase, TaskError)> = None;
        for request in requests {
            let phase = request.object.key.kind.get_apply_phase();
            let may_create = first_failure.as_ref().is_none_or(|(failed_phase, _)| *failed_phase == phase);
            if let Err(error) = self.apply_object(&request, may_create).await {
                first_failure.get_or_insert((phase, error));
            }
        }
        first_failure.map_or(Ok(()), |(_, error)| Err(error))
    }

    async fn apply_object(&self, request: &ApplyRequest, may_create: bool) -> TaskResult {
        let ApplyRequest { object, kind, overrides, .. } = request;
        let (key, hub_id) = (&object.key, &self.context.hub_id);
        let api = kind.build_api(&self.client, key.namespace.as_deref());
        let wrap_error = |error| TaskError::from_object_error(key, error);
        let revision = overrides.compute_revision(object);
        let mut manifest = self.render_manifest(object, overrides)?;
        let live = fetch_object(&api, key).await.map_err(wrap_error)?;
        add_opt_in_labels(object, live.as_ref(), &mut manifest);
        match live {
            None if !may_create => return Ok(()),
            None => {
                for (object, kind) in &request.prerequisites {
                    self.ensure_prerequisite(object, kind).await?;
                }
                manifest["metadata"]["resourceVersion"] = CREATE_ONLY_RESOURCE_VERSION.into();
            }
            Some(live) => {
                let is_adoptable = live.annotations().get(labels::ADOPT).is_some_and(|value| value == "true");
                let may_contain_data = key.kind.is_namespace_or_crd() || key.kind.is_storage();
                match PropagatedObject::new(key, &live.metadata, live.data.clone(), hub_id) {
                    // `None`: this hub does not own `live`. A Namespace or a CRD only needs to exist.
                    None if !is_adoptable && key.kind.is_namespace_or_crd() => {
                        self.record_applied(key, Some(AppliedRevision { revision, content_digest: None }));
                        return Ok(());
                    }
                    None if !is_adoptable => {
                        return Err(TaskError(format!("{key} already exists, and berth did not create it")));
                    }
                    Some(copy) if copy.is_terminating => return Err(TaskError(format!("{key} is still terminating"))),
                    // The hub object was deleted and recreated, and may differ in immutable fields.
                    Some(copy) if !copy.is_copy_of(object) && !may_contain_data => {
                        return self.delete_copy(kind, key, &copy.uid).await;
                    }
                    _ => retain_live_fields(request, &live, &mut manifest),
                }
            }
        }
        self.context.ensure_leader()?;
        let stored = api.patch(&key.name, &build_apply_params(), &Patch::Apply(manifest)).await.map_err(wrap_error)?;
        let copy = PropagatedObject::new(key, &stored.metadata, stored.data, hub_id)
            .ok_or_else(|| TaskError(format!("{key}: the member removed berth's ownership label or annotation")))?;
        self.record_applied(key, Some(AppliedRevision { revision, content_digest: Some(copy.content_digest) }));
        Ok(())
    }

    fn render_manifest(&self, object: &HubObject, overrides: &ClusterOverrides) -> Result<Value, TaskError> {
        let manifest = overrides.render_manifest(object, &self.context.hub_id);
        manifest.map_err(|error| TaskError(format!("{}: {error}", object.key)))
    }

    /// Creates the Namespace or CustomResourceDefinition `object`, unless the member has one of that name.
    async fn ensure_prerequisite(&self, object: &HubObject, kind: &ResourceKind) -> TaskResult {
        let (key, api) = (&object.key, kind.build_api(&self.client, None));
        if fetch_object(&api, key).await?.is_some() {
            return Ok(());
        }
        let mut manifest = self.render_manifest(object, &ClusterOverrides::default())?;
        manifest["metadata"]["resourceVersion"] = CREATE_ONLY_RESOURCE_VERSION.into();
        self.context.ensure_leader()?;
        match api.patch(&key.name, &build_apply_params(), &Patch::Apply(manifest)).await {
            Err(kube::Error::Api(status)) if status.code == 409 => Ok(()),
            result => result.map(drop).map_err(|error| TaskError::from_object_error(key, error)),
        }
    }

    /// Deletes the copy of `key` that has this `uid`. A Namespace or a CRD is deleted only if it is empty.
    pub async fn delete_copy(&self, kind: &ResourceKind, key: &ObjectKey, uid: &str) -> TaskResult {
        let api = kind.build_api(&self.client, key.namespace.as_deref());
        let wrap_error = |error| TaskError::from_object_error(key, error);
        let Some(live) = fetch_object(&api, key).await.map_err(wrap_error)? else { return Ok(()) };
        let copy = PropagatedObject::new(key, &live.metadata, Value::Null, &self.context.hub_id);
        if copy.is_none_or(|copy| copy.uid != uid) {
            return Ok(());
        }
        if key.kind.is_namespace_or_crd()
            && let Some(dependent) = self.find_dependent(key).await.map_err(wrap_error)?
        {
            return Err(TaskError(format!("{key} is not deleted, since it contains {dependent}")));
        }
        self.record_applied(key, None);
        self.context.ensure_leader()?;
        info!(cluster = self.cluster, object = %key, "deleting a copy");
        let preconditions = Preconditions { uid: Some(uid.to_owned()), resource_version: None };
        let params = DeleteParams::background().preconditions(preconditions);
        api.delete_opt(&key.name, &params).await.map(drop).map_err(wrap_error)
    }

    /// Returns an object that deleting `parent` would cascade to: for a CRD any custom resource, and for a Namespace a
    /// PersistentVolumeClaim or any object that neither Kubernetes nor a controller created.
    async fn find_dependent(&self, parent: &ObjectKey) -> kube::Result<Option<ObjectKey>> {
        let is_crd = !parent.kind.group.is_empty();
        let namespace = (!is_crd).then_some(&*parent.name);
        for (group_kind, kind) in discover_kinds(&self.client).await? {
            let is_affected = if is_crd { kind.get_crd_key() == *parent } else { kind.is_namespaced };
            if !is_affected {
                continue;
            }
            for item in kind.build_api(&self.client, namespace).list_metadata(&Default::default()).await? {
                let key = ObjectKey::new(&group_kind, &item.metadata);
                if is_crd || group_kind.is_storage() || !HubObject::is_generated(&key, &item.metadata) {
                    return Ok(Some(key));
                }
            }
        }
        Ok(None)
    }

    /// Sets or, with `None`, clears the cached result of the last apply of `key`.
    fn record_applied(&self, key: &ObjectKey, applied: Option<AppliedRevision>) {
        let key = key.clone();
        self.context.send_member_update(&self.cluster, move |member| {
            match applied {
                Some(applied) => member.applied_revisions.insert(key, applied),
                None => member.applied_revisions.remove(&key),
            };
        });
    }
}

/// Opts in the pods of a custom kind, unless `live` was created without that. Its pod templates may be immutable, and
/// changing them would restart its pods.
fn add_opt_in_labels(object: &HubObject, live: Option<&DynamicObject>, manifest: &mut Value) {
    let locations = &object.opt_in_locations;
    if live.is_none_or(|live| locations.iter().any(|it| !it.get_value(&live.data)[labels::ANY_NODE].is_null())) {
        for location in locations {
            location.get_or_insert(manifest).into_iter().for_each(insert_opt_in_labels);
        }
    }
}

/// Copies into `manifest` the fields of `live` that the member owns, and the preconditions of an update.
fn retain_live_fields(request: &ApplyRequest, live: &DynamicObject, manifest: &mut Value) {
    manifest["metadata"]["uid"] = json!(live.uid());
    if request.object.key.kind.as_tuple() == ("", "Pod") {
        // Admission adds entries to these fields, and the API server forbids removing them.
        for field in ["tolerations", "nodeSelector"] {
            if let Some(value) = live.data["spec"].get(field) {
                manifest["spec"][field] = value.clone();
            }
        }
    }
    let replicas = request.overrides.is_autoscaled.then(|| Location::from_fields(["spec", "replicas"]));
    for location in replicas.iter().chain(&request.object.autoscaled_locations) {
        let value = location.get_value(&live.data);
        if !value.is_null()
            && let Some(field) = location.get_or_insert(manifest)
        {
            *field = value.clone();
            manifest["metadata"]["resourceVersion"] = json!(live.resource_version());
        }
    }
}

/// Returns `None` if the object does not exist, or if the server does not serve its kind.
async fn fetch_object(api: &Api<DynamicObject>, key: &ObjectKey) -> kube::Result<Option<DynamicObject>> {
    match api.get(&key.name).await {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
        result => result.map(Some),
    }
}
