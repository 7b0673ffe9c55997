//! One node, existing or candidate, and the index over its pods.

mod attachment_resource;
mod node_info;
mod node_ref;
mod pod_index;

pub use self::node_info::{NodeInfo, NodeState};
pub(crate) use self::{
    attachment_resource::{IN_TREE_EBS, to_attachment_resource},
    node_ref::{CandidateNode, NodeKind, NodeRef},
    pod_index::{AntiAffinityFilter, BloomQuery, InvertedIndex, PodIndexKey, PodKeyFilter},
};
