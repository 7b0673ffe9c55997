//! The fleet's labels and annotations. Users store these, so none may change.

/// Annotation that pins an object to a cluster.
pub const PINNED_CLUSTER: &str = "nova.elotl.co/cluster";
/// Annotation that spreads an object: `a,b` or `a,b::Duplicate`.
pub const SPREAD_ONTO: &str = "nova.elotl.co/spread-onto";
/// Label of an object or a group that is placed on a single cluster.
pub const TARGET_CLUSTER: &str = "nova.elotl.co/target-cluster";
/// Label of a group.
pub const MATCHING_POLICY: &str = "nova.elotl.co/matching-policy";
/// With `provider`, `region`, `zone`, `version` or `novacreated`, a label of a Cluster.
pub const CLUSTER_PREFIX: &str = "nova.elotl.co/cluster.";
/// Label of a Cluster.
pub const CLUSTER_NAME: &str = crate::labels::NAMESPACE_NAME;
/// Annotation of a Cluster that is being drained of its groups.
pub const LEAVING: &str = crate::labels::DISRUPTION_TAINT;

/// Label of a copy on a member: the UID of the hub's `kube-system`.
pub const HUB_ID: &str = "berth.dev/hub";
/// Annotation of a copy: its own kind and name. Controllers copy labels to the objects that they create,
/// so `HUB_ID` alone does not prove ownership.
pub const COPY_OF: &str = "berth.dev/copy-of";
/// Annotation of a copy: the UID of the object on the hub.
pub const SOURCE_UID: &str = "berth.dev/source-uid";
/// Annotation of a copy: a hash of its source manifest and overrides.
pub const REVISION: &str = "berth.dev/revision";
/// Annotation by which a member's administrator lets the hub adopt an existing object.
pub const ADOPT: &str = "berth.dev/adopt";
/// Finalizer of a claim or a volume on the hub, so that its copies are deleted only after an observed deletion.
pub const DATA_FINALIZER: &str = "berth.dev/data";
/// Label of an opted-in pod that may use any node, and so gets no node selector for berth's nodes.
pub const ANY_NODE: &str = "berth.dev/any-node";
/// Label that the hub gives pod templates, which opts them in to berth on the members.
pub const OPT_IN: &str = "elotl-luna";
/// Label of the ConfigMap that contains a scaler's published catalog: the name of its Lease.
pub const OFFER: &str = "berth.dev/offer";
