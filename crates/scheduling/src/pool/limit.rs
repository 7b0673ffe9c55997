//! The limits of a pool, and what a node counts against them.

use std::fmt;

use berth_api::{
    node_pool::{HOURLY_COST_LIMIT, NODE_COUNT_LIMIT},
    price::Price,
    quantity::Quantity,
    resources::{Resource, Resources},
};

use crate::Usage;

/// The capacity of one node.
#[derive(Clone, Copy)]
pub(crate) struct NodeCapacity<'a> {
    pub usage: Usage,
    pub memory: Quantity,
    /// For every resource that `usage` and `memory` do not cover.
    pub allocatable: &'a Resources,
}

impl NodeCapacity<'_> {
    pub fn get(&self, resource: &Resource) -> Quantity {
        match resource {
            Resource::Cpu => Quantity::from_units(self.usage.cpu),
            Resource::Gpu => Quantity::from_units(self.usage.gpus),
            Resource::Memory => self.memory,
            other => self.allocatable.get(other),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum PoolLimit {
    HourlyCost(Price),
    Nodes(u64),
    Resource(Resource, Quantity),
}

impl PoolLimit {
    pub fn parse(key: &str, value: &str) -> Option<Self> {
        Some(match key {
            HOURLY_COST_LIMIT => Self::HourlyCost(value.parse().ok()?),
            NODE_COUNT_LIMIT => Self::Nodes(value.parse::<Quantity>().ok()?.milli() / 1000),
            resource => Self::Resource(resource.into(), value.parse().ok()?),
        })
    }

    /// In the unit of [`Self::measure`].
    pub fn get_maximum(&self) -> u64 {
        match self {
            Self::HourlyCost(price) => price.micros(),
            Self::Nodes(count) => *count,
            Self::Resource(_, amount) => amount.milli(),
        }
    }

    /// Returns what `node` counts against this limit.
    pub fn measure(&self, node: &NodeCapacity) -> u64 {
        match self {
            Self::HourlyCost(_) => node.usage.hourly_cost.micros(),
            Self::Nodes(_) => 1,
            Self::Resource(resource, _) => node.get(resource).milli(),
        }
    }

    /// Whether it is zero, and every node counts against it.
    pub fn allows_no_node(&self) -> bool {
        self.get_maximum() == 0 && matches!(self, Self::Nodes(_) | Self::Resource(Resource::Cpu | Resource::Memory, _))
    }
}

/// The field's path in the pool's `spec`.
impl fmt::Display for PoolLimit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::HourlyCost(_) => write!(f, "limits.{HOURLY_COST_LIMIT}"),
            Self::Nodes(_) => write!(f, "limits.{NODE_COUNT_LIMIT}"),
            Self::Resource(resource, _) => write!(f, "limits.{resource}"),
        }
    }
}
