//! The catalog that plans use for each NodePool.

use std::sync::Arc;

use berth_api::resources::Resources;
use berth_scheduling::{Pools, ReadyPool};

use crate::{Map, catalogs::Catalogs, unavailable_offerings::UnavailableOffering};

/// A pool has catalogs of its own, so that its launch failures do not stop other pools. Equal ones share their data.
#[derive(Default)]
pub struct PoolCatalogs {
    source: Arc<Pools>,
    by_pool: Map<String, Catalogs>,
    /// `source`, without the unavailable offerings.
    pub available: Arc<Pools>,
}

impl PoolCatalogs {
    /// `default` is that of the default pool, and is current. Returns whether `available` has changed.
    pub fn refresh(
        &mut self,
        source: Arc<Pools>,
        default: &Catalogs,
        list_unavailable: impl Fn(&ReadyPool) -> Vec<UnavailableOffering>,
    ) -> bool {
        let mut has_changed = !Arc::ptr_eq(&self.source, &source);
        let mut previous = std::mem::take(&mut self.by_pool);
        let mut distinct: Vec<(&Option<String>, &str)> = Vec::new();
        for ready in source.list_ready() {
            let (pool, unavailable) = (&ready.pool, list_unavailable(ready));
            let catalog = ready.catalog.as_ref().unwrap_or(default.get_source());
            let (name, mut own) =
                previous.remove_entry(&pool.name).unwrap_or_else(|| (pool.name.clone(), Catalogs::default()));
            let old = own.available.clone();
            let of_class =
                distinct.iter().filter(|(class, _)| **class == pool.node_class).map(|(_, it)| &self.by_pool[*it]);
            let mut others = pool.node_class.is_none().then_some(default).into_iter().chain(of_class);
            match others.find(|other| other.is_built_from(catalog, &unavailable)) {
                Some(other) if Arc::ptr_eq(&other.available, &old) => {}
                Some(other) => own = other.clone(),
                None => {
                    own.refresh(catalog, &unavailable);
                    distinct.push((&pool.node_class, &pool.name));
                }
            }
            has_changed |= !Arc::ptr_eq(&own.available, &old);
            self.by_pool.insert(name, own);
        }
        if has_changed {
            let get_catalog = |ready: &ReadyPool| {
                Some(self.by_pool[&ready.pool.name].available.clone()).filter(|it| !Arc::ptr_eq(it, &default.available))
            };
            self.available = source.replace_catalogs(get_catalog).into();
        }
        self.source = source.clone();
        has_changed
    }

    /// Like [`Catalogs::record_allocatable`], for every pool with `node_class`.
    pub fn record_allocatable(
        &mut self,
        node_class: Option<&str>,
        instance_type: &str,
        allocatable: &Resources,
    ) -> bool {
        let mut is_overestimated = false;
        for ready in self.source.list_ready().iter().filter(|ready| ready.pool.node_class.as_deref() == node_class) {
            let catalogs = self.by_pool.get_mut(&ready.pool.name);
            is_overestimated |= catalogs.is_some_and(|it| it.record_allocatable(instance_type, allocatable));
        }
        is_overestimated
    }
}
