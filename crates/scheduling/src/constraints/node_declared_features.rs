//! The NodeDeclaredFeatures plugin: the kubelet features that a node must declare to run a pod.

use crate::{NodeInfo, PodInfo};

impl NodeInfo {
    pub(crate) fn declares_features(&self, pod: &PodInfo) -> bool {
        let is_declared = |feature| self.declared_features.as_ref().is_none_or(|declared| declared.contains(feature));
        pod.required_features.iter().all(is_declared)
    }
}
