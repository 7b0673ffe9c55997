//! Schedules a group that has spread constraints: one cluster in each topology domain.

use std::collections::BTreeMap;

use berth_api::fleet::SpreadMode;
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::{
    cycle::{CandidateCluster, SchedulingCycle},
    group_division::{DivisionRow, divide_rows},
    group_state::{ClusterAssignment, GroupState, ProposalResult, ProposedPlacement},
    index::ClusterIndex,
    result::{FilterReason, ScheduleStatus},
};
use crate::model::{ClusterSpread, GroupWorkload};

#[derive(Clone)]
struct SpreadDomain {
    weight: u32,
    candidates: Vec<CandidateCluster>,
    /// The candidate on which the group is currently placed.
    current_cluster: Option<ClusterIndex>,
}

impl SpreadDomain {
    fn new(weight: u32) -> Self {
        Self { weight, candidates: Vec::new(), current_cluster: None }
    }
}

type SpreadDomains<'a> = BTreeMap<&'a str, SpreadDomain>;

impl<'a> SchedulingCycle<'a> {
    pub fn schedule_spread(&mut self, state: &mut GroupState<'a>, spread: &'a ClusterSpread) -> ProposalResult {
        let is_divided = spread.mode == SpreadMode::Divide;
        let is_divided_evenly = is_divided && spread.weights.is_none();
        let mut domains = self.build_domains(state, spread);
        if state.is_pinned_by_volumes() {
            let occupied_count = domains.values().filter(|domain| domain.current_cluster.is_some()).count();
            if occupied_count < state.current.targets.len() {
                return Err(ScheduleStatus::HasVolumes);
            }
            // A new cluster must not take replicas from the clusters that have their volumes.
            if is_divided_evenly {
                domains.retain(|_, domain| domain.current_cluster.is_some());
            }
        }
        // While a domain that has no part of the group is unreachable, the others take its share.
        if is_divided && !state.is_pinned() && !state.group.has_volumes() {
            let is_unreachable = |candidate: &CandidateCluster| self.is_unreachable(candidate.cluster);
            let mut available = domains.clone();
            available.retain(|_, domain| {
                domain.current_cluster.is_some()
                    || domain.candidates.is_empty()
                    || !domain.candidates.iter().all(is_unreachable)
            });
            if !available.is_empty() {
                domains = available;
            }
        }
        loop {
            let (assignments, failed_domain) = self.assign_domains(state, &domains, is_divided);
            let status = match failed_domain {
                // Redistribute its replicas over the other domains.
                Some(name) if is_divided_evenly => {
                    domains.remove(name);
                    continue;
                }
                Some(_) if is_divided => return Err(ScheduleStatus::ConstraintsViolated),
                _ if assignments.is_empty() => return Err(ScheduleStatus::ConstraintsViolated),
                Some(_) => ScheduleStatus::Partial,
                None => ScheduleStatus::Placed,
            };
            return Ok(ProposedPlacement { assignments, is_divided, status });
        }
    }

