//! An index that tests fill by hand.

use std::{sync::Arc, time::Duration};

use berth_api::{labels, launch::Launch, partial_pod::Partial};
use berth_config::Settings;
use jiff::Timestamp;
use k8s_openapi::api::{
    apps::v1::{Deployment, ReplicaSet},
    core::v1::{Node, Pod},
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::state::{ClusterState, StateNode, StatePod, Watched};

pub struct TestCluster {
    pub state: ClusterState,
    /// When the next objects are stored.
    pub event_time: Timestamp,
}

/// The time at which fixtures are stored.
const START: Timestamp = Timestamp::constant(1_800_000_000, 0);

/// The time so many seconds after that.
pub fn seconds_after_start(seconds: u64) -> Timestamp {
    crate::add_duration(START, Duration::from_secs(seconds))
}

/// A reconcile pass at that time.
pub fn build_now(seconds: u64) -> crate::Now {
    crate::Now::new(seconds_after_start(seconds))
}

pub fn merge_json(mut base: Value, patch: Value) -> Value {
    json_patch::merge(&mut base, &patch);
    base
}

/// A controller reference. An object's UID is its name.
pub fn build_owner_references(kind: &str, name: &str) -> Value {
    let version = if kind == "Job" { "batch/v1" } else { "apps/v1" };
    json!([{"apiVersion": version, "kind": kind, "name": name, "uid": name, "controller": true}])
}

fn build_pod(name: &str) -> Value {
    let app = name.split('-').next().unwrap();
    let labels = json!({"app": app, "elotl-luna": "true", "pod-template-hash": "abc"});
    json!({
        "metadata": {"labels": labels, "ownerReferences": build_owner_references("ReplicaSet", app)},
        "spec": {"containers": [{"name": "main", "resources": {"requests": {"cpu": "1"}, "limits": {"cpu": "2"}}}]},
        "status": {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]},
    })
}

impl TestCluster {
    pub fn new(change: impl FnOnce(&mut Settings)) -> Self {
        let mut settings = Settings::default();
        change(&mut settings);
        Self { state: ClusterState::new(settings.into(), Arc::default(), START), event_time: START }
    }

    /// Stores an object that has no namespace.
    pub fn put_cluster_scoped<K: Watched + DeserializeOwned>(&mut self, name: &str, object: Value) {
        let version = (self.state.revision + 1).to_string();
        let meta =
            json!({"name": name, "uid": name, "resourceVersion": version, "creationTimestamp": "2026-01-01T00:00:00Z"});
        let object = merge_json(json!({"metadata": meta}), object);
        self.state.upsert::<K>(serde_json::from_str(&object.to_string()).unwrap(), self.event_time);
    }

    pub fn put<K: Watched + DeserializeOwned>(&mut self, name: &str, object: Value) {
        self.put_cluster_scoped::<K>(name, merge_json(json!({"metadata": {"namespace": "default"}}), object));
    }

    /// A Deployment and its ReplicaSet.
    pub fn put_deployment(&mut self, name: &str, replicas: u32, strategy: Value) {
        self.put::<Deployment>(name, json!({"spec": {"replicas": replicas, "strategy": strategy}}));
        let spec = json!({"selector": {}, "replicas": replicas});
        self.put::<ReplicaSet>(
            name,
            json!({"metadata": {"ownerReferences": build_owner_references("Deployment", name)}, "spec": spec}),
        );
    }

    /// An unschedulable pod of one CPU. `web-0` belongs to the ReplicaSet `web`.
    pub fn put_pending_pod(&mut self, name: &str, patch: Value) -> Arc<StatePod> {
        self.put::<Partial<Pod>>(name, merge_json(build_pod(name), patch));
        self.state.pods.get(&format!("default/{name}")).unwrap().clone()
    }

    /// Such a pod, ready on a node.
    pub fn put_running_pod(&mut self, name: &str, node: &str, patch: Value) -> Arc<StatePod> {
        let status = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
        self.put_pending_pod(name, merge_json(json!({"spec": {"nodeName": node}, "status": status}), patch))
    }

    /// Records that the replacement of `pod` would be such a pod with `patch`, or would be rejected.
    pub fn record_dry_run(&mut self, pod: &StatePod, patch: Result<Value, &str>, is_scalable: bool) {
        let base = merge_json(
            build_pod(pod.name()),
            json!({"metadata": {"namespace": "default", "uid": "new"}, "status": null}),
        );
        let result = patch.map(|patch| serde_json::from_value(merge_json(base, patch)).unwrap()).map_err(str::to_owned);
        self.state.record_dry_run(pod, result, is_scalable, &build_now(0));
    }

    pub fn remove_pod(&mut self, name: &str) {
        self.state.remove::<Partial<Pod>>(&format!("default/{name}").into(), self.event_time);
    }

    /// An open shared node of berth's, on the instance `i-NAME`.
    pub fn put_node(&mut self, name: &str, patch: Value) -> Arc<StateNode> {
        let labels = json!({labels::TENANCY: "shared", labels::ZONE: "a", labels::INSTANCE_TYPE: "c6a.large"});
        let node = json!({
            "metadata": {"labels": labels, "finalizers": [labels::TERMINATION_FINALIZER]},
            "spec": {"providerID": format!("aws:///a/i-{name}")},
            "status": {"allocatable": {"cpu": "4", "memory": "8Gi", "pods": "29"}, "conditions": [{"type": "Ready", "status": "True"}]},
        });
        self.put_cluster_scoped::<Node>(name, merge_json(node, patch));
        self.state.nodes.get(name).unwrap().clone()
    }

    pub fn put_tainted_node(&mut self, name: &str, key: &str, value: &str) -> Arc<StateNode> {
        self.put_node(name, json!({"spec": {"taints": [{"key": key, "value": value, "effect": "NoSchedule"}]}}))
    }

    /// A Launch of one node for each entry of `nominations`. `instances` is `None` until the cloud responds.
    pub fn put_launch(
        &mut self,
        name: &str,
        nominations: Value,
        instances: Option<&[(&str, &str)]>,
        failures: Value,
    ) -> Arc<Launch> {
        let order = json!({
            "token": name, "count": nominations.as_array().unwrap().len(), "market": "on-demand", "zone": "a",
            "subnet": "s", "instanceTypes": ["c6a.large"], "image": "ami", "template": "t", "tags": {},
            "node": {"arch": "amd64", "gpu": false, "labels": {labels::TENANCY: "shared"}, "taints": []},
        });
        let build_instance =
            |(id, progress): &(&str, &str)| json!({"id": id, "instanceType": "c6a.large", "progress": progress});
        let status = instances.map(|instances| {
            json!({
                "answeredAt": START, "instances": instances.iter().map(build_instance).collect::<Vec<_>>(),
                "setbacks": failures
            })
        });
        self.put_cluster_scoped::<Launch>(
            name,
            json!({"spec": {"order": order, "hourlyPrice": "0.1", "seats": nominations}, "status": status}),
        );
        self.state.launches.get(name).unwrap().clone()
    }
}

pub fn build_not_ready_patch() -> Value {
    json!({"status": {"conditions": [{"type": "Ready", "status": "False", "lastTransitionTime": START}]}})
}
