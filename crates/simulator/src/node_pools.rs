//! The NodePools that exist throughout a simulation.

use std::sync::Arc;

use berth_api::node_pool::NodePool;
use berth_cloudprovider::NodeClassCatalogs;
use berth_scheduling::{Pool, Pools, ReadyPool};
use kube::ResourceExt;

#[derive(Clone, Default)]
pub struct NodePoolSet {
    pub objects: Vec<NodePool>,
    pub class_catalogs: Arc<NodeClassCatalogs>,
}

impl NodePoolSet {
    pub fn resolve(&self) -> Pools {
        Pools::new(self.objects.iter().map(|object| {
            let pool = Pool::new(&object.name_any(), &object.spec).map_err(|error| error.to_string());
            (object.name_any(), pool.and_then(|pool| ReadyPool::resolve(pool.into(), &self.class_catalogs)))
        }))
    }
}
