//! `berth fleet join`.

use std::time::Duration;

use berth_api::{
    fleet::{Cluster, ClusterSpec, labels},
    node::Labels,
};
use futures::future::LocalBoxFuture;
use itertools::Itertools;
use k8s_openapi::{
    ByteString,
    api::{
        core::v1::{ConfigMap, Namespace, Secret},
        rbac::v1::{ClusterRole, ClusterRoleBinding, RoleBinding},
    },
};
use kube::{
    Api, Client, Config, ResourceExt,
    api::{ListParams, Patch, PatchParams},
};
use serde_json::json;

use super::{fetch_credentials, set_leaving};
use crate::{
    client::{CONTROLLER_NAME, DEFAULT_SCALER_LEASE, apply_setup_object, build_client, fetch_cluster_id},
    credentials::{MIN_TOKEN_LIFETIME, MemberAccess, MemberCredentials, request_token},
    discovery::{ResourceKinds, discover_kinds},
    error::{FleetError, wrap_error},
    hub::initialize_hub,
    rbac::{LEGACY_KINDS_ROLE, LEGACY_TOKEN_SECRET, MemberAccount, OBJECTS_ROLE, build_main_role},
};

const DEFAULT_TOKEN_LIFETIME: Duration = Duration::from_secs(24 * 3600);
const MAX_TOKEN_LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);

pub struct JoinOptions {
    /// The member's name, provider, region and zone.
    pub spec: ClusterSpec,
    pub labels: Labels,
    /// An administrator's access to the member. It is never sent to the hub.
    pub member_config: Config,
    /// The URL at which the hub reaches the member, if it differs from that of `member_config`.
    pub server: Option<String>,
    /// The member's namespace for berth and for the hub's service account.
    pub namespace: String,
    /// If either is `None`, a member that has joined before keeps its own.
    pub access: Option<MemberAccess>,
    pub token_lifetime: Option<Duration>,
}

/// Creates a service account for the hub on the member, and a Cluster on the hub. It is idempotent.
/// Returns the hub's access.
pub fn join_member(hub: Client, options: JoinOptions) -> LocalBoxFuture<'static, Result<MemberAccess, FleetError>> {
    Box::pin(async move {
        let JoinOptions { mut spec, mut labels, member_config, server, namespace, access, token_lifetime } = options;
        let name = spec.name.clone();
        let member = build_client(member_config.clone()).map_err(wrap_error("create a client for the member"))?;
        let cluster_id = fetch_cluster_id(&member).await.map_err(wrap_error("read the member"))?;
        if initialize_hub(&hub).await? == cluster_id {
            let message = "the hub cannot be its own member; specify another cluster with --member-context";
            return Err(FleetError::FailedPrecondition(message.into()));
        }
        let clusters = Api::<Cluster>::all(hub.clone());
        ensure_unique(&clusters, &name, &cluster_id).await?;
        spec.kubernetescluster = Some(cluster_id);
        labels.insert(labels::CLUSTER_NAME.into(), name.clone());
        let mut cluster = Cluster::new(&name, spec);
        cluster.metadata.labels = Some(labels);
        // This uses a separate field manager, since the controller applies labels too.
        let (params, patch) = (PatchParams::apply("berth-fleet-join").force(), Patch::Apply(cluster));
        clusters
            .patch(&name, &params.clone().dry_run(), &patch)
            .await
            .map_err(wrap_error("use this name and labels"))?;

        let previous = fetch_credentials(&hub, &name).await?;
        let previous_lifetime =
            previous.as_ref().and_then(|it| Some(Duration::from_secs(it.schedule?.lifetime_seconds)));
        let token_lifetime = token_lifetime.or(previous_lifetime).unwrap_or(DEFAULT_TOKEN_LIFETIME);
        let access = access.or(previous.map(|credentials| credentials.access)).unwrap_or(MemberAccess::AllNamespaces);
        let scaler_name = match access {
            MemberAccess::Namespaces(_) => Some(find_scaler_name(&member, &namespace).await?),
            _ => None,
        };
        let account = MemberAccount {
            namespace: &namespace,
            access: &access,
            scaler_name: scaler_name.as_deref(),
            token_lifetime,
        };
        validate_account(&account)?;
        // The hub may have CRDs that it will propagate.
        let mut kinds = discover_kinds(&hub).await.map_err(wrap_error("discover the hub's kinds"))?;
        kinds.extend(discover_kinds(&member).await.map_err(wrap_error("discover the member's kinds"))?);
        let creation = create_account(&member, &account, &kinds).await;
        creation.map_err(wrap_error("create the hub's service account on the member"))?;
        let issued = request_token(&member, &namespace, token_lifetime).await;
        let (token, schedule) = issued.map_err(wrap_error("request a token on the member"))?;
        let ca_bundle = match member_config.root_cert.as_deref() {
            Some(certificates) => encode_pem(certificates),
            None => fetch_ca_bundle(&member).await?,
        };
        let server = server.unwrap_or_else(|| member_config.cluster_url.to_string());
        let credentials =
            MemberCredentials { server, ca_bundle, token, schedule: Some(schedule), namespace, access, scaler_name };
        let secret = credentials.to_secret(&name);
        apply_setup_object(&hub, secret).await.map_err(wrap_error("store the credentials on the hub"))?;
        let revocation = revoke_previous_access(&member, &credentials).await;
        revocation.map_err(wrap_error("revoke the hub's previous access to the member"))?;
        clusters.patch(&name, &params, &patch).await.map_err(wrap_error("create the Cluster"))?;
        set_leaving(&clusters, &name, false).await?;
        Ok(credentials.access)
    })
}

