//! The workload controllers. Each sync of a workload decides which pods to create and delete.

mod deployment;
mod objects;
mod pod_sets;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use berth_autoscaler::{Now, elapsed};
use jiff::Timestamp;

use super::{
    Cluster, Timer,
    admission::Template,
    pod::{Identity, PodId},
    rate_limiter::RateLimiter,
};
use crate::trace::{Controller, ObjectKey, Workload};

const SYNC_DELAY: Duration = Duration::from_millis(20);
const REJECTION_RETRY_DELAY: Duration = Duration::from_secs(30);
const MAX_CREATION_BATCH: usize = 16;
/// How long [`WorkloadState::count_losses_since`] remembers a loss.
const LOSS_RETENTION: Duration = Duration::from_mins(1);

pub fn build_rate_limiter() -> RateLimiter {
    RateLimiter::new(100, 200)
}

/// An index into [`Cluster::workloads`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WorkloadId(pub usize);

/// One version of a pod template. For a Deployment, this is a ReplicaSet.
pub struct Revision {
    pub template: Template,
    /// Only a Deployment divides its replicas among revisions.
    replicas: u32,
    /// What its controller's object last showed.
    published: Option<objects::PublishedState>,
}

pub struct WorkloadState {
    pub id: WorkloadId,
    pub key: Arc<ObjectKey>,
    pub spec: Workload,
    pub revisions: BTreeMap<u32, Revision>,
    /// Also those that are orphaned or terminating.
    pub pods: BTreeSet<PodId>,
    pub is_deleted: bool,
    pub edit_time: Timestamp,
    /// Since when admission has rejected its pods.
    pub rejection_time: Option<Timestamp>,
    /// Whether its new pods fail to turn Ready.
    pub is_broken: bool,
    pub succeeded_count: u32,
    /// The pods that berth has evicted or orphaned, less the pods created since.
    pub unreplaced_count: u32,
    /// The pods that berth has evicted or orphaned, less the pods bound since.
    pub unbound_replacement_count: u32,
    created_count: u32,
    /// When its pods recently stopped being Ready, other than by an eviction.
    loss_times: VecDeque<Timestamp>,
    has_failed_creation: bool,
    is_enqueued: bool,
    awaits_rate_limiter: bool,
}

impl WorkloadState {
    pub fn get_latest_revision(&self) -> u32 {
        self.revisions.keys().last().copied().unwrap_or_default()
    }

    pub fn record_disruption(&mut self) {
        self.unreplaced_count += 1;
        self.unbound_replacement_count += 1;
    }

    pub fn record_loss(&mut self, now: Timestamp) {
        while self.loss_times.pop_front_if(|time| elapsed(*time, now) > LOSS_RETENTION).is_some() {}
        self.loss_times.push_back(now);
    }

    /// Forgets the loss that was recorded last.
    pub fn discard_loss(&mut self) {
        self.loss_times.pop_back();
    }

    pub fn count_losses_since(&self, start_time: Timestamp) -> u32 {
        self.loss_times.iter().filter(|time| **time >= start_time).count() as u32
    }
}

/// What one sync does.
#[derive(Default)]
struct PodChanges {
    /// Each with its revision.
    creations: Vec<(u32, Identity)>,
    deletions: Vec<PodId>,
}

impl Cluster {
    pub fn apply_workload(&mut self, spec: Workload) {
        if self.find_workload(&spec.key).is_some_and(|id| !self.workloads[id.0].spec.has_kind_of(&spec)) {
            self.delete_workload(&spec.key);
        }
        let existing = self.find_workload(&spec.key);
        let id = existing.unwrap_or_else(|| self.add_workload(spec.clone()));
        let has_new_template = existing.is_none() || self.workloads[id.0].spec.template != spec.template;
        self.edit_workload(id, |workload| workload.spec = spec);
        if has_new_template {
            self.roll_out(id);
        }
    }

    fn add_workload(&mut self, spec: Workload) -> WorkloadId {
        let id = WorkloadId(self.workloads.len());
        self.workload_ids.insert(spec.key.clone(), id);
        self.daemon_sets.extend((spec.controller == Controller::DaemonSet).then_some(id));
        self.workloads.push(WorkloadState {
            id,
            key: spec.key.clone().into(),
            spec,
            revisions: BTreeMap::new(),
            pods: BTreeSet::new(),
            is_deleted: false,
            edit_time: self.now,
            rejection_time: None,
            is_broken: false,
            succeeded_count: 0,
            unreplaced_count: 0,
            unbound_replacement_count: 0,
            created_count: 0,
            loss_times: VecDeque::new(),
            has_failed_creation: false,
            is_enqueued: false,
            awaits_rate_limiter: false,
        });
        id
    }

