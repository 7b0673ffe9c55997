//! The PodTopologySpread plugin: what a spread depends on. `scheduler::topology` counts the pods in each domain.

use berth_api::labels;

use crate::{PodInfo, pod::SpreadConstraint, selector::Selector};

impl SpreadConstraint {
    /// Whether a node constraint would change the pods or the domains that this spread counts. A soft hostname spread
    /// only compares the nodes that the pod may use.
    pub fn depends_on_node_constraints(&self) -> bool {
        let is_soft_and_affected =
            self.term.key != labels::HOSTNAME && self.term.pods.selector != Selector::match_nothing();
        self.honours_affinity && (self.is_hard || is_soft_and_affected)
    }
}

impl PodInfo {
    /// Whether the pod has a zone spread, hard or soft.
    pub fn spreads_over_zones(&self) -> bool {
        self.inter_pod_constraints
            .spreads
            .iter()
            .any(|spread| labels::normalize_label(&spread.term.key) == labels::ZONE)
    }
}
