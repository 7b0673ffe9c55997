//! Reconciliations on an in-memory cluster, in which pods become available only when a test starts them.

use std::sync::Arc;

use berth_api::{
    elastic_workload::{ElasticWorkload, ElasticWorkloadStatus},
    labels,
};
use berth_config::Settings;
use jiff::Timestamp;
use k8s_openapi::api::autoscaling::v2::HorizontalPodAutoscaler;
use kube::ResourceExt;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::*;

fn build_object<K: DeserializeOwned>(mut base: Value, patch: Value) -> Arc<K> {
    json_patch::merge(&mut base, &patch);
    Arc::new(serde_json::from_value(base).unwrap())
}

fn build_workload(patch: Value) -> Arc<ElasticWorkload> {
    let source = json!({"kind": "Deployment", "name": "shop", "min": 2, "max": 4});
    let spec = json!({"replicas": 6, "sourceTarget": source, "elasticUnit": [{"name": "spot"}]});
    build_object(json!({"metadata": {"name": "shop", "uid": "1", "resourceVersion": "10"}, "spec": spec}), patch)
}

fn build_deployment(patch: Value) -> Arc<PartialDeployment> {
    let template = json!({"metadata": {"labels": {"app": "shop"}}, "spec": {"containers": [{"image": "shop:1"}]}});
    let spec = json!({"replicas": 6, "selector": {"matchLabels": {"app": "shop"}}, "template": template});
    build_object(json!({"metadata": {"name": "shop", "uid": "2"}, "spec": spec}), patch)
}

fn build_autoscaler(target: &str) -> Arc<HorizontalPodAutoscaler> {
    let spec = json!({"maxReplicas": 9, "scaleTargetRef": {"kind": "Deployment", "name": target}});
    build_object(json!({"metadata": {"name": "cpu"}, "spec": spec}), json!({}))
}

impl ObservedState {
    /// A workload that has just been applied to a Deployment of six available replicas.
    fn build_initial(workload_patch: Value, source_patch: Value) -> Self {
        let mut observed =
            Self::new(build_workload(workload_patch), vec![build_deployment(source_patch)], Timestamp::UNIX_EPOCH);
        observed.start_pods("shop");
        observed
    }

    fn build_converged(workload_patch: Value, source_patch: Value) -> Self {
        let mut observed = Self::build_initial(workload_patch, source_patch);
        observed.converge();
        observed
    }

    fn converge(&mut self) {
        while !self.reconcile().is_empty() {
            let names: Vec<_> = self.deployments.iter().map(|deployment| deployment.name_any()).collect();
            names.iter().for_each(|name| self.start_pods(name));
        }
    }

    fn edit_deployment(&mut self, name: &str) -> &mut PartialDeployment {
        Arc::make_mut(self.deployments.iter_mut().find(|deployment| deployment.name_any() == name).unwrap())
    }

    fn start_pods(&mut self, name: &str) {
        let deployment = self.edit_deployment(name);
        let (pod_count, status) = (Some(deployment.spec.replicas as i32), &mut deployment.status);
        (status.replicas, status.updated_replicas, status.available_replicas) = (pod_count, pod_count, pod_count);
        status.observed_generation = deployment.metadata.generation;
    }

    fn change_image(&mut self, name: &str) {
        let deployment = self.edit_deployment(name);
        deployment.spec.template = json!({"metadata": {"labels": {"app": "shop"}}, "spec": {"containers": []}}).into();
        deployment.status.updated_replicas = None;
    }

    /// Runs one reconciliation, applies its writes and returns their descriptions.
    fn reconcile(&mut self) -> Vec<String> {
        let (status, writes) = match compute_decision(self, &Settings::default()) {
            ReconcileDecision::Blocked(reason) => (build_blocked_status(self, &reason), Vec::new()),
            ReconcileDecision::Apply(desired) => (build_status(self, &desired), desired.list_writes()),
            ReconcileDecision::AddFinalizer { replicas } => {
                let workload = Arc::make_mut(&mut self.workload);
                (workload.metadata.finalizers, workload.spec.replicas) =
                    (Some(vec![labels::RESTORE_REPLICAS_FINALIZER.into()]), Some(replicas));
                return self.reconcile();
            }
            ReconcileDecision::RemoveFinalizer => {
                Arc::make_mut(&mut self.workload).metadata.finalizers = None;
                return Vec::new();
            }
        };
        Arc::make_mut(&mut self.workload).status = Some(status);
        writes.into_iter().map(|write| self.apply_write(write)).collect()
    }

