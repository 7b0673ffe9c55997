//! kube-scheduler's score plugins, with their default weights, as of Kubernetes 1.34.

use berth_api::{labels, resources::Resource};
use itertools::Itertools;

use crate::{
    Map, Set,
    model::{Cluster, NodeId, Pod, node::NodeView},
    trace::Controller,
};

/// The topology keys and `maxSkew` of the spreads that apply to a replicated pod that has none.
const DEFAULT_SPREADS: [(&str, u32); 2] = [(labels::HOSTNAME, 3), (labels::ZONE, 5)];

/// Ties are broken at random.
pub fn select_best_node(cluster: &Cluster, pod: &Pod, feasible: &[NodeId], rng: &mut fastrand::Rng) -> Option<NodeId> {
    if feasible.len() <= 1 {
        return feasible.first().copied();
    }
    let nodes = feasible.iter().filter_map(|id| cluster.nodes[id.0].cached.as_ref()).collect_vec();
    let mut totals =
        feasible.iter().zip(&nodes).map(|(id, node)| score_resources(cluster, pod, *id, node)).collect_vec();
    let mut add_scores = |weight: i64, scores: Vec<i64>, normalize: fn(i64, i64, i64) -> i64| {
        if let Some((min, max)) = scores.iter().copied().minmax().into_option().filter(|(min, max)| min < max) {
            totals.iter_mut().zip(scores).for_each(|(total, score)| *total += weight * normalize(score, min, max));
        }
    };
    let count_intolerable =
        |node: &&NodeView| node.taints().iter().filter(|it| pod.rules().find_toleration(it).is_none()).count() as i64;
    add_scores(3, nodes.iter().map(count_intolerable).collect(), |score, _, max| 100 - 100 * score / max);
    let sum_weights = |node: &&NodeView| pod.rules().sum_preferred_weights(node.labels()).into();
    add_scores(2, nodes.iter().map(sum_weights).collect(), |score, _, max| 100 * score / max.max(1));
    add_scores(2, score_spreads(cluster, pod, &nodes), |score, min, max| 100 * (max + min - score) / max);
    add_scores(2, score_pod_affinity(cluster, pod, &nodes), |score, min, max| 100 * (score - min) / (max - min));
    rng.choice(feasible.iter().zip(totals).max_set_by_key(|(_, total)| *total)).map(|(id, _)| *id)
}

/// NodeResourcesFit with `LeastAllocated`, plus NodeResourcesBalancedAllocation.
fn score_resources(cluster: &Cluster, pod: &Pod, id: NodeId, node: &NodeView) -> i64 {
    let [cpu, memory] = [Resource::Cpu, Resource::Memory].map(|resource| {
        let requested = cluster.nodes[id.0].requested.get(&resource) + pod.rules().requests.get(&resource);
        (u128::from(requested.milli()) * 10_000 / u128::from(node.allocatable.get(&resource).milli().max(1))) as i64
    });
    ((10_000 - cpu) / 100 + (10_000 - memory) / 100) / 2 + (10_000 - (cpu - memory).abs() / 2) / 100
}

/// PodTopologySpread, before normalization. A lower score is better.
fn score_spreads(cluster: &Cluster, pod: &Pod, nodes: &[&NodeView]) -> Vec<i64> {
    let rules = pod.rules();
    let preferred = rules.spreads.iter().filter(|spread| !spread.is_required);
    let mut spreads =
        preferred.map(|it| (&*it.term.topology_key, it.max_skew, cluster.count_by_domain(it, rules))).collect_vec();
    let controller = &cluster.workloads[pod.workload.0].spec.controller;
    if rules.spreads.is_empty() && matches!(controller, Controller::Deployment { .. } | Controller::StatefulSet { .. })
    {
        spreads.extend(DEFAULT_SPREADS.map(|(key, max_skew)| {
            let is_counted =
                |other: &&Pod| other.revision == pod.revision && !other.is_orphaned && !other.is_terminating();
            let mut counts = Map::default();
            let domains =
                cluster.list_pods_of(pod.workload).filter(is_counted).filter_map(|it| cluster.get_domain(it, key));
            domains.for_each(|domain| *counts.entry(domain).or_default() += 1);
            (key, max_skew, counts)
        }));
    }
    let mut scores = vec![0.0; nodes.len()];
    for (key, max_skew, counts) in spreads {
        let domains = nodes.iter().map(|node| node.labels().get(key).map(String::as_str)).collect_vec();
        let weight = (Set::from_iter(&domains).len() as f64 + 2.0).ln();
        for (score, domain) in scores.iter_mut().zip(domains) {
            let count = domain.and_then(|domain| counts.get(domain)).copied().unwrap_or_default();
            *score += f64::from(count) * weight + f64::from(max_skew.saturating_sub(1));
        }
    }
    scores.into_iter().map(|score| score.round() as i64).collect()
}

/// InterPodAffinity, for the pod's own preferences, before normalization.
fn score_pod_affinity(cluster: &Cluster, pod: &Pod, nodes: &[&NodeView]) -> Vec<i64> {
    let mut scores = vec![0; nodes.len()];
    for (weight, term) in &pod.rules().preferences {
        let key = &term.topology_key;
        let counts = cluster.pods.select(&term.selector).filter_map(|other| cluster.get_domain(other, key)).counts();
        for (score, node) in scores.iter_mut().zip(nodes) {
            let count = node.labels().get(key).and_then(|domain| counts.get(domain.as_str())).copied();
            *score += i64::from(*weight) * count.unwrap_or_default() as i64;
        }
    }
    scores
}
