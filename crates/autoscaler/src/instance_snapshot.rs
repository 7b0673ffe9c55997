//! The cloud's instances, as last listed.

use berth_cloudprovider::{Instance, InstanceState};
use jiff::Timestamp;

use crate::{
    Map, elapsed,
    state::{ClusterState, NodePhase},
};

/// All of this cluster's instances at one time.
#[derive(Default)]
pub struct InstanceSnapshot {
    /// When the list was requested. The Unix epoch before the first list.
    pub request_time: Timestamp,
    pub instances: Map<String, Instance>,
    /// The ids of the instances that had no node of this release's then.
    pub unadopted: Vec<String>,
}

impl InstanceSnapshot {
    pub fn new(request_time: Timestamp, instances: Vec<Instance>, state: &ClusterState) -> Self {
        let unadopted =
            instances.iter().filter(|it| !state.get_node_by_instance(&it.id).is_some_and(|node| node.is_managed));
        let unadopted = unadopted.map(|instance| instance.id.clone()).collect();
        Self { request_time, unadopted, instances: instances.into_iter().map(|it| (it.id.clone(), it)).collect() }
    }

    /// The instance, if it is pending or running and belongs to this release.
    pub fn get_managed_instance(&self, id: &str, state: &ClusterState) -> Option<&Instance> {
        self.instances.get(id).filter(|instance| self.is_pending_or_running(id) && is_managed_instance(instance, state))
    }

    /// This release's instances that are pending or running, and whose Node is missing or has only registered.
    pub fn list_unadopted<'a>(&'a self, state: &'a ClusterState) -> impl Iterator<Item = &'a Instance> {
        let is_unadopted =
            |id: &&String| state.get_node_by_instance(id).is_none_or(|node| node.phase == NodePhase::Registered);
        self.unadopted.iter().filter(is_unadopted).filter_map(|id| self.get_managed_instance(id, state))
    }

    fn is_pending_or_running(&self, id: &str) -> bool {
        self.instances.get(id).is_some_and(|it| matches!(it.state, InstanceState::Pending | InstanceState::Running))
    }

    /// Whether the instance, which existed at `known_at`, has ended. Absence proves that only after
    /// `launch.visibilityDelay`.
    pub fn has_ended(&self, id: &str, known_at: Timestamp, state: &ClusterState) -> bool {
        let is_past_visibility_delay = elapsed(known_at, self.request_time) > state.settings.launch.visibility_delay.0;
        !self.is_pending_or_running(id) && (is_past_visibility_delay || self.instances.contains_key(id))
    }
}

pub fn is_managed_instance(instance: &Instance, state: &ClusterState) -> bool {
    state.ownership.owns(instance.release.as_deref(), instance.launched_at)
}
