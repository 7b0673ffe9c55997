//! A model of Kubernetes: a ReplicaSet controller, a scheduler and kubelets. It shares no logic with berth's scheduling.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use berth_api::{labels, launch::NodeTemplate, price::Price};
use berth_autoscaler::{Now, action::ClosedNodes, add_duration};
use berth_cloudprovider::{
    CloudMetadata, Instance,
    catalog::{Catalog, InstanceTypeSpec},
    fake::FakeCloudProvider,
};
use berth_config::Settings;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Taint;
use serde_json::{Value, json};

use crate::store::{ObjectStore, decode, get_items, get_name, is_terminating};

pub const RELEASE: &str = "berth";
const INSTANCE_TYPES: &str = "\
instance_type,arch,vcpus,memory_mib,nvidia_gpus,gpu_model,max_pods,allocatable_cpu_milli,allocatable_memory_mib,usd_per_hour
c6a.large,amd64,2,4096,0,,29,1930,3114,0.0765
c6a.xlarge,amd64,4,8192,0,,58,3920,6584,0.153
c6a.2xlarge,amd64,8,16384,0,,58,7910,14162,0.306
m6a.xlarge,amd64,4,16384,0,,58,3920,14162,0.1728
m6a.2xlarge,amd64,8,32768,0,,58,7910,29317,0.3456";
const NOT_READY_TAINT: &str = "node.kubernetes.io/not-ready";
const REGISTRATION_DELAY: Duration = Duration::from_secs(20);
const NODE_READY_DELAY: Duration = Duration::from_secs(10);
const POD_READY_DELAY: Duration = Duration::from_secs(5);
const GRACE_PERIOD: Duration = Duration::from_secs(3);

pub struct Cluster {
    pub store: ObjectStore,
    pub cloud: Arc<FakeCloudProvider>,
    /// The nodes to which the admission policy denies bindings.
    pub closed_nodes: ClosedNodes,
    /// The ids of the instances whose kubelet will not register a Node (again).
    pub booted_instances: BTreeSet<String>,
}

pub fn get_taints(node: &Value) -> &[Value] {
    get_items(&node["spec"]["taints"])
}

fn is_ready(object: &Value) -> bool {
    get_items(&object["status"]["conditions"]).iter().any(|it| it["type"] == "Ready" && it["status"] == "True")
}

fn parse_millicores(quantity: &Value) -> u64 {
    quantity.as_str().unwrap().strip_suffix('m').unwrap().parse().unwrap()
}

fn get_cpu_request(pod: &Value) -> u64 {
    parse_millicores(&pod["spec"]["containers"][0]["resources"]["requests"]["cpu"])
}

fn build_owner_references(owner: &Value) -> Value {
    let (kind, uid) = (&owner["kind"], &owner["metadata"]["uid"]);
    json!([{"apiVersion": "apps/v1", "kind": kind, "name": get_name(owner), "uid": uid, "controller": true}])
}

impl Cluster {
    pub fn new(settings: &Settings) -> Self {
        let specs = InstanceTypeSpec::read_csv(INSTANCE_TYPES.as_bytes()).unwrap();
        let cloud = FakeCloudProvider::new(Catalog::offline(&specs, &["us-east-1a"], settings), RELEASE).into();
        let (store, closed_nodes, booted_instances) = Default::default();
        let mut cluster = Self { store, cloud, closed_nodes, booted_instances };
        cluster.set_time(Timestamp::constant(1_800_000_000, 0));
        cluster
    }

    pub fn set_time(&mut self, now: Timestamp) {
        (self.store.now, self.cloud.lock_account().now) = (now, now);
    }

