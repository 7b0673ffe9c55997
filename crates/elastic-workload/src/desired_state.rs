//! Computes the desired state of an ElasticWorkload's tiers from their observed state.

use std::iter;

use berth_config::Settings;
use itertools::{Itertools, izip};
use kube::ResourceExt;

use crate::{
    deployment::PartialDeployment,
    observed_state::{BlockedReason, ObservedState, has_finalizer},
    replica_distribution::{TierState, add_spillover, compute_next_replicas, distribute_replicas},
    replica_set::{ReplicaSetSnapshot, TemplateRevision},
    tier::{DeploymentWrite, Tier, TierRole},
};

pub enum ReconcileDecision {
    Blocked(BlockedReason),
    /// Add the finalizer and set `spec.replicas`, which may be missing, before any other write.
    AddFinalizer {
        replicas: u32,
    },
    Apply(DesiredState),
    /// The workload is outside berth's namespaces, or it is being deleted and has no replicas left to restore.
    RemoveFinalizer,
}

pub struct DesiredState {
    /// The number of replicas that should be available.
    pub(crate) total_replicas: u32,
    /// The source, the units in order, and then the obsolete clones.
    pub(crate) allocations: Vec<TierAllocation>,
}

pub struct TierAllocation {
    pub tier: Tier,
    /// The tier's part of the total.
    pub base_replicas: u32,
    /// `base_replicas` plus the overflow replicas from preceding tiers.
    pub desired_replicas: u32,
    /// The count to set now. It exceeds `desired_replicas` until another tier's replacements are available.
    pub next_replicas: u32,
}

impl ReconcileDecision {
    /// Whether a write could reduce availability if the cache is stale. Only a scale-out cannot.
    pub fn requires_live_read(&self) -> bool {
        matches!(self, Self::Apply(desired) if !desired.list_writes().iter().all(DeploymentWrite::is_scale_out))
    }
}

pub fn compute_decision(observed: &ObservedState, settings: &Settings) -> ReconcileDecision {
    let workload = &observed.workload;
    if !settings.covers_namespace(workload.metadata.namespace.as_deref().unwrap_or_default()) {
        return ReconcileDecision::RemoveFinalizer;
    }
    if workload.metadata.deletion_timestamp.is_some() {
        return restore_source(observed).map_or(ReconcileDecision::RemoveFinalizer, ReconcileDecision::Apply);
    }
    let source = match observed.check_preconditions(settings) {
        Ok(source) => source,
        Err(reason) => return ReconcileDecision::Blocked(reason),
    };
    let Some(replicas) = workload.spec.replicas.filter(|_| has_finalizer(workload)) else {
        let current_counts = observed.list_clones().chain([source]).map(|deployment| deployment.spec.replicas);
        let current_total = current_counts.fold(0, u32::saturating_add);
        return ReconcileDecision::AddFinalizer { replicas: workload.spec.replicas.unwrap_or(current_total) };
    };

    let mut tiers = build_tiers(observed, source);
    let is_template_verified = tiers.iter().any(Tier::has_available_updated_pod);
    if !is_template_verified {
        use_most_available_revision(observed, source, &mut tiers);
        request_rollout_overflow(source, &mut tiers);
    }
    let bounds = workload.spec.list_bounds();
    let base_counts = distribute_replicas(replicas, &bounds);
    let desired_counts = add_spillover(&base_counts, &bounds, &list_states(&tiers));
    ReconcileDecision::Apply(DesiredState::new(observed, tiers, base_counts, desired_counts))
}

/// Builds the tier of `source` and those of its units.
fn build_tiers(observed: &ObservedState, source: &PartialDeployment) -> Vec<Tier> {
    let unit_tiers = observed.workload.spec.elastic_unit.iter().map(|unit| {
        let mut desired = Box::new(source.build_clone(&observed.workload, unit));
        let clone_name = desired.name_any();
        // A Deployment that is paused before its first sync gets no ReplicaSet, and so cannot scale.
        let current = observed.find_deployment(&clone_name);
        desired.spec.paused &= current.is_some_and(|current| current.status.observed_generation.is_some());
        Tier::new(observed, clone_name, TierRole::Unit { name: unit.name.clone(), desired })
    });
    iter::once(Tier::new(observed, source.name_any(), TierRole::Source)).chain(unit_tiers).collect()
}

/// Makes the clones that do not exist yet start from the revision of `source` that has the most available pods.
fn use_most_available_revision(observed: &ObservedState, source: &PartialDeployment, tiers: &mut [Tier]) {
    let Some(replica_sets) = &observed.replica_sets else { return };
    if tiers.iter().all(|tier| tier.current.is_some()) {
        return;
    }
    let evaluate_revision = |revision: TemplateRevision| {
        let mut source = source.clone();
        source.spec.template = revision.template;
        let tiers = build_tiers(observed, &source);
        let clone_pod_count: u32 = tiers.iter().map(|tier| count_matching_clone_pods(replica_sets, tier)).sum();
        (revision.available_count + clone_pod_count, tiers)
    };
    let candidates = replica_sets.list_revisions(source).into_iter().map(evaluate_revision);
    let Some((1.., fallback_tiers)) = candidates.max_by_key(|(available_count, _)| *available_count) else { return };
    for (tier, fallback) in tiers.iter_mut().zip(fallback_tiers).filter(|(tier, _)| tier.current.is_none()) {
        *tier = fallback;
    }
}

