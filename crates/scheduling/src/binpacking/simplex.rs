//! The revised simplex method for the covering LP: minimise `cost · x` subject to `A x >= demand` and `x >= 0`.
//!
//! Packing solves thousands of these with a few rows, and a master problem that gains columns in every iteration.
//! A dense basis inverse that is kept between calls suits both; a general solver would restart each time.

use smallvec::SmallVec;

/// A dual value below the negative of this lets the row's surplus variable enter the basis.
const DUAL_TOLERANCE: f64 = 1e-9;
/// A column enters the basis only if its dual value exceeds its cost by this fraction.
const OPTIMALITY_TOLERANCE: f64 = 1e-7;
/// The smallest pivot element.
const PIVOT_TOLERANCE: f64 = 1e-7;
/// The pivot limit is `PIVOTS_PER_ROW * row_count + BASE_PIVOTS`. It ends cycling among degenerate bases; the solution
/// is feasible after every pivot.
const PIVOTS_PER_ROW: usize = 20;
const BASE_PIVOTS: usize = 80;
/// The big-M cost of an artificial variable, as a multiple of the highest column cost.
const ARTIFICIAL_COST_FACTOR: f64 = 2.0;

/// A sparse column of `A`. `tag` identifies it in the solution.
#[derive(Clone, Debug)]
pub(super) struct LpColumn<T> {
    pub cost: f64,
    /// `(row, coefficient)` pairs.
    pub coefficients: SmallVec<(usize, f64), 6>,
    pub tag: T,
}

struct BasicVariable<T> {
    cost: f64,
    /// `None` for a surplus or artificial variable.
    tag: Option<T>,
}

pub(super) struct CoveringSimplex<T> {
    /// In column-major order.
    basis_inverse: Vec<f64>,
    basis: Vec<BasicVariable<T>>,
    /// The value of each variable in `basis`.
    primal_values: Vec<f64>,
    dual_values: Vec<f64>,
    /// A buffer for the product of `basis_inverse` and the entering column.
    direction: Vec<f64>,
}

impl<T: Clone> CoveringSimplex<T> {
    /// Starts from a basis of one artificial variable per row, each more expensive than `max_column_cost`.
    pub fn new(demand: Vec<f64>, max_column_cost: f64) -> Self {
        let row_count = demand.len();
        let artificial_cost = ARTIFICIAL_COST_FACTOR * max_column_cost;
        let mut basis_inverse = vec![0.0; row_count * row_count];
        basis_inverse.iter_mut().step_by(row_count + 1).for_each(|diagonal| *diagonal = 1.0);
        Self {
            basis_inverse,
            basis: (0..row_count).map(|_| BasicVariable { cost: artificial_cost, tag: None }).collect(),
            primal_values: demand,
            dual_values: vec![artificial_cost; row_count],
            direction: vec![0.0; row_count],
        }
    }

    /// Pivots from the current basis until none of `columns` has a negative reduced cost. Returns the pivot count.
    pub fn optimize(&mut self, columns: &[LpColumn<T>]) -> usize {
        let max_pivots = PIVOTS_PER_ROW * self.basis.len() + BASE_PIVOTS;
        for pivot_count in 0..max_pivots {
            if let Some(row) = self.find_entering_surplus() {
                self.pivot(&[(row, -1.0)], BasicVariable { cost: 0.0, tag: None });
            } else if let Some(column) = self.find_entering_column(columns) {
                self.pivot(&column.coefficients, BasicVariable { cost: column.cost, tag: Some(column.tag.clone()) });
            } else {
                return pivot_count;
            }
        }
        max_pivots
    }

    /// Returns the row with the most negative dual value.
    fn find_entering_surplus(&self) -> Option<usize> {
        let (row, dual_value) = self.dual_values.iter().enumerate().min_by(|left, right| left.1.total_cmp(right.1))?;
        (*dual_value < -DUAL_TOLERANCE).then_some(row)
    }

