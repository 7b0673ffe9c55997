//! A pod's `nodeSelector`, node affinity and tolerations.

use berth_api::{labels, node::NodeGroup};
use itertools::Itertools;
use k8s_openapi::api::core::v1 as core;

use super::toleration::Toleration;
use crate::{
    parse_error::UnsupportedField,
    selector::{NodeSelectorTerms, Operator, Requirement, Selector},
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct NodeConstraints {
    /// `nodeSelector`, without the entry that names a node group.
    pub selector: Selector,
    pub affinity: Option<NodeSelectorTerms>,
    pub preferences: Vec<(i32, Selector)>,
    pub tolerations: Vec<Toleration>,
}

impl NodeConstraints {
    /// `required` is the required node affinity that the user wrote.
    pub fn new(
        spec: &core::PodSpec,
        required: Option<&core::NodeSelector>,
        unsupported: &mut UnsupportedField,
    ) -> Self {
        let node_group = spec.node_selector.as_ref().and_then(NodeGroup::from_labels);
        let is_node_group_key =
            |key: &str| node_group.as_ref().is_some_and(|node_group| node_group.get_selector().0 == key);
        let affinity = spec.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
        let preferred = affinity.and_then(|it| it.preferred_during_scheduling_ignored_during_execution.as_ref());
        // The reservation taint is removed once the nominated pods are bound, so scheduling ignores it.
        let tolerations =
            spec.tolerations.iter().flatten().filter(|it| it.key.as_deref() != Some(labels::RESERVATION_TAINT));
        Self {
            selector: Selector::from_labels(
                spec.node_selector.iter().flatten().filter(|(key, _)| !is_node_group_key(key)),
            ),
            affinity: required.map(|required| NodeSelectorTerms::new(required, unsupported)),
            preferences: (preferred.into_iter().flatten())
                .map(|term| (term.weight, Selector::from_term(&term.preference, unsupported)))
                .collect(),
            tolerations: tolerations.map(|specified| Toleration::new(specified, unsupported)).collect(),
        }
    }

    /// Iterates over the hard requirements on the node label `label`.
    pub fn iter_requirements_on<'a>(&'a self, label: &'a str) -> impl Iterator<Item = &'a Requirement> {
        self.iter_requirements().filter(move |requirement| requirement.constrains_label(label))
    }

    /// Whether a hard requirement lists the allowed values of `label`.
    pub fn requires_value_of(&self, label: &str) -> bool {
        self.iter_requirements_on(label).any(|requirement| requirement.operator == Operator::In)
    }

    /// Whether there is a hard requirement on any label but the operating system.
    pub fn excludes_linux_nodes(&self) -> bool {
        self.iter_requirements().any(|requirement| !requirement.constrains_label(labels::OS))
    }

    /// Iterates over all hard requirements.
    pub fn iter_requirements(&self) -> impl Iterator<Item = &Requirement> {
        let terms = self.affinity.iter().flat_map(|affinity| &affinity.0);
        terms.chain([&self.selector]).flat_map(|term| &term.0)
    }

    /// Formats the hard requirements for a message.
    pub fn describe(&self) -> String {
        let selector = (!self.selector.0.is_empty()).then(|| format!("nodeSelector {}", self.selector));
        selector.into_iter().chain(self.affinity.iter().map(|affinity| format!("nodeAffinity {affinity}"))).join("; ")
    }
}
