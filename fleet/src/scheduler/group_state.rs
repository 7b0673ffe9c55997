//! The state of one group while it is scheduled, and the placement that is proposed for it.

use berth_api::fleet::{GroupPlacement, TargetCluster};
use jiff::Timestamp;

use super::{
    cluster_simulation::FitResult,
    index::{ClusterIndex, GroupIndex},
    result::{FilterReason, ScheduleStatus},
};
use crate::model::ObjectGroup;

pub struct GroupState<'a> {
    pub index: GroupIndex,
    pub group: &'a ObjectGroup,
    pub current: &'a GroupPlacement,
    pub is_relocating: bool,
    /// `None` if the group has no active reservation.
    pub reserved_until: Option<Timestamp>,
    pub filter_reasons: Vec<(String, FilterReason)>,
    /// Whether each cluster has rejected the group and not changed since. Empty if none is known to have.
    pub known_rejections: Vec<bool>,
}

impl GroupState<'_> {
    pub fn is_pinned(&self) -> bool {
        self.group.constraints.is_pinned()
    }

    pub fn is_pinned_by_volumes(&self) -> bool {
        self.group.has_volumes() && !self.is_pinned() && !self.current.targets.is_empty()
    }
}

/// The part of a group that one cluster is to run.
pub struct ClusterAssignment {
    pub cluster: ClusterIndex,
    pub domain: Option<String>,
    /// One count for each of the group's workloads.
    pub replica_counts: Vec<u32>,
    pub outcome: AssignmentOutcome,
}

pub enum AssignmentOutcome {
    /// It needs no additional capacity.
    Unchanged,
    Fitted(FitResult),
    /// It keeps the cluster although capacity is insufficient or unknown.
    Retained(ScheduleStatus),
}

pub struct ProposedPlacement {
    pub assignments: Vec<ClusterAssignment>,
    /// Whether the clusters share the replicas, rather than each running all of them.
    pub is_divided: bool,
    pub status: ScheduleStatus,
}

impl ProposedPlacement {
    pub fn from_single_cluster(cluster: ClusterIndex, replica_counts: Vec<u32>, outcome: AssignmentOutcome) -> Self {
        let assignments = vec![ClusterAssignment { cluster, domain: None, replica_counts, outcome }];
        Self { assignments, is_divided: false, status: ScheduleStatus::Placed }
    }

    pub fn from_split(assignments: Vec<ClusterAssignment>) -> Self {
        Self { assignments, is_divided: true, status: ScheduleStatus::Split }
    }
}

/// A new placement, or the reason that the group keeps its current one.
pub type ProposalResult = Result<ProposedPlacement, ScheduleStatus>;

/// Returns the replica count that `target` records for each workload of `group`.
pub fn list_assigned_replicas(group: &ObjectGroup, target: Option<&TargetCluster>) -> Vec<u32> {
    let workloads = group.workloads.iter();
    workloads.map(|workload| target.map_or(0, |target| target.get_replicas(&workload.id))).collect()
}
