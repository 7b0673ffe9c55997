//! The immutable input of a simulation, and the per-class properties that are derived from it.

use std::{cell::LazyCell, iter, ops};

use berth_api::{labels, node::NodeGroup, node_pool::NodeShare};
use berth_config::Limits;

use super::{
    ids::{NodeGroupId, OfferingId, PodClassId, RequirementsId, TopologyGroupId},
    launch_options::LaunchTarget,
    offerings::{CompatibleOfferings, IndexedOffering, OfferingIndex},
    pod_class::{PodClass, PodClasses},
    replicas::Workloads,
    topology::{ConstraintKind, Topology, TopologyConstraint, TopologyMembership, TopologyScope},
    types::PodBatch,
};
use crate::{
    Map, ReadyPool,
    binpacking::{Effort, ResourceVector},
    node::NodeRef,
    selector::is_determined_by,
    typed_index::IdVec,
};

/// The nodes that are searched for a class.
#[derive(Clone, Copy)]
pub(super) enum SearchScope {
    NodeGroup(NodeGroupId),
    AllNodes,
}

/// A value for each [`SearchScope`].
#[derive(Clone)]
pub(super) struct SearchScopeMap<T> {
    by_node_group: IdVec<NodeGroupId, T>,
    all_nodes: T,
}

impl<T: Clone> SearchScopeMap<T> {
    pub fn new(value: T, pod_classes: &PodClasses) -> Self {
        Self {
            by_node_group: IdVec::from_element(value.clone(), pod_classes.launch_options.node_groups.len()),
            all_nodes: value,
        }
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.by_node_group.iter().chain(iter::once(&self.all_nodes))
    }
}

impl<T> ops::Index<SearchScope> for SearchScopeMap<T> {
    type Output = T;

    fn index(&self, scope: SearchScope) -> &T {
        match scope {
            SearchScope::NodeGroup(node_group) => &self.by_node_group[node_group],
            SearchScope::AllNodes => &self.all_nodes,
        }
    }
}

impl<T> ops::IndexMut<SearchScope> for SearchScopeMap<T> {
    fn index_mut(&mut self, scope: SearchScope) -> &mut T {
        match scope {
            SearchScope::NodeGroup(node_group) => &mut self.by_node_group[node_group],
            SearchScope::AllNodes => &mut self.all_nodes,
        }
    }
}

pub(super) struct SchedulingContext<'a> {
    pub offering_index: &'a OfferingIndex<'a>,
    pub pod_classes: &'a PodClasses<'a>,
    pub topology: &'a Topology<'a>,
    pub limits: &'a Limits,
    pub effort: Effort,
    pub workloads: Workloads<'a>,
    /// The `maxReplicasPerNode` of each pool that has one.
    pub pool_shares: Map<&'a NodeGroup, NodeShare>,
    /// Whether the class takes part in a constraint whose domains span several nodes. If so, each pod's domains are
    /// selected before bin packing.
    pub needs_domain_selection: IdVec<PodClassId, bool>,
    pub search_scopes: IdVec<PodClassId, SearchScope>,
    /// The element-wise minimum of the requests of the classes in each scope. A node with less available is full.
    pub min_requests: SearchScopeMap<ResourceVector>,
    /// Whether some class has a required hostname affinity to the group's pods.
    has_hostname_affinity: IdVec<TopologyGroupId, bool>,
}

impl<'a> SchedulingContext<'a> {
    pub fn new(
        pod_classes: &'a PodClasses<'a>,
        topology: &'a Topology<'a>,
        batches: &[PodBatch],
        limits: &'a Limits,
        effort: Effort,
    ) -> Self {
        let offering_index = pod_classes.launch_options.index;
        let pools = offering_index.snapshot.pools.list_ready().iter().map(|ready| &ready.pool);
        let mut is_constrained = IdVec::<TopologyGroupId, bool>::from_element(false, topology.count_groups());
        let mut has_hostname_affinity = is_constrained.clone();
        for constraint in topology.memberships.iter().flat_map(|membership| &membership.constraints) {
            is_constrained[constraint.group] |= !constraint.is_preference();
            has_hostname_affinity[constraint.group] |= topology.is_hostname_affinity(constraint);
        }
        let needs_domain_selection = |membership: &TopologyMembership| {
            let constraining_groups = membership.constraints.iter().map(|constraint| constraint.group);
            let mut groups = constraining_groups.chain(membership.counted_by.iter().copied());
            groups.any(|group| is_constrained[group] && !topology.is_node_scoped(group))
        };

        let search_scopes = compute_search_scopes(pod_classes, offering_index);
        let mut min_requests = SearchScopeMap::new(ResourceVector::MAX, pod_classes);
        for (class, &scope) in pod_classes.classes.iter().zip(search_scopes.iter()) {
            min_requests[scope] = min_requests[scope].zip_with(class.requests, u64::min);
        }
        Self {
            offering_index,
            pod_classes,
            topology,
            limits,
            effort,
            workloads: Workloads::new(offering_index.snapshot, batches),
            pool_shares: pools.filter_map(|pool| Some((&pool.node_group, pool.max_replicas_per_node?))).collect(),
            needs_domain_selection: topology.memberships.iter().map(needs_domain_selection).collect(),
            search_scopes,
            min_requests,
            has_hostname_affinity,
        }
    }

