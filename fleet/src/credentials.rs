//! The credentials with which the hub accesses a member, and their rotation.

use std::{collections::BTreeSet, error::Error, sync::Arc, time::Duration};

use axum::http::{HeaderValue, Request, header::AUTHORIZATION};
use jiff::Timestamp;
use k8s_openapi::{
    ByteString,
    api::{
        authentication::v1::{TokenRequest, TokenRequestSpec},
        core::v1::{Secret, ServiceAccount},
    },
};
use kube::{
    Api, Client, Config,
    client::{Body, ClientBuilder},
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tower::util::MapRequestLayer;

use crate::{
    client::{CONTROLLER_NAME, NAMESPACE, disable_retries},
    model::{GroupKind, ObjectKey},
};

/// The API server refuses a shorter one.
pub const MIN_TOKEN_LIFETIME: Duration = Duration::from_secs(600);
/// A token is replaced after this fraction of its lifetime, so that the rest covers an outage.
const RENEWAL_DIVISOR: i32 = 24;

/// What the hub may do on a member.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum MemberAccess {
    /// Objects in these namespaces only.
    Namespaces(BTreeSet<String>),
    /// Every propagatable kind but those that configure authorization or admission, outside the system namespaces.
    AllNamespaces,
    /// Every propagatable kind in every namespace.
    Privileged,
}

impl MemberAccess {
    pub fn get_namespaces(&self) -> Option<&BTreeSet<String>> {
        if let Self::Namespaces(namespaces) = self { Some(namespaces) } else { None }
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TokenSchedule {
    /// As requested. The member may shorten it.
    pub lifetime_seconds: u64,
    pub renew_at: Timestamp,
    pub expires_at: Timestamp,
}

/// A server URL and a token rather than a kubeconfig, which could specify an exec plugin. Does not implement `Debug`.
#[derive(Clone, PartialEq)]
pub struct MemberCredentials {
    pub server: String,
    /// PEM-encoded CA certificates.
    pub ca_bundle: Vec<u8>,
    pub token: String,
    /// `None` for the permanent token that version 0.1.0 stored.
    pub schedule: Option<TokenSchedule>,
    /// The member's namespace for berth and for the hub's service account.
    pub namespace: String,
    pub access: MemberAccess,
    /// The name of the Lease of the member's scaler, if the hub may read only that scaler's catalog.
    pub scaler_name: Option<String>,
}

/// The bearer token of a client, which can be replaced while its watches run.
#[derive(Clone, Default)]
pub struct SharedToken(Arc<Mutex<String>>);

impl SharedToken {
    pub fn replace(&self, token: &str) {
        token.clone_into(&mut self.0.lock());
    }
}

/// Requests a token of the hub's service account in `namespace` on `member`.
pub async fn request_token(
    member: &Client,
    namespace: &str,
    lifetime: Duration,
) -> kube::Result<(String, TokenSchedule)> {
    let (lifetime_seconds, now) = (lifetime.as_secs(), Timestamp::now());
    let spec = TokenRequestSpec { expiration_seconds: lifetime_seconds.try_into().ok(), ..Default::default() };
    let accounts = Api::<ServiceAccount>::namespaced(member.clone(), namespace);
    let request = TokenRequest { spec: spec.into(), ..Default::default() };
    let reply: Value = accounts.create_subresource("token", CONTROLLER_NAME, &Default::default(), &request).await?;
    let status = &reply["status"];
    let (token, expires_at): (String, Timestamp) =
        serde_json::from_value(json!([status["token"], status["expirationTimestamp"]]))
            .map_err(kube::Error::SerdeError)?;
    // The minimum keeps a member whose clock is behind from causing a renewal in every cycle.
    let granted = expires_at.duration_since(now).max(MIN_TOKEN_LIFETIME.try_into().unwrap_or_default());
    Ok((token, TokenSchedule { lifetime_seconds, renew_at: now + granted / RENEWAL_DIVISOR, expires_at }))
}

impl MemberCredentials {
    pub fn format_secret_name(cluster: &str) -> String {
        format!("cluster-{cluster}")
    }

    pub fn build_secret_key(cluster: &str) -> ObjectKey {
        let name = Self::format_secret_name(cluster).into();
        ObjectKey { kind: GroupKind::new("", "Secret"), namespace: Some(NAMESPACE.into()), name }
    }

    pub fn to_secret(&self, cluster: &str) -> Value {
        let encode = |text: &String| ByteString(text.clone().into());
        let encode_json = |value: Value| encode(&value.to_string());
        json!({
            "apiVersion": "v1", "kind": "Secret",
            "metadata": {"name": Self::format_secret_name(cluster), "namespace": NAMESPACE},
            "data": {
                "server": encode(&self.server), "ca.crt": ByteString(self.ca_bundle.clone()),
                "token": encode(&self.token), "namespace": encode(&self.namespace),
                "schedule": encode_json(json!(self.schedule)), "access": encode_json(json!(self.access)),
                "scaler": encode_json(json!(self.scaler_name)),
            },
        })
    }

    pub fn from_secret(secret: &Value) -> Option<Self> {
        let data = Secret::deserialize(secret).ok()?.data?;
        let get_text = |key: &str| String::from_utf8(data.get(key)?.0.clone()).ok();
        // Version 0.1.0 stored none of these.
        let get_json = |key: &str, default: &str| get_text(key).unwrap_or_else(|| default.to_owned());
        Some(Self {
            server: get_text("server")?,
            ca_bundle: data.get("ca.crt")?.0.clone(),
            token: get_text("token")?,
            schedule: serde_json::from_str(&get_json("schedule", "null")).ok()?,
            namespace: get_text("namespace")?,
            access: serde_json::from_str(&get_json("access", r#""privileged""#)).ok()?,
            scaler_name: serde_json::from_str(&get_json("scaler", "null")).ok()?,
        })
    }

    /// Whether `other` differs at most by a rotation, so that a connection can continue with its token.
    pub fn is_rotated_to(&self, other: &Self) -> bool {
        self.schedule.is_some() == other.schedule.is_some()
            && *other == Self { token: other.token.clone(), schedule: other.schedule, ..self.clone() }
    }

    /// Returns a client that sends the current value of `token`.
    pub async fn build_client(&self, token: SharedToken) -> Result<Client, String> {
        let mut cluster = json!({"server": self.server});
        if !self.ca_bundle.is_empty() {
            cluster["certificate-authority-data"] = json!(ByteString(self.ca_bundle.clone()));
        }
        let name = CONTROLLER_NAME;
        let kubeconfig = json!({
            "current-context": name,
            "clusters": [{"name": name, "cluster": cluster}],
            "contexts": [{"name": name, "context": {"cluster": name, "namespace": self.namespace}}],
        });
        let format_error = |error: &dyn Error| format!("invalid credentials: {error}");
        let kubeconfig = serde_json::from_value(kubeconfig).map_err(|error| format_error(&error))?;
        let config = Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await;
        let config = disable_retries(config.map_err(|error| format_error(&error))?);
        let add_token = MapRequestLayer::new(move |mut request: Request<Body>| {
            if let Ok(mut header) = HeaderValue::try_from(format!("Bearer {}", token.0.lock())) {
                header.set_sensitive(true);
                request.headers_mut().insert(AUTHORIZATION, header);
            }
            request
        });
        Ok(ClientBuilder::try_from(config).map_err(|error| format_error(&error))?.with_layer(&add_token).build())
    }
}
