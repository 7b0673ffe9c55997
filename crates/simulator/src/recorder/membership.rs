//! Assigns a pod to a recorded workload.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use berth_api::labels;
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::ResourceExt;

use super::allowlist::{CONTROLLER_REVISION_LABEL, copy_spec};
use crate::trace::{ObjectKey, record::ControllerRecord, runs_to_completion};

pub struct Membership {
    pub workload: ObjectKey,
    /// `None` if the workload is an object that the recorder watches.
    pub controller: Option<ControllerRecord>,
    /// Equal for the pods of one template.
    pub revision: String,
    /// Zero unless the pod is a StatefulSet's.
    pub ordinal: u32,
}

/// Whether `pod` is part of the cluster's demand. A mirror pod belongs to its node, and a surged one has a replacement.
pub fn is_recorded(pod: &Pod, spec: &PodSpec) -> bool {
    let has_finished = matches!(pod.status.as_ref().and_then(|it| it.phase.as_deref()), Some("Succeeded" | "Failed"));
    let is_gated = spec.scheduling_gates.iter().flatten().any(|gate| !gate.name.starts_with("berth.dev/"));
    let is_excluded =
        [labels::MIRROR_POD, labels::SURGE_ANNOTATION].iter().any(|key| pod.annotations().contains_key(*key));
    !has_finished && !is_gated && !is_excluded && pod.metadata.deletion_timestamp.is_none()
}

pub fn list_claim_names(spec: &PodSpec) -> impl Iterator<Item = &String> {
    spec.volumes.iter().flatten().filter_map(|volume| Some(&volume.persistent_volume_claim.as_ref()?.claim_name))
}

pub fn compute_hash(value: &impl serde::Serialize) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(serde_json::to_vec(value).unwrap_or_default())
}

impl Membership {
    pub fn from_pod(pod: &Pod, spec: &PodSpec) -> Self {
        let (namespace, name) = (pod.metadata.namespace.as_deref(), pod.name_any());
        let build = |kind, name: &str, controller, revision: Option<&String>| Self {
            workload: ObjectKey::from_kind(kind, namespace, name),
            controller,
            revision: revision.cloned().unwrap_or_default(),
            ordinal: 0,
        };
        // A later pod may have the same name.
        let build_single = |controller| {
            let unique_name = format!("{name}-{:08x}", compute_hash(&pod.metadata.uid) as u32);
            build("Pod", &unique_name, Some(controller), None)
        };
        let Some(owner) = pod.owner_references().iter().find(|owner| owner.controller == Some(true)) else {
            return build_single(ControllerRecord::Pod);
        };
        let (template_hash, revision) =
            (pod.labels().get(labels::TEMPLATE_HASH), pod.labels().get(CONTROLLER_REVISION_LABEL));
        let deployment = template_hash.and_then(|hash| owner.name.strip_suffix(hash.as_str())?.strip_suffix('-'));
        match (owner.api_version.as_str(), owner.kind.as_str(), deployment) {
            ("apps/v1", "ReplicaSet", Some(deployment)) => build("Deployment", deployment, None, template_hash),
            ("apps/v1", "DaemonSet", _) => build("DaemonSet", &owner.name, None, revision),
            ("apps/v1", "StatefulSet", _) => {
                let ordinal = name.rsplit('-').next().and_then(|ordinal| ordinal.parse().ok()).unwrap_or(0);
                Self { ordinal, ..build("StatefulSet", &owner.name, None, revision) }
            }
            ("batch/v1", "Job", _) => build_single(ControllerRecord::Job),
            _ if runs_to_completion(spec) => build_single(ControllerRecord::Workflow),
            (_, kind, _) => {
                // An unknown owner's pods may differ, so each spec is a workload of its own.
                let hash = compute_hash(&(copy_spec(spec), Vec::from_iter(list_claim_names(spec))));
                let scalable = matches!(kind, "ReplicaSet" | "ReplicationController");
                build(
                    kind,
                    &format!("{}-{:08x}", owner.name, hash as u32),
                    Some(ControllerRecord::Operator { scalable }),
                    None,
                )
            }
        }
    }
}
