//! Divides several totals at once, so that the shares hold for each total and for their sum.

use std::cmp::Reverse;

use itertools::Itertools;

/// One total to divide.
pub struct DivisionRow {
    pub total: u32,
    /// Its count in each column so far, which is kept where the shares allow. It may be empty.
    pub current: Vec<u32>,
}

/// Returns the counts of each of `rows` in proportion to `weights`, which must not all be zero. Each count is its exact
/// share rounded down or up, and the columns that are furthest behind get those that are rounded up. With
/// `may_rebalance`, a current count also changes if that brings the columns' sums closer to their shares.
pub fn divide_rows(rows: &[DivisionRow], weights: &[u32], may_rebalance: bool) -> Vec<Vec<u32>> {
    let total_weight: u64 = weights.iter().copied().map(u64::from).sum();
    let get_numerator = |row: &DivisionRow, column: usize| u64::from(weights[column]) * u64::from(row.total);
    let get_floor = |row: &DivisionRow, column| (get_numerator(row, column) / total_weight) as u32;
    let get_remainder = |row: &DivisionRow, column| get_numerator(row, column) % total_weight;
    let columns = || 0..weights.len();
    // How far each column is below its share, in units of `1 / total_weight`.
    let mut deficits =
        columns().map(|column| rows.iter().map(|row| get_remainder(row, column) as i64).sum()).collect::<Vec<i64>>();
    let mut counts = rows.iter().map(|row| columns().map(|column| get_floor(row, column)).collect_vec()).collect_vec();
    let may_round_up =
        |row, counts: &[u32], column: usize| get_remainder(row, column) > 0 && counts[column] == get_floor(row, column);

    for keeps_current in [true, false] {
        for (row, counts) in rows.iter().zip(&mut counts) {
            let is_current = |column: &usize| row.current.get(*column) == Some(&counts[*column].saturating_add(1));
            let eligible =
                columns().filter(|column| may_round_up(row, counts, *column) && (!keeps_current || is_current(column)));
            let unassigned_count = (row.total - counts.iter().sum::<u32>()) as usize;
            for column in eligible.sorted_by_key(|column| Reverse(deficits[*column])).take(unassigned_count) {
                counts[column] += 1;
                deficits[column] -= total_weight as i64;
            }
        }
    }
    // Each transfer lowers the sum of the squared deficits, so this ends.
    let mut has_changed = may_rebalance;
    while std::mem::take(&mut has_changed) {
        for (row, counts) in rows.iter().zip(&mut counts) {
            let source = columns().filter(|it| counts[*it] > get_floor(row, *it)).min_by_key(|it| deficits[*it]);
            let target = columns().filter(|it| may_round_up(row, counts, *it)).min_by_key(|it| Reverse(deficits[*it]));
            if let Some((source, target)) = source.zip(target)
                && deficits[target] - deficits[source] > total_weight as i64
            {
                (counts[source], counts[target]) = (counts[source] - 1, counts[target] + 1);
                deficits[source] += total_weight as i64;
                deficits[target] -= total_weight as i64;
                has_changed = true;
            }
        }
    }
    counts
}
