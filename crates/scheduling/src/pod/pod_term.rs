//! A pod affinity term: a set of pods and a topology key.

use std::fmt;

use berth_api::node::Labels;
use k8s_openapi::api::core::v1 as core;

use crate::{
    PodError,
    selector::{Operator, Selector},
};

/// A set of pods.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PodMatcher {
    pub selector: Selector,
    pub namespaces: Vec<String>,
    pub namespace_selector: Option<Selector>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PodTerm {
    pub pods: PodMatcher,
    pub key: String,
}

impl PodTerm {
    pub(super) fn new(specified: &core::PodAffinityTerm, namespace: &str, labels: &Labels) -> Result<Self, PodError> {
        let mut selector = Selector::new(specified.label_selector.as_ref())?;
        selector.add_label_keys(&specified.match_label_keys, Operator::In, labels);
        selector.add_label_keys(&specified.mismatch_label_keys, Operator::NotIn, labels);
        let namespace_selector = specified.namespace_selector.as_ref().map(|it| Selector::new(Some(it))).transpose()?;
        let mut namespaces = specified.namespaces.clone().unwrap_or_default();
        if namespaces.is_empty() && namespace_selector.is_none() {
            namespaces.push(namespace.to_owned());
        }
        Ok(Self { pods: PodMatcher { selector, namespaces, namespace_selector }, key: specified.topology_key.clone() })
    }
}

impl fmt::Display for PodTerm {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "pods with {} by {}", self.pods.selector, self.key)
    }
}
