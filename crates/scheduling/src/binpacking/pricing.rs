//! The pricing problem of column generation: a bounded multidimensional knapsack over one bin, with the master
//! problem's dual values as profits. A greedy heuristic finds patterns with a negative reduced cost.

use std::{array, cmp::Reverse, rc::Rc};

use itertools::Itertools;
use smallvec::SmallVec;

use super::{
    model::{Bin, CompatibilityClassId, Item, ItemId, is_within_gpu_ratio},
    problem::{ItemTypeId, PackingProblem},
    resource_vector::{GPUS, ResourceVector},
};
use crate::typed_index::{IdVec, TypedIndex};

/// The leading dimensions, which determine an item's efficiency. The others are only checked for fit.
const SCORED_DIMENSIONS: usize = GPUS + 1;
/// A pattern is returned if its profit exceeds the bin's cost times this factor.
const MIN_PROFIT_FACTOR: f32 = 1.001;
/// Item types with a dual value up to this are ignored.
const MIN_ITEM_PROFIT: f32 = 1e-6;
/// An item type dominates others only if it has this many items, enough to replace them in a pattern.
const MIN_DOMINATING_COUNT: u32 = 8;
/// The divisor for a dimension with no available capacity. An item that needs one unit of it gets a share above one.
const MIN_AVAILABLE_CAPACITY: f32 = 0.5;
/// An item with a larger share of the available capacity does not fit, even with rounding errors.
const MAX_FITTING_SHARE: f32 = 1.0001;
/// An item with a larger share leaves little usable capacity, and is weighted as if it took all.
const LARGE_ITEM_SHARE: f32 = 0.5;
/// The weight of the sum of an item's shares, relative to that of its dominant share.
const TOTAL_SHARE_WEIGHT: f32 = 0.15;
/// Items up to this share are added in batches, of `1 / BATCH_DIVISOR` of the count that fits.
const MAX_BATCHED_SHARE: f32 = 0.2;
const BATCH_DIVISOR: u32 = 3;

const STEPS_PER_KNAPSACK_ITEM: usize = 4;
const STEPS_PER_SELECTION: usize = 10;

/// Items that patterns treat as interchangeable.
pub(super) struct ItemType {
    /// The element-wise maximum of the items' sizes.
    pub size: ResourceVector,
    pub compatibility_class: CompatibilityClassId,
    pub allows_spare_gpus: bool,
    /// In ascending order of size.
    pub items: Vec<ItemId>,
    pub remaining_count: u32,
}

impl ItemType {
    pub fn new(compatibility_class: CompatibilityClassId) -> Self {
        let size = ResourceVector::default();
        Self { size, compatibility_class, allows_spare_gpus: true, items: Vec::new(), remaining_count: 0 }
    }

    pub fn add_item(&mut self, id: ItemId, item: &Item) {
        self.size = self.size.zip_with(item.size, u64::max);
        self.allows_spare_gpus &= item.allows_spare_gpus;
        self.items.push(id);
        self.remaining_count = self.remaining_count.saturating_add(item.count);
    }
}

/// The count of each item type in one bin.
pub(super) type PackingPattern = Rc<[(ItemTypeId, u32)]>;

type PartialPattern = SmallVec<(ItemTypeId, u32), 8>;

type ScoredVector = [f32; SCORED_DIMENSIONS];

/// An item type that fits into the bin.
#[derive(Clone, Copy)]
struct KnapsackItem<'a> {
    type_id: ItemTypeId,
    item_type: &'a ItemType,
    weights: ScoredVector,
    profit: f32,
}

impl KnapsackItem<'_> {
    /// Returns how many items of the type are not in `pattern`.
    fn count_unused(&self, pattern: &PartialPattern) -> u32 {
        let used_count = pattern.iter().find(|(type_id, _)| *type_id == self.type_id).map_or(0, |(_, count)| *count);
        self.item_type.remaining_count - used_count
    }
}

pub(super) struct PricingProblem<'a> {
    bin: &'a Bin,
    items: Vec<KnapsackItem<'a>>,
}

impl<'a> PricingProblem<'a> {
    pub fn new(bin: &'a Bin, item_types: &'a IdVec<ItemTypeId, ItemType>) -> Self {
        let feasible_types = item_types.iter_enumerated().filter(|(_, item_type)| {
            item_type.remaining_count > 0
                && bin.is_compatible[item_type.compatibility_class]
                && bin.capacity.fits(&item_type.size)
        });
        let items = feasible_types.map(|(type_id, item_type)| KnapsackItem {
            type_id,
            item_type,
            weights: to_scored_vector(&item_type.size),
            profit: 0.0,
        });
        Self { bin, items: items.collect() }
    }

