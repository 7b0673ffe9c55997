//! The splits that replace bins, and so have a cost.

use berth_api::price::Price;
use itertools::Itertools;

use super::{Splitter, add_items, exchange, merge_duplicates};
use crate::{
    binpacking::{
        Effort, Objective, ResourceVector, SolveOptions,
        model::{Bin, CardinalityConstraint, CounterId, Item, ItemCount, ItemId, PackedBin},
        pack_items,
    },
    typed_index::TypedIndex,
};

/// How many other bins are repacked together with the one that holds a replica set.
const MAX_REPACK_PARTNERS: usize = 3;
/// After this many repackings, only the cheap fallback is tried: a new bin for one replica.
const MAX_REPACK_COUNT: usize = 12;
/// The cheap fallback also suffices if the budget is this many times its cost.
const NEGLIGIBLE_COST_RATIO: u64 = 16;
/// The resolution of the share of the items that the first of two bins gets.
const SHARE_SCALE: u32 = 1 << 10;

impl Splitter<'_> {
    /// Packs the contents of the bin at `source` again such that no bin holds a whole set, if that adds less than
    /// `budget`.
    pub(super) fn solve_bin(&mut self, source: usize, budget: Price) {
        let contents = &self.packed[source].contents;
        let build_item = |content: &ItemCount| {
            let mut item = Item { count: content.count, ..self.items[content.item].clone() };
            if let Some(set) = self.sets.by_item[content.item] {
                // The caller's counters ascend from zero.
                let counter = CounterId::from_index(usize::MAX - set.to_index());
                let max_count = self.sets.sizes[set] - 2;
                item.counted_by.push(counter);
                item.constraints.push(CardinalityConstraint { counter, max_count, is_self_counting: true });
            }
            item
        };
        let item_count: u32 = contents.iter().map(|content| content.count).sum();
        let total_item_count = self.items.iter().map(|item| u64::from(item.count)).sum();
        let options = SolveOptions { objective: Objective::MinCost, effort: Effort::Full, total_item_count };
        let mut solved = pack_items(self.bins.clone(), &contents.iter().map(build_item).collect(), options);
        let mut packed_count = 0;
        for content in solved.iter_mut().flat_map(|packed| &mut packed.contents) {
            content.item = contents[content.item.to_index()].item;
            packed_count += content.count;
        }
        let cost = self.sum_prices(&solved) - self.bins[self.packed[source].bin].price;
        if packed_count < item_count || cost >= budget {
            return;
        }
        solved.iter_mut().for_each(|packed| merge_duplicates(&mut packed.contents));
        for (index, packed) in [source].into_iter().chain(self.packed.len()..).zip(solved) {
            self.replace_bin(index, packed);
        }
    }

    /// Applies the cheapest repacking that splits the set of `item`, if it adds less than `budget`.
    pub(super) fn repack(&mut self, item: ItemId, source: usize, budget: Price) {
        let (contents, moved) = (&self.packed[source].contents, ItemCount { item, count: 1 });
        let new_index = self.packed.len();
        let halves = [exchange(contents, Some(moved), None), vec![moved]];
        let mut candidates = Vec::from_iter(self.pack_halves(halves).map(|bins| (new_index, bins)));
        let is_negligible = |(_, bins): &(usize, [PackedBin; 2])| {
            (self.sum_prices(bins) - self.bins[self.packed[source].bin].price) * NEGLIGIBLE_COST_RATIO < budget
        };
        if self.repack_count < MAX_REPACK_COUNT && !candidates.iter().any(is_negligible) {
            candidates.extend(self.split_in_two(item, contents).map(|bins| (new_index, bins)));
            for partner in self.iter_targets(item, source).take(MAX_REPACK_PARTNERS) {
                let mut merged = contents.clone();
                self.packed[partner].contents.iter().for_each(|it| add_items(&mut merged, it.item, it.count));
                candidates.extend(self.split_in_two(item, &merged).map(|bins| (partner, bins)));
            }
            self.repack_count += 1;
        }
        let get_price = |index: usize| self.packed.get(index).map_or(Price::ZERO, |it| self.bins[it.bin].price);
        let costs = candidates
            .into_iter()
            .map(|(index, bins)| (self.sum_prices(&bins) - (get_price(source) + get_price(index)), index, bins));
        let best = costs.min_by_key(|(cost, ..)| *cost).filter(|(cost, ..)| *cost < budget);
        let Some((_, index, [first, second])) = best else { return };
        self.replace_bin(source, first);
        self.replace_bin(index, second);
    }

    pub(super) fn sum_prices(&self, packed: &[PackedBin]) -> Price {
        packed.iter().map(|packed| self.bins[packed.bin].price).sum()
    }

    /// Packs each half into the cheapest bin that accepts it.
    fn pack_halves(&self, halves: [Vec<ItemCount>; 2]) -> Option<[PackedBin; 2]> {
        let [first, second] = halves.map(|contents| {
            let size = self.sum_sizes(&contents);
            let bin = self.bins.find_id(|bin| self.accepts(bin, &contents, &size))?;
            (!contents.is_empty()).then_some(PackedBin { bin, contents })
        });
        Some([first?, second?])
    }

    /// Returns the cheapest two bins for `contents` of which neither holds a whole replica set. For each bin type that
    /// is compatible with `item`, the first half is as much of every item as that type holds.
    fn split_in_two(&self, item: ItemId, contents: &[ItemCount]) -> Option<[PackedBin; 2]> {
        let total_size = self.sum_sizes(contents);
        let max_price = self.bins.iter().find(|bin| self.accepts(bin, contents, &total_size)).map(|bin| bin.price);
        let bins = self.bins.iter().take_while(|bin| max_price.is_none_or(|max_price| bin.price <= max_price));
        let bins = bins.filter(|bin| self.is_compatible(bin, item));
        let is_valid = |packed: &PackedBin| {
            self.satisfies_constraints(&packed.contents, |_| true)
                && !packed.contents.iter().any(|content| self.holds_whole_set(&packed.contents, content.item, 0))
        };
        let candidates = bins.filter_map(|bin| self.pack_halves(self.fill_first_half(bin, contents, total_size)));
        candidates.sorted_by_key(|packed| self.sum_prices(packed)).find(|packed| packed.iter().all(is_valid))
    }

    fn fill_first_half(&self, bin: &Bin, contents: &[ItemCount], total_size: ResourceVector) -> [Vec<ItemCount>; 2] {
        let share = (bin.capacity * SHARE_SCALE).count_fitting(&total_size).min(SHARE_SCALE);
        let (mut available, mut counts) = (bin.capacity, vec![0; contents.len()]);
        // By replica set, how many of its items the first half has.
        let mut set_counts = crate::Map::<usize, u32>::default();
        // One item of each set, then the share of every item, and then whatever fits.
        for round in 0..3 {
            for (content, taken) in contents.iter().zip(&mut counts).filter(|(it, _)| self.is_compatible(bin, it.item))
            {
                let set = self.sets.by_item[content.item];
                let set_count = set.and_then(|set| set_counts.get(&set.to_index()).copied()).unwrap_or(0);
                let goal = match round {
                    0 => u32::from(set.is_some() && set_count == 0),
                    1 => (u64::from(content.count) * u64::from(share) / u64::from(SHARE_SCALE)) as u32,
                    _ => content.count,
                };
                let allowed = set.map_or(u32::MAX, |set| self.sets.sizes[set] - 1 - set_count);
                let size = self.items[content.item].size;
                let count = goal.saturating_sub(*taken).min(allowed).min(available.count_fitting(&size));
                (*taken, available) = (*taken + count, available - size * count);
                set_counts.extend(set.map(|set| (set.to_index(), set_count + count)));
            }
        }
        let mut halves = [Vec::new(), Vec::new()];
        for (content, taken) in contents.iter().zip(counts) {
            for (half, count) in halves.iter_mut().zip([taken, content.count - taken]) {
                half.extend((count > 0).then_some(ItemCount { count, ..*content }));
            }
        }
        halves
    }
}
