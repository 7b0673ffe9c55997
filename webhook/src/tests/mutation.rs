//! The patches of the mutating webhook.

use berth_admission::{AdmissionResult, IncomingPod, mutate_pod};
use berth_api::partial_pod::{Partial, PodCacheKey};
use berth_config::Architectures;
use berth_scheduling::{PodInfo, classify_pod};
use k8s_openapi::api::core::v1::Pod;
use proptest::{
    prelude::*,
    sample::{select, subsequence},
    test_runner::RngSeed,
};

use super::*;

fn admit_pod_with(pod: &Value, settings: &Settings, scaler_status: &ScalerStatus, request_uid: &str) -> Value {
    let Partial(Pod { metadata, spec, .. }) =
        serde_json::from_str::<PodCacheKey>(&pod.to_string()).unwrap().parse().unwrap();
    let mut pod = pod.clone();
    let (result, _) =
        mutate_pod(&IncomingPod { metadata: &metadata, spec: &spec.unwrap(), request_uid }, settings, scaler_status);
    if let AdmissionResult::Allowed { patch, .. } = result
        && let Some(json) = patch.as_json()
    {
        json_patch::patch(&mut pod, &serde_json::from_slice::<json_patch::Patch>(json).unwrap()).unwrap();
    }
    pod
}

fn admit_pod(pod: &Value) -> Value {
    admit_pod_with(pod, &Settings::default(), &build_scaler_status(), "1")
}

pub fn is_gated(pod: &Value) -> bool {
    pod["spec"]["schedulingGates"].as_array().is_some_and(|gates| gates.contains(&json!({"name": labels::ZONE_GATE})))
}

pub fn build_large_patch() -> Value {
    json!({"spec": build_spec_with_requests(json!({"cpu": "4"}))})
}

fn build_gpu_patch() -> Value {
    json!({"spec": build_spec_with_requests(json!({labels::GPU: "1"}))})
}