    /// Builds a pattern from each undominated item type, and returns those with a negative reduced cost.
    /// `dual_values` has one element for each item type.
    pub fn generate_patterns(&self, dual_values: &[f64], problem: &PackingProblem) -> Vec<PackingPattern> {
        let min_profit = self.bin.get_cost() as f32 * MIN_PROFIT_FACTOR;
        let set_profit =
            |item: &KnapsackItem<'a>| KnapsackItem { profit: dual_values[item.type_id.to_index()] as f32, ..*item };
        let mut items = self.items.iter().map(set_profit).collect_vec();
        problem.charge_steps(STEPS_PER_KNAPSACK_ITEM * items.len());
        items.retain(|item| item.profit > MIN_ITEM_PROFIT);

        // Each dimension bounds the profit by its capacity times the best profit per unit.
        let capacity = to_scored_vector(&self.bin.capacity);
        let get_profit_bound = |dimension: usize| {
            items.iter().map(|item| item.profit / item.weights[dimension]).fold(0.0, f32::max) * capacity[dimension]
        };
        if (0..SCORED_DIMENSIONS).any(|dimension| get_profit_bound(dimension) <= min_profit) {
            return Vec::new();
        }

        let items = remove_dominated_items(items);
        let mut patterns = Vec::new();
        for first_item in &items {
            let (profit, pattern) = self.build_pattern(first_item, &items);
            problem.charge_steps((1 + pattern.len()) * (STEPS_PER_SELECTION + items.len()));
            if profit.is_some_and(|profit| profit > min_profit) {
                patterns.push(pattern.as_slice().into());
            }
        }
        patterns
    }

    /// Fills the bin greedily, starting with one `first_item`. The profit is `None` if the GPU ratio is exceeded.
    fn build_pattern(&self, first_item: &KnapsackItem, items: &[KnapsackItem]) -> (Option<f32>, PartialPattern) {
        let mut available = self.bin.capacity;
        let mut pattern = PartialPattern::new();
        let mut profit = 0.0;
        let mut allows_spare_gpus = true;
        let mut selection = Some((first_item, 1));
        while let Some((item, count)) = selection {
            available = available - item.item_type.size * count;
            profit += item.profit * count as f32;
            allows_spare_gpus &= item.item_type.allows_spare_gpus;
            match pattern.iter_mut().find(|(type_id, _)| *type_id == item.type_id) {
                Some((_, used_count)) => *used_count += count,
                None => pattern.push((item.type_id, count)),
            }
            selection = select_most_efficient(items, &available, &pattern);
        }
        let capacity = self.bin.capacity;
        let is_feasible = allows_spare_gpus || is_within_gpu_ratio(&capacity, &(capacity - available));
        (is_feasible.then_some(profit), pattern)
    }
}

/// Removes each item for which another is at most as large and at least as profitable.
fn remove_dominated_items(mut items: Vec<KnapsackItem>) -> Vec<KnapsackItem> {
    items.sort_unstable_by_key(|item| Reverse(item.profit.to_bits()));
    let mut pareto_front: Vec<KnapsackItem> = Vec::new();
    for item in items {
        let is_dominated = pareto_front.iter().any(|other| {
            item.item_type.size.fits(&other.item_type.size) && other.item_type.remaining_count >= MIN_DOMINATING_COUNT
        });
        if !is_dominated {
            pareto_front.push(item);
        }
    }
    pareto_front
}

/// Returns the item with the highest profit for its share of `available`, and how many of it to add to `pattern`.
fn select_most_efficient<'i, 'a>(
    items: &'i [KnapsackItem<'a>],
    available: &ResourceVector,
    pattern: &PartialPattern,
) -> Option<(&'i KnapsackItem<'a>, u32)> {
    let share_per_unit = to_scored_vector(available).map(|amount| 1.0 / amount.max(MIN_AVAILABLE_CAPACITY));
    let (mut best, mut best_efficiency) = (None, 0.0);
    for item in items {
        let shares: ScoredVector = array::from_fn(|dimension| item.weights[dimension] * share_per_unit[dimension]);
        // Unlike `f32::max`, this comparison compiles to one instruction.
        let dominant_share = shares.into_iter().fold(0.0, |max, share| if max > share { max } else { share });
        let effective_share = if dominant_share > LARGE_ITEM_SHARE { 1.0 } else { dominant_share };
        let weight = effective_share + TOTAL_SHARE_WEIGHT * shares.into_iter().sum::<f32>();
        if dominant_share < MAX_FITTING_SHARE
            && item.profit > best_efficiency * weight
            && available.fits(&item.item_type.size)
            && item.count_unused(pattern) > 0
        {
            (best, best_efficiency) = (Some((item, dominant_share)), item.profit / weight);
        }
    }
    let (item, dominant_share) = best?;
    let count = if dominant_share > MAX_BATCHED_SHARE {
        1
    } else {
        available.count_fitting(&item.item_type.size).div_ceil(BATCH_DIVISOR).min(item.count_unused(pattern))
    };
    Some((item, count))
}

fn to_scored_vector(vector: &ResourceVector) -> ScoredVector {
    array::from_fn(|dimension| vector.get_f32(dimension))
}
