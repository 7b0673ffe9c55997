//! The HTTPS server: TLS, timeouts and the connection limit.

use std::{
    future::{Ready, ready},
    io,
    net::{Shutdown, TcpListener},
    os::fd::AsFd,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use axum::Router;
use axum_server::{
    Handle,
    accept::Accept,
    tls_rustls::{RustlsAcceptor, RustlsConfig},
};
use parking_lot::Mutex;
use rustls::{ServerConfig, server::ResolvesServerCert};
use tokio::net::TcpStream;
use tower::Service;

use crate::lru_limiter::{LruLimiter, LruPermit};

/// Applies to the TLS handshake, and then to the first request's headers.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long in-flight requests may take after the shutdown signal.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than the API server's idle timeout of 90 s, so that it never sends a request on a connection that is closing.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// Enough for three API servers at their default of 600 concurrent requests. A connection uses two file descriptors.
const MAX_CONNECTIONS: usize = 2_000;
/// The maximum size of a request's headers, and of one read.
const MAX_BUFFER_BYTES: usize = 64 << 10;

/// Serves HTTP/1.1 and HTTP/2 over TLS until `shutdown` completes, and then finishes the in-flight requests.
pub async fn serve(
    listener: TcpListener,
    certificates: Arc<dyn ResolvesServerCert>,
    router: Router,
    shutdown: impl Future<Output = ()>,
) -> io::Result<()> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let tls = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let mut tls = tls.map_err(io::Error::other)?.with_no_client_auth().with_cert_resolver(certificates);
    tls.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    let acceptor = RustlsAcceptor::new(RustlsConfig::from_config(Arc::new(tls))).handshake_timeout(HANDSHAKE_TIMEOUT);

    let handle = Handle::new();
    let mut server = axum_server::from_tcp(listener)?
        .acceptor(acceptor.acceptor(LimitingAcceptor(LruLimiter::new(MAX_CONNECTIONS))))
        .first_request_timeout(HANDSHAKE_TIMEOUT)
        .handle(handle.clone());
    server.http_builder().http1().header_read_timeout(IDLE_TIMEOUT).max_buf_size(MAX_BUFFER_BYTES);
    server.http_builder().http2().keep_alive_interval(IDLE_TIMEOUT);

    let graceful_shutdown = async {
        shutdown.await;
        handle.graceful_shutdown(Some(SHUTDOWN_TIMEOUT));
        std::future::pending().await
    };
    tokio::select! {
        result = server.serve(router.into_make_service()) => result,
        never = graceful_shutdown => never,
    }
}

/// At the limit, a new connection evicts the one whose last request is oldest. If it waited instead, idle clients could
/// lock the API server out.
#[derive(Clone)]
struct LimitingAcceptor(Arc<LruLimiter<ShutdownGuard>>);

impl<S> Accept<TcpStream, S> for LimitingAcceptor {
    type Stream = TcpStream;
    type Service = LimitedService<S>;
    type Future = Ready<io::Result<(TcpStream, LimitedService<S>)>>;

    fn accept(&self, stream: TcpStream, service: S) -> Self::Future {
        let socket = stream.set_nodelay(true).and_then(|()| stream.as_fd().try_clone_to_owned());
        ready(socket.map(|socket| {
            let permit = Arc::new(Mutex::new(self.0.acquire(1, ShutdownGuard(socket.into()))));
            (stream, LimitedService { service, permit })
        }))
    }
}

/// A duplicate of a connection's socket, which shuts the connection down when it is dropped.
struct ShutdownGuard(std::net::TcpStream);

impl Drop for ShutdownGuard {
    fn drop(&mut self) {
        // This fails only if the client has already disconnected.
        self.0.shutdown(Shutdown::Both).ok();
    }
}

/// The service of one connection. Each request refreshes the connection's permit.
#[derive(Clone)]
struct LimitedService<S> {
    service: S,
    permit: Arc<Mutex<LruPermit<ShutdownGuard>>>,
}

impl<S: Service<Request>, Request> Service<Request> for LimitedService<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.service.poll_ready(context)
    }

    fn call(&mut self, request: Request) -> S::Future {
        self.permit.lock().refresh(1);
        self.service.call(request)
    }
}

#[cfg(test)]
mod tests {
    use axum::routing::get;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    async fn is_served(connection: &mut TcpStream) -> bool {
        connection.write_all(b"GET / HTTP/1.1\r\nhost: a\r\n\r\n").await.is_ok()
            && connection.read(&mut [0; 1024]).await.is_ok_and(|byte_count| byte_count > 0)
    }

    #[tokio::test]
    async fn a_connection_over_the_limit_evicts_the_least_recently_used() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let server = axum_server::from_tcp(listener).unwrap().acceptor(LimitingAcceptor(LruLimiter::new(3)));
        tokio::spawn(server.serve(Router::new().route("/", get(())).into_make_service()));
        let connect = async || TcpStream::connect(address).await.unwrap();

        let (mut active, mut unused, mut idle) = (connect().await, connect().await, connect().await);
        assert!(is_served(&mut idle).await && is_served(&mut active).await);
        let (mut fourth, mut fifth) = (connect().await, connect().await);
        assert!(is_served(&mut fifth).await && is_served(&mut fourth).await && is_served(&mut active).await);
        assert!(!is_served(&mut unused).await && !is_served(&mut idle).await);
    }
}