    /// Returns the column with the highest ratio of dual value to cost, if that exceeds one.
    fn find_entering_column<'c>(&self, columns: &'c [LpColumn<T>]) -> Option<&'c LpColumn<T>> {
        let (mut best_column, mut best_ratio) = (None, 1.0 + OPTIMALITY_TOLERANCE);
        for column in columns {
            let dual_value = self.price_column(&column.coefficients);
            if dual_value > best_ratio * column.cost {
                (best_column, best_ratio) = (Some(column), dual_value / column.cost);
            }
        }
        best_column
    }

    fn price_column(&self, coefficients: &[(usize, f64)]) -> f64 {
        coefficients.iter().map(|(row, coefficient)| self.dual_values[*row] * coefficient).sum()
    }

    /// Brings `entering`, whose column has `coefficients`, into the basis in place of the ratio test's minimum.
    fn pivot(&mut self, coefficients: &[(usize, f64)], entering: BasicVariable<T>) {
        let row_count = self.basis.len();
        self.direction.fill(0.0);
        for (row, coefficient) in coefficients {
            add_scaled(&mut self.direction, &self.basis_inverse[row * row_count..][..row_count], *coefficient);
        }
        let ratios = (0..row_count)
            .filter(|&row| self.direction[row] > PIVOT_TOLERANCE)
            .map(|row| (self.primal_values[row].max(0.0) / self.direction[row], row));
        let Some((step_length, leaving_row)) = ratios.min_by(|left, right| left.0.total_cmp(&right.0)) else { return };

        let reduced_cost = entering.cost - self.price_column(coefficients);
        let pivot_element = self.direction[leaving_row];
        for (column, dual_value) in self.basis_inverse.chunks_exact_mut(row_count).zip(&mut self.dual_values) {
            let factor = column[leaving_row] / pivot_element;
            if factor != 0.0 {
                add_scaled(column, &self.direction, -factor);
                column[leaving_row] = factor;
                *dual_value += reduced_cost * factor;
            }
        }
        add_scaled(&mut self.primal_values, &self.direction, -step_length);
        self.primal_values[leaving_row] = step_length;
        self.basis[leaving_row] = entering;
    }

    pub fn get_objective_value(&self) -> f64 {
        self.basis.iter().zip(&self.primal_values).map(|(variable, value)| variable.cost * value).sum()
    }

    /// Returns the marginal cost of each row's demand.
    pub fn get_dual_values(&self) -> &[f64] {
        &self.dual_values
    }

    /// Returns the tag and the value of each basic column, without surplus and artificial variables.
    pub fn get_basic_columns(&self) -> impl Iterator<Item = (&T, f64)> {
        let variables = self.basis.iter().zip(&self.primal_values);
        variables.filter_map(|(variable, value)| Some((variable.tag.as_ref()?, *value)))
    }
}

fn add_scaled(sum: &mut [f64], addend: &[f64], factor: f64) {
    sum.iter_mut().zip(addend).for_each(|(sum, addend)| *sum += factor * addend);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Feasible primal and dual solutions with equal objective values are both optimal.
    #[test]
    fn solutions_of_random_programs_satisfy_strong_duality() {
        let mut rng = fastrand::Rng::with_seed(7);
        for _ in 0..300 {
            let row_count = rng.usize(1..9);
            let demand: Vec<f64> = (0..row_count).map(|_| rng.u32(0..50).into()).collect();
            let generate_column = |tag| {
                // The first column covers every row, which makes the program feasible.
                let min_coefficient = u32::from(tag == 0);
                let coefficients = (0..row_count).map(|row| (row, rng.u32(min_coefficient..5).into())).collect();
                LpColumn { cost: rng.u32(1..20).into(), coefficients, tag }
            };
            let columns: Vec<LpColumn<usize>> = (0..30).map(generate_column).collect();
            let mut simplex = CoveringSimplex::new(demand.clone(), 500.0);
            simplex.optimize(&columns[..10]);
            simplex.optimize(&columns);

            let dual_values = simplex.get_dual_values();
            for (row, row_demand) in demand.iter().enumerate() {
                let basic_columns = simplex.get_basic_columns();
                let covered: f64 = basic_columns.map(|(tag, value)| columns[*tag].coefficients[row].1 * value).sum();
                assert!(covered > row_demand - 1e-6 && dual_values[row] > -1e-6);
            }
            assert!(columns.iter().all(|column| simplex.price_column(&column.coefficients) < column.cost + 1e-4));
            let dual_objective: f64 = demand.iter().zip(dual_values).map(|(demand, value)| demand * value).sum();
            assert!((dual_objective - simplex.get_objective_value()).abs() < 1e-4);
        }
    }
}
