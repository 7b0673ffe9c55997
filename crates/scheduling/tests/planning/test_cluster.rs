//! Builders for pods and clusters, and queries on the resulting plan.

use std::{
    collections::BTreeMap,
    sync::{Arc, LazyLock},
};

use berth_api::{
    labels,
    node::{CapacityType, NodeGroup},
};
use berth_cloudprovider::catalog::{Catalog, InstanceTypeSpec};
use berth_config::Settings;
use berth_scheduling::{
    BatchCount, ClusterSnapshot, Defaults, NodeInfo, NodeState, PlannedNode, PodBatch, PodInfo, Pool, Pools, ReadyPool,
    SchedulingPlan, UnschedulableReason, classify_pod, compute_plan,
};
use k8s_openapi::api::core::v1 as core;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub const ZONES: [&str; 3] = ["us-east-1a", "us-east-1b", "us-east-1c"];
pub const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
pub const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

static INSTANCE_TYPE_SPECS: LazyLock<Vec<InstanceTypeSpec>> = LazyLock::new(InstanceTypeSpec::built_in);

pub fn from_json<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).expect("the case is well formed")
}

#[derive(Clone, Debug)]
pub struct PodBuilder(pub Value);

pub fn build_pod(app: &str, cpu: &str, memory: &str) -> PodBuilder {
    let container = json!({"name": "main", "resources": {"requests": {"cpu": cpu, "memory": memory}}});
    PodBuilder(json!({"metadata": {"labels": {"app": app}}, "spec": {"containers": [container]}}))
}

pub fn build_small_pod(app: &str) -> PodBuilder {
    build_pod(app, "200m", "128Mi")
}

pub fn build_term(app: &str, key: &str) -> Value {
    json!({"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": key})
}

pub fn build_expression(key: &str, operator: &str, values: &[&str]) -> Value {
    json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]})
}

impl PodBuilder {
    /// Sets a field of the spec, by a path with slashes.
    pub fn with_field(mut self, path: &str, value: Value) -> Self {
        *path.split('/').fold(&mut self.0["spec"], |parent, field| match field.parse::<usize>() {
            Ok(index) => &mut parent[index],
            Err(_) => &mut parent[field],
        }) = value;
        self
    }

    pub fn with_limit(mut self, resource: &str, amount: &str) -> Self {
        self.0["spec"]["containers"][0]["resources"]["limits"][resource] = json!(amount);
        self
    }

    pub fn with_instance_annotation(mut self, annotation: &str, value: &str) -> Self {
        self.0["metadata"]["annotations"][format!("node.elotl.co/instance-{annotation}")] = json!(value);
        self
    }

    pub fn with_node_affinity(self, key: &str, operator: &str, values: &[&str]) -> Self {
        self.with_field(
            &format!("affinity/nodeAffinity/{REQUIRED}/nodeSelectorTerms"),
            json!([build_expression(key, operator, values)]),
        )
    }

    pub fn with_pod_affinity(self, app: &str, key: &str) -> Self {
        self.with_field(&format!("affinity/podAffinity/{REQUIRED}"), json!([build_term(app, key)]))
    }

    pub fn with_pod_anti_affinity(self, app: &str, key: &str) -> Self {
        self.with_field(&format!("affinity/podAntiAffinity/{REQUIRED}"), json!([build_term(app, key)]))
    }

    /// Adds a hard spread of its own replicas with a skew of one, and whatever `fields` change.
    pub fn with_custom_spread(mut self, key: &str, fields: Value) -> Self {
        let mut spread = build_term(self.get_app(), key);
        (spread["maxSkew"], spread["whenUnsatisfiable"]) = (json!(1), json!("DoNotSchedule"));
        fields.as_object().into_iter().flatten().for_each(|(field, value)| spread[field] = value.clone());
        let mut all = self.0["spec"]["topologySpreadConstraints"].as_array().cloned().unwrap_or_default();
        all.push(spread);
        self.0["spec"]["topologySpreadConstraints"] = all.into();
        self
    }

    pub fn with_spread(self, key: &str) -> Self {
        self.with_custom_spread(key, json!({}))
    }

    pub fn with_port(self, port: Value) -> Self {
        self.with_field("containers/0/ports", json!([port]))
    }

