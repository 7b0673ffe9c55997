//! Builds an ElasticWorkload's status. Equal input gives an equal status, so nothing is written in a steady state.

use berth_api::elastic_workload::{ElasticWorkloadStatus, Resets, SourceStatus, TierStatus};
use itertools::Itertools;
use jiff::SignedDuration;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::core::Selector;

use crate::{
    deployment::FIELD_MANAGER,
    desired_state::{DesiredState, TierAllocation},
    observed_state::{BlockedReason, ObservedState},
    tier::TierRole,
};

pub const READY: &str = "Ready";
pub const ACCEPTED: &str = "Accepted";

/// One reset of the source's replicas is a `kubectl apply`. A second within this window indicates another controller.
const RESET_WINDOW: SignedDuration = SignedDuration::from_mins(15);

/// Returns the previous status, with conditions that report `reason`.
pub fn build_blocked_status(observed: &ObservedState, reason: &BlockedReason) -> ElasticWorkloadStatus {
    let conditions =
        [READY, ACCEPTED].map(|type_| build_condition(observed, type_, false, reason.into(), &reason.to_string()));
    ElasticWorkloadStatus {
        observed_generation: observed.workload.metadata.generation.unwrap_or(0),
        conditions: conditions.into(),
        resets: None,
        ..observed.workload.status.clone().unwrap_or_default()
    }
}

/// Returns the status that applies once the writes of `desired` have succeeded.
pub fn build_status(observed: &ObservedState, desired: &DesiredState) -> ElasticWorkloadStatus {
    let previous = observed.workload.status.clone().unwrap_or_default();
    let build_tier_status = |name: &str, desired_replicas, previous: Option<&TierStatus>| match previous {
        Some(previous) if previous.desired_replicas == desired_replicas => previous.clone(),
        _ => TierStatus { name: name.to_owned(), desired_replicas, update_timestamp: Time(observed.now) },
    };
    let unit_statuses = desired.allocations.iter().filter_map(|allocation| {
        let TierRole::Unit { name, .. } = &allocation.tier.role else { return None };
        let previous_unit = previous.elastic_units_status.iter().find(|unit| unit.name == *name);
        Some(build_tier_status(name, allocation.next_replicas, previous_unit))
    });
    let source = desired.get_source();
    let previous_source = previous.source_target.as_ref().map(|source| &source.tier);
    let selector =
        source.tier.current.as_ref().and_then(|source| Selector::try_from(source.spec.selector.clone()).ok());
    let resets = count_resets(observed, source, &previous);
    let ready_replicas = desired.list_tiers().map(|tier| tier.state.count_serving()).sum();

    let mut conditions = vec![
        build_ready_condition(observed, desired, ready_replicas),
        build_condition(observed, ACCEPTED, true, "Valid", ""),
    ];
    conditions.extend(build_out_of_range_condition(observed, desired));
    conditions.extend(build_spilling_condition(observed, desired));
    conditions.extend(resets.as_ref().and_then(|resets| build_contested_condition(observed, resets)));

    ElasticWorkloadStatus {
        observed_generation: observed.workload.metadata.generation.unwrap_or(0),
        replicas: desired.list_tiers().filter_map(|tier| Some(tier.current.as_ref()?.count_pods())).sum(),
        ready_replicas,
        selector: selector.map(|selector| selector.to_string()).unwrap_or_default(),
        split: desired.allocations.iter().map(|allocation| allocation.next_replicas).join("+"),
        source_target: Some(SourceStatus {
            api_version: "apps/v1".to_owned(),
            kind: "Deployment".to_owned(),
            tier: build_tier_status(&source.tier.name, source.next_replicas, previous_source),
        }),
        elastic_units_status: unit_statuses.collect(),
        conditions,
        resets,
    }
}

/// Returns the resets within `RESET_WINDOW`. A reset is another field manager's change to the source's
/// `spec.replicas`, which the controller reverts.
fn count_resets(
    observed: &ObservedState,
    allocation: &TierAllocation,
    previous: &ElasticWorkloadStatus,
) -> Option<Resets> {
    let recent =
        previous.resets.clone().filter(|resets| observed.now.duration_since(resets.last_time.0) < RESET_WINDOW);
    let source = allocation.tier.current.as_ref()?;
    let (replicas, generation) = (source.spec.replicas, source.metadata.generation.unwrap_or(0));

    let has_changed = previous.source_target.as_ref().is_some_and(|status| status.tier.desired_replicas != replicas);
    let is_external = source.list_replica_managers().all(|manager| manager != FIELD_MANAGER);
    let is_uncounted = recent.as_ref().is_none_or(|recent| recent.generation < generation);
    let is_reset = has_changed && is_external && is_uncounted && replicas != allocation.next_replicas;
    if !is_reset {
        return recent;
    }
    let manager = source.list_replica_managers().next().unwrap_or("an unknown client").to_owned();
    let count = recent.map_or(0, |recent| recent.count) + 1;
    Some(Resets { manager, count, last_time: Time(observed.now), generation })
}

