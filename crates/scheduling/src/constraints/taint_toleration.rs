//! The TaintToleration plugin: a pod must tolerate each `NoSchedule` and `NoExecute` taint of its node.

use berth_api::node::{Effect, Taint};

use crate::{PodInfo, node::NodeRef, pod::Toleration};

/// Whether a pod with `tolerations` can be scheduled on a node with `taint`.
pub(crate) fn tolerates(tolerations: &[Toleration], taint: &Taint) -> bool {
    taint.effect == Effect::PreferNoSchedule || tolerations.iter().any(|toleration| toleration.matches(taint))
}

impl PodInfo {
    pub fn tolerates_taint(&self, taint: &Taint) -> bool {
        tolerates(&self.node_constraints.tolerations, taint)
    }
}

impl NodeRef<'_> {
    pub fn is_tolerated_by(&self, tolerations: &[Toleration]) -> bool {
        match self {
            Self::Existing(node) => node.taints.iter().all(|taint| tolerates(tolerations, taint)),
            Self::New(new) if let Some(variant) = new.kind.pool => {
                variant.source.pool.taints.iter().all(|taint| tolerates(tolerations, taint))
            }
            Self::New(new) => {
                new.settings.node_taints.iter().all(|taint| tolerates(tolerations, taint))
                    && (!new.has_gpus || tolerates(tolerations, &new.settings.get_gpu_taint()))
            }
        }
    }
}
