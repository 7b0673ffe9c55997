//! The greedy construction heuristic. Each step fills a few candidate bins and commits the one with the least regret:
//! its cost minus the amount by which it lowers the LP relaxation of the unpacked items.

use std::{array, cmp::Ordering};

use berth_api::price::Price;
use fastrand::Rng;
use itertools::Itertools;

use super::{
    bin_filling::fill_bin,
    lp_relaxation::LpSolution,
    model::{Bin, CompatibilityClassId, ItemCount, PackedBin},
    problem::{CompatibilityClass, MIN_DIVISOR, PackingProblem},
    resource_vector::{RealVector, ResourceVector, compute_dot_product},
    unpacked_items::{EntryCount, EntryId, UnpackedItems},
};
use crate::typed_index::IdVec;

/// How many bins a step fills, once one of them is feasible.
const MAX_CANDIDATE_BINS: usize = 8;
/// A randomised step skips one in this many candidate bins.
const SKIP_ONE_IN: u8 = 10;
/// A fill is repeated only if the unpacked items suffice for this many copies.
const MIN_REPEATABLE_COPIES: u32 = 4;
/// A dimension is scarce in a bin if it needs more than this fraction of the bins that the scarcest one needs.
const SCARCE_DIMENSION_RATIO: f64 = 0.7;
/// A cardinality group seeds each bin while it needs this fraction of the LP's bin count.
const SEED_BIN_FRACTION: f64 = 0.5;

const LP_STEPS_PER_BIN: usize = 12;
const RANKING_STEPS_PER_BIN: usize = 20;

/// The objective value of a partial packing. Any complete packing is better than one that omits items.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum PackingCost {
    Complete(Price),
    OmitsItems,
}

impl PackingCost {
    fn add_price(self, price: Price) -> Self {
        match self {
            Self::Complete(cost) => Self::Complete(cost + price),
            Self::OmitsItems => Self::OmitsItems,
        }
    }
}

/// An alternative packing: the first `prefix_length` greedy bins, and all other items in `last_bin`.
struct EarlyCompletion {
    cost: PackingCost,
    prefix_length: usize,
    last_bin: PackedBin,
}

/// A packed bin that is not yet committed, with its contents as entries of [`UnpackedItems`].
struct TentativeBin {
    packed: PackedBin,
    entries: Vec<EntryCount>,
}

/// Packs `items`, omitting those that no bin accepts. `rng` randomises the choices.
pub(super) fn pack_greedily(
    problem: &PackingProblem,
    items: &[ItemCount],
    mut rng: Option<&mut Rng>,
) -> Vec<PackedBin> {
    let mut unpacked = UnpackedItems::new(problem, items);
    let mut packed_bins: Vec<PackedBin> = Vec::new();
    let mut cost = PackingCost::Complete(Price::ZERO);
    let mut best_completion: Option<EarlyCompletion> = None;
    while let Some(step) = GreedyStep::new(problem, &unpacked) {
        if let Some(last_bin) = step.pack_all_into_one_bin(&mut unpacked) {
            let cost = cost.add_price(problem.bins[last_bin.bin].price);
            if best_completion.as_ref().is_none_or(|best| cost < best.cost) {
                best_completion = Some(EarlyCompletion { cost, prefix_length: packed_bins.len(), last_bin });
            }
        }
        if let Some(TentativeBin { packed, entries }) = step.select_bin(&mut unpacked, rng.as_deref_mut()) {
            for _ in 0..count_repetitions(&unpacked, &entries) {
                unpacked.commit_items(&entries);
                cost = cost.add_price(problem.bins[packed.bin].price);
                packed_bins.push(packed.clone());
            }
        } else {
            let entry = step.largest_entry;
            unpacked.commit_items(&[EntryCount { entry, count: unpacked.get_remaining_count(entry) }]);
            cost = PackingCost::OmitsItems;
        }
    }
    if let Some(completion) = best_completion.filter(|completion| completion.cost <= cost) {
        packed_bins.truncate(completion.prefix_length);
        packed_bins.push(completion.last_bin);
    }
    packed_bins
}

