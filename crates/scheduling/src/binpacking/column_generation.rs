//! Packs large items by Gilmore-Gomory column generation. The master problem is the cutting-stock LP, with a row for
//! each item type and a column for each pattern. Its solution is rounded down, and the residual problem solved again.

use std::rc::Rc;

use itertools::Itertools;

use super::{
    model::{Bin, BinId, ItemCount, ItemId, PackedBin, is_within_gpu_ratio},
    pricing::{ItemType, PackingPattern, PricingProblem},
    problem::{ItemTypeId, PackingProblem, cluster_items},
    simplex::{CoveringSimplex, LpColumn},
};
use crate::typed_index::{IdVec, TypedIndex};

/// How many times the master problem is solved and rounded.
const ROUNDING_PASSES: usize = 2;
/// An LP value this close below an integer is rounded up to it.
const INTEGRALITY_TOLERANCE: f64 = 1e-6;
/// The columns of earlier iterations that stay in the restricted master problem.
const MAX_RETAINED_COLUMNS: usize = 600;
/// An iteration stalls if it lowers the objective by at most this fraction of the LP relaxation's cost.
const MIN_RELATIVE_IMPROVEMENT: f64 = 1e-4;
/// Column generation ends after this many stalled iterations of full pricing without an improvement between them.
const MAX_STALLED_ITERATIONS: usize = 3;

/// The step budget of one pass is proportional to the item count, within these bounds.
const STEP_BUDGET_PER_ITEM: u64 = 2500;
const MIN_STEP_BUDGET: u64 = 500_000;
const MAX_STEP_BUDGET: u64 = 40_000_000;
/// A pivot prices every column and updates the basis inverse.
const STEPS_PER_COLUMN: usize = 2;
const INVERSE_ELEMENTS_PER_STEP: usize = 32;

type ItemTypes = IdVec<ItemTypeId, ItemType>;

/// The tag of a column of the master problem.
#[derive(Clone)]
struct BinPattern {
    bin: BinId,
    pattern: PackingPattern,
}

/// Packs most of the items that have no cardinality constraint, and subtracts them from `remaining_counts`.
pub(super) fn solve_by_column_generation(
    problem: &PackingProblem,
    remaining_counts: &mut IdVec<ItemId, u32>,
) -> Vec<PackedBin> {
    let mut item_types = build_item_types(problem);
    let mut packed_bins = Vec::new();
    let mut basic_patterns = Vec::new();
    for _ in 0..ROUNDING_PASSES {
        let master = solve_master_problem(problem, &item_types, basic_patterns);
        basic_patterns = master.get_basic_columns().map(|(column, _)| column.clone()).collect();
        for (column, value) in master.get_basic_columns() {
            for _ in 0..(value + INTEGRALITY_TOLERANCE) as u32 {
                packed_bins.extend(instantiate_pattern(problem, &column.pattern, &mut item_types, remaining_counts));
            }
        }
    }
    packed_bins
}

fn build_item_types(problem: &PackingProblem) -> ItemTypes {
    let unconstrained_items = problem.items.filter_ids(|item| item.constraints.is_empty());
    let item_ids = unconstrained_items.sorted_by_cached_key(|item| problem.get_size_key(*item)).collect_vec();
    let type_ids = cluster_items(item_ids.iter().map(|item| &problem.items[*item]));
    let mut item_types = ItemTypes::default();
    for (item_id, type_id) in item_ids.into_iter().zip(type_ids) {
        let item = &problem.items[item_id];
        if type_id.to_index() == item_types.len() {
            item_types.push(ItemType::new(item.compatibility_class));
        }
        item_types[type_id].add_item(item_id, item);
    }
    item_types
}

fn has_enough_items(pattern: &PackingPattern, item_types: &ItemTypes) -> bool {
    pattern.iter().all(|&(type_id, count)| item_types[type_id].remaining_count >= count)
}

/// Packs one bin according to `pattern`, with the largest remaining items of each type.
fn instantiate_pattern(
    problem: &PackingProblem,
    pattern: &PackingPattern,
    item_types: &mut ItemTypes,
    remaining_counts: &mut IdVec<ItemId, u32>,
) -> Option<PackedBin> {
    if !has_enough_items(pattern, item_types) {
        return None;
    }
    let mut contents = Vec::new();
    for &(type_id, mut missing_count) in pattern.iter() {
        for &item in item_types[type_id].items.iter().rev() {
            let count = missing_count.min(remaining_counts[item]);
            contents.push(ItemCount { item, count });
            missing_count -= count;
            if missing_count == 0 {
                break;
            }
        }
    }
    let packed = problem.pack_into_cheapest_bin(contents)?;
    packed.contents.iter().for_each(|&ItemCount { item, count }| remaining_counts[item] -= count);
    for &(type_id, count) in pattern.iter() {
        let item_type = &mut item_types[type_id];
        item_type.remaining_count -= count;
        while item_type.items.pop_if(|item| remaining_counts[*item] == 0).is_some() {}
    }
    Some(packed)
}

