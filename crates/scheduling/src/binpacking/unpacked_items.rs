//! The multiset of items that the greedy heuristic has not yet packed, indexed by item type and by cardinality group.
//! Items are removed tentatively while a bin is filled, and then either restored or committed.

use std::{cmp::Reverse, collections::BTreeSet};

use itertools::Itertools;
use smallvec::SmallVec;

use super::{
    model::{CompatibilityClassId, CounterId, Item, ItemCount, ItemId, count_allowed_items},
    problem::{ItemTypeId, PackingProblem},
    resource_vector::ResourceVector,
};
use crate::{
    Map, OrderedMap,
    typed_index::{IdMap, IdVec, TypedIndex, define_ids},
};

/// The most cardinality groups of one class that seed a bin. No node allows this many pods.
const MAX_SEED_GROUPS: usize = 1000;
/// A group that fits into one bin never seeds.
const MIN_SEED_BIN_COUNT: u32 = 2;

const STEPS_PER_ENTRY: usize = 20;
const STEPS_PER_COUNTER: usize = 4;
/// The fixed step costs include this many constraints and counters of an item.
const UNCHARGED_COUNTERS: usize = 8;

define_ids! {
    /// Entries are numbered in ascending order of size.
    EntryId;
    CardinalityGroupId;
}

struct UnpackedEntry {
    item: ItemId,
    remaining_count: u32,
    cardinality_group: Option<CardinalityGroupId>,
}

#[derive(Clone, Copy)]
pub(super) struct EntryCount {
    pub entry: EntryId,
    pub count: u32,
}

/// Entries of one class whose tightest constraint is on the same counter. They imply a minimum number of bins.
struct CardinalityGroup {
    entries: Vec<EntryId>,
    max_per_bin: u32,
    remaining_count: u32,
}

impl CardinalityGroup {
    fn get_min_bin_count(&self) -> u32 {
        self.remaining_count.div_ceil(self.max_per_bin)
    }
}

pub(super) struct UnpackedItems<'a> {
    pub problem: &'a PackingProblem<'a>,
    entries: IdVec<EntryId, UnpackedEntry>,
    /// The entries of each item type, in ascending order. [`Self::commit_items`] prunes exhausted entries and types.
    entries_by_type: Vec<Vec<EntryId>>,
    groups: IdMap<CardinalityGroupId, (CounterId, CompatibilityClassId), CardinalityGroup>,
    /// The non-empty groups of each class, ordered by their minimum bin count.
    groups_by_min_bins: IdVec<CompatibilityClassId, BTreeSet<(u32, CardinalityGroupId)>>,
    total_sizes: IdVec<CompatibilityClassId, ResourceVector>,
    /// The counters of the bin that is being filled. They are stored here to reuse the allocation.
    bin_counters: Map<CounterId, u32>,
}

impl<'a> UnpackedItems<'a> {
    pub fn new(problem: &'a PackingProblem<'a>, items: &[ItemCount]) -> Self {
        let class_count = problem.classes.len();
        let mut unpacked = Self {
            problem,
            entries: IdVec::with_capacity(items.len()),
            entries_by_type: Vec::new(),
            groups: IdMap::default(),
            groups_by_min_bins: IdVec::from_element(BTreeSet::new(), class_count),
            total_sizes: IdVec::from_element(ResourceVector::default(), class_count),
            bin_counters: Map::default(),
        };
        let get_sort_key = |item: ItemId| (problem.get_size_key(item), !problem.items[item].constraints.is_empty());
        let mut entries_by_type: OrderedMap<ItemTypeId, Vec<EntryId>> = OrderedMap::default();
        for &ItemCount { item, count } in items.iter().sorted_by_cached_key(|content| get_sort_key(content.item)) {
            entries_by_type.entry(problem.item_types[item]).or_default().push(unpacked.add_entry(item, count));
        }
        problem.charge_steps(STEPS_PER_ENTRY * items.len());
        unpacked.entries_by_type = entries_by_type.into_values().collect();
        for (id, (_, class), group) in unpacked.groups.iter() {
            unpacked.groups_by_min_bins[*class].insert((group.get_min_bin_count(), id));
        }
        unpacked
    }

    fn add_entry(&mut self, item_id: ItemId, count: u32) -> EntryId {
        let item = &self.problem.items[item_id];
        let class = item.compatibility_class;
        self.charge_counter_steps(item);
        self.total_sizes[class] = self.total_sizes[class] + item.size * count;
        let self_counting = item.constraints.iter().filter(|constraint| constraint.is_self_counting);
        let cardinality_group = self_counting.min_by_key(|constraint| constraint.max_count).map(|tightest| {
            let max_per_bin = tightest.max_count.saturating_add(1);
            let empty_group = CardinalityGroup { entries: Vec::new(), max_per_bin, remaining_count: 0 };
            self.groups.intern_with((tightest.counter, class), |_| empty_group)
        });
        let entry = self.entries.push(UnpackedEntry { item: item_id, remaining_count: count, cardinality_group });
        if let Some(group) = cardinality_group {
            let group = &mut self.groups[group];
            group.entries.push(entry);
            group.remaining_count = group.remaining_count.saturating_add(count);
        }
        entry
    }

    fn charge_counter_steps(&self, item: &Item) {
        let counter_count = item.constraints.len() + item.counted_by.len();
        self.problem.charge_steps(STEPS_PER_COUNTER * counter_count.saturating_sub(UNCHARGED_COUNTERS));
    }

    pub fn is_empty(&self) -> bool {
        self.entries_by_type.is_empty()
    }