/// Returns how many copies of a fill to commit: half of those that the unpacked items allow, or one.
fn count_repetitions(unpacked: &UnpackedItems, entries: &[EntryCount]) -> u32 {
    let count_copies = |entry: EntryId, count: u32| unpacked.get_remaining_count(entry) / count;
    if entries.iter().any(|&EntryCount { entry, count }| count_copies(entry, count) < MIN_REPEATABLE_COPIES) {
        return 1;
    }
    let total_counts = entries.iter().map(|&EntryCount { entry, count }| (entry, count)).into_grouping_map().sum();
    total_counts.into_iter().map(|(entry, count)| count_copies(entry, count) / 2).min().unwrap_or(1).max(1)
}

/// The selection of one bin.
struct GreedyStep<'a> {
    problem: &'a PackingProblem<'a>,
    /// The class with which the bin must be compatible.
    primary_class: CompatibilityClassId,
    /// The largest unpacked entry of `primary_class`.
    largest_entry: EntryId,
    min_bin_counts: IdVec<CompatibilityClassId, u32>,
    /// The solution of the LP relaxation for the unpacked items, before this step.
    relaxed_solution: LpSolution,
}

impl<'a> GreedyStep<'a> {
    /// Returns `None` if no item is unpacked.
    fn new(problem: &'a PackingProblem<'a>, unpacked: &UnpackedItems) -> Option<Self> {
        if unpacked.is_empty() {
            return None;
        }
        let min_bin_counts = unpacked.compute_min_bin_counts();
        let mean_bin_cost = problem.relaxed_solution.cost / problem.relaxed_solution.bin_count.max(MIN_DIVISOR);
        // Disjoint classes come first, and then the class that needs the most bins.
        let get_priority = |class: &CompatibilityClassId| {
            let bins_by_size = problem.get_dual_value(&unpacked.get_total_sizes()[*class]) / mean_bin_cost;
            (problem.classes[*class].is_disjoint, bins_by_size + f64::from(min_bin_counts[*class]))
        };
        let primary_class = min_bin_counts
            .filter_ids(|bin_count| *bin_count > 0)
            .max_by(|left, right| get_priority(left).partial_cmp(&get_priority(right)).unwrap_or(Ordering::Equal))?;
        let largest_entry = unpacked.find_largest_entry(primary_class)?;
        let mut step =
            Self { problem, primary_class, largest_entry, min_bin_counts, relaxed_solution: LpSolution::default() };
        step.relaxed_solution = step.solve_relaxation(unpacked);
        Some(step)
    }

    /// Returns the total unpacked size of the classes that satisfy `is_included`. A class with cheaper bins than
    /// `primary_class` is discounted by the ratio of their relaxed costs.
    fn compute_demand(
        &self,
        unpacked: &UnpackedItems,
        is_included: impl Fn(CompatibilityClassId) -> bool,
    ) -> RealVector {
        let classes = &self.problem.classes;
        let mut demand = RealVector::default();
        for (class, total_size) in unpacked.get_total_sizes().iter_enumerated() {
            if is_included(class) {
                let discount = (classes[class].relaxed_cost / classes[self.primary_class].relaxed_cost).min(1.0);
                demand.iter_mut().zip(total_size.to_real()).for_each(|(sum, amount)| *sum += discount * amount);
            }
        }
        demand
    }

    /// Returns a lower bound on the bin count of all classes together, given that of each class.
    fn combine_min_bin_counts(&self, min_bin_counts: &IdVec<CompatibilityClassId, u32>) -> u32 {
        let counts_by_class = min_bin_counts.iter().zip(self.problem.classes.iter());
        let disjoint_sum = counts_by_class.filter(|(_, class)| class.is_disjoint).map(|(count, _)| count).sum();
        min_bin_counts.iter().copied().fold(disjoint_sum, u32::max)
    }

