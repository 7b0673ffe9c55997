//! The cost of berth's nodes by namespace, node pool and capacity type. It is computed at each scrape, from a snapshot
//! and outside the autoscaler's lock.

use std::cmp::Reverse;

use berth_api::{labels, node::CapacityType, price::Price};
use berth_scheduling::{NodeList, allocate_node_cost};
use itertools::Itertools;
use prometheus::{
    GaugeVec, Opts, Registry,
    core::{Collector, Desc},
    proto::MetricFamily,
};
use rustc_hash::{FxHashMap, FxHashSet};

/// The most expensive namespaces and node pools keep their names, and the rest are summed under `OTHER`.
const MAX_NAMESPACES: usize = 100;
const MAX_NODE_POOLS: usize = 20;
/// Not a valid object name, so it collides with none.
const OTHER: &str = "(other)";

/// Exports the cost of the nodes that `list_nodes` returns.
pub fn register(
    registry: &Registry,
    list_nodes: impl Fn() -> NodeList + Send + Sync + 'static,
) -> prometheus::Result<()> {
    registry.register(Box::new(CostCollector { empty_gauges: CostGauges::new()?, list_nodes }))
}

struct CostCollector<F> {
    /// Only provides the descriptions. Each scrape fills gauges of its own.
    empty_gauges: CostGauges,
    list_nodes: F,
}

impl<F: Fn() -> NodeList + Send + Sync> Collector for CostCollector<F> {
    fn desc(&self) -> Vec<&Desc> {
        [self.empty_gauges.allocated.desc(), self.empty_gauges.idle.desc()].concat()
    }

    fn collect(&self) -> Vec<MetricFamily> {
        let gauges = CostGauges::new().expect("registration has built the same gauges");
        gauges.record_costs(&(self.list_nodes)());
        [gauges.allocated.collect(), gauges.idle.collect()].concat()
    }
}

struct CostGauges {
    allocated: GaugeVec,
    idle: GaugeVec,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct SeriesKey<'a> {
    /// `None` for idle capacity.
    namespace: Option<&'a str>,
    node_pool: &'a str,
    capacity_type: CapacityType,
}

impl CostGauges {
    fn new() -> prometheus::Result<Self> {
        let allocated = Opts::new("berth_namespace_hourly_cost_dollars", "What a namespace's requests cost an hour.");
        let idle = Opts::new("berth_idle_hourly_cost_dollars", "What the capacity that no pod requests costs an hour.");
        Ok(Self {
            allocated: GaugeVec::new(allocated, &["namespace", "pool", "capacity_type"])?,
            idle: GaugeVec::new(idle, &["pool", "capacity_type"])?,
        })
    }

    fn record_costs(&self, nodes: &NodeList) {
        for (key, cost) in limit_cardinality(sum_costs(nodes)) {
            let gauge = match key.namespace {
                Some(name) => self.allocated.with_label_values(&[name, key.node_pool, key.capacity_type.into()]),
                None => self.idle.with_label_values(&[key.node_pool, key.capacity_type.into()]),
            };
            gauge.set(cost.dollars());
        }
    }
}

fn sum_costs(nodes: &NodeList) -> FxHashMap<SeriesKey<'_>, Price> {
    let mut costs = FxHashMap::<_, Price>::default();
    for node in nodes.iter().filter(|node| node.usage.hourly_cost > Price::ZERO) {
        let node_pool = node.labels.get(labels::NODE_POOL).map_or("default", String::as_str);
        let capacity_type = node.get_capacity_type();
        let pods = node.pods().iter().map(|pod| (Some(pod.namespace.as_str()), &pod.requests));
        let allocation = allocate_node_cost(node.usage.hourly_cost, &node.allocatable, pods);
        for (namespace, share) in allocation.shares.into_iter().chain([(None, allocation.idle)]) {
            *costs.entry(SeriesKey { namespace, node_pool, capacity_type }).or_default() += share;
        }
    }
    costs
}

fn limit_cardinality(costs: FxHashMap<SeriesKey<'_>, Price>) -> impl IntoIterator<Item = (SeriesKey<'_>, Price)> {
    let by_namespace = costs.iter().filter_map(|(key, cost)| Some((key.namespace?, *cost)));
    let namespaces = select_most_expensive(by_namespace, MAX_NAMESPACES);
    let node_pools = select_most_expensive(costs.iter().map(|(key, cost)| (key.node_pool, *cost)), MAX_NODE_POOLS);
    let renamed = costs.into_iter().map(|(key, cost)| {
        let namespace = key.namespace.map(|name| namespaces.get(name).copied().unwrap_or(OTHER));
        (SeriesKey { namespace, node_pool: node_pools.get(key.node_pool).copied().unwrap_or(OTHER), ..key }, cost)
    });
    renamed.into_grouping_map().sum()
}

