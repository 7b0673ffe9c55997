//! The objects that affect one ElasticWorkload, and the conditions that block its reconciliation.

use std::{collections::BTreeMap, sync::Arc};

use berth_api::{elastic_workload::ElasticWorkload, labels};
use berth_config::Settings;
use itertools::Itertools;
use jiff::Timestamp;
use k8s_openapi::api::{autoscaling::v2::HorizontalPodAutoscaler, core::v1::Pod};
use kube::{ResourceExt, core::Selector};
use strum::IntoStaticStr;

use crate::{
    deployment::PartialDeployment,
    replica_set::ReplicaSetSnapshot,
    validation::{FieldError, validate_spec, validate_zone_constraints},
};

/// The input of one reconciliation. Every object is in the namespace of `workload`.
pub struct ObservedState {
    pub workload: Arc<ElasticWorkload>,
    /// The Deployments whose names satisfy [`matches_tier_name`].
    pub deployments: Vec<Arc<PartialDeployment>>,
    /// Present if `deployments` were read from the API server instead of the cache.
    pub replica_sets: Option<ReplicaSetSnapshot>,
    /// The other ElasticWorkloads with the same source.
    pub competing_workloads: Vec<Arc<ElasticWorkload>>,
    /// The autoscalers whose target Deployments satisfy [`matches_tier_name`].
    pub autoscalers: Vec<Arc<HorizontalPodAutoscaler>>,
    /// The number of pods that are due for spillover, by their unit label. The source's pods have no such label.
    pub unschedulable_counts: BTreeMap<Option<String>, u32>,
    /// Truncated to seconds, which is the precision that the API server stores.
    pub now: Timestamp,
}

/// The reason that an ElasticWorkload's spec cannot be applied. The variant's name is the condition's `reason`.
#[derive(Clone, Debug, PartialEq, thiserror::Error, IntoStaticStr)]
pub enum BlockedReason {
    #[error("{0}")]
    InvalidSpec(String),
    #[error("the Deployment {0} does not exist")]
    SourceMissing(String),
    #[error("the Deployment {name} belongs to {owner}")]
    SourceClaimed { name: String, owner: String },
    #[error("the Deployment {0} exists and is not a clone of the source; remove it, or rename the unit")]
    NameTaken(String),
    #[error("the HorizontalPodAutoscaler {name} scales the Deployment {target}; target this ElasticWorkload instead")]
    AutoscalerConflict { name: String, target: String },
    #[error("{0}")]
    WriteRefused(String),
}

/// Whether `deployment_name` could be the name of the source of `workload` or of one of its clones.
pub fn matches_tier_name(workload: &ElasticWorkload, deployment_name: &str) -> bool {
    let suffix = deployment_name.strip_prefix(&workload.spec.source_target.name);
    suffix.is_some_and(|suffix| suffix.is_empty() || suffix.starts_with("-unit-"))
}

pub fn get_target_deployment(autoscaler: &HorizontalPodAutoscaler) -> Option<&str> {
    let target = &autoscaler.spec.scale_target_ref;
    (target.kind == "Deployment").then_some(&target.name)
}

/// The finalizer also records that `workload` has claimed its source.
pub fn has_finalizer(workload: &ElasticWorkload) -> bool {
    workload.finalizers().iter().any(|finalizer| finalizer == labels::RESTORE_REPLICAS_FINALIZER)
}

/// Orders the workloads that compete for a source: the lowest key wins. A workload that has claimed the source keeps
/// it. Among the others, the resource version breaks ties within one second.
fn get_claim_order(workload: &ElasticWorkload) -> impl Ord {
    let is_unclaimed = !has_finalizer(workload);
    let version = workload.resource_version().and_then(|version| version.parse::<u64>().ok());
    (is_unclaimed, workload.creation_timestamp(), version.filter(|_| is_unclaimed), workload.name_any())
}

fn check_field_errors(errors: &[FieldError]) -> Result<(), BlockedReason> {
    if errors.is_empty() { Ok(()) } else { Err(BlockedReason::InvalidSpec(errors.iter().join("; "))) }
}

impl ObservedState {
    /// Creates a state with no other objects than `workload` and `deployments`.
    pub fn new(workload: Arc<ElasticWorkload>, deployments: Vec<Arc<PartialDeployment>>, now: Timestamp) -> Self {
        Self {
            workload,
            deployments,
            replica_sets: None,
            competing_workloads: Vec::new(),
            autoscalers: Vec::new(),
            unschedulable_counts: BTreeMap::new(),
            now,
        }
    }

    pub fn find_deployment(&self, name: &str) -> Option<&Arc<PartialDeployment>> {
        self.deployments.iter().find(|deployment| deployment.metadata.name.as_deref() == Some(name))
    }

