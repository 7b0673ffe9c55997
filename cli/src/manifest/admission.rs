//! Simulates the API server's defaulting and berth's admission webhook for one pod.

use std::sync::Arc;

use berth_api::node::NodeGroup;
use berth_config::Settings;
use berth_scheduling::{
    Defaults, PodError, PodInfo, Pools, SchedulingGate, UnschedulableReason, VolumeClaim, ZoneConflict, classify_pod,
    find_zone_conflict, is_marked, is_opted_in, prefers_pools, simulate_admission, simulate_pool_admission,
};
use k8s_openapi::{
    api::core::v1::{PodSpec, PodStatus},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};

/// The webhook's registration leaves this namespace out.
const EXEMPT_NAMESPACE: &str = "kube-system";

#[derive(Clone, Copy)]
pub struct AdmissionSimulator<'a> {
    pub settings: &'a Settings,
    /// Treats every pod as opted in.
    pub all_opted_in: bool,
}

pub enum AdmissionOutcome {
    /// The pod has a `nodeName`.
    Bound {
        node: String,
        pod: Arc<PodInfo>,
    },
    Pending(Arc<PodInfo>),
    /// Each replica gets a group of its own, so the pod is not mutated yet.
    PendingOnOwnNode(Arc<PodInfo>),
    Skipped(Box<SkipReason>),
    NotOptedIn,
}

/// The reason that a pod never reaches the planner.
#[derive(Clone)]
pub enum SkipReason {
    Denied(ZoneConflict),
    Unschedulable(UnschedulableReason),
    Gated(String),
    /// The pod has the cost estimate scheduling gate.
    CostEstimate(Arc<PodInfo>),
}

impl AdmissionSimulator<'_> {
    /// `template_claims` are those that a StatefulSet adds to each pod. They affect only the mutation.
    pub fn simulate_admission(
        self,
        defaults: &Defaults,
        pools: &Pools,
        meta: &ObjectMeta,
        mut spec: PodSpec,
        status: Option<&PodStatus>,
        template_claims: impl IntoIterator<Item = VolumeClaim>,
    ) -> Result<AdmissionOutcome, PodError> {
        let namespace = meta.namespace.as_deref().unwrap_or("default");
        let is_stored = meta.uid.is_some();
        let defaulted = if is_stored { Ok(()) } else { defaults.apply(namespace, &mut spec) };
        let mut pod = PodInfo::new(meta, &spec, status)?;
        if let Some(node) = spec.node_name.take().filter(|node| !node.is_empty()) {
            return Ok(AdmissionOutcome::Bound { node, pod: pod.into() });
        }
        if !self.all_opted_in && !is_opted_in(meta, self.settings) {
            return Ok(AdmissionOutcome::NotOptedIn);
        }
        let is_marked = is_marked(meta, self.settings) || self.all_opted_in && pools.is_empty();
        let is_mutable = is_marked && !is_stored && namespace != EXEMPT_NAMESPACE;
        let is_left_to_pools = is_mutable && prefers_pools(&pod, pools, self.settings);
        let is_in_default_pool = is_mutable && !is_left_to_pools;
        let denial = find_zone_conflict(&spec, self.settings).filter(|_| is_in_default_pool);
        if let Some(skip_reason) = defaulted.err().map(SkipReason::Unschedulable).or(denial.map(SkipReason::Denied)) {
            return Ok(AdmissionOutcome::Skipped(skip_reason.into()));
        }
        let own_claim_count = pod.claims.len();
        pod.claims.extend(template_claims);
        let needs_own_group = is_in_default_pool
            && !self.settings.reuse_bin_select_nodes
            && classify_pod(&pod, self.settings).is_ok_and(|mutation| mutation.get_node_group() != NodeGroup::Shared);
        let finish = |is_mutated: bool| {
            let mut pod = match pod.into() {
                pod if is_mutated => simulate_admission(pod, None, self.settings),
                pod if is_left_to_pools => simulate_pool_admission(pod, self.settings),
                pod => pod,
            };
            Arc::make_mut(&mut pod).claims.truncate(own_claim_count);
            pod
        };
        Ok(match SchedulingGate::get_effective_gate(&spec) {
            Some((SchedulingGate::CostEstimate, _)) => {
                AdmissionOutcome::Skipped(SkipReason::CostEstimate(finish(is_in_default_pool)).into())
            }
            Some((SchedulingGate::Foreign, name)) => AdmissionOutcome::Skipped(SkipReason::Gated(name.into()).into()),
            _ if needs_own_group => AdmissionOutcome::PendingOnOwnNode(finish(false)),
            _ => AdmissionOutcome::Pending(finish(is_in_default_pool)),
        })
    }
}
