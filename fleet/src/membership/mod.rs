//! `berth fleet join` and `berth fleet leave`.

mod join;
mod leave;

use berth_api::fleet::{Cluster, labels};
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client, api::Patch};
use serde_json::json;

pub use self::{
    join::{JoinOptions, join_member},
    leave::{LeaveOptions, remove_member},
};
use crate::{
    client::NAMESPACE,
    credentials::MemberCredentials,
    error::{FleetError, wrap_error},
};

async fn fetch_credentials(hub: &Client, name: &str) -> Result<Option<MemberCredentials>, FleetError> {
    let secrets = Api::<Secret>::namespaced(hub.clone(), NAMESPACE);
    let secret = secrets.get_opt(&MemberCredentials::format_secret_name(name)).await;
    Ok(secret
        .map_err(wrap_error("read the member's credentials"))?
        .and_then(|it| MemberCredentials::from_secret(&json!(it))))
}

async fn set_leaving(clusters: &Api<Cluster>, name: &str, is_leaving: bool) -> Result<(), FleetError> {
    let patch = Patch::Merge(json!({"metadata": {"annotations": {labels::LEAVING: is_leaving.then_some("true")}}}));
    clusters.patch(name, &Default::default(), &patch).await.map(drop).map_err(wrap_error("update the Cluster"))
}