    fn apply_write(&mut self, write: DeploymentWrite) -> String {
        let kind: &str = (&write).into();
        let (name, replicas) = match write {
            DeploymentWrite::Create(clone) => {
                self.deployments.push(Arc::new((*clone).clone()));
                (clone.name_any(), clone.spec.replicas)
            }
            DeploymentWrite::Update { desired: clone, .. } => {
                let stored = self.edit_deployment(&clone.name_any());
                (stored.metadata, stored.spec) = (clone.metadata, clone.spec);
                stored.status.updated_replicas = None;
                (stored.name_any(), stored.spec.replicas)
            }
            DeploymentWrite::Scale { current, replicas } => {
                let stored = self.edit_deployment(&current.name_any());
                stored.spec.replicas = replicas;
                stored.metadata.managed_fields = serde_json::from_value(json!([{"manager": FIELD_MANAGER}])).unwrap();
                (stored.name_any(), replicas)
            }
            DeploymentWrite::Delete(current) => {
                self.deployments.retain(|deployment| deployment.name_any() != current.name_any());
                (current.name_any(), 0)
            }
        };
        format!("{kind} {name} {replicas}")
    }

    fn get_status(&self) -> &ElasticWorkloadStatus {
        self.workload.status.as_ref().unwrap()
    }

    fn format_condition(&self, type_: &str) -> Option<String> {
        let condition = self.get_status().conditions.iter().find(|condition| condition.type_ == type_)?;
        Some(format!("{} {}: {}", condition.status, condition.reason, condition.message))
    }

    fn delete_workload(&mut self) {
        Arc::make_mut(&mut self.workload).metadata.deletion_timestamp = Some(self.now.into());
    }
}

const NO_WRITES: [&str; 0] = [];

#[test]
fn the_source_scales_in_only_once_its_clone_is_available_and_then_writes_stop() {
    let mut observed = ObservedState::build_initial(json!({}), json!({}));
    assert_eq!(observed.reconcile(), ["create shop-unit-spot 2"]);
    assert_eq!(observed.reconcile(), NO_WRITES);
    assert_eq!(observed.format_condition("Ready").unwrap(), "True Moving: available: shop 6/4, shop-unit-spot 0/2");
    observed.start_pods("shop-unit-spot");
    assert_eq!(observed.reconcile(), ["scale shop 4"]);

    observed.start_pods("shop");
    observed.converge();
    let steady_status = observed.get_status().clone();
    assert_eq!(
        (&*steady_status.split, &*steady_status.selector, steady_status.replicas, &steady_status.resets),
        ("4+2", "app=shop", 6, &None)
    );
    assert!(observed.format_condition("Ready").unwrap().starts_with("True Available"));
    observed.now += jiff::SignedDuration::from_hours(1);
    assert_eq!(observed.reconcile(), NO_WRITES);
    assert_eq!(*observed.get_status(), steady_status);
}

#[test]
fn missing_replicas_default_to_the_current_count() {
    let observed =
        ObservedState::build_converged(json!({"spec": {"replicas": null}}), json!({"spec": {"replicas": 9}}));
    assert_eq!(observed.get_status().split, "4+5");
}

#[test]
fn a_total_out_of_range_is_reported() {
    let observed = ObservedState::build_converged(json!({"spec": {"replicas": 1}}), json!({}));
    assert_eq!(observed.get_status().split, "2+0");
    assert!(observed.format_condition("OutOfRange").unwrap().starts_with("True BelowMin"));
}

