//! Plans for the benchmark's workloads, checked by its independent validator.

#[path = "../../benches/benchmark/plan_validator.rs"]
mod plan_validator;
#[path = "../../benches/benchmark/workload.rs"]
mod workload;

use std::path::Path;

use serde_json::{Value, json};

use self::{
    plan_validator::Catalog,
    workload::{Workload, WorkloadSpec},
};
use crate::plan_input;

/// Passed as `--catalog`, so that plans add no disk price to the prices that the validator reads.
const CATALOG_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../crates/cloudprovider/data/ec2-us-east-1.csv");

fn generate_and_plan(spec: &str, settings: &[&str]) -> (Workload, Value) {
    let spec: WorkloadSpec = spec.parse().unwrap();
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join(&spec.name);
    spec.generate().write(&path).unwrap();
    (
        Workload::read(&path).unwrap(),
        plan_input(&[settings, &["--catalog", CATALOG_PATH]].concat(), std::fs::read(path).unwrap()),
    )
}

fn validate_plan(workload: &Workload, plan: Value) -> anyhow::Result<()> {
    let catalog = Catalog::read(Path::new(CATALOG_PATH))?;
    catalog.validate_plan(workload, &serde_json::from_value(plan)?)
}

#[test]
fn plans_are_valid_and_equal_for_equal_input() {
    for spec in ["web-500", "web-2k-s2", "gpu-500", "web-distinct-500", "gpu-distinct-500"] {
        for settings in [&[][..], &["--set", "dedicatedNodes=false"]] {
            let (workload, plan) = generate_and_plan(spec, settings);
            assert_eq!(plan, generate_and_plan(spec, settings).1, "{spec} {settings:?}");
            validate_plan(&workload, plan).unwrap_or_else(|error| panic!("{spec} {settings:?}: {error}"));
        }
    }
}

#[test]
fn the_validator_rejects_corrupted_plans() {
    let (workload, plan) = generate_and_plan("web-500", &[]);
    assert_eq!(workload.count_pods(), 500);
    let get_validation_error = |field: &str, value: Value| {
        let mut corrupted = plan.clone();
        corrupted["nodes"].as_array_mut().unwrap().iter_mut().for_each(|node| node[field] = value.clone());
        validate_plan(&workload, corrupted).unwrap_err().to_string()
    };
    assert!(get_validation_error("instanceType", json!("m6a.large")).contains("lacks"));
    assert!(get_validation_error("instanceType", json!("m6a.48xlarge")).contains("its nodes cost"));
    assert!(get_validation_error("zone", json!("us-east-1a")).contains("zones"));
    assert!(get_validation_error("pods", json!([])).contains("[0, 0, 0] of"));
}
