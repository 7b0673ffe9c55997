//! Issues and parses certificates and their private keys.

use jiff::{SignedDuration, Timestamp};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::{
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::CertifiedKey,
};
use time::OffsetDateTime;
use x509_parser::extensions::GeneralName;

use crate::{
    CertificateError,
    rotation::{CLOCK_SKEW_ALLOWANCE, ValidityPeriod},
};

const CA_LIFETIME: SignedDuration = SignedDuration::from_hours(3 * 365 * 24);
const SERVING_LIFETIME: SignedDuration = SignedDuration::from_hours(90 * 24);

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ParsedCertificate {
    pub pem: String,
    pub validity: ValidityPeriod,
    der: CertificateDer<'static>,
    subject: String,
    issuer: String,
    dns_names: Vec<String>,
}

impl ParsedCertificate {
    pub fn parse(pem: &str) -> Option<Self> {
        let der = CertificateDer::from_pem_slice(pem.as_bytes()).ok()?;
        let (_, parsed) = x509_parser::parse_x509_certificate(&der).ok()?;
        let names = parsed.subject_alternative_name().ok()?;
        let dns_names = names.iter().flat_map(|names| &names.value.general_names).filter_map(|name| match name {
            GeneralName::DNSName(host) => Some((*host).to_owned()),
            _ => None,
        });
        Some(Self {
            pem: pem.to_owned(),
            validity: ValidityPeriod {
                not_before: Timestamp::from_second(parsed.validity().not_before.timestamp()).ok()?,
                not_after: Timestamp::from_second(parsed.validity().not_after.timestamp()).ok()?,
            },
            subject: parsed.subject().to_string(),
            issuer: parsed.issuer().to_string(),
            dns_names: dns_names.collect(),
            der: der.clone(),
        })
    }

    /// Compares only the names, which suffices because each CA's name is derived from its key.
    pub fn is_issued_by(&self, ca: &Self) -> bool {
        self.issuer == ca.subject
    }

    pub fn has_dns_name(&self, host: &str) -> bool {
        self.dns_names.iter().any(|dns_name| dns_name == host)
    }
}

/// A certificate with its private key.
#[derive(Clone, PartialEq)]
pub struct CertifiedKeyPair {
    pub(crate) certificate: ParsedCertificate,
    key_pem: String,
}

impl CertifiedKeyPair {
    /// Generates a self-signed CA.
    pub fn generate_ca(now: Timestamp) -> Result<Self, CertificateError> {
        let key = KeyPair::generate()?;
        let fingerprint: String = key.public_key_raw().iter().rev().take(8).map(|byte| format!("{byte:02x}")).collect();
        let mut params = build_params(&format!("berth CA {fingerprint}"), &[], now, CA_LIFETIME)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        Self::from_rcgen(&params.self_signed(&key)?, &key)
    }

    /// Issues a serving certificate for `host` and for loopback, which port forwarding needs.
    pub fn issue_serving_certificate(&self, host: &str, now: Timestamp) -> Result<Self, CertificateError> {
        let issuer = Issuer::from_ca_cert_der(&self.certificate.der, KeyPair::from_pem(&self.key_pem)?)?;
        let key = KeyPair::generate()?;
        let mut params = build_params("berth", &[host, "localhost", "127.0.0.1"], now, SERVING_LIFETIME)?;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        Self::from_rcgen(&params.signed_by(&key, &issuer)?, &key)
    }

    pub fn certificate_pem(&self) -> &str {
        &self.certificate.pem
    }

    pub fn key_pem(&self) -> &str {
        &self.key_pem
    }

    /// Returns `None` unless `key_pem` is the private key of `certificate`.
    pub(crate) fn new(certificate: ParsedCertificate, key_pem: &str) -> Option<Self> {
        let key_pair = Self { certificate, key_pem: key_pem.to_owned() };
        key_pair.to_certified_key().is_ok().then_some(key_pair)
    }

    pub fn to_certified_key(&self) -> Result<CertifiedKey, CertificateError> {
        let key = PrivateKeyDer::from_pem_slice(self.key_pem.as_bytes())
            .map_err(|_| CertificateError::InvalidPem("the key"))?;
        let provider = rustls::crypto::aws_lc_rs::default_provider();
        Ok(CertifiedKey::from_der(vec![self.certificate.der.clone()], key, &provider)?)
    }

    fn from_rcgen(certificate: &rcgen::Certificate, key: &KeyPair) -> Result<Self, CertificateError> {
        let certificate =
            ParsedCertificate::parse(&certificate.pem()).ok_or(CertificateError::InvalidPem("the new certificate"))?;
        Ok(Self { certificate, key_pem: key.serialize_pem() })
    }
}

fn build_params(
    common_name: &str,
    dns_names: &[&str],
    now: Timestamp,
    lifetime: SignedDuration,
) -> Result<CertificateParams, CertificateError> {
    let to_date_time =
        |timestamp: Timestamp| OffsetDateTime::UNIX_EPOCH + time::Duration::seconds(timestamp.as_second());
    let mut params = CertificateParams::new(dns_names.iter().map(ToString::to_string).collect::<Vec<_>>())?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.not_before = to_date_time(now - CLOCK_SKEW_ALLOWANCE);
    params.not_after = to_date_time(now + lifetime);
    Ok(params)
}
