//! A cached response is always equal to the one that would be computed.

use proptest::{prelude::*, strategy::ValueTree, test_runner::TestRunner};

use super::{
    mutation::{build_large_patch, generate_pods, is_gated},
    *,
};

/// Builds the review of one replica of `template`, with the fields that differ between replicas.
fn build_replica_review(template: &Value, replica_index: usize) -> Value {
    let token = json!({"spec": {"volumes": [{"name": format!("kube-api-access-{replica_index}"), "projected": {}}]}});
    let review = build_create_review(&merge_json(template.clone(), token));
    merge_json(review, json!({"request": {"uid": replica_index.to_string()}}))
}

#[tokio::test]
async fn replicas_share_one_cache_entry_and_the_scaler_is_notified_of_each() {
    let webhook = WebhookFixture::new();
    let (_scaler, mut notifications) = webhook.start_scaler().await;
    for replica_index in 0..50 {
        let review = build_replica_review(&build_pod(json!({})), replica_index);
        let admitted = apply_patch(&review["request"]["object"], &webhook.send_review("/mutate", &review).await);
        assert_eq!(admitted["spec"]["nodeSelector"], json!({labels::TENANCY: "shared"}));
    }
    assert!(webhook.has_metric("berth_admissions_reused_total 49"));

    let mut notified_count = 0;
    while notified_count < 50 {
        notified_count += notifications.recv().await.unwrap().pods;
    }
    assert_eq!(notified_count, 50);
}

#[tokio::test]
async fn a_cached_response_equals_a_computed_one_for_any_pod_phase_and_namespace() {
    let settings = Settings { namespaces_exclude: vec!["legacy".into()], ..Settings::default() };
    let webhook = WebhookFixture::with_settings(settings.clone());
    let mut runner = TestRunner::deterministic();
    for _ in 0..50 {
        let template = generate_pods().new_tree(&mut runner).unwrap().current();
        for (path, namespace) in [("/mutate", "shop"), ("/validate", "shop"), ("/mutate", "legacy")] {
            for replica_index in 0..2 {
                let mut review = build_replica_review(&template, replica_index);
                review["request"]["namespace"] = json!(namespace);
                let expected = WebhookFixture::with_settings(settings.clone()).send_review(path, &review).await;
                assert_eq!(webhook.send_review(path, &review).await, expected);
            }
        }
    }
    assert!(!webhook.has_metric("berth_admissions_reused_total 0"));
}

#[tokio::test]
async fn a_new_scaler_status_invalidates_the_cache() {
    let webhook = WebhookFixture::new();
    let (status_sender, scaler_status) = watch::channel(build_scaler_status());
    let socket = webhook.get_socket_path();
    tokio::spawn(async move { berth_runtime::ipc::serve(&socket, scaler_status, drop).await });
    let spread_pod = build_pod(json!({"spec": build_zone_spread()}));
    let one_zone = build_scaler_status();
    let all_zones = ScalerStatus { shared: one_zone.zones.clone(), ..one_zone.clone() };
    for (scaler_status, expected_gated) in [(one_zone.clone(), true), (all_zones, false), (one_zone, true)] {
        status_sender.send_replace(scaler_status.clone());
        while webhook.scaler.borrow_state().status != scaler_status {
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
        assert_eq!(is_gated(&webhook.mutate_pod(&spread_pod).await), expected_gated);
    }
}

#[tokio::test]
async fn without_node_reuse_each_replica_gets_its_own_group() {
    let webhook = WebhookFixture::with_settings(Settings { reuse_bin_select_nodes: false, ..Settings::default() });
    let get_group = async |replica_index| {
        let response =
            webhook.send_review("/mutate", &build_replica_review(&build_pod(build_large_patch()), replica_index)).await;
        apply_patch(&build_pod(build_large_patch()), &response)["metadata"]["labels"][labels::GROUP].take()
    };
    assert_ne!(get_group(1).await, get_group(2).await);
}
