//! The lowest price at which any number of items covers an amount: the one-dimensional unbounded covering knapsack.

use std::{cmp::Reverse, collections::BinaryHeap};

use berth_api::price::Price;
use itertools::Itertools;

/// Past this many steps, the linear relaxation is used.
const MAX_STEPS: usize = 512;

/// Enumerates the Pareto-optimal combinations in ascending order of price, only as far as the queries need.
pub struct CoveringCost {
    /// The price and the size of each undominated item.
    items: Vec<(Price, u64)>,
    /// The combinations so far, in ascending order of both price and size.
    steps: Vec<(Price, u64)>,
    frontier: BinaryHeap<(Reverse<Price>, u64)>,
}

impl CoveringCost {
    pub fn new(items: impl Iterator<Item = (Price, u64)>) -> Self {
        let mut max_size = 0;
        let mut items = items.sorted_unstable_by_key(|(price, size)| (*price, Reverse(*size))).collect_vec();
        items.retain(|(_, size)| {
            let is_undominated = *size > max_size;
            max_size = max_size.max(*size);
            is_undominated
        });
        let frontier = items.iter().map(|(price, size)| (Reverse(*price), *size)).collect();
        Self { items, steps: vec![(Price::ZERO, 0)], frontier }
    }

    /// Returns a lower bound on the price of covering `amount`, which is exact unless `amount` needs many items.
    pub fn compute_lower_bound(&mut self, amount: u64) -> Price {
        while let Some(&(_, covered)) = self.steps.last()
            && covered < amount
            && self.steps.len() < MAX_STEPS
            && let Some((Reverse(price), size)) = self.frontier.pop()
        {
            if size > covered {
                self.steps.push((price, size));
                let extensions = self.items.iter().map(|item| (Reverse(price + item.0), size.saturating_add(item.1)));
                self.frontier.extend(extensions);
            }
        }
        match self.steps.get(self.steps.partition_point(|(_, size)| *size < amount)) {
            Some((price, _)) => *price,
            None => {
                let relax =
                    |(price, size): &(Price, u64)| u128::from(price.micros()) * u128::from(amount) / u128::from(*size);
                Price::from_micros(self.items.iter().map(relax).min().unwrap_or(0).try_into().unwrap_or(u64::MAX))
            }
        }
    }
}
