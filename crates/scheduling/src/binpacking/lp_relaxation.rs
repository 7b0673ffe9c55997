//! The LP relaxation of bin packing: items are divisible and bins are fractional, so only the total demand in each
//! dimension must be covered. It gives a lower bound on the cost, and a dual price for each resource.

use std::{cell::RefCell, iter};

use itertools::Itertools;

use super::{
    model::Bin,
    resource_vector::{RealVector, ResourceVector},
    simplex::{CoveringSimplex, LpColumn},
};
use crate::typed_index::{IdVec, define_ids};

/// The row that requires a minimum number of bins. The resource rows follow it.
const BIN_COUNT_ROW: usize = 0;
const FIRST_RESOURCE_ROW: usize = 1;

define_ids! {
    ColumnId;
}

/// The covering constraint of one dimension.
struct ResourceRow {
    dimension: usize,
    /// The largest capacity of any bin, by which the row is normalised.
    scale: f64,
}

/// The program for a fixed set of bins. It can be solved for many demands.
pub(super) struct LpRelaxation {
    resource_rows: Vec<ResourceRow>,
    /// One column for each bin on the Pareto front of price and capacity.
    columns: IdVec<ColumnId, LpColumn<ColumnId>>,
    /// The basic columns of the previous solution. Successive demands are similar, so these are priced first.
    warm_start_columns: RefCell<Vec<LpColumn<ColumnId>>>,
    max_bin_cost: f64,
}

#[derive(Clone, Copy, Default)]
pub(super) struct LpSolution {
    pub cost: f64,
    pub bin_count: f64,
    /// The marginal cost of one unit of each dimension.
    pub dual_prices: RealVector,
    /// The marginal cost of raising the minimum bin count by one.
    pub bin_dual_price: f64,
}

impl LpRelaxation {
    /// `bins` must be sorted by price. Dimensions in which `demand` is zero get no row.
    pub fn new<'a>(bins: impl Iterator<Item = &'a Bin>, demand: &RealVector) -> Self {
        let mut pareto_front: IdVec<ColumnId, &Bin> = IdVec::default();
        for bin in bins {
            if !pareto_front.iter().rev().any(|cheaper| cheaper.capacity.fits(&bin.capacity)) {
                pareto_front.push(bin);
            }
        }
        let max_capacity =
            pareto_front.iter().fold(ResourceVector::default(), |max, bin| max.zip_with(bin.capacity, u64::max));
        let resource_rows = (max_capacity.to_real().into_iter().enumerate())
            .filter(|&(dimension, scale)| scale > 0.0 && demand[dimension] > 0.0)
            .map(|(dimension, scale)| ResourceRow { dimension, scale })
            .collect_vec();
        let build_column = |(tag, bin): (ColumnId, &&Bin)| {
            let capacities = resource_rows.iter().map(|row| bin.capacity.0[row.dimension] as f64 / row.scale);
            let coefficients = iter::once((BIN_COUNT_ROW, 1.0)).chain((FIRST_RESOURCE_ROW..).zip(capacities)).collect();
            LpColumn { cost: bin.get_cost(), coefficients, tag }
        };
        Self {
            columns: pareto_front.iter_enumerated().map(build_column).collect(),
            warm_start_columns: RefCell::default(),
            max_bin_cost: pareto_front.last().map_or(0.0, |bin| bin.get_cost()),
            resource_rows,
        }
    }

    /// Returns the cheapest fractional set of at least `min_bin_count` bins that covers `demand`.
    pub fn solve(&self, demand: &RealVector, min_bin_count: u32) -> LpSolution {
        let resource_demands = self.resource_rows.iter().map(|row| demand[row.dimension].max(0.0) / row.scale);
        let row_demands = iter::once(min_bin_count.into()).chain(resource_demands).collect();
        let mut simplex = CoveringSimplex::new(row_demands, self.max_bin_cost);
        let mut warm_start_columns = self.warm_start_columns.borrow_mut();
        simplex.optimize(&warm_start_columns);
        simplex.optimize(&self.columns);
        warm_start_columns.clear();
        warm_start_columns.extend(simplex.get_basic_columns().map(|(column, _)| self.columns[*column].clone()));

        let dual_values = simplex.get_dual_values();
        let mut dual_prices = RealVector::default();
        for (row, dual_value) in self.resource_rows.iter().zip(&dual_values[FIRST_RESOURCE_ROW..]) {
            dual_prices[row.dimension] = dual_value.max(0.0) / row.scale;
        }
        LpSolution {
            cost: simplex.get_objective_value(),
            bin_count: simplex.get_basic_columns().map(|(_, value)| value).sum(),
            dual_prices,
            bin_dual_price: dual_values[BIN_COUNT_ROW].max(0.0),
        }
    }
}