    fn solve_relaxation(&self, unpacked: &UnpackedItems) -> LpSolution {
        let class = &self.problem.classes[self.primary_class];
        self.problem.charge_steps(LP_STEPS_PER_BIN * class.bins.len());
        let min_bin_count = self.combine_min_bin_counts(&unpacked.compute_min_bin_counts());
        class.relaxation.solve(&self.compute_demand(unpacked, |_| true), min_bin_count)
    }

    /// Returns whether cardinality constraints, not sizes, determine the number of bins.
    fn is_cardinality_bound(&self) -> bool {
        self.relaxed_solution.bin_dual_price > 0.0 && self.min_bin_counts.iter().any(|bin_count| *bin_count > 1)
    }

    /// Returns the entries to pack first, at least one: the largest entry, and the cardinality groups that would
    /// otherwise need additional bins.
    fn select_seeds(&self, unpacked: &UnpackedItems) -> Vec<EntryCount> {
        let classes = &self.problem.classes;
        let is_cardinality_bound = self.is_cardinality_bound();
        let combined_min_bin_count = self.combine_min_bin_counts(&self.min_bin_counts);
        let disjoint_class_count = classes.iter().filter(|class| class.is_disjoint).count() as f64;
        let relaxed_bin_count = self.relaxed_solution.bin_count;
        let get_threshold =
            |(class, min_bin_count): (&CompatibilityClass, &u32)| match (is_cardinality_bound, class.is_disjoint) {
                (true, true) => *min_bin_count,
                (true, false) => combined_min_bin_count,
                (false, true) => (relaxed_bin_count / disjoint_class_count * SEED_BIN_FRACTION) as u32,
                (false, false) => (relaxed_bin_count * SEED_BIN_FRACTION) as u32,
            };
        let thresholds = classes.iter().zip(self.min_bin_counts.iter()).map(get_threshold).collect();
        let mut seeds = unpacked.list_cardinality_seeds(&thresholds);
        if !is_cardinality_bound || seeds.is_empty() {
            seeds.insert(0, EntryCount { entry: self.largest_entry, count: 1 });
        }
        seeds
    }

    /// Returns weight 1 for each dimension that has a dual price or is scarce in `bin`, and 0 for the others.
    fn compute_dimension_weights(&self, bin: &Bin, demand: &RealVector) -> RealVector {
        let bin_counts: RealVector =
            array::from_fn(|dimension| demand[dimension] / (bin.capacity.0[dimension] as f64).max(1.0));
        let max_bin_count = bin_counts.into_iter().fold(MIN_DIVISOR, f64::max);
        array::from_fn(|dimension| {
            let has_dual_price = self.relaxed_solution.dual_prices[dimension] > 0.0;
            f64::from(has_dual_price || bin_counts[dimension] > SCARCE_DIMENSION_RATIO * max_bin_count)
        })
    }

    /// Returns the excess of `bin_cost` over `lp_decrease`: per bin if the bin count is fixed, otherwise per dollar.
    fn compute_regret(&self, bin_cost: f64, lp_decrease: f64) -> f64 {
        if self.is_cardinality_bound() { bin_cost - lp_decrease } else { 1.0 - lp_decrease / bin_cost }
    }

