//! The result of scheduling a group, and its explanation for the user.

use std::sync::{Arc, OnceLock};

use berth_api::fleet::GroupPlacement;
use berth_scheduling::{PodInfo, UnschedulableReason};
use itertools::Itertools;
use strum::{EnumIter, IntoStaticStr};

/// Its static string is the reason of the group's `Scheduled` condition, and a metric label.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error, IntoStaticStr, EnumIter)]
pub enum ScheduleStatus {
    #[error("the group is placed")]
    Placed,
    #[error("the group fits on no single cluster, so its replicas are split")]
    Split,
    #[error("the group is propagated, but is not known to fit")]
    Unverified,
    #[error("some topology domains have no copy of the group")]
    Partial,
    #[error("no cluster is available for the group")]
    Waiting,
    #[error("the group exceeds its cluster's capacity during a reservation, so the update is deferred")]
    Reserved,
    #[error("the group exceeds its cluster's capacity, and is not relocated")]
    #[strum(serialize = "Outgrown")]
    InsufficientCapacity,
    #[error("the placement violates the group's constraints, and no other cluster is available")]
    #[strum(serialize = "Misplaced")]
    ConstraintsViolated,
    #[error("the group needs rescheduling, but a group with persistent volumes is never relocated automatically")]
    HasVolumes,
    #[error("the group's cluster is unreachable, and keeps its replicas")]
    #[strum(serialize = "OutOfContact")]
    Unreachable,
    #[error("the group is invalid, and its placement is unchanged")]
    Invalid,
}

impl ScheduleStatus {
    /// Whether the current manifests are applied to the target clusters.
    pub fn allows_propagation(self) -> bool {
        !matches!(self, Self::Waiting | Self::Reserved | Self::Invalid)
    }

    /// Whether the targets satisfy the group completely, so that other copies may be deleted once theirs are ready.
    pub fn is_complete(self) -> bool {
        self.allows_propagation() && self != Self::Partial
    }
}

/// The reason that a cluster was rejected for a group.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FilterReason {
    #[error("not selected by the group's policy or annotation")]
    NotSelected,
    #[error("the cluster is leaving the fleet")]
    Leaving,
    #[error("the cluster is unreachable")]
    Unreachable,
    #[error("the cluster has joined only for some namespaces, and the group has objects outside them")]
    OutsideNamespaces,
    /// By a LimitRange or a ResourceQuota.
    #[error("{0}")]
    Rejected(Arc<str>),
    #[error("no WorkloadRule describes the pods that it may run")]
    NoRule,
    #[error("no selected member has this name or domain")]
    NotFound,
    #[error("insufficient capacity for the pods of [{}], and the cluster runs no berth to add nodes", .0.requests)]
    NoAutoscaler(Arc<PodInfo>),
    #[error("insufficient capacity for the pods of [{}], and they are not opted in to berth", .0.requests)]
    NotOptedIn(Arc<PodInfo>),
    #[error("insufficient capacity for the pods of [{}], and berth cannot add a node: {}", .0.requests, .1)]
    CannotScaleUp(Arc<PodInfo>, Arc<UnschedulableReason>),
}

/// The reasons for a result, by the name of a cluster, domain or object. They are formatted at most once.
#[derive(Debug, Default)]
pub struct FilterReasons {
    pub(super) by_name: Vec<(String, FilterReason)>,
    text: OnceLock<String>,
}

impl FilterReasons {
    /// Keeps the first reason for each name.
    pub(super) fn new(mut by_name: Vec<(String, FilterReason)>) -> Self {
        by_name.sort_by(|(a, _), (b, _)| a.cmp(b));
        by_name.dedup_by(|(a, _), (b, _)| a == b);
        Self { by_name, text: OnceLock::new() }
    }
}

#[derive(Clone, Debug)]
pub struct ScheduleResult {
    pub placement: GroupPlacement,
    pub status: ScheduleStatus,
    /// Empty if the group was scheduled as requested.
    pub filter_reasons: Arc<FilterReasons>,
}

impl ScheduleResult {
    /// Returns the message of the `Scheduled` condition, with the first filter reason of each cluster.
    pub fn format_message(&self) -> String {
        let clusters = self.placement.targets.iter().map(|target| &target.cluster).join(", ");
        let targets = if clusters.is_empty() { clusters } else { format!(" ({clusters})") };
        let FilterReasons { by_name, text } = &*self.filter_reasons;
        let reasons = text.get_or_init(|| by_name.iter().map(|(name, reason)| format!("; {name}: {reason}")).join(""));
        format!("{}{targets}{reasons}", self.status)
    }
}
