//! What follows from the requests of a simulation's pods: the cost by namespace, the lower bound, and why a pod never ran.

use std::{cmp::Reverse, collections::BTreeMap, ops::Range, sync::Arc, time::Duration};

use berth_autoscaler::elapsed;
use berth_config::Limits;
use berth_scheduling::{
    BatchCount, ClusterSnapshot, PodBatch, PodInfo, allocate_node_cost, compute_lower_bounds, compute_unoptimized_plan,
};
use itertools::Itertools;
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::{
    ReportInput,
    timeline::{Intervals, get_hours, round_amount},
};
use crate::{
    ReplayOptions,
    history::{InstanceRecord, PodRecord},
    trace::{Controller, Operation, Trace},
};

/// The mean pod counts of an interval are multiplied by this and rounded down. The bound is linear in them.
const COUNT_SCALE: f64 = 1000.0;
/// A pod that has no node this long after two nodes could have booted in turn counts as unscheduled.
const SCHEDULING_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug, Serialize)]
pub struct NamespaceCost {
    pub namespace: String,
    pub dollars: f64,
}

#[derive(Debug, Serialize)]
pub struct UnscheduledPods {
    pub namespace: String,
    pub workload: String,
    pub count: u32,
    pub reason: String,
    pub fix: String,
}

/// The pods of a history, with equivalent ones in one batch.
pub struct PodBatches<'a> {
    input: &'a ReportInput<'a>,
    /// Has only DaemonSets and pools.
    snapshot: ClusterSnapshot,
    batches: Vec<PodBatch>,
    /// Each pod with the index of its batch.
    pods: Vec<(&'a PodRecord, usize)>,
}

impl<'a> PodBatches<'a> {
    pub fn new(input: &'a ReportInput<'a>) -> Self {
        let (mut batches, mut by_prototype, mut by_info) = (Vec::new(), FxHashMap::default(), FxHashMap::default());
        let pods = input.history.pods.iter().filter_map(|pod| {
            let index = by_prototype.entry(Arc::as_ptr(&pod.prototype)).or_insert_with(|| {
                let mut info = PodInfo::new(&pod.prototype.metadata, pod.prototype.spec.as_ref()?, None).ok()?;
                // The snapshot has no volumes.
                info.claims.clear();
                Some(*by_info.entry(Arc::new(info)).or_insert_with_key(|info| {
                    batches.push(PodBatch { pod_info: info.clone(), count: 1 });
                    batches.len() - 1
                }))
            });
            Some((pod, (*index)?))
        });
        let pods = pods.collect();
        let snapshot = ClusterSnapshot {
            daemon_sets: list_permanent_daemon_sets(input.trace),
            pools: input.options.node_pools.resolve().into(),
            ..Default::default()
        };
        Self { input, snapshot, batches, pods }
    }

    /// The instance of `pod`, and the part of the window in which the pod held resources on it.
    fn get_residence(&self, pod: &PodRecord, intervals: &Intervals) -> Option<(&'a InstanceRecord, Range<Duration>)> {
        let instance = &self.input.history.instances[pod.instance_index?];
        let end_time = pod.end_time.into_iter().chain(instance.termination_time).min();
        Some((instance, intervals.clip(pod.binding_time?, end_time))).filter(|(_, offsets)| !offsets.is_empty())
    }

    /// The most expensive first.
    pub fn list_namespace_costs(&self, intervals: &Intervals) -> Vec<NamespaceCost> {
        let mut costs = BTreeMap::<&str, f64>::new();
        for &(pod, batch_index) in &self.pods {
            let Some((instance, offsets)) = self.get_residence(pod, intervals) else { continue };
            let PodInfo { namespace, requests, .. } = &*self.batches[batch_index].pod_info;
            for (namespace, share) in
                allocate_node_cost(instance.price, &instance.allocatable, [(namespace, requests)]).shares
            {
                *costs.entry(namespace).or_default() += share.dollars() * get_hours(&offsets);
            }
        }
        let costs = costs
            .into_iter()
            .map(|(name, dollars)| NamespaceCost { namespace: name.into(), dollars: round_amount(dollars) });
        costs.sorted_by(|a, b| b.dollars.total_cmp(&a.dollars)).collect()
    }

