//! Replays a trace without faults.

use std::{sync::Arc, time::Duration};

use berth_autoscaler::{add_duration, elapsed};
use berth_cloudprovider::catalog::Catalog;
use berth_config::Settings;

use crate::{
    NodePoolSet,
    history::History,
    model::Cluster,
    simulation::{Simulation, SimulationOptions},
    trace::{Controller, Operation, Trace},
};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long the scaler has run when the trace starts.
const WARM_UP_DURATION: Duration = Duration::from_secs(5);
const MAX_LATENCY: Duration = Duration::from_millis(10);
const READY_DELAY: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct ReplayOptions {
    pub settings: Arc<Settings>,
    pub catalog: Arc<Catalog>,
    pub node_pools: NodePoolSet,
    /// From an instance's launch until its Node registers.
    pub boot_duration: Duration,
    /// Decides latencies, and kube-scheduler's choice among equal nodes.
    pub seed: u64,
}

/// Calls `on_progress` with the offset of each step.
pub fn replay_trace(trace: &Trace, options: &ReplayOptions, on_progress: &mut dyn FnMut(Duration)) -> History {
    let ReplayOptions { settings, catalog, node_pools, boot_duration, seed } = options.clone();
    let options = SimulationOptions {
        settings,
        catalog,
        node_pools,
        seed,
        boot_duration,
        boot_jitter: Duration::ZERO,
        ready_delay: READY_DELAY,
        visibility_delay: Duration::ZERO,
        max_latency: MAX_LATENCY,
        revision_history_limit: 10,
        checks_invariants: false,
    };
    let mut simulation =
        Simulation::new(options, trace.start_time.checked_sub(WARM_UP_DURATION).unwrap_or(trace.start_time));
    simulation.run_until(trace.start_time);
    let (mut origin, mut window_start) = (trace.start_time, trace.start_time);
    for step in &trace.steps {
        // A wait that has overrun this step delays the later ones too.
        origin = add_duration(origin, elapsed(add_duration(origin, step.offset), simulation.cluster.now));
        simulation.run_until(add_duration(origin, step.offset));
        on_progress(step.offset);
        match &step.operation {
            Operation::WaitUntilRunning(timeout) => wait_until_running(&mut simulation, *timeout),
            Operation::StartMeasurement => window_start = simulation.cluster.now,
            Operation::End => break,
            operation => simulation.apply_operation(operation),
        }
    }
    History { window: window_start..simulation.cluster.now, ..simulation.cluster.history }
}

fn wait_until_running(simulation: &mut Simulation, timeout: Duration) {
    let deadline = simulation.cluster.get_time_after(timeout);
    while !are_all_running(&simulation.cluster) {
        if simulation.cluster.now >= deadline {
            return simulation.cluster.history.all_running_time = None;
        }
        simulation.run_for(POLL_INTERVAL);
    }
    simulation.cluster.history.all_running_time = Some(simulation.cluster.now);
}

fn are_all_running(cluster: &Cluster) -> bool {
    cluster.workload_ids.values().all(|id| {
        let spec = &cluster.workloads[id.0].spec;
        let is_replicated = matches!(
            spec.controller,
            Controller::Deployment { .. } | Controller::StatefulSet { .. } | Controller::Operator { .. }
        );
        let running = cluster.list_pods_of(*id).filter(|pod| pod.start_time.is_some() && !pod.is_terminating());
        !is_replicated || running.count() >= spec.replicas as usize
    })
}
