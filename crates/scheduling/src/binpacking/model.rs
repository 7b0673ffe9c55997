//! The input and output of bin packing: bins, items and their constraints.

use berth_api::price::Price;
use smallvec::SmallVec;

use super::resource_vector::{GPUS, ResourceVector};
use crate::typed_index::{IdVec, define_ids};

/// The lowest cost in dollars that a bin has in the linear programs, which divide by it.
const MIN_BIN_COST: f64 = 1e-6;
/// The maximum ratio of a bin's GPUs to those that its items request.
const MAX_GPU_RATIO: u64 = 4;

define_ids! {
    BinId;
    ItemId;
    /// A set of items that are compatible with the same bins.
    CompatibilityClassId;
    /// A per-bin count of certain items, which a [`CardinalityConstraint`] bounds.
    CounterId;
}

/// A bin type, of which a packing may use any number.
#[derive(Clone, Debug)]
pub(crate) struct Bin {
    pub price: Price,
    pub capacity: ResourceVector,
    pub is_compatible: IdVec<CompatibilityClassId, bool>,
}

impl Bin {
    /// Returns the price in dollars, never zero.
    pub(super) fn get_cost(&self) -> f64 {
        self.price.dollars().max(MIN_BIN_COST)
    }
}

/// An item may be added to a bin only while the bin's `counter` is at most `max_count`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CardinalityConstraint {
    pub counter: CounterId,
    pub max_count: u32,
    /// Whether the constrained item itself increments `counter`.
    pub is_self_counting: bool,
}

/// Returns how many copies of an item with these `constraints` may be added to a bin, given the bin's counters.
pub(crate) fn count_allowed_items(constraints: &[CardinalityConstraint], get_count: impl Fn(CounterId) -> u32) -> u32 {
    let apply_constraint = |allowed_count: u32, constraint: &CardinalityConstraint| {
        let slack = constraint.max_count.checked_sub(get_count(constraint.counter))?;
        Some(if constraint.is_self_counting { allowed_count.min(slack.saturating_add(1)) } else { allowed_count })
    };
    constraints.iter().try_fold(u32::MAX, apply_constraint).unwrap_or(0)
}

/// `count` identical items.
#[derive(Clone, Debug)]
pub(crate) struct Item {
    pub size: ResourceVector,
    pub count: u32,
    pub compatibility_class: CompatibilityClassId,
    pub constraints: SmallVec<CardinalityConstraint, 2>,
    /// The counters that the item increments.
    pub counted_by: SmallVec<CounterId, 2>,
    /// Whether the item is exempt from [`is_within_gpu_ratio`].
    pub allows_spare_gpus: bool,
}

/// Returns whether `capacity` has at most [`MAX_GPU_RATIO`] times the GPUs of `requests`.
pub(crate) fn is_within_gpu_ratio(capacity: &ResourceVector, requests: &ResourceVector) -> bool {
    capacity.0[GPUS] <= requests.0[GPUS].saturating_mul(MAX_GPU_RATIO)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ItemCount {
    pub item: ItemId,
    pub count: u32,
}

/// One bin of a packing, with its contents.
#[derive(Clone, Debug)]
pub(crate) struct PackedBin {
    pub bin: BinId,
    pub contents: Vec<ItemCount>,
}