    /// Returns the bins of `primary_class` that hold `seed_size`, in ascending order of a lower bound on their regret.
    fn rank_bins(&self, unpacked: &UnpackedItems, seed_size: &ResourceVector) -> Vec<(f64, &'a Bin)> {
        let LpSolution { dual_prices, bin_dual_price, .. } = &self.relaxed_solution;
        // Consecutive bins are often compatible with the same classes, and then have the same demand.
        let mut cached_compatibility = None;
        let mut demand = RealVector::default();
        let mut compute_regret_bound = |bin: &'a Bin| {
            if cached_compatibility != Some(&bin.is_compatible) {
                cached_compatibility = Some(&bin.is_compatible);
                demand = self.compute_demand(unpacked, |class| bin.is_compatible[class]);
            }
            let capacity = bin.capacity.to_real();
            let max_load: RealVector = array::from_fn(|dimension| demand[dimension].min(capacity[dimension]));
            self.compute_regret(bin.get_cost(), compute_dot_product(dual_prices, &max_load) + bin_dual_price)
        };
        let bin_ids = &self.problem.classes[self.primary_class].bins;
        let bins = bin_ids.iter().map(|bin| &self.problem.bins[*bin]).filter(|bin| bin.capacity.fits(seed_size));
        let mut ranked_bins = bins.map(|bin| (compute_regret_bound(bin), bin)).collect_vec();
        ranked_bins.sort_by(|left, right| left.0.total_cmp(&right.0));
        self.problem.charge_steps(RANKING_STEPS_PER_BIN * bin_ids.len());
        ranked_bins
    }

    /// Returns the candidate fill with the least regret, or else a bin with one item of `largest_entry`.
    fn select_bin(&self, unpacked: &mut UnpackedItems, mut rng: Option<&mut Rng>) -> Option<TentativeBin> {
        let seeds = self.select_seeds(unpacked);
        let demand = self.compute_demand(unpacked, |_| true);
        let mut best: Option<(f64, TentativeBin)> = None;
        let mut candidate_count = 0;
        for (regret_bound, bin) in self.rank_bins(unpacked, &unpacked.get_item(seeds[0].entry).size) {
            if let Some((best_regret, _)) = &best {
                if *best_regret <= regret_bound || candidate_count >= MAX_CANDIDATE_BINS {
                    break;
                }
                if rng.as_mut().is_some_and(|rng| rng.u8(..SKIP_ONE_IN) == 0) {
                    continue;
                }
            }
            candidate_count += 1;
            let weights = self.compute_dimension_weights(bin, &demand);
            let entries = fill_bin(unpacked, bin, &seeds, &weights, rng.as_deref_mut());
            let lp_decrease = self.relaxed_solution.cost - self.solve_relaxation(unpacked).cost;
            unpacked.restore_items(&entries);
            let Some(candidate) = self.build_tentative_bin(unpacked, entries) else { continue };
            let regret = self.compute_regret(self.problem.bins[candidate.packed.bin].get_cost(), lp_decrease);
            if best.as_ref().is_none_or(|(best_regret, _)| regret < *best_regret) {
                best = Some((regret, candidate));
            }
        }
        let pack_largest_item =
            || self.build_tentative_bin(unpacked, vec![EntryCount { entry: self.largest_entry, count: 1 }]);
        best.map(|(_, candidate)| candidate).or_else(pack_largest_item)
    }

    /// Returns `None` if `entries` is empty or no bin accepts them.
    fn build_tentative_bin(&self, unpacked: &UnpackedItems, entries: Vec<EntryCount>) -> Option<TentativeBin> {
        let packed = self.problem.pack_into_cheapest_bin(unpacked.to_item_counts(&entries))?;
        (!entries.is_empty()).then_some(TentativeBin { packed, entries })
    }

    /// Returns the cheapest bin that accepts all unpacked items, without committing them.
    fn pack_all_into_one_bin(&self, unpacked: &mut UnpackedItems) -> Option<PackedBin> {
        if self.combine_min_bin_counts(&self.min_bin_counts) > 1 {
            return None;
        }
        let total_size: ResourceVector = unpacked.get_total_sizes().iter().copied().sum();
        let is_compatible_with_all = |bin: &Bin| {
            self.min_bin_counts.iter_enumerated().all(|(class, bin_count)| *bin_count == 0 || bin.is_compatible[class])
        };
        let bin = self.problem.bins.iter().find(|bin| bin.capacity.fits(&total_size) && is_compatible_with_all(bin))?;
        let all_entries = unpacked.list_entries();
        let entries = fill_bin(unpacked, bin, &all_entries, &RealVector::default(), None);
        unpacked.restore_items(&entries);
        let contents = unpacked.to_item_counts(&entries);
        if self.problem.sum_sizes(&contents) != total_size {
            return None;
        }
        self.problem.pack_into_cheapest_bin(contents)
    }
}
