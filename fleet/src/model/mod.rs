//! The hub's objects, policies and groups. Pure: no I/O, clock or async.
//!
//! [`build_groups`] sorts [`HubObject`]s into [`ObjectGroup`]s by [`CompiledPolicy`] or by annotation.
//! [`ClusterOverrides`] renders an object's manifest for one cluster, and the resulting [`PropagatedObject`] reports
//! its health and status.

mod constraints;
mod field_path;
mod group;
mod hash;
mod health;
mod json;
mod key;
mod object;
mod overrides;
mod policy;
mod propagated_object;
mod sanitize;
mod shape;
mod shape_migration;
mod status_aggregation;
mod template;
mod validation;
mod workload;

pub(crate) use self::{
    constraints::ClusterSpread,
    group::format_annotated_group_id,
    hash::compute_digest,
    json::parse_count,
    key::{ELASTIC_WORKLOAD, HORIZONTAL_POD_AUTOSCALER, POD_DISRUPTION_BUDGET, SCALED_OBJECT},
    object::SETUP_FIELD_MANAGER,
    sanitize::insert_opt_in_labels,
    shape_migration::migrate_shapes,
    template::{PodDescription, format_workload_id},
    validation::MAX_LABEL_LENGTH,
};
pub use self::{
    constraints::PlacementConstraints,
    field_path::{FieldPath, FieldPathError},
    group::{ObjectGroup, build_groups},
    hash::hash_json,
    key::{ApplyPhase, GroupKind, ObjectKey},
    object::HubObject,
    overrides::ClusterOverrides,
    policy::{CompiledPolicies, CompiledPolicy},
    propagated_object::PropagatedObject,
    shape_migration::clear_outgrown_shapes,
    status_aggregation::{DeliveryState, aggregate_status},
    validation::FieldError,
    workload::GroupWorkload,
};
