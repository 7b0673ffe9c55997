//! Splits each *replica set*, a set of items that should not share one bin, over at least two bins.
//!
//! A move or a swap between packed bins is free. Otherwise bins are repacked within a cost budget: a bin that holds
//! several sets by the solver, and any other with one partner.

mod repacking;

use std::cmp::Reverse;

use berth_api::price::Price;
use itertools::Itertools;

use super::{
    model::{Bin, BinId, CounterId, Item, ItemCount, ItemId, PackedBin, is_within_gpu_ratio},
    resource_vector::{CPU, GPUS, ResourceVector},
};
use crate::typed_index::{IdVec, define_ids};

/// How many bins are tried for a move, and how many for a swap.
const MAX_SWAP_BINS: usize = 24;
/// A bin is left unchanged if one of its items has more constraints and counters, since a check is quadratic in them.
const MAX_COUNTERS_PER_ITEM: usize = 64;
/// How many bins the solver repacks.
const MAX_SOLVED_BINS: usize = 4;

define_ids! {
    ReplicaSetId;
}

/// The replica set of each item, and the item count of each set.
#[derive(Default)]
pub(crate) struct ReplicaSets {
    pub by_item: IdVec<ItemId, Option<ReplicaSetId>>,
    pub sizes: IdVec<ReplicaSetId, u32>,
}

struct Splitter<'a> {
    bins: &'a IdVec<BinId, Bin>,
    items: &'a IdVec<ItemId, Item>,
    sets: &'a ReplicaSets,
    packed: &'a mut Vec<PackedBin>,
    /// The unused capacity of each of `packed`.
    available: Vec<ResourceVector>,
    /// Whether each of the initial bins exceeds [`MAX_COUNTERS_PER_ITEM`].
    is_fixed: Vec<bool>,
    /// Where the next search of `packed` starts, so that changes are spread over the bins.
    cursor: usize,
    repack_count: usize,
}

/// Splits the sets for which `needs_split` holds, at a total cost below `budget`. Returns the change in cost, or zero if
/// the cost fell.
pub(crate) fn split_replica_sets(
    bins: &IdVec<BinId, Bin>,
    items: &IdVec<ItemId, Item>,
    sets: &ReplicaSets,
    packed: &mut Vec<PackedBin>,
    needs_split: impl Fn(ItemId) -> bool,
    budget: Price,
) -> Price {
    let count_counters = |it: &ItemCount| items[it.item].constraints.len() + items[it.item].counted_by.len();
    let is_fixed = |packed: &PackedBin| packed.contents.iter().any(|it| count_counters(it) > MAX_COUNTERS_PER_ITEM);
    let is_fixed = packed.iter().map(is_fixed).collect();
    let mut splitter =
        Splitter { bins, items, sets, packed, available: Vec::new(), is_fixed, cursor: 0, repack_count: 0 };
    let mut concentrated = splitter.list_concentrated();
    concentrated.retain(|&(item, index)| needs_split(item) && !splitter.is_fixed[index]);
    if concentrated.is_empty() {
        return Price::ZERO;
    }
    splitter.packed.iter_mut().for_each(|packed| merge_duplicates(&mut packed.contents));
    splitter.available = splitter.packed.iter().map(|packed| splitter.compute_available(packed)).collect();
    // The gap that a large item leaves can take a smaller one.
    concentrated.sort_by_key(|(item, _)| Reverse(items[*item].size.0[CPU]));
    // No step concentrates a set, or moves a concentrated one as a whole.
    concentrated.retain(|&(item, index)| splitter.is_concentrated(item, index) && !splitter.move_or_swap(item, index));
    let initial_cost = splitter.sum_prices(splitter.packed);
    let get_remaining_budget = |splitter: &Splitter| initial_cost + budget - splitter.sum_prices(splitter.packed);
    let counts = concentrated.iter().map(|(_, index)| *index).counts().into_iter().filter(|(_, count)| *count > 1);
    for (index, _) in counts.sorted_by_key(|&(index, count)| (Reverse(count), index)).take(MAX_SOLVED_BINS) {
        splitter.solve_bin(index, get_remaining_budget(&splitter));
    }
    for (item, index) in concentrated {
        // A repacking may have left room for a free move.
        if splitter.is_concentrated(item, index) && !splitter.move_or_swap(item, index) {
            splitter.repack(item, index, get_remaining_budget(&splitter));
        }
    }
    splitter.sum_prices(splitter.packed) - initial_cost
}

