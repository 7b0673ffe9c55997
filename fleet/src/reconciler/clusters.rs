//! Keeps one member cache for each Cluster, and each Cluster's labels and status up to date.

use std::{sync::Arc, time::Duration};

use berth_api::{
    condition::build_condition,
    fleet::{Cluster, ClusterSpec, ClusterStatus, labels},
    node::Labels,
};
use berth_scheduling::NodeState;
use futures::FutureExt;
use itertools::Itertools;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::{
    CustomResourceExt, ResourceExt,
    api::{DynamicObject, Patch},
};
use serde::Deserialize;
use serde_json::json;
use tokio::time::Instant;

use super::token_rotation::rotate_token_if_due;
use crate::{
    client::{build_apply_params, build_dynamic_api},
    context::ControllerContext,
    credentials::MemberCredentials,
    member::connect_member,
    model::compute_digest,
    scheduler::{Contact, MemberSnapshot, index_pod_sets},
    state::{ConnectionState, ControllerState, MemberCache},
    write_queue::{WorkKey, WriteQueue},
};

const STATUS_SYNC_INTERVAL: Duration = Duration::from_secs(1);
const MAX_ROTATION_DELAY: Duration = Duration::from_secs(60);
/// The maximum time that new groups wait for the initial sync of a member.
const INITIAL_SYNC_TIMEOUT: Duration = Duration::from_secs(15);

pub fn is_initial_sync_pending(member: &MemberCache) -> bool {
    member.get_client().is_none() && !member.is_in_outage() && member.creation_time.elapsed() < INITIAL_SYNC_TIMEOUT
}

/// Returns a snapshot of each member.
pub fn reconcile_clusters(
    context: &Arc<ControllerContext>,
    state: &mut ControllerState,
    queue: &mut WriteQueue,
) -> Vec<MemberSnapshot> {
    sync_connections(context, state, queue);
    let propagated_kinds = state.propagated_kinds.borrow();
    let mut snapshots = Vec::new();
    for (name, member) in &mut state.members {
        let cluster = &state.clusters.items[name];
        let mut spec = ClusterSpec::deserialize(&cluster.data["spec"]).unwrap_or_default();
        if let ConnectionState::Connected { version, .. } = &member.connection_state {
            // A vendor's suffix may not be valid in a label.
            spec.kubernetesversion = version.split(['-', '+']).next().map(str::to_owned);
        }
        let labels = cluster.labels().clone().into_iter().chain(build_managed_labels(name, &spec)).collect();
        let is_leaving = cluster.annotations().contains_key(labels::LEAVING);
        let custom_copies =
            member.copies.iter().filter(|(kind, _)| kind.is_custom()).flat_map(|(_, it)| it.items.keys());
        let custom_objects = custom_copies.filter_map(|key| state.objects.get(&key.kind)?.items.get(key));
        let workloads = custom_objects.filter(|object| object.templates.as_ref().is_ok_and(|it| !it.is_empty()));
        member.set_pod_sets(index_pod_sets(workloads.sorted_by_key(|object| &object.key)));
        let snapshot = member.take_snapshot(name, &propagated_kinds);
        let snapshot = MemberSnapshot { labels, is_leaving, contact: get_contact(cluster, member), ..snapshot };
        let is_status_due = member.last_status_sync.is_none_or(|time| time.elapsed() >= STATUS_SYNC_INTERVAL);
        if is_status_due && !is_initial_sync_pending(member) {
            member.last_status_sync = Some(Instant::now());
            sync_cluster(cluster, &spec, member, &snapshot, queue);
        }
        snapshots.push(snapshot);
    }
    for (label, is_ready) in [("ready", true), ("out_of_contact", false)] {
        let member_count = snapshots.iter().filter(|snapshot| snapshot.capacity.is_some() == is_ready).count();
        context.metrics.clusters.with_label_values(&[label]).set(member_count as i64);
    }
    snapshots
}

/// Drops the members whose Cluster was deleted, and connects to those that are new or whose credentials changed.
fn sync_connections(context: &Arc<ControllerContext>, state: &mut ControllerState, queue: &mut WriteQueue) {
    state.members.retain(|name, _| state.clusters.items.contains_key(name));
    for name in state.clusters.items.keys() {
        let secret = state.get_object(&MemberCredentials::build_secret_key(name)).cloned();
        let credentials = secret.as_ref().and_then(|secret| MemberCredentials::from_secret(&secret.manifest));
        match (state.members.get_mut(name), credentials) {
            (Some(member), None) if member.credentials.is_none() => {}
            (Some(member), Some(new)) if member.credentials.as_ref().is_some_and(|old| old.is_rotated_to(&new)) => {
                member.token.replace(&new.token);
                member.credentials = Some(new);
                rotate_token_if_due(name, member, secret.and_then(|it| it.metadata.resource_version.clone()), queue);
            }
            (_, credentials) => {
                let member = connect_member(context, name, credentials, state.propagated_kinds.subscribe());
                state.members.insert(name.clone(), member);
            }
        }
    }
}

/// The time is that of the `Ready` condition of `cluster`, so it survives a restart. It counts only if this process
/// observes the same.
fn get_contact(cluster: &DynamicObject, member: &MemberCache) -> Option<Contact> {
    let ready = Condition::deserialize(&cluster.data["status"]["conditions"][0]).ok()?;
    match ready.status.as_str() {
        "True" if member.get_client().is_some() => Some(Contact::ReachableSince(ready.last_transition_time.0)),
        "False" if member.is_in_outage() => Some(Contact::UnreachableSince(ready.last_transition_time.0)),
        _ => None,
    }
}

