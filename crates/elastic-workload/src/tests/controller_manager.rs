//! A model of kube-controller-manager for one Deployment. Each controller acts on what it read in an earlier step.

use std::{cmp::Reverse, sync::Arc};

use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::util::intstr::IntOrString};
use kube::ResourceExt;
use serde_json::{Value, from_value, json};

use crate::{
    deployment::{PartialDeployment, PartialDeploymentSpec, PodTemplateJson},
    replica_set::PartialReplicaSet,
};

/// Pods with this image never become ready.
pub const BROKEN_IMAGE: &str = "broken";

/// The annotations that the Deployment controller sets on a ReplicaSet when it scales it.
#[derive(Clone, Copy, Default, PartialEq)]
struct ScaleAnnotations {
    /// The Deployment's `replicas`.
    desired_replicas: u32,
    /// `desired_replicas` plus `maxSurge`.
    max_replicas: u32,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct PodCounts {
    total: u32,
    ready: u32,
}

#[derive(Clone, Default, PartialEq)]
struct ReplicaSetModel {
    template: PodTemplateJson,
    replicas: u32,
    generation: i64,
    annotations: ScaleAnnotations,
    pods: PodCounts,
    status: PodCounts,
    observed_generation: i64,
    /// The `replicas` and `generation` that the ReplicaSet controller has read.
    cached_spec: (u32, i64),
}

#[derive(Clone)]
pub struct DeploymentModel {
    pub object: Arc<PartialDeployment>,
    /// The Deployment controller's cached copy of `object`.
    cached_object: Arc<PartialDeployment>,
    replica_sets: Vec<ReplicaSetModel>,
}

impl ReplicaSetModel {
    fn scale(&mut self, replicas: u32, annotations: ScaleAnnotations) {
        self.generation += i64::from(replicas != self.replicas);
        (self.replicas, self.annotations) = (replicas, annotations);
    }

    /// As in Kubernetes, the status counts the pods from before this sync.
    fn sync(&mut self) {
        let (replicas, generation) = self.cached_spec;
        (self.status, self.observed_generation) = (self.pods, generation);
        self.pods = PodCounts { total: replicas, ready: self.pods.ready.min(replicas) };
    }

    fn start_pod(&mut self) {
        if self.pods.ready < self.pods.total && Value::from(self.template.clone())["spec"]["image"] != BROKEN_IMAGE {
            self.pods.ready += 1;
        }
    }
}

impl DeploymentModel {
    pub const STEP_COUNT: u32 = 5;

    pub fn new(mut object: PartialDeployment, uid: String) -> Self {
        (object.metadata.uid, object.metadata.generation) = (Some(uid), Some(1));
        let object = Arc::new(object);
        Self { cached_object: object.clone(), object, replica_sets: Vec::new() }
    }

    pub fn edit_spec(&mut self, edit: impl FnOnce(&mut PartialDeploymentSpec)) {
        let object = Arc::make_mut(&mut self.object);
        edit(&mut object.spec);
        *object.metadata.generation.get_or_insert_default() += 1;
    }

    pub fn count_ready_pods(&self) -> u32 {
        self.replica_sets.iter().map(|set| set.pods.ready).sum()
    }

    pub fn run_step(&mut self, step_index: u32) {
        match step_index {
            0 => self.cached_object = self.object.clone(),
            1 => self.sync(),
            2 => self.replica_sets.iter_mut().for_each(|set| set.cached_spec = (set.replicas, set.generation)),
            3 => self.replica_sets.iter_mut().for_each(ReplicaSetModel::sync),
            _ => self.replica_sets.iter_mut().for_each(ReplicaSetModel::start_pod),
        }
    }

    /// Runs every step once, and returns whether anything changed.
    pub fn run_all_steps(&mut self) -> bool {
        let previous = (self.object.status.clone(), self.replica_sets.clone());
        (0..Self::STEP_COUNT).for_each(|step_index| self.run_step(step_index));
        previous.0 != self.object.status || previous.1 != self.replica_sets
    }

    fn sync(&mut self) {
        let cached = self.cached_object.clone();
        let (spec, sets) = (&cached.spec, &mut self.replica_sets);
        let (max_surge, max_unavailable) = resolve_strategy(spec);
        let annotations = ScaleAnnotations { desired_replicas: spec.replicas, max_replicas: spec.replicas + max_surge };
        if sets.iter().any(|set| set.replicas > 0 && set.annotations.desired_replicas != spec.replicas) {
            scale_proportionally(sets, annotations);
        } else {
            roll_out(sets, &spec.template, annotations, max_unavailable);
        }
        let sum = |count: &dyn Fn(&ReplicaSetModel) -> u32| Some(sets.iter().map(count).sum::<u32>() as i32);
        let status = &mut Arc::make_mut(&mut self.object).status;
        status.observed_generation = cached.metadata.generation;
        status.replicas = sum(&|set| set.status.total);
        status.available_replicas = sum(&|set| set.status.ready);
        status.updated_replicas = sum(&|set| if set.template == spec.template { set.status.total } else { 0 });
    }

