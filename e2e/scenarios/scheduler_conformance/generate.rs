//! Random clusters and pods that cover every supported scheduling constraint.

use berth_api::labels::{self, ARCH, HOSTNAME, INSTANCE_TYPE, ZONE};
use berth_e2e::{ZONES, kubelets::build_foreign_node};
use fastrand::Rng;
use serde_json::{Value, json};

use crate::harness;

pub const REQUIRED_DURING_SCHEDULING: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const PREFERRED_DURING_SCHEDULING: &str = "preferredDuringSchedulingIgnoredDuringExecution";
const EXTENDED_RESOURCE: &str = "example.com/dongle";
pub const RANK_LABEL: &str = "example.com/rank";
pub const TEAMS: [&str; 3] = ["red", "green", "blue"];

/// Builds the objects that all seeds share.
pub fn build_fixtures() -> Vec<Value> {
    vec![
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "limited", "labels": {"kind": "limited"}}}),
        json!({
            "apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "usual", "namespace": "limited"},
            "spec": {"limits": [{"type": "Container", "defaultRequest": {"cpu": "350m", "memory": "700Mi"}}]},
        }),
        json!({
            "apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "boxed"}, "handler": "boxed",
            "overhead": {"podFixed": {"cpu": "250m", "memory": "300Mi"}},
        }),
    ]
}

pub struct Generator {
    rng: Rng,
    seed: u64,
    name_count: usize,
    /// The workloads so far, which later ones may refer to.
    apps: Vec<String>,
    nodes: Vec<String>,
}

impl Generator {
    pub fn new(seed: u64) -> Self {
        Self { rng: Rng::with_seed(seed), seed, name_count: 0, apps: Vec::new(), nodes: Vec::new() }
    }

    pub fn sample_percent(&mut self, percent: u8) -> bool {
        self.rng.u8(..100) < percent
    }