    pub fn find_workload(&self, key: &ObjectKey) -> Option<WorkloadId> {
        self.workload_ids.get(key).copied()
    }

    /// After a user's edit, new pods no longer stand for evicted ones.
    pub fn edit_workload(&mut self, id: WorkloadId, edit: impl FnOnce(&mut WorkloadState)) {
        let workload = &mut self.workloads[id.0];
        edit(workload);
        (workload.edit_time, workload.unreplaced_count, workload.unbound_replacement_count) = (self.now, 0, 0);
        self.publish_spec(id);
        self.enqueue_workload(id);
    }

    pub fn roll_out(&mut self, id: WorkloadId) {
        self.edit_workload(id, |workload| {
            let number = workload.get_latest_revision() + 1;
            let template = Template::new(objects::build_pod(workload, number));
            workload.revisions.insert(number, Revision { template, replicas: 0, published: None });
        });
    }

    pub fn delete_workload(&mut self, key: &ObjectKey) {
        let Some(id) = self.workload_ids.remove(key) else { return };
        self.daemon_sets.retain(|daemon_set| *daemon_set != id);
        self.unpublish_workload(id);
        self.edit_workload(id, |workload| workload.is_deleted = true);
        self.workloads[id.0].pods.clone().into_iter().for_each(|pod| self.delete_pod(pod));
    }

    pub fn enqueue_workload(&mut self, id: WorkloadId) {
        if !std::mem::replace(&mut self.workloads[id.0].is_enqueued, true) {
            self.start_timer(SYNC_DELAY, Timer::Workload(id));
        }
    }

    pub(super) fn enqueue_daemon_sets(&mut self) {
        self.daemon_sets.clone().into_iter().for_each(|id| self.enqueue_workload(id));
    }

    pub(super) fn sync_enqueued_workload(&mut self, id: WorkloadId) {
        self.workloads[id.0].is_enqueued = false;
        self.sync_workload(id, 0);
    }

    pub(super) fn create_reserved_pods(&mut self, id: WorkloadId, count: u32) {
        self.workloads[id.0].awaits_rate_limiter = false;
        self.sync_workload(id, count as usize);
    }

    /// Creates at most `max_creation_count` pods, and waits for the rate limiter if more are missing.
    fn sync_workload(&mut self, id: WorkloadId, max_creation_count: usize) {
        let (workload, now) = (&self.workloads[id.0], Now::new(self.now));
        let PodChanges { creations, deletions } = match workload.spec.controller {
            _ if workload.is_deleted => return,
            Controller::Deployment { .. } => self.sync_deployment(id, &now),
            Controller::StatefulSet { is_parallel, .. } => self.sync_stateful_set(workload, is_parallel),
            Controller::DaemonSet => self.sync_daemon_set(workload),
            Controller::Operator { .. } => self.sync_operator(workload),
            Controller::Job { completions } => {
                let desired_count = completions.saturating_sub(workload.succeeded_count).min(workload.spec.replicas);
                self.scale_pods(workload, workload.get_latest_revision(), desired_count)
            }
            Controller::Workflow | Controller::None => {
                let missing_count = workload.spec.replicas.saturating_sub(workload.created_count) as usize;
                let creations = vec![(workload.get_latest_revision(), Identity::Interchangeable); missing_count];
                PodChanges { creations, deletions: Vec::new() }
            }
        };
        deletions.into_iter().for_each(|pod| self.delete_pod(pod));
        let (allowed, remaining) = creations.split_at(max_creation_count.min(creations.len()));
        let result = allowed.iter().try_for_each(|(revision, identity)| {
            self.create_pod(id, *revision, *identity).map(|()| self.workloads[id.0].created_count += 1)
        });
        let workload = &mut self.workloads[id.0];
        if !allowed.is_empty() || creations.is_empty() {
            workload.has_failed_creation = result.is_err();
        }
        if result.is_err() {
            now.requeue_after(REJECTION_RETRY_DELAY);
        } else if !remaining.is_empty() && !std::mem::replace(&mut workload.awaits_rate_limiter, true) {
            let count = remaining.len().min(MAX_CREATION_BATCH) as u32;
            self.timers.push(self.pod_creation_limiter.reserve(count, self.now), Timer::PodCreation(id, count));
        }
        self.publish_status(id);
        self.timers.push_optional(now.next_deadline(), Timer::Workload(id));
    }
}

impl Workload {
    fn has_kind_of(&self, other: &Self) -> bool {
        std::mem::discriminant(&self.controller) == std::mem::discriminant(&other.controller)
    }
}
