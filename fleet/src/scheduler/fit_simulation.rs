//! Runs the node scheduler on a copy of a member's snapshot.

use std::{
    borrow::Cow,
    sync::{Arc, LazyLock},
};

use berth_api::price::Price;
use berth_cloudprovider::{catalog::Catalog, published_catalog::PublishedCatalog};
use berth_config::Limits;
use berth_scheduling::{
    ClusterSnapshot, NodeInfo, PodBatch, Pools, SchedulingPlan, UnschedulablePods, Usage, compute_unoptimized_plan,
    is_marked, prefers_pools, simulate_admission, simulate_pool_admission,
};
use itertools::Itertools;

use super::{request::ReplicaRequest, result::FilterReason};

/// The default settings and no instance types, for a member without an autoscaler.
static EMPTY_CATALOG: LazyLock<PublishedCatalog> = LazyLock::new(PublishedCatalog::default);

pub struct SimulatedBatch {
    pub pod_batch: PodBatch,
    /// Whether the member's autoscaler would launch nodes for these pods.
    pub is_opted_in: bool,
}

impl SimulatedBatch {
    /// Returns the pods of `request` as the member's webhook would mutate them.
    pub fn new(request: &ReplicaRequest, published_catalog: Option<&PublishedCatalog>, pools: &Pools) -> Self {
        let pod_info = &request.pod.pod_info;
        let is_opted_in = request.is_opted_in(published_catalog);
        let settings = published_catalog.filter(|_| is_opted_in).map(|published| &published.settings);
        let pod_info = match settings.filter(|settings| is_marked(&request.pod.metadata, settings)) {
            Some(settings) if prefers_pools(pod_info, pools, settings) => {
                simulate_pool_admission(pod_info.clone(), settings)
            }
            Some(settings) => simulate_admission(pod_info.clone(), None, settings),
            None => pod_info.clone(),
        };
        Self { pod_batch: PodBatch { pod_info, count: request.count }, is_opted_in }
    }
}

pub struct FitSimulation<'a> {
    base: &'a ClusterSnapshot,
    published_catalog: Option<&'a PublishedCatalog>,
    /// A subset of the nodes of `base`, followed by the new nodes.
    pub snapshot: ClusterSnapshot,
    /// The index in `base` of each node of that subset.
    base_indices: Vec<usize>,
    /// What the other nodes of `base` count against the limits.
    excluded_usage: Usage,
}

impl<'a> FitSimulation<'a> {
    pub fn from_all_nodes(base: &'a ClusterSnapshot, published_catalog: Option<&'a PublishedCatalog>) -> Self {
        let base_indices = (0..base.nodes.len()).collect();
        Self { base, published_catalog, snapshot: base.clone(), base_indices, excluded_usage: Usage::default() }
    }

    /// Uses only the nodes at `base_indices`. `total_usage` is the usage of all the nodes of `base`.
    pub fn from_node_subset(
        base: &'a ClusterSnapshot,
        base_indices: Vec<usize>,
        total_usage: Usage,
        published_catalog: Option<&'a PublishedCatalog>,
    ) -> Self {
        let nodes = base_indices.iter().map(|index| base.nodes[*index].clone()).collect();
        let snapshot = ClusterSnapshot { nodes, ..base.clone() };
        Self { base, published_catalog, excluded_usage: total_usage - snapshot.get_usage(), snapshot, base_indices }
    }

    /// Maps an index into `snapshot` to one into `base`. New nodes follow the last node of `base`.
    fn get_base_index(&self, node_index: usize) -> usize {
        match self.base_indices.get(node_index) {
            Some(base_index) => *base_index,
            None => self.base.nodes.len() + node_index - self.base_indices.len(),
        }
    }

    /// Returns the nodes that differ from those of `base`, with their indices there.
    pub fn list_changed_nodes(&self) -> Vec<(usize, Arc<NodeInfo>)> {
        let nodes = self.snapshot.nodes.iter().enumerate();
        let changed = nodes.filter_map(|(node_index, node_info)| {
            let base_index = self.get_base_index(node_index);
            let is_changed = self.base.nodes.get(base_index).is_none_or(|original| !Arc::ptr_eq(original, node_info));
            is_changed.then(|| (base_index, node_info.clone()))
        });
        changed.collect()
    }

