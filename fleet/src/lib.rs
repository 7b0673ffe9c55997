//! A multi-cluster scheduler and controller: propagates the objects that users apply to a hub to member clusters.
//!
//! ```text
//! hub watches ─────┐                       ┌─▶ ScheduleGroup ─▶ apply to targets ─▶ delete stale copies
//!                  ├─▶ state ─▶ reconciler ┤
//! member watches ──┘                │      └─▶ status of objects, Clusters and policies
//!                           model, scheduler
//! ```
//!
//! [`model`] and [`scheduler`] are pure. The reconciler reads only the cached state, and enqueues writes. The durable
//! state is in ScheduleGroups, which are stored before any write to a member, and in the metadata of each copy.

mod client;
mod context;
mod controller;
mod credentials;
mod discovery;
mod error;
mod hub;
mod member;
mod membership;
mod metrics;
pub mod model;
mod object_store;
mod rbac;
mod readiness;
mod reconciler;
pub mod scheduler;
mod state;
mod status;
mod write_queue;

pub use crate::{
    client::NAMESPACE,
    context::ControllerOptions,
    controller::run_controller,
    credentials::MemberAccess,
    error::FleetError,
    membership::{JoinOptions, LeaveOptions, join_member, remove_member},
    status::{FleetStatus, fetch_status},
};
