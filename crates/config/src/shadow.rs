use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use berth_api::scalar::ConfigDuration;

/// Shadow mode: berth runs beside another autoscaler, and only reports the nodes that it would run and the savings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ShadowConfig {
    /// Whether shadow mode is enabled. berth then has no webhook, and writes only its Lease and its report.
    pub enabled: bool,
    /// Whether the report treats every pod outside `kube-system` as opted in.
    pub all_pods: bool,
    /// The interval at which the report is recomputed. It is written only if it has changed.
    pub period: ConfigDuration,
}

impl Default for ShadowConfig {
    fn default() -> Self {
        Self { enabled: false, all_pods: false, period: ConfigDuration::minutes(1) }
    }
}

impl ShadowConfig {
    /// Whether the pods of `namespace` count as opted in without a label.
    pub fn is_namespace_opted_in(&self, namespace: Option<&str>) -> bool {
        self.enabled && self.all_pods && namespace != Some("kube-system")
    }
}
