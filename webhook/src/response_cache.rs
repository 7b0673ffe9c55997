//! Caches the responses for pods. Replicas arrive in bursts, and only the first must be parsed and classified.

use std::sync::Arc;

use berth_admission::AdmissionResult;
use berth_api::{ipc::PodAdmissionNotification, partial_pod::PodCacheKey};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::{
    metrics::ResultLabel,
    review::{AdmissionPhase, SerializedResponse},
};

/// Enough for about a hundred workloads in both admission phases.
const MAX_CACHE_BYTES: usize = 512 << 10;
const MAX_ENTRY_BYTES: usize = MAX_CACHE_BYTES / 8;
/// The memory that an entry uses in addition to its strings.
const ENTRY_OVERHEAD_BYTES: usize = 512;

/// Every input of a response, except the settings and the scaler's status.
#[derive(PartialEq, Eq, Hash)]
pub struct CacheKey {
    pub phase: AdmissionPhase,
    pub namespace: Option<String>,
    pub pod: PodCacheKey,
}

pub struct CacheEntry {
    pub result_label: ResultLabel,
    pub response: SerializedResponse,
    pub notification: Option<Arc<PodAdmissionNotification>>,
}

impl CacheEntry {
    pub fn new(result: &AdmissionResult, notification: Option<PodAdmissionNotification>) -> Self {
        Self {
            result_label: result.into(),
            response: SerializedResponse::from_result(result),
            notification: notification.map(Arc::new),
        }
    }
}

#[derive(Default)]
pub struct ResponseCache(Mutex<CacheState>);

#[derive(Default)]
struct CacheState {
    entries: FxHashMap<CacheKey, Arc<CacheEntry>>,
    total_bytes: usize,
}

impl ResponseCache {
    pub fn get(&self, key: &CacheKey) -> Option<Arc<CacheEntry>> {
        self.0.lock().entries.get(key).cloned()
    }

    /// Clears the cache if it is full, which costs each active workload one miss. Skips an oversized `entry`.
    pub fn insert(&self, key: CacheKey, entry: Arc<CacheEntry>) {
        let key_bytes = key.namespace.as_ref().map_or(0, String::len) + key.pod.heap_bytes();
        let entry_bytes = ENTRY_OVERHEAD_BYTES + key_bytes + entry.response.count_heap_bytes();
        if entry_bytes > MAX_ENTRY_BYTES {
            return;
        }
        let mut state = self.0.lock();
        if state.total_bytes + entry_bytes > MAX_CACHE_BYTES {
            *state = CacheState::default();
        }
        state.total_bytes += entry_bytes;
        state.entries.insert(key, entry);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn build_key(app: &str) -> CacheKey {
        let pod = serde_json::from_str(&json!({"metadata": {"labels": {"app": app}}}).to_string()).unwrap();
        CacheKey { phase: AdmissionPhase::Mutate, namespace: None, pod }
    }

    #[test]
    fn neither_many_entries_nor_an_oversized_one_exceed_the_limit() {
        let cache = ResponseCache::default();
        let insert = |app: &str| cache.insert(build_key(app), CacheEntry::new(&AdmissionResult::Ignored, None).into());
        let is_cached = |app: &str| cache.get(&build_key(app)).is_some();
        let apps: Vec<_> = (0..1_000).map(|number| format!("{number:2000}")).collect();
        apps.iter().for_each(|app| insert(app));
        assert!(apps.iter().filter(|app| is_cached(app)).count() * 2_000 <= MAX_CACHE_BYTES);

        let oversized = "a".repeat(MAX_CACHE_BYTES);
        insert(&oversized);
        assert!(!is_cached(&oversized) && is_cached(&apps[999]));
    }
}
