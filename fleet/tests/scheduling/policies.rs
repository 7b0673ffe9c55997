use std::collections::BTreeMap;

use berth_api::node::Labels;
use berth_fleet::model::{CompiledPolicy, build_groups};
use serde_json::{Value, json};

use crate::test_fleet::{TestFleet, build_deployment, build_manifest, compile_policy, deserialize, parse_object};

/// Returns the name of the policy that places `manifest`, and the group's warnings.
fn find_matching_policy(
    manifest: Value,
    specs: &[(&str, Value)],
    previous_policy: Option<&str>,
) -> Option<(String, Vec<String>)> {
    let compile =
        |(name, spec): &(&str, Value)| (name.to_string(), CompiledPolicy::new(name, &deserialize(spec.clone())));
    let (policies, labels): (BTreeMap<_, _>, Labels) =
        (specs.iter().map(compile).collect(), deserialize(json!({"env": "prod"})));
    let groups =
        build_groups(&[&parse_object(manifest)], &policies, &[("default", &labels)].into_iter().collect(), |_| {
            previous_policy
        });
    groups.into_iter().next().map(|group| (group.policy_name.unwrap(), group.warnings))
}

#[test]
fn absent_and_empty_selectors_have_nova_semantics() {
    let (prod, test) = (json!({"matchLabels": {"env": "prod"}}), json!({"matchLabels": {"env": "test"}}));
    let any_of = |selectors| json!({"labelSelectors": selectors});
    let role = json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": "a"}});
    for (spec, matches_deployment, matches_role) in [
        (json!({}), false, false),
        (json!({"namespaceSelector": prod}), true, true),
        (json!({"namespaceSelector": test}), false, true),
        (json!({"resourceSelectors": any_of(json!([{"matchExpressions": []}]))}), true, true),
        (json!({"resourceSelectors": any_of(json!([test, {"matchLabels": {"team": "web"}}]))}), true, false),
    ] {
        let is_matched = |manifest| find_matching_policy(manifest, &[("p", spec.clone())], None).is_some();
        assert_eq!(
            (is_matched(build_deployment("web", 1, 1)), is_matched(role.clone())),
            (matches_deployment, matches_role),
            "{spec}"
        );
    }
}

#[test]
fn the_previous_policy_is_preferred_and_an_invalid_one_keeps_its_objects() {
    let (all, invalid) = (json!({"namespaceSelector": {}}), json!({"groupBy": {"labelKey": "a b"}}));
    let specs = [("first", all.clone()), ("second", all), ("broken", invalid)];
    let (name, warnings) = find_matching_policy(build_deployment("web", 1, 1), &specs, None).unwrap();
    assert_eq!(name, "first");
    assert_eq!(warnings, ["Deployment default/web matches the policies first, second, and follows first"]);
    assert_eq!(find_matching_policy(build_deployment("web", 1, 1), &specs, Some("second")).unwrap().0, "second");
    assert_eq!(find_matching_policy(build_deployment("web", 1, 1), &specs, Some("broken")), None);
}

#[test]
fn a_validation_error_names_its_field() {
    let with_requirement = |requirement| json!({"clusterSelector": {"matchExpressions": [requirement]}});
    let with_percentages = |percentages| json!({"spreadConstraints": {"percentageSplit": percentages}});
    let with_field_path = |field_path: &str| {
        let resource = json!({"apiVersion": "v1", "kind": "A", "name": "a", "override": [{"fieldPath": field_path, "value": {"staticValue": 1}}]});
        json!({"spreadConstraints": {"overrides": [{"topologyValue": "a", "resources": [resource]}]}})
    };
    for (spec, expected) in [
        (
            with_requirement(json!({"key": "a", "operator": "Gt", "values": ["1"]})),
            "clusterSelector.matchExpressions[0].operator",
        ),
        (with_requirement(json!({"key": "a", "operator": "In"})), "[0].values: In requires at least one value"),
        (
            with_requirement(json!({"key": "a", "operator": "Exists", "values": ["b"]})),
            "[0].values: Exists takes no values",
        ),
        (json!({"namespaceSelector": {"matchLabels": {"a": "b c"}}}), "spec.namespaceSelector.matchLabels['a']"),
        (with_percentages(json!({"a": 60, "b": 60})), "percentageSplit: the percentages total 120, not 100"),
        (with_percentages(json!({"a": 150, "b": -50})), "the percentage of \"a\" is not an integer"),
        (with_percentages(json!([{"percentage": 100}])), "an entry has no topologyValue"),
        (with_percentages(json!("even")), "percentageSplit: must be a list"),
        (with_field_path("a..b"), "override[0].fieldPath: expected the name of a field at character 2"),
        (with_field_path("labels['a"), "expected ['a key'] at character 7"),
        (with_field_path("metadata.name"), "only labels and annotations can be overridden"),
    ] {
        let error = compile_policy(spec).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_headless_service_needs_both_of_ciliums_annotations() {
    let list_warnings = |spec, annotations| {
        let mut service = build_manifest("v1", "Service", "web", spec);
        service["metadata"]["annotations"] = annotations;
        Vec::from_iter(TestFleet::new(&[]).apply(service).build_groups()[0].list_service_warnings())
    };
    let global = json!({"service.cilium.io/global": "true"});
    assert_eq!(list_warnings(json!({}), global.clone()), [""; 0]);
    assert!(
        list_warnings(json!({"clusterIP": "None"}), global)[0]
            .contains("is missing service.cilium.io/global-sync-endpoint-slices")
    );
}

#[test]
fn objects_are_in_dependency_order() {
    let kinds = [
        ("v1", "Namespace"),
        ("v1", "PersistentVolumeClaim"),
        ("v1", "Secret"),
        ("apps/v1", "DaemonSet"),
        ("a.example/v1", "A"),
    ];
    let mut fleet = TestFleet::new(&[]);
    kinds.iter().for_each(|(version, kind)| _ = fleet.apply(build_manifest(version, kind, "web", json!({}))));
    let order = Vec::from_iter(fleet.build_groups()[0].objects.iter().map(|object| object.key.kind.name.to_string()));
    assert_eq!(order, kinds.map(|(_, kind)| kind));
}