    /// Lists the existing clones, including those of removed units.
    pub fn list_clones(&self) -> impl Iterator<Item = &Arc<PartialDeployment>> {
        self.deployments.iter().filter(|deployment| self.is_clone(deployment))
    }

    fn is_clone(&self, deployment: &PartialDeployment) -> bool {
        deployment
            .get_unit_name()
            .is_some_and(|unit| self.workload.spec.format_clone_name(unit) == deployment.name_any())
    }

    /// Returns the source, unless it is missing or belongs to another workload.
    pub fn get_source(&self) -> Result<&Arc<PartialDeployment>, BlockedReason> {
        let name = &self.workload.spec.source_target.name;
        let source = self.find_deployment(name).filter(|source| !source.is_terminating());
        let source = source.ok_or_else(|| BlockedReason::SourceMissing(name.clone()))?;
        let owner = if let Some(competitor) = self.find_preferred_competitor() {
            format!("the ElasticWorkload {}", competitor.name_any())
        } else if let Some(unit_name) = source.get_unit_name() {
            format!("the unit {unit_name} of another ElasticWorkload")
        } else {
            return Ok(source);
        };
        Err(BlockedReason::SourceClaimed { name: name.clone(), owner })
    }

    /// Returns the competing workload that takes precedence over this one, if any.
    fn find_preferred_competitor(&self) -> Option<&Arc<ElasticWorkload>> {
        let competitors = self.competing_workloads.iter();
        let eligible = competitors.filter(|other| has_finalizer(other) || validate_spec(&other.spec).is_empty());
        let first = eligible.min_by_key(|other| get_claim_order(other))?;
        (get_claim_order(first) < get_claim_order(&self.workload)).then_some(first)
    }

    /// Returns the source's selector, which matches the ReplicaSets and pods of every tier.
    pub fn get_selector(&self) -> Option<Selector> {
        Selector::try_from(self.get_source().ok()?.spec.selector.clone()).ok()
    }

    /// Returns the source, or the first reason that its replicas cannot be distributed.
    pub fn check_preconditions(&self, settings: &Settings) -> Result<&Arc<PartialDeployment>, BlockedReason> {
        let spec = &self.workload.spec;
        check_field_errors(&validate_spec(spec))?;
        let source = self.get_source()?;
        let template = source.spec.template.clone().into();
        check_field_errors(&validate_zone_constraints(spec, &template, &source.spec.selector, settings))?;
        self.check_autoscaler_conflict(&spec.source_target.name)?;
        for name in spec.elastic_unit.iter().map(|unit| spec.format_clone_name(&unit.name)) {
            if self.find_deployment(&name).is_some_and(|existing| !self.is_clone(existing)) {
                return Err(BlockedReason::NameTaken(name));
            }
            self.check_autoscaler_conflict(&name)?;
        }
        Ok(source)
    }

    /// Fails if a HorizontalPodAutoscaler targets the Deployment `target`.
    pub fn check_autoscaler_conflict(&self, target: &str) -> Result<(), BlockedReason> {
        let conflicting =
            self.autoscalers.iter().filter(|autoscaler| get_target_deployment(autoscaler) == Some(target));
        match conflicting.map(|autoscaler| autoscaler.name_any()).min() {
            Some(name) => Err(BlockedReason::AutoscalerConflict { name, target: target.to_owned() }),
            None => Ok(()),
        }
    }

    /// Whether spillover is enabled and a tier has unavailable replicas, so that unschedulable pods must be counted.
    pub fn is_spillover_possible(&self) -> bool {
        let has_unavailable =
            |tier: &Arc<PartialDeployment>| tier.get_tier_state().count_serving() < tier.spec.replicas;
        self.workload.spec.spillover.is_some()
            && self.get_source().is_ok_and(|source| self.list_clones().chain([source]).any(has_unavailable))
    }

    /// Counts each of `unbound_pods` that has been unschedulable for at least `spillover.afterSeconds`.
    pub fn record_unschedulable_pods(&mut self, unbound_pods: &[Pod]) {
        let Some(spillover) = &self.workload.spec.spillover else { return };
        let cutoff_second = self.now.as_second() - i64::from(spillover.after_seconds);
        for pod in unbound_pods {
            if get_unschedulable_since(pod).is_some_and(|since| since.as_second() <= cutoff_second) {
                *self.unschedulable_counts.entry(pod.labels().get(labels::UNIT).cloned()).or_default() += 1;
            }
        }
    }
}

fn get_unschedulable_since(pod: &Pod) -> Option<Timestamp> {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let condition = conditions.find(|condition| condition.reason.as_deref() == Some("Unschedulable"))?;
    Some(condition.last_transition_time.as_ref()?.0)
}
