//! What the readers of both formats share: errors, limits and the detection of the format.

use std::time::Duration;

use berth_api::resources::Resources;
use berth_scheduling::PodInfo;
use k8s_openapi::api::core::v1::{PodSpec, PodTemplateSpec};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use serde_json::error::Category;

use super::{Controller, ObjectKey, Operation, Step, Trace, document, recording};

pub const MAX_TRACE_BYTES: u64 = 1 << 30;
const MAX_DURATION: Duration = Duration::from_secs(366 * 86_400);
/// The pods that Kubernetes supports in one cluster.
const MAX_PODS: u64 = 150_000;

const RUST_TYPE_NAMES: [(&str, &str); 3] = [
    ("expected f64", "expected a number"),
    ("expected i32", "expected a whole number"),
    ("expected u32", "expected a whole number that is not negative"),
];

/// A mistake in a trace or, as a warning, a part that is missing from it.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{line}: {message}")]
pub struct TraceError {
    pub line: usize,
    pub message: String,
}

impl TraceError {
    /// `first_line` is the line on which the text that failed to parse starts.
    pub(super) fn from_json(error: &serde_json::Error, first_line: usize) -> Self {
        let text = error.to_string();
        let cause = text.rsplit_once(" at line ").filter(|_| error.line() > 0).map_or(&*text, |(cause, _)| cause);
        let message = match error.classify() {
            Category::Eof => format!("the JSON is truncated at column {}", error.column()),
            Category::Syntax => format!("invalid JSON at column {}: {cause}", error.column()),
            _ => RUST_TYPE_NAMES.iter().fold(cause.to_owned(), |text, (name, words)| text.replace(name, words)),
        };
        Self { line: first_line + error.line().saturating_sub(1), message }
    }
}

/// Reads a recording or a JSON document of steps. Returns the trace and the warnings.
pub fn read_trace(text: &str) -> Result<(Trace, Vec<TraceError>), TraceError> {
    #[derive(Deserialize)]
    struct FormatProbe {
        #[expect(dead_code, reason = "only its presence matters")]
        format: String,
    }
    let is_header = |text| FormatProbe::deserialize(&mut serde_json::Deserializer::from_str(text)).is_ok();
    let content = text.trim_start();
    let first_line = content.lines().next().unwrap_or_default();
    let message = if content.is_empty() {
        "the trace is empty"
    } else if content.starts_with('[') {
        "expected a recording or an object with \"steps\", found a list"
    } else if serde_json::from_str::<FormatProbe>(first_line).is_ok() {
        return recording::read_recording(text);
    } else if is_header(content) {
        "a recording must have one JSON object on each line, with LF or CRLF between them"
    } else {
        return Ok((document::read_document(text)?, Vec::new()));
    };
    Err(TraceError { line: 1, message: message.into() })
}

/// A duration, written as a number of seconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "f64", into = "f64")]
pub struct Seconds(pub Duration);

impl Seconds {
    /// For a field of a Kubernetes object, in which an absent or negative `count` means zero.
    pub fn from_field(count: Option<i32>) -> Self {
        Self(Duration::from_secs(to_count(count, 0).into()).min(MAX_DURATION))
    }
}

impl TryFrom<f64> for Seconds {
    type Error = String;

    fn try_from(seconds: f64) -> Result<Self, String> {
        let duration = Duration::try_from_secs_f64(seconds).ok().filter(|duration| *duration <= MAX_DURATION);
        duration.map(Self).ok_or_else(|| format!("{seconds:?} is not a number of seconds from 0 to 366 days"))
    }
}

impl From<Seconds> for f64 {
    fn from(seconds: Seconds) -> Self {
        seconds.0.as_millis() as f64 / 1000.0
    }
}

/// Converts an optional count of a Kubernetes object.
pub fn to_count(count: Option<i32>, default: u32) -> u32 {
    count.map_or(default, |count| count.try_into().unwrap_or(0))
}

pub(super) fn validate_template(template: &PodTemplateSpec) -> Result<(), String> {
    let spec = template.spec.as_ref().filter(|spec| !spec.containers.is_empty());
    let spec = spec.ok_or("the pod template has no containers")?;
    let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
    for resources in containers.filter_map(|container| container.resources.as_ref()).chain(&spec.resources) {
        for list in [&resources.requests, &resources.limits] {
            Resources::parse(list.as_ref()).map_err(|error| error.to_string())?;
        }
    }
    PodInfo::new(&template.metadata.clone().unwrap_or_default(), spec, None)
        .map(drop)
        .map_err(|error| error.to_string())
}

/// Collects steps, and checks them against the workloads that exist and the limits.
#[derive(Default)]
pub(super) struct StepList {
    pub steps: Vec<Step>,
    /// The index of each existing workload's last `Apply`, and its replicas that count towards `pod_count`.
    workloads: FxHashMap<ObjectKey, (usize, u32)>,
    pod_count: u64,
}

impl StepList {
    pub fn get_apply_index(&self, key: &ObjectKey) -> Result<usize, String> {
        let entry = self.workloads.get(key);
        entry
            .map(|(index, _)| *index)
            .ok_or_else(|| format!("the workload {:?} does not exist at this time", key.to_string()))
    }

    /// A step that is listed after a later one happens immediately after it.
    pub fn push(&mut self, offset: Duration, operation: Operation) -> Result<(), String> {
        let (key, entry) = match &operation {
            Operation::Apply(workload) => {
                let completions =
                    if let Controller::Job { completions } = workload.controller { completions } else { 0 };
                check_pod_count(workload.replicas.max(completions).into())?;
                let finishes = workload.template.spec.as_ref().is_some_and(runs_to_completion);
                (Some(&workload.key), Some((self.steps.len(), if finishes { 0 } else { workload.replicas })))
            }
            Operation::Scale(key, replicas) => (Some(key), Some((self.get_apply_index(key)?, *replicas))),
            Operation::Rollout(key) => self.get_apply_index(key).map(|_| (None, None))?,
            Operation::Delete(key) => self.get_apply_index(key).map(|_| (Some(key), None))?,
            _ => (None, None),
        };
        if let Some(key) = key {
            self.pod_count -= self.workloads.remove(key).map_or(0, |(_, replicas)| replicas.into());
            self.pod_count += entry.map_or(0, |(_, replicas)| replicas.into());
            self.workloads.extend(entry.map(|entry| (key.clone(), entry)));
            check_pod_count(self.pod_count)?;
        }
        let offset = self.steps.last().map_or(offset, |last| offset.max(last.offset));
        self.steps.push(Step { offset, operation });
        Ok(())
    }
}

impl Trace {
    /// Inserts `operations` before the first step. Fails if the trace then exceeds a limit.
    pub fn prepend_operations(&mut self, operations: Vec<Operation>) -> Result<(), String> {
        let inserted = operations.into_iter().map(|operation| Step { offset: Duration::ZERO, operation });
        let mut list = StepList::default();
        inserted.chain(self.steps.drain(..)).try_for_each(|step| list.push(step.offset, step.operation))?;
        self.steps = list.steps;
        Ok(())
    }
}

pub fn runs_to_completion(spec: &PodSpec) -> bool {
    matches!(spec.restart_policy.as_deref(), Some("Never" | "OnFailure"))
}

fn check_pod_count(pod_count: u64) -> Result<(), String> {
    if pod_count > MAX_PODS {
        Err(format!("this asks for {pod_count} pods, and the limit is {MAX_PODS}"))
    } else {
        Ok(())
    }
}