#[test]
fn a_clone_has_no_tracking_metadata_and_selects_only_its_own_pods() {
    let labels = json!({
        "team": "web",
        "app.kubernetes.io/instance": "shop",
        "helm.sh/chart": "shop-1",
        "kustomize.toolkit.fluxcd.io/name": "apps",
    });
    let annotations = json!({"argocd.argoproj.io/tracking-id": "shop"});
    let observed =
        ObservedState::build_converged(json!({}), json!({"metadata": {"labels": labels, "annotations": annotations}}));
    let clone = observed.find_deployment("shop-unit-spot").unwrap();
    assert_eq!(json!(clone.labels()), json!({"team": "web", labels::UNIT: "spot"}));
    assert_eq!(clone.metadata.annotations, None);
    assert_eq!(json!(clone.spec.selector), json!({"matchLabels": {"app": "shop", labels::UNIT: "spot"}}));
}

#[test]
fn an_edited_or_deleted_clone_is_restored() {
    let mut observed = ObservedState::build_converged(json!({}), json!({}));
    observed.change_image("shop-unit-spot");
    assert_eq!(observed.reconcile(), ["update shop-unit-spot 2"]);
    observed.edit_deployment("shop-unit-spot").metadata.owner_references = None;
    assert_eq!(observed.reconcile(), ["update shop-unit-spot 2"]);
    observed.edit_deployment("shop-unit-spot").spec.replicas = 7;
    assert_eq!(observed.reconcile(), ["scale shop-unit-spot 2"]);
    observed.deployments.pop();
    assert_eq!(observed.reconcile(), ["create shop-unit-spot 2"]);
}

#[test]
fn tiers_roll_out_concurrently_unless_that_could_exceed_max_unavailable() {
    let cases = [
        (json!("25%"), json!("25%"), false),
        (json!(0), json!(1), false),
        (json!(1), json!(1), true),
        (json!("10%"), json!(0), true),
    ];
    for (max_unavailable, max_surge, is_sequential) in cases {
        let strategy = json!({"rollingUpdate": {"maxUnavailable": max_unavailable, "maxSurge": max_surge}});
        let units = json!([{"name": "a", "max": 1}, {"name": "b"}]);
        let mut observed = ObservedState::build_converged(
            json!({"spec": {"elasticUnit": units}}),
            json!({"spec": {"strategy": strategy}}),
        );
        observed.change_image("shop");
        if is_sequential {
            assert_eq!(observed.reconcile(), NO_WRITES);
            observed.start_pods("shop");
            assert_eq!(observed.reconcile(), ["update shop-unit-a 1"]);
            assert_eq!(observed.reconcile(), NO_WRITES);
            observed.start_pods("shop-unit-a");
            assert_eq!(observed.reconcile(), ["update shop-unit-b 1"]);
        } else {
            assert_eq!(observed.reconcile(), NO_WRITES, "no pod of the new template is available");
            observed.edit_deployment("shop").status.updated_replicas = Some(1);
            assert_eq!(observed.reconcile(), ["update shop-unit-a 1", "update shop-unit-b 1"]);
        }
    }
}

#[test]
fn an_empty_clone_scales_out_with_the_previous_template_during_a_stuck_rollout() {
    let mut observed = ObservedState::build_converged(json!({"spec": {"replicas": 4}}), json!({}));
    observed.change_image("shop");
    assert_eq!(observed.reconcile(), NO_WRITES);
    Arc::make_mut(&mut observed.workload).spec.replicas = Some(12);
    assert_eq!(observed.reconcile(), ["scale shop-unit-spot 8"]);
    observed.start_pods("shop");
    assert_eq!(observed.reconcile(), ["update shop-unit-spot 8"]);
}

#[test]
fn the_clone_of_a_paused_source_is_paused_only_after_its_first_sync() {
    let mut observed = ObservedState::build_initial(json!({}), json!({"spec": {"paused": true}}));
    assert_eq!(observed.reconcile(), ["create shop-unit-spot 2"]);
    assert!(!observed.edit_deployment("shop-unit-spot").spec.paused);
    observed.edit_deployment("shop-unit-spot").status.observed_generation = Some(1);
    assert_eq!(observed.reconcile(), ["update shop-unit-spot 2"]);
    assert!(observed.edit_deployment("shop-unit-spot").spec.paused);
}

#[test]
fn the_clone_of_a_removed_unit_is_deleted_once_its_replacement_is_available() {
    let mut observed = ObservedState::build_converged(json!({}), json!({}));
    Arc::make_mut(&mut observed.workload).spec.elastic_unit[0].name = "new".into();
    assert_eq!(observed.reconcile(), ["create shop-unit-new 2"]);
    assert_eq!(observed.reconcile(), NO_WRITES);
    observed.start_pods("shop-unit-new");
    assert_eq!(observed.reconcile(), ["delete shop-unit-spot 0"]);
}