/// Counts the available pods of a unit's clone that have the desired template of `tier`.
fn count_matching_clone_pods(replica_sets: &ReplicaSetSnapshot, tier: &Tier) -> u32 {
    let (TierRole::Unit { desired, .. }, Some(clone)) = (&tier.role, &tier.current) else { return 0 };
    let revisions = replica_sets.list_revisions(clone).into_iter();
    revisions
        .filter(|revision| revision.template == desired.spec.template)
        .map(|revision| revision.available_count)
        .sum()
}

/// A tier with the unverified template and no available pod has no previous ReplicaSet to scale out. Its replicas
/// count as unschedulable, and so overflow, while another tier serves from a previous template.
fn request_rollout_overflow(source: &PartialDeployment, tiers: &mut [Tier]) {
    let serves_previous_template = |tier: &Tier| {
        tier.is_serving() && tier.get_if_updated().is_none_or(|deployment| deployment.count_outdated_pods() > 0)
    };
    if source.spec.strategy.rolling_update.is_some() && tiers.iter().any(serves_previous_template) {
        for tier in tiers.iter_mut().filter(|tier| !tier.is_serving() && tier.get_if_updated().is_some()) {
            tier.state.unschedulable_count = tier.state.replicas;
        }
    }
}

/// Moves every replica to the source. Returns `None` once that is complete, or if the workload has no source.
fn restore_source(observed: &ObservedState) -> Option<DesiredState> {
    let source = observed.get_source().ok().filter(|_| has_finalizer(&observed.workload))?;
    let spec = &observed.workload.spec;
    // An autoscaler that already targets the source determines its replica count.
    let specified_replicas =
        spec.replicas.filter(|_| observed.check_autoscaler_conflict(&spec.source_target.name).is_ok());
    let bounded_replicas =
        specified_replicas.map_or(0, |replicas| distribute_replicas(replicas, &spec.list_bounds()).iter().sum());
    let total = bounded_replicas.max(source.spec.replicas);

    let source_tier = Tier::new(observed, source.name_any(), TierRole::Source);
    let desired = DesiredState::new(observed, vec![source_tier], vec![total], vec![total]);
    let has_clones = desired.allocations.len() > 1;
    (has_clones || source.spec.replicas < total).then_some(desired)
}

fn list_states(tiers: &[Tier]) -> Vec<TierState> {
    tiers.iter().map(|tier| tier.state).collect()
}

impl DesiredState {
    /// Appends the clones that are not in `tiers`, with 0 desired replicas, and computes every tier's next count.
    fn new(
        observed: &ObservedState,
        mut tiers: Vec<Tier>,
        mut base_counts: Vec<u32>,
        mut desired_counts: Vec<u32>,
    ) -> Self {
        let clone_names = observed.list_clones().map(|clone| clone.name_any());
        let obsolete_names = clone_names.filter(|name| tiers.iter().all(|tier| tier.name != *name)).sorted();
        tiers.extend(obsolete_names.map(|name| Tier::new(observed, name, TierRole::Obsolete)));
        base_counts.resize(tiers.len(), 0);
        desired_counts.resize(tiers.len(), 0);

        let total_replicas = base_counts.iter().sum();
        let next_counts = compute_next_replicas(total_replicas, &desired_counts, &list_states(&tiers));
        let allocations = izip!(tiers, base_counts, desired_counts, next_counts)
            .map(|(tier, base_replicas, desired_replicas, next_replicas)| TierAllocation {
                tier,
                base_replicas,
                desired_replicas,
                next_replicas,
            })
            .collect();
        Self { total_replicas, allocations }
    }

    pub(crate) fn get_source(&self) -> &TierAllocation {
        &self.allocations[0]
    }

    pub(crate) fn list_tiers(&self) -> impl Iterator<Item = &Tier> {
        self.allocations.iter().map(|allocation| &allocation.tier)
    }

    /// Returns at most one write for each tier.
    pub fn list_writes(&self) -> Vec<DeploymentWrite> {
        let source = self.get_source().tier.current.as_deref();
        let is_sequential = source.is_some_and(PartialDeployment::requires_sequential_rollout);
        // Until a template is verified, only the first serving tier receives it. The others keep one that works.
        let is_template_verified = self.list_tiers().any(Tier::has_available_updated_pod);
        let canary_index =
            self.list_tiers().position(|tier| tier.is_serving() && !matches!(tier.role, TierRole::Obsolete));

        let build_write = |(index, allocation): (usize, &TierAllocation)| {
            let tier = &allocation.tier;
            let awaits_preceding_tier =
                is_sequential && tier.is_serving() && !self.list_tiers().take(index).all(Tier::is_rolled_out);
            let awaits_canary = !is_template_verified && canary_index.is_some_and(|canary_index| canary_index != index);
            tier.build_write(allocation.next_replicas, !awaits_preceding_tier && !awaits_canary)
        };
        self.allocations.iter().enumerate().filter_map(build_write).collect()
    }
}
