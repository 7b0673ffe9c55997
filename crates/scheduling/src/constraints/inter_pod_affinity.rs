//! The InterPodAffinity plugin: the pods that a term selects. `scheduler::topology` evaluates terms for each domain.

use std::collections::BTreeMap;

use berth_api::{labels, node::Labels};

use crate::{PodInfo, pod::PodMatcher, selector::Selector};

impl PodMatcher {
    pub fn matches(&self, pod: &PodInfo, namespace_labels: &BTreeMap<String, Labels>) -> bool {
        let by_label = |selector: &Selector| match namespace_labels.get(&pod.namespace) {
            Some(labels) => selector.matches(labels),
            None => selector.matches(&Labels::from([(labels::NAMESPACE_NAME.to_owned(), pod.namespace.clone())])),
        };
        self.selector.matches(&pod.labels)
            && (self.namespaces.contains(&pod.namespace) || self.namespace_selector.as_ref().is_some_and(by_label))
    }
}

impl PodInfo {
    pub fn has_required_affinity(&self) -> bool {
        !self.inter_pod_constraints.affinity.is_empty()
    }

    pub fn has_host_affinity(&self) -> bool {
        self.inter_pod_constraints.affinity.iter().any(|term| term.key == labels::HOSTNAME)
    }
}
