//! Hashes of the hub's objects.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::Value;
use sha2::{Digest, Sha256};

/// Returns a hash of `value` that is valid only within this process, and must never be stored.
pub fn compute_digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Returns the first 64 bits of the SHA-256 of `value` as compact JSON with sorted keys. The result is stored, so the
/// algorithm must not change.
pub fn hash_json(mut value: Value) -> u64 {
    value.sort_all_objects();
    Sha256::digest(value.to_string())[..8].iter().fold(0, |hash, byte| hash << 8 | u64::from(*byte))
}
