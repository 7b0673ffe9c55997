//! The number of pods that a Job runs.

use k8s_openapi::api::batch::v1::{JobSpec, JobStatus};

const TERMINAL_CONDITIONS: [&str; 4] = ["Complete", "Failed", "SuccessCriteriaMet", "FailureTarget"];

/// Returns the number of pods that the Job keeps running from now on.
pub fn get_job_parallelism(spec: &JobSpec, status: &JobStatus) -> i32 {
    let mut conditions = status.conditions.iter().flatten();
    let is_finished = conditions.any(|it| it.status == "True" && TERMINAL_CONDITIONS.contains(&&*it.type_));
    let succeeded_count = status.succeeded.unwrap_or(0);
    if is_finished || is_job_creation_stopped(spec, succeeded_count) {
        0
    } else {
        count_desired_job_pods(spec, succeeded_count)
    }
}

/// Returns `spec.parallelism`, capped at the completions that remain after `succeeded_count`.
pub fn count_desired_job_pods(spec: &JobSpec, succeeded_count: i32) -> i32 {
    let parallelism = spec.parallelism.unwrap_or(1);
    spec.completions.map_or(parallelism, |completions| parallelism.min(completions.saturating_sub(succeeded_count)))
}

/// Whether the Job is suspended, or is a work queue (no `spec.completions`) of which a pod has succeeded.
pub fn is_job_creation_stopped(spec: &JobSpec, succeeded_count: i32) -> bool {
    spec.suspend == Some(true) || (spec.completions.is_none() && succeeded_count > 0)
}
