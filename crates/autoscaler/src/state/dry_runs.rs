//! The pods that controllers would create now, as dry runs through the API server's admission chain have shown.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;

use super::{ClusterState, Key, StatePod};
use crate::{
    Now,
    backoff::Backoff,
    elapsed,
    timeouts::{DRY_RUN_RETRY_DELAY, DRY_RUN_TTL},
};

const MAX_RETRY_EXPONENT: u32 = 8;

#[derive(Clone)]
pub struct DryRun {
    /// The pod after admission, or the API server's reason for rejecting it.
    pub result: Result<Arc<StatePod>, String>,
    /// Whether the controller has a `scale` subresource, and so keeps a number of replicas.
    pub is_scalable: bool,
    pub time: Timestamp,
    /// Delays the retry after a rejection.
    backoff: Backoff,
}

impl DryRun {
    /// Whether the pod was admitted within `max_age`, or rejected and is not yet to be tried again.
    pub fn is_current(&self, max_age: Duration, now: &Now) -> bool {
        if self.result.is_ok() { !now.has_elapsed(self.time, max_age) } else { self.backoff.is_active(now) }
    }
}

impl ClusterState {
    /// The dry run of the pod that would replace `pod`, unless it is out of date.
    pub fn get_dry_run(&self, pod: &StatePod, now: &Now) -> Option<&DryRun> {
        self.dry_runs.get(&pod.cohort).filter(|dry_run| dry_run.is_current(DRY_RUN_TTL, now))
    }

    /// The pod to plan for in place of `pod`: the dry run's where that differs, and otherwise `pod` itself.
    pub fn get_replacement_pod<'a>(&'a self, pod: &'a Arc<StatePod>) -> &'a Arc<StatePod> {
        let admitted = self.dry_runs.get(&pod.cohort).and_then(|dry_run| dry_run.result.as_ref().ok());
        admitted.filter(|it| (it.cohort, it.is_opted_in) != (pod.cohort, pod.is_opted_in)).unwrap_or(pod)
    }

    pub fn record_dry_run(&mut self, pod: &StatePod, result: Result<Pod, String>, is_scalable: bool, now: &Now) {
        let previous = self.dry_runs.remove(&pod.cohort);
        let dry_run = self.build_dry_run(&pod.key, result, previous, now);
        self.dry_runs.insert(pod.cohort, DryRun { is_scalable, ..dry_run });
    }

    pub(super) fn build_dry_run(
        &mut self,
        key: &Key,
        result: Result<Pod, String>,
        previous: Option<DryRun>,
        now: &Now,
    ) -> DryRun {
        let result = result.and_then(|mut pod| {
            // Its ephemeral volumes have no claims yet.
            pod.metadata.name = None;
            StatePod::from_pod(self, key, pod, None).map(Arc::new).ok_or_else(|| "berth cannot read the pod".into())
        });
        let mut backoff = Backoff::default();
        if result.is_err() {
            backoff = previous.map(|previous| previous.backoff).unwrap_or_default();
            backoff.record_failure(DRY_RUN_RETRY_DELAY, MAX_RETRY_EXPONENT, now);
        }
        DryRun { result, is_scalable: false, time: now.time(), backoff }
    }

    pub(super) fn prune_dry_runs(&mut self, now: Timestamp) {
        self.dry_runs.retain(|_, dry_run| elapsed(dry_run.time, now) < DRY_RUN_TTL);
    }
}
