//! Which nodes a topology group considers, and how it divides them into domains.

use berth_api::{labels, node::NodeGroup};

use crate::{
    PodInfo,
    node::NodeRef,
    pod::{NodeConstraints, SpreadConstraint},
    selector::{Label, Labelled},
};

/// The extent of one domain.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum TopologyScope<'a> {
    Node,
    /// The nodes with one value of this label.
    Label(&'a str),
    Cluster,
}

impl<'a> TopologyScope<'a> {
    pub(super) fn from_topology_key(topology_key: &'a str) -> Self {
        if topology_key == labels::HOSTNAME { Self::Node } else { Self::Label(topology_key) }
    }
}

/// Only a spread constraint excludes nodes, according to its node inclusion policies.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct TopologyNodeFilter<'a> {
    pub scope: TopologyScope<'a>,
    pub node_group: Option<&'a NodeGroup>,
    /// The pod's node constraints, if `nodeAffinityPolicy` is `Honor`.
    affinity_constraints: Option<&'a NodeConstraints>,
    /// The pod's node constraints, if `nodeTaintsPolicy` is `Honor`.
    taint_constraints: Option<&'a NodeConstraints>,
    /// The topology keys of all the pod's spread constraints with the same `whenUnsatisfiable`.
    required_labels: Vec<&'a str>,
    /// Whether the filter belongs to a spread constraint, for which domains without matching pods matter too.
    pub is_spread: bool,
}

impl<'a> TopologyNodeFilter<'a> {
    /// Returns a filter that accepts every node.
    pub fn from_scope(scope: TopologyScope<'a>) -> Self {
        Self {
            scope,
            node_group: None,
            affinity_constraints: None,
            taint_constraints: None,
            required_labels: Vec::new(),
            is_spread: false,
        }
    }

    pub fn from_spread(spread: &'a SpreadConstraint, pod_info: &'a PodInfo) -> Self {
        let related_spreads =
            pod_info.inter_pod_constraints.spreads.iter().filter(|other| other.is_hard == spread.is_hard);
        let topology_keys = related_spreads.map(|other| other.term.key.as_str());
        Self {
            scope: TopologyScope::from_topology_key(&spread.term.key),
            node_group: pod_info.selected_node_group.as_ref().filter(|_| spread.honours_affinity),
            affinity_constraints: spread.honours_affinity.then_some(&pod_info.node_constraints),
            taint_constraints: spread.honours_taints.then_some(&pod_info.node_constraints),
            required_labels: topology_keys.filter(|key| *key != labels::HOSTNAME).collect(),
            is_spread: true,
        }
    }

    /// Restricts the filter to the node group that `pod_info` selects, whatever its `nodeAffinityPolicy`.
    pub fn restrict_to_node_group(self, pod_info: &'a PodInfo) -> Self {
        Self { node_group: pod_info.selected_node_group.as_ref(), ..self }
    }

    pub fn matches(&self, node_ref: &NodeRef) -> bool {
        (self.node_group.is_none() || self.node_group == node_ref.get_node_group())
            && self.affinity_constraints.is_none_or(|constraints| constraints.selects(node_ref))
            && self.taint_constraints.is_none_or(|constraints| node_ref.is_tolerated_by(&constraints.tolerations))
            && self.required_labels.iter().all(|key| node_ref.get_label(key) != Label::Absent)
    }
}