    /// Lists the ReplicaSets and their ready pods, as the API server would return them.
    pub fn list_dependents(&self) -> impl Iterator<Item = (PartialReplicaSet, Vec<Pod>)> {
        let build_owners = |uid: &str| json!([{"apiVersion": "apps/v1", "kind": "", "name": "", "uid": uid}]);
        self.replica_sets.iter().enumerate().map(move |(index, set)| {
            let owner = self.object.uid().unwrap();
            let uid = format!("{owner}/{index}");
            let mut template = Value::from(set.template.clone());
            template["metadata"]["labels"]["pod-template-hash"] = json!(index.to_string());
            let object = json!({
                "metadata": {"uid": uid, "generation": set.generation, "ownerReferences": build_owners(&owner)},
                "spec": {"replicas": set.replicas, "template": template},
                "status": {"availableReplicas": set.status.ready, "observedGeneration": set.observed_generation},
            });
            let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
            let pod = json!({"metadata": {"ownerReferences": build_owners(&uid)}, "status": status});
            (from_value(object).unwrap(), vec![from_value(pod).unwrap(); set.pods.ready as usize])
        })
    }
}

/// Returns `maxSurge` and `maxUnavailable` as pod counts.
pub fn resolve_strategy(spec: &PartialDeploymentSpec) -> (u32, u32) {
    let rolling_update = spec.strategy.rolling_update.as_ref().unwrap();
    let to_hundredths = |amount: &Option<IntOrString>| match amount.as_ref().unwrap() {
        IntOrString::Int(pods) => pods.unsigned_abs() * 100,
        IntOrString::String(percent) => percent.trim_end_matches('%').parse::<u32>().unwrap() * spec.replicas,
    };
    (to_hundredths(&rolling_update.max_surge).div_ceil(100), to_hundredths(&rolling_update.max_unavailable) / 100)
}

fn scale_proportionally(sets: &mut [ReplicaSetModel], annotations: ScaleAnnotations) {
    let ScaleAnnotations { desired_replicas: replicas, max_replicas } = annotations;
    let mut active = Vec::from_iter(sets.iter_mut().filter(|set| set.replicas > 0));
    let total = if active.len() == 1 || replicas == 0 { replicas } else { max_replicas };
    // The largest ReplicaSet absorbs the rounding error.
    active.sort_by_key(|set| Reverse(set.replicas));
    let mut remaining = total;
    for (index, set) in active.into_iter().enumerate().rev() {
        let previous_total = set.annotations.max_replicas;
        // `set.replicas * total / previous_total`, rounded to the nearest integer.
        let share = (2 * set.replicas * total + previous_total) / (2 * previous_total).max(1);
        set.scale(if index == 0 { remaining } else { share.min(remaining) }, annotations);
        remaining -= set.replicas;
    }
}

fn roll_out(
    sets: &mut Vec<ReplicaSetModel>,
    template: &PodTemplateJson,
    annotations: ScaleAnnotations,
    max_unavailable: u32,
) {
    let ScaleAnnotations { desired_replicas: replicas, max_replicas } = annotations;
    if sets.iter().all(|set| set.template != *template) {
        sets.push(ReplicaSetModel { template: template.clone(), generation: 1, ..Default::default() });
    }
    let total: u32 = sets.iter().map(|set| set.replicas).sum();
    let (mut new, mut old): (Vec<_>, Vec<_>) = sets.iter_mut().partition(|set| set.template == *template);
    let new = &mut *new[0];
    let new_replicas = replicas.min(new.replicas + max_replicas.saturating_sub(total));
    if new_replicas != new.replicas {
        return new.scale(new_replicas, annotations);
    }
    let new_unavailable = new.replicas.saturating_sub(new.status.ready);
    let mut removable = total.saturating_sub(replicas.saturating_sub(max_unavailable) + new_unavailable);
    // Unavailable pods are deleted first.
    for keeps_available in [true, false] {
        for set in &mut old {
            let removed =
                removable.min(set.replicas.saturating_sub(if keeps_available { set.status.ready } else { 0 }));
            set.scale(set.replicas - removed, annotations);
            removable -= removed;
        }
    }
}
