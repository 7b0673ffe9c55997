use std::sync::Arc;

use berth_api::{node::CapacityType, price::Price};
use berth_cloudprovider::catalog::{Catalog, InstanceTypeSpec};
use berth_config::Settings;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::*;
use crate::{
    history::InstanceRecord,
    trace::{NodeOffering, ObjectKey},
};

const CATALOG: &str = "\
instance_type,arch,vcpus,memory_mib,nvidia_gpus,gpu_model,max_pods,allocatable_cpu_milli,allocatable_memory_mib,usd_per_hour
c6a.xlarge,amd64,4,10240,0,,29,4000,10240,5
";

/// The window is the hour from 0.
fn get_time(seconds: i64) -> Timestamp {
    Timestamp::from_second(1_800_000_000 + seconds).unwrap()
}

/// A pod on the first instance, with times in seconds.
fn build_pod(namespace: &str, cpu: &str, creation: i64, start: Option<i64>, end: Option<i64>) -> PodRecord {
    let spec = json!({"containers": [{"name": "main", "resources": {"requests": {"cpu": cpu}}}]});
    PodRecord {
        prototype: serde_json::from_value(json!({"metadata": {"namespace": namespace}, "spec": spec})).unwrap(),
        workload: Arc::new(ObjectKey { namespace: namespace.into(), name: "web".into() }),
        is_daemon: false,
        is_replacement: false,
        instance_index: start.map(|_| 0),
        creation_time: get_time(creation),
        binding_time: start.map(get_time),
        start_time: start.map(get_time),
        eviction_time: None,
        end_time: end.map(get_time),
    }
}

/// One instance runs throughout the window, and another in its second quarter.
fn build_report(pods: Vec<PodRecord>, recorded_nodes: Vec<RecordedNode>) -> Value {
    let settings = Settings::default();
    let catalog = Catalog::offline(&InstanceTypeSpec::read_csv(CATALOG.as_bytes()).unwrap(), &["a"], &settings);
    let instances = [(-100, None), (900, Some(1800))].map(|(launch, termination)| InstanceRecord {
        instance_type: "c6a.xlarge".into(),
        zone: "a".into(),
        capacity_type: CapacityType::OnDemand,
        labels: Default::default(),
        price: Price::from_dollars(5),
        allocatable: catalog.types[0].allocatable.clone(),
        launch_time: get_time(launch),
        termination_time: termination.map(get_time),
    });
    let history =
        History { window: get_time(0)..get_time(3600), instances: instances.into(), pods, ..Default::default() };
    let options = ReplayOptions {
        settings: settings.into(),
        catalog: catalog.into(),
        node_pools: Default::default(),
        boot_duration: Duration::from_secs(36),
        seed: 0,
    };
    json!(Report::new(&ReportInput {
        trace: &Trace { recorded_nodes, ..Default::default() },
        history: &history,
        options: &options
    }))
}

#[test]
fn only_the_window_is_billed_and_its_cost_is_divided_by_requests() {
    let pods =
        vec![build_pod("shop", "1", -100, Some(-50), None), build_pod("search", "1", 1800, Some(1800), Some(2700))];
    let report = build_report(pods, Vec::new());
    assert_eq!(
        [&report["dollars"], &report["idleDollars"], &report["nodesLaunched"]],
        [&json!(6.25), &json!(5.0), &json!(1)]
    );
    assert_eq!(
        report["namespaces"],
        json!([{"namespace": "shop", "dollars": 1.0}, {"namespace": "search", "dollars": 0.25}])
    );
    assert_eq!([59, 60, 119, 120].map(|index| report["hourlyCost"][index].as_f64().unwrap()), [5.0, 10.0, 10.0, 5.0]);
    // Each CPU needs a quarter of a node.
    assert_eq!((&report["hourlyLowerBound"][0], &report["lowerBoundDollars"]), (&json!(1.25), &json!(1.5625)));
    assert_eq!(report["recorded"], Value::Null);
}

#[test]
fn latency_counts_the_new_pods_that_users_asked_for() {
    let mut pods = (1..=100).map(|seconds| build_pod("shop", "1m", 0, Some(seconds), None)).collect_vec();
    pods.extend([
        PodRecord { eviction_time: Some(get_time(20)), ..build_pod("shop", "1m", -500, Some(-100), Some(20)) },
        PodRecord { is_replacement: true, ..build_pod("shop", "1m", 20, Some(970), None) },
        PodRecord { is_daemon: true, eviction_time: Some(get_time(20)), ..build_pod("shop", "1m", 0, Some(999), None) },
    ]);
    let report = build_report(pods, Vec::new());
    let latency = &report["latencySeconds"];
    assert_eq!(
        ["count", "p50", "p99", "max", "mean"].map(|key| latency[key].as_f64().unwrap()),
        [100., 50., 99., 100., 50.5]
    );
    assert_eq!(latency["histogram"][1], json!({"below": 5, "count": 4}));
    assert_eq!((&report["evictions"], &report["pendingPodSeconds"]), (&json!(1), &json!(6000.0)));
}

#[test]
fn a_pod_that_waits_in_vain_is_listed_with_its_reason() {
    let report =
        build_report(vec![build_pod("ml", "64", 0, None, None), build_pod("shop", "1", 3590, None, None)], Vec::new());
    let [pods] = &report["unscheduled"].as_array().unwrap()[..] else { panic!("{report}") };
    assert!(pods["namespace"] == "ml" && pods["reason"].as_str().unwrap().contains("cpu=64"), "{pods}");
}

#[test]
fn recorded_nodes_are_priced_and_billed_like_simulated_ones() {
    let build_node =
        |(instance_type, capacity_type, registration, deletion): (&str, _, u64, Option<u64>)| RecordedNode {
            offering: NodeOffering { instance_type: Some(instance_type.into()), zone: Some("a".into()), capacity_type },
            registration_offset: Duration::from_secs(registration),
            deletion_offset: deletion.map(Duration::from_secs),
        };
    let nodes = [
        ("c6a.xlarge", CapacityType::Spot, 0, None),
        ("c6a.xlarge", CapacityType::OnDemand, 936, Some(1800)),
        ("unknown", CapacityType::OnDemand, 0, None),
    ];
    let recorded = &build_report(Vec::new(), nodes.map(build_node).into())["recorded"];
    assert_eq!((&recorded["dollars"], &recorded["unpricedNodes"]), (&json!(3.75), &json!(1)));
}
