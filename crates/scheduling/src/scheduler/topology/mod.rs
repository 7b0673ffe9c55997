//! Inter-pod constraints: pod affinity and anti-affinity, topology spread, host ports and shared claims.
//!
//! As in Karpenter, each is a bound on a *topology group*, which counts the pods that match a selector in each domain.
//! [`groups`] derives the groups and constraints from the pods, [`node_filter`] maps nodes to domains, and
//! [`domain_counts`] tracks the counts during the simulation.

mod domain_counts;
mod groups;
mod node_filter;

pub(super) use self::{
    domain_counts::{DomainCounts, NodeLocation},
    groups::{ConstraintKind, Topology, TopologyConstraint, TopologyMembership},
    node_filter::TopologyScope,
};
