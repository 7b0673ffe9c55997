//! The logic of the ElasticWorkload controller, as pure functions: no I/O, clock or async.
//!
//! An ElasticWorkload distributes one replica count over *tiers*: the source Deployment, then one clone of it for each
//! unit.
//!
//! ```text
//! ObservedState ─▶ compute_decision ─▶ DesiredState ─┬─▶ list_writes  ─▶ DeploymentWrite
//!                                                    └─▶ build_status ─▶ ElasticWorkloadStatus
//! ```
//!
//! The scaler builds the [`ObservedState`] and performs the writes. The webhook shares the validation.

#![deny(clippy::disallowed_methods)]

mod deployment;
mod desired_state;
mod observed_state;
mod pod_template;
mod replica_distribution;
mod replica_set;
mod status;
#[cfg(test)]
mod tests;
mod tier;
mod validation;

pub use deployment::{FIELD_MANAGER, PartialDeployment};
pub use desired_state::{DesiredState, ReconcileDecision, compute_decision};
pub use observed_state::{BlockedReason, ObservedState, get_target_deployment, has_finalizer, matches_tier_name};
pub use pod_template::build_unit_template;
pub use replica_distribution::{RolloutPhase, TierState, compute_next_replicas, distribute_replicas};
pub use replica_set::{PartialReplicaSet, ReplicaSetSnapshot};
pub use status::{ACCEPTED, READY, build_blocked_status, build_status, list_new_warnings};
pub use tier::DeploymentWrite;
pub use validation::{FieldError, validate_spec, validate_zone_constraints};
