//! Fills one bin by the dot-product heuristic for vector bin packing: repeatedly adds the item whose size has the
//! highest cosine similarity to the bin's available capacity.

use std::array;

use fastrand::Rng;
use itertools::Itertools;

use super::{
    model::Bin,
    resource_vector::{DIMENSION_COUNT, RealVector, ResourceVector},
    unpacked_items::{EntryCount, EntryId, UnpackedItems},
};

/// How many entries of an item type are tested against their constraints before the type is skipped.
const MAX_LOOKAHEAD: usize = 24;
/// The score for each doubling of an item's size. It saves small items for filling gaps.
const SIZE_BONUS: f32 = 0.01;
/// The score of an item in a disjoint class. It saves items that are compatible with many bins for the last bins.
const DISJOINT_CLASS_BONUS: f32 = 0.15;
/// The maximum random score.
const MAX_JITTER: f32 = 0.07;
/// One selection adds `1 / BATCH_DIVISOR` of the count that fits, which hardly changes the scores.
const BATCH_DIVISOR: u32 = 12;
/// The lower limit of a vector's norm when it is a divisor.
const MIN_NORM: f32 = 1e-9;

const STEPS_PER_ITEM_TYPE: usize = 8;
const STEPS_PER_SELECTION: usize = 20;

/// A resource vector in fractions of the bin's capacity, multiplied by the dimension weights.
type ScaledVector = [f32; DIMENSION_COUNT];

/// The largest entry of one item type that can be added to the bin.
struct FillCandidate {
    /// The entry's scaled size, as a unit vector.
    direction: ScaledVector,
    bonus: f32,
    /// The entry is `get_entries_by_type()[type_index][entry_index]`.
    type_index: usize,
    entry_index: usize,
}

struct BinFiller<'f, 'a> {
    unpacked: &'f mut UnpackedItems<'a>,
    rng: Option<&'f mut Rng>,
    scale_factors: ScaledVector,
    available: ResourceVector,
    contents: Vec<EntryCount>,
}

/// Fills `bin` with the `seeds` that fit and then with the best-scoring items. `weights` gives each dimension's weight
/// in the score. The returned entries are tentatively removed from `unpacked`.
pub(super) fn fill_bin(
    unpacked: &mut UnpackedItems,
    bin: &Bin,
    seeds: &[EntryCount],
    weights: &RealVector,
    rng: Option<&mut Rng>,
) -> Vec<EntryCount> {
    unpacked.start_bin();
    let scale_factors =
        array::from_fn(|dimension| (weights[dimension] / (bin.capacity.0[dimension] as f64).max(1.0)) as f32);
    let mut filler = BinFiller { unpacked, rng, scale_factors, available: bin.capacity, contents: Vec::new() };
    for &EntryCount { entry, count } in seeds {
        let item = filler.unpacked.get_item(entry);
        if bin.is_compatible[item.compatibility_class] {
            filler.add_items(entry, count.min(filler.available.count_fitting(&item.size)));
        }
    }
    filler.add_best_scoring_items(bin);
    filler.contents
}

impl BinFiller<'_, '_> {
    fn add_best_scoring_items(&mut self, bin: &Bin) {
        let problem = self.unpacked.problem;
        let type_count = self.unpacked.get_entries_by_type().len();
        let build_first_candidate = |type_index: usize| {
            let entries = &self.unpacked.get_entries_by_type()[type_index];
            if !bin.is_compatible[self.unpacked.get_item(entries[0]).compatibility_class] {
                return None;
            }
            let entry_index = self.find_largest_feasible(entries)?;
            Some(self.build_candidate(type_index, entry_index))
        };
        let mut candidates = (0..type_count).filter_map(build_first_candidate).collect_vec();
        problem.charge_steps(STEPS_PER_ITEM_TYPE * type_count);

        while let Some(best_index) = find_best_candidate(&candidates, &self.scale_vector(&self.available)) {
            problem.charge_steps(candidates.len() + STEPS_PER_SELECTION);
            let FillCandidate { type_index, entry_index, .. } = candidates[best_index];
            let entry = self.unpacked.get_entries_by_type()[type_index][entry_index];
            let fitting_count = self.available.count_fitting(&self.unpacked.get_item(entry).size);
            self.add_items(entry, fitting_count.div_ceil(BATCH_DIVISOR));
            match self.find_largest_feasible(&self.unpacked.get_entries_by_type()[type_index][..=entry_index]) {
                Some(next_index) if next_index == entry_index => {}
                Some(next_index) => candidates[best_index] = self.build_candidate(type_index, next_index),
                None => drop(candidates.swap_remove(best_index)),
            }
            // The bin is nearly full, so remove the types whose smallest entry no longer fits.
            if fitting_count <= 1 {
                let entries_by_type = self.unpacked.get_entries_by_type();
                candidates.retain(|candidate| self.has_capacity_for(entries_by_type[candidate.type_index][0]));
            }
        }
    }

