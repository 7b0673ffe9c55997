//! The webhook's response to a pod or a workload: a JSON Patch, a warning or a denial. The admission server and the
//! simulator both call it.

#![deny(clippy::disallowed_methods)]

mod incoming_pod;
mod mutate;
mod node_constraints;
mod patch;
mod pools;
mod validate;

use std::time::Duration;

pub use self::{
    incoming_pod::IncomingPod,
    mutate::mutate_pod,
    patch::JsonPatch,
    validate::{validate_pod, validate_workload},
};

/// Several times the boot time of a node.
const GATE_TIMEOUT: Duration = Duration::from_mins(10);
/// How long gates remain while no scaler can launch nodes. Longer than a leader failover.
const SCALER_GRACE_PERIOD: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub enum AdmissionResult {
    /// The object is out of berth's scope. It is allowed unchanged.
    Ignored,
    Allowed {
        patch: JsonPatch,
        warning: Option<String>,
    },
    Denied(String),
}

impl AdmissionResult {
    pub fn allow(warning: Option<String>) -> Self {
        Self::Allowed { patch: JsonPatch::default(), warning }
    }
}

/// Whether the webhook removes a zone gate that the scaler has not. `scaler_downtime` is the time since a scaler was
/// last able to launch nodes.
pub fn is_gate_expired(pod_age: Duration, scaler_downtime: Duration) -> bool {
    scaler_downtime > SCALER_GRACE_PERIOD || pod_age > GATE_TIMEOUT
}
