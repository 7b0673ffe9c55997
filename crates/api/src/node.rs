//! Node attributes: architecture, capacity type, node group and taints.

use std::{collections::BTreeMap, fmt};

use k8s_openapi::api::core::v1 as core;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, IntoStaticStr};

use crate::labels;

pub type Labels = BTreeMap<String, String>;

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    JsonSchema,
    Display,
    EnumString,
    IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Arch {
    Amd64,
    Arm64,
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    JsonSchema,
    Display,
    EnumString,
    IntoStaticStr,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum CapacityType {
    OnDemand,
    Spot,
}

impl CapacityType {
    /// Reads the labels of berth, Karpenter, EKS, eksctl and Luna.
    pub fn from_node_labels(node_labels: &Labels) -> Self {
        const KEYS: [&str; 5] = [
            labels::CAPACITY_TYPE,
            labels::KARPENTER_CAPACITY_TYPE,
            labels::EKS_CAPACITY_TYPE,
            "node-lifecycle",
            "node.kubernetes.io/lifecycle",
        ];
        let is_known_key = |key: &str| KEYS.contains(&key) || key.starts_with(labels::LUNA_NODE_PREFIX);
        let is_spot = node_labels.iter().any(|(key, value)| value.eq_ignore_ascii_case("spot") && is_known_key(key));
        if is_spot { Self::Spot } else { Self::OnDemand }
    }

    /// The value of [`labels::EKS_CAPACITY_TYPE`].
    pub fn get_eks_name(self) -> &'static str {
        match self {
            Self::OnDemand => "ON_DEMAND",
            Self::Spot => "SPOT",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display, EnumString, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Tenancy {
    Shared,
    Dedicated,
    Pool,
}

/// The set of nodes that a pod's node selector matches.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum NodeGroup {
    Shared,
    /// The dedicated nodes of one group.
    Dedicated(String),
    /// The nodes of the NodePool of this name. The other groups are in the default pool.
    Pool(String),
}

impl NodeGroup {
    /// Returns the node group of a node's labels or of a pod's node selector.
    pub fn from_labels(labels: &Labels) -> Option<Self> {
        if let Some(name) = labels.get(labels::NODE_POOL) {
            return Some(Self::Pool(name.clone()));
        }
        match (labels.get(labels::GROUP), labels.get(labels::TENANCY).and_then(|tenancy| tenancy.parse().ok())) {
            (Some(group), _) => Some(Self::Dedicated(group.clone())),
            (None, Some(Tenancy::Shared)) => Some(Self::Shared),
            _ => None,
        }
    }

    /// `None` for a group of the default pool.
    pub fn get_pool_name(&self) -> Option<&str> {
        match self {
            Self::Pool(name) => Some(name),
            Self::Shared | Self::Dedicated(_) => None,
        }
    }

    pub fn get_tenancy(&self) -> Tenancy {
        match self {
            Self::Shared => Tenancy::Shared,
            Self::Dedicated(_) => Tenancy::Dedicated,
            Self::Pool(_) => Tenancy::Pool,
        }
    }

    /// The label by which pods select this node group.
    pub fn get_selector(&self) -> (&'static str, &str) {
        match self {
            Self::Shared => (labels::TENANCY, Tenancy::Shared.into()),
            Self::Dedicated(group) => (labels::GROUP, group),
            Self::Pool(name) => (labels::NODE_POOL, name),
        }
    }
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema, Display, EnumString,
)]
pub enum Effect {
    NoSchedule,
    PreferNoSchedule,
    NoExecute,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Taint {
    pub key: String,
    #[serde(default)]
    pub value: String,
    pub effect: Effect,
}

impl Taint {
    pub fn no_schedule(key: &str, value: &str) -> Self {
        Self { key: key.to_owned(), value: value.to_owned(), effect: Effect::NoSchedule }
    }

    /// The taint of GPU nodes under the default `gpuTaintValue`.
    pub fn gpu() -> Self {
        Self::no_schedule(labels::GPU, "")
    }
}

impl From<&core::Taint> for Taint {
    fn from(taint: &core::Taint) -> Self {
        let effect = taint.effect.parse().unwrap_or(Effect::NoSchedule);
        Self { key: taint.key.clone(), value: taint.value.clone().unwrap_or_default(), effect }
    }
}

impl From<&Taint> for core::Taint {
    fn from(taint: &Taint) -> Self {
        let value = (!taint.value.is_empty()).then(|| taint.value.clone());
        Self { key: taint.key.clone(), value, effect: taint.effect.to_string(), time_added: None }
    }
}

/// In the syntax of `kubectl taint`.
impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let equals = if self.value.is_empty() { "" } else { "=" };
        write!(f, "{}{equals}{}:{}", self.key, self.value, self.effect)
    }
}

/// `c6a` for `c6a.large`.
pub fn get_instance_family(instance_type: &str) -> &str {
    instance_type.split_once('.').map_or(instance_type, |(family, _)| family)
}
