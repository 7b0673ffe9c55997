//! The Events that a change to a ScheduleGroup causes.

use berth_api::fleet::ScheduleGroup;
use berth_runtime::event_recorder::EventType;
use itertools::Itertools;
use k8s_openapi::api::core::v1::ObjectReference;
use rustc_hash::FxHashSet;
use tracing::info;

use crate::{context::ControllerContext, model::ObjectGroup};

/// An Event about a ScheduleGroup. It is recorded once the group is stored, and so has a UID.
pub struct DeferredEvent {
    pub event_type: EventType,
    pub reason: &'static str,
    pub message: String,
}

/// A change to the ScheduleGroup `name`.
pub struct ScheduleGroupChange<'a> {
    pub name: &'a str,
    pub previous: &'a ScheduleGroup,
    pub current: &'a ScheduleGroup,
}

impl ScheduleGroupChange<'_> {
    /// Records Events on the objects that were added to `group`.
    pub fn record_object_events(&self, context: &ControllerContext, group: &ObjectGroup) {
        let previous_refs: FxHashSet<_> = self.previous.object_refs.iter().collect();
        let objects = group.objects.iter().zip(&self.current.object_refs);
        for (object, _) in objects.filter(|(_, object_ref)| !previous_refs.contains(object_ref)) {
            let regarding = ObjectReference {
                api_version: Some(object.api_version.clone()),
                kind: Some(object.key.kind.name.to_string()),
                namespace: object.metadata.namespace.clone(),
                name: object.metadata.name.clone(),
                uid: object.metadata.uid.clone(),
                ..Default::default()
            };
            if let Some(policy_name) = &group.policy_name {
                let message = format!("matched the policy {policy_name}");
                context.event_recorder.enqueue_event(
                    regarding.clone(),
                    EventType::Normal,
                    "SchedulePolicyMatched",
                    &message,
                );
            }
            let message = format!("added to the group {}", self.name);
            context.event_recorder.enqueue_event(regarding, EventType::Normal, "AddedToScheduleGroup", &message);
        }
    }

    /// If the target clusters changed, logs and counts the change, and returns its Event.
    pub fn record_placement_change(&self, context: &ControllerContext) -> Option<DeferredEvent> {
        let list_clusters =
            |group: &ScheduleGroup| group.placement.targets.iter().map(|target| target.cluster.clone()).collect_vec();
        let (from, to) = (list_clusters(self.previous), list_clusters(self.current));
        if from == to {
            return None;
        }
        info!(group = self.name, ?from, ?to, "the placement changed");
        if from.iter().any(|cluster| !to.contains(cluster)) {
            context.metrics.relocations.inc();
        }
        let (reason, message) = match from.is_empty() {
            true => ("Scheduled", format!("scheduled to {}", to.join(", "))),
            false => ("ReschedulingTriggered", format!("rescheduled from {} to {}", from.join(", "), to.join(", "))),
        };
        Some(DeferredEvent { event_type: EventType::Normal, reason, message })
    }

    /// Returns a warning for each abnormal condition whose message is new.
    pub fn list_warnings(&self) -> impl Iterator<Item = DeferredEvent> {
        self.current.conditions.iter().filter_map(|condition| {
            let reason = match (condition.type_.as_str(), condition.reason.as_str()) {
                ("Scheduled", "Placed" | "Split") => return None,
                ("Scheduled", "Unverified") => "NeedsAttention",
                ("Scheduled", _) => "FailedScheduling",
                ("Ready", "Failed") => "FailedDelivery",
                ("Warning", _) => "NeedsAttention",
                _ => return None,
            };
            let is_new = self.previous.conditions.iter().all(|previous| previous.message != condition.message);
            is_new.then(|| DeferredEvent { event_type: EventType::Warning, reason, message: condition.message.clone() })
        })
    }
}
