use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use berth_api::price::Price;

/// Limits on the total of all nodes that berth manages. A node counts from the creation of its Launch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Limits {
    /// The maximum cost in USD per hour. If unset, 100 in a cluster and unlimited in `berth plan`.
    pub hourly_cost: Option<Price>,
    /// The maximum node count.
    pub nodes: Option<u64>,
    /// The maximum vCPU count.
    pub cpu: Option<u64>,
    /// The maximum GPU count.
    pub gpus: Option<u64>,
}

impl Limits {
    pub const DEFAULT_HOURLY_COST: Price = Price::from_dollars(100);

    /// Returns the limits that apply in a cluster, where `hourly_cost` has a default.
    pub fn with_cluster_defaults(self) -> Self {
        Self { hourly_cost: self.hourly_cost.or(Some(Self::DEFAULT_HOURLY_COST)), ..self }
    }
}
