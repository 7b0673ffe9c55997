//! A pod that is being created, and what a previous invocation of the webhook has already added to it.

use std::{borrow::Cow, collections::BTreeSet};

use berth_api::labels;
use berth_scheduling::SchedulingGate;
use k8s_openapi::{
    api::core::v1::{PodSpec, TopologySpreadConstraint},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};

pub struct IncomingPod<'a> {
    pub metadata: &'a ObjectMeta,
    pub spec: &'a PodSpec,
    /// The admission request's UID, since the pod may not have a name or a UID yet. Gives the pod its own dedicated
    /// node group if `reuseBinSelectNodes` is false.
    pub request_uid: &'a str,
}

impl<'a> IncomingPod<'a> {
    pub fn is_bound(&self) -> bool {
        self.spec.node_name.as_ref().is_some_and(|name| !name.is_empty())
    }

    pub fn get_controller_uid(&self) -> Option<String> {
        let mut owners = self.metadata.owner_references.iter().flatten();
        owners.find(|owner| owner.controller == Some(true)).map(|owner| owner.uid.clone())
    }

    pub fn find_gate_index(&self, name: &str) -> Option<usize> {
        self.spec.scheduling_gates.iter().flatten().position(|gate| gate.name == name)
    }

    /// Whether the pod has a scheduling gate that is not berth's.
    pub fn has_foreign_gate(&self) -> bool {
        self.spec
            .scheduling_gates
            .iter()
            .flatten()
            .any(|gate| SchedulingGate::from_name(&gate.name) == SchedulingGate::Foreign)
    }

    /// Whether a previous invocation added the architecture to `nodeSelector`.
    pub fn has_injected_arch(&self) -> bool {
        let injected = self.metadata.labels.as_ref().and_then(|labels| labels.get(labels::INJECTED_ARCH));
        injected.is_some()
            && injected == self.spec.node_selector.as_ref().and_then(|selector| selector.get(labels::ARCH))
    }

    /// Returns the indexes of the topology spread constraints whose `nodeAffinityPolicy` a previous invocation set.
    pub fn list_rewritten_spreads(&self) -> BTreeSet<usize> {
        let annotation =
            self.metadata.annotations.as_ref().and_then(|annotations| annotations.get(labels::REWRITTEN_SPREADS));
        let spreads = self.spec.topology_spread_constraints.as_deref().unwrap_or_default();
        let ignores_affinity =
            |spread: &TopologySpreadConstraint| spread.node_affinity_policy.as_deref() == Some("Ignore");
        let indexes = annotation.into_iter().flat_map(|text| text.split(',')).filter_map(|index| index.parse().ok());
        indexes.filter(|index: &usize| spreads.get(*index).is_some_and(ignores_affinity)).collect()
    }

    /// Returns the spec without the architecture and the spread policies that a previous invocation added.
    pub fn restore_original_spec(&self) -> Cow<'a, PodSpec> {
        let mut spec = Cow::Borrowed(self.spec);
        if self.has_injected_arch() {
            spec.to_mut().node_selector.get_or_insert_default().remove(labels::ARCH);
        }
        for index in self.list_rewritten_spreads() {
            spec.to_mut().topology_spread_constraints.get_or_insert_default()[index].node_affinity_policy = None;
        }
        spec
    }
}
