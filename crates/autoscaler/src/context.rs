//! What the autoscaler's controllers share besides the cluster state.

use std::sync::Arc;

use berth_cloudprovider::CloudMetadata;
use k8s_openapi::api::core::v1::ObjectReference;

use crate::{
    action::{Action, ActionKey},
    action_queue::ActionQueue,
    instance_snapshot::InstanceSnapshot,
    kubernetes_event::{EventReason, KubernetesEvent},
    unavailable_offerings::LaunchBackoff,
};

pub struct Context {
    pub actions: ActionQueue,
    pub cloud: Arc<dyn CloudMetadata>,
    /// The name of the Helm release.
    pub release: String,
    pub instance_snapshot: Arc<InstanceSnapshot>,
    pub launch_backoff: LaunchBackoff,
    /// For the names of Launches.
    pub rng: fastrand::Rng,
}

impl Context {
    pub fn is_busy(&self, key: &ActionKey) -> bool {
        self.actions.is_busy(key)
    }

    /// Starts the sequence of actions that `build` returns, unless `key` is busy.
    pub fn start<I: IntoIterator<Item = Action>>(&mut self, key: ActionKey, build: impl FnOnce(&mut Self) -> I) {
        if !self.is_busy(&key) {
            let actions = build(self).into_iter().collect();
            self.actions.start(key, actions);
        }
    }

    pub fn record_event(&mut self, object: ObjectReference, reason: EventReason, note: impl Into<String>) {
        self.actions.send(build_event_action(object, reason, note));
    }
}

pub fn build_event_action(object: ObjectReference, reason: EventReason, note: impl Into<String>) -> Action {
    Action::RecordEvent(Box::new(KubernetesEvent { object, reason, note: note.into() }))
}
