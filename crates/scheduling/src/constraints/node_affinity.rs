//! The NodeAffinity plugin: a pod's `nodeSelector` and node affinity.

use berth_api::{labels, node::Labels};

use crate::{
    NodeInfo, PodInfo,
    node::NodeRef,
    pod::NodeConstraints,
    selector::{Label, Labelled},
};

impl NodeConstraints {
    pub fn selects(&self, node: &impl Labelled) -> bool {
        self.selector.matches(node) && self.affinity.as_ref().is_none_or(|affinity| affinity.matches(node))
    }

    pub fn score_preferences(&self, node: &impl Labelled) -> i64 {
        self.preferences.iter().filter(|(_, term)| term.matches(node)).map(|(weight, _)| i64::from(*weight)).sum()
    }
}

/// Whether `node` is foreign or has all of `labels`.
fn is_foreign_or_labelled(node: &impl Labelled, labels: &Labels) -> bool {
    labels.iter().all(|(key, value)| node.get_label(key) == Label::Is(value))
        || node.get_label(labels::TENANCY) == Label::Absent
}

impl NodeRef<'_> {
    pub fn is_selected_by(&self, pod: &PodInfo) -> bool {
        (pod.selected_node_group.is_none() || pod.selected_node_group.as_ref() == self.get_node_group())
            && pod.own_node_labels.as_ref().is_none_or(|labels| is_foreign_or_labelled(self, labels))
            && pod.node_constraints.selects(self)
    }
}

impl NodeInfo {
    /// Whether the pod's selector and node affinity match this node, regardless of taints.
    pub fn is_selected_by(&self, pod: &PodInfo) -> bool {
        NodeRef::Existing(self).is_selected_by(pod)
    }
}
