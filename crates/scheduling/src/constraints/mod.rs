//! kube-scheduler's filters, with one file for each plugin.

mod inter_pod_affinity;
mod node_affinity;
mod node_declared_features;
mod node_ports;
mod node_resources;
mod node_volume_limits;
mod taint_toleration;
mod topology_spread;
mod volume_binding;

pub use self::volume_binding::Storage;
pub(crate) use self::{
    node_ports::HostPortSet, node_volume_limits::UNLIMITED_ATTACHMENTS, taint_toleration::tolerates,
    volume_binding::VolumeRequirements,
};
use crate::{NodeInfo, PodInfo, node::NodeRef};

impl NodeRef<'_> {
    /// Applies the NodeAffinity, TaintToleration and NodeDeclaredFeatures filters to `pod`.
    pub fn matches_node_constraints(&self, pod: &PodInfo) -> bool {
        let lacks_feature = matches!(self, Self::Existing(node) if !node.declares_features(pod));
        !lacks_feature && self.is_selected_by(pod) && self.is_tolerated_by(&pod.node_constraints.tolerations)
    }
}

impl NodeInfo {
    /// Whether the pod's selector, node affinity, tolerations and required features let it run here.
    pub fn matches_node_constraints(&self, pod: &PodInfo) -> bool {
        NodeRef::Existing(self).matches_node_constraints(pod)
    }
}
