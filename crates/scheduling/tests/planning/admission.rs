//! Which pods berth provisions for, and how admission mutates them.

use berth_api::{labels, node::NodeGroup};
use berth_config::Settings;
use berth_scheduling::{Defaults, PodMutation, UnschedulableReason, classify_pod};
use serde_json::{Value, json};

use crate::test_cluster::*;

fn classify(pod: &PodBuilder, settings: Value) -> Result<PodMutation, UnschedulableReason> {
    classify_pod(&pod.to_pod_info(&Defaults::default()), &from_json::<Settings>(settings))
}

fn is_dedicated(pod: PodBuilder, settings: Value) -> bool {
    classify(&pod, settings).is_ok_and(|mutation| mutation.get_node_group() != NodeGroup::Shared)
}

#[test]
fn reaching_a_threshold_a_gpu_or_an_annotation_gives_a_dedicated_node() {
    assert!(!is_dedicated(build_pod("a", "1999m", "8191Mi"), json!({})));
    for large in
        [build_pod("a", "2", "1Mi"), build_pod("a", "1m", "8Gi"), build_small_pod("a").with_limit(labels::GPU, "1")]
    {
        assert!(is_dedicated(large.clone(), json!({})));
        assert!(!is_dedicated(large, json!({"dedicatedNodes": false})));
    }
    assert!(is_dedicated(
        build_small_pod("a").with_instance_annotation("offerings", "spot"),
        json!({"dedicatedNodes": false})
    ));
}

#[test]
fn groups_are_equal_for_equal_requirements_and_keep_their_stored_names() {
    let group = |pod: PodBuilder| classify(&pod, json!({})).unwrap().group;
    assert_eq!(group(build_pod("a", "4", "1Gi")), group(build_pod("b", "4000m", "1024Mi")));
    assert_ne!(
        group(build_pod("a", "4", "1Gi")),
        group(build_pod("a", "4", "1Gi").with_instance_annotation("offerings", "spot"))
    );
    assert_eq!(group(build_pod("a", "4", "1Gi").with_instance_annotation("gpu-skus", "L4")), "9ca3bb4dcde3");
}

#[test]
fn pods_that_select_other_nodes_get_no_mutation() {
    let cases = [
        build_small_pod("a").with_node_affinity("type", "In", &["virtual-kubelet"]),
        build_small_pod("a").with_node_affinity("eks.amazonaws.com/nodegroup", "Exists", &[]),
        build_small_pod("a").with_node_affinity(labels::HOSTNAME, "In", &["ip-10-0-0-1"]),
        build_small_pod("a").with_field("nodeSelector", json!({labels::ARCH: "arm64"})),
        build_small_pod("a").with_field("nodeSelector", json!({labels::OS: "windows"})),
    ];
    for pod in cases {
        assert!(matches!(classify(&pod, json!({})), Err(UnschedulableReason::OtherNodes(_))), "{pod:?}");
    }
    assert!(
        classify(&build_small_pod("a").with_node_affinity("type", "NotIn", &["virtual-kubelet"]), json!({})).is_ok()
    );
    assert!(
        classify(
            &build_small_pod("a").with_node_affinity("team", "In", &["web"]),
            json!({"nodeLabels": {"team": "web"}})
        )
        .is_ok()
    );
}

#[test]
fn a_pod_that_must_join_another_on_its_node_gets_no_selector() {
    assert_eq!(
        classify(&build_small_pod("a").with_pod_affinity("b", labels::HOSTNAME), json!({}))
            .unwrap()
            .get_node_selector(),
        []
    );
    assert_eq!(
        classify(&build_small_pod("a").with_pod_affinity("b", labels::ZONE), json!({})).unwrap().get_node_selector(),
        [(labels::TENANCY, "shared".into())]
    );
}

#[test]
fn with_two_architectures_a_pod_that_names_none_is_restricted_to_the_first() {
    let selector = |pod: PodBuilder, architectures| {
        classify(&pod, json!({"nodeArchitecture": architectures})).unwrap().get_node_selector()
    };
    assert!(selector(build_small_pod("a"), "arm64|amd64").contains(&(labels::ARCH, "arm64".into())));
    assert_eq!(
        selector(build_small_pod("a").with_node_affinity(labels::ARCH, "In", &["amd64"]), "arm64|amd64").len(),
        1
    );
    assert_eq!(selector(build_small_pod("a"), "amd64+arm64").len(), 1);
}

#[test]
fn without_reuse_each_pod_has_its_own_group_and_keeps_it() {
    let settings: Settings = from_json(json!({"reuseBinSelectNodes": false}));
    let admit = |pod: berth_scheduling::PodInfo, nonce| {
        classify_pod(&pod, &settings).unwrap().with_unique_group(&pod, nonce, &settings).apply_mutation(pod)
    };
    let large = build_pod("a", "4", "1Gi").to_pod_info(&Defaults::default());
    let first = admit(large.clone(), "1");
    assert_ne!(first.selected_node_group, admit(large, "2").selected_node_group);
    assert_eq!(first, admit(first.clone(), "3"));
}

#[test]
fn a_node_group_that_the_user_selects_is_kept_and_one_that_an_earlier_call_selected_is_replaced() {
    let settings = Settings::default();
    let admit = |pod: berth_scheduling::PodInfo| classify_pod(&pod, &settings).unwrap().apply_mutation(pod);
    let large = || build_pod("a", "4", "1Gi");
    for (pod, key, node_group) in [
        (large(), labels::TENANCY, NodeGroup::Shared),
        (build_small_pod("a"), labels::GROUP, NodeGroup::Dedicated("shared".into())),
    ] {
        let pod = pod.with_field("nodeSelector", json!({key: "shared"}));
        assert_eq!(classify(&pod, json!({})).unwrap().get_node_selector(), []);
        assert_eq!(admit(admit(pod.to_pod_info(&Defaults::default()))).selected_node_group, Some(node_group));
    }

    let large = large().to_pod_info(&Defaults::default());
    let mut grown = admit(build_small_pod("a").to_pod_info(&Defaults::default()));
    grown.requests = large.requests.clone();
    assert_eq!(admit(grown).selected_node_group, admit(large).selected_node_group);
}
