//! The inputs of scheduling, for a group and for one cluster.

use std::{cmp::Reverse, sync::Arc};

use berth_api::fleet::GroupPlacement;
use berth_cloudprovider::published_catalog::PublishedCatalog;
use berth_scheduling::{ResourceVector, is_opted_in};

use super::index::GroupIndex;
use crate::model::{GroupWorkload, ObjectGroup, PodDescription};

pub struct ScheduleRequest<'a> {
    pub group: &'a ObjectGroup,
    pub current: &'a GroupPlacement,
    /// Whether a previous cluster that is not in an outage still has copies of the group's objects.
    pub is_relocating: bool,
}

/// The pods of one workload that need capacity on a cluster.
#[derive(Clone)]
pub struct ReplicaRequest<'a> {
    pub workload: &'a GroupWorkload,
    /// That of `workload`, with the defaults of the cluster's LimitRanges once the request is admitted.
    pub pod: Arc<PodDescription>,
    pub count: u32,
    /// Whether they replace all the pods that the workload has on the cluster.
    pub replaces_existing: bool,
    pub pod_requests: ResourceVector,
}

impl<'a> ReplicaRequest<'a> {
    pub fn new(workload: &'a GroupWorkload, count: u32, replaces_existing: bool) -> Self {
        let pod = workload.template.pod.clone();
        Self { workload, count, replaces_existing, pod_requests: pod.pod_info.get_request_vector(), pod }
    }

    pub fn with_pod(&self, pod: Arc<PodDescription>) -> Self {
        Self { pod_requests: pod.pod_info.get_request_vector(), pod, ..*self }
    }

    pub fn get_total_requests(&self) -> ResourceVector {
        self.pod_requests * self.count
    }

    /// Whether the autoscaler that published `published_catalog` would launch nodes for these pods.
    pub fn is_opted_in(&self, published_catalog: Option<&PublishedCatalog>) -> bool {
        published_catalog.is_some_and(|published| is_opted_in(&self.pod.metadata, &published.settings))
    }
}

/// All the replicas that one group needs on one cluster.
#[derive(Clone)]
pub struct PlacementRequest<'a> {
    pub group: GroupIndex,
    /// In descending order of pod size, as the node scheduler processes them.
    pub replicas: Vec<ReplicaRequest<'a>>,
}

impl<'a> PlacementRequest<'a> {
    pub fn new(group: GroupIndex, mut replicas: Vec<ReplicaRequest<'a>>) -> Self {
        replicas.sort_by_key(|request| Reverse(request.pod.pod_info.get_size_key()));
        Self { group, replicas }
    }
}
