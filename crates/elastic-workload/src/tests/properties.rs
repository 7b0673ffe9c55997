//! The controller against the model of Kubernetes, with a stale cache, under seeded sequences of edits.

use std::{collections::VecDeque, sync::Arc};

use berth_api::{elastic_workload::ElasticWorkload, labels};
use berth_config::Settings;
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::{Value, from_value, json};

use super::controller_manager::{BROKEN_IMAGE, DeploymentModel, resolve_strategy};
use crate::{
    DeploymentWrite, ObservedState, PartialDeployment, ReconcileDecision, ReplicaSetSnapshot, compute_decision,
    deployment::PodTemplateJson,
};

/// A linear congruential generator.
struct SeededRandom(u64);

impl SeededRandom {
    fn next_below(&mut self, limit: u32) -> u32 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as u32 % limit
    }

    fn choose_strategy(&mut self) -> Value {
        match self.next_below(3) {
            0 => json!({"maxSurge": 1, "maxUnavailable": 0}),
            1 => json!({"maxSurge": 1, "maxUnavailable": 1}),
            _ => json!({"maxSurge": "25%", "maxUnavailable": "25%"}),
        }
    }
}

fn build_template(image: &str) -> PodTemplateJson {
    json!({"metadata": {"labels": {"app": "shop"}}, "spec": {"image": image}}).into()
}

fn build_source(replicas: u32, strategy: &Value) -> DeploymentModel {
    let spec = json!({
        "replicas": replicas, "selector": {"matchLabels": {"app": "shop"}}, "template": build_template("working"),
        "strategy": {"rollingUpdate": strategy},
    });
    let source = from_value(json!({"metadata": {"name": "shop"}, "spec": spec})).unwrap();
    let mut source = DeploymentModel::new(source, "source".into());
    while source.run_all_steps() {}
    source
}

struct ClusterModel {
    workload: ElasticWorkload,
    /// The source comes first.
    deployments: Vec<DeploymentModel>,
    /// Successive states of the Deployments. The first is what berth's cache holds.
    history: VecDeque<Vec<Arc<PartialDeployment>>>,
    created_count: u32,
    settings: Settings,
}

impl ClusterModel {
    fn new(replicas: u32, source_max: u32, strategy: &Value) -> Self {
        let source = json!({"kind": "Deployment", "name": "shop", "max": source_max});
        let workload = json!({
            "metadata": {"name": "shop", "uid": "workload", "finalizers": [labels::RESTORE_REPLICAS_FINALIZER]},
            "spec": {"replicas": replicas, "sourceTarget": source, "elasticUnit": [{"name": "a"}]},
        });
        let mut cluster = Self {
            workload: from_value(workload).unwrap(),
            deployments: vec![build_source(replicas, strategy)],
            history: VecDeque::new(),
            created_count: 0,
            settings: Settings::default(),
        };
        cluster.converge();
        cluster
    }

    fn list_deployments(&self) -> Vec<Arc<PartialDeployment>> {
        self.deployments.iter().map(|model| model.object.clone()).collect()
    }

    fn count_ready_pods(&self) -> u32 {
        self.deployments.iter().map(DeploymentModel::count_ready_pods).sum()
    }

    /// Runs one reconciliation. Returns whether it attempted a write.
    fn reconcile(&mut self) -> bool {
        let workload = Arc::new(self.workload.clone());
        let mut observed = ObservedState::new(workload, self.history[0].clone(), Timestamp::UNIX_EPOCH);
        let mut decision = compute_decision(&observed, &self.settings);
        if decision.requires_live_read() {
            let is_cached = |live: &Arc<PartialDeployment>| observed.find_deployment(&live.name_any()).is_some();
            observed.deployments = self.list_deployments().into_iter().filter(is_cached).collect();
            let (replica_sets, pods): (_, Vec<_>) =
                self.deployments.iter().flat_map(DeploymentModel::list_dependents).unzip();
            observed.replica_sets = Some(ReplicaSetSnapshot::new(replica_sets, &pods.concat()));
            decision = compute_decision(&observed, &self.settings);
        }
        let ReconcileDecision::Apply(desired) = decision else { panic!("expected ReconcileDecision::Apply") };
        desired.list_writes().into_iter().map(|write| self.apply_write(write)).count() > 0
    }

    /// Ignores a write whose precondition fails.
    fn apply_write(&mut self, write: DeploymentWrite) -> Option<()> {
        let find_index = |current: &PartialDeployment| {
            let get_version = |deployment: &PartialDeployment| (deployment.uid(), deployment.metadata.generation);
            self.deployments.iter().position(|model| get_version(&model.object) == get_version(current))
        };
        match write {
            DeploymentWrite::Create(clone)
                if self.deployments.iter().any(|model| model.object.name_any() == clone.name_any()) => {}
            DeploymentWrite::Create(clone) => {
                self.created_count += 1;
                self.deployments.push(DeploymentModel::new(*clone, self.created_count.to_string()));
            }
            DeploymentWrite::Update { current, desired } => {
                let index = find_index(&current)?;
                self.deployments[index].edit_spec(|spec| *spec = desired.spec);
            }
            DeploymentWrite::Scale { current, replicas } => {
                let index = find_index(&current)?;
                self.deployments[index].edit_spec(|spec| spec.replicas = replicas);
            }
            DeploymentWrite::Delete(current) => drop(self.deployments.remove(find_index(&current)?)),
        }
        Some(())
    }

