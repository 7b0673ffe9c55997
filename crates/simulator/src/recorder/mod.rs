//! Turns the watch events of a cluster into the lines of a recording.

mod allowlist;
mod membership;
#[cfg(test)]
mod tests;
mod workload;

use std::{any::TypeId, collections::BTreeSet, time::Duration};

use berth_api::{labels, node::CapacityType};
use berth_autoscaler::{
    elapsed,
    state::{Key, ResourceEvent, Store, WatchEvent, build_key, get_object_key},
};
use itertools::Itertools;
use jiff::Timestamp;
use k8s_openapi::api::{
    core::v1::{Node, PersistentVolume, Pod, PodSpec},
    policy::v1::PodDisruptionBudgetSpec,
};
use kube::{Resource, ResourceExt};
use rustc_hash::FxHashMap;

use self::{
    membership::{Membership, is_recorded, list_claim_names},
    workload::{RecordBuffer, Replicas, Revision, WorkloadSpec, WorkloadState},
};
use crate::trace::{
    ObjectKey, Seconds,
    record::{ControllerRecord, FORMAT, HEARTBEAT_INTERVAL, Header, Line, NodeOffering, Observation, Record, VERSION},
    runs_to_completion, to_count,
};

/// A pod that turned Ready later than this after its start has probably been Ready before.
const MAX_STARTUP_DURATION: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Recorder {
    /// The keys of the objects of each kind, to find those that a new list lacks.
    known_keys: FxHashMap<TypeId, Store<()>>,
    pods: FxHashMap<Key, PodState>,
    workloads: FxHashMap<ObjectKey, WorkloadState>,
    changed_workloads: BTreeSet<ObjectKey>,
    nodes: FxHashMap<Key, NodeOffering>,
    budgets: FxHashMap<Key, PodDisruptionBudgetSpec>,
    /// The name of each claim's volume.
    claims: FxHashMap<Key, String>,
    volume_zones: FxHashMap<Key, String>,
    buffer: RecordBuffer,
    /// `None` until the header is written.
    start_time: Option<Timestamp>,
    last_line_offset: Duration,
}

struct PodState {
    uid: Option<String>,
    workload: ObjectKey,
    revision: String,
    /// When a pod that runs to completion was first seen on a node.
    binding_time: Option<Timestamp>,
}

impl Recorder {
    pub fn handle_event(&mut self, event: &ResourceEvent, now: Timestamp) {
        match event {
            ResourceEvent::Pod(event) => {
                self.visit_changes(event, |this, key, pod| this.update_pod(key, pod.map(|it| &it.0), now))
            }
            ResourceEvent::Node(event) => self.visit_changes(event, Self::update_node),
            ResourceEvent::Deployment(event) => self.update_workloads(event, |it| WorkloadSpec {
                controller: (&it.spec).into(),
                replicas: Replicas::Desired(to_count(it.spec.replicas, 1)),
            }),
            ResourceEvent::StatefulSet(event) => self.update_workloads(event, |it| WorkloadSpec {
                controller: (&it.spec).into(),
                replicas: Replicas::Desired(to_count(it.spec.replicas, 1)),
            }),
            ResourceEvent::DaemonSet(event) => self.update_workloads(event, |it| WorkloadSpec {
                controller: ControllerRecord::DaemonSet,
                replicas: Replicas::PerNode(
                    it.spec.template.spec.as_ref().and_then(|pod| pod.affinity.clone()).map(Box::new),
                ),
            }),
            ResourceEvent::PodDisruptionBudget(event) => self.visit_changes(event, |this, key, budget| {
                this.update_budget(key, budget.and_then(|it| it.spec.clone()))
            }),
            ResourceEvent::PersistentVolumeClaim(event) => self.visit_changes(event, |this, key, claim| {
                set_entry(&mut this.claims, &key, claim.and_then(|it| it.spec.as_ref()?.volume_name.clone()));
            }),
            ResourceEvent::PersistentVolume(event) => self.visit_changes(event, |this, key, volume| {
                set_entry(&mut this.volume_zones, &key, volume.and_then(get_volume_zone));
            }),
            _ => {}
        }
    }

