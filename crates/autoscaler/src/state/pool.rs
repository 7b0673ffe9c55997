//! The cached NodePools, berth's and Karpenter's.

use std::sync::Arc;

use berth_api::{
    labels,
    node_pool::{DisruptionPolicy, KarpenterNodePool, NodePool, NodePoolSpec, READY_CONDITION},
};
use berth_cloudprovider::NodeClassCatalogs;
use berth_scheduling::{Pool, Pools, ReadyPool};

use super::{ClusterState, Key, StateNode, Store, Watched, objects::trim_metadata};

#[derive(Debug)]
pub struct StatePool {
    pub name: Key,
    pub object: NodePool,
    /// The error names the invalid field.
    pub pool: Result<Arc<Pool>, String>,
    pub policy: DisruptionPolicy,
}

impl StatePool {
    pub fn is_deleted(&self) -> bool {
        self.object.metadata.deletion_timestamp.is_some()
    }
}

pub struct KarpenterPool {
    pub spec: NodePoolSpec,
    /// Whether Karpenter reports it as Ready, and it is not being deleted.
    pub is_ready: bool,
}

/// The result of [`ClusterState::get_pools`], and its input that no watch delivers.
#[derive(Default)]
pub(super) struct PoolCache {
    class_catalogs: Arc<NodeClassCatalogs>,
    pools: Option<Arc<Pools>>,
}

impl ClusterState {
    /// `None` for a node of the default pool, or of a pool that no longer exists.
    pub fn get_node_pool(&self, node: &StateNode) -> Option<&Arc<StatePool>> {
        self.pools.get(node.get_label(labels::NODE_POOL)?)
    }

    pub fn set_class_catalogs(&self, class_catalogs: Arc<NodeClassCatalogs>) {
        let mut cache = self.pool_cache.borrow_mut();
        if !Arc::ptr_eq(&cache.class_catalogs, &class_catalogs) {
            cache.class_catalogs = class_catalogs;
            if !self.pools.is_empty() || !self.karpenter_pools.is_empty() {
                cache.pools = None;
                self.node_info_cache.borrow_mut().invalidate_all();
            }
        }
    }

    fn invalidate_pools(&mut self) {
        self.pool_cache.get_mut().pools = None;
        self.node_info_cache.get_mut().invalidate_all();
    }

    /// Returns the pools with the catalogs of their classes. The same `Arc` is returned until they change.
    pub fn get_pools(&self) -> Arc<Pools> {
        let cache = &mut *self.pool_cache.borrow_mut();
        cache.pools.get_or_insert_with(|| self.resolve_pools(&cache.class_catalogs).into()).clone()
    }

    /// In shadow mode, Karpenter's pools count as berth's own.
    fn resolve_pools(&self, class_catalogs: &NodeClassCatalogs) -> Pools {
        let own = self.pools.values().map(|it| {
            let pool = if it.is_deleted() { Err("the pool is being deleted".into()) } else { it.pool.clone() };
            (it.name.to_string(), pool.and_then(|pool| ReadyPool::resolve(pool, class_catalogs)))
        });
        let karpenter = self.karpenter_pools.iter();
        if !self.settings.shadow.enabled {
            let ready = karpenter.filter(|(_, it)| it.is_ready);
            return Pools::new(own)
                .with_competitors(ready.filter_map(|(name, it)| Pool::as_competitor(name, &it.spec)));
        }
        let adopted = karpenter.filter(|(name, _)| self.pools.get(name).is_none()).map(|(name, it)| {
            let pool = Pool::from_karpenter(name, &it.spec).map_err(|error| error.to_string());
            (name.to_string(), pool.and_then(|pool| ReadyPool::estimate(pool.into(), class_catalogs)))
        });
        Pools::new(own.chain(adopted))
    }
}

impl Watched for NodePool {
    type Record = Arc<StatePool>;
    const IS_OPTIONAL: bool = true;

    fn store(state: &mut ClusterState) -> &mut Store<Self::Record> {
        &mut state.pools
    }

    fn update(
        state: &mut ClusterState,
        key: &Key,
        old: Option<Self::Record>,
        new: Option<Self>,
    ) -> Option<Self::Record> {
        let is_unchanged = |old: &Arc<StatePool>| {
            new.as_ref().is_some_and(|new| {
                (&new.spec, &new.metadata.deletion_timestamp)
                    == (&old.object.spec, &old.object.metadata.deletion_timestamp)
            })
        };
        let unchanged = old.filter(is_unchanged);
        if unchanged.is_none() {
            state.invalidate_pools();
        }
        let object = trim_metadata(new?);
        let parse = || Pool::new(key, &object.spec).map(Arc::new).map_err(|error| error.to_string());
        let pool = unchanged.map_or_else(parse, |old| old.pool.clone());
        Some(StatePool { name: key.clone(), pool, policy: DisruptionPolicy::from_spec(&object.spec), object }.into())
    }
}

impl Watched for KarpenterNodePool {
    type Record = KarpenterPool;
    const IS_OPTIONAL: bool = true;

    fn store(state: &mut ClusterState) -> &mut Store<KarpenterPool> {
        &mut state.karpenter_pools
    }

    fn update(
        state: &mut ClusterState,
        _: &Key,
        old: Option<KarpenterPool>,
        new: Option<Self>,
    ) -> Option<KarpenterPool> {
        let new = new.map(|object| {
            let mut conditions = object.status.iter().flat_map(|status| &status.conditions);
            let is_ready = conditions.any(|it| it.type_ == READY_CONDITION && it.status == "True");
            KarpenterPool { is_ready: is_ready && object.metadata.deletion_timestamp.is_none(), spec: object.spec.0 }
        });
        if old.as_ref().map(|it| (&it.spec, it.is_ready)) != new.as_ref().map(|it| (&it.spec, it.is_ready)) {
            state.invalidate_pools();
        }
        new
    }
}
