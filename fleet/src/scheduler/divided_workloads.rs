//! Divides the objects that scale or protect a divided workload: autoscalers, ElasticWorkloads and disruption budgets.

use berth_api::fleet::GroupPlacement;
use berth_scheduling::Selector;
use itertools::Itertools;
use rustc_hash::FxHashMap;
use serde::Deserialize;
use serde_json::Value;

use super::{
    group_division::{DivisionRow, divide_rows},
    replica_division::divide_replicas,
};
use crate::model::{
    ClusterOverrides, ELASTIC_WORKLOAD, GroupWorkload, HORIZONTAL_POD_AUTOSCALER, HubObject, ObjectGroup, ObjectKey,
    POD_DISRUPTION_BUDGET, SCALED_OBJECT, parse_count,
};

/// The part of a divided workload that one cluster runs.
pub struct WorkloadShare<'a> {
    pub cluster: &'a str,
    /// At least 1.
    pub replicas: u32,
    /// The policy's weight of the cluster, or else `replicas`.
    weight: u32,
}

/// The divided workloads of all groups, since an autoscaler or a budget may be in another group than its workload.
#[derive(Default)]
pub struct DividedWorkloads<'a> {
    shares_by_key: FxHashMap<&'a ObjectKey, Vec<WorkloadShare<'a>>>,
    by_namespace: FxHashMap<&'a str, Vec<&'a GroupWorkload>>,
}

impl<'a> DividedWorkloads<'a> {
    pub fn insert(&mut self, group: &'a ObjectGroup, placement: &'a GroupPlacement) {
        for workload in group.workloads.iter().filter(|workload| placement.divided && workload.is_divisible()) {
            let shares = placement.targets.iter().filter_map(|target| {
                let replicas = Some(target.get_replicas(&workload.id)).filter(|count| *count > 0)?;
                let weight = match group.constraints.spread.as_ref().zip(target.domain.as_ref()) {
                    Some((spread, domain)) => {
                        spread.weights.as_ref().and_then(|it| it.get(domain).copied()).unwrap_or(1)
                    }
                    None => replicas,
                };
                Some(WorkloadShare { cluster: &target.cluster, replicas, weight })
            });
            self.shares_by_key.insert(&workload.key, shares.collect());
            self.by_namespace.entry(&workload.template.pod.pod_info.namespace).or_default().push(workload);
        }
    }

    /// Returns `None` unless the workload `key` is divided.
    pub fn get_shares(&self, key: &ObjectKey) -> Option<&[WorkloadShare<'a>]> {
        self.shares_by_key.get(key).map(Vec::as_slice)
    }

    /// Adds to `overrides` the share of `object` on `cluster`. `count_retained_replicas` returns how many replicas of
    /// a workload the cluster must still be allowed, because those that replace them are not ready yet.
    pub fn divide_object(
        &self,
        object: &HubObject,
        cluster: &str,
        overrides: &mut ClusterOverrides,
        count_retained_replicas: impl Fn(&ObjectKey) -> u32,
    ) {
        match object.key.kind.as_tuple() {
            HORIZONTAL_POD_AUTOSCALER | SCALED_OBJECT => {
                if let Some(target) = object.get_scale_target()
                    && let Some(shares) = self.get_shares(&target)
                {
                    divide_autoscaler(object, shares, cluster, count_retained_replicas(&target), overrides);
                }
            }
            ELASTIC_WORKLOAD if let Some(shares) = self.get_shares(&object.key) => {
                divide_tiers(&object.manifest["spec"], shares, cluster, overrides);
            }
            POD_DISRUPTION_BUDGET if let Some((field, budgets)) = self.divide_budget(object) => {
                if let Some((.., count)) = budgets.into_iter().find(|(name, ..)| *name == cluster) {
                    overrides.set_default(format!("spec.{field}"), count.into());
                }
            }
            _ => {}
        }
    }

    /// Returns the field of `budget` that is a count, and the pods and the part of that count on each cluster. A
    /// percentage needs no division.
    fn divide_budget(&self, budget: &HubObject) -> Option<(&'static str, Vec<BudgetShare<'a>>)> {
        let spec = &budget.manifest["spec"];
        let workloads = self.by_namespace.get(budget.key.namespace.as_deref()?)?;
        let (field, total) =
            ["minAvailable", "maxUnavailable"].into_iter().find_map(|it| Some((it, parse_count(&spec[it])?)))?;
        let selector = Selector::new(Some(&Deserialize::deserialize(&spec["selector"]).ok()?)).ok()?;
        let selected = workloads.iter().filter(|workload| selector.selects(&workload.template.pod.pod_info.labels));
        let pod_counts = selected.flat_map(|workload| {
            self.shares_by_key[&workload.key].iter().map(|share| (share.cluster, workload.count_pods(share.replicas)))
        });
        let pod_counts = pod_counts.into_grouping_map().fold(0u32, |sum, _, count| sum.saturating_add(count));
        let (clusters, pod_counts): (Vec<_>, Vec<_>) = pod_counts.into_iter().sorted().unzip();
        let counts = divide_replicas(total, &pod_counts);
        Some((field, itertools::izip!(clusters, pod_counts, counts).collect()))
    }