    fn run_random_step(&mut self, random: &mut SeededRandom) {
        match random.next_below(12) {
            0 => drop(self.reconcile()),
            1 => {
                let skipped_count = random.next_below(self.history.len() as u32);
                self.history.drain(..skipped_count as usize);
            }
            _ => {
                let index = random.next_below(self.deployments.len() as u32) as usize;
                self.deployments[index].run_step(random.next_below(DeploymentModel::STEP_COUNT));
            }
        }
        self.history.push_back(self.list_deployments());
    }

    /// Runs every controller without cache lag until nothing changes. Returns the minimum number of ready pods.
    fn converge(&mut self) -> u32 {
        let mut min_ready_count = u32::MAX;
        for _ in 0..500 {
            self.history = [self.list_deployments()].into();
            let has_written = self.reconcile();
            let changed_count = self.deployments.iter_mut().map(|model| u32::from(model.run_all_steps())).sum::<u32>();
            min_ready_count = min_ready_count.min(self.count_ready_pods());
            if !has_written && changed_count == 0 {
                return min_ready_count;
            }
        }
        panic!("the cluster does not converge");
    }

    fn set_units(&mut self, units: Value) {
        self.workload.spec.elastic_unit = from_value(units).unwrap();
    }

    fn set_image(&mut self, image: &str) {
        self.deployments[0].edit_spec(|spec| spec.template = build_template(image));
    }
}

#[test]
fn reverting_a_bound_after_any_number_of_steps_keeps_every_replica_ready() {
    for seed in 0..40 {
        let random = &mut SeededRandom(seed);
        let mut cluster = ClusterModel::new(8, 8, &random.choose_strategy());
        cluster.workload.spec.source_target.bounds.max = Some(0);
        while cluster.deployments[0].object.spec.replicas == 8 {
            cluster.run_random_step(random);
        }
        for step_index in 0..200 {
            if step_index == seed {
                cluster.workload.spec.source_target.bounds.max = Some(8);
            }
            cluster.run_random_step(random);
            assert!(cluster.count_ready_pods() >= 8, "seed {seed}");
        }
        assert!(cluster.converge() >= 8, "seed {seed}");
        assert_eq!(Vec::from_iter(cluster.deployments.iter().map(DeploymentModel::count_ready_pods)), [8, 0]);
    }
}

#[test]
fn no_sequence_of_edits_and_scales_drops_below_the_minimum_total() {
    for seed in 0..200 {
        let random = &mut SeededRandom(seed);
        let mut cluster = ClusterModel::new(6, random.next_below(8), &random.choose_strategy());
        let mut min_total = 6;
        for _ in 0..12 {
            match random.next_below(6) {
                0 => cluster.workload.spec.replicas = Some(4 + random.next_below(6)),
                1 => cluster.set_units(json!([{"name": "a", "max": random.next_below(4)}, {"name": "b"}])),
                2 => cluster.set_units(json!([{"name": "a", "min": random.next_below(4)}])),
                _ => cluster.workload.spec.source_target.bounds.max = Some(random.next_below(3) * 4),
            }
            min_total = min_total.min(cluster.workload.spec.replicas.unwrap());
            for _ in 0..random.next_below(100) {
                cluster.run_random_step(random);
                assert!(cluster.count_ready_pods() >= min_total, "seed {seed}");
            }
        }
        assert!(cluster.converge() >= min_total, "seed {seed}");
        assert_eq!(Some(cluster.count_ready_pods()), cluster.workload.spec.replicas, "seed {seed}");
    }
}

#[test]
fn a_stuck_rollout_is_as_available_as_in_a_plain_deployment_and_ends_when_the_template_works() {
    for seed in 0..200 {
        let random = &mut SeededRandom(seed);
        let (strategy, replicas) = (random.choose_strategy(), 4 + random.next_below(4));
        let mut cluster = ClusterModel::new(replicas, random.next_below(3) * 2, &strategy);
        let mut baseline = build_source(replicas, &strategy);
        cluster.set_image(BROKEN_IMAGE);
        baseline.edit_spec(|spec| spec.template = build_template(BROKEN_IMAGE));
        for round in 0..4 {
            (0..50).for_each(|_| cluster.run_random_step(random));
            cluster.converge();
            while baseline.run_all_steps() {}
            let spec = &baseline.object.spec;
            let expected = baseline.count_ready_pods().min(spec.replicas - resolve_strategy(spec).1);
            let actual = cluster.count_ready_pods();
            assert!(actual >= expected, "seed {seed}, round {round}: {actual} ready, expected {expected}");

            let replicas = 4 + random.next_below(12);
            cluster.workload.spec.replicas = Some(replicas);
            baseline.edit_spec(|spec| spec.replicas = replicas);
            match random.next_below(4) {
                0 => cluster.set_units(json!([{"name": "a", "max": 4}, {"name": "b"}])),
                1 => cluster.workload.spec.source_target.bounds.max = Some(random.next_below(3) * 2),
                _ => {}
            }
        }
        cluster.set_image("fixed");
        cluster.converge();
        assert_eq!(Some(cluster.count_ready_pods()), cluster.workload.spec.replicas, "seed {seed}");
        let has_new_image =
            |deployment: &Arc<PartialDeployment>| json!(deployment.spec.template)["spec"]["image"] == "fixed";
        assert!(
            cluster.list_deployments().iter().all(|deployment| deployment.is_rolled_out() && has_new_image(deployment)),
            "seed {seed}"
        );
    }
}