fn build_daemon_set_patch() -> Value {
    json!({"metadata": {"ownerReferences": [{"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "a", "uid": "1"}]}})
}

#[test]
fn small_pods_select_shared_nodes_and_large_and_gpu_pods_their_group() {
    let small = admit_pod(&build_pod(json!({})));
    assert_eq!(small["metadata"]["labels"][labels::TENANCY], "shared");
    assert_eq!(small["metadata"]["labels"][labels::QOS], "Burstable");
    assert_eq!(small["spec"]["nodeSelector"], json!({labels::TENANCY: "shared"}));

    let gpu_toleration = json!([{"key": labels::GPU, "operator": "Exists", "effect": "NoSchedule"}]);
    for (changes, tolerations) in [(build_large_patch(), Value::Null), (build_gpu_patch(), gpu_toleration)] {
        let admitted = admit_pod(&build_pod(changes));
        assert_eq!(admitted["metadata"]["labels"][labels::TENANCY], "dedicated");
        assert_eq!(
            admitted["spec"]["nodeSelector"],
            json!({labels::GROUP: admitted["metadata"]["labels"][labels::GROUP]})
        );
        assert_eq!(admitted["spec"]["tolerations"], tolerations);
    }
}

#[test]
fn an_unmanaged_pod_gets_no_selector_or_gate() {
    let kinds = [
        build_daemon_set_patch(),
        json!({"metadata": {"annotations": {labels::MIRROR_POD: "1"}}}),
        json!({"metadata": {"annotations": {"node.elotl.co/instance-offerings": "fargate"}}}),
        json!({"spec": {"nodeName": "worker-1"}}),
        json!({"spec": {"nodeSelector": {"type": "virtual-kubelet"}}}),
        json!({"spec": build_node_affinity("eks.amazonaws.com/nodegroup")}),
    ];
    let spread_pod = build_pod(json!({"spec": build_zone_spread()}));
    for (changes, place_node_selector) in kinds.iter().flat_map(|kind| [(kind, false), (kind, true)]) {
        let settings = Settings { place_node_selector, ..Settings::default() };
        // The second pod was changed by another webhook after berth had mutated it.
        for new_pod in [spread_pod.clone(), admit_pod(&spread_pod)] {
            let admitted =
                admit_pod_with(&merge_json(new_pod, changes.clone()), &settings, &build_scaler_status(), "2");
            assert!(!admitted["spec"]["nodeSelector"].to_string().contains("berth.dev"), "{admitted}");
            assert!(!is_gated(&admitted), "{admitted}");
            assert_eq!(admitted["metadata"]["labels"], json!({"elotl-luna": "true", labels::QOS: "Burstable"}));
        }
    }
}

#[test]
fn without_a_scaler_a_pod_gets_labels_but_no_constraints() {
    let new_pod = build_pod(json!({"spec": build_zone_spread()}));
    let admitted = admit_pod_with(
        &new_pod,
        &Settings::default(),
        &ScalerStatus { can_launch: false, ..build_scaler_status() },
        "1",
    );
    assert_eq!(admitted["spec"], new_pod["spec"]);
    assert_eq!(admitted["metadata"], admit_pod(&new_pod)["metadata"]);
}

#[test]
fn a_spread_pod_is_gated_only_while_a_zone_has_no_node_of_its_node_group() {
    let spread_pod = build_pod(json!({"spec": build_zone_spread()}));
    let covered = ScalerStatus { shared: build_scaler_status().zones, ..build_scaler_status() };
    assert!(is_gated(&admit_pod(&spread_pod)));
    assert!(!is_gated(&admit_pod(&build_pod(json!({})))));
    assert!(!is_gated(&admit_pod_with(&spread_pod, &Settings::default(), &covered, "1")));
    assert!(is_gated(&admit_pod_with(
        &merge_json(spread_pod, build_large_patch()),
        &Settings::default(),
        &covered,
        "1"
    )));
}

#[test]
fn a_spread_pod_that_may_preempt_in_every_zone_is_not_gated() {
    let is_gated_with = |scaler_status| {
        is_gated(&admit_pod_with(&build_pod(build_hard_spread()), &Settings::default(), &scaler_status, "1"))
    };
    let covered =
        ScalerStatus { dedicated: [("pause".into(), build_scaler_status().zones)].into(), ..build_scaler_status() };
    assert!(is_gated_with(covered.clone()));
    assert!(is_gated_with(ScalerStatus { lowest_priority: -1, ..build_scaler_status() }));
    assert!(!is_gated_with(ScalerStatus { lowest_priority: -1, ..covered }));
}

#[test]
fn a_reinvocation_reflects_the_changes_of_another_webhook() {
    assert_eq!(
        admit_pod(&merge_json(admit_pod(&build_pod(json!({}))), build_large_patch())),
        admit_pod(&build_pod(build_large_patch()))
    );
    assert_eq!(
        admit_pod(&merge_json(admit_pod(&build_pod(build_large_patch())), build_gpu_patch())),
        admit_pod(&build_pod(build_gpu_patch()))
    );
}

#[test]
fn a_label_value_that_is_copied_into_a_patch_is_escaped() {
    let settings = Settings { reuse_bin_select_nodes: false, ..Settings::default() };
    let group = format!(
        r#"{}-"}},\"#,
        admit_pod(&build_pod(build_large_patch()))["metadata"]["labels"][labels::GROUP].as_str().unwrap()
    );
    let new_pod = merge_json(build_pod(build_large_patch()), json!({"metadata": {"labels": {labels::GROUP: group}}}));
    assert_eq!(
        admit_pod_with(&new_pod, &settings, &build_scaler_status(), "1")["spec"]["nodeSelector"],
        json!({labels::GROUP: group})
    );
}

#[test]
fn a_node_group_that_the_user_selected_is_preserved() {
    let admitted = admit_pod(&build_pod(merge_json(
        build_large_patch(),
        json!({"spec": {"nodeSelector": {labels::TENANCY: "shared"}}}),
    )));
    assert_eq!(admitted["spec"]["nodeSelector"], json!({labels::TENANCY: "shared"}));
}

fn build_hard_spread() -> Value {
    let mut spec = build_zone_spread();
    spec["topologySpreadConstraints"][0]["whenUnsatisfiable"] = json!("DoNotSchedule");
    json!({"spec": spec})
}

fn build_claim() -> Value {
    json!({"spec": {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}})
}

fn parse_pod_info(pod: &Value) -> PodInfo {
    let Pod { metadata, spec, .. } = serde_json::from_value(pod.clone()).unwrap();
    PodInfo::new(&metadata, &spec.unwrap(), None).unwrap()
}

#[test]
fn a_pod_with_a_foreign_gate_keeps_its_node_constraints() {
    let gate = json!({"spec": {"schedulingGates": [{"name": "example.com/queue"}]}});
    for changes in [json!({}), build_large_patch(), build_claim()] {
        let new_pod = merge_json(build_pod(changes.clone()), gate.clone());
        assert_eq!(admit_pod(&new_pod)["spec"], new_pod["spec"]);
        // A later webhook adds the gate.
        assert_eq!(
            parse_pod_info(&admit_pod(&merge_json(admit_pod(&build_pod(changes)), gate.clone()))),
            parse_pod_info(&admit_pod(&new_pod))
        );
    }
}

#[test]
fn a_gate_from_a_later_webhook_removes_berths_selector_entries_and_not_the_users() {
    let settings = Settings { node_architecture: Architectures::Arm64First, ..Settings::default() };
    let gate = json!({"spec": {"schedulingGates": [{"name": "example.com/queue"}]}});
    for selector in [json!({}), json!({labels::TENANCY: "shared"}), json!({labels::ARCH: "arm64"})] {
        let admitted = admit_pod_with(
            &build_pod(json!({"spec": {"nodeSelector": selector}})),
            &settings,
            &build_scaler_status(),
            "1",
        );
        assert_eq!(admitted["spec"]["nodeSelector"], json!({labels::TENANCY: "shared", labels::ARCH: "arm64"}));
        let gated = admit_pod_with(&merge_json(admitted, gate.clone()), &settings, &build_scaler_status(), "2");
        assert_eq!(gated["spec"]["nodeSelector"], selector);
    }
}

#[test]
fn the_patch_yields_the_pod_info_that_the_planner_assumes() {
    let settings = Settings { node_architecture: Architectures::Arm64First, ..Settings::default() };
    let spot = json!({"metadata": {"annotations": {"node.elotl.co/instance-offerings": "spot"}}});
    let user_affinity = json!({"spec": build_node_affinity(labels::INSTANCE_TYPE)});
    let patches = [build_large_patch(), spot, build_hard_spread(), build_claim(), user_affinity];
    for subset in 0..1 << patches.len() {
        let selected = patches.iter().enumerate().filter(|(index, _)| subset >> index & 1 == 1);
        let new_pod = selected.map(|(_, changes)| changes.clone()).fold(build_pod(json!({})), merge_json);
        let pod_info = parse_pod_info(&new_pod);
        let expected = classify_pod(&pod_info, &settings).unwrap().apply_mutation(pod_info);
        let admitted = admit_pod_with(&new_pod, &settings, &build_scaler_status(), "1");
        assert_eq!(parse_pod_info(&admitted), expected, "{admitted}");
        assert_eq!(admit_pod_with(&admitted, &settings, &build_scaler_status(), "2"), admitted);
    }
}

#[test]
fn a_reinvocation_restores_the_affinity_and_spread_of_a_pod_that_now_selects_foreign_nodes() {
    let admitted = admit_pod(&build_pod(build_hard_spread()));
    assert_eq!(admitted["spec"]["topologySpreadConstraints"][0]["nodeAffinityPolicy"], "Ignore");
    let retargeted = admit_pod(&merge_json(admitted, json!({"spec": {"nodeSelector": {"pool": "other"}}})));
    assert_eq!(
        retargeted["spec"]["topologySpreadConstraints"],
        build_hard_spread()["spec"]["topologySpreadConstraints"]
    );
    assert_eq!(retargeted["spec"]["affinity"], json!({"nodeAffinity": {}}));
}

#[test]
fn an_expression_that_a_later_webhook_appends_to_every_term_is_preserved() {
    let mut admitted = admit_pod(&build_pod(build_claim()));
    let expression = json!({"key": "pool", "operator": "Exists"});
    let path = "/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms";
    for term in admitted.pointer_mut(path).unwrap().as_array_mut().unwrap() {
        term["matchExpressions"].as_array_mut().unwrap().push(expression.clone());
    }
    assert_eq!(admit_pod(&admitted).pointer(path).unwrap(), &json!([{"matchExpressions": [expression]}]));
}

pub fn generate_pods() -> impl Strategy<Value = Value> {
    let patches = vec![
        build_large_patch(),
        build_gpu_patch(),
        json!({"metadata": {"labels": null, "annotations": {"berth": "yes"}}}),
        json!({"metadata": {"labels": {"a/b~c": "d", labels::QOS: "stale", labels::GROUP: "stale", labels::TENANCY: "shared"}}}),
        json!({"metadata": {"annotations": {"node.elotl.co/instance-offerings": "spot"}}}),
        json!({"spec": build_zone_spread()}),
        json!({"spec": {"nodeSelector": {}, "tolerations": [], "schedulingGates": []}}),
        json!({"spec": {"tolerations": [{"key": "own", "operator": "Exists"}], "schedulingGates": [{"name": "own"}]}}),
    ];
    let special_cases = vec![
        json!({}),
        json!({}),
        json!({}),
        build_daemon_set_patch(),
        json!({"spec": {"nodeName": "worker-1"}}),
        json!({"spec": {"nodeSelector": {labels::OS: "linux"}}}),
        json!({"spec": {"nodeSelector": {labels::TENANCY: "shared"}}}),
        json!({"spec": {"nodeSelector": {labels::TENANCY: "dedicated"}}}),
        json!({"spec": {"nodeSelector": {labels::GROUP: "theirs"}}}),
        json!({"spec": {"nodeSelector": {labels::ZONE: "a"}}}),
    ];
    (subsequence(patches, 0..=8), select(special_cases), any::<bool>()).prop_map(
        |(patches, special_case, writes_null)| {
            let mut pod = merge_json(patches.into_iter().fold(build_pod(json!({})), merge_json), special_case);
            for field in ["nodeSelector", "tolerations", "schedulingGates"].into_iter().filter(|_| writes_null) {
                pod["spec"].as_object_mut().unwrap().entry(field).or_insert(Value::Null);
            }
            pod
        },
    )
}

fn generate_settings() -> impl Strategy<Value = Settings> {
    any::<[bool; 4]>().prop_map(|[dedicated_nodes, reuse_bin_select_nodes, place_node_selector, is_multi_arch]| {
        Settings {
            pod_annotations: "berth=yes".parse().unwrap(),
            node_architecture: if is_multi_arch { Architectures::Arm64First } else { Architectures::Amd64 },
            dedicated_nodes,
            reuse_bin_select_nodes,
            place_node_selector,
            ..Settings::default()
        }
    })
}

/// Returns `pod` without the entries that berth may add.
fn remove_injected_entries(pod: &Value) -> Value {
    let mut pod = pod.clone();
    let is_user_entry =
        |text: &str| !["berth.dev/", labels::GPU, labels::ARCH].iter().any(|marker| text.contains(marker));
    for (section, field) in
        [("metadata", "labels"), ("spec", "nodeSelector"), ("spec", "tolerations"), ("spec", "schedulingGates")]
    {
        let entries: Vec<String> = match pod[section][field].take() {
            Value::Object(map) => map.iter().map(|(key, value)| format!("{key}={value}")).collect(),
            list => list.as_array().into_iter().flatten().map(Value::to_string).collect(),
        };
        pod[section][field] = entries.into_iter().filter(|entry| is_user_entry(entry)).collect();
    }
    pod
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1_000, rng_seed: RngSeed::Fixed(2), ..ProptestConfig::default() })]

    #[test]
    fn every_patch_applies_preserves_user_fields_and_is_idempotent(
        new_pod in generate_pods(),
        settings in generate_settings(),
        can_launch: bool,
    ) {
        let scaler_status = ScalerStatus { can_launch, ..build_scaler_status() };
        let admitted = admit_pod_with(&new_pod, &settings, &scaler_status, "1");
        prop_assert!(serde_json::from_value::<Pod>(admitted.clone()).is_ok());
        prop_assert_eq!(remove_injected_entries(&admitted), remove_injected_entries(&new_pod));
        prop_assert_eq!(&admit_pod_with(&admitted, &settings, &scaler_status, "2"), &admitted);
    }
}