    /// Returns the domains that `spread` has weights for or, without weights, those of all candidate clusters.
    fn build_domains(&mut self, state: &GroupState<'a>, spread: &'a ClusterSpread) -> SpreadDomains<'a> {
        let weights = spread.weights.iter().flatten();
        let mut domains: SpreadDomains =
            weights.map(|(name, &weight)| (name.as_str(), SpreadDomain::new(weight))).collect();
        for &candidate in self.list_candidates(state.group).iter() {
            let name = self.get_member(candidate.cluster).labels[&spread.topology_key].as_str();
            if spread.weights.is_none() || domains.contains_key(name) {
                let domain = domains.entry(name).or_insert(SpreadDomain::new(1));
                domain.candidates.push(candidate);
                if self.find_target(state, candidate.cluster).is_some() {
                    domain.current_cluster.get_or_insert(candidate.cluster);
                }
            }
        }
        domains
    }

    /// Selects a cluster in each of `domains`. Also returns the last domain that has no feasible cluster.
    fn assign_domains(
        &mut self,
        state: &mut GroupState<'a>,
        domains: &SpreadDomains<'a>,
        is_divided: bool,
    ) -> (Vec<ClusterAssignment>, Option<&'a str>) {
        let counts_by_workload = self.distribute_workloads(state, domains, is_divided);
        let mut assignments = Vec::new();
        let mut failed_domain = None;
        for (index, (&name, domain)) in domains.iter().enumerate() {
            let replica_counts = counts_by_workload.iter().map(|counts| counts[index]).collect_vec();
            if domain.candidates.is_empty() {
                state.filter_reasons.push((name.to_owned(), FilterReason::NotFound));
            }
            match self.select_cluster(state, domain.current_cluster, &domain.candidates, &replica_counts) {
                Some((cluster, outcome)) => {
                    assignments.push(ClusterAssignment { cluster, domain: Some(name.into()), replica_counts, outcome });
                }
                None => failed_domain = Some(name),
            }
        }
        (assignments, failed_domain)
    }

    /// Returns the replica count of each workload in each of `domains`. An unreachable cluster keeps its counts.
    fn distribute_workloads(&self, state: &GroupState<'a>, domains: &SpreadDomains, is_divided: bool) -> Vec<Vec<u32>> {
        let get_current = |domain: &SpreadDomain, workload: &GroupWorkload| {
            let target = domain.current_cluster.and_then(|cluster| self.find_target(state, cluster));
            target.map_or(0, |target| target.get_replicas(&workload.id))
        };
        let is_fixed =
            |domain: &&SpreadDomain| domain.current_cluster.is_some_and(|cluster| self.is_unreachable(cluster));
        let (fixed, variable): (Vec<_>, Vec<_>) = domains.values().partition(is_fixed);
        let count_fixed =
            |workload| fixed.iter().map(|domain| get_current(domain, workload)).fold(0, u32::saturating_add);
        // The pod sets of one object share its replica count.
        let workloads = &state.group.workloads;
        let divided =
            workloads.iter().filter(|it| is_divided && it.is_divisible()).unique_by(|it| &it.key).collect_vec();
        // A new domain takes its share of a fresh division, so that one without capacity is excluded in every cycle.
        let keeps_counts = state.is_pinned_by_volumes() || variable.iter().all(|it| it.current_cluster.is_some());
        let rows = divided.iter().map(|workload| DivisionRow {
            total: if variable.is_empty() { 0 } else { workload.replicas.saturating_sub(count_fixed(workload)) },
            current: variable.iter().filter(|_| keeps_counts).map(|domain| get_current(domain, workload)).collect(),
        });
        let weights = variable.iter().map(|domain| domain.weight).collect_vec();
        let mut rows = divide_rows(&rows.collect_vec(), &weights, !state.is_pinned_by_volumes());
        for (workload, counts) in divided.iter().zip(&mut rows) {
            // An autoscaler does not scale up from zero, so each domain gets a replica if the maximum allows it.
            let spare_count =
                workload.max_replicas.unwrap_or(0).saturating_sub(workload.replicas.max(count_fixed(workload)));
            counts.iter_mut().filter(|count| **count == 0).take(spare_count as usize).for_each(|count| *count = 1);
        }
        let counts_by_key: FxHashMap<_, _> = divided.iter().map(|workload| &workload.key).zip(rows).collect();
        let distribute =
            |workload: &GroupWorkload| match counts_by_key.get(&workload.key).filter(|_| workload.is_divisible()) {
                Some(counts) => {
                    let mut counts = counts.iter().copied();
                    let get_count =
                        |domain| if is_fixed(&domain) { Some(get_current(domain, workload)) } else { counts.next() };
                    domains.values().filter_map(get_count).collect()
                }
                None => vec![workload.replicas; domains.len()],
            };
        workloads.iter().map(distribute).collect()
    }
}