    /// Returns the lines for the changes since the last call. Call it only while every kind is listed and watched. The
    /// first call starts the recording.
    pub fn take_lines(&mut self, now: Timestamp) -> serde_json::Result<String> {
        for key in std::mem::take(&mut self.changed_workloads) {
            let Some(mut workload) = self.workloads.remove(&key) else { continue };
            let observation = self.build_observation(&workload);
            if workload.write_changes(key.to_string(), observation, &mut self.buffer) {
                self.workloads.insert(key, workload);
            }
        }
        let mut text = String::new();
        if self.start_time.is_none() {
            text = serde_json::to_string(&Header { format: FORMAT.into(), version: VERSION, start_time: now })? + "\n";
            self.buffer.records.push(Record::Synced);
        }
        let offset = elapsed(*self.start_time.get_or_insert(now), now).max(self.last_line_offset);
        if self.buffer.records.is_empty() && offset >= self.last_line_offset + HEARTBEAT_INTERVAL {
            self.buffer.records.push(Record::Heartbeat);
        }
        for record in self.buffer.records.drain(..) {
            text += &(serde_json::to_string(&Line { at: Seconds(offset), record })? + "\n");
            self.last_line_offset = offset;
        }
        Ok(text)
    }

    /// Like [`Self::take_lines`], and ends the recording.
    pub fn take_last_lines(&mut self, now: Timestamp) -> serde_json::Result<String> {
        let text = self.take_lines(now)?;
        self.buffer.records.push(Record::End);
        Ok(text + &self.take_lines(now)?)
    }

    /// Calls `update` with the key of each object that `event` changes, and with the object unless it was deleted.
    fn visit_changes<K: Resource + 'static>(
        &mut self,
        event: &WatchEvent<K>,
        update: impl Fn(&mut Self, Key, Option<&K>),
    ) {
        let known_keys = self.known_keys.entry(TypeId::of::<K>()).or_default();
        let deleted_keys = match event {
            WatchEvent::Applied(object) => {
                let key = get_object_key(object.meta());
                known_keys.insert(key.clone(), 0, ());
                return update(self, key, Some(object));
            }
            WatchEvent::Deleted(object) => vec![get_object_key(object.meta())],
            WatchEvent::ListFinished => known_keys.list_stale_keys(),
            WatchEvent::ListStarted => return known_keys.begin_list(),
            WatchEvent::Disconnected => return,
        };
        deleted_keys.iter().for_each(|key| _ = known_keys.remove(key));
        deleted_keys.into_iter().for_each(|key| update(self, key, None));
    }

    fn update_workloads<K>(&mut self, event: &WatchEvent<K>, build_spec: fn(&K) -> WorkloadSpec)
    where
        K: Resource<DynamicType = ()> + 'static,
    {
        self.visit_changes(event, |this, key, object| {
            let (namespace, name) = key.split_once('/').unwrap_or_default();
            let spec = object.filter(|it| it.meta().deletion_timestamp.is_none()).map(build_spec);
            this.edit_workload(ObjectKey::from_kind(&K::kind(&()), Some(namespace), name)).spec = spec;
        });
    }

    fn edit_workload(&mut self, key: ObjectKey) -> &mut WorkloadState {
        self.changed_workloads.insert(key.clone());
        self.workloads.entry(key).or_default()
    }

    fn update_pod(&mut self, key: Key, pod: Option<&Pod>, now: Timestamp) {
        let new = pod.and_then(|pod| Some((pod, pod.spec.as_ref()?))).filter(|(pod, spec)| is_recorded(pod, spec));
        let mut state = self.pods.remove(&key);
        if let Some(ended) = state.take_if(|old| new.is_none_or(|(pod, _)| pod.metadata.uid != old.uid)) {
            let workload = self.edit_workload(ended.workload);
            workload.revisions.entry(ended.revision).and_modify(|revision| revision.pod_count -= 1);
            workload.run_duration = ended.binding_time.map(|time| elapsed(time, now));
        }
        let Some((pod, spec)) = new else { return };
        let mut state = state.unwrap_or_else(|| self.add_pod(pod, spec));
        let workload = self.edit_workload(state.workload.clone());
        if runs_to_completion(spec) {
            state.binding_time = state.binding_time.or(spec.node_name.as_ref().map(|_| now));
        } else {
            workload.startup_duration = workload.startup_duration.or_else(|| get_startup_duration(pod));
        }
        let mut limits =
            spec.containers.iter().filter_map(|it| it.resources.as_ref()?.limits.as_ref()?.get(labels::GPU));
        if spec.node_name.is_some() && limits.any(|count| count.0 != "0") {
            workload.gpu_node.clone_from(&spec.node_name);
        }
        self.pods.insert(key, state);
    }

    fn add_pod(&mut self, pod: &Pod, spec: &PodSpec) -> PodState {
        let Membership { workload: key, controller, revision: name, ordinal } = Membership::from_pod(pod, spec);
        let (workload, creation_time) = (self.edit_workload(key.clone()), pod.creation_timestamp().map(|time| time.0));
        if let Some(controller) = controller {
            workload.spec = Some(WorkloadSpec { controller, replicas: Replicas::Observed });
        }
        let build_revision =
            || Revision { template: allowlist::build_template(pod, spec), creation_time, pod_count: 0 };
        let revision = workload.revisions.entry(name.clone()).or_insert_with(build_revision);
        revision.creation_time = revision.creation_time.min(creation_time);
        revision.pod_count += 1;
        let claims = list_claim_names(spec).map(|claim| build_key(Some(&key.namespace), claim).to_string());
        workload.claims.insert(ordinal, claims.collect());
        PodState { uid: pod.uid(), workload: key, revision: name, binding_time: None }
    }

    fn update_node(&mut self, key: Key, node: Option<&Node>) {
        let offering = node.map(|node| NodeOffering {
            instance_type: node.labels().get(labels::INSTANCE_TYPE).cloned(),
            zone: node.labels().get(labels::ZONE).cloned(),
            capacity_type: CapacityType::from_node_labels(node.labels()),
        });
        if set_entry(&mut self.nodes, &key, offering.clone()) {
            self.buffer.records.push(match offering {
                Some(offering) => Record::ApplyNode { node: key.to_string(), offering },
                None => Record::DeleteNode { node: key.to_string() },
            });
        }
    }

    fn update_budget(&mut self, key: Key, spec: Option<PodDisruptionBudgetSpec>) {
        if set_entry(&mut self.budgets, &key, spec.clone()) {
            self.buffer.records.push(match spec {
                Some(spec) => Record::ApplyBudget { budget: key.to_string(), spec },
                None => Record::DeleteBudget { budget: key.to_string() },
            });
        }
    }

    fn build_observation(&self, workload: &WorkloadState) -> Observation {
        let get_zone = |claim: &String| self.volume_zones.get(self.claims.get(claim.as_str())?.as_str()).cloned();
        let zones =
            workload.claims.iter().filter_map(|(ordinal, claims)| Some((*ordinal, claims.iter().find_map(get_zone)?)));
        Observation {
            startup_seconds: workload.startup_duration.filter(|duration| !duration.is_zero()).map(Seconds),
            gpu_instance_type: workload
                .gpu_node
                .as_deref()
                .and_then(|node| self.nodes.get(node)?.instance_type.clone()),
            volume_zones: zones.collect(),
        }
    }
}

