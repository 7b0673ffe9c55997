//! Names that version 0.1.0 stores, for the types that are private to this crate.

use serde_json::json;

use crate::{
    kubernetes_event::EventReason,
    state::{DisruptionReason, SurgeOrigin},
};

#[test]
fn event_reasons_are_unchanged() {
    for (reason, expected) in [
        (EventReason::NodeLaunching, "NodeLaunching"),
        (EventReason::NodeCostEstimate, "NodeCostEstimate"),
        (EventReason::NoNode, "NoNode"),
        (EventReason::LimitReached, "LimitReached"),
        (EventReason::Evicted, "Evicted"),
        (EventReason::Removing, "Removing"),
        (EventReason::RemovalCancelled, "RemovalCancelled"),
        (EventReason::RemovalBlocked, "RemovalBlocked"),
        (EventReason::RebalanceRecommended, "RebalanceRecommended"),
        (EventReason::LaunchFailed, "LaunchFailed"),
        (EventReason::CloneCreated, "CloneCreated"),
        (EventReason::CloneUpdated, "CloneUpdated"),
        (EventReason::CloneDeleted, "CloneDeleted"),
        (EventReason::Scaled, "Scaled"),
        (EventReason::ReplicasRestored, "ReplicasRestored"),
        (EventReason::NeedsAttention, "NeedsAttention"),
    ] {
        assert_eq!(<&str>::from(reason), expected);
    }
}

#[test]
fn values_of_the_disruption_taint_are_unchanged() {
    use DisruptionReason::*;
    let reasons = [
        Empty,
        Consolidated,
        Drifted,
        Expired,
        Rebalanced,
        Deleted,
        Maintenance,
        Unhealthy,
        NeverReady,
        Interrupted,
        Lost,
    ];
    let values =
        "empty consolidated drifted expired rebalanced deleted maintenance unhealthy never-ready interrupted lost";
    assert_eq!(reasons.map(|reason| reason.to_string()).join(" "), values);
    assert_eq!(Vec::from_iter(values.split(' ').map(str::parse::<DisruptionReason>)), reasons.map(Ok));
}

#[test]
fn the_surge_annotation_keeps_every_field() {
    let stored = json!({"replicaSet": "web-5944b56748", "uid": "fbd61616", "templateHash": "5944b56748"});
    let written = json!(serde_json::from_value::<SurgeOrigin>(stored.clone()).unwrap());
    assert!(stored.as_object().unwrap().iter().all(|(field, value)| written[field] == *value), "{written}");
}
