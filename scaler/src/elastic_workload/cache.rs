//! Caches ElasticWorkloads, Deployments and HorizontalPodAutoscalers, and maps their changes to reconcile requests.

use std::{fmt::Debug, sync::Arc};

use berth_api::elastic_workload::ElasticWorkload;
use berth_elastic_workload::{ACCEPTED, ObservedState, PartialDeployment, get_target_deployment, matches_tier_name};
use berth_runtime::informer::watch_valid;
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use jiff::Timestamp;
use k8s_openapi::api::autoscaling::v2::HorizontalPodAutoscaler;
use kube::{
    Api, Client, Resource, ResourceExt,
    runtime::{
        WatchStreamExt,
        reflector::{self, ObjectRef, Store},
        watcher,
    },
};
use serde::de::DeserializeOwned;

type ReconcileRequests = BoxStream<'static, ObjectRef<ElasticWorkload>>;

#[derive(Clone)]
pub struct ObjectCache {
    pub workloads: Store<ElasticWorkload>,
    deployments: Store<PartialDeployment>,
    autoscalers: Store<HorizontalPodAutoscaler>,
}

enum CacheEvent<K> {
    Changed(K),
    /// Any object may have changed. This is always a reflector's first event.
    Relisted,
}

impl ObjectCache {
    /// Waits until an ElasticWorkload exists and every store has synced. The cache stays current for as long as the
    /// returned stream is polled.
    pub async fn start(client: &Client) -> (Self, ReconcileRequests) {
        let (workloads, mut workload_events) = create_reflector(client, prune_workload);
        let (deployments, mut deployment_events) = create_reflector(client, PartialDeployment::prune_unused);
        let (autoscalers, mut autoscaler_events) = create_reflector(client, prune_autoscaler);

        // The other watches start when first polled, so a cluster without ElasticWorkloads caches no Deployments.
        while workloads.is_empty() {
            workload_events.next().await;
        }
        tokio::join!(deployment_events.next(), autoscaler_events.next());

        let cache = Self { workloads, deployments, autoscalers };
        let workload_events = stream::iter([CacheEvent::Relisted]).chain(workload_events).boxed();
        let requests = stream::select_all([
            cache.map_to_requests(workload_events, has_same_source),
            cache.map_to_requests(deployment_events, is_possible_tier),
            cache.map_to_requests(autoscaler_events, is_affected_by_autoscaler),
        ]);
        (cache, requests.boxed())
    }

    /// Maps each of `events` to the workloads in the object's namespace for which `is_affected` is true.
    fn map_to_requests<K: Resource + 'static>(
        &self,
        events: BoxStream<'static, CacheEvent<K>>,
        is_affected: fn(&ElasticWorkload, &K) -> bool,
    ) -> ReconcileRequests {
        let workloads = self.workloads.clone();
        let list_requests = move |event: CacheEvent<K>| {
            let affected = workloads.state_filter(|workload| match &event {
                CacheEvent::Changed(object) => has_same_namespace(workload, object) && is_affected(workload, object),
                CacheEvent::Relisted => true,
            });
            Vec::from_iter(affected.iter().map(|workload| ObjectRef::from_obj(&**workload)))
        };
        events.map(list_requests).flat_map(stream::iter).boxed()
    }

    pub fn build_observed_state(&self, workload: Arc<ElasticWorkload>, now: Timestamp) -> ObservedState {
        let deployments = self.deployments.state_filter(|deployment| {
            is_possible_tier(&workload, deployment) && has_same_namespace(&workload, deployment)
        });
        let competing_workloads = self.workloads.state_filter(|other| {
            has_same_source(&workload, other)
                && other.metadata.name != workload.metadata.name
                && has_same_namespace(&workload, other)
        });
        let autoscalers = self.autoscalers.state_filter(|autoscaler| {
            targets_possible_tier(&workload, autoscaler) && has_same_namespace(&workload, autoscaler)
        });
        let now = Timestamp::from_second(now.as_second()).unwrap_or(now);
        ObservedState { competing_workloads, autoscalers, ..ObservedState::new(workload, deployments, now) }
    }
}

/// Returns a store of every `K`, which stays current for as long as the stream is polled.
fn create_reflector<K>(client: &Client, prune: fn(&mut K)) -> (Store<K>, BoxStream<'static, CacheEvent<K>>)
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
{
    let (store, writer) = reflector::store();
    let watch = watch_valid(Api::all(client.clone()), watcher::Config::default()).default_backoff().modify(prune);
    let events = watch.reflect(writer).filter_map(|event| async {
        match event.inspect_err(|error| tracing::warn!(%error, "cannot watch {}", K::plural(&()))).ok()? {
            watcher::Event::Apply(object) | watcher::Event::Delete(object) => Some(CacheEvent::Changed(object)),
            watcher::Event::InitDone => Some(CacheEvent::Relisted),
            watcher::Event::Init | watcher::Event::InitApply(_) => None,
        }
    });
    (store, events.boxed())
}

fn prune_workload(workload: &mut ElasticWorkload) {
    workload.managed_fields_mut().clear();
}

fn prune_autoscaler(autoscaler: &mut HorizontalPodAutoscaler) {
    autoscaler.metadata.managed_fields = None;
    autoscaler.metadata.annotations = None;
    autoscaler.status = None;
}

fn has_same_namespace(workload: &ElasticWorkload, object: &impl Resource) -> bool {
    workload.metadata.namespace == object.meta().namespace
}

fn has_same_source(workload: &ElasticWorkload, other: &ElasticWorkload) -> bool {
    workload.spec.source_target.name == other.spec.source_target.name
}

fn is_possible_tier(workload: &ElasticWorkload, deployment: &PartialDeployment) -> bool {
    deployment.metadata.name.as_deref().is_some_and(|name| matches_tier_name(workload, name))
}

fn targets_possible_tier(workload: &ElasticWorkload, autoscaler: &HorizontalPodAutoscaler) -> bool {
    get_target_deployment(autoscaler).is_some_and(|name| matches_tier_name(workload, name))
}

/// An event does not carry the previous target of `autoscaler`, so every blocked workload counts as affected.
fn is_affected_by_autoscaler(workload: &ElasticWorkload, autoscaler: &HorizontalPodAutoscaler) -> bool {
    let mut conditions = workload.status.iter().flat_map(|status| &status.conditions);
    targets_possible_tier(workload, autoscaler)
        || conditions.any(|condition| condition.type_ == ACCEPTED && condition.status == "False")
}
