//! Identifies the replicas of one long-running workload.

use std::hash::{Hash, Hasher};

use berth_api::labels;
use k8s_openapi::{api::core::v1::PodSpec, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use rustc_hash::FxHasher;

/// The labels in which the replicas of one workload differ.
const REPLICA_LABELS: [&str; 4] = [
    labels::TEMPLATE_HASH,
    "controller-revision-hash",
    "statefulset.kubernetes.io/pod-name",
    "apps.kubernetes.io/pod-index",
];

/// A hash of the namespace and the labels that the replicas share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct WorkloadKey(u64);

/// `None` for a pod that has no controller or runs to completion.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ReplicaOf(pub Option<WorkloadKey>);

/// Launches store a hash of `PodInfo`, which must not change.
impl Hash for ReplicaOf {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

impl ReplicaOf {
    /// A pod without a name is a controller's template.
    pub fn from_pod(namespace: &str, meta: &ObjectMeta, spec: &PodSpec) -> Self {
        let has_controller = meta.name.is_none() || meta.owner_references.as_ref().is_some_and(|it| !it.is_empty());
        let is_long_running = !matches!(spec.restart_policy.as_deref(), Some("Never" | "OnFailure"));
        Self((has_controller && is_long_running).then(|| {
            let mut hasher = FxHasher::default();
            namespace.hash(&mut hasher);
            let is_shared = |key: &str| !key.starts_with(labels::PREFIX) && !REPLICA_LABELS.contains(&key);
            meta.labels.iter().flatten().filter(|(key, _)| is_shared(key)).for_each(|label| label.hash(&mut hasher));
            WorkloadKey(hasher.finish())
        }))
    }
}
