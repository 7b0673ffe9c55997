//! The simulated state of one member during a scheduling cycle: its nodes, with all reservations and commits applied.

use std::{borrow::Cow, sync::Arc};

use berth_api::{labels, price::Price};
use berth_cloudprovider::published_catalog::PublishedCatalog;
use berth_scheduling::{ClusterSnapshot, Limit, NodeInfo, NodeState, PodBatch, PodInfo, UnschedulableReason, Usage};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::{
    admission::{AdmittedRequest, MemberAdmission},
    available_resources::{AvailableResources, NodeShortlist},
    catalog_cache::CatalogCache,
    fit_simulation::{FitSimulation, SimulatedBatch},
    index::GroupIndex,
    member_snapshot::MemberCapacity,
    quota::QuotaUsage,
    request::{PlacementRequest, ReplicaRequest},
    result::FilterReason,
    scale_up_bound::ScaleUpBound,
};
use crate::model::compute_digest;

/// The nodes that a fit may use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FitScope {
    ExistingNodes,
    /// Also the nodes that the member's autoscaler could launch.
    WithScaleUp,
}

/// The changes that a group's pods would make to a member.
pub struct FitResult {
    group: GroupIndex,
    /// In ascending order of node index.
    changed_nodes: Vec<(usize, Arc<NodeInfo>)>,
    quota_usage: QuotaUsage,
    /// The price of the new nodes.
    pub price: Price,
}

impl FitResult {
    fn new(request: &PlacementRequest, simulation: &FitSimulation, price: Price) -> Self {
        Self {
            group: request.group,
            changed_nodes: simulation.list_changed_nodes(),
            quota_usage: QuotaUsage::new(),
            price,
        }
    }
}

pub struct ClusterSimulation<'a> {
    capacity: &'a MemberCapacity,
    admission: MemberAdmission<'a>,
    catalog_cache: Option<CatalogCache<'a>>,
    scale_up_bound: ScaleUpBound,
    snapshot: ClusterSnapshot,
    /// What the nodes of `snapshot` count against the limits.
    usage: Usage,
    /// The reserved pods of each group, with their node indices.
    reserved_pods: FxHashMap<GroupIndex, Vec<(usize, Arc<PodInfo>)>>,
    available: AvailableResources,
    /// Whether any pod has an anti-affinity term whose topology is wider than a node.
    has_cross_node_anti_affinity: bool,
    /// The reasons of failed scale-ups since the last commit, by a digest of the request.
    scale_up_failures: FxHashMap<u64, FilterReason>,
}

impl<'a> ClusterSimulation<'a> {
    /// Schedules the pods of `reservations`, and the member's other pending pods.
    pub fn new(
        capacity: &'a MemberCapacity,
        published_catalog: Option<&'a PublishedCatalog>,
        reservations: &[PlacementRequest],
    ) -> Self {
        let mut admission = MemberAdmission::new(capacity);
        let reserve = |reservation| {
            let AdmittedRequest { request, quota_usage } = admission.apply_defaults(reservation).ok()?;
            admission.reserve_quota(request.group, quota_usage);
            Some(request)
        };
        let reservations = reservations.iter().filter_map(reserve).collect_vec();
        let reserved = (reservations.iter())
            .flat_map(|reservation| reservation.replicas.iter().map(|request| (reservation.group, request)))
            .collect_vec();
        let mut batches = reserved
            .iter()
            .map(|(_, request)| SimulatedBatch::new(request, published_catalog, &capacity.snapshot.pools))
            .collect_vec();
        for workload_id in &capacity.pending_workloads {
            let requests = reserved.iter().filter(|(_, request)| request.workload.id == *workload_id);
            let reserved_count: u32 = requests.map(|(_, request)| request.count).sum();
            let unreserved = capacity.pods_by_workload[workload_id].pending.iter().skip(reserved_count as usize);
            batches.extend(unreserved.dedup_with_count().map(|(count, pod_info)| SimulatedBatch {
                is_opted_in: pod_info.labels.contains_key(labels::QOS)
                    || published_catalog.is_some_and(|it| it.settings.all_pods),
                pod_batch: PodBatch { pod_info: pod_info.clone(), count: count as u32 },
            }));
        }

        let mut fit_simulation = FitSimulation::from_all_nodes(&capacity.snapshot, published_catalog);
        let mut reserved_pods = FxHashMap::<_, Vec<_>>::default();
        let catalog = published_catalog.map(|published| &published.catalog);
        // An unschedulable pod consumes no capacity, so the failure is irrelevant.
        let _ = fit_simulation.schedule_batches(&batches, catalog, |batch_index, node_index| {
            if let Some((group, _)) = reserved.get(batch_index) {
                reserved_pods
                    .entry(*group)
                    .or_default()
                    .push((node_index, batches[batch_index].pod_batch.pod_info.clone()));
            }
        });
        let mut simulation = Self {
            capacity,
            admission,
            scale_up_bound: ScaleUpBound::default(),
            catalog_cache: published_catalog.map(|published| CatalogCache::new(published, &capacity.snapshot)),
            usage: fit_simulation.snapshot.get_usage(),
            snapshot: fit_simulation.snapshot,
            reserved_pods,
            available: AvailableResources::default(),
            has_cross_node_anti_affinity: false,
            scale_up_failures: FxHashMap::default(),
        };
        (0..simulation.snapshot.nodes.len()).for_each(|node_index| simulation.index_node(node_index));
        simulation
    }

