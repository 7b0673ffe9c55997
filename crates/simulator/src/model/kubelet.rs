//! The lifecycle of a bound pod.

use std::time::Duration;

use berth_autoscaler::Now;

use super::{Cluster, Timer, object_store::to_api_time, pod::PodId};

/// From a change of a pod until its kubelet has acted on it.
pub const SYNC_DELAY: Duration = Duration::from_millis(50);

impl Cluster {
    pub(super) fn sync_pod(&mut self, id: PodId) {
        let Some((pod, node_id)) = self.pods.get(id).and_then(|pod| Some((pod, pod.node?))) else { return };
        let node = &self.nodes[node_id.0];
        if node.current.is_none() || node.failure_time.is_some() {
            return self.start_timer(Duration::ZERO, Timer::NodeLifecycle(node_id));
        }
        let (now, behavior, workload) = (Now::new(self.now), pod.behavior, pod.workload);
        if let Some(deletion_time) = pod.deletion_time {
            let duration = behavior.shutdown_duration.min(pod.get_grace_period());
            if pod.start_time.is_none() || now.has_elapsed(deletion_time, duration) {
                self.remove_pod(id);
            }
            return self.timers.push_optional(now.next_deadline(), Timer::Kubelet(id));
        }
        // Without a network plugin, only a DaemonSet's pod starts.
        let Some(network_time) = node.ready_time.or(pod.is_daemon().then_some(self.now)) else { return };
        if !now.has_reached(network_time) {
            return self.timers.push_optional(now.next_deadline(), Timer::Kubelet(id));
        }
        let start_time = pod.start_time.unwrap_or(self.now);
        if pod.start_time.is_some() && behavior.run_duration.is_some_and(|it| now.has_elapsed(start_time, it)) {
            self.workloads[workload.0].succeeded_count += 1;
            return self.remove_pod(id);
        }
        let is_healthy = !(pod.is_faulty && self.workloads[workload.0].is_broken);
        let is_ready = is_healthy && now.has_elapsed(start_time, behavior.startup_duration);
        if pod.start_time.is_none() || is_ready != pod.ready_time.is_some() {
            self.history.pods[id.0].start_time = Some(start_time);
            self.update_pod(id, |pod| {
                (pod.start_time, pod.ready_time) = (Some(start_time), is_ready.then(|| to_api_time(now.time()).0))
            });
            behavior
                .run_duration
                .inspect(|duration| now.requeue_at(berth_autoscaler::add_duration(start_time, *duration)));
        }
        self.timers.push_optional(now.next_deadline(), Timer::Kubelet(id));
    }
}
