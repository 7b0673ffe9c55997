//! The classes and overlays of both Karpenter and berth, for the plans that launch nothing.

use std::collections::BTreeMap;

use berth_api::{node_class::EC2NodeClass, node_overlay::NodeOverlay};
use berth_cloudprovider::{CloudProvider, node_class::Overlays};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ApiResource, DynamicObject},
};
use serde::de::DeserializeOwned;
use tracing::warn;

/// Karpenter's objects come first, so that berth's take precedence over those of the same name.
#[derive(Clone, Debug, Default)]
pub struct ClassSnapshot {
    pub classes: Vec<EC2NodeClass>,
    pub overlays: Vec<NodeOverlay>,
}

impl ClassSnapshot {
    pub async fn fetch(client: &Client) -> kube::Result<Self> {
        let (classes, overlays) = tokio::try_join!(
            list_groups(client, Some(EC2NodeClass::KARPENTER_API_VERSION)),
            list_groups(client, Some(NodeOverlay::KARPENTER_API_VERSION)),
        )?;
        Ok(Self { classes, overlays })
    }

    /// Without Karpenter's objects, which the scaler may read only in shadow mode.
    pub async fn fetch_own(client: &Client) -> kube::Result<Self> {
        let (classes, overlays) = tokio::try_join!(list_groups(client, None), list_groups(client, None))?;
        Ok(Self { classes, overlays })
    }

    /// Replaces the classes and overlays of `cloud` with estimates of these.
    pub fn apply(&self, cloud: &dyn CloudProvider) {
        let current = cloud.get_class_catalogs();
        let removed = current.classes.keys().filter(|name| self.classes.iter().all(|class| class.get_name() != *name));
        removed.for_each(|name| cloud.remove_class(name));
        let by_name = BTreeMap::from_iter(self.classes.iter().map(|class| (class.get_name(), class)));
        by_name.values().for_each(|class| cloud.estimate_class(class));
        cloud.set_overlays(Overlays::new(&self.overlays));
    }
}

/// A kind that the cluster lacks, or that these credentials may not list, has no objects.
async fn list_groups<K>(client: &Client, karpenter_api_version: Option<&str>) -> kube::Result<Vec<K>>
where
    K: Resource<DynamicType = ()> + DeserializeOwned,
{
    let mut objects = Vec::new();
    for api_version in karpenter_api_version.into_iter().chain([&*K::api_version(&())]) {
        let (group, version) = api_version.split_once('/').unwrap_or_default();
        let resource = ApiResource {
            group: group.into(),
            version: version.into(),
            api_version: api_version.into(),
            ..ApiResource::erase::<K>(&())
        };
        let list = match Api::<DynamicObject>::all_with(client.clone(), &resource).list(&Default::default()).await {
            Err(kube::Error::Api(status)) if status.code == 404 || status.is_forbidden() => continue,
            list => list?,
        };
        for object in list {
            match serde_json::to_value(&object).and_then(serde_json::from_value) {
                Ok(decoded) => objects.push(decoded),
                Err(error) => warn!(kind = resource.kind, name = object.name_any(), %error, "cannot decode an object"),
            }
        }
    }
    Ok(objects)
}
