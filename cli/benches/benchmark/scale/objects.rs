//! Converts a planned workload to the objects of a running cluster, with realistic sizes.

use std::collections::HashMap;

use anyhow::{Context, Result};
use berth_api::{
    labels,
    node::{CapacityType, NodeGroup},
};
use berth_cloudprovider::catalog::Catalog;
use berth_config::Settings;
use berth_e2e::manifests::apply_merge_patch;
use serde_json::{Value, json};

use super::fake_api_server::Listing;
use crate::{
    plan_validator::{Node, Plan},
    workload::{Service, Workload},
};

const NAMESPACES: usize = 100;
const CREATION_TIME: &str = "2026-01-01T00:00:00Z";
const HASH: &str = "5d9c7b6f48";

/// A workload in its namespace.
pub struct NamespacedService {
    pub service: Service,
    pub namespace: String,
    pub kind: &'static str,
}

pub fn assign_namespaces(workload: &Workload) -> Vec<NamespacedService> {
    let daemons = workload.daemons.iter().map(|daemon| (daemon, "DaemonSet"));
    let all = daemons.chain(workload.services.iter().map(|service| (service, "ReplicaSet"))).enumerate();
    all.map(|(index, (service, kind))| NamespacedService {
        service: service.clone(),
        namespace: format!("team-{}", index % NAMESPACES),
        kind,
    })
    .collect()
}

/// With every `stride`th of the plan's pods, and every DaemonSet pod.
pub fn build_listings(
    workload: &Workload,
    plan: &Plan,
    catalog: &Catalog,
    stride: usize,
) -> Result<HashMap<&'static str, Listing>> {
    let services = assign_namespaces(workload);
    let indices: HashMap<_, _> =
        services.iter().enumerate().map(|(index, it)| (it.service.name.as_str(), index)).collect();
    let mut pods = Vec::new();
    for (node, planned) in plan.nodes.iter().enumerate() {
        let workload_pods = planned.pods.iter().flat_map(|it| vec![indices[it.workload.as_str()]; it.count as usize]);
        pods.extend(
            (0..workload.daemons.len()).chain(workload_pods.step_by(stride)).map(|service_index| (service_index, node)),
        );
    }
    let templates: Vec<_> = services.iter().map(|it| it.build_running_pod().to_string()).collect();
    let count = pods.len();
    let write_pod = move |index: usize| {
        let (service_index, node) = pods[index];
        templates[service_index].replace("SERIAL", &format!("{index:012}")).replace("NODE", &format_node_name(node))
    };
    let to_listing =
        |objects: Vec<String>| (objects.len(), Box::new(move |index: usize| objects[index].clone()) as Box<_>);
    let list_kind = |kind, step, write: &dyn Fn(&NamespacedService) -> Value| -> Listing {
        to_listing(services.iter().filter(|it| it.kind == kind).step_by(step).map(|it| write(it).to_string()).collect())
    };
    let nodes =
        plan.nodes.iter().enumerate().map(|(index, planned)| Ok(build_node(index, planned, catalog)?.to_string()));
    Ok(HashMap::from([
        ("daemonsets", list_kind("DaemonSet", 1, &|it| it.build_controller("DaemonSet"))),
        ("deployments", list_kind("ReplicaSet", 1, &|it| it.build_controller("Deployment"))),
        ("replicasets", list_kind("ReplicaSet", 1, &|it| it.build_controller("ReplicaSet"))),
        ("poddisruptionbudgets", list_kind("ReplicaSet", 3, &NamespacedService::build_disruption_budget)),
        ("nodes", to_listing(nodes.collect::<Result<_>>()?)),
        ("pods", (count, Box::new(write_pod))),
    ]))
}

impl NamespacedService {
    fn format_uid(&self, kind: &str) -> String {
        format!("{:0>36}", format!("{kind}-{}", self.service.name))
    }

    fn build_metadata(&self, kind: &str, owner: Option<&str>) -> Value {
        let name = &self.service.name;
        let reference = |kind| json!([{"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": self.format_uid(kind), "controller": true}]);
        json!({
            "name": name, "namespace": self.namespace, "uid": self.format_uid(kind), "resourceVersion": "1",
            "creationTimestamp": CREATION_TIME, "ownerReferences": owner.map(reference),
        })
    }

    fn build_controller(&self, kind: &str) -> Value {
        let metadata = self.build_metadata(kind, (kind == "ReplicaSet").then_some("Deployment"));
        apply_merge_patch(
            self.service.build_manifest(kind),
            json!({"metadata": metadata, "spec": {"template": self.build_template()}}),
        )
    }

    fn build_disruption_budget(&self) -> Value {
        json!({
            "metadata": self.build_metadata("Budget", None),
            "spec": {"maxUnavailable": 1, "selector": {"matchLabels": {"app": self.service.name}}},
            "status": {"disruptionsAllowed": 1, "currentHealthy": 1, "desiredHealthy": 0, "expectedPods": 1},
        })
    }

