//! The contents of the Secret, and the effect of each rotation step on them.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::ByteString;

use crate::{
    ActiveCertificate, CertificateError,
    key_pair::{CertifiedKeyPair, ParsedCertificate},
    rotation::{RotationState, RotationStep, SigningCa},
};

pub const CA_CERTIFICATES_KEY: &str = "ca.crt";
const CA_PRIVATE_KEY: &str = "ca.key";
pub const TLS_CERTIFICATE_KEY: &str = "tls.crt";
pub const TLS_PRIVATE_KEY: &str = "tls.key";
const PEM_END: &str = "-----END CERTIFICATE-----\n";

pub type SecretData = BTreeMap<String, ByteString>;

pub fn get_pem<'a>(data: &'a SecretData, key: &'static str) -> Result<&'a str, CertificateError> {
    data.get(key).and_then(|bytes| str::from_utf8(&bytes.0).ok()).ok_or(CertificateError::InvalidPem(key))
}

/// Pairs `certificate` with the private key in the entry `key` of `data`.
pub fn parse_key_pair(
    certificate: ParsedCertificate,
    data: &SecretData,
    key: &'static str,
) -> Result<CertifiedKeyPair, CertificateError> {
    CertifiedKeyPair::new(certificate, get_pem(data, key)?).ok_or(CertificateError::InvalidPem(key))
}

#[derive(Clone, PartialEq)]
pub struct CertificateBundle {
    ca: CertifiedKeyPair,
    /// Still trusted, but no longer used for signing. The newest comes first.
    previous_cas: Vec<ParsedCertificate>,
    serving: CertifiedKeyPair,
}

impl CertificateBundle {
    pub fn generate(host: &str, now: Timestamp) -> Result<Self, CertificateError> {
        let ca = CertifiedKeyPair::generate_ca(now)?;
        Ok(Self { serving: ca.issue_serving_certificate(host, now)?, ca, previous_cas: Vec::new() })
    }

    /// Fails unless `data` is a chain that an API server would accept for `host`. Validity periods are not checked.
    pub fn from_secret_data(data: &SecretData, host: &str) -> Result<Self, CertificateError> {
        let mut trusted_cas =
            get_pem(data, CA_CERTIFICATES_KEY)?.split_inclusive(PEM_END).filter_map(ParsedCertificate::parse);
        let ca = trusted_cas.next().ok_or(CertificateError::InvalidPem(CA_CERTIFICATES_KEY))?;
        let ca = parse_key_pair(ca, data, CA_PRIVATE_KEY)?;
        let previous_cas: Vec<_> = trusted_cas.collect();
        let serving = ParsedCertificate::parse(get_pem(data, TLS_CERTIFICATE_KEY)?)
            .filter(|serving| serving.has_dns_name(host))
            .filter(|serving| previous_cas.iter().chain([&ca.certificate]).any(|ca| serving.is_issued_by(ca)))
            .ok_or(CertificateError::InvalidPem(TLS_CERTIFICATE_KEY))?;
        Ok(Self { ca, previous_cas, serving: parse_key_pair(serving, data, TLS_PRIVATE_KEY)? })
    }

    pub fn to_secret_data(&self) -> SecretData {
        [
            (CA_CERTIFICATES_KEY, self.get_ca_bundle().as_str()),
            (CA_PRIVATE_KEY, self.ca.key_pem()),
            (TLS_CERTIFICATE_KEY, self.serving.certificate_pem()),
            (TLS_PRIVATE_KEY, self.serving.key_pem()),
        ]
        .map(|(key, pem)| (key.to_owned(), ByteString(pem.into())))
        .into()
    }

    /// Returns the PEM of every trusted CA, newest first.
    pub fn get_ca_bundle(&self) -> String {
        [&self.ca.certificate].into_iter().chain(&self.previous_cas).map(|ca| ca.pem.as_str()).collect()
    }

    pub fn to_active_certificate(&self) -> Result<ActiveCertificate, CertificateError> {
        Ok(ActiveCertificate {
            key: self.serving.to_certified_key()?.into(),
            expiry: self.get_rotation_state(None, false).get_expiry(),
        })
    }

