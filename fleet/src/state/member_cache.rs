//! The cached state of one member cluster.

use std::{collections::BTreeSet, sync::Arc};

use berth_cloudprovider::{catalog::Catalog, published_catalog::PublishedCatalog};
use berth_scheduling::{NodeInfo, PodInfo, Pools};
use berth_workload_rules::PodSetIndex;
use itertools::Itertools;
use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use kube::{Client, ResourceExt};
use rustc_hash::FxHashMap;
use tokio::{task::JoinSet, time::Instant};

use crate::{
    credentials::{MemberCredentials, SharedToken},
    discovery::ResourceKinds,
    model::{GroupKind, ObjectKey, PropagatedObject},
    object_store::ObjectStore,
    scheduler::{MemberCapacity, MemberPod, MemberSnapshot, resolve_pools},
};

pub enum ConnectionState {
    /// The first probe has not completed.
    Connecting,
    Connected {
        client: Client,
        version: String,
        has_scaler: bool,
    },
    Unreachable {
        reason: String,
    },
}

/// The result of this process's last apply of an object to a member.
#[derive(Clone, Copy, PartialEq)]
pub struct AppliedRevision {
    pub revision: u64,
    /// The digest of the stored copy. `None` if the member has its own Namespace or CRD of that name.
    pub content_digest: Option<u64>,
}

pub struct MemberCache {
    pub credentials: Option<MemberCredentials>,
    /// The token that the connection sends, which is replaced in place when it is rotated.
    pub token: SharedToken,
    pub connection_state: ConnectionState,
    /// When it last answered a request that was made to test it.
    pub last_response_time: Option<Timestamp>,
    /// The task that keeps this cache up to date. Dropping the cache aborts it.
    pub connection_task: JoinSet<()>,
    pub creation_time: Instant,
    pub nodes: ObjectStore<String, core::Node>,
    pub pods: ObjectStore<String, MemberPod>,
    pub daemon_sets: ObjectStore<String, Arc<PodInfo>>,
    pub limit_ranges: ObjectStore<ObjectKey, core::LimitRange>,
    pub quotas: ObjectStore<ObjectKey, core::ResourceQuota>,
    /// By the name of the publishing scaler's Lease.
    pub published_catalogs: ObjectStore<String, Arc<PublishedCatalog>>,
    /// These are retained while the member is unreachable.
    pub copies: FxHashMap<GroupKind, ObjectStore<ObjectKey, PropagatedObject>>,
    pub applied_revisions: FxHashMap<ObjectKey, AppliedRevision>,
    /// Whether `copies` has synced at least once, so that a copy that is not cached does not exist.
    pub have_copies_synced: bool,
    /// When the status of its Cluster was last reconciled.
    pub last_status_sync: Option<Instant>,
    /// Whether `copies` has synced since the last outage.
    are_copies_current: bool,
    /// The pod sets of the custom objects of which it has a copy.
    pod_sets: PodSetIndex<String>,
    /// With the catalog from which they were resolved.
    pools: (Option<Arc<PublishedCatalog>>, Arc<Pools>),
    /// Derived lazily from `pod_sets` and from every store but `copies`.
    capacity: Option<Arc<MemberCapacity>>,
}

impl MemberCache {
    pub fn new(credentials: Option<MemberCredentials>) -> Self {
        Self {
            token: SharedToken::default(),
            credentials,
            last_response_time: None,
            limit_ranges: ObjectStore::default(),
            quotas: ObjectStore::default(),
            are_copies_current: false,
            pod_sets: PodSetIndex::default(),
            connection_state: ConnectionState::Connecting,
            connection_task: JoinSet::new(),
            creation_time: Instant::now(),
            nodes: ObjectStore::default(),
            pods: ObjectStore::default(),
            daemon_sets: ObjectStore::default(),
            published_catalogs: ObjectStore::default(),
            copies: FxHashMap::default(),
            applied_revisions: FxHashMap::default(),
            have_copies_synced: false,
            last_status_sync: None,
            pools: Default::default(),
            capacity: None,
        }
    }

    /// Returns `None` unless the member is connected and all its caches have synced.
    pub fn get_client(&self) -> Option<&Client> {
        let has_synced = self.nodes.has_synced
            && self.pods.has_synced
            && self.daemon_sets.has_synced
            && self.published_catalogs.has_synced
            && self.limit_ranges.has_synced
            && self.quotas.has_synced
            && self.are_copies_current;
        match &self.connection_state {
            ConnectionState::Connected { client, .. } if has_synced => Some(client),
            _ => None,
        }
    }

