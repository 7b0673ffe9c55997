//! The NodeVolumeLimits plugin: each CSI driver can attach a limited number of volumes to a node.

use std::{collections::BTreeSet, sync::Arc};

use berth_api::{
    quantity::Quantity,
    resources::{Resource, Resources},
};
use berth_config::Settings;
use k8s_openapi::api::storage::v1::{CSINode, CSINodeDriver};

use super::volume_binding::{Storage, VolumeRequirements};
use crate::{NodeInfo, NodeState, PodInfo, VolumeClaim, node::to_attachment_resource};

/// The attachment limit of a CSI driver that reports none.
pub(crate) const UNLIMITED_ATTACHMENTS: Quantity = Quantity::from_milli(u64::MAX);

impl NodeInfo {
    pub fn set_attach_limits(&mut self, drivers: &CSINode) {
        let limit = |driver: &CSINodeDriver| {
            let count = u64::try_from(driver.allocatable.as_ref()?.count?).ok()?;
            Some((to_attachment_resource(&driver.name), Quantity::from_units(count)))
        };
        self.attach_limits = drivers.spec.drivers.iter().filter_map(limit).collect();
    }

    /// Lowers the limits by the volumes in `volume_names` that no pod on the node uses, so call it after adding the
    /// pods. Unless the node is initializing, a required driver that `csi_node` lacks gets a limit of zero.
    pub fn reduce_attach_limits(
        &mut self,
        csi_node: Option<&CSINode>,
        volume_names: BTreeSet<&str>,
        storage: &Storage,
    ) {
        if !volume_names.is_empty() {
            let unused = storage.count_unused_attachments(volume_names, self.pods());
            self.attach_limits.iter_mut().for_each(|(driver, limit)| *limit = *limit - unused.get(driver));
        }
        if self.state != NodeState::Initializing {
            let missing = storage.list_missing_drivers(csi_node);
            self.attach_limits.extend(missing.map(|driver| (to_attachment_resource(driver), Quantity::ZERO)));
        }
    }

    pub(crate) fn get_attachment_limit(&self, driver: &Resource) -> Quantity {
        let limit = self.attach_limits.iter().find(|(limited_driver, _)| limited_driver == driver);
        limit.map_or(UNLIMITED_ATTACHMENTS, |(_, limit)| *limit)
    }
}

impl Storage {
    /// Counts the volume attachments of `pods`. A shared claim counts once.
    pub(crate) fn count_attachments(&self, pods: &[Arc<PodInfo>], settings: &Settings) -> Resources {
        let mut requirements = VolumeRequirements::default();
        let mut seen = Vec::new();
        for (pod, claim) in pods.iter().flat_map(|pod| pod.claims.iter().map(move |claim| (pod, claim))) {
            if matches!(claim, VolumeClaim::FromTemplate { .. }) || !seen.contains(&(&pod.namespace, claim)) {
                seen.push((&pod.namespace, claim));
                // A claim that cannot be resolved is attached to nothing.
                let _ = self.resolve_claim(&pod.namespace, claim, settings, &mut requirements);
            }
        }
        requirements.attachments
    }

    /// The drivers that set `preventPodSchedulingIfMissing` and that `csi_node` does not list.
    pub(crate) fn list_missing_drivers(&self, csi_node: Option<&CSINode>) -> impl Iterator<Item = &str> {
        let is_registered =
            move |name: &str| csi_node.is_some_and(|it| it.spec.drivers.iter().any(|it| it.name == name));
        let required = self.drivers.iter().filter(|(_, it)| it.spec.prevent_pod_scheduling_if_missing == Some(true));
        required.map(|(name, _)| name.as_str()).filter(move |name| !is_registered(name))
    }

    /// Whether kube-scheduler keeps `pod` off the node of `csi_node` until a driver registers there.
    pub fn needs_missing_driver(&self, pod: &PodInfo, csi_node: Option<&CSINode>, settings: &Settings) -> bool {
        self.list_missing_drivers(csi_node).any(|driver| {
            self.resolve_volumes(pod, settings)
                .is_ok_and(|requirements| !requirements.attachments.get(&to_attachment_resource(driver)).is_zero())
        })
    }

    /// Counts the attachments of the volumes in `volume_names` that none of `pods` uses.
    pub(crate) fn count_unused_attachments(
        &self,
        mut volume_names: BTreeSet<&str>,
        pods: &[Arc<PodInfo>],
    ) -> Resources {
        for (pod, claim) in pods.iter().flat_map(|pod| pod.claims.iter().map(move |claim| (pod, claim))) {
            if let VolumeClaim::Named(name) = claim
                && let Some(claim) = self.claims.get(&(pod.namespace.clone(), name.clone()))
                && let Some(volume_name) = claim.spec.as_ref().and_then(|spec| spec.volume_name.as_deref())
            {
                volume_names.remove(volume_name);
            }
        }
        let mut requirements = VolumeRequirements::default();
        let sources = volume_names.into_iter().filter_map(|name| self.volumes.get(name)?.spec.as_ref()?.csi.as_ref());
        sources.for_each(|source| requirements.add_attachment(&source.driver));
        requirements.attachments
    }
}
