//! The API calls that patch, read, close and delete Nodes. A node is closed while it is listed in the closed-nodes
//! ConfigMap: an admission policy then denies pod bindings to it.

use std::{collections::BTreeMap, time::Duration};

use berth_api::{labels, partial_pod::Partial};
use berth_autoscaler::{
    action::ActionOutput,
    patches::with_resource_version,
    state::{ClusterState, StateNode, UNFINISHED_POD_SELECTOR},
    timeouts::SCHEDULER_RECOVERY_TIMEOUT,
};
use berth_runtime::pagination;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PostParams, Preconditions},
};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::CallResult;
use crate::context::Context;

/// The delay after the first denied probe, for in-flight bindings to complete and other API servers' caches to sync.
const PROPAGATION_DELAY: Duration = Duration::from_secs(1);
const MIN_PROBE_INTERVAL: Duration = Duration::from_millis(25);
const MAX_PROBE_INTERVAL: Duration = Duration::from_secs(2);
/// The pod name in the dry-run binding. No such pod exists, and the chart's Role allows bindings for no other name.
const PROBE_POD_NAME: &str = "berth-closure-probe";
/// Must match the admission policy's message in the chart's `policies.yaml`.
const DENIAL_MESSAGE_SUFFIX: &str = "is closed to new pods";

pub async fn patch_node(context: &Context, node: &StateNode, patch: Value) -> CallResult {
    context.check_leading()?;
    let patch = with_resource_version(&node.object, patch);
    Ok(ActionOutput::Node(context.all::<Node>().patch(&node.name, &Default::default(), &patch).await?.into()))
}

/// The field selectors of the pods that are nominated for `node`, and of those that are bound to it. In this order, a
/// pod that binds between the two lists is in one. The empty `spec.nodeName` lets the API server use its index.
fn list_pod_selectors(node: &str) -> [String; 2] {
    [
        format!("spec.nodeName=,status.nominatedNodeName={node},{UNFINISHED_POD_SELECTOR}"),
        format!("spec.nodeName={node},{UNFINISHED_POD_SELECTOR}"),
    ]
}

pub async fn read_node_with_pods(context: &Context, name: &str) -> CallResult {
    let now = Timestamp::now();
    let mut live_state = ClusterState::new(context.settings.clone(), context.metrics.clone(), now);
    for selector in list_pod_selectors(name) {
        let params = ListParams::default().fields(&selector);
        pagination::for_each(&context.all::<Partial<Pod>>(), &params, |pod| live_state.upsert(pod, now)).await?;
    }
    let node = context.all::<Node>().get(name).await?;
    live_state.upsert(node, now);
    Ok(ActionOutput::State(live_state.into()))
}

pub async fn delete_node(context: &Context, node: &StateNode) -> CallResult {
    let nodes = context.all::<Node>();
    let uid_precondition = Preconditions { uid: node.object.uid(), resource_version: None };
    let params = DeleteParams { preconditions: Some(uid_precondition), ..Default::default() };
    // `Right` is a Status: the Node is deleted. `Left` is the Node, which may still have finalizers.
    if nodes.delete(&node.name, &params).await?.is_right() {
        return Ok(ActionOutput::Done);
    }
    let patch = json!({"metadata": {"$deleteFromPrimitiveList/finalizers": [labels::TERMINATION_FINALIZER]}});
    Ok(ActionOutput::Node(nodes.patch(&node.name, &Default::default(), &Patch::Strategic(patch)).await?.into()))
}

/// Merges `patch` into the data of the closed-nodes ConfigMap. If `patch` is `None`, only reads the data.
pub async fn update_closed_nodes(context: &Context, patch: Option<BTreeMap<String, Option<String>>>) -> CallResult {
    context.check_leading()?;
    let api = Api::<ConfigMap>::namespaced(context.client.clone(), &context.release.namespace);
    let name = format!("{}-closed-nodes", context.release.name);
    let reply = match patch {
        Some(data) => api.patch(&name, &Default::default(), &Patch::Merge(json!({"data": data}))).await,
        None => api.get(&name).await,
    };
    match reply {
        // Node removal continues without the ConfigMap: `wait_until_closed` then runs until its timeout.
        Err(kube::Error::Api(status)) if status.is_not_found() || status.is_forbidden() => {
            warn!(error = status.message, "cannot close nodes to new pods; apply the current chart");
            Ok(ActionOutput::Done)
        }
        reply => Ok(ActionOutput::ClosedNodes(reply?.data.unwrap_or_default())),
    }
}

/// Waits until the API server denies a dry-run binding to `node`. Also succeeds after [`SCHEDULER_RECOVERY_TIMEOUT`],
/// when kube-scheduler is assumed to have observed the node's disruption taint.
pub async fn wait_until_closed(context: &Context, node: &str) -> CallResult {
    let probing = async {
        let mut interval = MIN_PROBE_INTERVAL;
        while !is_binding_denied(context, node).await {
            sleep(interval).await;
            interval = (interval * 2).min(MAX_PROBE_INTERVAL);
        }
        sleep(PROPAGATION_DELAY).await;
    };
    if timeout(SCHEDULER_RECOVERY_TIMEOUT, probing).await.is_err() {
        warn!(node, "the API server still admits pods to a closed node; apply the current chart");
    }
    Ok(ActionOutput::Done)
}

async fn is_binding_denied(context: &Context, node: &str) -> bool {
    let _permit = context.node_calls.acquire().await;
    let binding =
        json!({"apiVersion": "v1", "kind": "Binding", "metadata": {"name": PROBE_POD_NAME}, "target": {"name": node}});
    let pods = Api::<Pod>::namespaced(context.client.clone(), &context.release.namespace);
    let params = PostParams { dry_run: true, ..Default::default() };
    let reply = pods.create_subresource::<Value, Value>("binding", PROBE_POD_NAME, &params, &binding).await;
    matches!(reply, Err(kube::Error::Api(status)) if status.message.ends_with(DENIAL_MESSAGE_SUFFIX))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_read_lists_nominated_pods_before_bound_ones() {
        let [first, second] = list_pod_selectors("n");
        assert!(first.starts_with("spec.nodeName=,status.nominatedNodeName=n,"), "{first}");
        assert!(second.starts_with("spec.nodeName=n,"), "{second}");
    }
}
