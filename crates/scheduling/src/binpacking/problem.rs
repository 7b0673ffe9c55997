//! A bin packing instance, with the precomputed data and the step counter that all phases share.

use std::cell::Cell;

use berth_api::price::Price;
use itertools::Itertools;

use super::{
    lp_relaxation::{LpRelaxation, LpSolution},
    model::{Bin, BinId, CompatibilityClassId, Item, ItemCount, ItemId, PackedBin, is_within_gpu_ratio},
    resource_vector::{GPUS, PODS, ResourceVector, compute_dot_product},
};
use crate::typed_index::{IdMap, IdVec, TypedIndex, define_ids};

/// Bounds the cost of choosing an item, and the row count of the master problem.
const MAX_ITEM_TYPES: usize = 256;
/// The precisions at which item sizes are compared, in the order in which [`cluster_items`] tries them.
const SIGNIFICANT_BITS: [u32; 7] = [u64::BITS, 6, 5, 4, 3, 2, MIN_SIGNIFICANT_BITS];
const MIN_SIGNIFICANT_BITS: u32 = 1;
/// With fewer items per bin than this, the LP relaxation is too loose to guide the greedy phase.
const MIN_SMALL_ITEMS_PER_BIN: f64 = 4.0;
/// Fewer items than this need no column generation.
const MIN_COLUMN_GENERATION_ITEMS: f64 = 3.0;
/// The lower limit of a divisor that could otherwise be zero.
pub(super) const MIN_DIVISOR: f64 = 1e-9;

define_ids! {
    /// A cluster of items of one compatibility class with equal or similar sizes.
    ItemTypeId;
}

/// The items that are compatible with the same bins.
pub(super) struct CompatibilityClass {
    pub bins: Vec<BinId>,
    /// The LP relaxation over `bins`.
    pub relaxation: LpRelaxation,
    /// The LP cost of all items of the problem in `bins`. It is high for a class that has only expensive bins.
    pub relaxed_cost: f64,
    /// Whether the class is in a family of classes that pairwise share no bin, such as those of single zones.
    pub is_disjoint: bool,
}

pub(super) struct PackingProblem<'a> {
    /// Sorted by price.
    pub bins: &'a IdVec<BinId, Bin>,
    pub items: &'a IdVec<ItemId, Item>,
    pub classes: IdVec<CompatibilityClassId, CompatibilityClass>,
    pub item_types: IdVec<ItemId, ItemTypeId>,
    /// The solution of the LP relaxation for all items and all bins.
    pub relaxed_solution: LpSolution,
    /// A deterministic substitute for elapsed time. One step takes a few nanoseconds.
    step_count: Cell<u64>,
}

impl<'a> PackingProblem<'a> {
    pub fn new(bins: &'a IdVec<BinId, Bin>, items: &'a IdVec<ItemId, Item>) -> Self {
        let demand = items.iter().map(|item| item.size * item.count).sum::<ResourceVector>().to_real();
        let build_class = |class: CompatibilityClassId| {
            let compatible_bins = bins.filter_ids(|bin| bin.is_compatible[class]).collect_vec();
            let relaxation = LpRelaxation::new(compatible_bins.iter().map(|bin| &bins[*bin]), &demand);
            let relaxed_cost = relaxation.solve(&demand, 0).cost.max(MIN_DIVISOR);
            CompatibilityClass { bins: compatible_bins, relaxation, relaxed_cost, is_disjoint: false }
        };
        let class_count = items.iter().map(|item| item.compatibility_class.to_index() + 1).max().unwrap_or(0);
        let mut classes: IdVec<_, _> = (0..class_count).map(TypedIndex::from_index).map(build_class).collect();
        mark_disjoint_classes(&mut classes, bins.len());
        Self {
            bins,
            items,
            classes,
            item_types: cluster_items(items.iter()).into_iter().collect(),
            relaxed_solution: LpRelaxation::new(bins.iter(), &demand).solve(&demand, 0),
            step_count: Cell::new(0),
        }
    }

