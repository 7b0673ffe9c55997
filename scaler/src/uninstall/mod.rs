//! Removes berth's taints, gates and finalizers from a cluster after it has been uninstalled. It stops no running pod
//! and no instance.

mod client;

use std::time::Duration;

use berth_api::{
    elastic_workload::ElasticWorkload, labels, launch::Launch, node_class::EC2NodeClass, node_pool::NodePool,
    partial_pod::Partial,
};
pub use berth_autoscaler::uninstall::{CleanupReport, InstanceNodeState, RemainingInstance};
use berth_autoscaler::{
    patches::{build_evict_params, with_resource_version},
    state::ClusterState,
    uninstall,
};
use berth_runtime::leader_election::LeaderElector;
use futures::{FutureExt, future::BoxFuture};
use jiff::Timestamp;
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{ConfigMap, Node, Pod, Secret},
};
use kube::{Api, Client, ResourceExt};
use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

pub(crate) use self::client::for_each_object;
use self::client::{build_patch_request, execute_writes, read_cluster_state};
use crate::informers::list_releases;

/// A scaler whose RBAC permissions were deleted cannot release its Lease, which then has to expire.
const LEASE_ACQUISITION_TIMEOUT: Duration = Duration::from_secs(45);
/// A round applies one patch to each object, and a write that met a conflict is retried in the next.
const MAX_PATCH_ROUNDS: usize = 20;
const REGISTRATION_POLL_INTERVAL: Duration = Duration::from_secs(1);

pub struct UninstallOptions {
    /// Of the release.
    pub namespace: String,
    pub name: String,
    /// How long to wait for instances that are still booting, whose Nodes will register with a taint.
    pub boot_timeout: Duration,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("berth is still installed, as its webhook registration {0} shows; uninstall it first")]
    Installed(String),
    #[error("cannot take the Lease {0}: a scaler still runs, or these credentials may not")]
    LeaseUnavailable(String),
    #[error("berth's taints, gates or finalizers keep reappearing; stop every scaler and run this again")]
    NotConverged,
    #[error(transparent)]
    Kubernetes(#[from] kube::Error),
}

/// Holds the scalers' Lease during the cleanup, so that no scaler acts.
pub fn run(client: Client, options: UninstallOptions) -> BoxFuture<'static, Result<CleanupReport, Error>> {
    async move {
        if let Some(release) = list_releases(&client).await?.into_iter().next() {
            return Err(Error::Installed(release));
        }
        let UninstallOptions { namespace, name, boot_timeout } = options;
        let leases = Api::<Lease>::namespaced(client.clone(), &namespace);
        let report = if leases.get_opt(&name).await?.is_some() {
            let lease_error = || Error::LeaseUnavailable(format!("{namespace}/{name}"));
            let elector = LeaderElector::new(client.clone(), &namespace, &name, "cleanup".into());
            let deadline = timeout(LEASE_ACQUISITION_TIMEOUT, elector.acquire()).await.map_err(|_| lease_error())?;
            let deadline = parking_lot::Mutex::new(deadline);
            tokio::select! {
                report = clean_cluster(&client, boot_timeout) => report?,
                () = elector.renew_until_lost(&deadline) => return Err(lease_error()),
            }
        } else {
            clean_cluster(&client, boot_timeout).await?
        };
        let delete_params = Default::default();
        // A webhook that is still stopping may have recreated its Secret.
        Api::<Secret>::namespaced(client.clone(), &namespace)
            .delete_opt(&format!("{name}-tls"), &delete_params)
            .await?;
        Api::<ConfigMap>::namespaced(client, &namespace).delete_opt(&format!("{name}-offer"), &delete_params).await?;
        leases.delete_opt(&name, &delete_params).await?;
        Ok(report)
    }
    .boxed()
}

