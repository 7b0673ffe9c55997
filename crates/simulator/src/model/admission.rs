//! The API server's admission chain: its own defaults, and then berth's webhook.

use std::{collections::BTreeSet, rc::Rc, sync::Arc, time::Duration};

use berth_admission::{AdmissionResult, IncomingPod, JsonPatch, is_gate_expired, mutate_pod};
use berth_api::ipc::ScalerStatus;
use berth_autoscaler::{
    elapsed,
    state::{Key, build_scoped_uid},
};
use berth_config::Settings;
use berth_scheduling::build_gate_removal_patch;
use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use kube::{ResourceExt, core::params::Patch};

use super::{
    Cluster, Timer, WorkloadId,
    node_lifecycle::{NOT_READY_TAINT, UNREACHABLE_TAINT},
    object_store::apply_patch,
    pod::{PodId, Prototype},
};

const GATE_CHECK_INTERVAL: Duration = Duration::from_secs(2);
const DEFAULT_TOLERATION_SECONDS: i64 = 300;
const REJECTION_MESSAGE: &str = "forbidden: an admission policy denied the request";

pub struct Webhook {
    settings: Arc<Settings>,
    pub scaler_status: ScalerStatus,
    /// Until then the API server skips the webhook, which fails open.
    pub outage_end: Timestamp,
    /// The scoped UIDs of the controllers whose pods were admitted, to be sent to the scaler.
    pub notifications: Vec<Key>,
    gated_pods: BTreeSet<PodId>,
    /// When a scaler was last able to launch nodes while pods were gated.
    last_available_time: Timestamp,
}

impl Webhook {
    pub fn new(settings: Arc<Settings>) -> Self {
        let (scaler_status, outage_end, notifications, gated_pods, last_available_time) = Default::default();
        Self { settings, scaler_status, outage_end, notifications, gated_pods, last_available_time }
    }

    /// Returns the patch, and whether the scaler is notified.
    fn review(&self, pod: &core::Pod, request_uid: &str, now: Timestamp) -> Result<(JsonPatch, bool), String> {
        let Some(spec) = pod.spec.as_ref().filter(|_| now >= self.outage_end) else { return Ok(Default::default()) };
        let pod = IncomingPod { metadata: &pod.metadata, spec, request_uid };
        match mutate_pod(&pod, &self.settings, &self.scaler_status) {
            (AdmissionResult::Ignored, _) => Ok(Default::default()),
            (AdmissionResult::Allowed { patch, .. }, notification) => Ok((patch, notification.is_some())),
            (AdmissionResult::Denied(message), _) => Err(message),
        }
    }
}

/// A pod template after the API server's defaults, and the result of the webhook's last patch of it.
pub struct Template {
    pub original: Rc<Prototype>,
    last_patch: Option<Vec<u8>>,
    admitted: Rc<Prototype>,
}

impl Template {
    pub fn new(mut pod: core::Pod) -> Self {
        apply_defaults(&mut pod);
        let original = Prototype::new(pod);
        Self { last_patch: None, admitted: original.clone(), original }
    }
}

fn apply_defaults(pod: &mut core::Pod) {
    let spec = pod.spec.get_or_insert_default();
    let containers = spec.containers.iter_mut().chain(spec.init_containers.iter_mut().flatten());
    for resources in containers.filter_map(|container| container.resources.as_mut()) {
        for (name, limit) in resources.limits.iter().flatten() {
            resources.requests.get_or_insert_default().entry(name.clone()).or_insert_with(|| limit.clone());
        }
    }
    let tolerations = spec.tolerations.get_or_insert_default();
    for key in [NOT_READY_TAINT, UNREACHABLE_TAINT] {
        if !tolerations.iter().any(|toleration| toleration.key.as_deref().is_none_or(|it| it == key)) {
            let toleration_seconds = Some(DEFAULT_TOLERATION_SECONDS);
            tolerations.push(core::Toleration { toleration_seconds, ..build_toleration(key, "NoExecute") });
        }
    }
}

