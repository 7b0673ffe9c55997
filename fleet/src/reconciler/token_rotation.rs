//! Replaces the hub's token for each member long before it expires.

use std::time::Duration;

use futures::FutureExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, api::Patch};
use serde_json::json;

use crate::{
    client::NAMESPACE,
    credentials::{MemberCredentials, request_token},
    model::compute_digest,
    state::{ConnectionState, MemberCache},
    write_queue::{TaskError, WorkKey, WriteQueue},
};

/// Enqueues a request for a new token, which is stored if the member's Secret still has `resource_version`. The
/// previous token stays valid, so a crash at any point loses nothing.
pub fn rotate_token_if_due(
    cluster: &str,
    member: &MemberCache,
    resource_version: Option<String>,
    queue: &mut WriteQueue,
) {
    let (Some(credentials), ConnectionState::Connected { client, .. }) =
        (&member.credentials, &member.connection_state)
    else {
        return;
    };
    let Some(schedule) = credentials.schedule.filter(|schedule| schedule.renew_at <= Timestamp::now()) else { return };
    queue.enqueue(WorkKey::Token(cluster.to_owned()), compute_digest(&resource_version), |context| {
        let (cluster, client, credentials) = (cluster.to_owned(), client.clone(), credentials.clone());
        async move {
            let lifetime = Duration::from_secs(schedule.lifetime_seconds);
            let (token, schedule) = request_token(&client, &credentials.namespace, lifetime).await?;
            let mut secret = MemberCredentials { token, schedule: Some(schedule), ..credentials }.to_secret(&cluster);
            secret["metadata"]["resourceVersion"] = json!(resource_version);
            let key = MemberCredentials::build_secret_key(&cluster);
            let secrets = Api::<Secret>::namespaced(context.hub.clone(), NAMESPACE);
            let result = secrets.patch(&key.name, &Default::default(), &Patch::Merge(secret)).await;
            result.map(drop).map_err(|error| TaskError::from_object_error(&key, error))
        }
        .boxed()
    });
}
