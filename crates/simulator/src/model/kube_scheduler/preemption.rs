//! Preemption for resources. A pod does not preempt to satisfy another constraint.

use std::cmp::Reverse;

use itertools::Itertools;

use super::Filter;
use crate::model::{Cluster, NodeId, PodId};

/// Whether pods of a lower priority are still terminating on the node that the pod is nominated for.
pub fn awaits_victims(cluster: &Cluster, id: PodId) -> bool {
    cluster.pods.get(id).and_then(|pod| Some((pod, pod.nominated_node?))).is_some_and(|(pod, node)| {
        cluster.nodes[node.0].cached.is_some()
            && cluster.list_pods_on(node).any(|it| it.is_terminating() && it.rules().priority < pod.rules().priority)
    })
}

/// The node whose victims have the lowest priority and then the lowest count, with those victims.
pub fn find_victims(filter: &Filter) -> Option<(NodeId, Vec<PodId>)> {
    let (cluster, priority) = (filter.cluster, filter.pod.rules().priority);
    let policy = filter.pod.prototype.object.spec.as_ref().and_then(|spec| spec.preemption_policy.as_deref());
    if priority <= cluster.scheduler.lowest_priority
        || policy == Some("Never")
        || awaits_victims(cluster, filter.pod.id)
    {
        return None;
    }
    let select_victims = |node: NodeId| {
        let candidates = cluster.list_pods_on(node).filter(|other| other.rules().priority < priority);
        let mut victims = candidates.sorted_by_key(|other| (Reverse(other.rules().priority), other.id)).collect_vec();
        let mut requested = cluster.nodes[node.0].requested.clone();
        victims.iter().for_each(|victim| requested -= &victim.rules().requests);
        if victims.is_empty() || !filter.has_resources(node, &requested) || !filter.satisfies_constraints(node) {
            return None;
        }
        victims.retain(|victim| {
            requested += &victim.rules().requests;
            let is_reprieved = filter.has_resources(node, &requested);
            if !is_reprieved {
                requested -= &victim.rules().requests;
            }
            !is_reprieved
        });
        Some((node, victims))
    };
    let options = cluster.scheduler.nodes.iter().filter_map(|node| select_victims(*node));
    let (node, victims) =
        options.min_by_key(|(_, victims)| (victims.first().map(|it| it.rules().priority), victims.len()))?;
    Some((node, victims.iter().map(|victim| victim.id).collect()))
}
