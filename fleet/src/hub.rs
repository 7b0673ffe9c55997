//! Initializes the hub, and watches all its objects.

use std::{collections::BTreeMap, future::ready, iter, sync::Arc, time::Duration};

use berth_api::{
    elastic_workload::ElasticWorkload,
    fleet::{Cluster, ScheduleGroup, SchedulePolicy, list_crds},
    workload_rule::WorkloadRule,
};
use k8s_openapi::{
    api::core::v1::Node, apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{
    Api, Client, CustomResourceExt, ResourceExt,
    api::{ApiResource, DynamicObject, ListParams},
    runtime::wait::{await_condition, conditions::is_crd_established},
};
use serde_json::json;
use tokio::{
    sync::Notify,
    task::{AbortHandle, JoinSet},
    time::{sleep, timeout},
};
use tracing::warn;

use crate::{
    client::{NAMESPACE, apply_setup_object, fetch_cluster_id},
    context::ControllerContext,
    discovery::{ResourceKind, discover_kinds},
    error::{FleetError, wrap_error},
    model::{HubObject, ObjectKey},
    object_store::{ObjectStore, run_informer},
    state::ControllerState,
};

/// After a CustomResourceDefinition changes, discovery repeats with an exponential backoff between these intervals.
const MIN_DISCOVERY_INTERVAL: Duration = Duration::from_millis(100);
const MAX_DISCOVERY_INTERVAL: Duration = Duration::from_secs(60);
const CRD_ESTABLISH_TIMEOUT: Duration = Duration::from_secs(60);

/// Installs the fleet's namespace and CRDs on `hub`, and returns its cluster ID.
pub async fn initialize_hub(hub: &Client) -> Result<String, FleetError> {
    let nodes = Api::<Node>::all(hub.clone()).list_metadata(&ListParams::default().limit(1)).await;
    if !nodes.map_err(wrap_error("read the hub"))?.items.is_empty() {
        let reason = "this cluster has nodes, so it is not a hub: every workload would run twice";
        return Err(FleetError::FailedPrecondition(format!("{reason}. Use the hub's kubeconfig or context")));
    }
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}});
    apply_setup_object(hub, namespace).await.map_err(wrap_error("create berth's namespace on the hub"))?;
    let crds = Api::<CustomResourceDefinition>::all(hub.clone());
    for crd in list_hub_crds() {
        let name = crd.name_any();
        apply_setup_object(hub, json!(crd)).await.map_err(wrap_error("install the fleet's CRDs"))?;
        let established = await_condition(crds.clone(), &name, is_crd_established());
        if !matches!(timeout(CRD_ESTABLISH_TIMEOUT, established).await, Ok(Ok(_))) {
            return Err(FleetError::FailedPrecondition(format!("the CRD {name} was not established on the hub")));
        }
    }
    fetch_cluster_id(hub).await.map_err(wrap_error("read the hub's cluster ID"))
}

fn list_hub_crds() -> impl Iterator<Item = CustomResourceDefinition> {
    list_crds().into_iter().chain([ElasticWorkload::crd()])
}

/// Another version's `join` installs its own CRDs, which may lack fields that this one writes.
async fn restore_crds(context: &ControllerContext) {
    for crd in list_hub_crds() {
        if context.ensure_leader().is_ok()
            && let Err(error) = apply_setup_object(&context.hub, json!(crd)).await
        {
            warn!(%error, "cannot restore the fleet's CRDs");
        }
    }
}

/// Returns only if a watch exits.
pub async fn watch_hub(context: Arc<ControllerContext>) {
    tokio::select! {
        () = watch_fleet_resource(&context, SchedulePolicy::api_resource(), |state| &mut state.policies) => {}
        () = watch_fleet_resource(&context, WorkloadRule::api_resource(), |state| &mut state.workload_rules) => {}
        () = watch_fleet_resource(&context, Cluster::api_resource(), |state| &mut state.clusters) => {}
        () = watch_fleet_resource(&context, ScheduleGroup::api_resource(), |state| &mut state.schedule_groups) => {}
        () = watch_propagatable_kinds(&context) => {}
    }
}

/// The objects are untyped, so that a malformed one does not fail the watch.
async fn watch_fleet_resource(
    context: &ControllerContext,
    resource: ApiResource,
    get_store: fn(&mut ControllerState) -> &mut ObjectStore<String, DynamicObject>,
) {
    let transform = |mut object: DynamicObject| {
        object.metadata.managed_fields = None;
        (object.name_any(), Some(object))
    };
    let on_change = |change| context.send_update(move |state| get_store(state).apply_change(change));
    let api = Api::all_with(context.hub.clone(), &resource);
    run_informer("hub", api, Default::default(), transform, on_change, |_| ready(false)).await;
}

/// Keeps one watch for each kind that discovery returns.
async fn watch_propagatable_kinds(context: &Arc<ControllerContext>) {
    let crd_changed = Arc::new(Notify::new());
    let mut watches = JoinSet::new();
    let mut handles = BTreeMap::<_, (ResourceKind, AbortHandle)>::new();
    let mut interval = MIN_DISCOVERY_INTERVAL;
    loop {
        match discover_kinds(&context.hub).await {
            Ok(kinds) => {
                let outdated = handles.extract_if(.., |group_kind, (kind, _)| kinds.get(group_kind) != Some(kind));
                outdated.for_each(|(_, (_, handle))| handle.abort());
                let served_kinds = kinds.clone();
                context.send_update(|state| state.set_served_kinds(served_kinds));
                for (group_kind, kind) in kinds {
                    handles.entry(group_kind).or_insert_with(|| {
                        (kind.clone(), watches.spawn(watch_kind(context.clone(), kind, crd_changed.clone())))
                    });
                }
            }
            Err(error) => warn!(%error, "API discovery failed on the hub"),
        }
        sleep(MIN_DISCOVERY_INTERVAL).await;
        interval = match timeout(interval, crd_changed.notified()).await {
            Ok(()) => {
                restore_crds(context).await;
                MIN_DISCOVERY_INTERVAL
            }
            Err(_) => (interval * 2).min(MAX_DISCOVERY_INTERVAL),
        };
        let mut exited_watches = iter::from_fn(|| watches.try_join_next());
        if exited_watches.any(|result| !result.is_err_and(|error| error.is_cancelled())) {
            return;
        }
    }
}

async fn watch_kind(context: Arc<ControllerContext>, kind: ResourceKind, crd_changed: Arc<Notify>) {
    let (group_kind, resource) = (kind.to_group_kind(), kind.to_api_resource());
    let is_crd = group_kind.is_namespace_or_crd() && !kind.group.is_empty();
    let transform = |DynamicObject { metadata, data, .. }| {
        let key = ObjectKey::new(&group_kind, &metadata);
        let object = HubObject::new(&group_kind, &resource.api_version, metadata, data, context.options.opts_in_pods);
        (key, Some(Arc::new(object)))
    };
    let on_change = |change| {
        if is_crd {
            crd_changed.notify_one();
        }
        let group_kind = group_kind.clone();
        context.send_update(move |state| {
            if let Some(store) = state.objects.get_mut(&group_kind) {
                store.apply_change(change);
            }
        });
    };
    let api = Api::all_with(context.hub.clone(), &resource);
    run_informer("hub", api, Default::default(), transform, on_change, |_| ready(false)).await;
}
