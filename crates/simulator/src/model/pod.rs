//! A pod, and its object in the API.

use std::{rc::Rc, sync::Arc};

use berth_api::{labels, partial_pod::Partial};
use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use kube::ResourceExt;

use super::{Cluster, NodeId, WorkloadId, object_store::to_api_time, pod_rules::PodRules};
use crate::trace::{ObjectKey, PodBehavior};

pub const VOLUME_NAME: &str = "data";

/// An index into [`History::pods`](crate::history::History::pods).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PodId(pub usize);

/// A pod object without the fields that differ between replicas.
pub struct Prototype {
    pub object: Arc<core::Pod>,
    pub rules: PodRules,
}

impl Prototype {
    pub fn new(object: core::Pod) -> Rc<Self> {
        Rc::new(Self { rules: PodRules::from_pod(&object), object: object.into() })
    }

    pub fn has_zone_gate(&self) -> bool {
        let gates = self.object.spec.iter().flat_map(|spec| spec.scheduling_gates.iter().flatten());
        gates.into_iter().any(|gate| gate.name == labels::ZONE_GATE)
    }

    pub fn get_controller_uid(&self) -> Option<&str> {
        self.object.owner_references().iter().find(|owner| owner.controller == Some(true)).map(|owner| &*owner.uid)
    }
}

/// What distinguishes a pod from the other replicas of its workload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Identity {
    Interchangeable,
    /// A StatefulSet's pod.
    Ordinal(u32),
    /// A DaemonSet's pod.
    Node(NodeId),
}

pub struct Pod {
    pub id: PodId,
    /// `namespace/name`.
    pub key: String,
    pub version: u64,
    pub workload: WorkloadId,
    pub revision: u32,
    pub identity: Identity,
    pub prototype: Rc<Prototype>,
    /// As it would be without berth's webhook.
    pub original: Rc<Prototype>,
    pub behavior: PodBehavior,
    /// Its PersistentVolumeClaim.
    pub claim: Option<ObjectKey>,
    /// Whether it has been taken out of its controller.
    pub is_orphaned: bool,
    /// Whether it was created while its workload was broken, and so is not Ready until that ends.
    pub is_faulty: bool,
    pub node: Option<NodeId>,
    pub nominated_node: Option<NodeId>,
    pub is_unschedulable: bool,
    pub creation_time: Timestamp,
    pub start_time: Option<Timestamp>,
    pub ready_time: Option<Timestamp>,
    pub deletion_time: Option<Timestamp>,
}

impl Pod {
    pub fn rules(&self) -> &PodRules {
        &self.prototype.rules
    }

    pub fn get_uid(&self) -> String {
        format!("pod-{}", self.id.0)
    }

    pub fn is_daemon(&self) -> bool {
        matches!(self.identity, Identity::Node(_))
    }

    pub fn is_terminating(&self) -> bool {
        self.deletion_time.is_some()
    }

    pub fn is_ready(&self) -> bool {
        self.ready_time.is_some() && !self.is_terminating()
    }

    pub fn get_grace_period(&self) -> std::time::Duration {
        let seconds = self.prototype.object.spec.as_ref().and_then(|spec| spec.termination_grace_period_seconds);
        std::time::Duration::from_secs(seconds.unwrap_or(30).unsigned_abs())
    }

    /// When its grace period ends.
    pub fn get_deletion_deadline(&self) -> Option<Timestamp> {
        self.deletion_time.map(|time| berth_autoscaler::add_duration(time, self.get_grace_period()))
    }
}

impl Cluster {
    pub fn render_pod(&self, pod: &Pod) -> Box<Partial<core::Pod>> {
        let mut object = Box::new(Partial(core::Pod::clone(&pod.prototype.object)));
        let core::Pod { metadata, spec, status } = &mut object.0;
        let name = &pod.key[pod.rules().namespace.len() + 1..];
        (metadata.name, metadata.uid) = (Some(name.into()), Some(pod.get_uid()));
        metadata.resource_version = Some(pod.version.to_string());
        metadata.creation_timestamp = Some(to_api_time(pod.creation_time));
        metadata.deletion_timestamp = pod.get_deletion_deadline().map(to_api_time);

        let get_node_name = |node: NodeId| self.nodes[node.0].name.clone();
        let spec = spec.get_or_insert_default();
        spec.node_name = pod.node.map(get_node_name);
        match pod.identity {
            Identity::Interchangeable => {}
            Identity::Ordinal(_) => {
                _ = metadata.labels.get_or_insert_default().insert(POD_NAME_LABEL.into(), name.into())
            }
            Identity::Node(node) => require_node(spec, get_node_name(node)),
        }
        let volumes = spec.volumes.iter_mut().flatten().filter_map(|volume| volume.persistent_volume_claim.as_mut());
        volumes.zip(&pod.claim).for_each(|(volume, claim)| volume.claim_name = claim.name.clone());

        let build_condition = |type_: &str, status: &str, reason: Option<&str>, time| core::PodCondition {
            type_: type_.into(),
            status: status.into(),
            reason: reason.map(Into::into),
            last_transition_time: Some(to_api_time(time)),
            ..Default::default()
        };
        let condition = match pod.ready_time {
            Some(time) => Some(build_condition("Ready", "True", None, time)),
            None => (pod.is_unschedulable)
                .then(|| build_condition("PodScheduled", "False", Some("Unschedulable"), pod.creation_time)),
        };
        *status = Some(core::PodStatus {
            phase: Some(if pod.start_time.is_some() { "Running" } else { "Pending" }.into()),
            conditions: condition.map(|condition| vec![condition]),
            nominated_node_name: pod.nominated_node.map(get_node_name),
            start_time: pod.start_time.map(to_api_time),
            ..Default::default()
        });
        object
    }
}

const POD_NAME_LABEL: &str = "statefulset.kubernetes.io/pod-name";

/// The DaemonSet controller replaces the required node affinity with one for a single node.
fn require_node(spec: &mut core::PodSpec, name: String) {
    let field =
        core::NodeSelectorRequirement { key: "metadata.name".into(), operator: "In".into(), values: Some(vec![name]) };
    let term = core::NodeSelectorTerm { match_fields: Some(vec![field]), match_expressions: None };
    let affinity = spec.affinity.get_or_insert_default().node_affinity.get_or_insert_default();
    affinity.required_during_scheduling_ignored_during_execution =
        Some(core::NodeSelector { node_selector_terms: vec![term] });
}
