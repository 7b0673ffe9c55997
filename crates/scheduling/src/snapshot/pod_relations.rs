//! Affinity and conflicts between two pods, which depend on the namespace labels of a [`ClusterSnapshot`].

use berth_api::labels;

use super::ClusterSnapshot;
use crate::{PodInfo, constraints::HostPortSet};

impl PodInfo {
    pub(crate) fn runs_once_per_host(&self, cluster: &ClusterSnapshot) -> bool {
        self.conflicts_with(self, cluster)
    }

    /// Whether a host port or an anti-affinity term prevents `self` and `other` from sharing a node.
    pub(crate) fn conflicts_with(&self, other: &Self, cluster: &ClusterSnapshot) -> bool {
        let has_anti_affinity_to = |source: &Self, other: &Self| {
            source.inter_pod_constraints.anti_affinity.iter().any(|term| term.pods.matches(other, &cluster.namespaces))
        };
        let other_ports = HostPortSet::new(&other.inter_pod_constraints.ports);
        let has_port_conflict = self.inter_pod_constraints.ports.iter().any(|port| other_ports.conflicts_with(port));
        has_port_conflict || has_anti_affinity_to(self, other) || has_anti_affinity_to(other, self)
    }

    /// Whether a required pod affinity term selects `target`.
    pub fn requires_affinity(&self, target: &Self, cluster: &ClusterSnapshot) -> bool {
        self.inter_pod_constraints.affinity.iter().any(|term| term.pods.matches(target, &cluster.namespaces))
    }

    /// Whether such a term requires the same node.
    pub fn requires_host_affinity(&self, target: &Self, cluster: &ClusterSnapshot) -> bool {
        self.inter_pod_constraints
            .affinity
            .iter()
            .any(|term| term.key == labels::HOSTNAME && term.pods.matches(target, &cluster.namespaces))
    }
}
