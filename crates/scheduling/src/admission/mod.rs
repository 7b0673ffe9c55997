//! What happens to a pod before it is stored: the API server's defaulting, and the webhook's validation and mutation.

mod classification;
mod defaulting;
mod mutation;
mod node_scope;
mod scheduling_gates;
mod zone_conflict;

use std::sync::Arc;

use berth_config::Settings;

pub(crate) use self::{
    classification::{check_modelled, get_default_arch, select_node_group},
    mutation::compute_short_hash,
};
pub use self::{
    classification::{
        classify_pod, classify_pod_with_status, has_opt_in_label, is_marked, is_opted_in, prefers_pools,
        requires_dedicated_node,
    },
    defaulting::Defaults,
    mutation::{PodMutation, build_gpu_toleration},
    scheduling_gates::{SchedulingGate, build_gate_removal_patch},
    zone_conflict::{ZoneConflict, find_zone_conflict},
};
use crate::PodInfo;

/// Returns the opted-in `pod` as the webhook would mutate it. A pod that berth cannot provision for is unchanged.
///
/// With `reuseBinSelectNodes=false`, `nonce` names the pod's own node group. Pass `None` if `pod` represents several
/// replicas.
pub fn simulate_admission(mut pod: Arc<PodInfo>, nonce: Option<&str>, settings: &Settings) -> Arc<PodInfo> {
    if let Ok(mut mutation) = classify_pod(&pod, settings) {
        if let Some(nonce) = nonce {
            mutation = mutation.with_unique_group(&pod, nonce, settings);
        }
        mutation.apply_in_place(Arc::make_mut(&mut pod));
    }
    pod
}

/// Like [`simulate_admission`], for a pod for which [`prefers_pools`] holds. It is not restricted to any nodes.
pub fn simulate_pool_admission(mut pod: Arc<PodInfo>, settings: &Settings) -> Arc<PodInfo> {
    if let Ok(mutation) = classify_pod(&pod, settings) {
        mutation.remove_restrictions().apply_in_place(Arc::make_mut(&mut pod));
    }
    pod
}
