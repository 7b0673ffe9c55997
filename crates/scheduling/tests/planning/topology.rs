//! Spread, affinity and anti-affinity.

use berth_api::labels::{HOSTNAME, INSTANCE_TYPE, ZONE};
use berth_cloudprovider::catalog::{Catalog, InstanceTypeSpec};
use serde_json::json;

use crate::test_cluster::*;

#[test]
fn a_spread_launches_in_empty_zones_though_one_has_free_capacity() {
    for unsatisfiable in ["DoNotSchedule", "ScheduleAnyway"] {
        let spread = build_small_pod("a").with_custom_spread(ZONE, json!({"whenUnsatisfiable": unsatisfiable}));
        let result = TestCluster::new().with_node("c5.xlarge", 1, &[]).with_pods(3, spread.clone()).schedule();
        assert_eq!((result.count_pods_by_zone(0), result.plan.new_nodes.len()), ([1, 1, 1], 2));
        assert_eq!(
            TestCluster::new().with_node("c5.xlarge", 1, &[]).with_pods(1, spread).schedule().plan.new_nodes,
            []
        );
    }
}

#[test]
fn a_spread_balances_existing_pods_but_a_soft_one_launches_nothing_for_it() {
    let on_three_nodes = |spread: PodBuilder| {
        let full = [build_pod("filler", "1900m", "0")];
        let cluster = TestCluster::new()
            .with_node("c5.xlarge", 0, &[spread.clone(), spread.clone()])
            .with_node("c5.large", 1, &full)
            .with_node("c5.large", 2, &full);
        cluster.with_pods(4, spread).schedule().count_pods_by_zone(0)
    };
    assert_eq!(on_three_nodes(build_small_pod("a").with_spread(ZONE)), [0, 2, 2]);
    assert_eq!(
        on_three_nodes(build_small_pod("a").with_custom_spread(ZONE, json!({"whenUnsatisfiable": "ScheduleAnyway"}))),
        [4, 0, 0]
    );
}

#[test]
fn too_few_domains_hold_one_pod_each() {
    let mut cluster =
        TestCluster::new().with_pods(5, build_small_pod("a").with_custom_spread(ZONE, json!({"minDomains": 3})));
    cluster.catalog.zones.pop();
    let result = cluster.schedule();
    assert_eq!(result.count_pods_by_zone(0), [1, 1, 0]);
    assert!(result.expect_unschedulable(3).contains("minDomains 3"));
}

#[test]
fn a_zone_with_a_node_but_no_offerings_limits_the_other_zones() {
    let mut cluster = TestCluster::new().with_pods(6, build_small_pod("a").with_spread(ZONE));
    cluster.catalog.types.iter_mut().for_each(|it| it.offerings.retain(|offering| &*offering.zone != ZONES[2]));
    assert_eq!(cluster.schedule().count_pods_by_zone(0), [3, 3, 0]);
    assert_eq!(
        cluster.with_node("c5.large", 2, &[build_pod("filler", "1900m", "0")]).schedule().count_pods_by_zone(0),
        [1, 1, 0]
    );
}

#[test]
fn ignoring_node_affinity_makes_domains_of_nodes_that_come_later() {
    let spread = build_small_pod("a")
        .with_node_affinity(ZONE, "In", &ZONES[..2])
        .with_custom_spread(ZONE, json!({"nodeAffinityPolicy": "Ignore"}));
    let cluster = TestCluster::with_settings(json!({"allowZoneSpreadWithAffinity": true})).with_pods(6, spread);
    assert_eq!(cluster.schedule().count_pods_by_zone(0), [3, 3, 0]);
    assert_eq!(
        cluster
            .with_pods(1, build_pod("b", "4", "1Gi").with_node_affinity(ZONE, "In", &ZONES[2..]))
            .schedule()
            .count_pods_by_zone(0),
        [1, 1, 0]
    );
}

#[test]
fn match_label_keys_count_each_revision_apart() {
    let revision = |hash: &str| {
        let mut pod = build_small_pod("a").with_custom_spread(ZONE, json!({"matchLabelKeys": ["hash"]}));
        pod.0["metadata"]["labels"]["hash"] = json!(hash);
        pod
    };
    assert_eq!(
        TestCluster::new()
            .with_node("c5.xlarge", 0, &vec![revision("old"); 3])
            .with_pods(3, revision("new"))
            .schedule()
            .count_pods_by_zone(0),
        [1, 1, 1]
    );
}

