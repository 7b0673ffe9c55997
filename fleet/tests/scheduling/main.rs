//! The fleet's model and scheduler, without I/O.

// Clippy exempts only the test functions themselves, not their helpers.
#![allow(clippy::panic, clippy::unwrap_used)]

mod capacity;
mod custom_kinds;
mod division;
mod failover;
mod hashes;
mod manifests;
mod node_pools;
mod policies;
mod properties;
mod quotas;
mod speed;
mod spreads;
mod status;
mod test_fleet;
