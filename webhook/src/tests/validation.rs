//! The denials and warnings of the validating webhook.

use super::*;

impl WebhookFixture {
    async fn validate_create(&self, object: &Value) -> Value {
        self.send_review("/validate", &build_create_review(object)).await
    }

    async fn validate_update(&self, old_object: &Value, object: &Value) -> Value {
        self.send_review("/validate", &build_update_review(old_object, object)).await
    }
}

fn build_conflicting_pod() -> Value {
    build_pod(json!({"spec": merge_json(build_zone_spread(), build_node_affinity(labels::ZONE))}))
}

fn assert_denied(response: &Value) -> &str {
    assert_eq!(response["allowed"], false, "{response}");
    response["status"]["message"].as_str().unwrap()
}

/// Returns `pod`, and a workload of each kind with `pod` as its template.
fn build_all_kinds(pod: &Value) -> Vec<Value> {
    let workloads = ["Deployment", "StatefulSet", "ReplicaSet", "Job"]
        .map(|kind| merge_json(build_deployment(pod), json!({"kind": kind})));
    let cron_job = json!({"kind": "CronJob", "spec": {"jobTemplate": {"spec": {"template": pod}}}});
    [pod.clone(), cron_job].into_iter().chain(workloads).collect()
}

#[tokio::test]
async fn zone_spread_with_zone_affinity_is_denied_in_pods_and_every_template() {
    let webhook = WebhookFixture::new();
    for object in build_all_kinds(&build_conflicting_pod()) {
        let response = webhook.validate_create(&object).await;
        let message = assert_denied(&response);
        assert!(message.contains("topologySpreadConstraints") && message.contains("nodeAffinity"), "{message}");
    }
    assert_denied(&webhook.send_review("/mutate", &build_create_review(&build_conflicting_pod())).await);
}

#[tokio::test]
async fn either_constraint_alone_a_volume_claim_or_a_pod_that_did_not_opt_in_is_allowed() {
    let webhook = WebhookFixture::new();
    let claim = json!({"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]});
    let pods = [
        build_pod(json!({"spec": merge_json(build_zone_spread(), claim)})),
        build_pod(json!({"spec": build_node_affinity(labels::ZONE)})),
        build_pod(json!({"spec": merge_json(build_zone_spread(), build_node_affinity(labels::INSTANCE_TYPE))})),
        merge_json(build_conflicting_pod(), json!({"metadata": {"labels": null}})),
    ];
    for object in pods.iter().flat_map(build_all_kinds) {
        let response = webhook.validate_create(&object).await;
        assert_eq!(response, json!({"uid": "review \"1\"", "allowed": true}), "{object}");
    }
}

#[tokio::test]
async fn an_existing_workload_can_be_scaled_relabelled_and_fixed_but_not_rolled_out() {
    let webhook = WebhookFixture::new();
    let (existing, valid) = (build_deployment(&build_conflicting_pod()), build_deployment(&build_pod(json!({}))));
    let scaled = merge_json(existing.clone(), json!({"metadata": {"labels": {"a": "b"}}, "spec": {"replicas": 0}}));
    let updated = build_deployment(&merge_json(
        build_conflicting_pod(),
        json!({"spec": {"containers": [{"name": "main", "image": "new"}]}}),
    ));

    let response = webhook.validate_update(&existing, &scaled).await;
    assert_eq!(response["allowed"], true);
    assert!(response["warnings"][0].as_str().unwrap().contains("denies the new pods"));
    let conflicting_pod = build_conflicting_pod();
    assert_eq!(webhook.validate_update(&existing, &valid).await["allowed"], true);
    assert_eq!(webhook.validate_update(&conflicting_pod, &conflicting_pod).await["allowed"], true);
    assert_denied(&webhook.validate_update(&existing, &updated).await);
    assert_denied(&webhook.validate_update(&valid, &existing).await);
}

#[tokio::test]
async fn a_malformed_annotation_is_allowed_with_a_warning_that_names_it() {
    let webhook = WebhookFixture::new();
    let pod = build_pod(json!({"metadata": {"annotations": {"node.elotl.co/instance-max-cost": "cheap\n"}}}));
    let reviews =
        build_all_kinds(&pod).into_iter().map(|object| ("/validate", object)).chain([("/mutate", pod.clone())]);
    for (path, object) in reviews {
        let response = webhook.send_review(path, &build_create_review(&object)).await;
        assert_eq!(response["allowed"], true);
        let warning = response["warnings"][0].as_str().unwrap();
        assert!(warning.contains("node.elotl.co/instance-max-cost") && !warning.contains('\n'), "{warning}");
    }
}

#[tokio::test]
async fn an_invalid_elastic_workload_is_denied_by_field_but_an_existing_one_can_be_scaled() {
    let webhook = WebhookFixture::new();
    let build_workload = |unit| {
        let spec = json!({"sourceTarget": {"kind": "Deployment", "name": "web"}, "elasticUnit": [unit]});
        json!({"kind": "ElasticWorkload", "spec": spec})
    };
    let invalid_bounds = build_workload(json!({"name": "spot", "min": 3, "max": 2}));
    let zone_affine = build_workload(merge_json(json!({"name": "spot"}), build_node_affinity(labels::ZONE)));
    let type_affine = build_workload(merge_json(json!({"name": "spot"}), build_node_affinity(labels::INSTANCE_TYPE)));

    assert!(assert_denied(&webhook.validate_create(&invalid_bounds).await).starts_with("spec.elasticUnit[0].min: "));
    assert!(
        assert_denied(&webhook.validate_update(&type_affine, &zone_affine).await).starts_with("spec.elasticUnit[0]: ")
    );
    assert_eq!(webhook.validate_create(&type_affine).await["allowed"], true);
    let scaled = merge_json(invalid_bounds.clone(), json!({"spec": {"replicas": 9}}));
    assert_eq!(webhook.validate_update(&invalid_bounds, &scaled).await["allowed"], true);
}