fn build_ready_condition(observed: &ObservedState, desired: &DesiredState, ready_replicas: u32) -> Condition {
    let allocations = &desired.allocations;
    let is_ready = ready_replicas >= desired.total_replicas;
    let is_up_to_date = |TierAllocation { tier, next_replicas, .. }: &TierAllocation| {
        tier.is_rolled_out() && tier.state.replicas == *next_replicas
    };
    let reason = if observed.workload.metadata.deletion_timestamp.is_some() {
        "HandingBack"
    } else if allocations.iter().any(|allocation| allocation.next_replicas > allocation.desired_replicas) {
        "Moving"
    } else if allocations.iter().any(|allocation| count_overflow(allocation) > 0) {
        "Spilling"
    } else if !is_ready {
        "Waiting"
    } else if allocations.iter().all(is_up_to_date) {
        "Available"
    } else {
        "Updating"
    };
    let summaries = allocations.iter().map(|TierAllocation { tier, desired_replicas, .. }| {
        format!("{} {}/{desired_replicas}", tier.name, tier.state.count_serving())
    });
    build_condition(observed, READY, is_ready, reason, &format!("available: {}", summaries.format(", ")))
}

fn build_out_of_range_condition(observed: &ObservedState, desired: &DesiredState) -> Option<Condition> {
    let (specified, total) = (observed.workload.spec.replicas?, desired.total_replicas);
    if specified == total || observed.workload.metadata.deletion_timestamp.is_some() {
        return None;
    }
    let (reason, message) = if specified < total {
        ("BelowMin", format!("replicas is {specified}, but the source keeps its min of {total}"))
    } else {
        ("AboveMax", format!("replicas is {specified}, but the sum of every max is {total}"))
    };
    Some(build_condition(observed, "OutOfRange", true, reason, &message))
}

fn build_spilling_condition(observed: &ObservedState, desired: &DesiredState) -> Option<Condition> {
    let recipients = desired.allocations.iter().filter(|allocation| count_overflow(allocation) > 0);
    let summary =
        recipients.map(|allocation| format!("{} in {}", count_overflow(allocation), allocation.tier.name)).join(", ");
    let (reason, cause) = if observed.unschedulable_counts.is_empty() {
        ("RolloutPending", "replicas of an unverified template")
    } else {
        ("Unschedulable", "unschedulable replicas")
    };
    let message = format!("overflow for {cause}: {summary}");
    (!summary.is_empty()).then(|| build_condition(observed, "Spilling", true, reason, &message))
}

fn count_overflow(allocation: &TierAllocation) -> u32 {
    allocation.desired_replicas.saturating_sub(allocation.base_replicas)
}

fn build_contested_condition(observed: &ObservedState, resets: &Resets) -> Option<Condition> {
    let message = format!(
        "{} keeps resetting spec.replicas of the Deployment {}; leave that field out of its manifest",
        resets.manager, observed.workload.spec.source_target.name
    );
    (resets.count > 1).then(|| build_condition(observed, "Contested", true, "ReplicasReset", &message))
}

fn build_condition(observed: &ObservedState, type_: &str, is_true: bool, reason: &str, message: &str) -> Condition {
    let previous = observed.workload.status.as_ref().map_or(&[][..], |status| &status.conditions);
    let condition = berth_api::condition::build_condition(previous, type_, is_true, reason, message, observed.now);
    Condition { observed_generation: observed.workload.metadata.generation, ..condition }
}

/// Returns the abnormal conditions in `current` whose type and reason are not in `previous`.
pub fn list_new_warnings<'a>(previous: &[Condition], current: &'a [Condition]) -> Vec<&'a Condition> {
    let is_abnormal = |condition: &&Condition| match condition.type_.as_str() {
        // It changes with every scaling.
        READY => false,
        ACCEPTED => condition.status == "False",
        _ => condition.status != "False",
    };
    let is_new = |condition: &&Condition| {
        !previous.iter().any(|old| old.type_ == condition.type_ && old.reason == condition.reason)
    };
    current.iter().filter(is_abnormal).filter(is_new).collect()
}