    pub fn get_rotation_state(&self, injected_since: Option<Timestamp>, is_rotation_requested: bool) -> RotationState {
        let previous_signer = self.previous_cas.iter().find(|ca| self.serving.certificate.is_issued_by(ca));
        RotationState {
            ca: self.ca.certificate.validity,
            serving: self.serving.certificate.validity,
            signing_ca: previous_signer
                .map_or(SigningCa::Current, |ca| SigningCa::Previous { not_after: ca.validity.not_after }),
            has_previous_cas: !self.previous_cas.is_empty(),
            injected_since,
            is_rotation_requested,
        }
    }

    pub fn apply_step(mut self, step: RotationStep, host: &str, now: Timestamp) -> Result<Self, CertificateError> {
        match step {
            RotationStep::AddCa => {
                let previous = std::mem::replace(&mut self.ca, CertifiedKeyPair::generate_ca(now)?);
                self.previous_cas.insert(0, previous.certificate);
            }
            RotationStep::RenewServingCertificate => self.serving = self.ca.issue_serving_certificate(host, now)?,
            RotationStep::RemovePreviousCas => self.previous_cas.clear(),
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use jiff::SignedDuration;
    use rustls::{
        client::{WebPkiServerVerifier, danger::ServerCertVerifier},
        pki_types::{CertificateDer, UnixTime, pem::PemObject},
    };

    use super::*;

    const HOST: &str = "berth.berth-system.svc";

    fn get_start_time() -> Timestamp {
        "2030-01-01T00:00:00Z".parse().unwrap()
    }

    /// Whether a client that trusts the CAs of `client` accepts the serving certificate of `server`.
    fn is_accepted(client: &CertificateBundle, server: &CertificateBundle, now: Timestamp) -> bool {
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(client.get_ca_bundle().as_bytes()).flatten());
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider).build().unwrap();
        let active = server.to_active_certificate().unwrap();
        let time = UnixTime::since_unix_epoch(now.as_duration().unsigned_abs());
        active.expiry > now
            && verifier.verify_server_cert(&active.key.cert[0], &[], &HOST.try_into().unwrap(), &[], time).is_ok()
    }

    #[test]
    fn over_ten_years_a_client_or_server_one_step_behind_still_connects() {
        let mut bundle = CertificateBundle::generate(HOST, get_start_time()).unwrap();
        let (mut injection_time, mut ca_count) = (get_start_time(), 1);
        for now in (0..3650).map(|day| get_start_time() + SignedDuration::from_hours(24 * day)) {
            let Some(step) = bundle.get_rotation_state(Some(injection_time), false).get_next_step(now) else {
                continue;
            };
            let next = CertificateBundle::from_secret_data(
                &bundle.clone().apply_step(step, HOST, now).unwrap().to_secret_data(),
                HOST,
            )
            .unwrap();
            assert!(is_accepted(&bundle, &next, now) && is_accepted(&next, &bundle, now), "{step:?} at {now}");
            if next.get_ca_bundle() != bundle.get_ca_bundle() {
                injection_time = now;
            }
            ca_count += usize::from(step == RotationStep::AddCa);
            bundle = next;
        }
        assert!(ca_count >= 5 && bundle.previous_cas.len() <= 1);
    }

    #[test]
    fn a_bundle_that_expired_during_downtime_is_renewed_immediately() {
        let now = get_start_time() + SignedDuration::from_hours(24 * 2000);
        let mut bundle = CertificateBundle::generate(HOST, get_start_time()).unwrap();
        while let Some(step) = bundle.get_rotation_state(None, false).get_next_step(now) {
            bundle = bundle.apply_step(step, HOST, now).unwrap();
        }
        assert!(is_accepted(&bundle, &bundle, now));
    }

    #[test]
    fn invalid_or_mismatched_secret_data_is_rejected() {
        let [valid, other] =
            [(); 2].map(|()| CertificateBundle::generate(HOST, get_start_time()).unwrap().to_secret_data());
        assert!(CertificateBundle::from_secret_data(&valid, HOST).is_ok());
        assert!(CertificateBundle::from_secret_data(&valid, "berth.elsewhere.svc").is_err());
        for key in [CA_CERTIFICATES_KEY, CA_PRIVATE_KEY, TLS_CERTIFICATE_KEY, TLS_PRIVATE_KEY] {
            for value in [other[key].clone(), ByteString(b"\xff".into()), ByteString::default()] {
                let mut data = valid.clone();
                data.insert(key.into(), value);
                assert!(CertificateBundle::from_secret_data(&data, HOST).is_err(), "{key}");
            }
        }
    }
}
