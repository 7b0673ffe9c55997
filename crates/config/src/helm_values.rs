//! Helm values of the installation. Most are read only by the chart; they are typed here so that one schema covers all
//! values.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use berth_api::node::Labels;

/// The image of berth's own pods.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ImageValues {
    /// The image repository.
    pub repository: String,
    /// The image tag. If unset, the chart's version of berth.
    pub tag: Option<String>,
    /// The names of the `imagePullSecrets` for a private registry.
    pub pull_secrets: Vec<String>,
}

impl Default for ImageValues {
    fn default() -> Self {
        Self { repository: "berth".into(), tag: None, pull_secrets: Vec::new() }
    }
}

/// The Deployment of berth's own pods.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct DeploymentValues {
    /// The replica count. Every replica serves the webhook, and one replica's scaler is the leader.
    pub replicas: u32,
    /// The pods' priority class.
    pub priority_class_name: String,
    /// The pods' node selector. They never run on nodes that berth manages.
    pub node_selector: Labels,
    /// The pods' tolerations.
    pub tolerations: Vec<Value>,
    /// Whether the pods use `hostNetwork`, so that the API server can reach the webhook in a cluster with an overlay
    /// network.
    pub host_network: bool,
    /// Environment variables of both containers, such as `AWS_REGION` or `BERTH_LOG_FORMAT`.
    pub env: BTreeMap<String, String>,
    /// Requests and limits of the webhook's container.
    pub webhook_resources: Value,
    /// Requests and limits of the scaler's container.
    pub scaler_resources: Value,
}

impl Default for DeploymentValues {
    fn default() -> Self {
        Self {
            replicas: 2,
            priority_class_name: "system-cluster-critical".into(),
            node_selector: Labels::new(),
            tolerations: vec![json!({"key": "CriticalAddonsOnly", "operator": "Exists"})],
            host_network: false,
            env: BTreeMap::new(),
            webhook_resources: json!({"requests": {"cpu": "100m", "memory": "64Mi"}}),
            scaler_resources: json!({"requests": {"cpu": "250m", "memory": "256Mi"}}),
        }
    }
}

/// The service account of berth's pods.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceAccountValues {
    /// The service account's annotations, such as `eks.amazonaws.com/role-arn` for IRSA.
    pub annotations: BTreeMap<String, String>,
}

/// The Service through which the API server reaches the webhook.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceValues {
    /// The port that the API server connects to.
    pub port: u16,
    /// The hostname of a webhook that runs outside the cluster, instead of in berth's pods.
    pub external_name: Option<String>,
}

impl Default for ServiceValues {
    fn default() -> Self {
        Self { port: 443, external_name: None }
    }
}

/// Objects for the Prometheus Operator and Grafana.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Monitoring {
    /// Whether to install a ServiceMonitor for both processes.
    pub service_monitor: bool,
    /// Whether to install berth's alerts as a PrometheusRule.
    pub alerts: bool,
    /// Whether to install berth's dashboard as a ConfigMap for Grafana's sidecar.
    pub dashboard: bool,
    /// Labels by which Prometheus selects the ServiceMonitor and the PrometheusRule.
    pub labels: Labels,
}

/// The preflight check that runs before installation, and as part of `berth doctor`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct PreflightConfig {
    /// Whether `helm install` runs the preflight check, and aborts if it fails.
    pub check: bool,
    /// Keywords that identify another autoscaler's webhook, in the name of the webhook, its configuration or its
    /// Service.
    pub other_autoscalers: Vec<String>,
}

impl Default for PreflightConfig {
    fn default() -> Self {
        Self { check: true, other_autoscalers: ["luna", "elotl", "berth"].map(String::from).into() }
    }
}

/// A webhook certificate from cert-manager, instead of berth's self-signed one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct CertManager {
    /// Whether cert-manager issues the certificate and injects `caBundle`.
    pub enabled: bool,
    /// The `name`, `kind` and `group` of your issuer. If empty, the chart creates a CA through cert-manager.
    pub issuer_ref: BTreeMap<String, String>,
}
