//! The overhead of each DaemonSet on a new node.

use std::{cell::OnceCell, sync::Arc, time::Duration};

use berth_api::{quantity::Quantity, resources::Resources};
use berth_scheduling::PodInfo;
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{Pod, PodSpec},
};
use kube::core::ObjectMeta;

use super::{
    ClusterState, DryRun, Key, StatePod, Store, Watched, build_scoped_uid, get_annotation, owner::strip_namespace,
};
use crate::Now;

const GENERATION_ANNOTATION: &str = "deprecated.daemonset.template.generation";
const GENERATION_LABEL: &str = "pod-template-generation";
/// A DaemonSet that requests more enlarges new nodes only once one of its pods has been bound.
const MAX_UNPROVEN_CPU: Quantity = Quantity::from_units(4);
const MAX_UNPROVEN_MEMORY: Quantity = Quantity::from_mib(16 * 1024);

pub struct DaemonSetRecord {
    pub key: Key,
    /// As in [`Owner::uid`](super::Owner::uid).
    pub scoped_uid: Key,
    pub meta: ObjectMeta,
    pub spec: PodSpec,
    /// Of the pod template.
    pub generation: Option<String>,
    /// Of a pod of that generation.
    dry_run: Option<DryRun>,
    /// The result of [`Self::get_pod_info`], until one of its inputs changes.
    pod_info: OnceCell<Option<Arc<PodInfo>>>,
}

impl DaemonSetRecord {
    /// The DaemonSet's `metadata.uid`.
    pub fn get_object_uid(&self) -> &str {
        strip_namespace(&self.scoped_uid)
    }

    /// `None` if the DaemonSet will run no pod on a new node.
    pub fn get_pod_info(&self, state: &ClusterState) -> Option<&Arc<PodInfo>> {
        self.pod_info.get_or_init(|| self.build_pod_info(state).map(Arc::new)).as_ref()
    }

    fn build_pod_info(&self, state: &ClusterState) -> Option<PodInfo> {
        let mut spec = self.spec.clone();
        state.defaults.apply(self.meta.namespace.as_deref()?, &mut spec).ok()?;
        let mut pod_info = PodInfo::from_daemon_set(&self.meta, &spec).ok()?;
        let sample = self.get_sample(state);
        match (sample, self.dry_run.as_ref().map(|dry_run| &dry_run.result)) {
            (Some(pod), _) | (None, Some(Ok(pod))) => pod_info.requests = pod.info.requests.clone(),
            // An admission policy may distinguish berth from the DaemonSet controller, which has created pods before.
            (None, Some(Err(_))) if !state.daemon_samples.contains_key(&self.scoped_uid) => return None,
            (None, _) => {}
        }
        (sample.is_some_and(|pod| pod.is_bound) || !is_oversized(&pod_info.requests)).then_some(pod_info)
    }

    /// Whether only a dry run can determine its pods' spec. A rejected one is repeated after a node becomes active.
    pub fn needs_dry_run(&self, state: &ClusterState, now: &Now) -> bool {
        let is_outdated =
            |dry_run: &DryRun| !dry_run.is_current(Duration::MAX, now) && state.last_activation_time > dry_run.time;
        self.get_sample(state).is_none() && self.dry_run.as_ref().is_none_or(is_outdated)
    }

    fn get_sample<'a>(&self, state: &'a ClusterState) -> Option<&'a Arc<StatePod>> {
        state.daemon_samples.get(&self.scoped_uid).filter(|pod| get_generation(pod) == self.generation.as_ref())
    }
}

fn get_generation(pod: &StatePod) -> Option<&String> {
    pod.info.labels.get(GENERATION_LABEL)
}

fn is_oversized(requests: &Resources) -> bool {
    requests.cpu() > MAX_UNPROVEN_CPU || requests.memory() > MAX_UNPROVEN_MEMORY
}

impl ClusterState {
    /// Keeps one pod of each DaemonSet: of its latest template, bound if one is, and the newest of those.
    pub(super) fn record_daemon_pod(&mut self, pod: &Arc<StatePod>) {
        let Some(owner) = pod.owner.as_ref().filter(|_| pod.info.is_daemon) else { return };
        let rank =
            |pod: &StatePod| (get_generation(pod).and_then(|it| it.parse::<u64>().ok()), pod.is_bound, pod.created);
        if self.daemon_samples.get(&owner.scoped_uid).is_none_or(|sample| rank(sample) <= rank(pod)) {
            self.daemon_samples.insert(owner.scoped_uid.clone(), pod.clone());
            self.invalidate_daemon_pods();
        }
    }

    pub(super) fn invalidate_daemon_pods(&mut self) {
        self.daemon_sets.values_mut().for_each(|daemon_set| _ = daemon_set.pod_info.take());
    }

    pub fn record_daemon_dry_run(
        &mut self,
        key: &Key,
        generation: Option<String>,
        result: Result<Pod, String>,
        now: &Now,
    ) {
        let Some(daemon_set) = self.daemon_sets.get(key).filter(|daemon_set| daemon_set.generation == generation)
        else {
            return;
        };
        let dry_run = self.build_dry_run(key, result, daemon_set.dry_run.clone(), now);
        self.daemon_sets.get_mut(key).into_iter().for_each(|daemon_set| daemon_set.dry_run = Some(dry_run.clone()));
        self.invalidate_daemon_pods();
        self.revision += 1;
    }

    pub(super) fn prune_daemon_samples(&mut self) {
        let uids: crate::Set<_> = self.daemon_sets.values().map(|daemon_set| &daemon_set.scoped_uid).collect();
        self.daemon_samples.retain(|uid, _| uids.contains(uid) || self.pods_by_owner.contains_key(uid));
    }
}

impl Watched for DaemonSet {
    type Record = DaemonSetRecord;

    fn store(state: &mut ClusterState) -> &mut Store<DaemonSetRecord> {
        &mut state.daemon_sets
    }

    fn update(_: &mut ClusterState, key: &Key, old: Option<Self::Record>, new: Option<Self>) -> Option<Self::Record> {
        let DaemonSet { metadata, spec, .. } = new?;
        let generation = get_annotation(&metadata, GENERATION_ANNOTATION).map(str::to_owned);
        let uid = build_scoped_uid(metadata.namespace.as_deref(), metadata.uid.as_deref().unwrap_or_default());
        Some(DaemonSetRecord {
            key: key.clone(),
            dry_run: old
                .filter(|old| (&old.scoped_uid, &old.generation) == (&uid, &generation))
                .and_then(|old| old.dry_run),
            meta: ObjectMeta { namespace: metadata.namespace, ..spec.template.metadata.unwrap_or_default() },
            spec: spec.template.spec.unwrap_or_default(),
            scoped_uid: uid,
            generation,
            pod_info: OnceCell::new(),
        })
    }
}