    /// Returns a warning if `object` is a budget that allows a disruption, but its share on some cluster does not.
    pub fn find_budget_warning(&self, object: &HubObject) -> Option<String> {
        let (field, shares) =
            self.divide_budget(Some(object).filter(|it| it.key.kind.as_tuple() == POD_DISRUPTION_BUDGET)?)?;
        let is_blocking =
            |(_, pods, count): &&BudgetShare| if field == "minAvailable" { count >= pods } else { *count == 0 };
        let blocked = shares.iter().filter(is_blocking).map(|(cluster, ..)| cluster).collect_vec();
        (!blocked.is_empty() && blocked.len() < shares.len()).then(|| {
            let clusters = blocked.iter().join(", ");
            format!("the share of {} allows no eviction on {clusters}: relax {field}, or use a percentage", object.key)
        })
    }
}

/// A cluster, its pods that a budget selects, and its part of the budget's count.
type BudgetShare<'a> = (&'a str, u32, u32);

fn divide_autoscaler(
    autoscaler: &HubObject,
    shares: &[WorkloadShare],
    cluster: &str,
    retained_count: u32,
    overrides: &mut ClusterOverrides,
) {
    let Some((min, max)) = autoscaler.get_replica_range().map(|range| range.into_inner()) else { return };
    let index = shares.iter().position(|share| share.cluster == cluster);
    // Each cluster's maximum must be at least 1, and so must its minimum unless that of the whole is zero.
    let (weights, cluster_count) = (shares.iter().map(|share| share.weight).collect_vec(), shares.len() as u32);
    let extra_mins = divide_replicas(min.saturating_sub(cluster_count), &weights);
    let extra_maxes = divide_replicas(max.saturating_sub(min.max(cluster_count)), &weights);
    let (base_count, extra_max) = index.map_or((1, 0), |index| (1 + extra_mins[index], extra_maxes[index]));
    let is_keda = autoscaler.key.kind.as_tuple() == SCALED_OBJECT;
    let suffix = if is_keda { "ReplicaCount" } else { "Replicas" };
    overrides.set_default(format!("spec.min{suffix}"), base_count.min(min).into());
    overrides.set_default(format!("spec.max{suffix}"), (base_count + extra_max).max(retained_count.min(max)).into());
    // A HorizontalPodAutoscaler leaves a workload with no replicas alone. KEDA must be told to.
    if is_keda && index.is_none() && retained_count == 0 {
        overrides.set_default("metadata.annotations['autoscaling.keda.sh/paused-replicas']".into(), "0".into());
    }
}

/// Divides the `min` and the `max` of each tier in the `spec` of an ElasticWorkload.
fn divide_tiers(spec: &Value, shares: &[WorkloadShare], cluster: &str, overrides: &mut ClusterOverrides) {
    let Some(column) = shares.iter().position(|share| share.cluster == cluster) else { return };
    let units = spec["elasticUnit"].as_array().into_iter().flatten().enumerate();
    let units = units.map(|(index, unit)| (format!("spec.elasticUnit[{index}]"), unit));
    let tiers = [("spec.sourceTarget".to_owned(), &spec["sourceTarget"])].into_iter().chain(units);
    let bounds = tiers.map(|(path, tier)| (path, parse_count(&tier["min"]), parse_count(&tier["max"]))).collect_vec();
    let totals =
        bounds.iter().flat_map(|(_, min, max)| [min.unwrap_or(0), max.unwrap_or(0).saturating_sub(min.unwrap_or(0))]);
    let rows = totals.map(|total| DivisionRow { total, current: Vec::new() }).collect_vec();
    let counts = divide_rows(&rows, &shares.iter().map(|share| share.replicas).collect_vec(), true);
    for ((path, min, max), (own_min, own_range)) in
        bounds.into_iter().zip(counts.iter().map(|row| row[column]).tuples())
    {
        for (field, count) in [("min", min.and(Some(own_min))), ("max", max.and(Some(own_min + own_range)))] {
            count.into_iter().for_each(|count| overrides.set_default(format!("{path}.{field}"), count.into()));
        }
    }
}