#[test]
fn a_host_spread_adds_second_pods_once_every_node_has_one() {
    let spread = build_pod("a", "100m", "64Mi").with_spread(ZONE).with_spread(HOSTNAME);
    let cluster = (0..3)
        .fold(TestCluster::new(), |cluster, zone| cluster.with_node("c5.large", zone, std::slice::from_ref(&spread)));
    let result = cluster.clone().with_pods(47, spread.clone()).schedule();
    assert_eq!((result.count_on_existing_nodes(), result.plan.new_nodes.len()), (47, 0));
    let result = cluster.with_pods(100, spread).schedule();
    assert!(result.plan.unschedulable.is_empty() && result.plan.new_nodes.len() < 100);
    let pods_by_node = result.apply_plan().snapshot.nodes.iter().map(|node| node.pods().len()).collect::<Vec<_>>();
    assert!(pods_by_node.iter().all(|a| pods_by_node.iter().all(|b| a.abs_diff(*b) <= 1)), "{pods_by_node:?}");
}

#[test]
fn affinity_finds_pods_on_nodes_that_are_not_berths() {
    let cluster = TestCluster::new().with_foreign_node(
        2,
        json!({"cpu": "1", "pods": "9"}),
        json!([]),
        &[build_small_pod("backend")],
    );
    let result = cluster.with_pods(1, build_small_pod("proxy").with_pod_affinity("backend", ZONE)).schedule();
    assert_eq!((result.count_pods_by_zone(0), result.plan.new_nodes.len()), ([0, 0, 1], 1));
    assert!(
        TestCluster::new()
            .with_pods(1, build_small_pod("proxy").with_pod_affinity("backend", ZONE))
            .schedule()
            .expect_unschedulable(1)
            .contains("podAffinity")
    );
}

#[test]
fn replicas_that_have_self_affinity_share_a_zone_or_a_node() {
    let result = TestCluster::new().with_pods(2, build_pod("a", "4", "1Gi").with_pod_affinity("a", ZONE)).schedule();
    assert!(result.plan.new_nodes.len() == 2 && result.count_pods_by_zone(0).contains(&2));
    let result =
        TestCluster::new().with_pods(5, build_pod("a", "1500m", "1Gi").with_pod_affinity("a", HOSTNAME)).schedule();
    assert_eq!((result.list_instance_types(), result.plan.unschedulable.len()), (vec!["c6a.2xlarge"], 0));
}

#[test]
fn a_node_grows_for_pods_that_must_join_its_pods() {
    let web = build_pod("web", "3", "1Gi").with_pod_affinity("cache", HOSTNAME).with_pod_anti_affinity("web", HOSTNAME);
    let result = TestCluster::new()
        .with_pods(3, web)
        .with_pods(3, build_small_pod("cache").with_pod_anti_affinity("cache", HOSTNAME))
        .schedule();
    assert_eq!(result.list_instance_types(), ["c6a.xlarge"; 3]);
    assert!(
        result
            .plan
            .new_nodes
            .iter()
            .all(|node| count_batch_pods(&node.pods, 0) == 1 && count_batch_pods(&node.pods, 1) == 1)
    );
}

#[test]
fn a_node_does_not_grow_into_a_type_that_one_of_its_pods_forbids() {
    let restricted_pod = build_pod("picky", "100m", "1Mi").with_node_affinity(INSTANCE_TYPE, "NotIn", &["c6a.xlarge"]);
    let cluster = TestCluster::new()
        .with_instance_types(&["c6a.large", "c6a.xlarge", "c6a.2xlarge"])
        .with_pods(1, build_small_pod("cache"))
        .with_pods(1, restricted_pod);
    assert_eq!(
        cluster
            .with_pods(1, build_pod("web", "3", "1Gi").with_pod_affinity("cache", HOSTNAME))
            .schedule()
            .list_instance_types(),
        ["c6a.2xlarge"]
    );
}

#[test]
fn affinity_to_a_daemon_set_is_met_by_any_new_node() {
    let result = TestCluster::new()
        .with_daemon_set(build_small_pod("agent"))
        .with_pods(4, build_small_pod("a").with_pod_affinity("agent", HOSTNAME))
        .schedule();
    assert_eq!((result.plan.new_nodes.len(), result.plan.unschedulable.len()), (1, 0));
}

