//! Identifiers of kinds and objects.

use std::{fmt, sync::Arc};

use berth_api::fleet::ObjectRef;
use berth_workload_rules::is_custom_group;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

pub const ELASTIC_WORKLOAD: (&str, &str) = ("autoscaling.alibabacloud.com", "ElasticWorkload");
pub const HORIZONTAL_POD_AUTOSCALER: (&str, &str) = ("autoscaling", "HorizontalPodAutoscaler");
pub const POD_DISRUPTION_BUDGET: (&str, &str) = ("policy", "PodDisruptionBudget");
pub const SCALED_OBJECT: (&str, &str) = ("keda.sh", "ScaledObject");

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GroupKind {
    pub group: Arc<str>,
    pub name: Arc<str>,
}

/// The order in which kinds are applied. They are deleted in reverse order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ApplyPhase {
    /// Deleting one of these cascades to all its objects.
    NamespaceOrCrd,
    /// PersistentVolumeClaims and PersistentVolumes.
    Storage,
    Role,
    /// ConfigMaps, Secrets, Services and the other built-in kinds.
    Configuration,
    Workload,
    /// Custom resources, autoscalers and admission configurations.
    Dependent,
}

impl GroupKind {
    pub fn new(group: &str, name: &str) -> Self {
        Self { group: group.into(), name: name.into() }
    }

    pub fn as_tuple(&self) -> (&str, &str) {
        (&self.group, &self.name)
    }

    pub fn get_apply_phase(&self) -> ApplyPhase {
        match self.as_tuple() {
            ("", "Namespace") | ("apiextensions.k8s.io", "CustomResourceDefinition") => ApplyPhase::NamespaceOrCrd,
            ("", "PersistentVolumeClaim" | "PersistentVolume") => ApplyPhase::Storage,
            ("rbac.authorization.k8s.io", "Role" | "ClusterRole") => ApplyPhase::Role,
            ("", "Pod" | "ReplicationController") | ("apps" | "batch", _) => ApplyPhase::Workload,
            ("autoscaling" | "admissionregistration.k8s.io", _) => ApplyPhase::Dependent,
            (group, _) if !group.contains('.') || group.ends_with(".k8s.io") => ApplyPhase::Configuration,
            _ => ApplyPhase::Dependent,
        }
    }

    pub(crate) fn is_namespace_or_crd(&self) -> bool {
        self.get_apply_phase() == ApplyPhase::NamespaceOrCrd
    }

    /// Whether rules interpret it, rather than berth's own code.
    pub(crate) fn is_custom(&self) -> bool {
        is_custom_group(&self.group) && self.as_tuple() != ELASTIC_WORKLOAD
    }

    pub(crate) fn is_storage(&self) -> bool {
        self.get_apply_phase() == ApplyPhase::Storage
    }

    /// Returns the path of the pod template in a manifest of this kind.
    pub(super) fn get_pod_template_path(&self) -> Option<&'static [&'static str]> {
        match self.as_tuple() {
            ("", "Pod") => Some(&[]),
            ("batch", "CronJob") => Some(&["spec", "jobTemplate", "spec", "template"]),
            ("apps", "Deployment" | "StatefulSet" | "ReplicaSet")
            | ("", "ReplicationController")
            | ("batch", "Job") => Some(&["spec", "template"]),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectKey {
    pub kind: GroupKind,
    /// `None` for a cluster-scoped object.
    pub namespace: Option<Arc<str>>,
    pub name: Arc<str>,
}

impl ObjectKey {
    pub fn new(kind: &GroupKind, metadata: &ObjectMeta) -> Self {
        let namespace = metadata.namespace.as_deref().filter(|namespace| !namespace.is_empty());
        let name = metadata.name.as_deref().unwrap_or_default();
        Self { kind: kind.clone(), namespace: namespace.map(Arc::from), name: name.into() }
    }

    /// Returns the key of the Namespace that contains this object.
    pub(crate) fn get_namespace_key(&self) -> Option<Self> {
        Some(Self { kind: GroupKind::new("", "Namespace"), namespace: None, name: self.namespace.clone()? })
    }

    /// Returns the namespace in its wire form, which is empty for a cluster-scoped object.
    pub(super) fn format_namespace(&self) -> &str {
        self.namespace.as_deref().unwrap_or_default()
    }

    /// Returns `group/kind/namespace/name`, which is unique across API groups. It is stored.
    pub fn format_id(&self) -> String {
        format!("{}/{}/{}/{}", self.kind.group, self.kind.name, self.format_namespace(), self.name)
    }
}

impl From<&ObjectRef> for ObjectKey {
    fn from(ObjectRef { group, kind, namespace, name, .. }: &ObjectRef) -> Self {
        let namespace = (!namespace.is_empty()).then(|| namespace.as_str().into());
        Self { kind: GroupKind::new(group, kind), namespace, name: name.as_str().into() }
    }
}

impl fmt::Display for ObjectKey {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match &self.namespace {
            Some(namespace) => write!(formatter, "{} {namespace}/{}", self.kind.name, self.name),
            None => write!(formatter, "{} {}", self.kind.name, self.name),
        }
    }
}
