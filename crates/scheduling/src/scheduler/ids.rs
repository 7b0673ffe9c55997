//! The scheduler's index types. An id is valid only within the simulation that created it.

use crate::{
    binpacking::CounterId,
    typed_index::{TypedIndex, define_ids},
};

define_ids! {
    /// A class of equivalent pods. Equal to the index of its pod batch in the input.
    PodClassId;
    NodeGroupId;
    /// A pool with a value for each of its custom labels.
    VariantId;
    PoolShapeId;
    /// The catalog of the settings, or that of a node class.
    CatalogId;
    /// An index into a catalog's instance types.
    InstanceTypeId;
    /// The offerings of one catalog are numbered consecutively, in ascending order of price.
    OfferingId;
    /// A combination of zone, capacity type and architecture for a new node.
    LaunchDomainId;
    /// A distinct set of offering requirements, and the offerings that are compatible with it.
    RequirementsId;
    /// An index into the snapshot's DaemonSets.
    DaemonSetId;
    /// A distinct list of the DaemonSets that run on a node.
    DaemonSetListId;
    SimulatedNodeId;
    TopologyGroupId;
    NodeFilterId;
    /// A topology domain: a node, a label value or the cluster, according to the scope of its topology group.
    DomainId;
}

impl CatalogId {
    pub const DEFAULT: Self = Self(0);
}

impl DomainId {
    /// The only domain of a cluster-scoped topology group.
    pub const CLUSTER: Self = Self(0);
}

/// In a node-scoped topology group, each node is a domain.
impl From<SimulatedNodeId> for DomainId {
    fn from(node: SimulatedNodeId) -> Self {
        Self(node.0)
    }
}

/// In bin packing, each node-scoped topology group is a counter.
impl From<TopologyGroupId> for CounterId {
    fn from(group: TopologyGroupId) -> Self {
        Self::from_index(group.0)
    }
}

impl From<CounterId> for TopologyGroupId {
    fn from(counter: CounterId) -> Self {
        Self(counter.to_index())
    }
}
