//! The uninstaller's requests to the API server. It has no watch: each round lists the objects again.

use std::fmt::Debug;

use berth_api::{launch::Launch, partial_pod::Partial};
use berth_autoscaler::state::{ClusterState, UNFINISHED_POD_SELECTOR};
use berth_runtime::pagination;
use futures::{FutureExt, StreamExt, future::BoxFuture, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    Api, Client,
    api::{ListParams, Patch},
};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::is_stale;

const MAX_CONCURRENT_WRITES: usize = 8;

pub async fn read_cluster_state(client: &Client) -> kube::Result<ClusterState> {
    let (all, mut state, now) = (ListParams::default(), ClusterState::default(), Timestamp::now());
    for_each_object(Api::<Launch>::all(client.clone()), &all, |launch| state.upsert(launch, now)).await?;
    for_each_object(Api::<Node>::all(client.clone()), &all, |node| state.upsert(node, now)).await?;
    for_each_object(Api::<Partial<Pod>>::all(client.clone()), &all.fields(UNFINISHED_POD_SELECTOR), |pod| {
        state.upsert(pod, now)
    })
    .await?;
    Ok(state)
}

/// A kind whose CRD has been deleted has no objects.
pub async fn for_each_object<K>(api: Api<K>, params: &ListParams, handle_object: impl FnMut(K)) -> kube::Result<()>
where
    K: kube::Resource + Clone + Debug + DeserializeOwned,
{
    match pagination::for_each(&api, params, handle_object).await {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
        result => result,
    }
}

pub type WriteRequest<'a> = BoxFuture<'a, kube::Result<()>>;

pub fn build_patch_request<K>(api: Api<K>, name: String, patch: Patch<Value>) -> WriteRequest<'static>
where
    K: Clone + Debug + DeserializeOwned + Send + Sync + 'static,
{
    async move { api.patch(&name, &Default::default(), &patch).await.map(drop) }.boxed()
}

/// Executes all `writes`, and returns their errors. Conflicts and deleted objects are left to the next round.
pub fn execute_writes(writes: Vec<WriteRequest<'_>>) -> BoxFuture<'_, Vec<kube::Error>> {
    let outcomes = stream::iter(writes).buffer_unordered(MAX_CONCURRENT_WRITES).collect::<Vec<_>>();
    outcomes.map(|all| all.into_iter().filter_map(Result::err).filter(|it| !is_stale(it)).collect()).boxed()
}
