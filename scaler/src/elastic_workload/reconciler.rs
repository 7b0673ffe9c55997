//! Reconciles one ElasticWorkload. Each write has a precondition on the version of its own object. That does not cover
//! the other tiers, so a decision that could reduce availability is recomputed from a live read of the API server.

use std::{sync::Arc, time::Duration};

use berth_api::{
    elastic_workload::{ElasticWorkload, ElasticWorkloadStatus},
    labels,
    partial_pod::Partial,
};
use berth_autoscaler::{kubernetes_event::EventReason, patches::with_resource_version};
use berth_elastic_workload::{
    BlockedReason, DeploymentWrite, DesiredState, FIELD_MANAGER, ObservedState, PartialDeployment, PartialReplicaSet,
    ReconcileDecision, ReplicaSetSnapshot, build_blocked_status, build_status, compute_decision, has_finalizer,
    list_new_warnings,
};
use futures::future::{join_all, try_join_all};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Resource, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams, PostParams, Preconditions},
    runtime::controller::Action,
};
use serde_json::{Value, json};

use super::cache::ObjectCache;
use crate::context::Context;

const RETRY_DELAY: Duration = Duration::from_secs(5);
/// While spillover is possible, unbound pods are listed at this interval. That is too rare to justify a pod watch.
const SPILLOVER_POLL_INTERVAL: Duration = Duration::from_secs(5);
/// ReplicaSets and pods are not watched, so a decision that read them is recomputed after this interval.
const LIVE_READ_INTERVAL: Duration = Duration::from_secs(2);
/// While `status.resets` is set, its expiry is checked at this interval.
const RESET_EXPIRY_INTERVAL: Duration = Duration::from_secs(60);

pub struct ControllerContext {
    pub context: Arc<Context>,
    pub cache: ObjectCache,
}

pub async fn reconcile(workload: Arc<ElasticWorkload>, controller: Arc<ControllerContext>) -> kube::Result<Action> {
    let context = &controller.context;
    if context.check_leading().is_err() {
        return Ok(Action::requeue(RETRY_DELAY));
    }
    let _timer = context.elastic_metrics.reconcile_duration.start_timer();
    let observed = controller.cache.build_observed_state(workload, Timestamp::now());
    let mut reconciler = WorkloadReconciler { observed, context };
    let is_spillover_possible = reconciler.observed.is_spillover_possible();
    if is_spillover_possible {
        reconciler.read_unschedulable_pods().await?;
    }
    let mut decision = compute_decision(&reconciler.observed, &context.settings);
    let requires_live_read = decision.requires_live_read();
    if requires_live_read {
        reconciler.read_live_state().await?;
        if context.check_leading().is_err() {
            return Ok(Action::requeue(RETRY_DELAY));
        }
        decision = compute_decision(&reconciler.observed, &context.settings);
    }
    reconciler.execute_decision(decision).await?;

    let has_resets = reconciler.observed.workload.status.as_ref().is_some_and(|status| status.resets.is_some());
    Ok(if requires_live_read {
        Action::requeue(LIVE_READ_INTERVAL)
    } else if is_spillover_possible {
        Action::requeue(SPILLOVER_POLL_INTERVAL)
    } else if has_resets {
        Action::requeue(RESET_EXPIRY_INTERVAL)
    } else {
        Action::await_change()
    })
}

pub fn handle_error(workload: Arc<ElasticWorkload>, error: &kube::Error, _: Arc<ControllerContext>) -> Action {
    if !is_stale(error) {
        let (namespace, name) = (workload.namespace(), workload.name_any());
        tracing::warn!(namespace, name, %error, "cannot reconcile an ElasticWorkload");
    }
    Action::requeue(RETRY_DELAY)
}

/// Whether the object changed after it was cached. The watch event for that change triggers another reconciliation.
fn is_stale(error: &kube::Error) -> bool {
    let kube::Error::Api(status) = error else { return false };
    // A failed `test` of a JSON Patch is a 422 that, unlike an invalid object, has no causes.
    let is_failed_test = status.code == 422 && status.details.as_ref().is_none_or(|details| details.causes.is_empty());
    is_failed_test || status.code == 409 || status.code == 404
}

struct WorkloadReconciler<'a> {
    observed: ObservedState,
    context: &'a Context,
}

