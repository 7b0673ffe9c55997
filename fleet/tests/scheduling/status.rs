//! The status of an object with several copies.

use berth_fleet::model::{DeliveryState, aggregate_status};
use itertools::Itertools;
use serde_json::{Value, json};

use crate::{
    manifests::build_copy,
    test_fleet::{build_manifest, parse_object},
};

fn aggregate_for(manifest: Value, statuses: &[&Value], is_complete: bool) -> Value {
    let object = parse_object(manifest);
    let copies = statuses.iter().map(|status| build_copy(&object, (*status).clone())).collect_vec();
    json!(aggregate_status(&object, &copies.iter().collect_vec(), DeliveryState { is_complete, is_up_to_date: true }))
}

fn aggregate(api_version: &str, kind: &str, statuses: &[&Value]) -> Value {
    aggregate_for(build_manifest(api_version, kind, "a", json!({})), statuses, true)
}

fn build_conditions(types: &[&str]) -> Value {
    types.iter().map(|name| json!({"type": name, "status": "True"})).collect()
}

#[test]
fn a_job_ends_with_its_last_copy_and_is_complete_only_if_all_are() {
    let complete = json!({"succeeded": 1, "completionTime": "3", "conditions": build_conditions(&["SuccessCriteriaMet", "Complete"])});
    let failed = json!({"failed": 1, "conditions": build_conditions(&["FailureTarget", "Failed"])});
    let finishing = json!({"active": 1, "conditions": build_conditions(&["SuccessCriteriaMet"])});
    let (running, empty) = (json!({"active": 1, "ready": 1}), json!({}));
    for count in 1..=3 {
        for statuses in
            itertools::repeat_n([&complete, &failed, &finishing, &running, &empty], count).multi_cartesian_product()
        {
            let status = aggregate("batch/v1", "Job", &statuses);
            let count_copies = |expected: &Value| statuses.iter().filter(|status| **status == expected).count();
            let expected = match () {
                _ if count_copies(&complete) == count => &complete["conditions"],
                _ if count_copies(&failed) > 0 && count_copies(&running) + count_copies(&finishing) == 0 => {
                    &failed["conditions"]
                }
                _ => &Value::Null,
            };
            assert_eq!(&status["conditions"], expected, "{statuses:?}");
            assert_eq!(status["completionTime"].is_string(), count_copies(&complete) == count);
            assert_eq!(status["succeeded"].as_u64().unwrap_or(0), count_copies(&complete) as u64);
        }
    }
    let job = build_manifest("batch/v1", "Job", "a", json!({}));
    assert_eq!(aggregate_for(job, &[&complete], false), json!({"succeeded": 1}), "a cluster has no copy yet");
}

#[test]
fn a_relocated_job_keeps_its_start_time_and_its_counters() {
    let mut job = build_manifest("batch/v1", "Job", "a", json!({}));
    job["status"] = json!({"startTime": "2027-01-01T00:00:00Z", "failed": 2});
    let status = aggregate_for(job, &[&json!({"startTime": "2027-01-02T00:00:00Z", "active": 1})], true);
    assert_eq!(status, json!({"startTime": "2027-01-01T00:00:00Z", "failed": 2, "active": 1}));
}

#[test]
fn a_failed_copy_of_any_kind_decides_the_outcome() {
    let build_spark = |state| json!({"applicationState": {"state": state}});
    let build_status = |name| json!({"conditions": build_conditions(&[name])});
    for (api_version, kind, succeeded, failed) in [
        ("v1", "Pod", json!({"phase": "Succeeded"}), json!({"phase": "Failed"})),
        ("sparkoperator.k8s.io/v1beta2", "SparkApplication", build_spark("COMPLETED"), build_spark("FAILED")),
        ("jobset.x-k8s.io/v1alpha2", "JobSet", build_status("Completed"), build_status("Failed")),
        ("a.example/v1", "Backup", json!({"phase": "Completed"}), json!({"phase": "Failed"})),
        ("a.example/v1", "Backup", build_status("Complete"), build_status("Failed")),
    ] {
        assert_eq!(aggregate(api_version, kind, &[&succeeded, &failed]), failed, "{kind}");
        assert_eq!(aggregate(api_version, kind, &[&failed, &succeeded]), failed, "{kind}");
    }
}

#[test]
fn counts_addresses_and_conditions_are_combined() {
    let build_address = |addresses: &[&str]| json!({"loadBalancer": {"ingress": Vec::from_iter(addresses.iter().map(|ip| json!({"ip": ip})))}});
    let build_progress = |status| json!({"conditions": [{"type": "Progressing", "status": status}]});
    let build_budget = |count| json!({"currentHealthy": count, "disruptionsAllowed": count});
    let build_jobs = |count| json!({"replicatedJobsStatus": [{"name": "a", "ready": count}]});
    let build_usage = |cpu| json!({"used": {"cpu": cpu}});
    let build_schedule = |time| json!({"lastScheduleTime": time});
    for (api_version, kind, first, second, expected) in [
        ("v1", "Service", build_address(&["a"]), build_address(&["b"]), build_address(&["a", "b"])),
        ("apps/v1", "Deployment", build_progress("True"), build_progress("False"), build_progress("False")),
        ("policy/v1", "PodDisruptionBudget", build_budget(1), build_budget(2), build_budget(3)),
        ("jobset.x-k8s.io/v1alpha2", "JobSet", build_jobs(1), build_jobs(2), build_jobs(3)),
        ("v1", "ResourceQuota", build_usage("500m"), build_usage("1"), build_usage("1500m")),
        ("batch/v1", "CronJob", build_schedule("1"), build_schedule("2"), build_schedule("2")),
    ] {
        assert_eq!(aggregate(api_version, kind, &[&first, &second]), expected, "{kind}");
    }
}
