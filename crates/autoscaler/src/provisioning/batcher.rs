//! Batches pending pods, since pods that are planned together pack better.
//!
//! The first workload after an idle period is planned almost at once, since its controller specifies how many pods will
//! follow. Each further workload multiplies the window by `WINDOW_GROWTH_FACTOR`, up to `launch.batchIdle`.

use berth_config::LaunchConfig;
use jiff::Timestamp;

use crate::{Now, Set, add_duration, state::Key, timeouts::INITIAL_BATCH_DELAY};

const WINDOW_GROWTH_FACTOR: u32 = 8;

#[derive(Default)]
pub struct Batcher {
    /// The UIDs of the workloads with new pending pods since the last gap of `launch.batchIdle`.
    burst_workloads: Set<Key>,
    last_arrival_time: Timestamp,
    last_unschedulable_time: Timestamp,
    /// When the current batch was opened. `None` if no pod awaits its first plan.
    open_time: Option<Timestamp>,
}

impl Batcher {
    /// Records that `workload` has more pending pods than before.
    pub fn record_arrival(&mut self, workload: &Key, now: &Now, settings: &LaunchConfig) {
        if now.has_elapsed(self.last_arrival_time, settings.batch_idle.0) && self.open_time.is_none() {
            self.burst_workloads.clear();
        }
        self.burst_workloads.insert(workload.clone());
        self.last_arrival_time = now.time();
    }

    /// The webhook has admitted a pod of `workload`. The pods of workloads that fit must not prolong a burst.
    pub fn record_admission(&mut self, workload: &Key, now: &Now, settings: &LaunchConfig) {
        if self.burst_workloads.contains(workload) {
            self.record_arrival(workload, now, settings);
        }
    }

    /// Opens a batch unless one is open, and returns the deadline for planning it.
    pub fn open(&mut self, now: &Now, settings: &LaunchConfig) -> Timestamp {
        let open_time = *self.open_time.get_or_insert(now.time());
        let deadline = match self.burst_workloads.len() as u32 {
            0 | 1 => add_duration(open_time, INITIAL_BATCH_DELAY.min(settings.batch_idle.0)),
            count => {
                let window = INITIAL_BATCH_DELAY.saturating_mul(WINDOW_GROWTH_FACTOR.saturating_pow(count - 1));
                add_duration(self.last_arrival_time, window.min(settings.batch_idle.0))
            }
        };
        deadline.min(add_duration(open_time, settings.batch_max.0))
    }

    /// Whether several workloads have arrived and more may follow. It ends `launch.batchMax` after kube-scheduler last
    /// marked a pod unschedulable, so that schedulable pods cannot prolong it.
    pub fn is_burst_active(&self, now: &Now, settings: &LaunchConfig) -> bool {
        self.burst_workloads.len() > 1
            && !now.has_elapsed(self.last_unschedulable_time, settings.batch_max.0)
            && (self.open_time.is_some() || !now.has_elapsed(self.last_arrival_time, settings.batch_idle.0))
    }

    pub fn record_unschedulable(&mut self, now: &Now) {
        self.last_unschedulable_time = now.time();
    }

    pub fn close(&mut self) {
        self.open_time = None;
    }

    pub fn is_closed(&self) -> bool {
        self.open_time.is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The times of the plans for `arrivals`, which are pairs of a time and a workload. Times are in milliseconds.
    fn simulate_plan_times(arrivals: impl IntoIterator<Item = (i64, String)>) -> Vec<i64> {
        let (mut batcher, settings, mut plan_times, mut is_waiting) =
            (Batcher::default(), LaunchConfig::default(), Vec::new(), false);
        let arrivals: crate::Map<_, _> = arrivals.into_iter().collect();
        for millisecond in 0..30_000 {
            let now = &Now::new(Timestamp::from_millisecond(1_000_000 + millisecond).unwrap());
            if let Some(workload) = arrivals.get(&millisecond) {
                batcher.record_arrival(&workload.as_str().into(), now, &settings);
                is_waiting = true;
            }
            if is_waiting && now.has_reached(batcher.open(now, &settings)) {
                batcher.close();
                is_waiting = false;
                plan_times.push(millisecond);
            }
        }
        plan_times
    }

    #[test]
    fn a_workload_after_an_idle_period_is_planned_after_the_initial_window() {
        assert_eq!(
            simulate_plan_times([(0, "a".into()), (5, "a".into()), (10, "a".into()), (2000, "b".into())]),
            [15, 2015]
        );
    }

    #[test]
    fn workloads_that_keep_arriving_are_planned_together() {
        assert_eq!(simulate_plan_times((0..50).map(|index| (index * 100, index.to_string()))), [15, 5900]);
    }

    #[test]
    fn no_pod_waits_longer_than_the_maximum() {
        assert_eq!(simulate_plan_times((0..150).map(|index| (index * 100, index.to_string()))), [15, 10_100, 15_900]);
    }
}
