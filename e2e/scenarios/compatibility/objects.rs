//! Stored objects decode with nothing lost.

use std::path::Path;

use anyhow::Result;
use berth_api::{
    elastic_workload::ElasticWorkload,
    fleet::{Cluster, ScheduleGroup, SchedulePolicy},
    launch::Launch,
};
use berth_cloudprovider::published_catalog::PublishedCatalog;
use berth_fleet::model::{GroupKind, ObjectKey, PropagatedObject};
use json_patch::PatchOperation;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, from_value, json};

const OFFER: &str = include_str!("fixtures/offer.json");

fn load_object(kind: &str) -> Value {
    let objects: Vec<Value> = serde_json::from_str(include_str!("fixtures/objects.json")).unwrap();
    objects.into_iter().find(|object| object["kind"] == kind).unwrap()
}

#[track_caller]
fn assert_superset(actual: &Value, stored: &Value) {
    let mut changes = json_patch::diff(stored, actual).0;
    changes.retain(|change| !matches!(change, PatchOperation::Add(_)));
    assert_eq!(changes, []);
}

#[track_caller]
fn assert_round_trip<T: Serialize + DeserializeOwned>(stored: Value) {
    assert_superset(&json!(from_value::<T>(stored.clone()).unwrap()), &stored);
}

#[test]
fn custom_resources_keep_every_field() {
    assert_round_trip::<Launch>(load_object("Launch"));
    assert_round_trip::<ElasticWorkload>(load_object("ElasticWorkload"));
    assert_round_trip::<Cluster>(load_object("Cluster"));
    assert_round_trip::<SchedulePolicy>(load_object("SchedulePolicy"));

    let (mut group, resource) = (load_object("ScheduleGroup"), ScheduleGroup::api_resource());
    assert_eq!((&group["apiVersion"], &group["kind"]), (&json!(resource.api_version), &json!(resource.kind)));
    group.as_object_mut().unwrap().retain(|field, _| !["apiVersion", "kind", "metadata"].contains(&field.as_str()));
    assert_round_trip::<ScheduleGroup>(group);
}

#[test]
fn a_copy_on_a_member_still_belongs_to_its_hub() -> Result<()> {
    let stored = load_object("Deployment");
    let metadata = from_value(stored["metadata"].clone())?;
    let key = ObjectKey::new(&GroupKind::new("apps", "Deployment"), &metadata);
    let copy = PropagatedObject::new(&key, &metadata, stored, "59322219-2127-4934-8176-c50ea47f7a7c").unwrap();
    assert_eq!(copy.source_uid.unwrap(), "63568d37-0ad1-48a5-aaff-c301a7a73b2e");
    assert_eq!(copy.revision, Some(0x4cf6_a724_6c3f_dc12));
    Ok(())
}

#[test]
fn the_settings_config_map_keeps_every_value() -> Result<()> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../e2e/scenarios/compatibility/fixtures/values.yaml");
    let loaded = berth_config::loader::load_settings(&[path], &[])?;
    assert_eq!(loaded.warnings, [""; 0]);
    assert_superset(&json!(loaded.settings), &serde_json::from_str::<Value>(OFFER)?["settings"]);
    Ok(())
}

#[test]
fn the_offer_config_map_keeps_every_value() -> Result<()> {
    let offer = PublishedCatalog::from_config_map(&from_value(json!({"data": {"offer.json": OFFER}}))?)?;
    let written = json!(offer.build_config_map("berth")?);
    assert_superset(&written, &json!({"metadata": {"name": "berth-offer", "labels": {"berth.dev/offer": "berth"}}}));
    let text = written["data"]["offer.json"].as_str().unwrap();
    assert_superset(&serde_json::from_str(text)?, &serde_json::from_str(OFFER)?);
    Ok(())
}