    pub fn choose<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())].clone()
    }

    pub fn generate_name(&mut self, prefix: &str) -> String {
        self.name_count += 1;
        format!("{prefix}-{}-{}", self.seed, self.name_count)
    }

    pub fn generate_settings(&mut self) -> Value {
        json!({
            "dedicatedNodes": self.sample_percent(40), "nodeArchitecture": self.choose(&["amd64", "amd64+arm64", "arm64|amd64"]),
            "placeNodeSelector": true, "allowZoneSpreadWithAffinity": true,
            "nodeLabels": {RANK_LABEL: "5"}, "nodeResources": {EXTENDED_RESOURCE: "2"},
        })
    }

    /// A few nodes, berth's and not, each with the number of volumes that it can attach.
    pub fn generate_nodes(&mut self) -> Vec<(Value, u32)> {
        (0..self.rng.usize(..5)).map(|_| (self.generate_node(), self.rng.u32(1..3))).collect()
    }

    fn generate_node(&mut self) -> Value {
        let name = self.generate_name("old");
        let mut node = build_foreign_node(&name, self.choose(&ZONES));
        self.nodes.push(name);
        let resources = json!({
            "cpu": self.choose(&["1930m", "3920m", "8"]), "memory": self.choose(&["3114Mi", "7G", "31457280Ki"]),
            "ephemeral-storage": self.choose(&["17Gi", "80Gi"]), "pods": self.choose(&["6", "12", "110"]), EXTENDED_RESOURCE: "1",
        });
        node["status"] = json!({"capacity": resources, "allocatable": resources});
        let labels = &mut node["metadata"]["labels"];
        labels[RANK_LABEL] = self.choose(&["2", "5", "9"]).into();
        labels[ARCH] = self.choose(&["amd64", "amd64", "arm64"]).into();
        if self.sample_percent(65) {
            labels[labels::TENANCY] = "shared".into();
            labels[labels::CAPACITY_TYPE] = "on-demand".into();
            labels[labels::CREATED_BY] = labels::CREATED_BY_VALUE.into();
        } else {
            labels["pool"] = "other".into();
        }
        if self.sample_percent(30) {
            let effect = self.choose(&["NoSchedule", "NoExecute", "PreferNoSchedule"]);
            node["spec"]["taints"] = json!([{"key": "team", "value": self.choose(&TEAMS), "effect": effect}]);
        }
        node["spec"]["unschedulable"] = self.sample_percent(10).into();
        node
    }

    pub fn generate_daemon_sets(&mut self) -> Vec<Value> {
        (0..self.rng.usize(..4)).map(|index| self.generate_daemon_set(index)).collect()
    }

    fn generate_daemon_set(&mut self, index: usize) -> Value {
        let mut pod = harness::build_pod(&self.generate_name("daemon"), "0", "0");
        pod["metadata"]["labels"].as_object_mut().unwrap().remove("elotl-luna");
        let spec = &mut pod["spec"];
        let amounts = json!({"cpu": self.choose(&["50m", "200m", "0.4"]), "memory": self.choose(&["64Mi", "0.5Gi"])});
        spec["containers"][0]["resources"] = json!({self.choose(&["requests", "limits"]): amounts});
        if self.sample_percent(50) {
            spec["tolerations"] = json!([{"operator": "Exists"}]);
        }
        if self.sample_percent(50) {
            spec["affinity"]["nodeAffinity"][REQUIRED_DURING_SCHEDULING]["nodeSelectorTerms"] =
                json!([self.generate_node_term()]);
        }
        if index == 0 && self.sample_percent(40) {
            spec["containers"][0]["ports"] = json!([{"containerPort": 9100, "hostPort": 9100}]);
        }
        let mut set = harness::build_deployment(pod, 0);
        set["kind"] = "DaemonSet".into();
        set["spec"].as_object_mut().unwrap().remove("replicas");
        set
    }

    /// A Deployment, and the volumes and claims that it needs.
    pub fn generate_workload(&mut self) -> (Value, Vec<Value>) {
        let app = self.generate_name("app");
        let namespace = self.choose(&["default", "default", "limited"]);
        let mut pod = harness::build_pod(&app, "0", "0");
        pod["metadata"]["labels"] = json!({"app": app, "team": self.choose(&TEAMS)});
        self.add_requests(&mut pod["spec"]);
        self.add_node_constraints(&mut pod["spec"]);
        self.add_inter_pod_constraints(&mut pod["spec"], &app);
        let volumes = if self.sample_percent(15) { self.rng.usize(1..3) } else { 0 };
        let claims: Vec<String> = (0..volumes).map(|_| self.generate_name("data")).collect();
        let zone = self.choose(&ZONES);
        let storage = claims.iter().flat_map(|claim| build_volume_and_claim(claim, namespace, zone)).collect();
        pod["spec"]["volumes"] =
            claims.iter().map(|it| json!({"name": it, "persistentVolumeClaim": {"claimName": it}})).collect();
        let replicas = if volumes > 0 { 1 } else { self.choose(&[1, 1, 2, 3, 4, 5, 7]) };
        let mut deployment = harness::build_deployment(pod, replicas);
        deployment["metadata"]["namespace"] = namespace.into();
        self.apps.push(app);
        (deployment, storage)
    }

    fn generate_container(&mut self, name: &str) -> Value {
        let cpu = self.choose(&["100m", "0.25", ".5", "750m", "1", "15e-1", "2000000u"]);
        let memory = self.choose(&["128Mi", "0.5Gi", "1G", "129e7", "2097152Ki", "3221225472000m"]);
        let resources = match self.rng.u8(..6) {
            0 => json!({}),
            1 => json!({"limits": {"cpu": cpu, "memory": memory}}),
            2 => json!({"requests": {"cpu": cpu}, "limits": {"memory": memory}}),
            _ => json!({"requests": {"cpu": cpu, "memory": memory}}),
        };
        json!({"name": name, "image": "busybox", "resources": resources})
    }

    fn add_requests(&mut self, spec: &mut Value) {
        spec["containers"] =
            (0..self.choose(&[1, 1, 1, 2])).map(|index| self.generate_container(&format!("main-{index}"))).collect();
        let mut init: Vec<_> =
            (0..self.choose(&[0, 0, 0, 1, 3])).map(|it| self.generate_container(&format!("init-{it}"))).collect();
        for sidecar in init.iter_mut().filter(|_| self.rng.bool()) {
            sidecar["restartPolicy"] = "Always".into();
        }
        spec["initContainers"] = init.into();
        if self.sample_percent(10) {
            spec["containers"] = json!([{"name": "main", "image": "busybox"}]);
            spec["initContainers"] = json!([]);
            spec["resources"] = json!({self.choose(&["requests", "limits"]): {"cpu": "1200m", "memory": "2Gi"}});
        }
        if self.sample_percent(15) {
            spec["runtimeClassName"] = "boxed".into();
        }
        let main = &mut spec["containers"][0];
        for (resource, amounts) in
            [("ephemeral-storage", ["5Gi", "12G"]), (EXTENDED_RESOURCE, ["1", "2"]), (labels::GPU, ["1", "1"])]
        {
            if self.sample_percent(8) {
                main["resources"]["limits"][resource] = self.choose(&amounts).into();
            }
        }
        if self.sample_percent(15) {
            let (port, address) =
                (self.choose(&[80, 80, 9100]), self.choose(&["", "0.0.0.0", "127.0.0.1", "127.0.0.2"]));
            let protocol = self.choose(&["TCP", "TCP", "UDP"]);
            main["ports"] = json!([{"containerPort": port, "hostPort": port, "hostIP": address, "protocol": protocol}]);
        }
    }

    fn generate_node_term(&mut self) -> Value {
        let expression = |it: &mut Self| match it.rng.u8(..8) {
            0..3 => {
                json!({"key": ZONE, "operator": it.choose(&["In", "NotIn"]), "values": [it.choose(&ZONES), it.choose(&ZONES)]})
            }
            3 => {
                json!({"key": ARCH, "operator": it.choose(&["In", "NotIn"]), "values": [it.choose(&["amd64", "arm64"])]})
            }
            4 => {
                json!({"key": RANK_LABEL, "operator": it.choose(&["Gt", "Lt"]), "values": [it.choose(&["3", "5", "7"])]})
            }
            5 => {
                json!({"key": it.choose(&["pool", labels::CREATED_BY]), "operator": it.choose(&["Exists", "DoesNotExist"])})
            }
            6 => json!({"key": INSTANCE_TYPE, "operator": "In", "values": ["m5.xlarge", "c6g.2xlarge", "c6a.large"]}),
            _ => json!({"key": INSTANCE_TYPE, "operator": "NotIn", "values": ["c6a.large", "c6a.xlarge", "c6g.large"]}),
        };
        if !self.nodes.is_empty() && self.sample_percent(10) {
            let (operator, node) = (self.choose(&["In", "NotIn"]), self.choose(&self.nodes.clone()));
            return json!({"matchFields": [{"key": "metadata.name", "operator": operator, "values": [node]}]});
        }
        json!({"matchExpressions": (0..self.choose(&[1, 1, 2])).map(|_| expression(self)).collect::<Value>()})
    }

    fn add_node_constraints(&mut self, spec: &mut Value) {
        if self.sample_percent(12) {
            let (key, value) = self.choose(&[(ZONE, ZONES[1]), (ARCH, "arm64"), (ARCH, "amd64"), ("pool", "other")]);
            spec["nodeSelector"][key] = value.into();
        }
        if self.sample_percent(30) {
            let terms = (0..self.choose(&[1, 1, 2])).map(|_| self.generate_node_term()).collect();
            spec["affinity"]["nodeAffinity"][REQUIRED_DURING_SCHEDULING]["nodeSelectorTerms"] = terms;
        }
        if self.sample_percent(10) {
            spec["affinity"]["nodeAffinity"][PREFERRED_DURING_SCHEDULING] =
                json!([{"weight": 50, "preference": self.generate_node_term()}]);
        }
        spec["tolerations"] = match self.rng.u8(..8) {
            0 => json!([{"key": "team", "operator": "Exists"}]),
            1 => json!([{"key": "team", "value": self.choose(&TEAMS)}]),
            2 => json!([{"key": "team", "operator": "Exists", "effect": self.choose(&["NoSchedule", "NoExecute"])}]),
            _ => json!([]),
        };
    }

    /// Selects the pods of `app` with a probability of `self_percent`, and otherwise those of another workload or a
    /// team.
    fn generate_selector(&mut self, app: &str, self_percent: u8) -> Value {
        if self.sample_percent(self_percent) || self.apps.is_empty() {
            json!({"matchLabels": {"app": app}})
        } else if self.sample_percent(65) {
            json!({"matchExpressions": [{"key": "app", "operator": "In", "values": [self.choose(&self.apps.clone())]}]})
        } else {
            json!({"matchLabels": {"team": self.choose(&TEAMS)}})
        }
    }

    fn generate_pod_term(&mut self, app: &str, self_percent: u8) -> Value {
        let mut term = json!({"topologyKey": self.choose(&[HOSTNAME, HOSTNAME, ZONE]), "labelSelector": self.generate_selector(app, self_percent)});
        match self.rng.u8(..10) {
            0 => term["namespaces"] = json!(["default", "limited"]),
            1 => term["namespaceSelector"] = json!({}),
            2 => term["namespaceSelector"] = json!({"matchLabels": {"kind": "limited"}}),
            3 => {
                term["labelSelector"] = json!({"matchExpressions": [{"key": "app", "operator": "Exists"}]});
                term[self.choose(&["matchLabelKeys", "mismatchLabelKeys"])] = json!(["team"]);
            }
            _ => {}
        }
        term
    }

    fn add_inter_pod_constraints(&mut self, spec: &mut Value, app: &str) {
        for (rule, percent, self_percent) in [("podAffinity", 15, 25), ("podAntiAffinity", 25, 55)] {
            if self.sample_percent(percent) {
                spec["affinity"][rule][REQUIRED_DURING_SCHEDULING] = json!([self.generate_pod_term(app, self_percent)]);
            } else if self.sample_percent(8) {
                spec["affinity"][rule][PREFERRED_DURING_SCHEDULING] =
                    json!([{"weight": 50, "podAffinityTerm": self.generate_pod_term(app, self_percent)}]);
            }
        }
        let keys: Vec<_> =
            [(ZONE, 30), (HOSTNAME, 15), (ARCH, 3)].into_iter().filter(|it| self.sample_percent(it.1)).collect();
        spec["topologySpreadConstraints"] = keys.into_iter().map(|(key, _)| self.generate_spread(key, app)).collect();
    }

    fn generate_spread(&mut self, key: &str, app: &str) -> Value {
        let is_required = self.sample_percent(85);
        let mut spread = json!({
            "topologyKey": key, "maxSkew": self.choose(&[1, 1, 2]), "labelSelector": self.generate_selector(app, 75),
            "whenUnsatisfiable": if is_required { "DoNotSchedule" } else { "ScheduleAnyway" },
        });
        for policy in ["nodeAffinityPolicy", "nodeTaintsPolicy"] {
            if self.sample_percent(30) {
                spread[policy] = self.choose(&["Honor", "Ignore"]).into();
            }
        }
        if is_required && self.sample_percent(20) {
            spread["minDomains"] = self.rng.u8(2..5).into();
        }
        if self.sample_percent(10) {
            spread["labelSelector"] = json!({"matchExpressions": [{"key": "team", "operator": "Exists"}]});
            spread["matchLabelKeys"] = json!(["app"]);
        }
        spread
    }
}

fn build_volume_and_claim(name: &str, namespace: &str, zone: &str) -> [Value; 2] {
    let in_zone = json!({"matchExpressions": [{"key": ZONE, "operator": "In", "values": [zone]}]});
    let volume = json!({
        "apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name},
        "spec": {
            "accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"},
            "claimRef": {"namespace": namespace, "name": name}, "csi": {"driver": labels::EBS_DRIVER, "volumeHandle": name},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [in_zone]}},
        },
    });
    let claim = json!({
        "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name, "namespace": namespace},
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}, "volumeName": name},
    });
    [volume, claim]
}