impl WorkloadReconciler<'_> {
    fn create_api<K: Resource<DynamicType = (), Scope = k8s_openapi::NamespaceResourceScope>>(&self) -> Api<K> {
        Api::namespaced(self.context.client.clone(), &self.observed.workload.namespace().unwrap_or_default())
    }

    /// Reads the cached Deployments from the API server, then their ReplicaSets, then their pods.
    async fn read_live_state(&mut self) -> kube::Result<()> {
        let api = self.create_api::<PartialDeployment>();
        let names: Vec<_> = self.observed.deployments.iter().map(|deployment| deployment.name_any()).collect();
        let mut deployments = try_join_all(names.iter().map(|name| api.get_opt(name))).await?;
        deployments.iter_mut().flatten().for_each(PartialDeployment::prune_unused);
        self.observed.deployments = deployments.into_iter().flatten().map(Arc::new).collect();

        let Some(selector) = self.observed.get_selector() else { return Ok(()) };
        let params = ListParams::default().labels_from(&selector);
        let replica_sets = self.create_api::<PartialReplicaSet>().list(&params).await?.items;
        let pods = self.create_api::<Partial<Pod>>().list(&params).await?.into_iter().map(|Partial(pod)| pod);
        self.observed.replica_sets = Some(ReplicaSetSnapshot::new(replica_sets, &Vec::from_iter(pods)));
        Ok(())
    }

    async fn read_unschedulable_pods(&mut self) -> kube::Result<()> {
        let Some(selector) = self.observed.get_selector() else { return Ok(()) };
        let params = ListParams::default().labels_from(&selector).fields("spec.nodeName=").match_any();
        let unbound_pods = self.create_api::<Partial<Pod>>().list(&params).await?.into_iter().map(|Partial(pod)| pod);
        self.observed.record_unschedulable_pods(&Vec::from_iter(unbound_pods));
        Ok(())
    }

    async fn execute_decision(&self, decision: ReconcileDecision) -> kube::Result<()> {
        let workload = &self.observed.workload;
        let list_other_finalizers = || {
            workload
                .finalizers()
                .iter()
                .map(String::as_str)
                .filter(|finalizer| *finalizer != labels::RESTORE_REPLICAS_FINALIZER)
        };
        match decision {
            ReconcileDecision::Blocked(reason) => {
                self.update_status(build_blocked_status(&self.observed, &reason)).await
            }
            ReconcileDecision::AddFinalizer { replicas } => {
                let finalizers = list_other_finalizers().chain([labels::RESTORE_REPLICAS_FINALIZER]).collect();
                self.patch_finalizers(finalizers, json!({"replicas": replicas})).await
            }
            ReconcileDecision::RemoveFinalizer if has_finalizer(workload) => {
                self.patch_finalizers(list_other_finalizers().collect(), json!({})).await
            }
            ReconcileDecision::RemoveFinalizer => Ok(()),
            ReconcileDecision::Apply(desired) => self.apply_desired_state(&desired).await,
        }
    }

    /// Sets `finalizers` and merges `spec_patch`, in one write.
    async fn patch_finalizers(&self, finalizers: Vec<&str>, spec_patch: Value) -> kube::Result<()> {
        let workload = &self.observed.workload;
        let patch =
            with_resource_version(&**workload, json!({"metadata": {"finalizers": finalizers}, "spec": spec_patch}));
        self.create_api::<ElasticWorkload>().patch(&workload.name_any(), &build_patch_params(), &patch).await?;
        self.context.elastic_metrics.record_write("finalizer");
        Ok(())
    }

    /// Writes the tiers concurrently. One failure need not stop the others, because no tier scales in before its
    /// replacements are available.
    async fn apply_desired_state(&self, desired: &DesiredState) -> kube::Result<()> {
        let status = build_status(&self.observed, desired);
        let stored_resets = self.observed.workload.status.as_ref().and_then(|stored| stored.resets.as_ref());
        // Reverting a reset erases the evidence of it, so it is recorded first. The status update triggers the
        // reconciliation that reverts it.
        if status.resets.is_some() && status.resets.as_ref() != stored_resets {
            return self.update_status(status).await;
        }
        let writes = desired.list_writes();
        let results = join_all(writes.iter().map(|write| self.execute_write(write))).await;
        // Any other error takes precedence over a stale read.
        let Some(error) = results.into_iter().filter_map(Result::err).min_by_key(is_stale) else {
            return self.update_status(status).await;
        };
        if let kube::Error::Api(response) = &error
            && response.code < 500
            && !is_stale(&error)
        {
            let reason = BlockedReason::WriteRefused(response.message.clone());
            self.update_status(build_blocked_status(&self.observed, &reason)).await?;
        }
        Err(error)
    }

    async fn execute_write(&self, write: &DeploymentWrite) -> kube::Result<()> {
        let api = self.create_api::<PartialDeployment>();
        match write {
            DeploymentWrite::Create(clone) => {
                let params = PostParams { field_manager: Some(FIELD_MANAGER.to_owned()), ..PostParams::default() };
                api.create(&params, clone).await?;
            }
            DeploymentWrite::Update { current, desired } => {
                let fields = [
                    ("/spec", json!(desired.spec)),
                    ("/metadata/labels", json!(desired.labels())),
                    ("/metadata/ownerReferences", json!(desired.owner_references())),
                ];
                self.patch_deployment(current, fields).await?;
            }
            DeploymentWrite::Scale { current, replicas } => {
                self.patch_deployment(current, [("/spec/replicas", json!(replicas))]).await?;
            }
            DeploymentWrite::Delete(current) => {
                let preconditions = Preconditions { uid: current.uid(), resource_version: current.resource_version() };
                api.delete(&current.name_any(), &DeleteParams::background().preconditions(preconditions)).await?;
            }
        }
        self.context.elastic_metrics.record_write(write.into());
        let (reason, message) = describe_write(write);
        self.record_event(reason, &message);
        Ok(())
    }

    /// Sets `fields` if the generation is unchanged. The resource version would change with every pod that becomes
    /// ready.
    async fn patch_deployment(
        &self,
        current: &PartialDeployment,
        fields: impl IntoIterator<Item = (&str, Value)>,
    ) -> kube::Result<()> {
        let preconditions =
            [("/metadata/uid", json!(current.uid())), ("/metadata/generation", json!(current.meta().generation))];
        let patch = build_json_patch(preconditions, fields)?;
        self.create_api::<PartialDeployment>().patch(&current.name_any(), &build_patch_params(), &patch).await.map(drop)
    }

    async fn update_status(&self, status: ElasticWorkloadStatus) -> kube::Result<()> {
        let workload = &self.observed.workload;
        let previous = workload.status.clone().unwrap_or_default();
        if status == previous {
            return Ok(());
        }
        let fields = [("/metadata/resourceVersion", json!(workload.resource_version())), ("/status", json!(status))];
        self.create_api::<ElasticWorkload>()
            .patch_status(&workload.name_any(), &build_patch_params(), &build_json_patch([], fields)?)
            .await?;
        self.context.elastic_metrics.record_write("status");

        for warning in list_new_warnings(&previous.conditions, &status.conditions) {
            self.record_event(EventReason::NeedsAttention, &format!("{}: {}", warning.reason, warning.message));
        }
        if let Some(resets) = status.resets.filter(|resets| previous.resets.as_ref() != Some(resets)) {
            let message = format!("reverted a change that {} made to the source's replicas", resets.manager);
            self.record_event(EventReason::ReplicasRestored, &message);
        }
        Ok(())
    }

    fn record_event(&self, reason: EventReason, message: &str) {
        self.context.events.record_event(self.observed.workload.object_ref(&()), reason, message);
    }
}

