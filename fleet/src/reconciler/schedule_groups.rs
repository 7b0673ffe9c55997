//! A write-behind cache of the ScheduleGroups. The leader loads them once and is then authoritative, so a cycle sees
//! the previous cycle's placements even before the hub has stored them.

use berth_api::{
    condition::build_condition,
    fleet::{GroupPlacement, PolicyRef, ScheduleGroup, labels},
    node::Labels,
};
use futures::FutureExt;
use itertools::Itertools;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{
    Api, Resource, ResourceExt,
    api::{DynamicObject, Patch},
};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    cycle::ReconcileCycle,
    propagation::PropagationStatus,
    schedule_group_events::{DeferredEvent, ScheduleGroupChange},
};
use crate::{
    client::{build_apply_params, build_dynamic_api},
    model::{
        CompiledPolicies, MAX_LABEL_LENGTH, ObjectGroup, ObjectKey, clear_outgrown_shapes, compute_digest, hash_json,
    },
    scheduler::{ScheduleResult, ScheduleStatus},
    state::ControllerState,
    write_queue::WorkKey,
};

/// Leaves space for the hash suffix in an object name.
const MAX_NAME_PREFIX_LENGTH: usize = 240;

#[derive(Default)]
struct ScheduleGroupEntry {
    name: String,
    labels: Labels,
    desired: ScheduleGroup,
    /// `desired` as the hub will return it.
    serialized: Value,
    deferred_events: Vec<DeferredEvent>,
}

pub struct ScheduleGroupStore {
    entries_by_id: FxHashMap<String, ScheduleGroupEntry>,
    used_names: FxHashSet<String>,
}

impl ScheduleGroupStore {
    pub fn load(state: &ControllerState) -> Self {
        let parse_entry = |(name, stored): (&String, &DynamicObject)| {
            let mut desired = ScheduleGroup::deserialize(&stored.data).ok().filter(|group| !group.id.is_empty())?;
            clear_outgrown_shapes(&mut desired);
            let entry = ScheduleGroupEntry {
                name: name.clone(),
                labels: stored.labels().clone(),
                desired,
                serialized: stored.data.clone(),
                deferred_events: Vec::new(),
            };
            Some((entry.desired.id.clone(), entry))
        };
        let entries_by_id: FxHashMap<_, _> = state.schedule_groups.items.iter().filter_map(parse_entry).collect();
        Self { used_names: entries_by_id.values().map(|entry| entry.name.clone()).collect(), entries_by_id }
    }

    pub fn get(&self, group_id: &str) -> Option<&ScheduleGroup> {
        self.entries_by_id.get(group_id).map(|entry| &entry.desired)
    }

    /// Returns the name of the policy that last placed each object.
    pub fn index_policies_by_object(&self) -> FxHashMap<ObjectKey, &str> {
        let groups = self.entries_by_id.values().map(|entry| &entry.desired);
        let pairs =
            groups.flat_map(|group| group.object_refs.iter().map(|object| (object.into(), &*group.policy.name)));
        pairs.collect()
    }

    /// Whether the hub has stored the targets of `placement`, so that they would survive a crash.
    pub fn is_persisted(&self, state: &ControllerState, group_id: &str, placement: &GroupPlacement) -> bool {
        let Some(entry) = self.entries_by_id.get(group_id) else { return false };
        let Some(stored) = state.schedule_groups.items.get(&entry.name) else { return false };
        entry.desired.placement.targets == placement.targets
            && stored.data["placement"]["targets"] == entry.serialized["placement"]["targets"]
    }

    /// Updates the cached ScheduleGroup of `group`. [`Self::sync_to_hub`] writes it.
    pub fn update_group(
        &mut self,
        cycle: &ReconcileCycle,
        group: &ObjectGroup,
        result: ScheduleResult,
        propagation: PropagationStatus,
    ) {
        let entry = self.entries_by_id.entry(group.id.clone()).or_insert_with(|| ScheduleGroupEntry {
            name: allocate_name(group, &mut self.used_names),
            ..Default::default()
        });
        let mut desired = build_schedule_group(cycle, group, result, propagation, &entry.desired);
        if desired == entry.desired {
            return;
        }
        desired.last_status_update = Some(Time(cycle.now));
        let change = ScheduleGroupChange { name: &entry.name, previous: &entry.desired, current: &desired };
        change.record_object_events(cycle.context, group);
        entry.deferred_events.extend(change.record_placement_change(cycle.context));
        entry.deferred_events.extend(change.list_warnings());
        entry.labels = build_labels(group, &desired.placement);
        entry.serialized = json!(desired);
        entry.desired = desired;
    }

    /// Enqueues an apply of each outdated ScheduleGroup, and a delete of each one that is not among `groups`. That of
    /// an invalid policy is retained while any of its objects exists.
    pub fn sync_to_hub(&mut self, cycle: &mut ReconcileCycle, groups: &[ObjectGroup], policies: &CompiledPolicies) {
        let group_ids: FxHashSet<_> = groups.iter().map(|group| &group.id).collect();
        self.entries_by_id.retain(|id, entry| {
            if let Some(Err(error)) = policies.get(&entry.desired.policy.name)
                && entry.desired.object_refs.iter().any(|object| cycle.state.get_object(&object.into()).is_some())
            {
                entry.mark_invalid(
                    &format!("the policy is invalid, and the placement is unchanged: {error}"),
                    cycle.now,
                );
            } else if !group_ids.contains(id) {
                self.used_names.remove(&entry.name);
                return false;
            }
            true
        });
        let api = build_dynamic_api(&cycle.context.hub, &ScheduleGroup::api_resource(), None);
        for entry in self.entries_by_id.values_mut() {
            entry.sync_to_hub(cycle, &api);
        }
        for name in cycle.state.schedule_groups.items.keys().filter(|name| !self.used_names.contains(*name)) {
            cycle.queue.enqueue(WorkKey::Group(name.clone()), compute_digest(name), |_| {
                let (api, name) = (api.clone(), name.clone());
                async move { Ok(api.delete_opt(&name, &Default::default()).await.map(drop)?) }.boxed()
            });
        }
    }
}