    pub fn with_claim(self, claim: &str) -> Self {
        self.with_field("volumes", json!([{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]))
    }

    fn get_app(&self) -> &str {
        self.0["metadata"]["labels"]["app"].as_str().unwrap_or_default()
    }

    pub fn to_pod_info(&self, defaults: &Defaults) -> PodInfo {
        let pod: core::Pod = from_json(self.0.clone());
        let mut spec = pod.spec.unwrap_or_default();
        defaults.apply("default", &mut spec).expect("the runtime class is known");
        PodInfo::new(&pod.metadata, &spec, None).expect("the pod is valid")
    }
}

#[derive(Clone)]
pub struct TestCluster {
    pub settings: Settings,
    pub catalog: Catalog,
    pub snapshot: ClusterSnapshot,
    pub defaults: Defaults,
    pub batches: Vec<PodBatch>,
}

impl TestCluster {
    pub fn new() -> Self {
        Self::with_settings(json!({}))
    }

    pub fn with_settings(settings: Value) -> Self {
        let settings = from_json(settings);
        let catalog = Catalog::offline(&INSTANCE_TYPE_SPECS, &ZONES, &settings);
        Self {
            settings,
            catalog,
            snapshot: ClusterSnapshot::default(),
            defaults: Defaults::default(),
            batches: Vec::new(),
        }
    }

    /// A cluster that serves every pod, with NodePools of these names and specs.
    pub fn with_pools(specs: &[(&str, Value)]) -> Self {
        let build_entry = |(name, spec): &(&str, Value)| {
            let pool = Pool::new(name, &from_json(spec.clone())).expect("the pool is valid");
            (name.to_string(), Ok(ReadyPool { pool: pool.into(), catalog: None }))
        };
        let mut cluster = Self::with_settings(json!({"allPods": true}));
        cluster.snapshot.pools = Pools::new(specs.iter().map(build_entry)).into();
        cluster
    }

    pub fn with_instance_types(mut self, types: &[&str]) -> Self {
        self.catalog.types.retain(|it| types.contains(&it.name.as_str()));
        self
    }

    /// The pod as admission leaves it.
    pub fn admit(&self, pod: &PodBuilder) -> Arc<PodInfo> {
        let pod_info = pod.to_pod_info(&self.defaults);
        Arc::new(match classify_pod(&pod_info, &self.settings) {
            Ok(mutation) if self.snapshot.pools.is_empty() => mutation.apply_mutation(pod_info),
            _ => pod_info,
        })
    }

    pub fn with_pods(mut self, count: u32, pod: PodBuilder) -> Self {
        self.batches.push(PodBatch { pod_info: self.admit(&pod), count });
        self
    }

    pub fn with_daemon_set(mut self, pod: PodBuilder) -> Self {
        let template: core::Pod = from_json(pod.0);
        self.snapshot.daemon_sets.push(Arc::new(
            PodInfo::from_daemon_set(&template.metadata, &template.spec.unwrap_or_default()).expect("the pod is valid"),
        ));
        self
    }

    /// Adds a ready shared node of berth's with these pods.
    pub fn with_node(mut self, instance_type: &str, zone: usize, pods: &[PodBuilder]) -> Self {
        let mut node =
            self.build_in_flight_node(instance_type, ZONES[zone], CapacityType::OnDemand, &NodeGroup::Shared);
        node.state = NodeState::Schedulable;
        pods.iter().for_each(|pod| node.add_pod(self.admit(pod)));
        self.snapshot.nodes.push(Arc::new(node));
        self
    }

    /// Adds a node that is not berth's, with these pods.
    pub fn with_foreign_node(mut self, zone: usize, allocatable: Value, taints: Value, pods: &[PodBuilder]) -> Self {
        let metadata = json!({"name": format!("foreign-{}", self.snapshot.nodes.len()), "labels": {labels::ZONE: ZONES[zone], "pool": "other"}});
        let stored = from_json(
            json!({"metadata": metadata, "spec": {"taints": taints}, "status": {"allocatable": allocatable}}),
        );
        let mut node = NodeInfo::new(&stored, &self.catalog).expect("the node is valid");
        pods.iter().for_each(|pod| node.add_pod(Arc::new(pod.to_pod_info(&self.defaults))));
        self.snapshot.nodes.push(Arc::new(node));
        self
    }

