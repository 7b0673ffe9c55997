use std::collections::BTreeMap;

use k8s_openapi::{
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
    apimachinery::pkg::apis::meta::v1::{Condition, MicroTime, Time},
};
use kube::{CustomResource, CustomResourceExt, core::ApiResource};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The fields of a ScheduleGroup, which has them at its top level and no `spec`.
#[derive(Clone, Debug, Default, PartialEq, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(group = "policy.elotl.co", version = "v1alpha1", kind = "ScheduleGroup", root = "NestedScheduleGroup")]
#[kube(doc = "Objects that are scheduled as a unit. berth stores it before it writes to a member.")]
#[kube(printcolumn = r#"{"name": "Policy", "type": "string", "jsonPath": ".policy.name"}"#)]
#[kube(printcolumn = r#"{"name": "Scheduled", "type": "boolean", "jsonPath": ".scheduled"}"#)]
#[kube(printcolumn = r#"{"name": "Cluster", "type": "string", "jsonPath": ".placement.targets[0].cluster"}"#)]
#[kube(printcolumn = r#"{"name": "State", "type": "string", "jsonPath": ".conditions[0].reason"}"#)]
#[kube(printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".conditions[1].status"}"#)]
#[kube(printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#)]
#[serde(default, rename_all = "camelCase")]
pub struct ScheduleGroup {
    /// The group's unique identifier: its policy and label, or its only object. The name has only a hash of it.
    pub id: String,
    /// The name is empty for an object that is placed by annotation.
    pub policy: PolicyRef,
    pub object_refs: Vec<ObjectRef>,
    pub scheduled: bool,
    pub placement: GroupPlacement,
    /// Previous clusters that still have copies of the group's objects.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub leaving: Vec<String>,
    /// `Scheduled`, `Ready`, and `Warning` if there is any.
    pub conditions: Vec<Condition>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_status_update: Option<Time>,
}

impl ScheduleGroup {
    pub fn api_resource() -> ApiResource {
        NestedScheduleGroup::api_resource()
    }

    pub fn crd() -> CustomResourceDefinition {
        let mut crd = NestedScheduleGroup::crd();
        let versions = crd.spec.versions.iter_mut();
        for root in versions.filter_map(|version| version.schema.as_mut()?.open_api_v3_schema.as_mut()) {
            root.properties = root.properties.take().and_then(|mut fields| fields.remove("spec")?.properties);
            root.required = None;
            root.title = None;
        }
        crd
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PolicyRef {
    pub name: String,
    pub namespace: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct ObjectRef {
    pub group: String,
    pub version: String,
    pub kind: String,
    pub name: String,
    pub namespace: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct GroupPlacement {
    pub targets: Vec<TargetCluster>,
    /// Whether the replicas are divided between the targets, rather than duplicated on each.
    pub divided: bool,
    /// Capacity is reserved for unbound pods until all of them are bound, or until this time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reserved_until: Option<MicroTime>,
}

impl GroupPlacement {
    pub fn find_target(&self, cluster: &str) -> Option<&TargetCluster> {
        self.targets.iter().find(|target| target.cluster == cluster)
    }

    /// Returns the cluster if the group has exactly one target and no spread constraints.
    pub fn get_single_cluster(&self) -> Option<&str> {
        match &self.targets[..] {
            [TargetCluster { cluster, domain: None, .. }] => Some(cluster),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TargetCluster {
    pub cluster: String,
    /// The value of a spread's topology key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub domain: Option<String>,
    /// Whether the cluster is not known to have received the group, which therefore does not wait for it in an outage.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub undelivered: bool,
    /// By `Kind/namespace/name`, followed by `/` and the name of the pod set if it has one.
    #[serde(default)]
    pub workloads: BTreeMap<String, WorkloadAssignment>,
}

impl TargetCluster {
    pub fn get_replicas(&self, workload_id: &str) -> u32 {
        self.workloads.get(workload_id).map_or(0, |assignment| assignment.replicas)
    }
}

/// The replicas of one workload on one cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct WorkloadAssignment {
    #[schemars(with = "i64", range(min = 0))]
    pub replicas: u32,
    /// The number of replicas for which capacity was found.
    #[schemars(with = "i64", range(min = 0))]
    pub fitted: u32,
    /// A hash of the scheduling-relevant fields of those replicas' pod template.
    pub shape: String,
}