    /// The bound for the mean set of bound pods in each interval. It is convex, so it also bounds the mean cost.
    pub fn compute_hourly_lower_bounds(&self, intervals: &Intervals) -> Vec<f64> {
        let mut mean_counts = vec![FxHashMap::<usize, f64>::default(); intervals.count()];
        for &(pod, batch_index) in self.pods.iter().filter(|(pod, _)| !pod.is_daemon) {
            let Some((_, offsets)) = self.get_residence(pod, intervals) else { continue };
            for (index, fraction) in intervals.list_overlaps(offsets) {
                *mean_counts[index].entry(batch_index).or_default() += fraction;
            }
        }
        let scale_count =
            |(batch_index, count): (usize, f64)| BatchCount { batch_index, count: (count * COUNT_SCALE) as u32 };
        let pod_sets =
            mean_counts.into_iter().map(|counts| counts.into_iter().map(scale_count).collect()).collect_vec();
        let ReplayOptions { catalog, settings, .. } = self.input.options;
        let bounds = compute_lower_bounds(&self.snapshot, &self.batches, &pod_sets, catalog, settings);
        bounds.into_iter().map(|bound| round_amount(bound.dollars() / COUNT_SCALE)).collect()
    }

    /// The workloads with pods that waited in vain for a node, those with the most first.
    pub fn list_unscheduled(&self) -> Vec<UnscheduledPods> {
        let (history, ReplayOptions { catalog, settings, boot_duration, .. }) =
            (self.input.history, self.input.options);
        let is_unscheduled = |pod: &PodRecord| {
            let wait = elapsed(pod.creation_time, pod.end_time.unwrap_or(history.window.end));
            !pod.is_daemon && pod.binding_time.is_none() && wait >= SCHEDULING_TIMEOUT + *boot_duration * 2
        };
        let mut workloads = BTreeMap::new();
        for &(pod, batch_index) in self.pods.iter().filter(|(pod, _)| is_unscheduled(pod)) {
            workloads.entry(&*pod.workload).or_insert((batch_index, 0)).1 += 1;
        }
        let batch_indices = workloads.values().map(|(batch_index, _)| *batch_index).sorted().dedup().collect_vec();
        let batches = batch_indices.iter().map(|index| self.batches[*index].clone()).collect_vec();
        let plan = compute_unoptimized_plan(&self.snapshot, &batches, catalog, settings, &Limits::default());
        let reasons =
            FxHashMap::from_iter(plan.unschedulable.iter().map(|it| (batch_indices[it.pods.batch_index], &it.reason)));
        let entries = workloads.into_iter().map(|(key, (batch_index, count))| {
            let (reason, fix) = match reasons.get(&batch_index) {
                Some(reason) => (reason.to_string(), reason.get_remediation()),
                None => (
                    "a node for one such pod exists, so a limit, a volume or other pods kept it pending".into(),
                    "raise the limits, of which limits.hourlyCost applies by default, or check its rules".into(),
                ),
            };
            UnscheduledPods { namespace: key.namespace.clone(), workload: key.name.clone(), count, reason, fix }
        });
        entries.sorted_by_key(|entry| Reverse(entry.count)).collect()
    }
}

/// The DaemonSets that every node has had to run: those that are created at the start and never changed.
fn list_permanent_daemon_sets(trace: &Trace) -> Vec<Arc<PodInfo>> {
    let mut templates = BTreeMap::new();
    for step in &trace.steps {
        match &step.operation {
            Operation::Apply(set) if set.controller == Controller::DaemonSet && step.offset.is_zero() => {
                templates.insert(&set.key, &set.template)
            }
            Operation::Apply(workload) => templates.remove(&workload.key),
            Operation::Delete(key) => templates.remove(key),
            _ => None,
        };
    }
    let pods = templates.into_values().filter_map(|template| {
        PodInfo::from_daemon_set(&template.metadata.clone().unwrap_or_default(), template.spec.as_ref()?).ok()
    });
    pods.map(Arc::new).collect()
}
