//! The API server's operations on pods, and the indexes of pods.

use std::rc::Rc;

use berth_autoscaler::state::WatchEvent;
use k8s_openapi::api::core::v1 as core;
use kube::core::params::Patch;
use serde_json::Value;
use tracing::debug;

use super::{
    Cluster, NodeId, Timer, WorkloadId,
    object_store::{ApiResult, apply_patch, build_not_found},
    pod::{Identity, Pod, PodId, Prototype},
    pod_rules::{LabelKey, PodRules, PodSelector},
};
use crate::{Map, Set, history::PodRecord};

/// The pods that have not finished.
#[derive(Default)]
pub struct Pods {
    by_id: Map<PodId, Pod>,
    by_key: Map<String, PodId>,
    by_label: Map<LabelKey, Set<PodId>>,
    /// By the label that one of their required anti-affinity terms selects.
    by_anti_affinity: Map<LabelKey, Set<PodId>>,
}

impl Pods {
    pub fn get(&self, id: PodId) -> Option<&Pod> {
        self.by_id.get(&id)
    }

    pub fn find(&self, key: &str) -> ApiResult<&Pod> {
        self.by_key.get(key).and_then(|id| self.get(*id)).ok_or_else(|| build_not_found(key))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Pod> + Clone {
        self.by_id.values()
    }

    pub fn resolve<'a>(&self, ids: impl IntoIterator<Item = &'a PodId>) -> impl Iterator<Item = &Pod> {
        ids.into_iter().filter_map(|id| self.get(*id))
    }

    pub fn select<'a>(&'a self, selector: &'a PodSelector) -> impl Iterator<Item = &'a Pod> {
        self.resolve(self.by_label.get(&selector.label_key).into_iter().flatten())
            .filter(|pod| selector.selects(pod.rules()))
    }

    /// A superset of the pods whose required anti-affinity selects `rules`.
    pub fn list_possible_repellers<'a>(&'a self, rules: &'a PodRules) -> impl Iterator<Item = &'a Pod> {
        self.resolve(rules.label_keys.iter().filter_map(|key| self.by_anti_affinity.get(key)).flatten())
    }

    fn update_indexes(&mut self, id: PodId, rules: &PodRules, is_present: bool) {
        let update = |index: &mut Map<LabelKey, Set<PodId>>, key: LabelKey| {
            let ids = index.entry(key).or_default();
            _ = if is_present { ids.insert(id) } else { ids.remove(&id) };
            if ids.is_empty() {
                index.remove(&key);
            }
        };
        rules.label_keys.iter().for_each(|key| update(&mut self.by_label, *key));
        rules.anti_affinity.iter().for_each(|term| update(&mut self.by_anti_affinity, term.selector.label_key));
    }
}

impl Cluster {
    /// Creates a pod from a revision of the workload's template, unless admission rejects it.
    pub fn create_pod(&mut self, workload_id: WorkloadId, revision: u32, identity: Identity) -> Result<(), String> {
        let id = PodId(self.history.pods.len());
        let (original, prototype) = self.admit_replica(workload_id, revision, id)?;
        let claim = self.ensure_claim(workload_id, identity);
        let workload = &mut self.workloads[workload_id.0];
        let key = match identity {
            Identity::Ordinal(ordinal) => format!("{}-{ordinal}", workload.spec.key),
            _ => format!("{}-p{}", workload.spec.key, id.0),
        };
        let is_replacement = workload.unreplaced_count > 0;
        workload.unreplaced_count -= u32::from(is_replacement);
        workload.pods.insert(id);
        let pod = Pod {
            id,
            key,
            version: 0,
            workload: workload_id,
            revision,
            identity,
            behavior: workload.spec.behavior,
            claim,
            is_orphaned: false,
            is_faulty: workload.is_broken,
            node: None,
            nominated_node: None,
            is_unschedulable: false,
            creation_time: self.now,
            start_time: None,
            ready_time: None,
            deletion_time: None,
            prototype,
            original,
        };
        self.history.pods.push(PodRecord {
            prototype: pod.prototype.object.clone(),
            workload: workload.key.clone(),
            is_daemon: pod.is_daemon(),
            is_replacement,
            instance_index: None,
            creation_time: self.now,
            binding_time: None,
            start_time: None,
            eviction_time: None,
            end_time: None,
        });
        debug!(time = %self.now, pod.key, "pod created");
        let has_gate = pod.prototype.has_zone_gate();
        self.pods.update_indexes(id, pod.rules(), true);
        self.pods.by_key.insert(pod.key.clone(), id);
        self.pods.by_id.insert(id, pod);
        self.update_pod(id, |_| {});
        self.enqueue_pod(id);
        if has_gate {
            self.watch_gated_pod(id);
        }
        Ok(())
    }

