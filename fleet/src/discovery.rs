//! The kinds that an API server serves, and the stored list of the kinds that have been propagated.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, Client, Discovery,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch},
    discovery::Scope,
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{
    client::{CONTROLLER_NAME, NAMESPACE, build_apply_params, build_dynamic_api},
    model::{GroupKind, ObjectKey},
};

const REQUIRED_VERBS: [&str; 5] = ["list", "watch", "create", "patch", "delete"];

pub type ResourceKinds = BTreeMap<GroupKind, ResourceKind>;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ResourceKind {
    pub group: String,
    pub version: String,
    pub kind: String,
    pub plural: String,
    pub is_namespaced: bool,
    pub has_status: bool,
}

impl ResourceKind {
    pub fn to_group_kind(&self) -> GroupKind {
        GroupKind::new(&self.group, &self.kind)
    }

    pub fn to_api_resource(&self) -> ApiResource {
        ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(&self.group, &self.version, &self.kind), &self.plural)
    }

    /// Without a `namespace`, the API is cluster-wide.
    pub fn build_api(&self, client: &Client, namespace: Option<&str>) -> Api<DynamicObject> {
        build_dynamic_api(client, &self.to_api_resource(), namespace)
    }

    /// Returns the key of the CustomResourceDefinition that defines this kind, if it is a custom one.
    pub fn get_crd_key(&self) -> ObjectKey {
        let kind = GroupKind::new("apiextensions.k8s.io", "CustomResourceDefinition");
        ObjectKey { kind, namespace: None, name: format!("{}.{}", self.plural, self.group).into() }
    }
}

/// Returns false for berth's own kinds, and for those that describe one cluster's infrastructure.
fn is_propagatable(group: &str, kind: &str) -> bool {
    let is_berth_kind = matches!(group, "policy.elotl.co" | "cluster.elotl.co" | "berth.dev");
    let is_cluster_local = matches!(
        (group, kind),
        ("", "Node" | "Event")
            | ("events.k8s.io" | "coordination.k8s.io" | "certificates.k8s.io" | "apiregistration.k8s.io", _)
            | ("networking.k8s.io", "IPAddress" | "ServiceCIDR")
            | ("storage.k8s.io", "CSINode" | "VolumeAttachment" | "CSIStorageCapacity")
            | ("resource.k8s.io", "ResourceSlice")
            | ("apps", "ControllerRevision")
    );
    !is_berth_kind && !is_cluster_local
}

/// Returns the propagatable kinds, each in the server's preferred version.
pub async fn discover_kinds(client: &Client) -> kube::Result<ResourceKinds> {
    let discovery = Discovery::new(client.clone()).run_aggregated().await?;
    let resources = discovery.groups().flat_map(|group| group.resources_by_stability());
    let propagatable = resources.filter(|(resource, capabilities)| {
        is_propagatable(&resource.group, &resource.kind)
            && REQUIRED_VERBS.iter().all(|verb| capabilities.supports_operation(verb))
    });
    let kinds = propagatable.map(|(ApiResource { group, version, kind, plural, .. }, capabilities)| ResourceKind {
        is_namespaced: capabilities.scope == Scope::Namespaced,
        has_status: capabilities.subresources.iter().any(|(subresource, _)| subresource.plural == "status"),
        group,
        version,
        kind,
        plural,
    });
    Ok(kinds.map(|kind| (kind.to_group_kind(), kind)).collect())
}

/// Returns the kinds of which a member may have copies. Only these are watched on the members.
pub async fn load_propagated_kinds(hub: &Client) -> kube::Result<ResourceKinds> {
    let config_map = Api::<ConfigMap>::namespaced(hub.clone(), NAMESPACE).get_opt(CONTROLLER_NAME).await?;
    let text = config_map.and_then(|config_map| config_map.data?.remove("kinds")).unwrap_or_default();
    // A corrupt list is rebuilt from the hub's objects.
    let kinds: Vec<ResourceKind> = serde_json::from_str(&text).unwrap_or_default();
    Ok(kinds.into_iter().map(|kind| (kind.to_group_kind(), kind)).collect())
}

pub async fn store_propagated_kinds(hub: &Client, kinds: &ResourceKinds) -> kube::Result<()> {
    let data = json!({"kinds": json!(Vec::from_iter(kinds.values())).to_string()});
    let manifest =
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": CONTROLLER_NAME}, "data": data});
    let config_maps = Api::<ConfigMap>::namespaced(hub.clone(), NAMESPACE);
    config_maps.patch(CONTROLLER_NAME, &build_apply_params(), &Patch::Apply(manifest)).await.map(drop)
}