fn build_managed_labels(name: &str, spec: &ClusterSpec) -> Labels {
    let is_nova_created = Some(spec.novacreated.unwrap_or_default().to_string());
    let attributes = [
        ("provider", &spec.provider),
        ("region", &spec.region),
        ("zone", &spec.zone),
        ("version", &spec.kubernetesversion),
        ("novacreated", &is_nova_created),
    ];
    let to_label = |(suffix, value): (&str, &Option<String>)| {
        Some((format!("{}{suffix}", labels::CLUSTER_PREFIX), value.clone()?))
    };
    attributes.into_iter().filter_map(to_label).chain([(labels::CLUSTER_NAME.to_owned(), name.to_owned())]).collect()
}

/// Enqueues an update of the labels, the version and the status of `cluster` if any of them is outdated.
fn sync_cluster(
    cluster: &DynamicObject,
    spec: &ClusterSpec,
    member: &MemberCache,
    snapshot: &MemberSnapshot,
    queue: &mut WriteQueue,
) {
    let previous_status = ClusterStatus::deserialize(&cluster.data["status"]).unwrap_or_default();
    let mut status = build_status(&previous_status, member, snapshot);
    let is_metadata_current = *cluster.labels() == snapshot.labels
        && cluster.data["spec"]["kubernetesversion"] == json!(spec.kubernetesversion);
    if is_metadata_current && status == previous_status {
        return;
    }
    status.last_update_time = Some(Time(Timestamp::now()));
    let (name, resource) = (snapshot.name.clone(), Cluster::api_resource());
    // The UID prevents a delayed apply from recreating a deleted Cluster.
    let base = json!({"apiVersion": resource.api_version, "kind": resource.kind, "metadata": {"uid": cluster.uid()}});
    let mut metadata_patch = base.clone();
    metadata_patch["metadata"]["labels"] = json!(build_managed_labels(&name, spec));
    if let Some(version) = &spec.kubernetesversion {
        metadata_patch["spec"]["kubernetesversion"] = json!(version);
    }
    let mut status_patch = base;
    status_patch["status"] = json!(status);
    queue.enqueue(WorkKey::Cluster(name.clone()), compute_digest(&status_patch), |context| {
        async move {
            let api = build_dynamic_api(&context.hub, &resource, None);
            if !is_metadata_current {
                api.patch(&name, &build_apply_params(), &Patch::Apply(metadata_patch)).await?;
            }
            api.patch_status(&name, &build_apply_params(), &Patch::Apply(status_patch)).await?;
            Ok(())
        }
        .boxed()
    });
}

/// Retains the capacity of `previous` while the member is unreachable.
fn build_status(previous: &ClusterStatus, member: &MemberCache, snapshot: &MemberSnapshot) -> ClusterStatus {
    let build_condition = |name, is_true, reason, message| {
        build_condition(&previous.conditions, name, is_true, reason, message, Timestamp::now())
    };
    let (is_ready, ready_reason, ready_message) = match &member.connection_state {
        ConnectionState::Unreachable { reason } => (false, "OutOfContact", reason.as_str()),
        _ if snapshot.capacity.is_none() => (false, "NotListed", "the node and pod caches have not synced yet"),
        _ if snapshot.is_leaving => (true, "Leaving", "the cluster accepts no new groups"),
        _ => (true, "InContact", ""),
    };
    let is_idle = member.copies.iter().all(|(kind, copies)| kind.is_namespace_or_crd() || copies.items.is_empty());
    let (is_rotating, rotation_reason, rotation_message) = match member.credentials.as_ref().map(|it| it.schedule) {
        Some(Some(schedule)) if Timestamp::now() > schedule.renew_at + MAX_ROTATION_DELAY => {
            (false, "Overdue", format!("the token was not renewed, and expires at {}", schedule.expires_at))
        }
        Some(Some(_)) => (true, "Rotating", String::new()),
        _ => (false, "Permanent", "run `berth fleet join` again for a short-lived token".into()),
    };
    let conditions = vec![
        build_condition("Ready", is_ready, ready_reason, ready_message),
        build_condition("Idle", is_idle, if is_idle { "Empty" } else { "InUse" }, ""),
        build_condition("Standby", false, "NotProvided", ""),
        build_condition("TokenRotating", is_rotating, rotation_reason, &rotation_message),
    ];
    let Some(capacity) = &snapshot.capacity else { return ClusterStatus { conditions, ..previous.clone() } };
    let mut status = ClusterStatus {
        conditions,
        autoscaled: snapshot.published_catalog.is_some(),
        last_update_time: previous.last_update_time.clone(),
        ..Default::default()
    };
    for node_info in capacity.snapshot.nodes.iter().filter(|node_info| node_info.state != NodeState::Unschedulable) {
        let mut available = node_info.allocatable.clone();
        available -= node_info.requested();
        status.available_resources.insert(node_info.name.clone(), available.to_list());
        status.capacity_resources.insert(node_info.name.clone(), node_info.allocatable.to_list());
        if !node_info.taints.is_empty() {
            status.node_taints.insert(node_info.name.clone(), node_info.taints.iter().map(Into::into).collect());
        }
    }
    status
}
