//! What happened to each instance and pod in a simulation.

use std::{ops::Range, sync::Arc};

use berth_api::{
    node::{CapacityType, Labels},
    price::Price,
    resources::Resources,
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;

use crate::trace::ObjectKey;

#[derive(Debug, Default, PartialEq)]
pub struct History {
    /// The measurement window. The records also cover the time before it.
    pub window: Range<Timestamp>,
    /// When the last wait for all replicas to run succeeded.
    pub all_running_time: Option<Timestamp>,
    /// The instances that berth launched, in order.
    pub instances: Vec<InstanceRecord>,
    /// In order of creation.
    pub pods: Vec<PodRecord>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct InstanceRecord {
    pub instance_type: String,
    pub zone: String,
    pub capacity_type: CapacityType,
    /// The labels of its launch request.
    pub labels: Labels,
    pub price: Price,
    pub allocatable: Resources,
    /// It is billed from `launch_time` to `termination_time`.
    pub launch_time: Timestamp,
    pub termination_time: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PodRecord {
    /// The pod after admission, without a name or a status. Equivalent replicas share one.
    pub prototype: Arc<Pod>,
    pub workload: Arc<ObjectKey>,
    pub is_daemon: bool,
    /// Whether its controller created it in place of a pod that berth had evicted or surged.
    pub is_replacement: bool,
    /// An index into [`History::instances`]. `None` unless it was bound to the node of one.
    pub instance_index: Option<usize>,
    pub creation_time: Timestamp,
    pub binding_time: Option<Timestamp>,
    /// When its phase became `Running`.
    pub start_time: Option<Timestamp>,
    pub eviction_time: Option<Timestamp>,
    /// When it finished or was removed, and so released its resources.
    pub end_time: Option<Timestamp>,
}