    /// Creates the Deployment `web` and its ReplicaSet. Its pods request one CPU, and are as the webhook leaves them.
    pub fn create_deployment(&mut self, replicas: usize) {
        let template = json!({
            "metadata": {"labels": {"app": "web", "elotl-luna": "true", labels::TEMPLATE_HASH: "abc"}},
            "spec": {
                "nodeSelector": {labels::TENANCY: "shared"},
                "containers": [{"name": "main", "resources": {"requests": {"cpu": "1000m"}}}],
            },
        });
        let mut object = json!({
            "metadata": {"name": "web", "namespace": "default"},
            "spec": {"replicas": replicas, "selector": {"matchLabels": {"app": "web"}}, "template": template},
        });
        let deployment = self.store.create("Deployment", object.clone()).unwrap();
        object["metadata"]["ownerReferences"] = build_owner_references(&deployment);
        self.store.create("ReplicaSet", object).unwrap();
    }

    pub fn scale_deployment(&mut self, replicas: usize) {
        for object in [self.store.list("Deployment"), self.store.list("ReplicaSet")].concat() {
            self.store.update(&object, json!({"spec": {"replicas": replicas}}));
        }
    }

    pub fn list_instances(&self) -> Vec<Instance> {
        self.cloud.lock_account().instances.values().map(|(instance, _)| instance.clone()).collect()
    }

    pub fn get_hourly_cost(&self) -> Price {
        let catalog = self.cloud.get_catalog();
        self.list_instances().iter().map(|instance| catalog.get(&instance.instance_type).unwrap().list_price).sum()
    }

    /// The number of pods that are Ready, not terminating, and on a running instance.
    pub fn count_available_pods(&self) -> usize {
        let instances = self.list_instances();
        let is_running = |pod: &Value| instances.iter().any(|instance| pod["spec"]["nodeName"] == instance.id);
        self.store.list("Pod").iter().filter(|pod| is_ready(pod) && !is_terminating(pod) && is_running(pod)).count()
    }

    pub fn terminate_pod(&mut self, pod: &Value) {
        if pod["spec"]["nodeName"].is_null() {
            self.store.delete(pod);
        } else if !is_terminating(pod) {
            let deadline = add_duration(self.store.now, GRACE_PERIOD);
            self.store.update(pod, json!({"metadata": {"deletionTimestamp": deadline}}));
        }
    }

    /// Runs the controllers until they write nothing more, and returns the time of their next event.
    pub fn run_controllers(&mut self) -> Option<Timestamp> {
        loop {
            let (now, version) = (Now::new(self.store.now), self.store.changes.len());
            self.reconcile_replica_sets();
            self.reconcile_nodes(&now);
            self.reconcile_pods(&now);
            if self.store.changes.len() == version {
                return now.next_deadline();
            }
        }
    }

    fn reconcile_replica_sets(&mut self) {
        for replica_set in self.store.list("ReplicaSet") {
            let (owners, replicas) = (build_owner_references(&replica_set), decode(&replica_set["spec"]["replicas"]));
            let mut pods = self.store.list("Pod");
            pods.retain(|pod| pod["metadata"]["ownerReferences"] == owners && !is_terminating(pod));
            pods.sort_by_key(|pod| !is_ready(pod));
            pods.iter().skip(replicas).for_each(|pod| self.terminate_pod(pod));
            for _ in pods.len()..replicas {
                let mut pod = replica_set["spec"]["template"].clone();
                let name = format!("web-{}", self.store.changes.len());
                let metadata = json!({"name": name, "namespace": "default", "ownerReferences": owners});
                json_patch::merge(&mut pod, &json!({"metadata": metadata, "status": {"phase": "Pending"}}));
                self.store.create("Pod", pod).unwrap();
            }
        }
    }

