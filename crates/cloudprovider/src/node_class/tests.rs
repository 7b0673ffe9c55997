use berth_api::node::CapacityType;
use serde_json::{Value, json};

use super::*;

fn build_catalogs(spec: Value, overlay_specs: &[Value], settings: &Settings) -> NodeClassCatalogs {
    let base = Catalog::offline(&InstanceTypeSpec::built_in(), &["a", "b"], settings);
    let base = base.with_disk_price("0.073".parse().unwrap(), settings);
    let class = EC2NodeClass::new("class", serde_json::from_value(spec).unwrap());
    let overlays = overlay_specs.iter().enumerate();
    let overlays = overlays
        .map(|(index, spec)| NodeOverlay::new(&index.to_string(), serde_json::from_value(spec.clone()).unwrap()));
    NodeClassCatalogs::build_offline(&base, &[class], &Vec::from_iter(overlays), settings)
}

fn get_type(catalogs: &NodeClassCatalogs, pool: &str, name: &str) -> InstanceType {
    let pool_labels = [(labels::KARPENTER_NODE_POOL.into(), pool.into())].into();
    catalogs.get_catalog("class", &pool_labels).unwrap().unwrap().get(name).unwrap().clone()
}

fn describe_allocatable(spec: Value, name: &str, settings: &Settings) -> String {
    get_type(&build_catalogs(spec, &[], settings), "", name).allocatable.to_string()
}

#[test]
fn allocatable_follows_the_class_and_not_the_settings() {
    let mut other_settings = Settings::default();
    (other_settings.aws.max_pods, other_settings.aws.disk_size) = (200.try_into().ok(), Quantity::from_mib(500 << 10));
    let disk = json!([{ "deviceName": "/dev/xvdb", "ebs": { "volumeSize": "100Gi" } }]);
    let reserves =
        json!({ "podsPerCore": 5, "systemReserved": { "cpu": "100m" }, "kubeReserved": { "memory": "74Mi" } });
    for (spec, expected) in [
        (json!({}), "cpu=1930m, memory=6903Mi, pods=29, ephemeral-storage=17Gi"),
        (json!({ "kubelet": { "maxPods": 110 } }), "cpu=1930m, memory=6903Mi, pods=110, ephemeral-storage=17Gi"),
        (json!({ "kubelet": reserves }), "cpu=1830m, memory=7403Mi, pods=10, ephemeral-storage=17Gi"),
        (json!({ "blockDeviceMappings": disk }), "cpu=1930m, memory=6903Mi, pods=29, ephemeral-storage=17Gi"),
        (
            json!({ "amiFamily": "Bottlerocket", "blockDeviceMappings": disk, "kubelet": { "maxPods": 39 } }),
            "cpu=1930m, memory=6793Mi, pods=39, ephemeral-storage=89Gi",
        ),
    ] {
        for settings in [&Settings::default(), &other_settings] {
            let expected = format!("{expected}, vpc.amazonaws.com/pod-eni=9");
            assert_eq!(describe_allocatable(spec.clone(), "m5.large", settings), expected, "{spec}");
        }
    }
}

#[test]
fn the_instance_store_and_accelerators_count_on_the_types_that_have_them() {
    let catalogs = build_catalogs(json!({ "instanceStorePolicy": "RAID0" }), &[], &Settings::default());
    let get_amount = |name, resource: &str| get_type(&catalogs, "", name).allocatable.get(&resource.into());
    assert_eq!(["m5.large", "m5d.large"].map(|name| get_amount(name, "ephemeral-storage").mib() >> 10), [17, 61]);
    let accelerators =
        [("g4ad.8xlarge", labels::AMD_GPU), ("inf2.xlarge", labels::NEURON), ("inf2.xlarge", labels::NEURON_CORE)];
    assert_eq!(accelerators.map(|(name, resource)| get_amount(name, resource).units()), [2, 1, 2]);
}

#[test]
fn a_class_of_an_unsupported_family_is_not_ready() {
    let catalogs = build_catalogs(json!({ "amiFamily": "Windows2022" }), &[], &Settings::default());
    assert!(catalogs.get_catalog("class", &Labels::new()).unwrap().unwrap_err().contains("Windows2022"));
    assert_eq!(catalogs.get_catalog("other", &Labels::new()), None);
}

#[test]
fn the_heaviest_matching_overlay_sets_each_field() {
    let build_requirements = |key: &str, value: &str| json!([{ "key": key, "operator": "In", "values": [value] }]);
    let overlays = [
        json!({ "priceAdjustment": "-50%", "capacity": { "example.com/a": 1, "hugepages-2Mi": "100Mi" } }),
        json!({ "weight": 2, "price": "1", "requirements": build_requirements(labels::KARPENTER_CAPACITY_TYPE, "spot") }),
        json!({ "weight": 3, "capacity": { "example.com/a": 4 }, "requirements": build_requirements(labels::KARPENTER_NODE_POOL, "ml") }),
        json!({ "weight": 4, "price": "invalid" }),
    ];
    let catalogs = build_catalogs(json!({}), &overlays, &Settings::default());
    let [web, ml] = ["web", "ml"].map(|pool| get_type(&catalogs, pool, "m5.large"));
    // The disk of 20 GiB costs 0.002.
    let prices = [CapacityType::OnDemand, CapacityType::Spot].map(|it| web.get_price("a", it).unwrap().to_string());
    assert_eq!(prices, ["0.05", "1.002"]);
    assert_eq!([&web, &ml].map(|it| it.allocatable.get(&"example.com/a".into()).units()), [1, 4]);
    assert_eq!(web.allocatable.memory().mib(), 6803);
}

#[test]
fn pools_share_the_catalog_that_no_overlay_changes() {
    let requirements = json!([{ "key": "karpenter.k8s.aws/instance-cpu", "operator": "Gt", "values": ["100000"] }]);
    let catalogs =
        build_catalogs(json!({}), &[json!({ "price": "1", "requirements": requirements })], &Settings::default());
    let get_catalog = || catalogs.get_catalog("class", &Labels::new()).unwrap().unwrap();
    assert!(Arc::ptr_eq(&get_catalog(), &get_catalog()));
}
