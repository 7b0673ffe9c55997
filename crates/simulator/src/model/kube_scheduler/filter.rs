//! kube-scheduler's filter plugins.

use berth_api::{labels, resources::Resources};

use crate::{
    Map, Set,
    model::{
        Cluster, NodeId, Pod,
        node::NodeView,
        node_lifecycle::{CORDON_TAINT, build_taint},
        pod::Identity,
        pod_rules::{PodRules, PodSelector, Spread},
    },
};

/// Decides which nodes of kube-scheduler's cache `pod` fits on, if it had `rules`.
pub struct Filter<'a> {
    pub(super) cluster: &'a Cluster,
    pub(super) pod: &'a Pod,
    rules: &'a PodRules,
    /// For each required spread: the pod count of each domain, and the highest count that admits the pod.
    spreads: Vec<(&'a Spread, Map<&'a str, u32>, Option<u32>)>,
    /// The topology keys and values that anti-affinity excludes.
    forbidden_domains: Vec<(&'a str, &'a str)>,
    /// For each affinity term, the domains that satisfy it. `None` for the first pod of a set that selects itself.
    required_domains: Option<Vec<Set<&'a str>>>,
}

/// Whether the node passes the filters that do not depend on other pods.
pub fn is_eligible(pod: &Pod, rules: &PodRules, id: NodeId, node: &NodeView) -> bool {
    let is_selected = match pod.identity {
        Identity::Node(target) => target == id,
        _ => rules.selects_node(node.labels()),
    };
    is_selected
        && rules.tolerates_all(node.taints())
        && (!node.is_cordoned() || rules.find_toleration(&build_taint(CORDON_TAINT, "NoSchedule")).is_some())
}

impl Cluster {
    /// The value of `key` on the node that `pod` is bound to.
    pub(super) fn get_domain(&self, pod: &Pod, key: &str) -> Option<&str> {
        self.nodes[pod.node?.0].cached.as_ref()?.labels().get(key).map(String::as_str)
    }

    /// The pods that `spread` counts in each domain that has an eligible node.
    pub(super) fn count_by_domain(&self, spread: &Spread, rules: &PodRules) -> Map<&str, u32> {
        let get_domain = |id: NodeId| {
            let node = self.nodes[id.0].cached.as_ref()?;
            let is_included = (!spread.honors_affinity || rules.selects_node(node.labels()))
                && (!spread.honors_taints || rules.tolerates_all(node.taints()));
            node.labels().get(&spread.term.topology_key).filter(|_| is_included).map(String::as_str)
        };
        let mut counts: Map<_, _> = self.scheduler.nodes.iter().filter_map(|id| Some((get_domain(*id)?, 0))).collect();
        let pods = self.pods.select(&spread.term.selector).filter(|pod| !pod.is_terminating());
        pods.filter_map(|pod| get_domain(pod.node?)).for_each(|domain| *counts.entry(domain).or_default() += 1);
        counts
    }
}

impl<'a> Filter<'a> {
    pub fn new(cluster: &'a Cluster, pod: &'a Pod, rules: &'a PodRules) -> Self {
        let spreads = rules.spreads.iter().filter(|spread| spread.is_required).map(|spread| {
            let counts = cluster.count_by_domain(spread, rules);
            let minimum = counts.values().copied().min().filter(|_| counts.len() >= spread.min_domains);
            let own_count = u32::from(spread.term.selector.selects(rules));
            (spread, counts, (minimum.unwrap_or_default() + spread.max_skew).checked_sub(own_count))
        });

        let list_domains = |selector: &'a PodSelector, key: &'a str| {
            cluster.pods.select(selector).filter_map(move |other| Some((key, cluster.get_domain(other, key)?)))
        };
        let avoided = rules.anti_affinity.iter().flat_map(|term| list_domains(&term.selector, &term.topology_key));
        let repelled = cluster.pods.list_possible_repellers(rules).flat_map(|other| {
            let terms = other.rules().anti_affinity.iter().filter(|term| term.selector.selects(rules));
            terms.filter_map(|term| Some((&*term.topology_key, cluster.get_domain(other, &term.topology_key)?)))
        });
        let mut forbidden_domains = Vec::from_iter(avoided.chain(repelled));
        forbidden_domains.sort_unstable();

        // Only a pod that matches all terms counts for any of them.
        let matches_all = |other: &PodRules| rules.affinity.iter().all(|term| term.selector.selects(other));
        let required_domains = Vec::from_iter(rules.affinity.iter().map(|term| {
            let targets = cluster.pods.select(&term.selector).filter(|other| matches_all(other.rules()));
            Set::from_iter(targets.filter_map(|other| cluster.get_domain(other, &term.topology_key)))
        }));
        let is_first = required_domains.iter().all(Set::is_empty) && matches_all(rules);
        let required_domains = (!is_first).then_some(required_domains);
        Self { cluster, pod, rules, spreads: spreads.collect(), forbidden_domains, required_domains }
    }

    pub fn accepts(&self, id: NodeId) -> bool {
        let requested = &self.cluster.nodes[id.0].requested;
        self.has_resources(id, requested) && self.satisfies_constraints(id)
    }

    /// Whether the pod fits beside `requested`, and the nominated pods of at least its priority.
    pub(super) fn has_resources(&self, id: NodeId, requested: &Resources) -> bool {
        let Some(node) = &self.cluster.nodes[id.0].cached else { return false };
        let is_reserving = |other: &&Pod| other.id != self.pod.id && other.rules().priority >= self.rules.priority;
        self.rules.requests.iter().all(|(resource, amount)| {
            let nominated = self.cluster.list_nominated_pods(id).filter(is_reserving);
            let total = nominated.fold(amount, |total, other| total + other.rules().requests.get(resource));
            total + requested.get(resource) <= node.allocatable.get(resource)
        })
    }

    /// All filters but the one for resources.
    pub fn satisfies_constraints(&self, id: NodeId) -> bool {
        let Self { cluster, pod, rules, .. } = self;
        let Some(node) = cluster.nodes[id.0].cached.as_ref().filter(|node| is_eligible(pod, rules, id, node)) else {
            return false;
        };
        let get_domain = |key: &str| node.labels().get(key).map(String::as_str);
        let satisfies_spreads = || {
            self.spreads.iter().all(|(spread, counts, max_count)| {
                let count = get_domain(&spread.term.topology_key).map(|it| counts.get(it).copied().unwrap_or_default());
                count.is_some() && count <= *max_count
            })
        };
        let satisfies_anti_affinity = || {
            self.forbidden_domains.chunk_by(|one, other| one.0 == other.0).all(|domains| {
                get_domain(domains[0].0).is_none_or(|domain| domains.binary_search(&(domains[0].0, domain)).is_err())
            })
        };
        let satisfies_affinity = || {
            rules.affinity.iter().enumerate().all(|(index, term)| {
                get_domain(&term.topology_key)
                    .is_some_and(|domain| self.required_domains.as_ref().is_none_or(|all| all[index].contains(domain)))
            })
        };
        let is_port_free = |port| cluster.list_pods_on(id).all(|other| !other.rules().host_ports.contains(port));
        let volume_zone = pod.claim.as_ref().and_then(|claim| cluster.volume_zones.get(claim));
        volume_zone.is_none_or(|zone| get_domain(labels::ZONE) == Some(zone))
            && rules.host_ports.iter().all(is_port_free)
            && satisfies_spreads()
            && satisfies_anti_affinity()
            && satisfies_affinity()
    }
}