    /// Schedules as many pods of `batches` as possible, on new nodes too if there is a `catalog`, and calls
    /// `on_scheduled(batch_index, node_index)` for each. Returns the price of the new nodes, or the reason for the
    /// first unschedulable pod.
    pub fn schedule_batches(
        &mut self,
        batches: &[SimulatedBatch],
        catalog: Option<&Catalog>,
        mut on_scheduled: impl FnMut(usize, usize),
    ) -> Result<Price, FilterReason> {
        let settings = &self.published_catalog.unwrap_or(&EMPTY_CATALOG).settings;
        let mut result = Ok(Price::ZERO);
        // Pods that cannot get a new node have priority on the existing nodes.
        for may_scale_up in [false, true] {
            let is_in_phase = |batch: &SimulatedBatch| may_scale_up == (catalog.is_some() && batch.is_opted_in);
            let batch_indices = batches.iter().positions(is_in_phase).collect_vec();
            if batch_indices.is_empty() {
                continue;
            }
            let pod_batches = batch_indices.iter().map(|index| batches[*index].pod_batch.clone()).collect_vec();
            let (catalog, limits) = match catalog.filter(|_| may_scale_up) {
                Some(catalog) => {
                    (catalog, self.excluded_usage.get_remaining_limits(settings.limits.with_cluster_defaults()))
                }
                None => (&EMPTY_CATALOG.catalog, Limits::default()),
            };
            let mut snapshot = Cow::Borrowed(&self.snapshot);
            if !may_scale_up && !snapshot.pools.is_empty() {
                snapshot.to_mut().pools = self.snapshot.pools.replace_catalogs(|_| None).into();
            }
            // The member's scaler computes its own optimised plan later.
            let SchedulingPlan { new_nodes: nodes, assignments: placed, unschedulable: unplaced } =
                compute_unoptimized_plan(&snapshot, &pod_batches, catalog, settings, &limits);
            if let Some(unschedulable) = unplaced.into_iter().next().filter(|_| result.is_ok()) {
                result = Err(self.get_filter_reason(unschedulable, &pod_batches, may_scale_up));
            }

            let mut pods_by_node =
                placed.into_iter().map(|placement| (placement.node_index, placement.pods)).collect_vec();
            for new_node in nodes.into_iter().filter(|new_node| !new_node.pods.is_empty()) {
                let node_index = self.snapshot.nodes.len();
                let name = format!("planned-{}", self.get_base_index(node_index));
                let (instance_type, catalog) = (new_node.get_instance_type(catalog), new_node.get_catalog(catalog));
                let (zone, capacity_type, node_group) = (&new_node.zone, new_node.capacity_type, &new_node.node_group);
                let node_info = match &new_node.pool {
                    Some(variant) => {
                        let template = (variant.labels.clone(), variant.source.pool.taints.clone());
                        NodeInfo::from_template(name, instance_type, zone, capacity_type, template, catalog)
                    }
                    None => {
                        NodeInfo::from_launch(name, instance_type, zone, capacity_type, node_group, catalog, settings)
                    }
                };
                self.snapshot.nodes.push(node_info.into());
                pods_by_node.push((node_index, new_node.pods));
                result = result.map(|price| price + new_node.price);
            }
            for (node_index, pod_counts) in pods_by_node {
                for pod_count in pod_counts {
                    let node_info = Arc::make_mut(&mut self.snapshot.nodes[node_index]);
                    for _ in 0..pod_count.count {
                        node_info.add_pod(pod_batches[pod_count.batch_index].pod_info.clone());
                        on_scheduled(batch_indices[pod_count.batch_index], node_index);
                    }
                }
            }
        }
        result
    }

    fn get_filter_reason(
        &self,
        unschedulable: UnschedulablePods,
        pod_batches: &[PodBatch],
        may_scale_up: bool,
    ) -> FilterReason {
        let pod_info = pod_batches[unschedulable.pods.batch_index].pod_info.clone();
        match self.published_catalog {
            _ if may_scale_up => FilterReason::CannotScaleUp(pod_info, unschedulable.reason.into()),
            Some(_) => FilterReason::NotOptedIn(pod_info),
            None => FilterReason::NoAutoscaler(pod_info),
        }
    }
}
