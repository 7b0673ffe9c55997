//! Typed indices, valid within one scheduling cycle.

/// An index into the cycle's members.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClusterIndex(pub usize);

/// An index into the cycle's requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GroupIndex(pub usize);
