//! Delivery to a mock API server on loopback.

use std::{future::pending, sync::Arc};

use axum::{Json, Router, http::StatusCode, routing::post};
use serde_json::json;
use tokio::{net::TcpListener, sync::watch};

use super::*;

/// The namespace and name of each request, in order.
type Requests = Vec<(String, String)>;

fn enqueue_test_event(recorder: &EventRecorder, namespace: &str) -> bool {
    let pod = ObjectReference { name: Some("web".into()), namespace: Some(namespace.into()), ..Default::default() };
    recorder.enqueue_event(pod, EventType::Normal, "Evicted", "note")
}

fn count_requests(requests: &Requests, namespace: &str) -> usize {
    requests.iter().filter(|request| request.0 == namespace).count()
}

/// Delivers until at most `remaining_count` Events are queued. Returns the requests and the number of dropped Events.
///
/// A namespace such as `500-201` lists the status codes of its responses, and the last repeats. Any other gets none.
async fn deliver_events(mut recorder: EventRecorder, remaining_count: usize) -> (Requests, usize) {
    let requests = Arc::new(watch::Sender::new(Requests::new()));
    let log = requests.clone();
    let respond = async move |Json(event): Json<Event>| {
        let namespace = event.metadata.namespace.clone().unwrap();
        let attempt = count_requests(&log.borrow(), &namespace);
        log.send_modify(|log| log.push((namespace.clone(), event.metadata.name.clone().unwrap())));
        let Some(code) = namespace.split('-').take(attempt + 1).last().and_then(|code| code.parse().ok()) else {
            return pending().await;
        };
        let body = if code == 201 { json!(event) } else { json!({"status": "Failure", "code": code}) };
        (StatusCode::from_u16(code).unwrap(), Json(body))
    };
    let router = Router::new().route("/apis/events.k8s.io/v1/namespaces/{namespace}/events", post(respond));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut config = kube::Config::new(format!("http://{}", listener.local_addr().unwrap()).parse().unwrap());
    config.default_retry = false;
    let client = Client::try_from(config).unwrap();

    recorder.initial_backoff = Duration::from_millis(1);
    let dropped_count = Mutex::new(0);
    let drained = async {
        while recorder.namespaces.lock().values().map(Weak::strong_count).sum::<usize>() > remaining_count {
            tokio::task::yield_now().await;
        }
    };
    tokio::select! {
        result = axum::serve(listener, router).into_future() => panic!("the mock server stopped: {result:?}"),
        () = recorder.run_sender_with(&client, |_| *dropped_count.lock() += 1) => panic!("the delivery stopped"),
        () = drained => {}
    }
    let requests = requests.borrow().clone();
    (requests, dropped_count.into_inner())
}

#[tokio::test]
async fn only_transient_failures_are_retried_under_one_name_and_up_to_the_limit() {
    let cases = [
        ("201", 1, 0),
        ("500-429-503-201", 4, 0),
        ("504-409", 2, 0),
        ("403", 1, 0),
        ("404", 1, 0),
        ("422", 1, 0),
        ("500", MAX_ATTEMPTS as usize, 1),
    ];
    for (namespace, expected_request_count, expected_dropped_count) in cases {
        let recorder = EventRecorder::new("scaler", "Scale");
        assert!(enqueue_test_event(&recorder, namespace));
        let (requests, dropped_count) = deliver_events(recorder, 0).await;
        assert_eq!((requests.len(), dropped_count), (expected_request_count, expected_dropped_count), "{namespace}");
        assert!(requests.iter().all(|request| *request == requests[0]), "{requests:?}");
    }
}

#[tokio::test]
async fn a_namespace_without_responses_takes_neither_the_queue_nor_the_connections_of_others() {
    let recorder = EventRecorder::new("scaler", "Scale");
    assert!((0..NAMESPACE_CAPACITY).all(|_| enqueue_test_event(&recorder, "unresponsive")));
    assert!(!enqueue_test_event(&recorder, "unresponsive"));
    assert!((0..20).all(|_| enqueue_test_event(&recorder, "201")));
    let (requests, dropped_count) = deliver_events(recorder, NAMESPACE_CAPACITY).await;
    assert_eq!((count_requests(&requests, "201"), dropped_count), (20, 0));
    assert_eq!(count_requests(&requests, "unresponsive"), NAMESPACE_CONCURRENCY);
}
