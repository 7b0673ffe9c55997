//! Rotates the self-signed certificates in the Secret, and injects their CAs. Every replica runs this loop.

use std::time::Duration;

use futures::{StreamExt, stream::select_all};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::{
    Api, Client, ResourceExt,
    api::{DynamicObject, ObjectMeta, PostParams},
};
use tokio::sync::watch;
use tracing::{info, warn};

use crate::{
    ActiveCertificate, CertificateError,
    bundle::CertificateBundle,
    ca_injection,
    object_watch::{RESYNC_INTERVAL, watch_changes},
    rotation::{CA_PROPAGATION_DELAY, SigningCa},
};

/// If the Secret has this annotation, with any value, the CA and the serving certificate are rotated immediately.
pub const ROTATE_ANNOTATION: &str = "berth.dev/rotate";

const RETRY_DELAY: Duration = Duration::from_secs(2);

pub struct CertificateRotator {
    secrets: Api<Secret>,
    configuration_apis: [Api<DynamicObject>; 2],
    name: String,
    secret_name: String,
    host: String,
    /// The CA bundle in the webhook configurations, and when this replica first observed it there.
    injected_bundle: Option<(String, Timestamp)>,
    resync_delay: Duration,
}

impl CertificateRotator {
    pub fn new(client: Client, namespace: &str, name: &str) -> Self {
        Self {
            configuration_apis: ca_injection::create_configuration_apis(&client),
            secrets: Api::namespaced(client, namespace),
            name: name.to_owned(),
            secret_name: format!("{name}-tls"),
            host: format!("{name}.{namespace}.svc"),
            injected_bundle: None,
            resync_delay: RESYNC_INTERVAL,
        }
    }

    pub async fn run(mut self, sender: watch::Sender<ActiveCertificate>) -> CertificateError {
        let configuration_changes = self.configuration_apis.iter().map(|api| watch_changes(api, &self.name));
        let mut changes = select_all(configuration_changes.chain([watch_changes(&self.secrets, &self.secret_name)]));
        loop {
            let _ = tokio::time::timeout(self.resync_delay, changes.next()).await;
            match self.reconcile().await {
                Ok(current) => drop(sender.send_replace(current)),
                Err(error) if sender.borrow().expiry <= Timestamp::now() => return error,
                Err(error) => {
                    warn!(error = &error as &dyn std::error::Error, "cannot refresh the certificates");
                    self.resync_delay = RETRY_DELAY;
                }
            }
        }
    }

    /// Applies every rotation step that is due. After a write conflict with another replica, it reads again.
    pub async fn reconcile(&mut self) -> Result<ActiveCertificate, CertificateError> {
        loop {
            match self.reconcile_once().await {
                Ok(Some(active)) => return Ok(active),
                Ok(None) => {}
                Err(
                    CertificateError::Secret(kube::Error::Api(status))
                    | CertificateError::CaInjection(kube::Error::Api(status)),
                ) if status.is_conflict() || status.is_already_exists() => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Updates the Secret and returns `None` if a step is due. Otherwise injects the CAs and returns the certificate.
    async fn reconcile_once(&mut self) -> Result<Option<ActiveCertificate>, CertificateError> {
        // These are read before the Secret, so that a replica with stale CAs can never overwrite newer ones.
        let mut configurations = Vec::new();
        for api in &self.configuration_apis {
            if let Some(configuration) = api.get_opt(&self.name).await.map_err(CertificateError::CaInjection)? {
                configurations.push((api, configuration));
            }
        }
        let stored_secret = self.secrets.get_opt(&self.secret_name).await.map_err(CertificateError::Secret)?;
        let secret = stored_secret.unwrap_or_else(|| self.build_empty_secret());

        let now = Timestamp::now();
        let stored_bundle = secret.data.as_ref().and_then(|data| {
            CertificateBundle::from_secret_data(data, &self.host)
                .inspect_err(|error| warn!(%error, secret = self.secret_name, "replacing invalid certificates"))
                .ok()
        });
        let Some(bundle) = stored_bundle else {
            self.write_secret(secret, &CertificateBundle::generate(&self.host, now)?).await?;
            return Ok(None);
        };
        let ca_bundle = bundle.get_ca_bundle();
        self.injected_bundle.take_if(|(injected, _)| *injected != ca_bundle);
        let is_rotation_requested = secret.annotations().contains_key(ROTATE_ANNOTATION);
        let injected_since = self.injected_bundle.as_ref().map(|(_, since)| *since);
        let state = bundle.get_rotation_state(injected_since, is_rotation_requested);
        if let Some(step) = state.get_next_step(now) {
            self.write_secret(secret, &bundle.apply_step(step, &self.host, now)?).await?;
            info!(?step, "rotated certificates");
            return Ok(None);
        }

        for (api, configuration) in &configurations {
            ca_injection::inject_ca_bundle(api, configuration, &ca_bundle).await?;
        }
        self.injected_bundle.get_or_insert((ca_bundle, Timestamp::now()));
        self.resync_delay =
            if state.signing_ca == SigningCa::Current { RESYNC_INTERVAL } else { CA_PROPAGATION_DELAY.unsigned_abs() };
        bundle.to_active_certificate().map(Some)
    }

    fn build_empty_secret(&self) -> Secret {
        let metadata = ObjectMeta { name: Some(self.secret_name.clone()), ..Default::default() };
        Secret { metadata, ..Default::default() }
    }

    async fn write_secret(&self, mut secret: Secret, bundle: &CertificateBundle) -> Result<(), CertificateError> {
        secret.data = Some(bundle.to_secret_data());
        secret.annotations_mut().remove(ROTATE_ANNOTATION);
        let params = PostParams::default();
        let result = match secret.resource_version() {
            Some(_) => self.secrets.replace(&self.secret_name, &params, &secret).await,
            None => self.secrets.create(&params, &secret).await,
        };
        result.map(drop).map_err(CertificateError::Secret)
    }
}