    /// Adds up to `max_count` items of `entry`, as far as they remain and their constraints allow.
    fn add_items(&mut self, entry: EntryId, max_count: u32) {
        let count = max_count.min(self.unpacked.get_remaining_count(entry)).min(self.unpacked.count_allowed(entry));
        if count > 0 {
            self.available = self.available - self.unpacked.get_item(entry).size * count;
            self.unpacked.remove_tentatively(entry, count);
            self.contents.push(EntryCount { entry, count });
        }
    }

    fn has_capacity_for(&self, entry: EntryId) -> bool {
        self.available.fits(&self.unpacked.get_item(entry).size)
    }

    /// Returns the index of the largest of `entries`, which are in ascending order, that can be added to the bin.
    fn find_largest_feasible(&self, entries: &[EntryId]) -> Option<usize> {
        let fits = |entry: &EntryId| self.has_capacity_for(*entry);
        let end_index = if fits(entries.last()?) { entries.len() } else { entries.partition_point(fits) };
        let indices = (0..end_index).rev().filter(|index| self.unpacked.get_remaining_count(entries[*index]) > 0);
        indices
            .take(MAX_LOOKAHEAD)
            .find(|&index| fits(&entries[index]) && self.unpacked.count_allowed(entries[index]) > 0)
    }

    fn build_candidate(&mut self, type_index: usize, entry_index: usize) -> FillCandidate {
        let item = self.unpacked.get_item(self.unpacked.get_entries_by_type()[type_index][entry_index]);
        let size = self.scale_vector(&item.size);
        let norm = compute_norm(&size);
        let is_disjoint = self.unpacked.problem.classes[item.compatibility_class].is_disjoint;
        let class_bonus = if is_disjoint { DISJOINT_CLASS_BONUS } else { 0.0 };
        let jitter = self.rng.as_mut().map_or(0.0, |rng| MAX_JITTER * rng.f32());
        FillCandidate {
            direction: size.map(|component| component / norm),
            bonus: SIZE_BONUS * norm.log2() + class_bonus + jitter,
            type_index,
            entry_index,
        }
    }

    fn scale_vector(&self, vector: &ResourceVector) -> ScaledVector {
        array::from_fn(|dimension| vector.get_f32(dimension) * self.scale_factors[dimension])
    }
}

/// Returns the index of the candidate with the highest sum of its bonus and its cosine similarity to `available`.
fn find_best_candidate(candidates: &[FillCandidate], available: &ScaledVector) -> Option<usize> {
    let norm = compute_norm(available);
    let direction = available.map(|component| component / norm);
    let (mut best_index, mut best_score) = (None, f32::NEG_INFINITY);
    for (index, candidate) in candidates.iter().enumerate() {
        let score = compute_inner_product(&candidate.direction, &direction) + candidate.bonus;
        if score > best_score {
            (best_index, best_score) = (Some(index), score);
        }
    }
    best_index
}

/// Sums pairwise, so that the compiler can use four-wide SIMD instructions.
fn compute_inner_product(left: &ScaledVector, right: &ScaledVector) -> f32 {
    const HALF: usize = DIMENSION_COUNT / 2;
    let [first, second, third, fourth]: [f32; HALF] =
        array::from_fn(|index| left[index] * right[index] + left[index + HALF] * right[index + HALF]);
    (first + third) + (second + fourth)
}

fn compute_norm(vector: &ScaledVector) -> f32 {
    compute_inner_product(vector, vector).sqrt().max(MIN_NORM)
}
