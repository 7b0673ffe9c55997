//! Scheduling gates.

use berth_api::labels;
use k8s_openapi::api::core::v1::PodSpec;
use serde_json::{Value, json};

/// A kind of scheduling gate. Among a pod's gates, the greatest variant takes precedence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SchedulingGate {
    /// berth's gate, which is removed once the pod's zones have nodes.
    Zones,
    /// Another controller's gate, which may never be removed.
    Foreign,
    /// The pod requests a cost estimate and is not scheduled.
    CostEstimate,
}

impl SchedulingGate {
    /// Returns the gate that takes precedence, and its name.
    pub fn get_effective_gate(spec: &PodSpec) -> Option<(Self, &str)> {
        spec.scheduling_gates.iter().flatten().map(|gate| (Self::from_name(&gate.name), gate.name.as_str())).max()
    }

    pub fn from_name(name: &str) -> Self {
        match name {
            labels::ZONE_GATE => Self::Zones,
            labels::COST_ESTIMATE_GATE => Self::CostEstimate,
            _ => Self::Foreign,
        }
    }
}

/// Returns the strategic merge patch that removes only the zone gate. It fails if the pod's UID is not `uid`.
pub fn build_gate_removal_patch(uid: &str) -> Value {
    json!({"metadata": {"uid": uid}, "spec": {"schedulingGates": [{"name": labels::ZONE_GATE, "$patch": "delete"}]}})
}
