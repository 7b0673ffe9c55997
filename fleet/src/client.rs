//! Kubernetes API calls that apply to both the hub and its members.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::{coordination::v1::Lease, core::v1::Namespace};
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams},
};
use serde_json::Value;

use crate::model::SETUP_FIELD_MANAGER;

/// The name of the field manager, the Lease, the hub's ConfigMap, and the service account on each member.
pub const CONTROLLER_NAME: &str = "berth-fleet";
/// The hub's namespace for the Lease, the ConfigMap and the members' credentials. Its objects are never propagated.
pub const NAMESPACE: &str = "berth-system";
pub const DEFAULT_SCALER_LEASE: &str = "berth";
/// Allows for a leader failover and for clock skew.
const MAX_LEASE_AGE: SignedDuration = SignedDuration::from_secs(60);

pub fn build_client(config: kube::Config) -> kube::Result<Client> {
    disable_retries(config).try_into()
}

/// The client's own retries could outlive the Lease, and the decision that caused a write.
pub fn disable_retries(mut config: kube::Config) -> kube::Config {
    config.default_retry = false;
    config
}

/// Returns the parameters of a forced server-side apply by the controller.
pub fn build_apply_params() -> PatchParams {
    PatchParams::apply(CONTROLLER_NAME).force()
}

/// Applies `manifest`, an object that berth installs for its own use.
pub async fn apply_setup_object(client: &Client, manifest: Value) -> kube::Result<DynamicObject> {
    let object: DynamicObject = serde_json::from_value(manifest).map_err(kube::Error::SerdeError)?;
    let types = object.types.clone().unwrap_or_default();
    let (group, version) = types.api_version.split_once('/').unwrap_or(("", &types.api_version));
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, &types.kind));
    let api = build_dynamic_api(client, &resource, object.namespace().as_deref());
    api.patch(&object.name_any(), &PatchParams::apply(SETUP_FIELD_MANAGER).force(), &Patch::Apply(&object)).await
}

/// Without a `namespace`, the API is cluster-wide.
pub fn build_dynamic_api(client: &Client, resource: &ApiResource, namespace: Option<&str>) -> Api<DynamicObject> {
    match namespace {
        Some(namespace) => Api::namespaced_with(client.clone(), namespace, resource),
        None => Api::all_with(client.clone(), resource),
    }
}

/// Returns the UID of `kube-system`, which identifies the cluster.
pub async fn fetch_cluster_id(client: &Client) -> kube::Result<String> {
    Ok(Api::<Namespace>::all(client.clone()).get("kube-system").await?.uid().unwrap_or_default())
}

/// Returns the holder of `lease` if it was renewed within [`MAX_LEASE_AGE`].
pub fn get_lease_holder(lease: Lease) -> Option<String> {
    let spec = lease.spec?;
    let is_current = Timestamp::now().duration_since(spec.renew_time?.0) < MAX_LEASE_AGE;
    spec.holder_identity.filter(|holder| is_current && !holder.is_empty())
}
