//! What berth would run in place of the present nodes, and what that would save.

mod input;

use std::cmp::Reverse;

use berth_api::{node::CapacityType, price::Price};
use itertools::Itertools;
use serde::Serialize;

pub use self::input::ComparisonInput;
use super::Dollars;

/// These keep the report far below the size of a ConfigMap.
const MAX_EXAMPLE_COUNT: usize = 5;
const MAX_EXAMPLE_BYTES: usize = 1024;

#[derive(Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Comparison {
    /// The nodes that berth could replace.
    pub present: NodeSetCost,
    /// What it would run for their pods.
    pub planned: NodeSetCost,
    /// In dollars. Negative if berth's nodes would cost more.
    pub hourly_saving: f64,
    /// The pods of those nodes, without those of DaemonSets.
    pub pods: usize,
    /// Those that request neither CPU nor memory, and so reserve no capacity.
    pub pods_without_requests: usize,
    /// Opted-in pods that have no node. They count on neither side.
    pub pending_pods: usize,
    /// A limit that the planned nodes would exceed.
    #[serde(rename = "passesLimit")]
    pub exceeded_limit: Option<&'static str>,
    #[serde(rename = "leftOut")]
    pub excluded_nodes: Vec<ExcludedNodes>,
}

#[derive(Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeSetCost {
    pub nodes: usize,
    pub hourly_cost: Dollars,
    /// The most expensive first.
    pub types: Vec<InstanceTypeCost>,
}

#[derive(Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct InstanceTypeCost {
    pub instance_type: String,
    #[serde(rename = "market")]
    pub capacity_type: CapacityType,
    pub nodes: usize,
    pub hourly_cost: Dollars,
}

impl NodeSetCost {
    fn from_prices<'a>(nodes: impl Iterator<Item = ((&'a str, CapacityType), Price)>) -> Self {
        let type_costs =
            nodes.into_group_map().into_iter().sorted().map(|((name, capacity_type), prices)| InstanceTypeCost {
                instance_type: name.to_owned(),
                capacity_type,
                nodes: prices.len(),
                hourly_cost: Dollars(prices.into_iter().sum()),
            });
        let types = type_costs.sorted_by_key(|type_cost| Reverse(type_cost.hourly_cost)).collect_vec();
        Self {
            nodes: types.iter().map(|type_cost| type_cost.nodes).sum(),
            hourly_cost: Dollars(types.iter().map(|type_cost| type_cost.hourly_cost.0).sum()),
            types,
        }
    }
}

/// The reason that a node is excluded from both sides of the comparison.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, strum::IntoStaticStr, strum::EnumIter,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum ExclusionReason {
    NotOptedIn,
    /// One of its pods would be unschedulable.
    Unplaced,
    Protected,
    /// Any autoscaler would remove it.
    Empty,
    NotInService,
    Unpriced,
}

#[derive(Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ExcludedNodes {
    #[serde(rename = "cause")]
    pub reason: ExclusionReason,
    pub nodes: usize,
    pub hourly_cost: Dollars,
    /// The most frequent messages.
    pub examples: Vec<ExclusionExample>,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct ExclusionExample {
    #[serde(rename = "why")]
    pub message: String,
    pub nodes: usize,
    /// The first of them.
    pub node: String,
}

/// A node that is excluded from the comparison.
struct ExcludedNode {
    reason: ExclusionReason,
    message: String,
    node: String,
    price: Price,
}

impl ExcludedNodes {
    fn group_by_reason(excluded: Vec<ExcludedNode>) -> Vec<Self> {
        let summarize = |(reason, nodes): (ExclusionReason, Vec<ExcludedNode>)| {
            let message_counts =
                nodes.iter().map(|it| (&it.message, &it.node)).sorted().dedup_by_with_count(|a, b| a.0 == b.0);
            let examples = message_counts.sorted_by_key(|(count, _)| Reverse(*count)).take(MAX_EXAMPLE_COUNT);
            let examples = examples.map(|(nodes, (message, node))| ExclusionExample {
                message: message[..message.floor_char_boundary(MAX_EXAMPLE_BYTES)].to_owned(),
                nodes,
                node: node.clone(),
            });
            let hourly_cost = Dollars(nodes.iter().map(|node| node.price).sum());
            Self { reason, nodes: nodes.len(), hourly_cost, examples: examples.collect() }
        };
        let by_reason = excluded.into_iter().into_group_map_by(|node| node.reason);
        by_reason.into_iter().map(summarize).sorted_by_key(|group| group.reason).collect()
    }
}

impl Comparison {
    /// The outcome in a sentence.
    pub fn format_summary(&self) -> String {
        let (present, planned) = (self.present.hourly_cost.0, self.planned.hourly_cost.0);
        if self.present.nodes == 0 {
            return "berth could replace no node.".into();
        }
        let format_change = |amount: Price| {
            let percent = amount.dollars() / present.dollars() * 100.0;
            format!("${amount:.4} an hour ({percent:.1}%), or ${:.2} a month", amount * Price::HOURS_PER_MONTH)
        };
        let outcome = match planned.cmp(&present) {
            std::cmp::Ordering::Less => format!("save {}", format_change(present - planned)),
            std::cmp::Ordering::Equal => "cost the same".into(),
            std::cmp::Ordering::Greater => format!("cost a further {}", format_change(planned - present)),
        };
        let nodes = if self.present.nodes == 1 { "node" } else { "nodes" };
        format!("berth would replace {} {nodes} by {} and {outcome}.", self.present.nodes, self.planned.nodes)
    }
}
