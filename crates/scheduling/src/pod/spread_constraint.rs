//! An entry of a pod's `topologySpreadConstraints`.

use berth_api::node::Labels;
use k8s_openapi::api::core::v1 as core;

use super::pod_term::{PodMatcher, PodTerm};
use crate::{
    parse_error::PodError,
    selector::{Operator, Selector},
};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SpreadConstraint {
    pub term: PodTerm,
    pub max_skew: u32,
    pub min_domains: usize,
    pub is_hard: bool,
    pub honours_affinity: bool,
    pub honours_taints: bool,
}

impl SpreadConstraint {
    pub(super) fn new(
        specified: &core::TopologySpreadConstraint,
        namespace: &str,
        labels: &Labels,
    ) -> Result<Self, PodError> {
        let parse_policy = |policy: &Option<String>, default| match policy.as_deref() {
            None => Ok(default),
            Some("Honor") => Ok(true),
            Some("Ignore") => Ok(false),
            Some(other) => Err(PodError::unknown("node inclusion policy", other)),
        };
        let is_hard = match specified.when_unsatisfiable.as_str() {
            "DoNotSchedule" => true,
            "ScheduleAnyway" => false,
            other => return Err(PodError::unknown("whenUnsatisfiable", other)),
        };
        let max_skew = u32::try_from(specified.max_skew).ok().filter(|skew| *skew > 0);
        let mut selector = Selector::new(specified.label_selector.as_ref())?;
        selector.add_label_keys(&specified.match_label_keys, Operator::In, labels);
        let pods = PodMatcher { selector, namespaces: vec![namespace.to_owned()], namespace_selector: None };
        Ok(Self {
            term: PodTerm { pods, key: specified.topology_key.clone() },
            max_skew: max_skew.ok_or_else(|| PodError::unknown("maxSkew", &specified.max_skew.to_string()))?,
            min_domains: specified.min_domains.map_or(1, |domains| domains.max(1) as usize),
            is_hard,
            honours_affinity: parse_policy(&specified.node_affinity_policy, true)?,
            honours_taints: parse_policy(&specified.node_taints_policy, false)?,
        })
    }
}
