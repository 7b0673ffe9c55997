//! A trace: what users did to a cluster, and when.

mod document;
mod manifest;
mod reader;
pub(crate) mod record;
mod recording;
mod selection;
#[cfg(test)]
pub(crate) mod tests;

use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::{
    apps::v1::DeploymentStrategy,
    core::v1::{Node, PodTemplateSpec},
    policy::v1::PodDisruptionBudget,
};

pub(crate) use self::reader::{runs_to_completion, to_count};
pub use self::{
    manifest::ManifestSeed,
    reader::{MAX_TRACE_BYTES, Seconds, TraceError, read_trace},
    record::NodeOffering,
    selection::Selection,
};

#[derive(Clone, Debug, Default)]
pub struct Trace {
    pub name: String,
    /// The time of the virtual clock at the first step.
    pub start_time: Timestamp,
    /// In order of time. The replay ends at [`Operation::End`], or else at the last step.
    pub steps: Vec<Step>,
    /// The nodes that the cluster really had. They are not replayed.
    pub recorded_nodes: Vec<RecordedNode>,
    /// The instance type on which each workload with GPUs really ran.
    pub gpu_instance_types: BTreeMap<ObjectKey, String>,
}

/// Offsets count from the start of the measurement window.
#[derive(Clone, Debug, PartialEq)]
pub struct RecordedNode {
    pub offering: NodeOffering,
    pub registration_offset: Duration,
    pub deletion_offset: Option<Duration>,
}

#[derive(Clone, Debug)]
pub struct Step {
    /// From the start of the trace.
    pub offset: Duration,
    pub operation: Operation,
}

/// An operation on an object that does not exist has no effect.
#[derive(Clone, Debug)]
pub enum Operation {
    /// Creates the workload or updates it. A changed template is rolled out.
    Apply(Box<Workload>),
    Scale(ObjectKey, u32),
    /// Rolls out a new revision of the same template.
    Rollout(ObjectKey),
    /// Deletes the workload and its pods.
    Delete(ObjectKey),
    ApplyBudget(Box<PodDisruptionBudget>),
    DeleteBudget(ObjectKey),
    /// Adds a Ready node that berth does not manage.
    AddNode(Box<Node>),
    /// Waits at most this long for all replicas to run. An overrun of the next step delays all later steps equally.
    WaitUntilRunning(Duration),
    /// Starts the measurement window, which otherwise starts with the trace.
    StartMeasurement,
    End,
}

/// Workloads of all kinds share one set of keys.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectKey {
    pub namespace: String,
    pub name: String,
}

impl ObjectKey {
    /// The name of any `kind` but a Deployment or a Pod gets the kind as a suffix, since names are unique only in one kind.
    pub(crate) fn from_kind(kind: &str, namespace: Option<&str>, name: &str) -> Self {
        let name =
            if matches!(kind, "Deployment" | "Pod") { name.into() } else { format!("{name}.{}", kind.to_lowercase()) };
        Self { namespace: namespace.unwrap_or("default").into(), name }
    }
}

impl fmt::Display for ObjectKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Workload {
    pub key: ObjectKey,
    pub controller: Controller,
    /// A Job's parallelism. A DaemonSet ignores it.
    pub replicas: u32,
    /// Before admission, but with `priority` and `overhead` resolved.
    pub template: Arc<PodTemplateSpec>,
    pub behavior: PodBehavior,
    /// The zones of its existing volumes, by the ordinal of a StatefulSet's pod. The pods of any other controller share
    /// volume 0.
    pub volume_zones: BTreeMap<u32, String>,
}

impl Workload {
    pub fn new(key: ObjectKey, controller: Controller, replicas: u32, template: Arc<PodTemplateSpec>) -> Self {
        Self { key, controller, replicas, template, behavior: PodBehavior::default(), volume_zones: BTreeMap::new() }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Controller {
    Deployment {
        strategy: DeploymentStrategy,
        min_ready: Duration,
    },
    /// With `has_volume`, each replica has a zonal volume, provisioned where it first runs.
    StatefulSet {
        is_parallel: bool,
        has_volume: bool,
    },
    DaemonSet,
    Job {
        completions: u32,
    },
    /// The controller of a custom resource that keeps `replicas` pods.
    Operator {
        has_scale_subresource: bool,
    },
    /// The controller of a custom resource that creates each pod once.
    Workflow,
    /// Bare pods.
    None,
}

/// What the containers of a pod do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PodBehavior {
    /// From the pod's start until it is Ready.
    pub startup_duration: Duration,
    /// From its start until it succeeds. `None` if it runs until it is deleted.
    pub run_duration: Option<Duration>,
    /// From its deletion until it has stopped. The grace period cuts that short.
    pub shutdown_duration: Duration,
}