#[test]
fn deletion_first_restores_the_replicas_to_the_source() {
    let mut observed = ObservedState::build_converged(json!({}), json!({}));
    observed.delete_workload();
    assert_eq!(observed.reconcile(), ["scale shop 6"]);
    assert_eq!(observed.reconcile(), NO_WRITES);
    assert!(has_finalizer(&observed.workload));
    observed.start_pods("shop");
    assert_eq!(observed.reconcile(), ["delete shop-unit-spot 0"]);
    observed.reconcile();
    assert!(!has_finalizer(&observed.workload));
}

#[test]
fn deletion_neither_waits_for_a_missing_source_nor_overrides_its_autoscaler() {
    let mut observed = ObservedState::build_converged(json!({}), json!({}));
    observed.delete_workload();
    observed.deployments.remove(0);
    assert_eq!(observed.reconcile(), NO_WRITES);
    assert!(!has_finalizer(&observed.workload));

    let mut observed = ObservedState::build_converged(json!({}), json!({}));
    observed.delete_workload();
    observed.autoscalers.push(build_autoscaler("shop"));
    assert_eq!(observed.reconcile(), ["delete shop-unit-spot 0"]);
}

#[test]
fn a_reset_is_reverted_and_repeated_resets_are_reported_until_they_stop() {
    let mut observed = ObservedState::build_converged(json!({}), json!({}));
    for generation in [5, 7] {
        assert_eq!(observed.format_condition("Contested"), None);
        let source = observed.edit_deployment("shop");
        (source.spec.replicas, source.metadata.generation) = (2, Some(generation));
        source.metadata.managed_fields = serde_json::from_value(json!([{"manager": "argocd-controller"}])).unwrap();
        assert_eq!(observed.reconcile(), ["scale shop 4"]);
    }
    assert!(
        observed
            .format_condition("Contested")
            .unwrap()
            .starts_with("True ReplicasReset: argocd-controller keeps resetting")
    );
    observed.now += jiff::SignedDuration::from_mins(16);
    observed.reconcile();
    assert_eq!(observed.format_condition("Contested"), None);
}

#[test]
fn a_blocked_workload_writes_nothing_and_reports_the_reason_in_a_condition() {
    type AddBlocker = fn(&mut ObservedState);
    let cases: [(&str, AddBlocker); 8] = [
        ("SourceMissing", |observed| observed.deployments.clear()),
        ("SourceClaimed", |observed| {
            observed
                .competing_workloads
                .push(build_workload(json!({"metadata": {"name": "z", "resourceVersion": "9"}})))
        }),
        ("SourceClaimed", |observed| {
            observed.competing_workloads.push(build_workload(
                json!({"metadata": {"name": "z", "finalizers": [labels::RESTORE_REPLICAS_FINALIZER]}}),
            ));
        }),
        ("SourceClaimed", |observed| {
            observed.deployments =
                vec![build_deployment(json!({"spec": {"selector": {"matchLabels": {labels::UNIT: "a"}}}}))];
        }),
        ("NameTaken", |observed| {
            observed.deployments.push(build_deployment(json!({"metadata": {"name": "shop-unit-spot"}})))
        }),
        ("AutoscalerConflict", |observed| observed.autoscalers.push(build_autoscaler("shop"))),
        ("AutoscalerConflict", |observed| observed.autoscalers.push(build_autoscaler("shop-unit-spot"))),
        ("InvalidSpec", |observed| observed.workload = build_workload(json!({"spec": {"sourceTarget": {"min": 5}}}))),
    ];
    for (reason, add_blocker) in cases {
        let mut observed = ObservedState::build_initial(json!({}), json!({}));
        add_blocker(&mut observed);
        assert_eq!(observed.reconcile(), NO_WRITES);
        assert!(!has_finalizer(&observed.workload));
        assert!(observed.format_condition("Accepted").unwrap().starts_with(&format!("False {reason}: ")), "{reason}");
    }
}
