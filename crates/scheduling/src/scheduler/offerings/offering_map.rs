//! A value for each offering of one catalog.

use std::ops;

use crate::{scheduler::ids::OfferingId, typed_index::TypedIndex};

#[derive(Clone)]
pub struct OfferingMap<T> {
    start: usize,
    values: Vec<T>,
}

impl<T> OfferingMap<T> {
    /// `values` are those of consecutive offerings, from the one at the index `start`.
    pub fn new(start: usize, values: Vec<T>) -> Self {
        Self { start, values }
    }

    /// `None` for an offering of another catalog.
    pub fn get(&self, offering: OfferingId) -> Option<&T> {
        self.values.get(offering.to_index().wrapping_sub(self.start))
    }
}

impl<T> ops::Index<OfferingId> for OfferingMap<T> {
    type Output = T;

    fn index(&self, offering: OfferingId) -> &T {
        &self.values[offering.to_index() - self.start]
    }
}

impl<T> ops::IndexMut<OfferingId> for OfferingMap<T> {
    fn index_mut(&mut self, offering: OfferingId) -> &mut T {
        &mut self.values[offering.to_index() - self.start]
    }
}
