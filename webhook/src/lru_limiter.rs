//! A limit on a shared resource. Acquisition never waits: at capacity, the least recently used permits are evicted, so
//! slow clients cannot starve the others.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;

/// Each permit has an `EvictionHandle`, which is dropped when the permit is evicted or released.
pub struct LruLimiter<EvictionHandle> {
    capacity: usize,
    state: Mutex<LimiterState<EvictionHandle>>,
}

struct LimiterState<EvictionHandle> {
    /// The size and handle of each permit, by an increasing ID: the least recently used comes first.
    permits: BTreeMap<u64, (usize, EvictionHandle)>,
    last_id: u64,
    total_size: usize,
}

pub struct LruPermit<EvictionHandle> {
    limiter: Arc<LruLimiter<EvictionHandle>>,
    id: u64,
}

impl<EvictionHandle> LruLimiter<EvictionHandle> {
    pub fn new(capacity: usize) -> Arc<Self> {
        let state = LimiterState { permits: BTreeMap::new(), last_id: 0, total_size: 0 };
        Arc::new(Self { capacity, state: Mutex::new(state) })
    }

    pub fn acquire(self: &Arc<Self>, size: usize, handle: EvictionHandle) -> LruPermit<EvictionHandle> {
        let id = self.state.lock().insert(size, handle, self.capacity);
        LruPermit { limiter: self.clone(), id }
    }
}

impl<EvictionHandle> LimiterState<EvictionHandle> {
    /// Evicts permits until `size` fits in `capacity`, and returns the ID of the new permit.
    fn insert(&mut self, size: usize, handle: EvictionHandle, capacity: usize) -> u64 {
        self.total_size += size;
        while self.total_size > capacity
            && let Some((_, (evicted_size, _evicted_handle))) = self.permits.pop_first()
        {
            self.total_size -= evicted_size;
        }
        self.last_id += 1;
        self.permits.insert(self.last_id, (size, handle));
        self.last_id
    }

    fn remove(&mut self, id: u64) -> Option<EvictionHandle> {
        let (size, handle) = self.permits.remove(&id)?;
        self.total_size -= size;
        Some(handle)
    }
}

impl<EvictionHandle> LruPermit<EvictionHandle> {
    /// Makes this the most recently used permit, and resizes it to `size`. Does nothing if it was evicted.
    pub fn refresh(&mut self, size: usize) {
        let mut state = self.limiter.state.lock();
        if let Some(handle) = state.remove(self.id) {
            self.id = state.insert(size, handle, self.limiter.capacity);
        }
    }
}

impl<EvictionHandle> Drop for LruPermit<EvictionHandle> {
    fn drop(&mut self) {
        // The binding makes the handle drop after the lock is released.
        let _handle = self.limiter.state.lock().remove(self.id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_permits_are_evicted_until_the_total_fits() {
        let limiter = LruLimiter::new(10);
        let acquire = |size| {
            let eviction_handle = Arc::new(());
            (Arc::downgrade(&eviction_handle), limiter.acquire(size, eviction_handle))
        };
        let mut permits = vec![acquire(3), acquire(3), acquire(3)];
        permits[0].1.refresh(3);
        permits.push(acquire(3));
        let count_handles = |permits: &[(std::sync::Weak<()>, _)]| {
            permits.iter().map(|(handle, _)| handle.strong_count()).collect::<Vec<_>>()
        };
        assert_eq!(count_handles(&permits), [1, 0, 1, 1]);

        permits[1].1.refresh(10);
        permits[2].1.refresh(7);
        assert_eq!(count_handles(&permits), [0, 0, 1, 1]);

        permits[2] = acquire(0);
        permits.push(acquire(7));
        assert_eq!(count_handles(&permits), [0, 0, 1, 1, 1]);
    }
}
