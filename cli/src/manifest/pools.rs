//! The NodePools of the input, berth's and Karpenter's.

use std::{collections::BTreeMap, sync::Arc};

use berth_api::{node_class::EC2NodeClass, node_overlay::NodeOverlay, node_pool::NodePoolSpec};
use berth_cloudprovider::{NodeClassCatalogs, catalog::Catalog};
use berth_config::Settings;
use berth_scheduling::{Pool, Pools, ReadyPool};
use itertools::Itertools;

#[derive(Clone)]
pub struct PoolManifest {
    pub name: String,
    pub spec: NodePoolSpec,
    pub is_karpenters: bool,
    /// The error names the invalid field.
    pub pool: Result<Arc<Pool>, String>,
}

impl PoolManifest {
    pub fn new(name: String, spec: &NodePoolSpec, is_karpenters: bool) -> Self {
        let pool = if is_karpenters { Pool::from_karpenter(&name, spec) } else { Pool::new(&name, spec) };
        Self { pool: pool.map(Arc::new).map_err(|error| error.to_string()), name, spec: spec.clone(), is_karpenters }
    }
}

/// Of two pools with the same name, berth's wins over Karpenter's, and otherwise the later.
#[derive(Clone, Default)]
pub struct PoolSet {
    pub manifests: BTreeMap<String, PoolManifest>,
}

impl PoolSet {
    pub fn insert(&mut self, manifest: PoolManifest) {
        if !manifest.is_karpenters || self.manifests.get(&manifest.name).is_none_or(|old| old.is_karpenters) {
            self.manifests.insert(manifest.name.clone(), manifest);
        }
    }

    /// Returns the pools without the catalogs of their classes, which admission does not need.
    pub fn to_unresolved_pools(&self) -> Pools {
        self.resolve(|pool| Ok(ReadyPool { pool, catalog: None }))
    }

    fn resolve(&self, resolve: impl Fn(Arc<Pool>) -> Result<ReadyPool, String>) -> Pools {
        Pools::new(self.manifests.iter().map(|(name, it)| (name.clone(), it.pool.clone().and_then(&resolve))))
    }

    /// A pool whose class is not in `classes` is planned with `catalog`.
    pub fn to_pools(
        &self,
        classes: &[EC2NodeClass],
        overlays: &[NodeOverlay],
        catalog: &Catalog,
        settings: &Settings,
    ) -> Pools {
        if self.manifests.is_empty() {
            return Pools::default();
        }
        let catalogs = self.build_class_catalogs(classes, overlays, catalog, settings);
        let pools = self.resolve(|pool| ReadyPool::estimate(pool, &catalogs));
        for (name, cause) in &pools.unavailable {
            tracing::warn!("the NodePool {name} launches no node: {cause}");
        }
        pools
    }

    /// A class that a pool names and that `classes` lacks gets `catalog`.
    pub fn build_class_catalogs(
        &self,
        classes: &[EC2NodeClass],
        overlays: &[NodeOverlay],
        catalog: &Catalog,
        settings: &Settings,
    ) -> NodeClassCatalogs {
        let mut catalogs = NodeClassCatalogs::build_offline(catalog, classes, overlays, settings);
        let named = self.manifests.values().filter_map(|it| it.pool.as_ref().ok()?.node_class.clone());
        let missing = named.unique().filter(|class| !catalogs.classes.contains_key(class)).collect_vec();
        if !missing.is_empty() {
            tracing::warn!("the aws settings stand for EC2NodeClasses that the input lacks: {}", missing.join(", "));
            let base = Arc::new(catalog.clone());
            catalogs.classes.extend(missing.into_iter().map(|class| (class, Ok(base.clone()))));
        }
        catalogs
    }
}
