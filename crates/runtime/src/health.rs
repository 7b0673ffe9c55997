//! The plain HTTP port of each process: `/metrics`, `/healthz` and `/readyz`.

use std::{io, net::SocketAddr, time::Duration};

use axum::{
    Router,
    http::{StatusCode, header},
    routing::get,
};
use prometheus::{Registry, TEXT_FORMAT, TextEncoder};

/// Closes the connections of clients that never send a request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// Serves the metrics in `registry`, liveness and the result of `is_ready`. Returns only if `address` cannot be served.
pub async fn serve(
    address: SocketAddr,
    registry: Registry,
    is_ready: impl Fn() -> bool + Clone + Send + Sync + 'static,
) -> io::Result<()> {
    let mut server = axum_server::bind(address).http1_only();
    server.http_builder().http1().header_read_timeout(REQUEST_TIMEOUT);
    server.serve(build_router(registry, is_ready).into_make_service()).await
}

/// `/healthz` and `/readyz`.
pub fn build_health_router(is_ready: impl Fn() -> bool + Clone + Send + Sync + 'static) -> Router {
    let readiness = move || async move {
        if is_ready() { (StatusCode::OK, "ok\n") } else { (StatusCode::SERVICE_UNAVAILABLE, "not ready\n") }
    };
    Router::new().route("/healthz", get("ok\n")).route("/readyz", get(readiness))
}

fn build_router(registry: Registry, is_ready: impl Fn() -> bool + Clone + Send + Sync + 'static) -> Router {
    let metrics = move || async move {
        TextEncoder::new()
            .encode_to_string(&registry.gather())
            .map(|text| ([(header::CONTENT_TYPE, TEXT_FORMAT)], text))
            .map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))
    };
    build_health_router(is_ready).route("/metrics", get(metrics))
}

#[cfg(test)]
mod tests {
    use axum::{
        body::{Body, to_bytes},
        http::Request,
    };
    use tower::ServiceExt;

    use super::*;

    async fn fetch(router: &Router, path: &str) -> (StatusCode, String) {
        let response = router.clone().oneshot(Request::get(path).body(Body::empty()).unwrap()).await.unwrap();
        let status = response.status();
        (status, String::from_utf8(to_bytes(response.into_body(), usize::MAX).await.unwrap().into()).unwrap())
    }

    #[tokio::test]
    async fn a_process_that_is_not_ready_is_alive_and_serves_its_metrics() {
        let registry = Registry::new();
        prometheus::register_int_counter_with_registry!("tries_total", "Tries.", registry).unwrap().inc();
        let starting = build_router(registry, || false);

        assert_eq!(fetch(&starting, "/healthz").await.0, StatusCode::OK);
        assert_eq!(fetch(&starting, "/readyz").await.0, StatusCode::SERVICE_UNAVAILABLE);
        assert!(fetch(&starting, "/metrics").await.1.ends_with("tries_total 1\n"));
        assert_eq!(fetch(&build_health_router(|| true), "/readyz").await.0, StatusCode::OK);
    }
}