async fn clean_cluster(client: &Client, boot_timeout: Duration) -> Result<CleanupReport, Error> {
    let before = read_cluster_state(client).await?;
    let evictions = before.list_unbound_pods().filter(|pod| uninstall::should_recreate_pod(pod)).map(|pod| {
        let pods = Api::<Pod>::namespaced(client.clone(), pod.namespace());
        async move { pods.evict(pod.name(), &build_evict_params(pod)).await.map(drop) }.boxed()
    });
    for error in execute_writes(evictions.collect()).await {
        warn!(%error, "cannot evict a pending pod");
    }
    let mut after = patch_until_clean(client).await?;

    let booting: Vec<_> = uninstall::list_booting_instances(&after).map(|(_, instance)| instance.id.clone()).collect();
    if !booting.is_empty() {
        wait_for_nodes(client, &booting, Instant::now() + boot_timeout).await?;
        after = patch_until_clean(client).await?;
    }
    // A later installation would retry a Launch without a response, for pods that no longer exist.
    if after.launches.values().next().is_some() {
        Api::<Launch>::all(client.clone()).delete_collection(&Default::default(), &Default::default()).await?;
    }
    Ok(uninstall::build_report(&before, &after))
}

/// Patches objects until none needs a patch, and returns the final cluster state.
async fn patch_until_clean(client: &Client) -> Result<ClusterState, Error> {
    for _ in 0..MAX_PATCH_ROUNDS {
        let mut workloads = Vec::new();
        for_each_object(Api::<ElasticWorkload>::all(client.clone()), &Default::default(), |it| workloads.push(it))
            .await?;
        let mut pools = Vec::new();
        for_each_object(Api::<NodePool>::all(client.clone()), &Default::default(), |it| pools.push(it)).await?;
        let mut classes = Vec::new();
        for_each_object(Api::<EC2NodeClass>::all(client.clone()), &Default::default(), |it| classes.push(it)).await?;
        let state = read_cluster_state(client).await?;
        let pods = state.pods.values().filter_map(|pod| {
            let pods = Api::<Partial<Pod>>::namespaced(client.clone(), pod.namespace());
            Some(build_patch_request(pods, pod.name().to_owned(), uninstall::build_pod_patch(pod)?))
        });
        let nodes = state.nodes.values().filter_map(|node| {
            let patch = with_resource_version(&node.object, uninstall::build_node_patch(node, &state)?);
            Some(build_patch_request(Api::<Node>::all(client.clone()), node.name.to_string(), patch))
        });
        let workloads = workloads.iter().filter_map(|workload| {
            let patch = with_resource_version(
                workload,
                uninstall::build_finalizer_removal_patch(workload, labels::RESTORE_REPLICAS_FINALIZER)?,
            );
            let workloads = Api::<ElasticWorkload>::namespaced(client.clone(), &workload.namespace()?);
            Some(build_patch_request(workloads, workload.name_any(), patch))
        });
        let classes = classes.iter().filter_map(|class| {
            let patch = uninstall::build_finalizer_removal_patch(class, labels::NODE_CLASS_FINALIZER)?;
            let api = Api::<EC2NodeClass>::all(client.clone());
            Some(build_patch_request(api, class.name_any(), with_resource_version(class, patch)))
        });
        let pools = pools.iter().filter_map(|pool| {
            let patch = uninstall::build_finalizer_removal_patch(pool, labels::TERMINATION_FINALIZER)?;
            Some(build_patch_request(
                Api::<NodePool>::all(client.clone()),
                pool.name_any(),
                with_resource_version(pool, patch),
            ))
        });
        let writes: Vec<_> = pods.chain(nodes).chain(workloads).chain(classes).chain(pools).collect();
        if writes.is_empty() {
            return Ok(state);
        }
        // An admission policy that denies the patch of one object must not block the others.
        let (write_count, mut errors) = (writes.len(), execute_writes(writes).await);
        if errors.len() == write_count {
            return Err(errors.swap_remove(0).into());
        }
    }
    Err(Error::NotConverged)
}

async fn wait_for_nodes(client: &Client, instances: &[String], deadline: Instant) -> kube::Result<()> {
    while Instant::now() < deadline {
        let mut state = ClusterState::default();
        for_each_object(Api::<Node>::all(client.clone()), &Default::default(), |node| {
            state.upsert(node, Timestamp::now())
        })
        .await?;
        if instances.iter().all(|id| state.get_node_by_instance(id).is_some()) {
            break;
        }
        sleep(REGISTRATION_POLL_INTERVAL).await;
    }
    Ok(())
}
