//! The data that every plan reads for every node, stored contiguously for a block of nodes. On a large cluster,
//! planning time is dominated by cache misses.

use std::sync::Arc;

use berth_api::{labels, node::NodeGroup};
use compact_str::CompactString;
use itertools::Itertools;
use smallvec::SmallVec;

use crate::{
    NodeInfo, NodeState, Usage,
    binpacking::ResourceVector,
    node::{AntiAffinityFilter, BloomQuery, PodKeyFilter},
    selector::{Label, Labelled},
};

#[derive(Debug)]
pub(crate) struct BlockSummary {
    pub usage: Usage,
    pub zone_node_counts: SmallVec<ZoneNodeCount, 4>,
    /// The element-wise maximum of `available_by_node`.
    max_available: ResourceVector,
    /// These three have an entry for each node.
    available_by_node: Vec<ResourceVector>,
    pod_keys: Vec<PodKeyFilter>,
    anti_affinity_keys: Vec<AntiAffinityFilter>,
}

/// The number of nodes of one node group in one zone.
#[derive(Debug)]
pub(crate) struct ZoneNodeCount {
    pub node_group: Option<NodeGroup>,
    pub zone: Option<CompactString>,
    pub nodes: u32,
}

impl Labelled for ZoneNodeCount {
    fn get_label(&self, key: &str) -> Label<'_> {
        if key == labels::ZONE { self.zone.as_deref().map_or(Label::Absent, Label::Is) } else { Label::Unresolved }
    }
}

impl BlockSummary {
    pub fn from_nodes(nodes: &[Arc<NodeInfo>]) -> Self {
        let mut zone_node_counts = SmallVec::<ZoneNodeCount, 4>::new();
        for node in nodes {
            match zone_node_counts
                .iter_mut()
                .find(|it| it.zone.as_deref() == node.zone() && it.node_group == node.node_group)
            {
                Some(zone_count) => zone_count.nodes += 1,
                None => zone_node_counts.push(ZoneNodeCount {
                    node_group: node.node_group.clone(),
                    zone: node.zone().map(Into::into),
                    nodes: 1,
                }),
            }
        }
        // An initializing node's available resources depend on the DaemonSets, so its bound is the maximum.
        let get_available = |node: &Arc<NodeInfo>| {
            if node.state == NodeState::Initializing { ResourceVector::MAX } else { node.compute_available(&[]) }
        };
        let available_by_node = nodes.iter().map(get_available).collect_vec();
        Self {
            usage: nodes.iter().map(|node| node.usage).sum(),
            zone_node_counts,
            max_available: available_by_node
                .iter()
                .fold(ResourceVector::default(), |max, available| max.zip_with(*available, u64::max)),
            available_by_node,
            pod_keys: nodes.iter().map(|node| node.bloom_filters.pod_keys).collect(),
            anti_affinity_keys: nodes.iter().map(|node| node.bloom_filters.anti_affinity_keys).collect(),
        }
    }

    /// Returns the offsets of the initializing nodes.
    pub fn list_initializing(&self) -> impl Iterator<Item = usize> {
        let available_by_node =
            if self.max_available == ResourceVector::MAX { &self.available_by_node[..] } else { &[] };
        available_by_node.iter().positions(|available| *available == ResourceVector::MAX)
    }

    /// Returns a predicate on a node's offset, which is false only if `requests` cannot fit on that node.
    pub fn build_fit_filter<'a>(&'a self, requests: &'a ResourceVector) -> impl Fn(usize) -> bool {
        let may_fit_any = self.max_available.fits(requests);
        move |offset| may_fit_any && self.available_by_node[offset].fits(requests)
    }

    /// Whether a pod on the node at `offset` may have a key of `query`.
    pub fn may_contain(&self, offset: usize, query: &BloomQuery) -> bool {
        self.pod_keys[offset].may_contain(query)
    }

    /// Returns the offsets of the nodes with a pod whose anti-affinity may match a key of `query`.
    pub fn find_anti_affinity_nodes<'a>(&'a self, query: &'a BloomQuery) -> impl Iterator<Item = usize> {
        self.anti_affinity_keys.iter().positions(|anti_affinity_keys| {
            *anti_affinity_keys != AntiAffinityFilter::default() && anti_affinity_keys.may_contain(query)
        })
    }
}
