//! Sets `caBundle` in a mutating or validating webhook configuration.

use k8s_openapi::ByteString;
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch},
};
use serde_json::{Value, json};

use crate::CertificateError;

pub fn create_configuration_apis(client: &Client) -> [Api<DynamicObject>; 2] {
    ["MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"].map(|kind| {
        let kind = GroupVersionKind::gvk("admissionregistration.k8s.io", "v1", kind);
        Api::all_with(client.clone(), &ApiResource::from_gvk(&kind))
    })
}

/// Sets `ca_bundle` on each webhook that has another. Fails with a conflict if `configuration` is stale.
pub async fn inject_ca_bundle(
    api: &Api<DynamicObject>,
    configuration: &DynamicObject,
    ca_bundle: &str,
) -> Result<(), CertificateError> {
    let ca_bundle = json!(ByteString(ca_bundle.into()));
    let webhooks = configuration.data["webhooks"].as_array().into_iter().flatten();
    let webhook_patches: Vec<Value> = webhooks
        .filter(|webhook| webhook["clientConfig"]["caBundle"] != ca_bundle)
        .map(|webhook| json!({"name": webhook["name"], "clientConfig": {"caBundle": ca_bundle}}))
        .collect();
    if !webhook_patches.is_empty() {
        let metadata = json!({"resourceVersion": configuration.metadata.resource_version});
        let patch = json!({"metadata": metadata, "webhooks": webhook_patches});
        let name = kube::ResourceExt::name_any(configuration);
        api.patch(&name, &Default::default(), &Patch::Strategic(patch)).await.map_err(CertificateError::CaInjection)?;
    }
    Ok(())
}