    fn reconcile_nodes(&mut self, now: &Now) {
        let instances = self.cloud.lock_account().instances.clone();
        for (id, (instance, template)) in instances {
            if now.has_elapsed(instance.launched_at, REGISTRATION_DELAY) && self.booted_instances.insert(id.clone()) {
                self.register_node(&instance, template);
            }
            if let Ok(node) = self.store.get("Node", &id)
                && !is_ready(&node)
                && now.has_elapsed(decode(&node["metadata"]["creationTimestamp"]), NODE_READY_DELAY)
            {
                let taints = Vec::from_iter(get_taints(&node).iter().filter(|taint| taint["key"] != NOT_READY_TAINT));
                let ready = json!({"type": "Ready", "status": "True", "lastTransitionTime": now.time()});
                self.store.update(&node, json!({"spec": {"taints": taints}, "status": {"conditions": [ready]}}));
            }
        }
    }

    /// The Node is named after its instance.
    fn register_node(&mut self, instance: &Instance, template: NodeTemplate) {
        let Instance { id, instance_type, zone, .. } = instance;
        let mut node_labels = json!({
            labels::HOSTNAME: id, labels::INSTANCE_TYPE: instance_type, labels::ZONE: zone,
            labels::ARCH: template.arch, labels::OS: "linux",
        });
        json_patch::merge(&mut node_labels, &json!(template.labels));
        let mut taints = Vec::from_iter(template.taints.iter().map(|taint| json!(Taint::from(taint))));
        taints.push(json!({"key": NOT_READY_TAINT, "effect": "NoSchedule"}));
        let catalog = self.cloud.get_catalog();
        let resources = catalog.get(instance_type).unwrap().allocatable.iter();
        let allocatable =
            Value::from_iter(resources.map(|(name, amount)| (name.to_string(), format!("{}m", amount.milli()))));
        let node = json!({
            "metadata": {"name": id, "labels": node_labels},
            "spec": {"providerID": format!("aws:///{zone}/{id}"), "taints": taints},
            "status": {"allocatable": allocatable, "conditions": [{"type": "Ready", "status": "False"}]},
        });
        self.store.create("Node", node).unwrap();
    }

    fn reconcile_pods(&mut self, now: &Now) {
        for pod in self.store.list("Pod") {
            if pod["spec"]["nodeName"].is_null() {
                self.schedule_pod(&pod);
            } else if is_terminating(&pod) {
                if now.has_reached(decode(&pod["metadata"]["deletionTimestamp"])) {
                    self.store.delete(&pod);
                }
            } else if !is_ready(&pod) && now.has_elapsed(decode(&pod["status"]["startTime"]), POD_READY_DELAY) {
                let ready = json!({"type": "Ready", "status": "True", "lastTransitionTime": now.time()});
                self.store.update(&pod, json!({"status": {"phase": "Running", "conditions": [ready]}}));
            }
        }
    }

    /// Binds `pod` to the first node whose taints it tolerates and that has enough free CPU.
    fn schedule_pod(&mut self, pod: &Value) {
        let (pods, tolerations) = (self.store.list("Pod"), get_items(&pod["spec"]["tolerations"]));
        let is_tolerated =
            |taint: &Value| tolerations.iter().any(|it| it["key"] == taint["key"] && it["value"] == taint["value"]);
        let is_feasible = |node: &Value| {
            let bound_pods = pods.iter().filter(|other| other["spec"]["nodeName"] == get_name(node));
            let requests = bound_pods.map(|other| get_cpu_request(other));
            get_taints(node).iter().all(is_tolerated)
                && node["spec"]["unschedulable"] != true
                && !self.closed_nodes.contains_key(get_name(node))
                && requests.sum::<u64>() + get_cpu_request(pod)
                    <= parse_millicores(&node["status"]["allocatable"]["cpu"])
        };
        let patch = match self.store.list("Node").iter().find(|node| is_feasible(node)).map(|node| get_name(node)) {
            Some(name) => {
                json!({"spec": {"nodeName": name}, "status": {"startTime": self.store.now, "conditions": []}})
            }
            None if pod["status"]["conditions"].is_array() => return,
            None => {
                json!({"status": {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}})
            }
        };
        self.store.update(pod, patch);
    }
}
