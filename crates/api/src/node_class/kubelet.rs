//! The kubelet settings of a class.

use std::{collections::BTreeMap, str::FromStr};

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::{quantity::Quantity, resources::Resource};

/// The fields that are listed here apply to every family. AL2023 also takes any other field of KubeletConfiguration.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct KubeletConfiguration {
    /// Overrides the limit that is derived from the network interfaces. It must be a number.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_pods: Option<IntOrString>,
    /// Not for Bottlerocket.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = i32::MAX))]
    pub pods_per_core: Option<u32>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub kube_reserved: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub system_reserved: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub eviction_hard: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub eviction_soft: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub eviction_soft_grace_period: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = i32::MIN, max = i32::MAX))]
    pub eviction_max_pod_grace_period: Option<i32>,
    #[serde(rename = "imageGCHighThresholdPercent", skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 100))]
    pub image_gc_high_threshold_percent: Option<u8>,
    #[serde(rename = "imageGCLowThresholdPercent", skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 100))]
    pub image_gc_low_threshold_percent: Option<u8>,
    #[serde(rename = "cpuCFSQuota", skip_serializing_if = "Option::is_none")]
    pub cpu_cfs_quota: Option<bool>,
    #[serde(default, rename = "clusterDNS", skip_serializing_if = "Vec::is_empty")]
    pub cluster_dns: Vec<String>,
    #[serde(flatten, deserialize_with = "deserialize_other_fields")]
    #[schemars(skip)]
    pub other_fields: BTreeMap<String, Value>,
}

/// The manifest reader does not keep the quotes of a scalar, so its type is restored from the name of its field.
fn deserialize_other_fields<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeMap<String, Value>, D::Error> {
    let mut fields = BTreeMap::<String, Value>::deserialize(deserializer)?;
    for (name, value) in &mut fields {
        const TEXT_FIELDS: [&str; 5] = [
            "containerLogMaxSize",
            "cpuManagerPolicyOptions",
            "evictionMinimumReclaim",
            "reservedSystemCPUs",
            "topologyManagerPolicyOptions",
        ];
        restore_scalar_types(value, TEXT_FIELDS.contains(&name.as_str()));
    }
    Ok(fields)
}

fn restore_scalar_types(value: &mut Value, is_text: bool) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| restore_scalar_types(item, is_text)),
        Value::Object(fields) => fields.values_mut().for_each(|field| restore_scalar_types(field, is_text)),
        Value::Bool(_) | Value::Number(_) if is_text => *value = value.to_string().into(),
        Value::String(text) if !is_text => {
            if let Ok(scalar @ (Value::Bool(_) | Value::Number(_))) = text.to_lowercase().parse() {
                *value = scalar;
            }
        }
        _ => {}
    }
}

/// The value of an eviction signal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EvictionThreshold {
    Amount(Quantity),
    /// In thousandths of a percent of the capacity.
    Share(u64),
}

impl EvictionThreshold {
    const WHOLE_SHARE: u64 = 100_000;

    fn resolve(self, capacity: Quantity) -> Quantity {
        match self {
            Self::Amount(amount) => amount,
            // The kubelet treats 100% as disabled.
            Self::Share(Self::WHOLE_SHARE) => Quantity::ZERO,
            Self::Share(share) => Quantity::from_units(capacity.units().saturating_mul(share) / Self::WHOLE_SHARE),
        }
    }
}

impl FromStr for EvictionThreshold {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let threshold = match text.strip_suffix('%') {
            Some(percent) => {
                let share = percent.parse().map(Quantity::milli).ok();
                share.filter(|share| *share <= Self::WHOLE_SHARE).map(Self::Share)
            }
            None => text.parse().ok().map(Self::Amount),
        };
        threshold.ok_or_else(|| format!("{text:?} is neither a quantity nor a percentage up to 100%"))
    }
}

/// These methods ignore the values that `EC2NodeClassSpec::validate` rejects.
impl KubeletConfiguration {
    pub fn get_max_pods(&self) -> Option<u32> {
        match self.max_pods {
            Some(IntOrString::Int(count)) => u32::try_from(count).ok().filter(|count| *count > 0),
            _ => None,
        }
    }

    pub fn set_max_pods(&mut self, count: u32) {
        self.max_pods = Some(IntOrString::Int(count.try_into().unwrap_or(i32::MAX)));
    }

    /// Returns `capacity` minus the reservations and the hard eviction threshold of `resource`. `default_reserve`
    /// applies unless `kubeReserved` lists the resource.
    pub fn compute_allocatable(&self, resource: &Resource, capacity: Quantity, default_reserve: Quantity) -> Quantity {
        let get_reserve = |reserves: &BTreeMap<String, String>| reserves.get(resource.name())?.parse::<Quantity>().ok();
        let get_threshold = |signal, default: EvictionThreshold| {
            self.eviction_hard.get(signal).and_then(|text| text.parse().ok()).unwrap_or(default).resolve(capacity)
        };
        let threshold = match resource {
            Resource::Memory => get_threshold("memory.available", EvictionThreshold::Amount(Quantity::from_mib(100))),
            Resource::EphemeralStorage => get_threshold("nodefs.available", EvictionThreshold::Share(10_000)),
            _ => Quantity::ZERO,
        };
        capacity
            - get_reserve(&self.kube_reserved).unwrap_or(default_reserve)
            - get_reserve(&self.system_reserved).unwrap_or_default()
            - threshold
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn other_fields_get_the_types_that_the_kubelet_expects() {
        let untyped = json!({
            "serializeImagePulls": "False", "memoryThrottlingFactor": "0.8", "cpuManagerPolicy": "static",
            "featureGates": { "A": "true" }, "reservedSystemCPUs": 0, "cpuManagerPolicyOptions": { "a": "true" },
        });
        let expected = json!({
            "serializeImagePulls": false, "memoryThrottlingFactor": 0.8, "cpuManagerPolicy": "static",
            "featureGates": { "A": true }, "reservedSystemCPUs": "0", "cpuManagerPolicyOptions": { "a": "true" },
        });
        assert_eq!(json!(serde_json::from_value::<KubeletConfiguration>(untyped).unwrap()), expected);
    }

    #[test]
    fn allocatable_excludes_both_reservations_and_the_hard_threshold() {
        let compute_memory = |kubelet: Value| {
            let kubelet: KubeletConfiguration = serde_json::from_value(kubelet).unwrap();
            kubelet.compute_allocatable(&Resource::Memory, Quantity::from_mib(1000), Quantity::from_mib(300)).mib()
        };
        assert_eq!(compute_memory(json!({})), 600);
        assert_eq!(compute_memory(json!({ "systemReserved": { "memory": "50Mi" } })), 550);
        assert_eq!(compute_memory(json!({ "kubeReserved": { "memory": "50Mi" } })), 850);
        assert_eq!(compute_memory(json!({ "evictionHard": { "memory.available": "2.5%" } })), 675);
        assert_eq!(compute_memory(json!({ "evictionHard": { "memory.available": "100%" } })), 700);
    }
}
