//! An ElasticWorkload, its source and its clone as version 0.1.0 stores them.

use std::sync::Arc;

use berth_api::elastic_workload::ElasticWorkload;
use berth_config::Settings;

use crate::{ObservedState, PartialDeployment, ReconcileDecision, build_status, compute_decision};

#[test]
fn a_stored_workload_needs_no_write() {
    let (workload, source, clone): (ElasticWorkload, PartialDeployment, PartialDeployment) =
        serde_json::from_str(include_str!("fixtures/released.json")).unwrap();
    let stored_status = workload.status.clone().unwrap();
    let now = "2027-01-08T17:10:00Z".parse().unwrap();
    let observed = ObservedState::new(Arc::new(workload), vec![Arc::new(source), Arc::new(clone)], now);
    let ReconcileDecision::Apply(desired) = compute_decision(&observed, &Settings::default()) else {
        panic!("expected ReconcileDecision::Apply")
    };
    assert!(desired.list_writes().is_empty(), "{:?}", desired.list_writes());
    assert_eq!(build_status(&observed, &desired), stored_status);
}
