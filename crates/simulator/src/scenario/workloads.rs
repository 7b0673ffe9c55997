//! The workloads of a scenario, and what users do to them.

use std::time::Duration;

use berth_api::labels;
use fastrand::Rng;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::settings::ZONES;
use crate::{
    Set,
    trace::{Controller, ObjectKey, Operation, PodBehavior, Workload},
};

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";
const MAX_REPLICAS: u32 = 12;

pub struct WorkloadGenerator {
    rng: Rng,
    workloads: Vec<Workload>,
    created_count: usize,
    /// The workloads for whose pods berth can always launch a node.
    pub provisionable: Set<ObjectKey>,
}

pub fn decode<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).expect("the generator's objects are valid")
}

pub fn describe_operation(operation: &Operation) -> String {
    match operation {
        Operation::Apply(it) => {
            format!("Apply({} {:?} {} {:?} {})", it.key, it.controller, it.replicas, it.behavior, json!(it.template))
        }
        Operation::ApplyBudget(budget) => format!("ApplyBudget({})", json!(budget)),
        Operation::AddNode(node) => format!("AddNode({})", json!(node)),
        other => format!("{other:?}"),
    }
}

impl WorkloadGenerator {
    pub fn new(rng: Rng) -> Self {
        Self { rng, workloads: Vec::new(), created_count: 0, provisionable: Set::default() }
    }

    fn pick<T: Clone>(&mut self, values: &[T]) -> T {
        values[self.rng.usize(..values.len())].clone()
    }

    fn is_one_in(&mut self, count: u8) -> bool {
        self.rng.u8(..count) == 0
    }

    pub fn generate_initial(&mut self) -> Vec<Operation> {
        let mut operations =
            Vec::from_iter((0..self.pick(&[0, 0, 1, 2])).map(|index| self.generate_foreign_node(index)));
        operations.extend((0..self.rng.u8(..3)).map(|_| self.generate_daemon_set()));
        (0..self.rng.u8(2..7)).for_each(|_| operations.extend(self.generate_workload()));
        operations
    }

    pub fn generate_edit(&mut self, target: Option<&ObjectKey>) -> Vec<Operation> {
        let index = self.workloads.iter().position(|workload| Some(&workload.key) == target);
        let Some(index) = index else { return self.generate_workload() };
        let mut workload = self.workloads[index].clone();
        match self.rng.u8(..20) {
            0..4 => return self.generate_workload(),
            4 => return vec![self.generate_daemon_set()],
            5..7 => return vec![Operation::Delete(self.workloads.swap_remove(index).key)],
            7..10 => return vec![Operation::Rollout(workload.key)],
            10..15 => workload.replicas = self.rng.u32(..=workload.replicas.div_ceil(2)),
            _ => workload.replicas = self.rng.u32(workload.replicas..=MAX_REPLICAS),
        }
        self.workloads[index].replicas = workload.replicas;
        vec![Operation::Scale(workload.key, workload.replicas)]
    }

    fn generate_foreign_node(&mut self, index: usize) -> Operation {
        let name = format!("foreign-{index}");
        let node_labels = json!({labels::HOSTNAME: name, labels::ZONE: self.pick(&ZONES), labels::OS: "linux", labels::ARCH: "amd64"});
        let status = json!({"allocatable": {"cpu": "4", "memory": "16Gi", "pods": "58"}});
        Operation::AddNode(decode(json!({"metadata": {"name": name, "labels": node_labels}, "status": status})))
    }

    fn build_workload(
        &mut self,
        controller: Controller,
        replicas: u32,
        mut template: Value,
        behavior: PodBehavior,
    ) -> Workload {
        let key = ObjectKey { namespace: "default".into(), name: self.get_next_name() };
        self.created_count += 1;
        template["metadata"]["labels"]["app"] = json!(key.name);
        Workload { key, controller, replicas, template: decode(template), behavior, volume_zones: Default::default() }
    }

    fn get_next_name(&self) -> String {
        format!("app{}", self.created_count)
    }

    /// One in ten requests more than any node has.
    fn generate_daemon_set(&mut self) -> Operation {
        let cpu = if self.is_one_in(10) { "100" } else { self.pick(&["20m", "50m", "100m"]) };
        let tolerations = self.pick(&[json!([{"operator": "Exists"}]), json!([])]);
        let spec = json!({"containers": [build_container(cpu, "64Mi")], "tolerations": tolerations, "priority": self.pick(&[0, 2000])});
        Operation::Apply(
            self.build_workload(Controller::DaemonSet, 0, json!({"spec": spec}), PodBehavior::default()).into(),
        )
    }

    fn generate_controller(&mut self) -> Controller {
        match self.rng.u8(..20) {
            0..11 => {
                let strategies = [
                    json!({}),
                    json!({}),
                    json!({"type": "Recreate"}),
                    json!({"rollingUpdate": {"maxUnavailable": 0, "maxSurge": 1}}),
                    json!({"rollingUpdate": {"maxUnavailable": "50%", "maxSurge": 0}}),
                ];
                let min_ready = Duration::from_secs(self.pick(&[0, 0, 0, 20]));
                Controller::Deployment { strategy: decode(self.pick(&strategies)), min_ready }
            }
            11..14 => Controller::StatefulSet { is_parallel: self.rng.bool(), has_volume: self.rng.bool() },
            14..16 => Controller::Job { completions: self.rng.u32(1..8) },
            16..18 => Controller::Operator { has_scale_subresource: self.rng.bool() },
            18 => Controller::Workflow,
            _ => Controller::None,
        }
    }

