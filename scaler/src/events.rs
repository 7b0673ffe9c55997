//! Kubernetes Events. Each is sent once, so that an idle cluster sees no writes.

use std::hash::BuildHasher;

use berth_autoscaler::{
    kubernetes_event::{EventReason, KubernetesEvent},
    state::{ClusterState, Key, build_key},
};
use berth_runtime::event_recorder::{EventRecorder, EventType};
use k8s_openapi::api::{core::v1::ObjectReference, events::v1::Event};
use kube::Client;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

pub struct Events {
    recorder: EventRecorder,
    /// A hash of the last note, by object and reason.
    last_note_hashes: Mutex<FxHashMap<(Key, EventReason), u64>>,
}

impl Default for Events {
    fn default() -> Self {
        Self { recorder: EventRecorder::new("scaler", "Scale"), last_note_hashes: Mutex::default() }
    }
}

impl Events {
    /// Queues an Event, unless it repeats the object's last one with this `reason`. If the queue is full, the
    /// Event is dropped and can be recorded again.
    pub fn record_event(&self, object: ObjectReference, reason: EventReason, note: &str) {
        let key = build_key(object.namespace.as_deref(), object.name.as_deref().unwrap_or_default());
        let hash = rustc_hash::FxBuildHasher.hash_one((&object.uid, note));
        let event_type = if reason.is_warning() { EventType::Warning } else { EventType::Normal };
        let mut last_note_hashes = self.last_note_hashes.lock();
        if last_note_hashes.get(&(key.clone(), reason)) != Some(&hash)
            && self.recorder.enqueue_event(object, event_type, reason.into(), note)
        {
            last_note_hashes.insert((key, reason), hash);
        }
    }

    /// Also logs the start and the cancellation of a removal.
    pub fn record(&self, KubernetesEvent { object, reason, note }: KubernetesEvent) {
        if matches!(reason, EventReason::Removing | EventReason::RemovalCancelled) {
            tracing::info!(node = object.name, note, "{}", <&str>::from(reason));
        }
        self.record_event(object, reason, &note);
    }

    /// Removes the hashes of objects that are not in `state`.
    pub fn prune(&self, state: &ClusterState) {
        self.last_note_hashes
            .lock()
            .retain(|(key, _), _| state.pods.get(key).is_some() || state.nodes.get(key).is_some());
    }

    /// Sends the queued Events. One whose write fails can be recorded again.
    pub async fn run_sender(&self, client: &Client) {
        let remove_note_hash = |event: &Event| {
            let Some(object) = &event.regarding else { return };
            let key = build_key(object.namespace.as_deref(), object.name.as_deref().unwrap_or_default());
            self.last_note_hashes
                .lock()
                .retain(|(object_key, reason), _| *object_key != key || event.reason.as_deref() != Some(reason.into()));
        };
        self.recorder.run_sender_with(client, remove_note_hash).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_event_is_skipped_and_a_long_note_is_truncated_at_a_character_boundary() {
        let events = Events::default();
        let pod = ObjectReference { name: Some("web".into()), ..Default::default() };
        for note in ["a", "a", &format!("x{}", "é".repeat(600)), "a"] {
            events.record_event(pod.clone(), EventReason::NoNode, note);
        }
        let lengths: Vec<_> =
            events.recorder.drain_events().into_iter().filter_map(|event| event.note).map(|note| note.len()).collect();
        assert_eq!(lengths, [1, 1023, 1]);
    }
}