#[test]
fn anti_affinity_works_in_both_directions() {
    let cluster =
        TestCluster::new().with_node("c5.xlarge", 0, &[build_small_pod("shy").with_pod_anti_affinity("loud", ZONE)]);
    let result = cluster.with_pods(2, build_small_pod("loud")).schedule();
    assert_eq!((result.count_pods_by_zone(0)[0], result.plan.unschedulable.len()), (0, 0));
    assert_eq!(
        TestCluster::new()
            .with_pods(2, build_small_pod("loud"))
            .with_pods(2, build_small_pod("shy").with_pod_anti_affinity("loud", HOSTNAME))
            .schedule()
            .plan
            .new_nodes
            .len(),
        2
    );
}

#[test]
fn anti_affinity_by_zone_allows_one_pod_a_zone() {
    let result = TestCluster::new().with_pods(5, build_small_pod("a").with_pod_anti_affinity("a", ZONE)).schedule();
    assert_eq!(result.count_pods_by_zone(0), [1, 1, 1]);
    assert!(result.expect_unschedulable(2).contains("podAntiAffinity"));
}

#[test]
fn terms_see_other_namespaces_only_if_they_say_so() {
    let mut other_namespace_pod = build_small_pod("loud");
    other_namespace_pod.0["metadata"]["namespace"] = json!("other");
    let joins = |field: &str, value| {
        let anti_affinity_pod = build_small_pod("shy")
            .with_pod_anti_affinity("loud", HOSTNAME)
            .with_field(&format!("affinity/podAntiAffinity/{REQUIRED}/0/{field}"), value);
        TestCluster::new()
            .with_node("c5.xlarge", 0, std::slice::from_ref(&other_namespace_pod))
            .with_pods(1, anti_affinity_pod)
            .schedule()
            .count_on_existing_nodes()
    };
    assert_eq!(joins("namespaces", json!([])), 1);
    assert_eq!(joins("namespaces", json!(["other"])), 0);
    assert_eq!(joins("namespaceSelector", json!({})), 0);
    assert_eq!(joins("namespaceSelector", json!({"matchLabels": {"kubernetes.io/metadata.name": "third"}})), 1);
}

#[test]
fn a_spread_that_counts_other_pods_holds_if_those_bind_first() {
    let spreading_pod = build_pod("watcher", "1", "1Gi")
        .with_custom_spread(ZONE, json!({"labelSelector": {"matchLabels": {"app": "crowd"}}}));
    let cluster = TestCluster::new().with_node("c5.xlarge", 0, &[]).with_pods(1, spreading_pod);
    let result = cluster.with_pods(3, build_small_pod("crowd").with_node_affinity(ZONE, "In", &[ZONES[0]])).schedule();
    assert_eq!((result.count_pods_by_zone(0)[0], result.plan.unschedulable.len()), (0, 0));
}

#[test]
fn the_pods_of_full_nodes_count_in_every_constraint() {
    let filler = |index: usize| build_pod(&format!("filler-{index}"), "1700m", "64Mi");
    let build_full_cluster = |special: PodBuilder| {
        let others = (0..30)
            .fold(TestCluster::new(), |cluster, index| cluster.with_node("c6a.large", index % 3, &[filler(index)]));
        others.with_node("c6a.large", 1, &[filler(30), special])
    };
    let zones = |present: PodBuilder, count, new: PodBuilder| {
        build_full_cluster(present).with_pods(count, new).schedule().count_pods_by_zone(0)
    };
    let web = || build_pod("web", "500m", "64Mi");
    assert_eq!(zones(build_small_pod("db"), 2, web().with_pod_affinity("db", ZONE)), [0, 2, 0]);
    assert_eq!(zones(build_small_pod("web"), 2, web().with_spread(ZONE)), [1, 0, 1]);
    assert_eq!(zones(build_small_pod("db"), 3, web().with_pod_anti_affinity("db", ZONE).with_spread(ZONE)), [1, 0, 1]);
    assert_eq!(zones(build_small_pod("db").with_pod_anti_affinity("web", ZONE), 3, web().with_spread(ZONE)), [1, 0, 1]);
}

#[test]
fn a_zone_spread_uses_all_of_150_zones() {
    let zones: Vec<String> = (0..150).map(|index| format!("zone-{index:03}")).collect();
    let mut cluster = TestCluster::new();
    cluster.catalog = Catalog::offline(&InstanceTypeSpec::built_in(), &zones, &cluster.settings);
    let result =
        cluster.with_instance_types(&["c5.large"]).with_pods(150, build_small_pod("a").with_spread(ZONE)).schedule();
    let mut planned_zones: Vec<&str> = result.plan.new_nodes.iter().map(|node| &*node.zone).collect();
    planned_zones.sort_unstable();
    assert_eq!(planned_zones, zones);
}
