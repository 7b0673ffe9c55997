//! The messages between the webhook and the scaler of one pod.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{node::NodeGroup, node_pool::NodePoolSpec};

/// An early notification of equivalent pods that were admitted. They may never be persisted, so it must not cause a
/// launch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PodAdmissionNotification {
    pub namespace: String,
    /// The UID of their controller.
    pub controller: Option<String>,
    /// The value of their `berth.dev/group` label.
    pub group: String,
    pub pods: u64,
}

/// The scaler state that admission depends on. The default applies while no scaler is connected.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ScalerStatus {
    /// Whether a leader, in this pod or another, is able to launch nodes.
    pub can_launch: bool,
    /// The zones in which it can launch.
    pub zones: BTreeSet<String>,
    /// The zones that have a shared node.
    pub shared: BTreeSet<String>,
    /// The zones that have a dedicated node, by group.
    pub dedicated: BTreeMap<String, BTreeSet<String>>,
    /// Whether a node exists outside of `zones`.
    #[serde(default)]
    pub has_other_zones: bool,
    /// The lowest priority of any pod, and at most 0. A pod with a higher priority may preempt.
    #[serde(default)]
    pub lowest_priority: i32,
    /// The NodePools that can launch nodes, by name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub pools: BTreeMap<String, NodePoolSpec>,
    /// Those from which Karpenter launches nodes.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub karpenter_pools: BTreeMap<String, NodePoolSpec>,
}

impl ScalerStatus {
    /// Whether a pod of this priority may find a victim to preempt.
    pub fn allows_preemption(&self, priority: i32) -> bool {
        priority > self.lowest_priority
    }

    /// Whether every zone in `zones` has a node of any node group.
    pub fn has_node_in_every_zone(&self) -> bool {
        let has_node = |zone| self.dedicated.values().chain([&self.shared]).any(|zones| zones.contains(zone));
        self.zones.iter().all(has_node)
    }

    /// Whether any zone in `zones` has no node of `node_group`.
    pub fn has_zone_without(&self, node_group: &NodeGroup) -> bool {
        let covered = match node_group {
            NodeGroup::Shared => Some(&self.shared),
            NodeGroup::Dedicated(group) => self.dedicated.get(group),
            NodeGroup::Pool(_) => return false,
        };
        self.zones.iter().any(|zone| !covered.is_some_and(|covered| covered.contains(zone)))
    }
}
