//! A simulated EBS CSI provisioner: it creates a zonal volume for each claim, and deletes released ones.

use std::sync::Arc;

use anyhow::Result;
use berth_api::labels;
use k8s_openapi::api::{
    core::v1::{Node, PersistentVolume, PersistentVolumeClaim},
    storage::v1::StorageClass,
};
use kube::{Api, Client, Resource, ResourceExt, api::PostParams};
use serde_json::json;
use tokio::sync::watch;

use crate::object_tasks::{RETRY_DELAY, spawn_task_per_object};

/// kube-controller-manager sets this annotation on a claim that is ready to be provisioned.
const PROVISIONER: &str = "volume.kubernetes.io/storage-provisioner";
const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";

pub async fn create_default_class(client: Client) -> Result<()> {
    let class = serde_json::from_value(json!({
        "metadata": {"name": "gp3", "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}},
        "provisioner": labels::EBS_DRIVER, "volumeBindingMode": "WaitForFirstConsumer",
    }))?;
    Api::<StorageClass>::all(client).create(&PostParams::default(), &class).await?;
    Ok(())
}

pub async fn run(client: Client, zones: Vec<String>) {
    let provisioner = Arc::new(Provisioner { client: client.clone(), zones });
    tokio::join!(
        spawn_task_per_object(Api::all(client.clone()), Default::default(), |claims| {
            reconcile(provisioner.clone(), claims, Provisioner::provision_volume)
        }),
        spawn_task_per_object(Api::all(client), Default::default(), |volumes| {
            reconcile(provisioner.clone(), volumes, Provisioner::reclaim_volume)
        }),
    );
}

/// Calls `action` with each version of an object, and again after an error, until the object is gone.
async fn reconcile<K, F: Future<Output = Result<()>>>(
    provisioner: Arc<Provisioner>,
    mut updates: watch::Receiver<Arc<K>>,
    action: fn(Arc<Provisioner>, Arc<K>) -> F,
) -> Option<()> {
    loop {
        let object = updates.borrow_and_update().clone();
        match action(provisioner.clone(), object).await {
            Ok(()) => updates.changed().await.ok()?,
            Err(error) => {
                tracing::debug!(%error, "the simulated provisioner retries");
                updates.has_changed().ok()?;
                tokio::time::sleep(RETRY_DELAY).await;
            }
        }
    }
}

struct Provisioner {
    client: Client,
    zones: Vec<String>,
}

impl Provisioner {
    async fn provision_volume(self: Arc<Self>, claim: Arc<PersistentVolumeClaim>) -> Result<()> {
        let Some(spec) = claim.spec.as_ref().filter(|spec| spec.volume_name.is_none()) else { return Ok(()) };
        let Some(class) = spec.storage_class_name.as_ref().filter(|_| names_driver(&*claim, PROVISIONER)) else {
            return Ok(());
        };
        let class = Api::<StorageClass>::all(self.client.clone()).get(class).await?;
        let Some(zone) = self.select_zone(&claim, &class).await? else { return Ok(()) };
        let name = format!("pvc-{}", claim.uid().unwrap_or_default());
        let term = json!({"matchExpressions": [{"key": labels::ZONE, "operator": "In", "values": [zone]}]});
        let volume = serde_json::from_value(json!({
            "metadata": {"name": name, "annotations": {PROVISIONED_BY: labels::EBS_DRIVER}},
            "spec": {
                "accessModes": spec.access_modes, "volumeMode": spec.volume_mode,
                "capacity": spec.resources.as_ref().map(|resources| &resources.requests),
                "claimRef": claim.object_ref(&()), "storageClassName": class.name_any(),
                "persistentVolumeReclaimPolicy": class.reclaim_policy,
                "csi": {"driver": labels::EBS_DRIVER, "volumeHandle": name},
                "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
            },
        }))?;
        match Api::<PersistentVolume>::all(self.client.clone()).create(&PostParams::default(), &volume).await {
            Err(kube::Error::Api(status)) if status.code == 409 => Ok(()),
            result => Ok(result.map(drop)?),
        }
    }

    /// The selected node's zone, or under `Immediate` binding the first zone that `class` allows.
    async fn select_zone(&self, claim: &PersistentVolumeClaim, class: &StorageClass) -> Result<Option<String>> {
        if let Some(node_name) = claim.annotations().get(SELECTED_NODE) {
            let node = Api::<Node>::all(self.client.clone()).get_opt(node_name).await?;
            let zone = node.and_then(|node| node.labels().get(labels::ZONE).cloned());
            if zone.is_none() {
                // Removing the annotation makes kube-scheduler select a node again.
                let patch = kube::api::Patch::Merge(json!({"metadata": {"annotations": {SELECTED_NODE: null}}}));
                let namespace = claim.namespace().unwrap_or_default();
                let claims = Api::<PersistentVolumeClaim>::namespaced(self.client.clone(), &namespace);
                claims.patch(&claim.name_any(), &Default::default(), &patch).await?;
            }
            return Ok(zone);
        }
        let terms = class.allowed_topologies.iter().flatten();
        let expressions = terms.flat_map(|term| term.match_label_expressions.iter().flatten());
        let allowed =
            expressions.filter(|it| labels::normalize_label(&it.key) == labels::ZONE).flat_map(|it| &it.values);
        let is_immediate = class.volume_binding_mode.as_deref() == Some("Immediate");
        Ok(allowed.chain(&self.zones).next().filter(|_| is_immediate).cloned())
    }

    async fn reclaim_volume(self: Arc<Self>, volume: Arc<PersistentVolume>) -> Result<()> {
        let phase = volume.status.as_ref().and_then(|status| status.phase.as_deref());
        let policy = volume.spec.as_ref().and_then(|spec| spec.persistent_volume_reclaim_policy.as_deref());
        if (phase, policy) == (Some("Released"), Some("Delete")) && names_driver(&*volume, PROVISIONED_BY) {
            let volumes = Api::<PersistentVolume>::all(self.client.clone());
            volumes.delete_opt(&volume.name_any(), &Default::default()).await?;
        }
        Ok(())
    }
}

fn names_driver(object: &impl ResourceExt, annotation: &str) -> bool {
    object.annotations().get(annotation).is_some_and(|driver| driver == labels::EBS_DRIVER)
}