    fn generate_workload(&mut self) -> Vec<Operation> {
        let (controller, name) = (self.generate_controller(), self.get_next_name());
        let finishes =
            matches!(controller, Controller::Job { .. }) || controller == Controller::Workflow && self.rng.bool();
        let behavior = PodBehavior {
            startup_duration: Duration::from_secs(self.pick(&[0, 5, 45])),
            run_duration: finishes.then(|| Duration::from_secs(self.rng.u64(10..900))),
            shutdown_duration: Duration::from_secs(self.pick(&[0, 3, 60])),
        };
        let container = build_container(
            self.pick(&["100m", "250m", "500m", "1", "1500m", "3"]),
            self.pick(&["256Mi", "1Gi", "3Gi"]),
        );
        let mut template = json!({
            "metadata": {"labels": {"elotl-luna": "true"}},
            "spec": {"containers": [container], "restartPolicy": if finishes { "Never" } else { "Always" }},
        });
        let has_volume = matches!(controller, Controller::StatefulSet { has_volume: true, .. });
        let (feature, is_provisionable) = match self.rng.u8(..10) {
            0..3 => (json!({}), true),
            3..6 if !has_volume => (self.generate_topology_rule(&name), true),
            3..9 => (self.generate_pod_feature(), true),
            _ => (self.generate_obstacle(), false),
        };
        json_patch::merge(&mut template, &feature);
        let replicas = self.pick(&[1, 1, 2, 3, 4, 6, 9]);
        let workload = self.build_workload(controller, replicas, template, behavior);
        self.provisionable.extend(is_provisionable.then(|| workload.key.clone()));
        self.workloads.push(workload.clone());

        let budgets = [
            json!({"maxUnavailable": 1}),
            json!({"minAvailable": 1}),
            json!({"minAvailable": "50%"}),
            json!({"maxUnavailable": 0}),
        ];
        let mut spec = self.pick(&budgets);
        spec["selector"] = json!({"matchLabels": {"app": name}});
        let budget =
            Operation::ApplyBudget(decode(json!({"metadata": {"namespace": "default", "name": name}, "spec": spec})));
        [Operation::Apply(workload.into())].into_iter().chain(self.is_one_in(5).then_some(budget)).collect()
    }

    fn generate_topology_rule(&mut self, name: &str) -> Value {
        let selector = json!({"matchLabels": {"app": name}});
        let host_term = json!({"topologyKey": labels::HOSTNAME, "labelSelector": selector});
        let spread = |key: &str, action: &str| json!({"topologySpreadConstraints": [{"maxSkew": 1, "topologyKey": key, "whenUnsatisfiable": action, "labelSelector": selector}]});
        let zone_term =
            json!({"matchExpressions": [{"key": labels::ZONE, "operator": "In", "values": [self.pick(&ZONES)]}]});
        let specs = [
            spread(labels::ZONE, "DoNotSchedule"),
            spread(labels::ZONE, "DoNotSchedule"),
            spread(labels::ZONE, "ScheduleAnyway"),
            spread(labels::HOSTNAME, "DoNotSchedule"),
            json!({"affinity": {"podAntiAffinity": {REQUIRED: [host_term]}}}),
            json!({"affinity": {"podAntiAffinity": {PREFERRED: [{"weight": 100, "podAffinityTerm": host_term}]}}}),
            json!({"affinity": {"podAffinity": {REQUIRED: [{"topologyKey": labels::ZONE, "labelSelector": selector}]}}}),
            json!({"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [zone_term]}}}}),
        ];
        json!({"spec": self.pick(&specs)})
    }

    fn generate_pod_feature(&mut self) -> Value {
        let annotate = |key: &str, value: &str| json!({"metadata": {"annotations": {key: value}}});
        let mut gpu_container = build_container("1", "2Gi");
        gpu_container["resources"]["limits"] = json!({labels::GPU: "1"});
        let mut port_container = build_container("250m", "256Mi");
        port_container["ports"] = json!([{"containerPort": 80, "hostPort": 80}]);
        self.pick(&[
            annotate("node.elotl.co/instance-offerings", "spot"),
            annotate("node.elotl.co/instance-offerings", "spot,on-demand"),
            annotate("karpenter.sh/do-not-disrupt", "true"),
            json!({"spec": {"containers": [gpu_container]}}),
            json!({"spec": {"containers": [port_container]}}),
            json!({"spec": {"volumes": [{"name": "cache", "hostPath": {"path": "/var/cache"}}]}}),
            json!({"spec": {"tolerations": [{"operator": "Exists"}]}}),
            json!({"spec": {"tolerations": [{"key": "team", "operator": "Exists"}]}}),
            json!({"spec": {"priority": 1000}}),
            json!({"spec": {"priority": -10}}),
        ])
    }

    /// A reason why berth may be unable to launch a node for a pod.
    fn generate_obstacle(&mut self) -> Value {
        let target = format!("app{}", self.rng.usize(..=self.created_count));
        let term = json!({"topologyKey": labels::HOSTNAME, "labelSelector": {"matchLabels": {"app": target}}});
        self.pick(&[
            json!({"metadata": {"labels": {"elotl-luna": null}}}),
            json!({"metadata": {"labels": {"elotl-luna": null}}}),
            json!({"metadata": {"annotations": {"node.elotl.co/instance-type-regexp": "(unclosed"}}}),
            json!({"spec": {"affinity": {"podAffinity": {REQUIRED: [term]}}}}),
            json!({"spec": {"containers": [build_container("9223372036854775807", "1Gi")]}}),
            json!({"spec": {"nodeSelector": {"example.com/team": "other"}}}),
            json!({"spec": {"schedulerName": "other"}}),
            json!({"spec": {"schedulingGates": [{"name": "example.com/queue"}]}}),
        ])
    }
}

fn build_container(cpu: &str, memory: &str) -> Value {
    json!({"name": "main", "resources": {"requests": {"cpu": cpu, "memory": memory}}})
}
