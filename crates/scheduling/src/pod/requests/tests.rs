use serde_json::{Value, from_value, json};

use super::*;

fn build_container(requests: Value, limits: Value) -> Value {
    json!({"name": "main", "resources": {"requests": requests, "limits": limits}})
}

fn build_cpu_container(amount: &str) -> Value {
    build_container(json!({"cpu": amount}), json!({}))
}

fn parse_spec(spec: Value) -> (String, Qos) {
    let (requests, qos) =
        compute_effective_requests(&from_value(spec).unwrap(), None, &mut UnsupportedField::default());
    (requests.to_string(), qos)
}

#[test]
fn a_missing_request_takes_the_limit_and_an_explicit_zero_stays() {
    let limits = json!({"cpu": "1", "memory": "1Gi"});
    assert_eq!(
        parse_spec(json!({"containers": [build_container(json!({}), limits.clone())]})),
        ("cpu=1, memory=1Gi".into(), Qos::Guaranteed)
    );
    assert_eq!(
        parse_spec(json!({"containers": [build_container(json!({"cpu": "0"}), limits)]})),
        ("memory=1Gi".into(), Qos::Burstable)
    );
}

#[test]
fn an_init_container_runs_beside_the_sidecars_before_it() {
    let mut sidecar = build_cpu_container("300m");
    sidecar["restartPolicy"] = json!("Always");
    assert_eq!(
        parse_spec(
            json!({"initContainers": [sidecar, build_cpu_container("1")], "containers": [build_cpu_container("500m")]})
        )
        .0,
        "cpu=1300m"
    );
    assert_eq!(
        parse_spec(
            json!({"initContainers": [build_cpu_container("1"), sidecar], "containers": [build_cpu_container("500m")]})
        )
        .0,
        "cpu=1"
    );
    assert_eq!(
        parse_spec(
            json!({"initContainers": [build_cpu_container("1"), sidecar], "containers": [build_cpu_container("900m")]})
        )
        .0,
        "cpu=1200m"
    );
}

#[test]
fn pod_level_values_win_and_overhead_comes_on_top() {
    let limits = json!({"cpu": "2", "memory": "1Gi"});
    let spec = json!({"containers": [build_cpu_container("500m")], "resources": {"limits": limits}, "overhead": {"cpu": "250m"}});
    assert_eq!(parse_spec(spec), ("cpu=750m, memory=1Gi".into(), Qos::Burstable));
    let spec =
        json!({"containers": [build_cpu_container("500m")], "resources": {"requests": limits, "limits": limits}});
    assert_eq!(parse_spec(spec), ("cpu=2, memory=1Gi".into(), Qos::Guaranteed));
}

#[test]
fn one_unbounded_container_ends_a_guarantee_and_gpus_give_no_class() {
    let bounded = build_container(json!({}), json!({"cpu": "1", "memory": "1Gi"}));
    assert_eq!(parse_spec(json!({"initContainers": [{"name": "init"}], "containers": [bounded]})).1, Qos::Burstable);
    assert_eq!(
        parse_spec(json!({"containers": [build_container(json!({}), json!({"nvidia.com/gpu": "1"}))]})).1,
        Qos::BestEffort
    );
}

#[test]
fn a_resize_counts_at_its_largest_unless_it_is_infeasible() {
    let get_resized_requests = |desired: &str, conditions: Value| {
        let container_status = json!({"name": "main", "resources": {"requests": {"cpu": "2"}}});
        let status = from_value(json!({"containerStatuses": [container_status], "conditions": conditions})).unwrap();
        compute_effective_requests(
            &from_value(json!({"containers": [build_cpu_container(desired)]})).unwrap(),
            Some(&status),
            &mut UnsupportedField::default(),
        )
        .0
        .to_string()
    };
    assert_eq!(get_resized_requests("1", json!([])), "cpu=2");
    assert_eq!(get_resized_requests("9", json!([])), "cpu=9");
    assert_eq!(
        get_resized_requests("9", json!([{"type": "PodResizePending", "status": "True", "reason": "Infeasible"}])),
        "cpu=2"
    );
}

