//! Serves a certificate that cert-manager stores in a Secret. cert-manager's CA injector sets `caBundle`.
//!
//! The Secret is watched, not mounted: a kubelet may take over a minute to refresh a mounted one.

use futures::{StreamExt, stream::BoxStream};
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use tokio::sync::watch;
use tracing::{info, warn};

use crate::{
    ActiveCertificate, CertificateError,
    bundle::{CA_CERTIFICATES_KEY, SecretData, TLS_CERTIFICATE_KEY, TLS_PRIVATE_KEY, get_pem, parse_key_pair},
    key_pair::ParsedCertificate,
    object_watch::{RESYNC_INTERVAL, watch_changes},
};

pub struct SecretWatcher {
    secrets: Api<Secret>,
    secret_name: String,
    host: String,
    changes: BoxStream<'static, ()>,
}

impl SecretWatcher {
    pub fn new(client: Client, namespace: &str, name: &str) -> Self {
        let (secrets, secret_name) = (Api::namespaced(client, namespace), format!("{name}-issued-tls"));
        Self {
            changes: watch_changes(&secrets, &secret_name),
            secrets,
            secret_name,
            host: format!("{name}.{namespace}.svc"),
        }
    }

    /// Waits until the Secret contains a valid certificate and key for the Service.
    pub async fn wait_for_certificate(&mut self) -> ActiveCertificate {
        loop {
            let secret = self.secrets.get(&self.secret_name).await.map_err(CertificateError::Secret);
            match secret.and_then(|secret| parse_secret(&secret.data.unwrap_or_default(), &self.host)) {
                Ok(active) => return active,
                Err(error) => warn!(
                    error = &error as &dyn std::error::Error,
                    secret = self.secret_name,
                    "waiting for cert-manager"
                ),
            }
            self.wait_for_change().await;
        }
    }

    /// Sends each new certificate to `sender`. While the Secret is missing or invalid, the last one stays active.
    pub async fn run(mut self, sender: watch::Sender<ActiveCertificate>) -> CertificateError {
        loop {
            self.wait_for_change().await;
            let current = self.wait_for_certificate().await;
            let previous = sender.send_replace(current);
            if previous.key.cert != sender.borrow().key.cert {
                info!(secret = self.secret_name, "serving a new certificate");
            }
        }
    }

    async fn wait_for_change(&mut self) {
        let _ = tokio::time::timeout(RESYNC_INTERVAL, self.changes.next()).await;
    }
}

fn parse_secret(data: &SecretData, host: &str) -> Result<ActiveCertificate, CertificateError> {
    let chain = get_pem(data, TLS_CERTIFICATE_KEY)?;
    let leaf = ParsedCertificate::parse(chain)
        .filter(|leaf| leaf.has_dns_name(host))
        .ok_or(CertificateError::InvalidPem(TLS_CERTIFICATE_KEY))?;
    let ca = get_pem(data, CA_CERTIFICATES_KEY).ok().and_then(ParsedCertificate::parse);
    let expiry = ca.map_or(leaf.validity.not_after, |ca| ca.validity.not_after.min(leaf.validity.not_after));
    let mut key = parse_key_pair(leaf, data, TLS_PRIVATE_KEY)?.to_certified_key()?;
    // The API server trusts only the root, so it needs the intermediates too.
    key.cert.extend(CertificateDer::pem_slice_iter(chain.as_bytes()).skip(1).flatten());
    Ok(ActiveCertificate { key: key.into(), expiry })
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use k8s_openapi::ByteString;

    use super::*;
    use crate::CertifiedKeyPair;

    const HOST: &str = "berth.berth-system.svc";

    #[test]
    fn the_full_chain_is_served_only_with_a_matching_key_and_host() {
        let ca = CertifiedKeyPair::generate_ca(Timestamp::now()).unwrap();
        let serving = ca.issue_serving_certificate(HOST, Timestamp::now()).unwrap();
        let chain = [serving.certificate_pem(), ca.certificate_pem()].concat();
        let build_data = |key: &str| {
            [(TLS_CERTIFICATE_KEY, chain.as_str()), (TLS_PRIVATE_KEY, key)]
                .map(|(name, pem)| (name.into(), ByteString(pem.into())))
                .into()
        };

        let active = parse_secret(&build_data(serving.key_pem()), HOST).unwrap();
        assert_eq!((active.key.cert.len(), active.expiry), (2, serving.certificate.validity.not_after));
        assert!(parse_secret(&build_data(serving.key_pem()), "berth.elsewhere.svc").is_err());
        assert!(parse_secret(&build_data(ca.key_pem()), HOST).is_err());
        assert!(parse_secret(&SecretData::new(), HOST).is_err());
    }
}
