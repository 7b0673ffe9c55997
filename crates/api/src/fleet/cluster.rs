use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::Taint,
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::resources::ResourceList;

#[derive(Clone, Debug, Default, PartialEq, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(group = "cluster.elotl.co", version = "v1alpha1", kind = "Cluster", status = "ClusterStatus")]
#[kube(doc = "A member of the fleet. `berth fleet join` creates it.")]
#[kube(printcolumn = r#"{"name": "Version", "type": "string", "jsonPath": ".spec.kubernetesversion"}"#)]
#[kube(printcolumn = r#"{"name": "Region", "type": "string", "jsonPath": ".spec.region"}"#)]
#[kube(
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[?(@.type=='Ready')].status"}"#
)]
#[kube(
    printcolumn = r#"{"name": "Idle", "type": "string", "jsonPath": ".status.conditions[?(@.type=='Idle')].status"}"#
)]
#[kube(printcolumn = r#"{"name": "Autoscaled", "type": "boolean", "jsonPath": ".status.autoscaled"}"#)]
pub struct ClusterSpec {
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub provider: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub region: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub zone: Option<String>,
    /// The UID of the member's `kube-system`, which detects a second join of the same cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kubernetescluster: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kubernetesversion: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub novacreated: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterStatus {
    /// `Ready`, `Idle`, `Standby` and `TokenRotating`.
    pub conditions: Vec<Condition>,
    /// Whether berth runs on the member and can add nodes.
    pub autoscaled: bool,
    /// The unrequested resources of each schedulable node.
    pub available_resources: BTreeMap<String, ResourceList>,
    /// The allocatable resources of each schedulable node.
    pub capacity_resources: BTreeMap<String, ResourceList>,
    pub node_taints: BTreeMap<String, Vec<Taint>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_update_time: Option<Time>,
}