/// If a cluster joined under two names, the copies for each name would be deleted as stale copies of the other.
async fn ensure_unique(clusters: &Api<Cluster>, name: &str, cluster_id: &str) -> Result<(), FleetError> {
    for cluster in clusters.list(&Default::default()).await.map_err(wrap_error("list the clusters"))? {
        let has_same_id = cluster.spec.kubernetescluster.as_deref().map(|id| id == cluster_id);
        let conflict = match (cluster.name_any() == name, has_same_id) {
            (true, Some(false)) => format!("another cluster has joined as {name}"),
            (false, Some(true)) => format!("the cluster has already joined as {}", cluster.name_any()),
            _ => continue,
        };
        return Err(FleetError::FailedPrecondition(conflict));
    }
    Ok(())
}

fn validate_account(account: &MemberAccount) -> Result<(), FleetError> {
    let (protected, namespaces) = (account.list_protected_namespaces(), account.access.get_namespaces());
    let message = if !(MIN_TOKEN_LIFETIME..=MAX_TOKEN_LIFETIME).contains(&account.token_lifetime) {
        "--token-lifetime must be from 10m to 30d".into()
    } else if namespaces.is_some_and(|names| names.is_empty() || names.contains("")) {
        "--namespaces has an empty name".into()
    } else if let Some(name) = namespaces.into_iter().flatten().find(|name| protected.contains(name.as_str())) {
        format!("--namespaces may not include {name}, whose pods can gain other rights; use --privileged")
    } else {
        return Ok(());
    };
    Err(FleetError::FailedPrecondition(message))
}

/// Returns the name of the Lease of the scaler that has published a catalog in `namespace`, or the default one.
async fn find_scaler_name(member: &Client, namespace: &str) -> Result<String, FleetError> {
    let config_maps = Api::<ConfigMap>::namespaced(member.clone(), namespace);
    let catalogs = config_maps.list_metadata(&ListParams::default().labels(labels::OFFER)).await;
    let catalogs = catalogs.map_err(wrap_error("read the member"))?;
    let names = catalogs.iter().filter_map(|catalog| catalog.labels().get(labels::OFFER).cloned());
    Ok(names.min().unwrap_or_else(|| DEFAULT_SCALER_LEASE.into()))
}

async fn create_account(member: &Client, account: &MemberAccount<'_>, kinds: &ResourceKinds) -> kube::Result<()> {
    let namespaces = account.access.get_namespaces().into_iter().flatten().map(String::as_str);
    for name in namespaces.chain([account.namespace]) {
        if Api::<Namespace>::all(member.clone()).get_opt(name).await?.is_none() {
            apply_setup_object(member, json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}))
                .await?;
        }
    }
    // An existing role is narrowed last, so that a hub that is using it loses no access that it is to keep.
    let uid = match Api::<ClusterRole>::all(member.clone()).get_opt(CONTROLLER_NAME).await? {
        Some(role) => role.uid(),
        None => apply_setup_object(member, build_main_role()).await?.uid(),
    };
    let owner = json!({
        "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "name": CONTROLLER_NAME, "uid": uid,
    });
    for mut manifest in account.build_manifests(kinds) {
        manifest["metadata"]["ownerReferences"] = json!([owner]);
        apply_setup_object(member, manifest).await?;
    }
    apply_setup_object(member, build_main_role()).await.map(drop)
}

/// Deletes the objects of version 0.1.0, and the bindings of a previous join that `credentials` do not include.
async fn revoke_previous_access(member: &Client, credentials: &MemberCredentials) -> kube::Result<()> {
    let (params, namespaces) = (&Default::default(), credentials.access.get_namespaces());
    Api::<Secret>::namespaced(member.clone(), &credentials.namespace).delete_opt(LEGACY_TOKEN_SECRET, params).await?;
    Api::<ClusterRole>::all(member.clone()).delete_opt(LEGACY_KINDS_ROLE, params).await?;
    for name in [LEGACY_KINDS_ROLE].into_iter().chain(namespaces.and(Some(OBJECTS_ROLE))) {
        Api::<ClusterRoleBinding>::all(member.clone()).delete_opt(name, params).await?;
    }
    let by_name = ListParams::default().fields(&format!("metadata.name={OBJECTS_ROLE}"));
    for binding in Api::<RoleBinding>::all(member.clone()).list_metadata(&by_name).await? {
        if let Some(namespace) = binding.namespace().filter(|it| namespaces.is_none_or(|names| !names.contains(it))) {
            Api::<RoleBinding>::namespaced(member.clone(), &namespace).delete_opt(OBJECTS_ROLE, params).await?;
        }
    }
    Ok(())
}

/// Returns the CA certificates that the member publishes for its pods.
async fn fetch_ca_bundle(member: &Client) -> Result<Vec<u8>, FleetError> {
    let config_map = Api::<ConfigMap>::namespaced(member.clone(), "kube-system").get("kube-root-ca.crt").await;
    let data = config_map.map_err(wrap_error("read the member's CA certificates"))?.data;
    Ok(data.and_then(|mut data| data.remove("ca.crt")).unwrap_or_default().into())
}

fn encode_pem(certificates: &[Vec<u8>]) -> Vec<u8> {
    let encode_block = |der: &Vec<u8>| {
        let base64 = json!(ByteString(der.clone()));
        format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", base64.as_str().unwrap_or_default())
    };
    certificates.iter().map(encode_block).join("").into()
}
