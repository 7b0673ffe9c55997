use berth_fleet::{
    model::{ClusterOverrides, DeliveryState, FieldPath, HubObject, PropagatedObject, aggregate_status},
    scheduler::compute_next_replicas,
};
use berth_workload_rules::Health;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Value, json};

use crate::test_fleet::{build_deployment, build_manifest, deserialize, parse_object};

fn render_manifest(manifest: Value) -> Value {
    ClusterOverrides::default().render_manifest(&parse_object(manifest), "hub").unwrap()
}

/// Returns the copy of `object` on a member, at generation 7.
pub fn build_copy(object: &HubObject, status: Value) -> PropagatedObject {
    let rendered = ClusterOverrides::default().render_manifest(object, "hub").unwrap();
    let mut metadata = rendered["metadata"].clone();
    (metadata["uid"], metadata["generation"]) = ("copy".into(), 7.into());
    PropagatedObject::new(
        &object.key,
        &deserialize(metadata),
        json!({"spec": rendered["spec"], "status": status}),
        "hub",
    )
    .unwrap()
}

#[test]
fn only_an_object_that_this_hub_created_is_its_copy() {
    let service = build_manifest("v1", "Service", "web", json!({}));
    let (metadata, key) =
        (deserialize(render_manifest(service.clone())["metadata"].clone()), parse_object(service).key.clone());
    let metadata = ObjectMeta { uid: Some("1".into()), ..metadata };
    assert!(PropagatedObject::new(&key, &metadata, json!({}), "hub").is_some());
    assert!(PropagatedObject::new(&key, &metadata, json!({}), "another hub").is_none());
    let endpoints_key = parse_object(build_manifest("v1", "Endpoints", "web", json!({}))).key.clone();
    assert!(PropagatedObject::new(&endpoints_key, &metadata, json!({}), "hub").is_none());
}

#[test]
fn hub_specific_fields_are_not_propagated() {
    let mut secret = build_manifest("v1", "Secret", "db", json!({}));
    secret["metadata"]["annotations"] = json!({"kubectl.kubernetes.io/last-applied-configuration": "hunter2"});
    assert!(!render_manifest(secret).to_string().contains("hunter2"));

    let policy = json!({"persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Delete"}});
    let stateful_set = build_manifest("apps/v1", "StatefulSet", "db", policy);
    assert!(!parse_object(stateful_set.clone()).has_volumes);
    assert_eq!(render_manifest(stateful_set)["spec"]["persistentVolumeClaimRetentionPolicy"]["whenDeleted"], "Retain");

    let mut web = build_deployment("web", 1, 1);
    web["spec"]["template"]["metadata"]["labels"] = json!({"elotl-luna": "false"});
    assert_eq!(render_manifest(web)["spec"]["template"]["metadata"]["labels"], json!({"elotl-luna": "false"}));
}

#[test]
fn an_override_supports_indices_and_quoted_keys_and_preserves_numeric_types() {
    let mut value = json!({"ports": [{"port": 80}]});
    let mut set_field = |path: &str, text: &str| {
        path.parse::<FieldPath>().unwrap().set_value(&mut value, &text.into()).map_err(|error| error.to_string())
    };
    assert_eq!(set_field("ports[0].port", "81"), Ok(()));
    assert_eq!(set_field("labels['a.b/c']", "1"), Ok(()));
    assert_eq!(set_field("ports[1].port", "1"), Err("there is no list item at index 1".into()));
    assert_eq!(set_field("ports.port", "1"), Err("the parent of \"port\" is not a map".into()));
    assert_eq!(value, json!({"ports": [{"port": 81}], "labels": {"a.b/c": "1"}}));
}

#[test]
fn aggregated_status_sums_replicas_and_uses_the_hub_generation() {
    let mut web = build_deployment("web", 1, 2);
    (web["metadata"]["generation"], web["status"]) = (3.into(), json!({"observedGeneration": 2}));
    let web = parse_object(web);
    let build_status = |generation, ready| json!({"observedGeneration": generation, "updatedReplicas": 2, "readyReplicas": ready, "availableReplicas": ready});
    let (ready, starting, stale) = (
        build_copy(&web, build_status(7, 2)),
        build_copy(&web, build_status(7, 1)),
        build_copy(&web, build_status(6, 2)),
    );
    assert_eq!(
        [&ready, &starting, &stale].map(|copy| copy.get_health(&web)),
        [Health::Ready, Health::NotReady, Health::NotReady]
    );

    let (current, outdated) = (
        DeliveryState { is_complete: true, is_up_to_date: true },
        DeliveryState { is_complete: true, is_up_to_date: false },
    );
    let aggregated = aggregate_status(&web, &[&ready, &starting], current).unwrap();
    assert_eq!((&aggregated["readyReplicas"], &aggregated["observedGeneration"]), (&json!(3), &json!(3)));
    assert_eq!(aggregate_status(&web, &[&stale], current).unwrap()["observedGeneration"], 2);
    assert_eq!(aggregate_status(&web, &[&ready], outdated).unwrap()["observedGeneration"], 2);

    assert_eq!(compute_next_replicas(&[0, 2], &[Some(&ready), None]), [2, 2]);
    assert_eq!(compute_next_replicas(&[0, 2], &[Some(&ready), Some(&starting)]), [1, 2]);
}
