//! The lines of a recording, as `berth record` writes them. Users store these, so a change needs a new `VERSION`.

use std::time::Duration;

use berth_api::node::CapacityType;
use jiff::Timestamp;
use k8s_openapi::api::{
    apps::v1::{DeploymentSpec, DeploymentStrategy, StatefulSetSpec},
    core::v1::PodTemplateSpec,
    policy::v1::PodDisruptionBudgetSpec,
};
use serde::{Deserialize, Serialize};

use super::{Controller, Seconds};

pub const FORMAT: &str = "berth-recording";
pub const VERSION: u32 = 1;
/// The longest time without a line while the recorder is running and connected.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(30);

/// The first line.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Header {
    pub format: String,
    pub version: u32,
    pub start_time: Timestamp,
}

/// Every other line.
#[derive(Serialize, Deserialize)]
pub struct Line {
    /// From `Header::start_time`.
    pub at: Seconds,
    #[serde(flatten)]
    pub record: Record,
}

/// `workload` and `budget` are `namespace/name`.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Record {
    Template {
        id: u32,
        pod: Box<PodTemplateSpec>,
    },
    Apply(WorkloadRecord),
    Scale {
        workload: String,
        replicas: u32,
    },
    Rollout {
        workload: String,
    },
    Observe {
        workload: String,
        #[serde(flatten)]
        observation: Observation,
    },
    /// The only pod of `workload` has ended, `run_seconds` after it was bound.
    Finish {
        workload: String,
        run_seconds: Seconds,
    },
    Delete {
        workload: String,
    },
    ApplyBudget {
        budget: String,
        spec: PodDisruptionBudgetSpec,
    },
    DeleteBudget {
        budget: String,
    },
    ApplyNode {
        node: String,
        #[serde(flatten)]
        offering: NodeOffering,
    },
    DeleteNode {
        node: String,
    },
    /// The lines before it describe the cluster at the start.
    Synced,
    Heartbeat,
    End,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorkloadRecord {
    pub workload: String,
    pub controller: ControllerRecord,
    pub replicas: u32,
    /// The `id` of an earlier [`Record::Template`].
    pub template: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all_fields = "camelCase")]
pub enum ControllerRecord {
    Deployment {
        strategy: DeploymentStrategy,
        min_ready_seconds: Seconds,
    },
    StatefulSet {
        parallel: bool,
        volume_claims: bool,
    },
    DaemonSet,
    /// One pod of a Job.
    Job,
    Operator {
        scalable: bool,
    },
    /// One pod of another owner, which runs to completion.
    Workflow,
    Pod,
}

impl From<&DeploymentSpec> for ControllerRecord {
    fn from(spec: &DeploymentSpec) -> Self {
        let strategy = spec.strategy.clone().unwrap_or_default();
        Self::Deployment { strategy, min_ready_seconds: Seconds::from_field(spec.min_ready_seconds) }
    }
}

impl From<&StatefulSetSpec> for ControllerRecord {
    fn from(spec: &StatefulSetSpec) -> Self {
        Self::StatefulSet {
            parallel: spec.pod_management_policy.as_deref() == Some("Parallel"),
            volume_claims: spec.volume_claim_templates.as_ref().is_some_and(|claims| !claims.is_empty()),
        }
    }
}

impl From<ControllerRecord> for Controller {
    fn from(record: ControllerRecord) -> Self {
        match record {
            ControllerRecord::Deployment { strategy, min_ready_seconds } => {
                Self::Deployment { strategy, min_ready: min_ready_seconds.0 }
            }
            ControllerRecord::StatefulSet { parallel, volume_claims } => {
                Self::StatefulSet { is_parallel: parallel, has_volume: volume_claims }
            }
            ControllerRecord::DaemonSet => Self::DaemonSet,
            ControllerRecord::Job => Self::Job { completions: 1 },
            ControllerRecord::Operator { scalable } => Self::Operator { has_scale_subresource: scalable },
            ControllerRecord::Workflow => Self::Workflow,
            ControllerRecord::Pod => Self::None,
        }
    }
}

/// What is known of a workload only once its pods run. It holds from the workload's last [`Record::Apply`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Observation {
    /// From a pod's start until it is Ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub startup_seconds: Option<Seconds>,
    /// The instance type on which a pod with GPUs has run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_instance_type: Option<String>,
    /// Each ordinal of a StatefulSet with the zone of its volume. Other workloads have at most ordinal 0.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub volume_zones: Vec<(u32, String)>,
}

/// What determines the price of a node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeOffering {
    pub instance_type: Option<String>,
    pub zone: Option<String>,
    pub capacity_type: CapacityType,
}