    pub fn get_class(&self, id: PodClassId) -> &'a PodClass<'a> {
        &self.pod_classes.classes[id]
    }

    pub fn get_membership(&self, id: PodClassId) -> &'a TopologyMembership<'a> {
        &self.topology.memberships[id]
    }

    pub fn list_pools(&self) -> &'a [ReadyPool] {
        self.offering_index.snapshot.pools.list_ready()
    }

    pub fn get_offering(&self, id: OfferingId) -> &'a IndexedOffering<'a> {
        &self.offering_index.offerings[id]
    }

    pub fn get_compatible_offerings(&self, id: RequirementsId) -> &'a CompatibleOfferings {
        self.pod_classes.launch_options.get_compatible_offerings(id)
    }

    /// Returns the node that launching `offering` in `target` would give.
    pub fn build_node_ref(&self, target: LaunchTarget, offering: OfferingId) -> NodeRef<'a> {
        let kind = self.pod_classes.launch_options.get_node_kind(target);
        NodeRef::New(self.offering_index.build_offering_candidate(kind, self.get_offering(offering)))
    }

    /// Returns whether some class has a required hostname affinity to the pods of this one.
    pub fn is_hostname_affinity_target(&self, id: PodClassId) -> bool {
        self.get_membership(id).counted_by.iter().any(|group| self.has_hostname_affinity[*group])
    }

    /// Returns whether the topology key of a required constraint depends on the instance type. The default pool does
    /// not support that, because instance types are selected after domains.
    pub fn has_instance_type_topology(&self, id: PodClassId) -> bool {
        if self.get_class(id).provisioning.as_ref().is_ok_and(|spec| spec.uses_pools()) {
            return false;
        }
        let is_required = |constraint: &&TopologyConstraint| match constraint.kind {
            ConstraintKind::Spread(spread) => spread.is_hard,
            ConstraintKind::Preference { .. } => false,
            ConstraintKind::AntiAffinity | ConstraintKind::Affinity => true,
        };
        let required_constraints = self.get_membership(id).constraints.iter().filter(is_required);
        let mut scopes = required_constraints.map(|constraint| self.topology.get_scope(constraint.group));
        scopes.any(|scope| matches!(scope, TopologyScope::Label(key) if is_determined_by(key, labels::INSTANCE_TYPE)))
    }
}

/// A class is searched for in its node group alone if no other node can match its node constraints.
fn compute_search_scopes(pod_classes: &PodClasses, index: &OfferingIndex) -> IdVec<PodClassId, SearchScope> {
    let has_unmanaged_nodes = LazyCell::new(|| {
        index
            .snapshot
            .nodes
            .iter_blocks()
            .any(|(_, _, summary)| summary.zone_node_counts.iter().any(|nodes| nodes.node_group.is_none()))
    });
    let get_search_scope = |class: &PodClass| {
        let pod_info = class.pod_info;
        let is_restricted = pod_info.selected_node_group.is_some()
            || (pod_info.get_required_node_group().is_some() && !*has_unmanaged_nodes);
        match class.provisioning.as_ref().map(|spec| spec.get_options()[0].target) {
            Ok(LaunchTarget::Default(node_group)) if is_restricted => SearchScope::NodeGroup(node_group),
            _ => SearchScope::AllNodes,
        }
    };
    pod_classes.classes.iter().map(get_search_scope).collect()
}