    fn published_catalog(&self) -> Option<&'a PublishedCatalog> {
        self.catalog_cache.as_ref().map(|cache| cache.published_catalog)
    }

    /// The shortcuts for a scale-up assume the default pool alone, with one catalog and one set of limits.
    fn has_pools(&self) -> bool {
        !self.snapshot.pools.is_empty()
    }

    pub fn get_available_cpu(&self) -> u64 {
        self.available.get_total_cpu()
    }

    /// Whether the group of `request` has reserved or bound pods here whose resources it would release.
    fn has_existing_allocation(&self, request: &PlacementRequest) -> bool {
        let replaces_bound_pods = |replicas: &ReplicaRequest| {
            replicas.replaces_existing && self.capacity.count_bound_pods(&replicas.workload.id) > 0
        };
        self.reserved_pods.contains_key(&request.group) || request.replicas.iter().any(replaces_bound_pods)
    }

    /// Returns false only if `request` definitely does not fit on the existing nodes. Defaults only add to requests.
    pub fn may_fit(&mut self, request: &PlacementRequest) -> bool {
        self.available.find_unsatisfiable(&request.replicas, &self.snapshot).is_none()
            || self.has_existing_allocation(request)
    }

    /// Simulates `request` on the nodes in `scope`, without changing this state.
    pub fn try_fit(&mut self, request: &PlacementRequest, scope: FitScope) -> Result<FitResult, FilterReason> {
        let AdmittedRequest { request, quota_usage } = self.admission.admit_request(request)?;
        Ok(FitResult { quota_usage, ..self.simulate_fit(&request, scope)? })
    }

    fn simulate_fit(&mut self, request: &PlacementRequest, scope: FitScope) -> Result<FitResult, FilterReason> {
        let published_catalog = self.published_catalog();
        let batches = request
            .replicas
            .iter()
            .map(|replicas| SimulatedBatch::new(replicas, published_catalog, &self.snapshot.pools))
            .collect_vec();
        if let Some(result) = self.try_fit_on_shortlist(request, &batches, scope) {
            return result;
        }
        let mut simulation = FitSimulation::from_all_nodes(&self.snapshot, published_catalog);
        self.release_existing_allocation(request, &mut simulation.snapshot);
        let has_pools = self.has_pools();
        let catalog =
            self.catalog_cache.as_mut().filter(|_| scope == FitScope::WithScaleUp).map(|cache| match has_pools {
                true => Cow::Borrowed(&cache.published_catalog.catalog),
                false => Cow::Owned(cache.build_full_catalog(&request.replicas)),
            });
        let price = simulation.schedule_batches(&batches, catalog.as_deref(), |_, _| {})?;
        Ok(FitResult::new(request, &simulation, price))
    }

    /// Removes from `snapshot` the group's reserved pods, and the bound pods that `request` replaces.
    fn release_existing_allocation(&self, request: &PlacementRequest, snapshot: &mut ClusterSnapshot) {
        let replaced_pods = (request.replicas.iter().filter(|replicas| replicas.replaces_existing))
            .filter_map(|replicas| self.capacity.pods_by_workload.get(&replicas.workload.id))
            .flat_map(|pods| &pods.bound);
        let reserved_pods = self.reserved_pods.get(&request.group).into_iter().flatten();
        for (node_index, pod_info) in replaced_pods.chain(reserved_pods) {
            let node_info = Arc::make_mut(&mut snapshot.nodes[*node_index]);
            node_info.remove_pod(pod_info);
            // A simulated node that only these pods needed will not be launched.
            let is_simulated = *node_index >= self.capacity.snapshot.nodes.len();
            if is_simulated && node_info.pods().is_empty() {
                node_info.state = NodeState::Unschedulable;
                node_info.usage = Usage::default();
            }
        }
    }

    /// The fast path: simulates on a few nodes and the likely instance types, which is equivalent to the full
    /// simulation unless a constraint spans nodes. Returns `None` if the full simulation is required.
    fn try_fit_on_shortlist(
        &mut self,
        request: &PlacementRequest,
        batches: &[SimulatedBatch],
        scope: FitScope,
    ) -> Option<Result<FitResult, FilterReason>> {
        if self.has_cross_node_anti_affinity
            || scope == FitScope::WithScaleUp && self.has_pools()
            || self.has_existing_allocation(request)
            || batches.iter().any(|batch| batch.pod_batch.pod_info.has_topology_constraints())
        {
            return None;
        }
        let admits = |node_index: usize, batch_index: usize| {
            self.snapshot.nodes[node_index].matches_node_constraints(&batches[batch_index].pod_batch.pod_info)
        };
        let NodeShortlist { node_indices, is_sufficient } = self.available.shortlist_nodes(&request.replicas, admits);
        let mut simulation =
            FitSimulation::from_node_subset(&self.snapshot, node_indices, self.usage, self.published_catalog());
        let catalog_cache = self.catalog_cache.as_mut().filter(|_| scope == FitScope::WithScaleUp && !is_sufficient);
        let catalog = catalog_cache.map(|cache| cache.build_likely_catalog(&request.replicas));
        match simulation.schedule_batches(batches, catalog.as_ref(), |_, _| {}) {
            Ok(price) => Some(Ok(FitResult::new(request, &simulation, price))),
            Err(reason) => (scope == FitScope::ExistingNodes && !is_sufficient).then_some(Err(reason)),
        }
    }

    /// Returns a lower bound on the price of [`Self::try_scale_up`], or `None` if that is certain to fail.
    pub fn bound_scale_up_price(&mut self, request: &PlacementRequest) -> Option<Price> {
        let admitted = self.admission.admit_request(request).ok()?;
        self.bound_admitted_price(&admitted.request).ok()
    }

    /// Fails with a limit that the new nodes for `request` would exceed.
    fn bound_admitted_price(&mut self, request: &PlacementRequest) -> Result<Price, Limit> {
        let is_boundable = self.catalog_cache.is_some() && !self.has_pools() && !self.has_existing_allocation(request);
        let Some(catalog_cache) = self.catalog_cache.as_mut().filter(|_| is_boundable) else {
            return Ok(Price::ZERO);
        };
        let limits = catalog_cache.limits;
        // The CPU limit or an anti-affinity may exclude the cheapest instance type, and leave a costlier one.
        let allows_prediction = |usage: Usage| {
            !self.has_cross_node_anti_affinity && limits.cpu.is_none_or(|max| self.usage.cpu + usage.cpu <= max)
        };
        let count_excess_pods = |replicas: &ReplicaRequest| self.available.count_excess_pods(replicas, &self.snapshot);
        let usage =
            self.scale_up_bound.compute_usage(&request.replicas, catalog_cache, count_excess_pods, allows_prediction);
        usage.find_exceeded_limit(self.usage, &limits).map_or(Ok(usage.hourly_cost), Err)
    }

    /// [`Self::try_fit`] with scale-up, behind pre-filters and a negative cache. The bound is one if `uses_bound`.
    pub fn try_scale_up(&mut self, request: &PlacementRequest, uses_bound: bool) -> Result<FitResult, FilterReason> {
        let AdmittedRequest { request, quota_usage } = self.admission.admit_request(request)?;
        Ok(FitResult { quota_usage, ..self.simulate_scale_up(&request, uses_bound)? })
    }

    fn simulate_scale_up(&mut self, request: &PlacementRequest, uses_bound: bool) -> Result<FitResult, FilterReason> {
        if self.has_existing_allocation(request) {
            return self.simulate_fit(request, FitScope::WithScaleUp);
        }
        if let Some(reason) = self.prefilter_scale_up(request) {
            return Err(reason);
        }
        if uses_bound
            && let Err(limit) = self.bound_admitted_price(request)
            && let Some(replicas) = request.replicas.iter().find(|it| self.available.is_exceeded_by(it, &self.snapshot))
        {
            let reason = UnschedulableReason::Limit(limit);
            return Err(FilterReason::CannotScaleUp(replicas.pod.pod_info.clone(), reason.into()));
        }
        let get_key = |replicas: &ReplicaRequest| {
            (replicas.pod.equivalence_key, replicas.count, replicas.is_opted_in(self.published_catalog()))
        };
        let cache_key = compute_digest(request.replicas.iter().map(get_key).collect_vec());
        if let Some(reason) = self.scale_up_failures.get(&cache_key) {
            return Err(reason.clone());
        }
        let result = self.simulate_fit(request, FitScope::WithScaleUp);
        result.inspect_err(|reason| _ = self.scale_up_failures.insert(cache_key, reason.clone()))
    }

    /// Returns a reason that `request` cannot fit even with scale-up, if one is evident without a simulation.
    fn prefilter_scale_up(&mut self, request: &PlacementRequest) -> Option<FilterReason> {
        let get_pod_info = |replicas: &ReplicaRequest| replicas.pod.pod_info.clone();
        let Some(catalog_cache) = &mut self.catalog_cache else {
            let unsatisfiable = self.available.find_unsatisfiable(&request.replicas, &self.snapshot)?;
            return Some(FilterReason::NoAutoscaler(get_pod_info(unsatisfiable)));
        };
        let mut need_new_nodes =
            request.replicas.iter().filter(|replicas| self.available.is_exceeded_by(replicas, &self.snapshot));
        need_new_nodes.find_map(|replicas| {
            if !replicas.is_opted_in(Some(catalog_cache.published_catalog)) {
                return Some(FilterReason::NotOptedIn(get_pod_info(replicas)));
            }
            let limit =
                self.snapshot.pools.is_empty().then(|| catalog_cache.find_blocking_limit(replicas, self.usage))??;
            Some(FilterReason::CannotScaleUp(get_pod_info(replicas), UnschedulableReason::Limit(limit).into()))
        })
    }

    /// Applies `fit`, which supersedes its group's reservation.
    pub fn commit_fit(&mut self, fit: FitResult) {
        self.reserved_pods.remove(&fit.group);
        self.admission.reserve_quota(fit.group, fit.quota_usage);
        self.scale_up_failures.clear();
        for (node_index, node_info) in fit.changed_nodes {
            let previous_usage = self.snapshot.nodes.get(node_index).map(|previous| previous.usage);
            self.usage = self.usage + node_info.usage - previous_usage.unwrap_or_default();
            match previous_usage {
                Some(_) => self.snapshot.nodes[node_index] = node_info,
                None => self.snapshot.nodes.push(node_info),
            }
            self.index_node(node_index);
        }
    }

    /// Updates the data that is derived from the node at `node_index`.
    fn index_node(&mut self, node_index: usize) {
        self.available.update_node(node_index, &self.snapshot);
        let pods = self.snapshot.nodes[node_index].pods();
        self.has_cross_node_anti_affinity |= pods.iter().any(|pod_info| pod_info.has_cross_node_anti_affinity());
    }
}
