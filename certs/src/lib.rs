//! Issues, shares, rotates and reloads the webhook's certificates.
//!
//! The Secret `NAME-tls` is the only state. Every replica runs the loop in `self_signed`: read the Secret, apply the
//! step that `rotation` returns, serve the stored certificate, and inject the trusted CAs into both webhook
//! configurations. Each write carries the resource version that was read, so the first of two concurrent writes wins.
//!
//! If cert-manager issues the certificate, `cert_manager` only watches its Secret.

mod bundle;
mod ca_injection;
mod cert_manager;
mod key_pair;
mod object_watch;
mod rotation;
mod self_signed;

use std::sync::Arc;

use futures::{FutureExt, future::BoxFuture};
use jiff::Timestamp;
use rustls::{
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use tokio::sync::watch;

use cert_manager::SecretWatcher;
pub use key_pair::CertifiedKeyPair;
use self_signed::CertificateRotator;
pub use self_signed::ROTATE_ANNOTATION;

#[derive(Debug, thiserror::Error)]
pub enum CertificateError {
    #[error("cannot read or write the Secret that holds the webhook's certificates")]
    Secret(#[source] kube::Error),
    #[error("cannot inject the CA bundle into the webhook configuration")]
    CaInjection(#[source] kube::Error),
    #[error("cannot issue a certificate")]
    Issue(#[from] rcgen::Error),
    #[error("cannot serve the certificate")]
    Tls(#[from] rustls::Error),
    #[error("{0} is missing or not valid PEM")]
    InvalidPem(&'static str),
}

/// The certificate that the webhook currently serves.
#[derive(Debug)]
struct ActiveCertificate {
    key: Arc<CertifiedKey>,
    expiry: Timestamp,
}

#[derive(Clone, Copy, Debug)]
pub enum CertificateSource {
    SelfSigned,
    CertManager,
}

/// Resolves every TLS handshake to the current serving certificate.
#[derive(Clone, Debug)]
pub struct CertificateResolver(watch::Receiver<ActiveCertificate>);

impl CertificateResolver {
    /// Waits for a certificate for the Service `name`. For [`CertificateSource::SelfSigned`], it also sets `caBundle`
    /// in the webhook configurations called `name`.
    ///
    /// The returned future keeps the certificate current. It retries after API errors, and completes only if a
    /// self-signed certificate has expired and cannot be replaced.
    pub async fn start(
        client: kube::Client,
        namespace: &str,
        name: &str,
        source: CertificateSource,
    ) -> Result<(Self, BoxFuture<'static, CertificateError>), CertificateError> {
        Ok(match source {
            CertificateSource::SelfSigned => {
                let mut rotator = CertificateRotator::new(client, namespace, name);
                let (sender, receiver) = watch::channel(rotator.reconcile().await?);
                (Self(receiver), rotator.run(sender).boxed())
            }
            CertificateSource::CertManager => {
                let mut watcher = SecretWatcher::new(client, namespace, name);
                let (sender, receiver) = watch::channel(watcher.wait_for_certificate().await);
                (Self(receiver), watcher.run(sender).boxed())
            }
        })
    }

    /// Returns the earlier of the expiry times of the serving certificate and its CA.
    pub fn get_expiry(&self) -> Timestamp {
        self.0.borrow().expiry
    }
}

impl ResolvesServerCert for CertificateResolver {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.0.borrow().key.clone())
    }
}
