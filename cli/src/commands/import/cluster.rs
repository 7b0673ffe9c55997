//! Reads Karpenter's objects from a cluster.

use anyhow::{Context, Result, ensure};
use berth_api::{node_class::EC2NodeClass, node_overlay::NodeOverlay};
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, ListParams, TypeMeta},
};

use super::conversion::{CONTROLLER_LABEL, NODE_POOL_API_VERSION};
use crate::manifest::reader::ManifestFile;

/// Returns each object as a file of its own, so that it is read as any other input is.
pub async fn fetch_objects(client: Client) -> Result<Vec<ManifestFile>> {
    let (all, mut files) = (ListParams::default(), Vec::new());
    let controllers = all.clone().labels(&format!("{CONTROLLER_LABEL}=karpenter"));
    for (api_version, kind, plural, params) in [
        (NODE_POOL_API_VERSION, "NodePool", "nodepools", &all),
        (EC2NodeClass::KARPENTER_API_VERSION, "EC2NodeClass", "ec2nodeclasses", &all),
        (NodeOverlay::KARPENTER_API_VERSION, "NodeOverlay", "nodeoverlays", &all),
        ("apps/v1", "Deployment", "deployments", &controllers),
    ] {
        let (group, version) = api_version.split_once('/').unwrap_or_default();
        let [group, version, api_version, kind, plural] = [group, version, api_version, kind, plural].map(String::from);
        let resource = ApiResource { group, version, api_version, kind, plural };
        let list = match Api::<DynamicObject>::all_with(client.clone(), &resource).list(params).await {
            Err(kube::Error::Api(status)) if status.code == 404 => {
                ensure!(resource.kind != "NodePool", "the cluster does not serve NodePools of {NODE_POOL_API_VERSION}");
                continue;
            }
            list => list.with_context(|| format!("cannot list {}.{}", resource.plural, resource.group))?,
        };
        for object in list {
            let types = TypeMeta { api_version: resource.api_version.clone(), kind: resource.kind.clone() };
            let text = serde_json::to_string(&DynamicObject { types: Some(types), ..object })?;
            files.push(ManifestFile::from_text("the cluster", text));
        }
    }
    Ok(files)
}