/// Solves the master problem for the remaining items, starting from `previous_patterns` and homogeneous patterns.
fn solve_master_problem(
    problem: &PackingProblem,
    item_types: &ItemTypes,
    previous_patterns: Vec<BinPattern>,
) -> CoveringSimplex<BinPattern> {
    let item_count: u64 = item_types.iter().map(|item_type| u64::from(item_type.remaining_count)).sum();
    let step_budget = (STEP_BUDGET_PER_ITEM * item_count).clamp(MIN_STEP_BUDGET, MAX_STEP_BUDGET);
    let step_limit = problem.get_step_count() + step_budget;
    let build_column = |tag: BinPattern| LpColumn {
        cost: problem.bins[tag.bin].get_cost(),
        coefficients: tag.pattern.iter().map(|&(type_id, count)| (type_id.to_index(), count.into())).collect(),
        tag,
    };

    let reusable_patterns = previous_patterns.into_iter().filter(|tag| has_enough_items(&tag.pattern, item_types));
    let homogeneous_patterns =
        item_types.iter_enumerated().filter_map(|(id, item_type)| find_homogeneous_pattern(problem, id, item_type));
    let mut columns = reusable_patterns.chain(homogeneous_patterns).map(build_column).collect_vec();
    let demand = item_types.iter().map(|item_type| item_type.remaining_count.into()).collect();
    let mut master = CoveringSimplex::new(demand, problem.bins.last().map_or(0.0, Bin::get_cost));
    master.optimize(&columns);

    // Partial pricing: few bins ever yield a column, so only those in the basis are priced while that improves.
    let pricing_problems: IdVec<BinId, _> =
        problem.bins.iter().map(|bin| PricingProblem::new(bin, item_types)).collect();
    let mut basic_bins: Vec<BinId> = Vec::new();
    let mut stalled_iterations = 0;
    while stalled_iterations < MAX_STALLED_ITERATIONS && problem.get_step_count() < step_limit {
        let is_full_pricing = basic_bins.is_empty();
        let priced_bins = if is_full_pricing { problem.bins.iter_ids().collect() } else { basic_bins };
        columns.drain(..columns.len().saturating_sub(MAX_RETAINED_COLUMNS));
        let retained_count = columns.len();
        for bin in priced_bins {
            let patterns = pricing_problems[bin].generate_patterns(master.get_dual_values(), problem);
            columns.extend(patterns.into_iter().map(|pattern| build_column(BinPattern { bin, pattern })));
        }

        let previous_cost = master.get_objective_value();
        let pivot_count = master.optimize(&columns);
        let steps_per_pivot = STEPS_PER_COLUMN * columns.len() + item_types.len().pow(2) / INVERSE_ELEMENTS_PER_STEP;
        problem.charge_steps(pivot_count * steps_per_pivot);

        if previous_cost - master.get_objective_value() > MIN_RELATIVE_IMPROVEMENT * problem.relaxed_solution.cost {
            basic_bins = master.get_basic_columns().map(|(column, _)| column.bin).sorted_unstable().dedup().collect();
            stalled_iterations = 0;
        } else if is_full_pricing && columns.len() == retained_count {
            break;
        } else {
            basic_bins = Vec::new();
            stalled_iterations += usize::from(is_full_pricing);
        }
    }
    master
}

/// Returns the pattern of `item_type` alone that has the lowest cost per item.
fn find_homogeneous_pattern(problem: &PackingProblem, type_id: ItemTypeId, item_type: &ItemType) -> Option<BinPattern> {
    let counts_by_bin = problem.classes[item_type.compatibility_class].bins.iter().filter_map(|&bin| {
        let capacity = &problem.bins[bin].capacity;
        let count = capacity.count_fitting(&item_type.size).min(item_type.remaining_count);
        let is_feasible =
            count > 0 && (item_type.allows_spare_gpus || is_within_gpu_ratio(capacity, &(item_type.size * count)));
        is_feasible.then_some((bin, count))
    });
    let get_unit_cost = |&(bin, count): &(BinId, u32)| problem.bins[bin].get_cost() / f64::from(count);
    let (bin, count) = counts_by_bin.min_by(|left, right| get_unit_cost(left).total_cmp(&get_unit_cost(right)))?;
    Some(BinPattern { bin, pattern: Rc::from([(type_id, count)]) })
}