    /// Writes a change of the pod, and notifies the controllers that watch it.
    pub fn update_pod(&mut self, id: PodId, change: impl FnOnce(&mut Pod)) {
        let Some(pod) = self.pods.by_id.get_mut(&id) else { return };
        let was_ready = pod.is_ready();
        change(pod);
        pod.version = self.store.allocate_version();
        let (pod, has_lost_readiness) = (&self.pods.by_id[&id], was_ready && !self.pods.by_id[&id].is_ready());
        let (workload, prototype) = (pod.workload, pod.prototype.clone());
        self.store.send(WatchEvent::Applied(self.render_pod(pod)));
        self.notify_controllers(workload, &prototype.rules, has_lost_readiness);
    }

    fn notify_controllers(&mut self, workload: WorkloadId, rules: &PodRules, has_lost_readiness: bool) {
        if has_lost_readiness {
            self.workloads[workload.0].record_loss(self.now);
        }
        self.enqueue_workload(workload);
        self.enqueue_budgets(rules);
    }

    pub fn bind_pod(&mut self, id: PodId, node_id: NodeId) {
        let (pod, node) = (&self.pods.by_id[&id], &mut self.nodes[node_id.0]);
        debug!(time = %self.now, pod.key, node.name, "pod bound");
        node.pods.insert(id);
        node.requested += &pod.rules().requests;
        let record = &mut self.history.pods[id.0];
        (record.binding_time, record.instance_index) = (Some(self.now), node.instance.map(|instance| instance.0));
        let workload = &mut self.workloads[pod.workload.0];
        workload.unbound_replacement_count = workload.unbound_replacement_count.saturating_sub(1);
        self.provision_volume(id, node_id);
        self.update_pod(id, |pod| (pod.node, pod.nominated_node, pod.is_unschedulable) = (Some(node_id), None, false));
        self.notify_kubelet(id);
    }

    pub fn patch_pod(&mut self, key: &str, patch: &Patch<Value>) -> ApiResult<PodId> {
        let pod = self.pods.find(key)?;
        let core::Pod { mut metadata, mut spec, .. } = apply_patch(&self.render_pod(pod).0, patch)?;
        (metadata.name, metadata.uid, spec.get_or_insert_default().node_name) = (None, None, None);
        let (id, old, new) =
            (pod.id, pod.prototype.clone(), Prototype::new(core::Pod { metadata, spec, status: None }));
        let is_orphaned = pod.original.get_controller_uid() != new.get_controller_uid();
        if is_orphaned && !pod.is_orphaned {
            self.workloads[pod.workload.0].record_disruption();
        }
        self.pods.update_indexes(id, &old.rules, false);
        self.pods.update_indexes(id, &new.rules, true);
        self.enqueue_budgets(&old.rules);
        self.update_pod(id, |pod| (pod.prototype, pod.is_orphaned) = (new, is_orphaned));
        self.enqueue_pod(id);
        Ok(id)
    }

    /// A bound pod remains until its kubelet has stopped it.
    pub fn delete_pod(&mut self, id: PodId) {
        let Some(pod) = self.pods.get(id).filter(|pod| !pod.is_terminating()) else { return };
        debug!(time = %self.now, pod.key, "pod deleted");
        if pod.node.is_none() {
            return self.remove_pod(id);
        }
        let now = self.now;
        self.update_pod(id, |pod| pod.deletion_time = Some(now));
        self.notify_kubelet(id);
    }

    /// Ends a pod that has finished or been deleted. The scaler's watch selects no finished pod.
    pub fn remove_pod(&mut self, id: PodId) {
        let Some(mut pod) = self.pods.by_id.remove(&id) else { return };
        self.pods.by_key.remove(&pod.key);
        self.pods.update_indexes(id, pod.rules(), false);
        self.workloads[pod.workload.0].pods.remove(&id);
        self.history.pods[id.0].end_time = Some(self.now);
        pod.version = self.store.allocate_version();
        self.store.send(WatchEvent::Deleted(self.render_pod(&pod)));
        self.notify_controllers(pod.workload, pod.rules(), pod.is_ready());
        if let Some(node) = pod.node {
            self.nodes[node.0].pods.remove(&id);
            self.nodes[node.0].requested -= &pod.rules().requests;
            self.requeue_unschedulable(|_, _| true);
        }
    }

    pub fn list_pods_on(&self, node: NodeId) -> impl Iterator<Item = &Pod> {
        self.pods.resolve(&self.nodes[node.0].pods)
    }

    pub fn list_pods_of(&self, workload: WorkloadId) -> impl Iterator<Item = &Pod> {
        self.pods.resolve(&self.workloads[workload.0].pods)
    }

    pub fn get_prototype(&self, id: PodId) -> Option<Rc<Prototype>> {
        self.pods.get(id).map(|pod| pod.prototype.clone())
    }

    fn notify_kubelet(&mut self, id: PodId) {
        self.start_timer(super::kubelet::SYNC_DELAY, Timer::Kubelet(id));
    }
}