fn add_items(contents: &mut Vec<ItemCount>, item: ItemId, count: u32) {
    match contents.iter_mut().find(|content| content.item == item) {
        Some(content) => content.count += count,
        None if count > 0 => contents.push(ItemCount { item, count }),
        None => {}
    }
}

/// Returns `contents` without `removed` and with `added`.
fn exchange(contents: &[ItemCount], removed: Option<ItemCount>, added: Option<ItemCount>) -> Vec<ItemCount> {
    let mut contents = contents.to_vec();
    added.into_iter().for_each(|added| add_items(&mut contents, added.item, added.count));
    contents.retain_mut(|content| {
        content.count -= removed.filter(|it| it.item == content.item).map_or(0, |it| it.count);
        content.count > 0
    });
    contents
}

/// Lists each item of `contents` once.
fn merge_duplicates(contents: &mut Vec<ItemCount>) {
    contents.sort_unstable();
    contents.dedup_by(|next, first| {
        first.count += if next.item == first.item { next.count } else { 0 };
        next.item == first.item
    });
}

impl Splitter<'_> {
    /// Returns one item of each set that is in a single bin, and the index of that bin.
    fn list_concentrated(&self) -> Vec<(ItemId, usize)> {
        let mut counts = IdVec::<ReplicaSetId, (usize, u32)>::from_element((0, 0), self.sets.sizes.len());
        let mut concentrated = Vec::new();
        for (index, packed) in self.packed.iter().enumerate() {
            for content in &packed.contents {
                let Some(set) = self.sets.by_item[content.item] else { continue };
                let (last_index, count) = counts[set];
                counts[set] = (index, content.count + if last_index == index { count } else { 0 });
                concentrated.extend((counts[set].1 == self.sets.sizes[set]).then_some((content.item, index)));
            }
        }
        concentrated
    }

    fn is_concentrated(&self, item: ItemId, index: usize) -> bool {
        self.holds_whole_set(&self.packed[index].contents, item, 0)
    }

    /// Whether `contents`, with `added_count` more of `item`, has the whole replica set of `item`.
    fn holds_whole_set(&self, contents: &[ItemCount], item: ItemId, added_count: u32) -> bool {
        self.sets.by_item[item].is_some_and(|set| {
            let members = contents.iter().filter(|content| self.sets.by_item[content.item] == Some(set));
            members.map(|content| content.count).sum::<u32>() + added_count == self.sets.sizes[set]
        })
    }

    fn sum_sizes(&self, contents: &[ItemCount]) -> ResourceVector {
        contents.iter().map(|content| self.items[content.item].size * content.count).sum()
    }

    fn compute_available(&self, packed: &PackedBin) -> ResourceVector {
        self.bins[packed.bin].capacity - self.sum_sizes(&packed.contents)
    }

    fn is_compatible(&self, bin: &Bin, item: ItemId) -> bool {
        bin.is_compatible[self.items[item].compatibility_class]
    }

    /// Whether the cardinality constraints of `contents` on the selected counters hold in any order of insertion.
    fn satisfies_constraints(&self, contents: &[ItemCount], is_selected: impl Fn(&CounterId) -> bool) -> bool {
        let constraints = contents.iter().flat_map(|content| &self.items[content.item].constraints);
        constraints.filter(|constraint| is_selected(&constraint.counter)).all(|constraint| {
            let counted = contents.iter().filter(|it| self.items[it.item].counted_by.contains(&constraint.counter));
            let count: u32 = counted.map(|content| content.count).sum();
            count.saturating_sub(constraint.is_self_counting.into()) <= constraint.max_count
        })
    }

    fn accepts(&self, bin: &Bin, contents: &[ItemCount], size: &ResourceVector) -> bool {
        bin.capacity.fits(size)
            && contents.iter().all(|content| self.is_compatible(bin, content.item))
            && (is_within_gpu_ratio(&bin.capacity, size)
                || contents.iter().all(|content| self.items[content.item].allows_spare_gpus))
    }

    fn replace_bin(&mut self, index: usize, packed: PackedBin) {
        let available = self.compute_available(&packed);
        if index == self.packed.len() {
            self.packed.push(packed);
            self.available.push(available);
        } else {
            (self.packed[index], self.available[index]) = (packed, available);
        }
    }

    /// Iterates over the other bins that are compatible with `item`.
    fn iter_targets(&self, item: ItemId, source: usize) -> impl Iterator<Item = usize> {
        let indices = (self.cursor..self.packed.len()).chain(0..self.cursor);
        let indices = indices.filter(|index| self.is_fixed.get(*index) != Some(&true));
        indices.filter(move |index| *index != source && self.is_compatible(&self.bins[self.packed[*index].bin], item))
    }

    /// Returns the bin at `index` without `removed` and with `added`, which must fit, if no other constraint forbids it.
    fn try_exchange(&self, index: usize, removed: Option<ItemCount>, added: Option<ItemCount>) -> Option<PackedBin> {
        let (bin_id, added_item) = (self.packed[index].bin, added.map(|added| &self.items[added.item]));
        let bin = &self.bins[bin_id];
        if added.is_some_and(|added| !self.is_compatible(bin, added.item)) {
            return None;
        }
        let contents = exchange(&self.packed[index].contents, removed, added);
        let is_affected = |counter: &CounterId| {
            added_item.is_some_and(|item| {
                item.counted_by.contains(counter) || item.constraints.iter().any(|it| it.counter == *counter)
            })
        };
        let has_gpu_ratio = bin.capacity.0[GPUS] == 0 || self.accepts(bin, &contents, &self.sum_sizes(&contents));
        (has_gpu_ratio && self.satisfies_constraints(&contents, is_affected))
            .then_some(PackedBin { bin: bin_id, contents })
    }

    /// Moves one of `item` from the bin at `source` to another, in exchange for other items if that has no room.
    fn move_or_swap(&mut self, item: ItemId, source: usize) -> bool {
        let (size, moved) = (self.items[item].size, Some(ItemCount { item, count: 1 }));
        let freed = self.available[source] + size;
        let moves = self.iter_targets(item, source).filter(|it| self.available[*it].fits(&size));
        let moves = moves.take(MAX_SWAP_BINS).map(|target| (target, None));
        let swaps = self.iter_targets(item, source).take(MAX_SWAP_BINS).flat_map(|target| {
            let (this, available) = (&*self, self.available[target]);
            self.packed[target].contents.iter().filter_map(move |other| {
                let other_size = this.items[other.item].size;
                let mut counts = (1..=other.count).take_while(|count| freed.fits(&(other_size * *count)));
                let count = counts.find(|count| (available + other_size * *count).fits(&size))?;
                Some((target, Some(ItemCount { count, ..*other })))
            })
        });
        let found = moves.chain(swaps).find_map(|(target, returned): (usize, Option<ItemCount>)| {
            if returned.is_some_and(|it| self.holds_whole_set(&self.packed[source].contents, it.item, it.count)) {
                return None;
            }
            let exchanged = self.try_exchange(target, returned, moved)?;
            Some([(source, self.try_exchange(source, moved, returned)?), (target, exchanged)])
        });
        let Some(changed) = found else { return false };
        self.cursor = changed[1].0;
        changed.into_iter().for_each(|(index, packed)| self.replace_bin(index, packed));
        true
    }
}