    /// Returns whether the combination of items in a bin matters more than their total size, as it does with GPUs.
    pub fn has_large_items(&self) -> bool {
        let item_count: f64 = self.items.iter().map(|item| f64::from(item.count)).sum();
        let has_few_items_per_bin = item_count < MIN_SMALL_ITEMS_PER_BIN * self.relaxed_solution.bin_count;
        item_count >= MIN_COLUMN_GENERATION_ITEMS
            && (has_few_items_per_bin || self.items.iter().any(|item| item.size.0[GPUS] > 0))
    }

    pub fn get_step_count(&self) -> u64 {
        self.step_count.get()
    }

    pub fn charge_steps(&self, steps: usize) {
        self.step_count.set(self.step_count.get() + steps as u64);
    }

    pub fn sum_sizes(&self, contents: &[ItemCount]) -> ResourceVector {
        contents.iter().map(|&ItemCount { item, count }| self.items[item].size * count).sum()
    }

    pub fn count_items(&self, packed_bins: &[PackedBin]) -> u64 {
        packed_bins.iter().map(|packed| self.sum_sizes(&packed.contents).0[PODS]).sum()
    }

    pub fn sum_prices(&self, packed_bins: &[PackedBin]) -> Price {
        packed_bins.iter().map(|packed| self.bins[packed.bin].price).sum()
    }

    /// Returns the value of `size` at the dual prices of `relaxed_solution`.
    pub fn get_dual_value(&self, size: &ResourceVector) -> f64 {
        compute_dot_product(&self.relaxed_solution.dual_prices, &size.to_real())
    }

    /// Returns a key that sorts items by dual value. The bits of non-negative floats have the floats' order.
    pub fn get_size_key(&self, item: ItemId) -> u64 {
        self.get_dual_value(&self.items[item].size).to_bits()
    }

    /// Returns the cost of the bin minus the dual value of its contents.
    pub fn get_reduced_cost(&self, packed: &PackedBin) -> f64 {
        self.bins[packed.bin].get_cost() - self.get_dual_value(&self.sum_sizes(&packed.contents))
    }

    /// Packs `contents` into the cheapest bin that accepts all of them.
    pub fn pack_into_cheapest_bin(&self, contents: Vec<ItemCount>) -> Option<PackedBin> {
        let total_size = self.sum_sizes(&contents);
        let iter_items = || contents.iter().map(|content| &self.items[content.item]);
        let allows_spare_gpus = iter_items().all(|item| item.allows_spare_gpus);
        let is_feasible = |bin: &Bin| {
            bin.capacity.fits(&total_size)
                && (allows_spare_gpus || is_within_gpu_ratio(&bin.capacity, &total_size))
                && iter_items().all(|item| bin.is_compatible[item.compatibility_class])
        };
        self.charge_steps(self.bins.len() + contents.len());
        self.bins.find_id(is_feasible).map(|bin| PackedBin { bin, contents })
    }
}

/// Greedily selects a family of pairwise disjoint classes, those with the fewest bins first.
fn mark_disjoint_classes(classes: &mut [CompatibilityClass], bin_count: usize) {
    let mut is_covered = IdVec::<BinId, bool>::from_element(false, bin_count);
    for class in classes.iter_mut().sorted_by_key(|class| class.bins.len()) {
        class.is_disjoint = !class.bins.iter().any(|bin| is_covered[*bin]);
        class.bins.iter().for_each(|bin| is_covered[*bin] |= class.is_disjoint);
    }
}

/// Returns the type of each item, numbered in order of first occurrence. Sizes are compared at the highest precision
/// that gives at most [`MAX_ITEM_TYPES`] types, or else at the lowest.
pub(super) fn cluster_items<'a>(items: impl Iterator<Item = &'a Item> + Clone) -> Vec<ItemTypeId> {
    let cluster_with_precision = |significant_bits: u32| {
        let mut item_types = IdMap::<ItemTypeId, _>::default();
        let assign_type = |item: &Item| {
            let item_type = item_types.intern((item.size.round_up(significant_bits), item.compatibility_class));
            (item_type.to_index() < MAX_ITEM_TYPES || significant_bits == MIN_SIGNIFICANT_BITS).then_some(item_type)
        };
        items.clone().map(assign_type).collect::<Option<Vec<_>>>()
    };
    SIGNIFICANT_BITS.into_iter().find_map(cluster_with_precision).unwrap_or_default()
}
