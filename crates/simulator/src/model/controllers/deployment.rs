//! The Deployment controller, which divides the replicas among ReplicaSets.

use std::{collections::BTreeMap, time::Duration};

use berth_autoscaler::Now;
use k8s_openapi::{api::apps::v1::DeploymentStrategy, apimachinery::pkg::util::intstr::IntOrString};

use super::{PodChanges, WorkloadId, WorkloadState};
use crate::{
    model::{Cluster, Pod, resolve_count},
    trace::Controller,
};

#[derive(Clone, Copy)]
pub struct RollingUpdate {
    pub max_unavailable: u32,
    max_surge: u32,
}

impl WorkloadState {
    /// `None` unless it is a Deployment with a rolling update.
    pub fn get_rolling_update(&self) -> Option<RollingUpdate> {
        let Controller::Deployment { strategy: DeploymentStrategy { type_, rolling_update }, .. } =
            &self.spec.controller
        else {
            return None;
        };
        let rolling_update = rolling_update.clone().unwrap_or_default();
        let resolve = |value: Option<IntOrString>, rounds_up| {
            resolve_count(&value.unwrap_or_else(|| IntOrString::String("25%".into())), self.spec.replicas, rounds_up)
        };
        let max_surge = resolve(rolling_update.max_surge, true);
        let max_unavailable = resolve(rolling_update.max_unavailable, false).max(u32::from(max_surge == 0));
        (type_.as_deref() != Some("Recreate")).then_some(RollingUpdate { max_unavailable, max_surge })
    }

    pub fn get_min_ready(&self) -> Duration {
        match self.spec.controller {
            Controller::Deployment { min_ready, .. } => min_ready,
            _ => Duration::ZERO,
        }
    }

    /// Whether `pod` has been Ready for `minReadySeconds`.
    pub fn is_available(&self, pod: &Pod, now: &Now) -> bool {
        pod.is_ready() && pod.ready_time.is_some_and(|time| now.has_elapsed(time, self.get_min_ready()))
    }

    /// One step of a rolling update. `available_counts` is by revision.
    fn advance_rollout(&mut self, strategy: RollingUpdate, available_counts: &BTreeMap<u32, u32>) {
        let (desired_count, latest) = (self.spec.replicas, self.get_latest_revision());
        let count_available = |revision: &u32| available_counts.get(revision).copied().unwrap_or_default();
        let mut old_sets = Vec::from_iter(self.revisions.iter_mut());
        let Some((_, new_set)) = old_sets.pop() else { return };
        let old_count: u32 = old_sets.iter().map(|(_, set)| set.replicas).sum();
        let max_new_count = desired_count.saturating_add(strategy.max_surge).saturating_sub(old_count);
        new_set.replicas = new_set.replicas.max(max_new_count).min(desired_count);

        let min_available = desired_count.saturating_sub(strategy.max_unavailable);
        let mut excess_count =
            (old_count + count_available(&latest).min(new_set.replicas)).saturating_sub(min_available);
        // Unavailable replicas go first.
        for keeps_available in [true, false] {
            for (revision, set) in &mut old_sets {
                let kept_count = if keeps_available { count_available(revision) } else { 0 };
                let removed_count = set.replicas.saturating_sub(kept_count).min(excess_count);
                (set.replicas, excess_count) = (set.replicas - removed_count, excess_count - removed_count);
            }
        }
    }
}

impl Cluster {
    pub(super) fn sync_deployment(&mut self, id: WorkloadId, now: &Now) -> PodChanges {
        let workload = &self.workloads[id.0];
        let (latest, desired_count) = (workload.get_latest_revision(), workload.spec.replicas);
        let (mut available_counts, mut used_revisions) = (BTreeMap::new(), vec![latest]);
        // Only a rollout depends on the pods.
        for pod in self.list_pods_of(id).filter(|pod| workload.revisions.len() > 1 && !pod.is_orphaned) {
            *available_counts.entry(pod.revision).or_default() += u32::from(workload.is_available(pod, now));
            used_revisions.extend((!used_revisions.contains(&pod.revision)).then_some(pod.revision));
        }
        let workload = &mut self.workloads[id.0];
        let previous_counts = Vec::from_iter(workload.revisions.values().map(|set| set.replicas));
        match workload.get_rolling_update() {
            Some(strategy) => workload.advance_rollout(strategy, &available_counts),
            None => {
                let get_count =
                    |revision| if revision == latest && used_revisions.len() == 1 { desired_count } else { 0 };
                workload.revisions.iter_mut().for_each(|(revision, set)| set.replicas = get_count(*revision));
            }
        }
        if !workload.revisions.values().map(|set| set.replicas).eq(previous_counts) {
            self.enqueue_workload(id);
        }

        let revisions = self.workloads[id.0].revisions.iter();
        let unused = revisions.filter(|(revision, set)| set.replicas == 0 && !used_revisions.contains(revision));
        let expired = unused.rev().skip(self.options.revision_history_limit).map(|(revision, _)| *revision);
        Vec::from_iter(expired).into_iter().for_each(|revision| self.delete_replica_set(id, revision));

        let (workload, mut changes) = (&self.workloads[id.0], PodChanges::default());
        for (revision, set) in
            workload.revisions.iter().filter(|(it, set)| set.replicas > 0 || used_revisions.contains(it))
        {
            let PodChanges { creations, deletions } = self.scale_pods(workload, *revision, set.replicas);
            changes.creations.extend(creations);
            changes.deletions.extend(deletions);
        }
        // The garbage collector deletes a pod whose ReplicaSet no longer exists.
        let ownerless =
            self.list_pods_of(id).filter(|pod| !pod.is_orphaned && !workload.revisions.contains_key(&pod.revision));
        changes.deletions.extend(ownerless.map(|pod| pod.id));
        changes
    }
}
