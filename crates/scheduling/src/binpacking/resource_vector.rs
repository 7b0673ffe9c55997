//! Resource amounts as a fixed-size vector with saturating arithmetic.

use std::{array, ops};

use berth_api::resources::{Resource, Resources};

pub(crate) const DIMENSION_COUNT: usize = 8;
pub const CPU: usize = 0;
pub(crate) const MEMORY: usize = 1;
pub(crate) const PODS: usize = 2;
pub(crate) const GPUS: usize = 3;

/// A resource vector in the linear programs, where amounts may be fractional.
pub(super) type RealVector = [f64; DIMENSION_COUNT];

pub(super) fn compute_dot_product(left: &RealVector, right: &RealVector) -> f64 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}

/// An amount for each dimension. The caller assigns resources to the dimensions after [`GPUS`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ResourceVector(pub [u64; DIMENSION_COUNT]);

impl ResourceVector {
    pub const MAX: Self = Self([u64::MAX; DIMENSION_COUNT]);

    /// Converts the CPU, memory, pod count and GPUs of `resources`. The other dimensions are zero.
    pub fn from_standard_resources(resources: &Resources) -> Self {
        let mut vector = Self::default();
        vector.0[CPU] = resources.cpu().milli();
        vector.0[MEMORY] = resources.memory().units();
        vector.0[PODS] = resources.get(&Resource::Pods).units();
        vector.0[GPUS] = resources.gpus();
        vector
    }

    /// Returns whether `self` is at least `requests` in every dimension.
    #[inline]
    pub fn fits(&self, requests: &Self) -> bool {
        self.0.iter().zip(&requests.0).all(|(available, requested)| available >= requested)
    }

    /// Returns how many copies of `requests` fit into `self`.
    #[inline]
    pub fn count_fitting(&self, requests: &Self) -> u32 {
        let counts =
            self.0.iter().zip(&requests.0).filter_map(|(available, requested)| available.checked_div(*requested));
        counts.min().and_then(|count| count.try_into().ok()).unwrap_or(u32::MAX)
    }

    /// Returns whether `self` can replace the capacity `other`. Additional GPUs are not an advantage, because they may
    /// exceed the GPU ratio.
    pub fn dominates(&self, other: &Self) -> bool {
        self.fits(other) && self.0[GPUS] == other.0[GPUS]
    }

    /// Applies `operation` to each dimension of `self` and `other`.
    pub fn zip_with(self, other: Self, operation: impl Fn(u64, u64) -> u64) -> Self {
        Self(array::from_fn(|dimension| operation(self.0[dimension], other.0[dimension])))
    }

    /// Rounds each amount up to `significant_bits`, so that similar vectors become equal.
    pub(super) fn round_up(self, significant_bits: u32) -> Self {
        Self(self.0.map(|amount| {
            let dropped_bits = (u64::BITS - amount.leading_zeros()).saturating_sub(significant_bits);
            amount.checked_next_multiple_of(1 << dropped_bits).unwrap_or(amount)
        }))
    }

    pub(super) fn to_real(self) -> RealVector {
        self.0.map(|amount| amount as f64)
    }

    /// Converts one dimension to `f32` by way of `i64`, for which x86-64 has an instruction and for `u64` has none.
    pub(super) fn get_f32(&self, dimension: usize) -> f32 {
        self.0[dimension] as i64 as f32
    }
}

impl ops::Add for ResourceVector {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        self.zip_with(other, u64::saturating_add)
    }
}

impl ops::Sub for ResourceVector {
    type Output = Self;

    #[inline]
    fn sub(self, other: Self) -> Self {
        self.zip_with(other, u64::saturating_sub)
    }
}

impl ops::Mul<u32> for ResourceVector {
    type Output = Self;

    #[inline]
    fn mul(self, count: u32) -> Self {
        Self(self.0.map(|amount| amount.saturating_mul(count.into())))
    }
}

impl std::iter::Sum for ResourceVector {
    fn sum<I: Iterator<Item = Self>>(vectors: I) -> Self {
        vectors.fold(Self::default(), ops::Add::add)
    }
}
