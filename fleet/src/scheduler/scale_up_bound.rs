//! A lower bound on what a scale-up adds to a member's usage. It is far cheaper than a simulation, and lets cluster
//! selection skip the clusters that cannot be the cheapest or would exceed a limit.

use std::array;

use berth_api::resources::Resource;
use berth_scheduling::{CPU, ResourceVector, Usage};
use rustc_hash::FxHashMap;

use super::{catalog_cache::CatalogCache, covering_cost::CoveringCost, request::ReplicaRequest};

/// CPU, memory, pods and GPUs: the dimensions that a request vector has.
const STANDARD_DIMENSIONS: usize = 4;

/// The node that a pod gets if it needs a dedicated one: the cheapest that fits it.
#[derive(Clone, Copy)]
struct DedicatedNode {
    usage: Usage,
    allocatable: ResourceVector,
    pod_count: u32,
}

/// What is known about the new nodes for one class of equivalent pods.
struct PodClassCosts {
    /// Identifies the instance types that are compatible with the class.
    options_key: u64,
    by_pod_count: CoveringCost,
    needs_dedicated_node: bool,
    /// `None` also if the instance type cannot be predicted.
    dedicated_node: Option<DedicatedNode>,
}

impl PodClassCosts {
    fn new(request: &ReplicaRequest, catalog_cache: &mut CatalogCache) -> Self {
        let (options, pod_info) = (catalog_cache.get_options(request), &request.pod.pod_info);
        let count_fitting = |allocatable: &ResourceVector| allocatable.count_fitting(&request.pod_requests);
        let is_predictable = options.needs_dedicated_node
            && !pod_info.has_topology_constraints()
            && pod_info.requests.iter().all(|(resource, _)| matches!(resource, Resource::Cpu | Resource::Memory));
        let cheapest = options.list_feasible(request).next().filter(|option| is_predictable && option.usage.gpus == 0);
        let items = options.options.iter().map(|it| (it.usage.hourly_cost, count_fitting(&it.allocatable).into()));
        Self {
            options_key: request.pod.requirements_key.rotate_left(options.needs_dedicated_node.into()),
            by_pod_count: CoveringCost::new(items),
            needs_dedicated_node: options.needs_dedicated_node,
            dedicated_node: cheapest.map(|option| DedicatedNode {
                usage: option.usage,
                allocatable: option.allocatable,
                pod_count: count_fitting(&option.allocatable),
            }),
        }
    }
}

/// One request of the group that is being bounded.
struct Demand {
    class_index: usize,
    /// The pods that need new nodes, at least.
    excess_count: u32,
    /// The dedicated nodes that it is certain to get.
    node_count: u32,
}

#[derive(Default)]
pub struct ScaleUpBound {
    classes: Vec<PodClassCosts>,
    class_indices: FxHashMap<u64, usize>,
    /// For each dimension, by the sum of the options keys of a group's requests.
    costs_by_resource: FxHashMap<u64, [CoveringCost; STANDARD_DIMENSIONS]>,
    /// Reused, to save an allocation for each cluster and group.
    demands: Vec<Demand>,
}

impl ScaleUpBound {
    /// `count_excess_pods` is the number of a request's pods that cannot use existing nodes. The types of dedicated
    /// nodes are predicted only if `allows_prediction` holds for their total usage.
    pub fn compute_usage(
        &mut self,
        requests: &[ReplicaRequest],
        catalog_cache: &mut CatalogCache,
        mut count_excess_pods: impl FnMut(&ReplicaRequest) -> u32,
        allows_prediction: impl Fn(Usage) -> bool,
    ) -> Usage {
        self.demands.clear();
        for request in requests {
            let class_index = *self.class_indices.entry(request.pod.equivalence_key).or_insert_with(|| {
                self.classes.push(PodClassCosts::new(request, catalog_cache));
                self.classes.len() - 1
            });
            self.demands.push(Demand { class_index, excess_count: count_excess_pods(request), node_count: 0 });
        }
        let mut usage = self.predict_dedicated_nodes(requests);
        if !allows_prediction(usage) {
            usage = Usage::default();
            self.demands.iter_mut().for_each(|demand| demand.node_count = 0);
        }
        usage + self.bound_other_nodes(requests, catalog_cache)
    }