/// Sets the entry of `key` or, for `None`, removes it. Returns whether that changes `map`.
fn set_entry<V: PartialEq>(map: &mut FxHashMap<Key, V>, key: &Key, value: Option<V>) -> bool {
    let has_changed = map.remove(key) != value;
    map.extend(value.map(|value| (key.clone(), value)));
    has_changed
}

fn get_startup_duration(pod: &Pod) -> Option<Duration> {
    let status = pod.status.as_ref()?;
    let ready = status.conditions.iter().flatten().find(|it| it.type_ == "Ready" && it.status == "True")?;
    let duration = elapsed(status.start_time.as_ref()?.0, ready.last_transition_time.as_ref()?.0);
    (duration <= MAX_STARTUP_DURATION).then_some(duration)
}

/// `None` for a volume that more than one zone can reach.
fn get_volume_zone(volume: &PersistentVolume) -> Option<String> {
    let is_zone = |key: &str| labels::normalize_label(key) == labels::ZONE;
    let affinity = volume.spec.as_ref().and_then(|spec| spec.node_affinity.as_ref()?.required.as_ref());
    let expressions =
        affinity.iter().flat_map(|it| &it.node_selector_terms).flat_map(|it| it.match_expressions.iter().flatten());
    let required =
        expressions.filter(|it| is_zone(&it.key) && it.operator == "In").flat_map(|it| it.values.iter().flatten());
    let labelled = volume.labels().iter().filter(|(key, _)| is_zone(key)).map(|(_, zone)| zone);
    required.chain(labelled).all_equal_value().ok().cloned()
}