    pub fn get_item(&self, entry: EntryId) -> &'a Item {
        &self.problem.items[self.entries[entry].item]
    }

    pub fn get_remaining_count(&self, entry: EntryId) -> u32 {
        self.entries[entry].remaining_count
    }

    pub fn get_total_sizes(&self) -> &IdVec<CompatibilityClassId, ResourceVector> {
        &self.total_sizes
    }

    pub fn get_entries_by_type(&self) -> &[Vec<EntryId>] {
        &self.entries_by_type
    }

    pub fn to_item_counts(&self, entries: &[EntryCount]) -> Vec<ItemCount> {
        entries.iter().map(|&EntryCount { entry, count }| ItemCount { item: self.entries[entry].item, count }).collect()
    }

    pub fn list_entries(&self) -> Vec<EntryCount> {
        let entries = self.entries_by_type.iter().flatten();
        entries.map(|&entry| EntryCount { entry, count: self.get_remaining_count(entry) }).collect()
    }

    pub fn find_largest_entry(&self, class: CompatibilityClassId) -> Option<EntryId> {
        let largest_by_type = self.entries_by_type.iter().filter_map(|entries| entries.last().copied());
        largest_by_type.filter(|entry| self.get_item(*entry).compatibility_class == class).max()
    }

    /// Returns a lower bound on each class's bin count from its cardinality groups. It is 0 only for an empty class.
    pub fn compute_min_bin_counts(&self) -> IdVec<CompatibilityClassId, u32> {
        let get_min_bin_count = |(total_size, groups): (&ResourceVector, &BTreeSet<_>)| match groups.last() {
            Some((min_bin_count, _)) => *min_bin_count,
            None => u32::from(*total_size != ResourceVector::default()),
        };
        self.total_sizes.iter().zip(self.groups_by_min_bins.iter()).map(get_min_bin_count).collect()
    }

    /// For each group whose minimum bin count reaches the threshold of its class, returns the entries that lower that
    /// count by one. Groups that need more bins come first.
    pub fn list_cardinality_seeds(&self, thresholds: &IdVec<CompatibilityClassId, u32>) -> Vec<EntryCount> {
        let groups = thresholds.iter_enumerated().flat_map(|(class, threshold)| {
            let lower_bound = (MIN_SEED_BIN_COUNT.max(*threshold), CardinalityGroupId::from_index(0));
            self.groups_by_min_bins[class].range(lower_bound..).rev().take(MAX_SEED_GROUPS)
        });
        let select_entries = |group: &CardinalityGroup| {
            let mut missing_count = group.remaining_count - (group.get_min_bin_count() - 1) * group.max_per_bin;
            let entries = group.entries.iter().rev().map_while(|&entry| {
                let count = (missing_count > 0).then(|| missing_count.min(self.get_remaining_count(entry)))?;
                missing_count -= count;
                Some(EntryCount { entry, count })
            });
            entries.collect::<SmallVec<EntryCount, 1>>()
        };
        let groups = groups.map(|(_, group)| &self.groups[*group]);
        groups.sorted_by_key(|group| Reverse(group.get_min_bin_count())).flat_map(select_entries).collect()
    }

    /// Resets the counters for an empty bin.
    pub fn start_bin(&mut self) {
        self.bin_counters.clear();
    }

    /// Returns how many items of `entry` its cardinality constraints allow in the current bin.
    pub fn count_allowed(&self, entry: EntryId) -> u32 {
        let get_count = |counter| self.bin_counters.get(&counter).copied().unwrap_or(0);
        count_allowed_items(&self.get_item(entry).constraints, get_count)
    }

    /// Moves `count` items of `entry` to the current bin, until [`Self::restore_items`] returns them.
    pub fn remove_tentatively(&mut self, entry: EntryId, count: u32) {
        let item = self.get_item(entry);
        self.charge_counter_steps(item);
        item.counted_by.iter().for_each(|counter| *self.bin_counters.entry(*counter).or_default() += count);
        self.set_remaining_count(entry, self.get_remaining_count(entry) - count);
    }

    pub fn restore_items(&mut self, entries: &[EntryCount]) {
        for &EntryCount { entry, count } in entries {
            self.set_remaining_count(entry, self.get_remaining_count(entry) + count);
        }
    }

    /// Removes `entries` permanently.
    pub fn commit_items(&mut self, entries: &[EntryCount]) {
        for &EntryCount { entry, count } in entries {
            self.set_remaining_count(entry, self.get_remaining_count(entry) - count);
            if let Some(group) = self.entries[entry].cardinality_group {
                pop_exhausted_entries(&mut self.groups[group].entries, &self.entries);
            }
        }
        self.entries_by_type.retain_mut(|type_entries| {
            pop_exhausted_entries(type_entries, &self.entries);
            !type_entries.is_empty()
        });
    }

    fn set_remaining_count(&mut self, entry: EntryId, count: u32) {
        let item = self.get_item(entry);
        let class = item.compatibility_class;
        let previous_count = std::mem::replace(&mut self.entries[entry].remaining_count, count);
        self.total_sizes[class] = self.total_sizes[class] - item.size * previous_count + item.size * count;
        if let Some(group_id) = self.entries[entry].cardinality_group {
            let (group, ordered_groups) = (&mut self.groups[group_id], &mut self.groups_by_min_bins[class]);
            ordered_groups.remove(&(group.get_min_bin_count(), group_id));
            group.remaining_count = group.remaining_count.saturating_sub(previous_count).saturating_add(count);
            if group.remaining_count > 0 {
                ordered_groups.insert((group.get_min_bin_count(), group_id));
            }
        }
    }
}

fn pop_exhausted_entries(ids: &mut Vec<EntryId>, entries: &IdVec<EntryId, UnpackedEntry>) {
    while ids.pop_if(|id| entries[*id].remaining_count == 0).is_some() {}
}