    /// Sets each `node_count`. Dedicated nodes are added before shared ones, so a pod that needs one can otherwise use
    /// only the spare resources of another request's dedicated nodes.
    fn predict_dedicated_nodes(&mut self, requests: &[ReplicaRequest]) -> Usage {
        let mut usage = Usage::default();
        for (index, request) in requests.iter().enumerate() {
            let Some(node) = self.classes[self.demands[index].class_index].dedicated_node else { continue };
            let others = requests.iter().zip(&self.demands).enumerate().filter(|(other, _)| *other != index);
            let spare_counts = others.map(|(_, (other, demand))| match &self.classes[demand.class_index] {
                PodClassCosts { needs_dedicated_node: false, .. } => 0,
                PodClassCosts { dedicated_node: None, .. } => u32::MAX,
                PodClassCosts { dedicated_node: Some(node), .. } => {
                    count_spare_pods(node, other, request).saturating_mul(other.count.div_ceil(node.pod_count))
                }
            });
            let pod_count = spare_counts.fold(self.demands[index].excess_count, u32::saturating_sub);
            self.demands[index].node_count = pod_count.div_ceil(node.pod_count);
            usage = usage + node.usage * self.demands[index].node_count.into();
        }
        usage
    }

    /// The other nodes must cover each resource, and the pod count of each request, that the predicted ones do not.
    fn bound_other_nodes(&mut self, requests: &[ReplicaRequest], catalog_cache: &mut CatalogCache) -> Usage {
        let (mut required, mut predicted) = (ResourceVector::default(), ResourceVector::default());
        let (mut usage, mut options_key) = (Usage::default(), 0u64);
        for (request, demand) in requests.iter().zip(&self.demands) {
            let predicted_counts = requests.iter().zip(&self.demands).filter_map(|(owner, it)| {
                let node = self.classes[it.class_index].dedicated_node.as_ref().filter(|_| it.node_count > 0)?;
                let is_own = std::ptr::eq(owner, request);
                Some(
                    if is_own { node.pod_count } else { count_spare_pods(node, owner, request) }
                        .saturating_mul(it.node_count),
                )
            });
            let pod_count = predicted_counts.fold(demand.excess_count, u32::saturating_sub);
            let class = &mut self.classes[demand.class_index];
            usage.hourly_cost = usage.hourly_cost.max(class.by_pod_count.compute_lower_bound(pod_count.into()));
            required = required + request.pod_requests * demand.excess_count;
            predicted =
                predicted + class.dedicated_node.map(|it| it.allocatable * demand.node_count).unwrap_or_default();
            options_key = options_key.wrapping_add(class.options_key);
        }
        let uncovered = required - predicted;
        if uncovered == ResourceVector::default() {
            return usage;
        }
        let costs = self.costs_by_resource.entry(options_key).or_insert_with(|| {
            let lists = Vec::from_iter(requests.iter().map(|it| catalog_cache.get_options(it).options.clone()));
            let options = lists.iter().flat_map(|options| options.iter());
            array::from_fn(|index| {
                CoveringCost::new(options.clone().map(|it| (it.usage.hourly_cost, it.allocatable.0[index])))
            })
        });
        for (cost, amount) in costs.iter_mut().zip(uncovered.0) {
            usage.hourly_cost = usage.hourly_cost.max(cost.compute_lower_bound(amount));
        }
        Usage { nodes: 1, cpu: uncovered.0[CPU].div_ceil(1000), ..usage }
    }
}

/// Returns how many pods of `guest` fit on a `node` that was launched for a pod of `owner`, at most.
fn count_spare_pods(node: &DedicatedNode, owner: &ReplicaRequest, guest: &ReplicaRequest) -> u32 {
    let spare = node.allocatable - owner.pod_requests;
    if spare.fits(&guest.pod_requests) { spare.count_fitting(&guest.pod_requests) } else { 0 }
}
