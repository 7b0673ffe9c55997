use berth_api::{labels, node::Labels};
use berth_e2e::manifests::apply_merge_patch;
use serde_json::{Value, json};

use super::{existing_workloads::ExistingWorkload, *};

/// A pod with both zone spread and zone affinity.
fn build_zone_conflict_pod() -> Value {
    let term = json!({"matchExpressions": [{"key": labels::ZONE, "operator": "In", "values": ["a"]}]});
    json!({"metadata": {"labels": {"elotl-luna": "true", "team": "web"}}, "spec": {
        "topologySpreadConstraints": [{"maxSkew": 1, "topologyKey": labels::ZONE, "whenUnsatisfiable": "ScheduleAnyway"}],
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}},
    }})
}

fn build_workload(kind: &str, patch: Value) -> Option<ExistingWorkload> {
    let object = match kind {
        "Pod" => build_zone_conflict_pod(),
        "CronJob" => json!({"spec": {"jobTemplate": {"spec": {"template": build_zone_conflict_pod()}}}}),
        _ => json!({"spec": {"template": build_zone_conflict_pod()}}),
    };
    let object =
        apply_merge_patch(apply_merge_patch(object, json!({"metadata": {"namespace": "shop", "name": "web"}})), patch);
    match kind {
        "Pod" => ExistingWorkload::from_pod(serde_json::from_value(object).unwrap()),
        _ => ExistingWorkload::from_controller(kind, &serde_json::from_value(object).unwrap()),
    }
}

fn build_owner_patch(version: &str, kind: &str) -> Value {
    let owner = json!({"apiVersion": version, "kind": kind, "name": "owner", "uid": "1", "controller": true});
    json!({"metadata": {"ownerReferences": [owner]}})
}

/// Returns the violations of each check.
fn list_violations(workload: Option<ExistingWorkload>, webhook: Option<Value>, set: &[&str]) -> [String; 3] {
    let set = set.iter().map(ToString::to_string).collect_vec();
    let settings = berth_config::loader::load_settings(&[], &set).unwrap().settings;
    let labelled = |name: &str| (name.to_owned(), Labels::from([(labels::NAMESPACE_NAME.to_owned(), name.to_owned())]));
    let configuration = |patch| {
        let rule = json!({"apiGroups": [""], "resources": ["pods"], "operations": ["CREATE"]});
        let webhook = apply_merge_patch(json!({"name": "pods.elotl.co", "rules": [rule], "clientConfig": {}}), patch);
        serde_json::from_value(json!({"metadata": {"name": "other"}, "webhooks": [webhook]})).unwrap()
    };
    let objects = ExistingObjects {
        namespaces: ["berth-system", "blog", "kube-system", "shop"].map(labelled).into(),
        workloads: workload.into_iter().collect(),
        webhook_configurations: webhook.map(configuration).into_iter().collect(),
    };
    let release = ReleaseArgs { namespace: "berth-system".into(), name: "berth".into() };
    objects.evaluate_checks(&settings, &release).map(|finding| finding.detail.lines().skip(1).join("; "))
}

#[test]
fn each_workload_with_denied_pods_is_listed_once() {
    let zero_replicas = json!({"spec": {"replicas": 0}});
    let in_namespace = |namespace| json!({"metadata": {"namespace": namespace}});
    for (kind, patch, expected) in [
        ("Deployment", zero_replicas.clone(), "Deployment shop/web"),
        ("CronJob", json!({}), "CronJob shop/web"),
        ("Job", json!({}), "Job shop/web"),
        ("ReplicaSet", build_owner_patch("argoproj.io/v1alpha1", "Rollout"), "ReplicaSet shop/web"),
        ("Pod", build_owner_patch("apps.kruise.io/v1beta1", "StatefulSet"), "StatefulSet shop/owner"),
        ("Pod", build_owner_patch("apps/v1", "StatefulSet"), ""),
        ("Pod", json!({}), ""),
        ("ReplicaSet", build_owner_patch("apps/v1", "Deployment"), ""),
        ("ReplicaSet", apply_merge_patch(build_owner_patch("argoproj.io/v1alpha1", "Rollout"), zero_replicas), ""),
        ("Job", json!({"status": {"conditions": [{"type": "Complete", "status": "True"}]}}), ""),
        ("Deployment", in_namespace("kube-system"), ""),
        ("Deployment", in_namespace("berth-system"), ""),
    ] {
        assert_eq!(list_violations(build_workload(kind, patch.clone()), None, &[])[1], expected, "{kind} {patch}");
    }
}

#[test]
fn each_setting_that_exempts_a_workload_clears_the_check() {
    for set in ["allowZoneSpreadWithAffinity=true", "labels=berth=true", "namespaces=blog", "namespacesExclude=shop"] {
        assert_eq!(list_violations(build_workload("Deployment", json!({})), None, &[set]), ["", "", ""], "{set}");
    }
    assert_eq!(list_violations(None, None, &["namespaces=shop,shpo"])[0], "shpo");
}

#[test]
fn only_autoscaler_webhooks_that_match_opted_in_pods_are_listed() {
    let build_selector = |key: &str, value: &str| json!({"matchLabels": {key: value}});
    let in_blog = json!({"namespaceSelector": build_selector(labels::NAMESPACE_NAME, "blog")});
    let service =
        json!({"name": "pods.example.com", "clientConfig": {"service": {"name": "a-luna", "namespace": "a"}}});
    for (webhook, set, expected) in [
        (json!({}), &[][..], Some("blog, shop")),
        (service, &[], Some("blog, shop")),
        (json!({"objectSelector": build_selector("elotl-luna", "true")}), &[], Some("blog, shop")),
        (json!({"objectSelector": build_selector("team", "web")}), &[], Some("shop")),
        (in_blog.clone(), &[], Some("blog")),
        (in_blog, &["namespaces=shop"], None),
        (json!({"objectSelector": build_selector("elotl-luna", "true")}), &["labels=berth=true"], None),
        (json!({"name": "lunar.example.com"}), &[], None),
        (json!({"name": "pods.cast.ai"}), &["cutover.otherAutoscalers=cast.ai"], Some("blog, shop")),
        (json!({"rules": [{"apiGroups": [""], "resources": ["pods"], "operations": ["UPDATE"]}]}), &[], None),
    ] {
        let [.., listed] = list_violations(build_workload("Deployment", json!({})), Some(webhook.clone()), set);
        assert_eq!(listed.split_once(", in ").map(|(_, namespaces)| namespaces), expected, "{webhook} {set:?}");
    }
}