    fn build_template(&self) -> Value {
        let name = &self.service.name;
        let mut template = self.service.build_manifest(self.kind)["spec"]["template"].take();
        let variable = |index| json!({"name": format!("SETTING_{index}"), "value": format!("value-{index}-of-{name}")});
        let probe = json!({"httpGet": {"path": "/ready", "port": 8080, "scheme": "HTTP"}, "periodSeconds": 10});
        let container_fields = json!({
            "env": (0..20).map(variable).collect::<Value>(), "readinessProbe": probe, "livenessProbe": probe,
            "ports": [{"containerPort": 8080, "protocol": "TCP"}], "image": format!("example.com/team/{name}:1.4.2"),
            "volumeMounts": [{"name": "token", "readOnly": true, "mountPath": "/var/run/secrets/kubernetes.io"}],
        });
        let sidecar = apply_merge_patch(json!({"name": "proxy"}), container_fields.clone());
        let containers = [apply_merge_patch(template["spec"]["containers"][0].take(), container_fields), sidecar];
        let labels = json!({
            "app.kubernetes.io/name": name, "app.kubernetes.io/version": "1.4.2", "team": self.namespace,
            labels::TEMPLATE_HASH: HASH,
        });
        let token = json!({"name": "token", "projected": {"sources": [{"serviceAccountToken": {"path": "token"}}]}});
        let annotations = json!({"prometheus.io/scrape": "true", "checksum/config": self.format_uid("config")});
        let metadata = json!({"labels": labels, "annotations": annotations});
        apply_merge_patch(
            template,
            json!({"metadata": metadata, "spec": {"containers": containers, "volumes": [token]}}),
        )
    }

    /// Builds an admitted pod without an owner. `SERIAL` is a placeholder for the replica's index.
    pub fn build_pod(&self) -> Value {
        let mut metadata = self.build_metadata("Pod", None);
        metadata["name"] = format!("{}-{HASH}-SERIAL", self.service.name).into();
        metadata["uid"] = "6f0c1d52-0000-4000-8000-SERIAL".into();
        metadata["labels"] = json!({labels::TENANCY: "shared", labels::QOS: "Burstable", labels::GROUP: HASH});
        let fields: Value = (0..40)
            .map(|index| (format!(r#"k:{{"name":"SETTING_{index}"}}"#), json!({".": {}, "f:name": {}, "f:value": {}})))
            .collect();
        metadata["managedFields"] = json!([{"manager": "kube-controller-manager", "fieldsV1": {"f:env": fields}}]);
        let build_toleration =
            |key| json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300});
        let tolerations = ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"].map(build_toleration);
        let spec = json!({"nodeSelector": {labels::TENANCY: "shared"}, "tolerations": tolerations});
        apply_merge_patch(
            self.build_template(),
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}),
        )
    }

    /// `NODE` is a placeholder for the node name.
    fn build_running_pod(&self) -> Value {
        let conditions = ["PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"];
        let container = |name| {
            json!({
                "name": name, "ready": true, "restartCount": 0, "image": "example.com/team/app:1.4.2",
                "imageID": format!("example.com/team/app@sha256:{:064}", 0), "containerID": format!("containerd://{:064}", 0),
                "state": {"running": {"startedAt": CREATION_TIME}},
            })
        };
        let status = json!({
            "phase": "Running", "podIP": "10.0.0.1", "conditions": conditions.map(|it| build_condition(it, "True")),
            "containerStatuses": (["main", "proxy"].map(container)),
        });
        let metadata = json!({"ownerReferences": self.build_metadata("Pod", Some(self.kind))["ownerReferences"]});
        apply_merge_patch(
            self.build_pod(),
            json!({"metadata": metadata, "spec": {"nodeName": "NODE"}, "status": status}),
        )
    }
}

fn build_condition(name: &str, status: &str) -> Value {
    json!({"type": name, "status": status, "lastTransitionTime": CREATION_TIME})
}

fn format_node_name(index: usize) -> String {
    format!("ip-10-0-{}-{}.ec2.internal", index / 250, index % 250)
}

fn build_node(index: usize, planned: &Node, catalog: &Catalog) -> Result<Value> {
    let (name, Node { instance_type, zone, .. }) = (format_node_name(index), planned);
    let allocatable = catalog.get(instance_type).context("the plan has an unknown type")?.allocatable.to_list();
    let labels = json!({
        labels::HOSTNAME: name, labels::OS: "linux", labels::ARCH: "amd64", labels::REGION: catalog.region, labels::ZONE: zone,
        labels::INSTANCE_TYPE: instance_type, "beta.kubernetes.io/os": "linux", "beta.kubernetes.io/arch": "amd64",
        "beta.kubernetes.io/instance-type": instance_type, "failure-domain.beta.kubernetes.io/region": catalog.region,
        "failure-domain.beta.kubernetes.io/zone": zone, "topology.ebs.csi.aws.com/zone": zone,
        "topology.k8s.aws/zone-id": "use1-az1", "k8s.io/cloud-provider-aws": format!("{:032}", 0),
    });
    let image =
        |index| json!({"names": [format!("example.com/team/app-{index}@sha256:{index:064}")], "sizeBytes": 50_000_000});
    let pressures = ["MemoryPressure", "DiskPressure", "PIDPressure"].map(|it| build_condition(it, "False"));
    Ok(json!({
        "metadata": {
            "name": name, "uid": format!("{index:036}"), "resourceVersion": "1", "creationTimestamp": CREATION_TIME,
            "labels": apply_merge_patch(labels, json!(Settings::default().build_node_labels(&NodeGroup::Shared, CapacityType::OnDemand))),
            "finalizers": [labels::TERMINATION_FINALIZER],
        },
        "spec": {"providerID": format!("aws:///{zone}/i-f{index:016x}")},
        "status": {
            "capacity": allocatable, "allocatable": allocatable, "images": (0..40).map(image).collect::<Value>(),
            "conditions": pressures.into_iter().chain([build_condition("Ready", "True")]).collect::<Value>(),
        },
    }))
}
