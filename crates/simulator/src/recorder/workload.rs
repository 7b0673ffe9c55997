//! The state of one workload, and the records that bring a recording up to date with it.
//!
//! A template is copied from a pod and not from its controller, since only a pod has the injected sidecars, the default
//! requests, the overhead and the priority.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Affinity, PodTemplateSpec};
use rustc_hash::FxHashMap;

use super::membership::compute_hash;
use crate::trace::{
    Seconds,
    record::{ControllerRecord, Observation, Record, WorkloadRecord},
};

#[derive(Default)]
pub struct WorkloadState {
    /// `None` if its object does not exist.
    pub spec: Option<WorkloadSpec>,
    pub revisions: BTreeMap<String, Revision>,
    pub startup_duration: Option<Duration>,
    /// A node on which one of its pods has GPUs.
    pub gpu_node: Option<String>,
    /// The keys of the claims of each ordinal.
    pub claims: BTreeMap<u32, Vec<String>>,
    /// Set once its only pod has run and ended.
    pub run_duration: Option<Duration>,
    written: Option<WrittenState>,
}

pub struct WorkloadSpec {
    pub controller: ControllerRecord,
    pub replicas: Replicas,
}

pub enum Replicas {
    Desired(u32),
    /// One on each node that this affinity allows. A pod's own affinity names only its node.
    PerNode(Option<Box<Affinity>>),
    /// As many as it has pods. It ends with the last.
    Observed,
}

pub struct Revision {
    pub template: PodTemplateSpec,
    /// When its oldest pod was created.
    pub creation_time: Option<Timestamp>,
    pub pod_count: u32,
}

struct WrittenState {
    record: WorkloadRecord,
    revision: String,
    observation: Observation,
}

/// Collects records, and writes each distinct template once.
#[derive(Default)]
pub struct RecordBuffer {
    pub records: Vec<Record>,
    /// By the hash of the template.
    template_ids: FxHashMap<u64, u32>,
}

impl RecordBuffer {
    fn intern_template(&mut self, template: PodTemplateSpec) -> u32 {
        let id = self.template_ids.len() as u32;
        *self.template_ids.entry(compute_hash(&template)).or_insert_with(|| {
            self.records.push(Record::Template { id, pod: template.into() });
            id
        })
    }
}

impl WorkloadState {
    /// Appends to `buffer` what has changed since the last call. Returns whether the workload or any of its pods exists.
    pub fn write_changes(&mut self, workload: String, observation: Observation, buffer: &mut RecordBuffer) -> bool {
        let pod_count: u32 = self.revisions.values().map(|revision| revision.pod_count).sum();
        let has_ended = pod_count == 0 && matches!(self.spec, Some(WorkloadSpec { replicas: Replicas::Observed, .. }));
        // A pod that has started and ended since the last call is written too.
        if !has_ended || self.run_duration.is_some() {
            self.write_spec(&workload, pod_count.max(1), observation, buffer);
        }
        self.revisions.retain(|_, revision| revision.pod_count > 0);
        if has_ended {
            self.spec = None;
        }
        if self.spec.is_none() && self.written.take().is_some() {
            buffer.records.push(match self.run_duration {
                Some(duration) => Record::Finish { workload, run_seconds: Seconds(duration) },
                None => Record::Delete { workload },
            });
        }
        self.spec.is_some() || pod_count > 0
    }

    fn write_spec(&mut self, workload: &str, pod_count: u32, observation: Observation, buffer: &mut RecordBuffer) {
        let Some(spec) = &self.spec else { return };
        let newest = self.revisions.iter().max_by_key(|(_, revision)| revision.creation_time);
        let new_revision = newest.filter(|(name, _)| self.written.as_ref().is_none_or(|it| it.revision != **name));
        let (revision, template) = match (new_revision, &self.written) {
            (Some((name, revision)), _) => {
                let mut template = revision.template.clone();
                if let (Replicas::PerNode(affinity), Some(pod)) = (&spec.replicas, &mut template.spec) {
                    pod.affinity = affinity.as_deref().cloned();
                }
                (name.clone(), buffer.intern_template(template))
            }
            (None, Some(written)) => (written.revision.clone(), written.record.template),
            (None, None) => return,
        };
        let replicas = match spec.replicas {
            Replicas::Desired(replicas) => replicas,
            Replicas::PerNode(_) => 1,
            Replicas::Observed => pod_count,
        };
        let record =
            WorkloadRecord { workload: workload.into(), controller: spec.controller.clone(), replicas, template };
        let is_same_spec =
            |old: &WrittenState| (&old.record.controller, old.record.template) == (&spec.controller, template);
        let written_observation = match self.written.take().filter(is_same_spec) {
            Some(old) => {
                let scale =
                    (old.record.replicas != replicas).then(|| Record::Scale { workload: workload.into(), replicas });
                let rollout = (old.revision != revision).then(|| Record::Rollout { workload: workload.into() });
                buffer.records.extend(scale.into_iter().chain(rollout));
                old.observation
            }
            None => {
                buffer.records.push(Record::Apply(record.clone()));
                Observation::default()
            }
        };
        if observation != written_observation {
            buffer.records.push(Record::Observe { workload: workload.into(), observation: observation.clone() });
        }
        self.written = Some(WrittenState { record, revision, observation });
    }
}
