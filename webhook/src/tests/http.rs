//! The HTTP layer, its limits and the connection to the scaler.

use futures::{SinkExt, StreamExt, stream};

use super::*;

#[tokio::test]
async fn an_admitted_pod_is_patched_and_the_scaler_is_notified_except_for_a_dry_run() {
    let webhook = WebhookFixture::new();
    let (_scaler, mut notifications) = webhook.start_scaler().await;
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": "7", "controller": true});
    let owned_pod = build_pod(json!({"metadata": {"ownerReferences": [owner]}}));

    let mut dry_run_review = build_create_review(&build_pod(json!({})));
    dry_run_review["request"]["dryRun"] = json!(true);
    let dry_run = webhook.send_review("/mutate", &dry_run_review).await;
    let admitted = webhook.mutate_pod(&owned_pod).await;

    assert_eq!(apply_patch(&owned_pod, &dry_run), admitted);
    assert_eq!(admitted["spec"]["nodeSelector"], json!({labels::TENANCY: "shared"}));
    let group = admitted["metadata"]["labels"][labels::GROUP].as_str().unwrap().to_owned();
    assert_eq!(
        notifications.recv().await,
        Some(PodAdmissionNotification { namespace: "shop".into(), controller: Some("7".into()), group, pods: 1 })
    );
    assert!(webhook.has_metric(r#"berth_admissions_total{hook="mutate",result="patched"} 2"#));
    assert!(webhook.has_metric(r#"berth_handovers_total{result="sent"} 1"#));
}

#[tokio::test]
async fn an_unchanged_object_gets_neither_patch_nor_patch_type() {
    let webhook = WebhookFixture::new();
    let new_pod = build_pod(json!({}));
    let reviews = [
        build_update_review(&new_pod, &new_pod),
        build_create_review(&build_pod(json!({"metadata": {"labels": null}}))),
        build_create_review(&build_pod(json!({"metadata": {"annotations": {labels::IGNORE: "true"}}}))),
        build_create_review(&build_pod(json!({"spec": build_spec_with_requests(json!({"cpu": "lots"}))}))),
        build_create_review(&build_deployment(&new_pod)),
        build_create_review(&json!({"kind": "Widget", "spec": 3})),
        merge_json(
            build_create_review(&new_pod),
            json!({"request": {"operation": "DELETE", "object": null, "oldObject": new_pod}}),
        ),
    ];
    for review in reviews {
        assert_eq!(
            webhook.send_review("/mutate", &review).await,
            json!({"uid": "review \"1\"", "allowed": true}),
            "{review}"
        );
    }
}

#[tokio::test]
async fn selectors_are_added_only_while_the_scaler_is_connected() {
    let webhook = WebhookFixture::new();
    let new_pod = build_pod(json!({}));
    let has_node_selector = async || webhook.mutate_pod(&new_pod).await["spec"]["nodeSelector"].is_object();

    assert!(!has_node_selector().await);
    let (scaler, _) = webhook.start_scaler().await;
    assert!(has_node_selector().await);
    scaler.abort();
    webhook.wait_until_can_launch(false).await;
    assert!(!has_node_selector().await);
    webhook.start_scaler().await;
    assert!(has_node_selector().await);
}

#[tokio::test]
async fn a_hung_scaler_blocks_no_request_and_its_status_expires() {
    let webhook = WebhookFixture::new();
    let listener = tokio::net::UnixListener::bind(webhook.get_socket_path()).unwrap();
    let mut hung_connection = tokio_util::codec::Framed::new(
        listener.accept().await.unwrap().0,
        berth_runtime::ipc::JsonCodec::<PodAdmissionNotification>::default(),
    );
    hung_connection.send(build_scaler_status()).await.unwrap();
    webhook.wait_until_can_launch(true).await;

    let notification =
        Arc::new(PodAdmissionNotification { namespace: "shop".into(), controller: None, group: "a".into(), pods: 1 });
    (0..5_000).for_each(|_| webhook.scaler.enqueue_notification(notification.clone()));
    assert!(webhook.has_metric(r#"berth_handovers_total{result="dropped"} 904"#));
    assert_eq!(webhook.send_review("/mutate", &build_create_review(&build_pod(json!({})))).await["allowed"], true);

    webhook.wait_until_can_launch(false).await;
    assert!(webhook.has_metric("berth_webhook_scaler_available 0"));
}

#[tokio::test]
async fn a_malformed_or_oversized_review_is_rejected_and_the_next_is_served() {
    let webhook = WebhookFixture::new();
    let build_body = |changes| build_create_review(&build_pod(changes)).to_string();
    let cases = [
        (String::new(), StatusCode::BAD_REQUEST),
        ("{}".to_owned(), StatusCode::BAD_REQUEST),
        (build_body(json!({}))[..90].to_owned(), StatusCode::BAD_REQUEST),
        (build_body(json!({"spec": {"containers": "none"}})), StatusCode::BAD_REQUEST),
        (format!(r#"{{"a": {}"#, "[".repeat(100_000)), StatusCode::BAD_REQUEST),
        (" ".repeat(9 << 20), StatusCode::PAYLOAD_TOO_LARGE),
        (build_body(json!({"spec": {"volumes": vec![json!({}); 60_000]}})), StatusCode::PAYLOAD_TOO_LARGE),
        (build_body(json!({"spec": {"hostname": "a".repeat(7 << 20)}})), StatusCode::OK),
    ];
    for (body, expected) in cases {
        for path in ["/mutate", "/validate"] {
            let (status, message) = webhook.post(path, body.clone()).await;
            assert_eq!(status, expected, "{message}");
        }
    }
    assert!(webhook.has_metric(r#"berth_admissions_total{hook="validate",result="refused"} 7"#));
}

fn build_stalled_body(byte_count: usize) -> Body {
    Body::from_stream(stream::iter([Ok::<_, Infallible>(" ".repeat(byte_count))]).chain(stream::pending()))
}

#[tokio::test]
async fn stalled_requests_are_evicted_or_time_out_and_delay_no_review_of_any_size() {
    let webhook = WebhookFixture::new();
    let stalled_requests =
        futures::future::join_all((0..20).map(|_| webhook.post("/mutate", build_stalled_body(7 << 20))));
    tokio::pin!(stalled_requests);
    for padding in [0, 7 << 20] {
        let review = build_create_review(&build_pod(json!({"spec": {"hostname": "a".repeat(padding)}})));
        tokio::select! {
            biased;
            _ = &mut stalled_requests => panic!("the review waited for the stalled requests"),
            response = webhook.send_review("/mutate", &review) => assert_eq!(response["allowed"], true),
        }
    }
    let results = stalled_requests.await;
    assert!(results.iter().all(|(status, _)| *status == StatusCode::REQUEST_TIMEOUT));
    // Nine fit in 64 MiB, and the large review evicted one of those.
    assert_eq!(results.iter().filter(|(_, message)| message.contains("did not arrive")).count(), 8);
}

#[tokio::test]
async fn a_draining_server_responds_with_connection_close() {
    let webhook = WebhookFixture::new();
    for ready in [true, false] {
        webhook.ready.store(ready, Ordering::Relaxed);
        let request =
            Request::post("/mutate").body(Body::from(build_create_review(&build_pod(json!({}))).to_string())).unwrap();
        let response = webhook.router.clone().oneshot(request).await.unwrap();
        assert_eq!(response.headers().get("connection").is_some_and(|value| value == "close"), !ready);
    }
}
