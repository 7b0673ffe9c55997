//! The event loop. The clock jumps from one timer to the next, so idle time costs nothing.

use std::{sync::Arc, time::Duration};

use berth_cloudprovider::catalog::Catalog;
use berth_config::Settings;
use jiff::Timestamp;

use crate::{
    NodePoolSet,
    model::{Cluster, Timer},
    scaler::Scaler,
    trace::Operation,
};

#[derive(Clone)]
pub struct SimulationOptions {
    pub settings: Arc<Settings>,
    pub catalog: Arc<Catalog>,
    pub node_pools: NodePoolSet,
    pub seed: u64,
    /// From an instance's launch until its Node registers, plus a random share of `boot_jitter`.
    pub boot_duration: Duration,
    pub boot_jitter: Duration,
    /// From then until it is Ready.
    pub ready_delay: Duration,
    /// From its launch until EC2 lists it.
    pub visibility_delay: Duration,
    /// The most that a message between the scaler and a server takes.
    pub max_latency: Duration,
    /// Of every Deployment.
    pub revision_history_limit: usize,
    pub checks_invariants: bool,
}

pub struct Simulation {
    pub cluster: Cluster,
    pub scaler: Scaler,
}

impl Simulation {
    pub fn new(options: SimulationOptions, start_time: Timestamp) -> Self {
        let mut cluster = Cluster::new(options, start_time);
        for pool in cluster.options.node_pools.objects.clone() {
            cluster.store.write(pool, start_time);
        }
        Self { scaler: Scaler::new(&cluster), cluster }
    }

    pub fn run_for(&mut self, duration: Duration) {
        self.run_until(self.cluster.get_time_after(duration));
    }

    pub fn run_until(&mut self, end_time: Timestamp) {
        self.run_while(end_time, |_| true);
    }

    /// Stops before `end_time` if `condition` fails or an invariant is violated.
    pub fn run_while(&mut self, end_time: Timestamp, condition: impl Fn(&Scaler) -> bool) {
        let Self { cluster, scaler } = self;
        while cluster.violation.is_none() && condition(scaler) {
            scaler.collect_events(cluster);
            let (cluster_time, scaler_time) = (cluster.timers.peek().map(|(time, _)| time), scaler.get_next_time());
            let next_time = cluster_time.into_iter().chain(scaler_time).min().filter(|time| *time <= end_time);
            cluster.now = next_time.unwrap_or(end_time).max(cluster.now);
            match next_time {
                None => return,
                time if time != cluster_time => scaler.run_next_step(cluster),
                _ => {
                    let Some(timer) = cluster.timers.pop() else { continue };
                    if matches!(timer, Timer::PodCreation(..) | Timer::GateExpiry) {
                        scaler.publish_status(cluster);
                    }
                    cluster.fire_timer(timer);
                }
            }
        }
    }

    /// Ignores the operations that only direct a replay.
    pub fn apply_operation(&mut self, operation: &Operation) {
        let cluster = &mut self.cluster;
        match operation {
            Operation::Apply(workload) => cluster.apply_workload((**workload).clone()),
            Operation::Scale(key, replicas) => {
                if let Some(id) = cluster.find_workload(key) {
                    cluster.edit_workload(id, |workload| workload.spec.replicas = *replicas);
                }
            }
            Operation::Rollout(key) => cluster.find_workload(key).into_iter().for_each(|id| cluster.roll_out(id)),
            Operation::Delete(key) => cluster.delete_workload(key),
            Operation::ApplyBudget(budget) => cluster.apply_budget((**budget).clone()),
            Operation::DeleteBudget(key) => cluster.delete_budget(&key.to_string()),
            Operation::AddNode(node) => _ = cluster.add_node((**node).clone(), None, Some(cluster.now)),
            Operation::WaitUntilRunning(_) | Operation::StartMeasurement | Operation::End => {}
        }
    }
}
