//! Zonal volumes. A new one is provisioned where its first pod is bound.

use berth_api::labels;
use k8s_openapi::api::{
    core::v1::{
        NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, PersistentVolume, PersistentVolumeClaim,
        PersistentVolumeClaimSpec, PersistentVolumeClaimStatus, PersistentVolumeSpec, VolumeNodeAffinity,
    },
    storage::v1::StorageClass,
};
use kube::core::ObjectMeta;

use super::{
    Cluster, NodeId, WorkloadId,
    pod::{Identity, PodId, VOLUME_NAME},
};
use crate::trace::{Controller, ObjectKey, Workload};

const STORAGE_CLASS: &str = "zonal";

fn build_metadata(namespace: Option<&str>, name: &str) -> ObjectMeta {
    ObjectMeta { namespace: namespace.map(Into::into), name: Some(name.into()), ..Default::default() }
}

pub fn build_storage_class() -> StorageClass {
    StorageClass {
        metadata: build_metadata(None, STORAGE_CLASS),
        provisioner: labels::EBS_DRIVER.into(),
        volume_binding_mode: Some("WaitForFirstConsumer".into()),
        ..Default::default()
    }
}

impl Workload {
    pub(super) fn has_volume(&self) -> bool {
        matches!(self.controller, Controller::StatefulSet { has_volume: true, .. }) || !self.volume_zones.is_empty()
    }

    pub(super) fn get_claim_name(&self, ordinal: u32) -> String {
        format!("{VOLUME_NAME}-{}-{ordinal}", self.key.name)
    }
}

impl Cluster {
    /// Returns the claim of a new pod, if its workload has volumes.
    pub(super) fn ensure_claim(&mut self, workload: WorkloadId, identity: Identity) -> Option<ObjectKey> {
        let workload = Some(&self.workloads[workload.0].spec).filter(|workload| workload.has_volume())?;
        let ordinal = if let Identity::Ordinal(ordinal) = identity { ordinal } else { 0 };
        let claim = ObjectKey { namespace: workload.key.namespace.clone(), name: workload.get_claim_name(ordinal) };
        match workload.volume_zones.get(&ordinal) {
            _ if self.volume_zones.contains_key(&claim) => {}
            Some(zone) => self.create_volume(claim.clone(), zone.clone()),
            None => self.write_claim(&claim, None),
        }
        Some(claim)
    }

    pub(super) fn provision_volume(&mut self, pod: PodId, node: NodeId) {
        let claim =
            self.pods.get(pod).and_then(|pod| pod.claim.clone()).filter(|it| !self.volume_zones.contains_key(it));
        let zone = self.nodes[node.0].cached.as_ref().and_then(|node| node.labels().get(labels::ZONE));
        if let Some((claim, zone)) = claim.zip(zone) {
            self.create_volume(claim, zone.clone());
        }
    }

    fn create_volume(&mut self, claim: ObjectKey, zone: String) {
        let (name, values) = (format!("volume-{}", self.volume_zones.len()), Some(vec![zone.clone()]));
        let requirement = NodeSelectorRequirement { key: labels::ZONE.into(), operator: "In".into(), values };
        let term = NodeSelectorTerm { match_expressions: Some(vec![requirement]), match_fields: None };
        let node_affinity =
            Some(VolumeNodeAffinity { required: Some(NodeSelector { node_selector_terms: vec![term] }) });
        let spec = Some(PersistentVolumeSpec { node_affinity, ..Default::default() });
        self.store.write(PersistentVolume { metadata: build_metadata(None, &name), spec, status: None }, self.now);
        self.write_claim(&claim, Some(name));
        self.volume_zones.insert(claim, zone);
    }

    fn write_claim(&mut self, claim: &ObjectKey, volume_name: Option<String>) {
        let phase = Some(if volume_name.is_some() { "Bound" } else { "Pending" }.into());
        let spec = PersistentVolumeClaimSpec {
            access_modes: Some(vec!["ReadWriteOnce".into()]),
            storage_class_name: Some(STORAGE_CLASS.into()),
            volume_name,
            ..Default::default()
        };
        let status = Some(PersistentVolumeClaimStatus { phase, ..Default::default() });
        let metadata = build_metadata(Some(&claim.namespace), &claim.name);
        self.store.write(PersistentVolumeClaim { metadata, spec: Some(spec), status }, self.now);
    }
}