fn select_most_expensive<'a>(costs: impl Iterator<Item = (&'a str, Price)>, count: usize) -> FxHashSet<&'a str> {
    let totals = costs.into_grouping_map().sum().into_iter();
    totals.k_smallest_by_key(count, |(name, cost)| (Reverse(*cost), *name)).map(|(name, _)| name).collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use berth_cloudprovider::catalog::Catalog;
    use berth_scheduling::{NodeInfo, PodInfo};
    use k8s_openapi::api::core::v1::Pod;
    use prometheus::TextEncoder;
    use serde_json::{Value, json};

    use super::*;

    /// A node of 4 CPUs, with a pod of 1 CPU in each of `namespaces`.
    fn build_node(dollars: u64, labels: Value, namespaces: &[&str]) -> Arc<NodeInfo> {
        let node = json!({"metadata": {"labels": labels}, "status": {"allocatable": {"cpu": "4"}}});
        let mut node = NodeInfo::new(&serde_json::from_value(node).unwrap(), &Catalog::default()).unwrap();
        node.usage.hourly_cost = Price::from_dollars(dollars);
        for namespace in namespaces {
            let spec = json!({"containers": [{"name": "main", "resources": {"requests": {"cpu": "1"}}}]});
            let pod: Pod = serde_json::from_value(json!({"metadata": {"namespace": namespace}, "spec": spec})).unwrap();
            node.add_pod(PodInfo::new(&pod.metadata, &pod.spec.unwrap(), None).unwrap().into());
        }
        node.into()
    }

    fn scrape_samples(nodes: NodeList) -> Vec<String> {
        let registry = Registry::new();
        register(&registry, move || nodes.clone()).unwrap();
        let text = TextEncoder::new().encode_to_string(&registry.gather()).unwrap();
        text.lines().filter(|line| !line.starts_with('#')).map(str::to_owned).collect()
    }

    #[test]
    fn the_cost_of_each_node_is_divided_into_namespaces_and_idle_capacity() {
        let nodes = [
            build_node(4, json!({}), &["shop", "shop", "search"]),
            build_node(8, json!({labels::NODE_POOL: "batch", labels::CAPACITY_TYPE: "spot"}), &["shop"]),
            build_node(0, json!({}), &["unmanaged"]),
        ];
        let expected = [
            r#"berth_idle_hourly_cost_dollars{capacity_type="on-demand",pool="default"} 1"#,
            r#"berth_idle_hourly_cost_dollars{capacity_type="spot",pool="batch"} 6"#,
            r#"berth_namespace_hourly_cost_dollars{capacity_type="on-demand",namespace="search",pool="default"} 1"#,
            r#"berth_namespace_hourly_cost_dollars{capacity_type="on-demand",namespace="shop",pool="default"} 2"#,
            r#"berth_namespace_hourly_cost_dollars{capacity_type="spot",namespace="shop",pool="batch"} 2"#,
        ];
        assert_eq!(scrape_samples(NodeList::from_iter(nodes)), expected);
    }

    #[test]
    fn the_cheapest_namespaces_and_node_pools_are_merged_and_the_total_is_kept() {
        let build_numbered_node = |number: u64| {
            build_node(4 * number, json!({labels::NODE_POOL: format!("pool-{number}")}), &[&format!("team-{number}")])
        };
        let samples = scrape_samples((1..=1000).map(build_numbered_node).collect());
        assert_eq!(samples.len(), (MAX_NAMESPACES + 1) + (MAX_NODE_POOLS + 1));
        let has_sample = |text| samples.iter().any(|sample| sample.ends_with(text));
        assert!(has_sample(r#"namespace="team-981",pool="pool-981"} 981"#));
        assert!(has_sample(r#"namespace="team-901",pool="(other)"} 901"#));
        let values = samples.iter().map(|sample| sample.rsplit(' ').next().unwrap().parse::<u64>().unwrap());
        assert_eq!(values.sum::<u64>(), 4 * (1..=1000).sum::<u64>());
    }
}