    fn build_in_flight_node(
        &self,
        instance_type: &str,
        zone: &str,
        capacity_type: CapacityType,
        node_group: &NodeGroup,
    ) -> NodeInfo {
        let (name, instance_type) = (format!("node-{}", self.snapshot.nodes.len()), self.catalog.get(instance_type));
        NodeInfo::from_launch(
            name,
            instance_type.expect("the type is in the catalog"),
            zone,
            capacity_type,
            node_group,
            &self.catalog,
            &self.settings,
        )
    }

    pub fn schedule(&self) -> PlanResult {
        let plan = compute_plan(&self.snapshot, &self.batches, &self.catalog, &self.settings, &self.settings.limits);
        PlanResult { cluster: self.clone(), plan }
    }
}

pub struct PlanResult {
    pub cluster: TestCluster,
    pub plan: SchedulingPlan,
}

impl PlanResult {
    pub fn get_instance_type(&self, node: &PlannedNode) -> &str {
        &self.cluster.catalog.types[node.instance_type_index].name
    }

    pub fn list_instance_types(&self) -> Vec<&str> {
        let mut types: Vec<_> = self.plan.new_nodes.iter().map(|node| self.get_instance_type(node)).collect();
        types.sort_unstable();
        types
    }

    /// Counts the pods of `batch` in each zone, on existing and new nodes.
    pub fn count_pods_by_zone(&self, batch: usize) -> [u32; 3] {
        let existing = self
            .plan
            .assignments
            .iter()
            .map(|it| (self.cluster.snapshot.nodes[it.node_index].zone().unwrap_or_default(), &it.pods));
        let all = existing.chain(self.plan.new_nodes.iter().map(|node| (&*node.zone, &node.pods)));
        ZONES.map(|zone| {
            all.clone().filter(|(own, _)| *own == zone).map(|(_, pods)| count_batch_pods(pods, batch)).sum()
        })
    }

    pub fn count_on_existing_nodes(&self) -> u32 {
        self.plan.assignments.iter().flat_map(|it| &it.pods).map(|batch_count| batch_count.count).sum()
    }

    pub fn list_unschedulable(&self) -> BTreeMap<usize, (u32, UnschedulableReason)> {
        self.plan.unschedulable.iter().map(|it| (it.pods.batch_index, (it.pods.count, it.reason.clone()))).collect()
    }

    /// Asserts that exactly one batch has unschedulable pods, `count` of them, and returns the reason.
    pub fn expect_unschedulable(&self, count: u32) -> String {
        assert_eq!(self.plan.unschedulable.iter().map(|it| it.pods.count).collect::<Vec<_>>(), [count]);
        self.plan.unschedulable[0].reason.to_string()
    }

    /// Returns the cluster with the plan's nodes in flight, its pods assigned, and its unschedulable pods pending.
    pub fn apply_plan(&self) -> TestCluster {
        let mut cluster = self.cluster.clone();
        let add_pods = |node: &mut NodeInfo, pods: &[BatchCount]| {
            pods.iter().for_each(|batch_count| {
                (0..batch_count.count)
                    .for_each(|_| node.add_pod(self.cluster.batches[batch_count.batch_index].pod_info.clone()))
            });
        };
        self.plan
            .assignments
            .iter()
            .for_each(|it| add_pods(Arc::make_mut(&mut cluster.snapshot.nodes[it.node_index]), &it.pods));
        for new in &self.plan.new_nodes {
            let mut node = cluster.build_in_flight_node(
                self.get_instance_type(new),
                &new.zone,
                new.capacity_type,
                &new.node_group,
            );
            if let Some(variant) = &new.pool {
                let template = (variant.labels.clone(), variant.source.pool.taints.clone());
                let (instance_type, catalog) = (new.get_instance_type(&cluster.catalog), &cluster.catalog);
                node =
                    NodeInfo::from_template(node.name, instance_type, &new.zone, new.capacity_type, template, catalog);
            }
            add_pods(&mut node, &new.pods);
            cluster.snapshot.nodes.push(Arc::new(node));
        }
        let pending = self
            .plan
            .unschedulable
            .iter()
            .map(|it| PodBatch { count: it.pods.count, ..self.cluster.batches[it.pods.batch_index].clone() });
        TestCluster { batches: pending.collect(), ..cluster }
    }
}

pub fn count_batch_pods(pods: &[BatchCount], batch: usize) -> u32 {
    pods.iter().filter(|batch_count| batch_count.batch_index == batch).map(|batch_count| batch_count.count).sum()
}
