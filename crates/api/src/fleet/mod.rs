//! The hub's custom resources, which are Nova's but for WorkloadRule.

mod cluster;
mod group;
pub mod labels;
mod policy;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;

pub use self::{cluster::*, group::*, policy::*};
use crate::workload_rule::WorkloadRule;

pub fn list_crds() -> [CustomResourceDefinition; 4] {
    [SchedulePolicy::crd(), ScheduleGroup::crd(), Cluster::crd(), WorkloadRule::crd()]
}
