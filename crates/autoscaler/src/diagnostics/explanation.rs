//! The result of `berth explain` for one pod or node.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use serde::Serialize;

use super::NodeRow;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum ExplainStatus {
    // Of a pod.
    Bound,
    Terminating,
    Nominated,
    #[serde(rename = "has-room")]
    FitsExistingNode,
    #[serde(rename = "node-coming")]
    NodeInFlight,
    NodePlanned,
    Gated,
    NoNode,
    #[serde(rename = "not-served")]
    NotProvisionable,
    // Of a node.
    Foreign,
    Starting,
    #[serde(rename = "leaving")]
    Disrupted,
    Removable,
    Needed,
    #[serde(rename = "held")]
    Blocked,
}

#[derive(Debug, Serialize)]
pub struct Explanation {
    pub object: ObjectReference,
    #[serde(rename = "verdict")]
    pub status: ExplainStatus,
    /// A sentence whose subject, the object's name, is omitted.
    pub summary: String,
    /// One sentence for each entry.
    pub details: Vec<String>,
    /// The node itself, or the node that the pod is bound to or planned on.
    pub node: Option<NodeRow>,
}

/// The fields of a Kubernetes Event that `berth explain` shows.
#[derive(Debug, Serialize)]
pub struct EventSummary {
    pub time: Timestamp,
    pub from: String,
    pub reason: String,
    pub message: String,
}