    pub fn is_in_outage(&self) -> bool {
        matches!(self.connection_state, ConnectionState::Unreachable { .. })
    }

    /// Returns the namespaces for which it has joined, or `None` if it has joined as a whole.
    pub fn get_namespaces(&self) -> Option<&BTreeSet<String>> {
        self.credentials.as_ref()?.access.get_namespaces()
    }

    pub fn get_copy(&self, key: &ObjectKey) -> Option<&PropagatedObject> {
        self.copies.get(&key.kind)?.items.get(key)
    }

    /// Whether this process has applied `revision` of the object `key`, and the copy has not drifted since.
    pub fn is_applied(&self, key: &ObjectKey, revision: u64) -> bool {
        let copy = self.get_copy(key);
        let expected = AppliedRevision { revision, content_digest: copy.map(|copy| copy.content_digest) };
        self.get_client().is_some()
            && self.applied_revisions.get(key) == Some(&expected)
            && copy.is_none_or(|copy| !copy.is_terminating)
    }

    pub fn invalidate_capacity(&mut self) {
        self.capacity = None;
    }

    pub fn set_pod_sets(&mut self, pod_sets: PodSetIndex<String>) {
        if pod_sets != self.pod_sets {
            self.pod_sets = pod_sets;
            self.invalidate_capacity();
        }
    }

    pub fn mark_unreachable(&mut self, reason: String) {
        self.connection_state = ConnectionState::Unreachable { reason };
        self.nodes.mark_unsynced();
        self.pods.mark_unsynced();
        self.published_catalogs.mark_unsynced();
        self.limit_ranges.mark_unsynced();
        self.quotas.mark_unsynced();
        self.copies.values_mut().for_each(ObjectStore::mark_unsynced);
        self.are_copies_current = false;
        // Every copy is reapplied before a decision depends on it.
        self.applied_revisions.clear();
    }

    /// Returns the scheduler's view of this member, without what its Cluster says. Propagates a panic of
    /// `connection_task`.
    pub fn take_snapshot(&mut self, name: &str, propagated_kinds: &ResourceKinds) -> MemberSnapshot {
        if let Some(Err(error)) = self.connection_task.try_join_next() {
            std::panic::resume_unwind(error.into_panic());
        }
        self.are_copies_current |=
            propagated_kinds.keys().all(|kind| self.copies.get(kind).is_some_and(|store| store.has_synced));
        self.have_copies_synced |= self.are_copies_current;
        let first_catalog = self.published_catalogs.items.iter().min_by_key(|(lease_name, _)| *lease_name);
        let published_catalog = first_catalog.map(|(_, published)| published.clone());
        if self.pools.0.as_ref().map(Arc::as_ptr) != published_catalog.as_ref().map(Arc::as_ptr) {
            let pools = published_catalog.as_deref().map(resolve_pools).unwrap_or_default();
            self.pools = (published_catalog.clone(), pools.into());
        }
        let capacity = self.get_client().is_some().then(|| self.get_capacity(published_catalog.as_deref()));
        let has_scaler = matches!(self.connection_state, ConnectionState::Connected { has_scaler: true, .. });
        let published_catalog = published_catalog.filter(|_| has_scaler);
        let namespaces = self.get_namespaces().cloned();
        MemberSnapshot { name: name.to_owned(), capacity, published_catalog, namespaces, ..MemberSnapshot::default() }
    }

    fn get_capacity(&mut self, published_catalog: Option<&PublishedCatalog>) -> Arc<MemberCapacity> {
        let build_capacity = || {
            let empty_catalog = Catalog::default();
            let catalog = published_catalog.map_or(&empty_catalog, |published| &published.catalog);
            let pools = &self.pools.1;
            let parse_node = |node: &core::Node| NodeInfo::new(node, pools.get_catalog(node.labels(), catalog)).ok();
            let nodes = self.nodes.items.values().filter_map(parse_node).collect();
            let daemon_sets = self.daemon_sets.items.values().cloned().collect();
            let mut capacity = MemberCapacity::new(nodes, self.pods.items.values(), daemon_sets, &self.pod_sets);
            capacity.snapshot.pools = pools.clone();
            for (_, range) in self.limit_ranges.items.iter().sorted_by_key(|(key, _)| *key) {
                capacity.add_limit_range(range.clone());
            }
            self.quotas.items.values().for_each(|quota| capacity.add_quota(quota));
            capacity.into()
        };
        self.capacity.get_or_insert_with(build_capacity).clone()
    }
}