pub fn build_toleration(key: &str, effect: &str) -> core::Toleration {
    let (key, operator, effect) = (Some(key.into()), Some("Exists".into()), Some(effect.into()));
    core::Toleration { key, operator, effect, ..Default::default() }
}

fn apply_mutation(pod: &core::Pod, patch: &JsonPatch) -> Result<core::Pod, String> {
    let Some(json) = patch.as_json() else { return Ok(pod.clone()) };
    let operations = serde_json::from_slice(json).map_err(|error| error.to_string())?;
    apply_patch(pod, &Patch::Json(operations)).map_err(|error| error.to_string())
}

impl Cluster {
    /// Returns the next replica before and after the webhook's patch.
    pub(super) fn admit_replica(
        &mut self,
        workload: WorkloadId,
        revision: u32,
        id: PodId,
    ) -> Result<(Rc<Prototype>, Rc<Prototype>), String> {
        let workload = &mut self.workloads[workload.0];
        let is_rejected = workload.rejection_time.is_some();
        let revision = workload.revisions.get_mut(&revision).filter(|_| !is_rejected).ok_or(REJECTION_MESSAGE)?;
        let Template { original, last_patch, admitted } = &mut revision.template;
        let (patch, notifies) = self.webhook.review(&original.object, &id.0.to_string(), self.now)?;
        if patch.as_json() != last_patch.as_deref() {
            *admitted = Prototype::new(apply_mutation(&original.object, &patch)?);
            *last_patch = patch.as_json().map(Vec::from);
        }
        let controller = original.get_controller_uid().filter(|_| notifies);
        self.webhook.notifications.extend(controller.map(|uid| build_scoped_uid(Some(&original.rules.namespace), uid)));
        Ok((original.clone(), admitted.clone()))
    }

    /// Returns `pod` as it would be stored.
    pub fn dry_run_pod(&self, mut pod: core::Pod) -> Result<Box<core::Pod>, String> {
        let controller = pod.owner_references().first().and_then(|owner| self.find_controller(&owner.uid));
        if controller.is_some_and(|(workload, _)| workload.rejection_time.is_some()) {
            return Err(REJECTION_MESSAGE.into());
        }
        apply_defaults(&mut pod);
        (pod.metadata.name, pod.metadata.uid) = (Some("dry-run".into()), Some("dry-run".into()));
        let (patch, _) = self.webhook.review(&pod, "dry-run", self.now)?;
        apply_mutation(&pod, &patch).map(Box::new)
    }

    pub(super) fn watch_gated_pod(&mut self, id: PodId) {
        if self.webhook.gated_pods.is_empty() {
            self.webhook.last_available_time = self.now;
            self.start_timer(GATE_CHECK_INTERVAL, Timer::GateExpiry);
        }
        self.webhook.gated_pods.insert(id);
    }

    pub(super) fn remove_expired_gates(&mut self) {
        let Self { webhook, pods, now, .. } = self;
        if webhook.scaler_status.can_launch {
            webhook.last_available_time = *now;
        }
        webhook.gated_pods.retain(|id| pods.get(*id).is_some_and(|pod| pod.prototype.has_zone_gate()));
        let downtime = elapsed(webhook.last_available_time, *now);
        let expired = pods
            .resolve(&webhook.gated_pods)
            .filter(|pod| *now >= webhook.outage_end && is_gate_expired(elapsed(pod.creation_time, *now), downtime));
        for (key, uid) in Vec::from_iter(expired.map(|pod| (pod.key.clone(), pod.get_uid()))) {
            _ = self.patch_pod(&key, &Patch::Strategic(build_gate_removal_patch(&uid)));
        }
        if !self.webhook.gated_pods.is_empty() {
            self.start_timer(GATE_CHECK_INTERVAL, Timer::GateExpiry);
        }
    }
}
