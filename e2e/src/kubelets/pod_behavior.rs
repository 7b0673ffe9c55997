//! The timing of a simulated pod.

use std::time::Duration;

use berth_api::scalar::ConfigDuration;
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::ResourceExt;

/// Annotation of a pod: how long after its start it is ready, such as `5s`, or `never`.
pub const READY_AFTER: &str = "sandbox.berth.dev/ready-after";
/// Annotation of a pod whose `restartPolicy` lets it complete: how long it runs, or `forever`.
pub const RUN_FOR: &str = "sandbox.berth.dev/run-for";
/// Annotation of a pod: how long it takes to stop once deleted. Its grace period cuts that short.
pub const STOP_AFTER: &str = "sandbox.berth.dev/stop-after";

const DEFAULT_RUN_DURATION: Duration = Duration::from_secs(3);

/// Times from the pod's start, or for `stop_after` from its deletion. `None` is never.
#[derive(Debug, PartialEq)]
pub struct PodBehavior {
    pub ready_after: Option<Duration>,
    pub run_for: Option<Duration>,
    pub stop_after: Duration,
}

impl PodBehavior {
    pub fn from_pod(pod: &Pod, spec: &PodSpec) -> Self {
        let parse_annotation =
            |key| pod.annotations().get(key).map(|text| text.parse().ok().map(|ConfigDuration(time)| time));
        let seconds = |count: i64| Duration::from_secs(count.try_into().unwrap_or(0));
        let probes = spec.containers.iter().filter_map(|container| container.readiness_probe.as_ref());
        let probe_delay = probes.filter_map(|probe| probe.initial_delay_seconds).max().unwrap_or(0);
        let completes = spec.restart_policy.as_deref().is_some_and(|policy| policy != "Always");
        let grace = seconds(pod.metadata.deletion_grace_period_seconds.unwrap_or(0));
        Self {
            ready_after: parse_annotation(READY_AFTER).unwrap_or(Some(seconds(probe_delay.into()))),
            run_for: parse_annotation(RUN_FOR).unwrap_or_else(|| get_command_duration(spec)).filter(|_| completes),
            stop_after: parse_annotation(STOP_AFTER).map_or(Duration::ZERO, |time| time.unwrap_or(grace).min(grace)),
        }
    }
}

fn split_command(spec: &PodSpec) -> impl Iterator<Item = &str> {
    let arguments = spec.containers.first().into_iter().flat_map(|main| main.command.iter().chain(&main.args));
    arguments.flatten().flat_map(|argument| argument.split_whitespace())
}

/// Whether the pod's command fails unless its node reaches CoreDNS.
pub fn needs_dns(spec: &PodSpec) -> bool {
    split_command(spec).any(|word| word == "nslookup")
}

/// Returns the argument of `sleep`, or `DEFAULT_RUN_DURATION` for any other command.
fn get_command_duration(spec: &PodSpec) -> Option<Duration> {
    match split_command(spec).skip_while(|word| *word != "sleep").nth(1).filter(|_| !needs_dns(spec)) {
        Some(length) => length.parse().ok().map(Duration::from_secs),
        None => Some(DEFAULT_RUN_DURATION),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn get_run_duration(restart_policy: &str, command: Value) -> Option<Duration> {
        let spec = json!({"restartPolicy": restart_policy, "containers": [{"name": "main", "command": command}]});
        PodBehavior::from_pod(&Pod::default(), &serde_json::from_value(spec).unwrap()).run_for
    }

    #[test]
    fn only_a_pod_that_may_complete_does() {
        assert_eq!(get_run_duration("Always", json!(["sleep", "5"])), None);
        assert_eq!(get_run_duration("Never", json!(["sleep", "infinity"])), None);
        assert_eq!(get_run_duration("Never", json!(["sh", "-c", "sleep 5"])), Some(Duration::from_secs(5)));
        assert_eq!(get_run_duration("OnFailure", json!(["nvidia-smi"])), Some(DEFAULT_RUN_DURATION));
    }
}