fn parse_with_status(spec: Value, status: Value) -> (String, Qos) {
    let status = from_value(status).unwrap();
    let (requests, qos) =
        compute_effective_requests(&from_value(spec).unwrap(), Some(&status), &mut UnsupportedField::default());
    (requests.to_string(), qos)
}

fn build_infeasible_conditions() -> Value {
    json!([{"type": "PodResizePending", "status": "True", "reason": "Infeasible"}])
}

#[test]
fn opposite_resizes_of_two_containers_count_as_the_largest_sum() {
    let build = |name, cpu| json!({"name": name, "resources": {"requests": {"cpu": cpu}}});
    let spec = json!({"containers": [build("a", "3"), build("b", "1")]});
    let status = json!({"containerStatuses": [build("a", "1"), build("b", "3")]});
    assert_eq!(parse_with_status(spec, status).0, "cpu=4");
}

#[test]
fn an_init_container_counts_with_its_allocation() {
    let spec = json!({"initContainers": [{"name": "init"}], "containers": [build_cpu_container("1")]});
    let status = json!({"initContainerStatuses": [{"name": "init", "allocatedResources": {"cpu": "5"}}]});
    assert_eq!(parse_with_status(spec, status).0, "cpu=5");
}

#[test]
fn a_pod_level_resize_counts_at_its_largest_unless_it_is_infeasible() {
    let get_requests = |[desired, allocated, actuated]: [&str; 3], conditions: Value| {
        let spec = json!({"containers": [{"name": "main"}], "resources": {"requests": {"cpu": desired}}});
        let (allocated, actuated) = (json!({"cpu": allocated}), json!({"requests": {"cpu": actuated}}));
        parse_with_status(
            spec,
            json!({"allocatedResources": allocated, "resources": actuated, "conditions": conditions}),
        )
        .0
    };
    for amounts in [["4", "1", "1"], ["1", "4", "1"], ["1", "1", "4"]] {
        assert_eq!(get_requests(amounts, json!([])), "cpu=4", "{amounts:?}");
    }
    assert_eq!(get_requests(["9", "2", "1"], build_infeasible_conditions()), "cpu=2");
}

#[test]
fn an_infeasible_container_resize_keeps_the_pod_level_requests() {
    let spec = json!({"containers": [build_cpu_container("3")], "resources": {"requests": {"cpu": "4"}}});
    let status = json!({"containerStatuses": [build_cpu_container("1")], "conditions": build_infeasible_conditions()});
    assert_eq!(parse_with_status(spec, status).0, "cpu=4");
}

#[test]
fn container_limits_are_the_default_of_pod_level_limits() {
    let amounts = json!({"cpu": "1", "memory": "1Gi"});
    let bounded = build_container(json!({}), amounts.clone());
    let get_qos = |containers| parse_spec(json!({"containers": containers, "resources": {"requests": amounts}})).1;
    assert_eq!(get_qos(json!([bounded])), Qos::Guaranteed);
    assert_eq!(get_qos(json!([bounded, {"name": "unbounded"}])), Qos::Burstable);
    assert_eq!(
        get_qos(json!([build_container(amounts.clone(), json!({"cpu": "2", "memory": "1Gi"}))])),
        Qos::Burstable
    );
}

#[test]
fn the_qos_class_in_the_status_wins() {
    let spec =
        json!({"containers": [build_container(json!({}), json!({"cpu": "1", "memory": "1Gi"}))], "resources": {}});
    assert_eq!(parse_spec(spec.clone()).1, Qos::Guaranteed);
    assert_eq!(parse_with_status(spec, json!({"qosClass": "BestEffort"})).1, Qos::BestEffort);
}

#[test]
fn limits_on_pids_and_swap_are_not_requests() {
    let main = build_container(json!({}), json!({"cpu": "1", "memory": "1Gi", "swap": "1Gi"}));
    let spec = json!({"containers": [main], "resources": {"limits": {"pids": "1024", "swap": "2Gi"}}});
    assert_eq!(parse_spec(spec), ("cpu=1, memory=1Gi".into(), Qos::Guaranteed));
}