fn describe_write(write: &DeploymentWrite) -> (EventReason, String) {
    match write {
        DeploymentWrite::Create(clone) => {
            (EventReason::CloneCreated, format!("created {} at {}", clone.name_any(), clone.spec.replicas))
        }
        DeploymentWrite::Update { current: clone, .. } => {
            (EventReason::CloneUpdated, format!("updated {} to match the source", clone.name_any()))
        }
        DeploymentWrite::Scale { current, replicas } => {
            (EventReason::Scaled, format!("scaled {} from {} to {replicas}", current.name_any(), current.spec.replicas))
        }
        DeploymentWrite::Delete(clone) => (EventReason::CloneDeleted, format!("deleted {}", clone.name_any())),
    }
}

fn build_json_patch<'a>(
    tests: impl IntoIterator<Item = (&'a str, Value)>,
    fields: impl IntoIterator<Item = (&'a str, Value)>,
) -> kube::Result<Patch<()>> {
    let to_operation = |op| move |(path, value): (&str, Value)| json!({"op": op, "path": path, "value": value});
    let operations = tests.into_iter().map(to_operation("test")).chain(fields.into_iter().map(to_operation("add")));
    serde_json::from_value(operations.collect()).map(Patch::Json).map_err(kube::Error::SerdeError)
}

fn build_patch_params() -> PatchParams {
    PatchParams { field_manager: Some(FIELD_MANAGER.to_owned()), ..PatchParams::default() }
}
