//! Capacity on a member that has node pools.

use berth_cloudprovider::published_catalog::{PublishedCatalog, PublishedPools};
use serde_json::json;

use crate::test_fleet::{TestFleet, build_deployment, deserialize};

#[test]
fn a_pools_labels_taints_and_limits_decide_what_fits() {
    let mut fleet = TestFleet::new(&[&[]]);
    fleet.members[0].enable_autoscaler(1.0, json!({}));
    let build_selecting = |team: &str, tolerations| {
        let mut deployment = build_deployment(team, 3, 1);
        deployment["spec"]["template"]["spec"]["nodeSelector"] = json!({"team": "ml"});
        deployment["spec"]["template"]["spec"]["tolerations"] = tolerations;
        deployment
    };
    let tolerations = json!([{"key": "ml", "operator": "Exists"}]);
    assert_eq!(fleet.apply(build_selecting("p", tolerations.clone())).schedule_and_describe("p"), "Waiting");

    let spec = json!({"nodeClassRef": {"name": "default"}, "taints": [{"key": "ml", "effect": "NoSchedule"}]});
    let pool = json!({"limits": {"cpu": "4"}, "template": {"metadata": {"labels": {"team": "ml"}}, "spec": spec}});
    let class = json!({"metadata": {"name": "default"}, "spec": {"amiSelectorTerms": [{"alias": "al2023@latest"}], "userData": "hunter2"}});
    let pools = PublishedPools::new([("ml".into(), deserialize(pool))].into(), &[deserialize(class)], &[]);
    let published = PublishedCatalog { pools, ..(**fleet.members[0].published_catalog.as_ref().unwrap()).clone() };
    let config_map = published.build_config_map("berth").unwrap();
    assert!(!json!(config_map).to_string().contains("hunter2"));
    fleet.members[0].published_catalog = Some(PublishedCatalog::from_config_map(&config_map).unwrap().into());

    assert_eq!(
        fleet.apply(build_selecting("a-intolerant", json!([]))).schedule_and_describe("a-intolerant"),
        "Waiting"
    );
    assert_eq!(fleet.schedule_and_describe("p"), "Placed a=1");
    assert_eq!(
        fleet.apply(build_selecting("q", tolerations)).schedule_and_describe("q"),
        "Waiting",
        "the pool is at its limit"
    );
    assert_eq!(fleet.apply(build_deployment("web", 3, 1)).schedule_and_describe("web"), "Placed a=1");
}
