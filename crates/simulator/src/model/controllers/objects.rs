//! The API objects of workloads. The scaler reads the template of a ReplicaSet, a StatefulSet or a Job only for a dry
//! run, so watch events omit it.

use berth_api::labels;
use k8s_openapi::{
    api::{apps::v1 as apps, batch::v1 as batch, core::v1 as core},
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::core::ObjectMeta;
use serde_json::{Value, json};

use super::{Revision, WorkloadId, WorkloadState};
use crate::{
    model::{
        Cluster,
        admission::build_toleration,
        node_lifecycle::{CORDON_TAINT, NOT_READY_TAINT, UNREACHABLE_TAINT},
        pod::VOLUME_NAME,
    },
    trace::Controller,
};

const DAEMON_GENERATION_ANNOTATION: &str = "deprecated.daemonset.template.generation";

/// The fields of a pod controller's object that a sync can change.
#[derive(Clone, Copy, PartialEq)]
pub struct PublishedState {
    desired_count: u32,
    pod_count: u32,
    succeeded_count: u32,
    has_failed_creation: bool,
}

/// The metadata of the workload or, with `revision`, of one of its ReplicaSets.
fn build_metadata(workload: &WorkloadState, revision: Option<u32>) -> ObjectMeta {
    let (key, id) = (&workload.spec.key, workload.id.0);
    let (name, uid) = match revision {
        Some(revision) => (format!("{}-r{revision}", key.name), format!("workload-{id}-{revision}")),
        None => (key.name.clone(), format!("workload-{id}")),
    };
    ObjectMeta { namespace: Some(key.namespace.clone()), name: Some(name), uid: Some(uid), ..Default::default() }
}

fn build_owner_references(api_version: &str, kind: &str, owner: ObjectMeta) -> Option<Vec<OwnerReference>> {
    let (api_version, kind, name, uid) = (api_version.into(), kind.into(), owner.name?, owner.uid?);
    Some(vec![OwnerReference { api_version, kind, name, uid, controller: Some(true), block_owner_deletion: None }])
}

/// The pod that the workload's controller creates for `revision`, before admission.
pub fn build_pod(workload: &WorkloadState, revision: u32) -> core::Pod {
    let core::PodTemplateSpec { metadata, spec } = (*workload.spec.template).clone();
    let (mut metadata, mut spec) = (metadata.unwrap_or_default(), spec.unwrap_or_default());
    let mut add_label =
        |key: &str| _ = metadata.labels.get_or_insert_default().insert(key.into(), revision.to_string());
    let owner_type = match workload.spec.controller {
        Controller::Deployment { .. } => {
            add_label(labels::TEMPLATE_HASH);
            Some(("apps/v1", "ReplicaSet"))
        }
        Controller::StatefulSet { .. } => {
            add_label("controller-revision-hash");
            Some(("apps/v1", "StatefulSet"))
        }
        Controller::DaemonSet => {
            add_label("pod-template-generation");
            let taints =
                [(NOT_READY_TAINT, "NoExecute"), (UNREACHABLE_TAINT, "NoExecute"), (CORDON_TAINT, "NoSchedule")];
            spec.tolerations.get_or_insert_default().extend(taints.map(|(key, effect)| build_toleration(key, effect)));
            Some(("apps/v1", "DaemonSet"))
        }
        Controller::Job { .. } => Some(("batch/v1", "Job")),
        Controller::Operator { .. } => Some(("example.com/v1", "Operator")),
        Controller::Workflow => Some(("example.com/v1", "Workflow")),
        Controller::None => None,
    };
    if workload.spec.has_volume() {
        let claim = Some(core::PersistentVolumeClaimVolumeSource {
            claim_name: workload.spec.get_claim_name(0),
            read_only: None,
        });
        let volume = core::Volume { name: VOLUME_NAME.into(), persistent_volume_claim: claim, ..Default::default() };
        spec.volumes.get_or_insert_default().insert(0, volume);
    }
    let owner = build_metadata(workload, owner_type.filter(|(_, kind)| *kind == "ReplicaSet").and(Some(revision)));
    metadata.namespace = owner.namespace.clone();
    metadata.owner_references =
        owner_type.and_then(|(api_version, kind)| build_owner_references(api_version, kind, owner));
    core::Pod { metadata, spec: Some(spec), status: None }
}

fn to_int32(count: impl TryInto<i32>) -> Option<i32> {
    count.try_into().ok()
}

impl Cluster {
    /// The workload with the pod controller of this UID, and the revision of the pods that it would create.
    pub fn find_controller(&self, uid: &str) -> Option<(&WorkloadState, &Revision)> {
        let mut numbers = uid.strip_prefix("workload-")?.split('-');
        let workload = self.workloads.get(numbers.next()?.parse::<usize>().ok()?).filter(|it| !it.is_deleted)?;
        let revision = numbers.next().map_or(Some(workload.get_latest_revision()), |text| text.parse().ok())?;
        Some((workload, workload.revisions.get(&revision)?))
    }

    /// The part of a built-in controller's object from which the scaler derives its next pod.
    pub fn read_controller(&self, uid: &str) -> Option<Value> {
        let (workload, revision) = self.find_controller(uid)?;
        let core::Pod { metadata, spec, .. } = &*revision.template.original.object;
        let claim_templates = match workload.spec.controller {
            Controller::StatefulSet { .. } if workload.spec.has_volume() => {
                json!([{"metadata": {"name": VOLUME_NAME}}])
            }
            Controller::Operator { .. } | Controller::Workflow => return None,
            _ => Value::Null,
        };
        Some(
            json!({"spec": {"template": {"metadata": metadata, "spec": spec}, "volumeClaimTemplates": claim_templates}}),
        )
    }

    /// Writes the object that a user has edited.
    pub(super) fn publish_spec(&mut self, id: WorkloadId) {
        let workload = &self.workloads[id.0];
        let mut metadata = build_metadata(workload, None);
        match &workload.spec.controller {
            _ if workload.is_deleted => {}
            Controller::Deployment { strategy, .. } => {
                let (replicas, strategy) = (to_int32(workload.spec.replicas), Some(strategy.clone()));
                let spec = apps::DeploymentSpec { replicas, strategy, ..Default::default() };
                self.store.write(apps::Deployment { metadata, spec, status: None }, self.now);
            }
            Controller::DaemonSet => {
                let generation = workload.get_latest_revision().to_string();
                metadata.annotations = Some([(DAEMON_GENERATION_ANNOTATION.into(), generation)].into());
                let spec = apps::DaemonSetSpec { template: (*workload.spec.template).clone(), ..Default::default() };
                self.store.write(apps::DaemonSet { metadata, spec, status: None }, self.now);
            }
            _ => self.publish_status(id),
        }
    }

    /// Writes the objects of the workload's pod controllers that have changed.
    pub(super) fn publish_status(&mut self, id: WorkloadId) {
        let Self { workloads, pods, store, now, .. } = self;
        let workload = &workloads[id.0];
        let is_deployment = matches!(workload.spec.controller, Controller::Deployment { .. });
        let mut changes = Vec::new();
        for (&number, revision) in workload.revisions.iter().rev().take(if is_deployment { usize::MAX } else { 1 }) {
            let is_idle =
                revision.replicas == 0 && revision.published.is_some_and(|it| it.desired_count + it.pod_count == 0);
            if is_deployment && is_idle {
                continue;
            }
            let active = pods.resolve(&workload.pods).filter(|pod| !pod.is_orphaned && !pod.is_terminating());
            let state = PublishedState {
                desired_count: if is_deployment { revision.replicas } else { workload.spec.replicas },
                pod_count: active.filter(|pod| !is_deployment || pod.revision == number).count() as u32,
                succeeded_count: workload.succeeded_count,
                has_failed_creation: workload.has_failed_creation,
            };
            if revision.published == Some(state) {
                continue;
            }
            changes.push((number, state));
            match workload.spec.controller {
                Controller::Deployment { .. } => _ = store.write(build_replica_set(workload, number, state), *now),
                Controller::StatefulSet { is_parallel, .. } => {
                    _ = store.write(build_stateful_set(workload, is_parallel, state), *now)
                }
                Controller::Job { completions } => _ = store.write(build_job(workload, completions, state), *now),
                _ => {}
            }
        }
        for (number, state) in changes {
            workloads[id.0].revisions.entry(number).and_modify(|revision| revision.published = Some(state));
        }
    }

    pub(super) fn delete_replica_set(&mut self, id: WorkloadId, revision: u32) {
        self.workloads[id.0].revisions.remove(&revision);
        self.store.remove::<apps::ReplicaSet>(&format!("{}-r{revision}", self.workloads[id.0].spec.key));
    }

    pub(super) fn unpublish_workload(&mut self, id: WorkloadId) {
        let key = self.workloads[id.0].spec.key.to_string();
        self.store.remove::<apps::Deployment>(&key);
        self.store.remove::<apps::StatefulSet>(&key);
        self.store.remove::<apps::DaemonSet>(&key);
        self.store.remove::<batch::Job>(&key);
        let revisions = Vec::from_iter(self.workloads[id.0].revisions.keys().copied());
        revisions.into_iter().for_each(|revision| self.delete_replica_set(id, revision));
    }
}

fn build_replica_set(workload: &WorkloadState, revision: u32, state: PublishedState) -> apps::ReplicaSet {
    let owner_references = build_owner_references("apps/v1", "Deployment", build_metadata(workload, None));
    let failure = state.has_failed_creation.then(|| {
        let (type_, status) = (Some("ReplicaFailure".into()), Some("True".into()));
        vec![apps::ReplicaSetCondition { type_, status, ..Default::default() }]
    });
    let (replicas, min_ready_seconds) = (to_int32(state.desired_count), to_int32(workload.get_min_ready().as_secs()));
    apps::ReplicaSet {
        metadata: ObjectMeta { owner_references, ..build_metadata(workload, Some(revision)) },
        spec: apps::ReplicaSetSpec { replicas, min_ready_seconds, ..Default::default() },
        status: Some(apps::ReplicaSetStatus {
            replicas: state.pod_count as i32,
            conditions: failure,
            ..Default::default()
        }),
    }
}

fn build_stateful_set(workload: &WorkloadState, is_parallel: bool, state: PublishedState) -> apps::StatefulSet {
    let (replicas, pod_management_policy) = (to_int32(state.desired_count), is_parallel.then(|| "Parallel".into()));
    apps::StatefulSet {
        metadata: build_metadata(workload, None),
        spec: apps::StatefulSetSpec { replicas, pod_management_policy, ..Default::default() },
        status: Some(apps::StatefulSetStatus { replicas: state.pod_count as i32, ..Default::default() }),
    }
}

fn build_job(workload: &WorkloadState, completions: u32, state: PublishedState) -> batch::Job {
    let complete = || batch::JobCondition { type_: "Complete".into(), status: "True".into(), ..Default::default() };
    let (parallelism, active, succeeded) =
        (to_int32(state.desired_count), to_int32(state.pod_count), to_int32(state.succeeded_count));
    let conditions = (state.succeeded_count >= completions).then(|| vec![complete()]);
    batch::Job {
        metadata: build_metadata(workload, None),
        spec: Some(batch::JobSpec { parallelism, completions: to_int32(completions), ..Default::default() }),
        status: Some(batch::JobStatus { active, succeeded, conditions, ..Default::default() }),
    }
}