/// Returns a name for `group` that is not in `used_names`, and adds it.
fn allocate_name(group: &ObjectGroup, used_names: &mut FxHashSet<String>) -> String {
    let prefix = group.policy_name.as_deref().map_or("annotated", |name| truncate_name(name, MAX_NAME_PREFIX_LENGTH));
    let format_name = |salt: u32| format!("{prefix}-{:08x}", hash_json(json!([group.id, salt])) as u32);
    (0..).map(format_name).find(|name| used_names.insert(name.clone())).unwrap_or_default()
}

/// Returns a prefix of `name` of at most `max_bytes` that is still a valid name.
fn truncate_name(name: &str, max_bytes: usize) -> &str {
    name[..name.floor_char_boundary(max_bytes)].trim_end_matches(['-', '.'])
}

fn build_labels(group: &ObjectGroup, placement: &GroupPlacement) -> Labels {
    let mut labels = Labels::from_iter(group.label.clone());
    if let Some(policy_name) = &group.policy_name {
        labels.insert(labels::MATCHING_POLICY.into(), truncate_name(policy_name, MAX_LABEL_LENGTH).into());
    }
    if let Some(cluster) = placement.get_single_cluster() {
        labels.insert(labels::TARGET_CLUSTER.into(), cluster.into());
    }
    labels
}

fn build_schedule_group(
    cycle: &ReconcileCycle,
    group: &ObjectGroup,
    result: ScheduleResult,
    propagation: PropagationStatus,
    previous: &ScheduleGroup,
) -> ScheduleGroup {
    let build_condition = |name, is_true, reason, message: &str| {
        build_condition(&previous.conditions, name, is_true, reason, message, cycle.now)
    };
    let is_scheduled = !result.placement.targets.is_empty() && result.status != ScheduleStatus::Partial;
    let scheduled_message = match &group.validation_error {
        Some(error) => format!("{}: {error}", result.format_message()),
        None => result.format_message(),
    };
    let (is_ready, ready_reason) = match &propagation {
        PropagationStatus { errors, .. } if !errors.is_empty() => (false, "Failed"),
        PropagationStatus { stale_clusters, .. } if cycle.is_relocating(stale_clusters) => (false, "Moving"),
        PropagationStatus { is_ready: true, is_unverified: true, .. } => (false, "Unverified"),
        PropagationStatus { is_ready: true, .. } => (true, "Ready"),
        _ => (false, "NotReady"),
    };
    let mut conditions = vec![
        build_condition("Scheduled", is_scheduled, result.status.into(), &scheduled_message),
        build_condition("Ready", is_ready, ready_reason, &propagation.errors.join("; ")),
    ];
    let is_split = result.placement.divided && result.placement.targets.iter().all(|target| target.domain.is_none());
    let warnings = group.warnings.iter().cloned().chain(propagation.warnings);
    let warnings = warnings.chain(group.list_service_warnings().filter(|_| is_split)).join("; ");
    if !warnings.is_empty() {
        conditions.push(build_condition("Warning", true, "NeedsAttention", &warnings));
    }
    ScheduleGroup {
        id: group.id.clone(),
        policy: PolicyRef { name: group.policy_name.clone().unwrap_or_default(), namespace: String::new() },
        object_refs: group.objects.iter().map(|object| object.to_object_ref()).collect(),
        scheduled: is_scheduled,
        placement: result.placement,
        leaving: propagation.stale_clusters,
        conditions,
        last_status_update: previous.last_status_update.clone(),
    }
}

impl ScheduleGroupEntry {
    fn mark_invalid(&mut self, message: &str, now: Timestamp) {
        let desired = &mut self.desired;
        let invalid = build_condition(&desired.conditions, "Scheduled", desired.scheduled, "Invalid", message, now);
        if let Some(scheduled) = desired.conditions.first_mut().filter(|scheduled| **scheduled != invalid) {
            *scheduled = invalid;
            self.serialized = json!(desired);
        }
    }

    fn sync_to_hub(&mut self, cycle: &mut ReconcileCycle, api: &Api<DynamicObject>) {
        let resource = ScheduleGroup::api_resource();
        let stored = cycle.state.schedule_groups.items.get(&self.name);
        if let Some(stored) = stored {
            for DeferredEvent { event_type, reason, message } in self.deferred_events.drain(..) {
                cycle.context.event_recorder.enqueue_event(stored.object_ref(&resource), event_type, reason, &message);
            }
            if stored.data == self.serialized {
                return;
            }
        }
        let fingerprint = compute_digest((&self.serialized, stored.and_then(|stored| stored.resource_version())));
        cycle.queue.enqueue(WorkKey::Group(self.name.clone()), fingerprint, |_| {
            let (api, name) = (api.clone(), self.name.clone());
            let mut object = DynamicObject::new(&name, &resource).data(self.serialized.clone());
            object.metadata.labels = Some(self.labels.clone());
            async move { Ok(api.patch(&name, &build_apply_params(), &Patch::Apply(object)).await.map(drop)?) }.boxed()
        });
    }
}
