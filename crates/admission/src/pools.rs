//! What admission does for a pod that a NodePool can serve.

use std::sync::LazyLock;

use berth_api::ipc::ScalerStatus;
use berth_cloudprovider::catalog::{Catalog, InstanceTypeSpec};
use berth_config::Settings;
use berth_scheduling::{PodInfo, Pool, Pools, ReadyPool, is_contested, prefers_pools};

/// Returns the pools of `scaler_status`, without the catalogs of their classes.
fn read_pools(scaler_status: &ScalerStatus) -> Pools {
    let own = scaler_status.pools.iter().map(|(name, spec)| {
        let pool = Pool::new(name, spec).map_err(|error| error.to_string());
        (name.clone(), pool.map(|pool| ReadyPool { pool: pool.into(), catalog: None }))
    });
    let competitors = scaler_status.karpenter_pools.iter().filter_map(|(name, spec)| Pool::as_competitor(name, spec));
    Pools::new(own).with_competitors(competitors)
}

/// Whether the marked `pod` is left to the NodePools, and so is neither restricted nor denied.
pub fn is_left_to_pools(pod: &PodInfo, settings: &Settings, scaler_status: &ScalerStatus) -> bool {
    !scaler_status.pools.is_empty() && prefers_pools(pod, &read_pools(scaler_status), settings)
}

/// Whether both berth and Karpenter would launch a node for `pod`. The webhook has no access to AWS, so the built-in
/// instance types stand for the cluster's.
pub fn needs_claim(pod: &PodInfo, settings: &Settings, scaler_status: &ScalerStatus) -> bool {
    static INSTANCE_TYPES: LazyLock<Vec<InstanceTypeSpec>> = LazyLock::new(InstanceTypeSpec::built_in);
    let build_catalog = || Catalog::offline(&INSTANCE_TYPES, &Vec::from_iter(&scaler_status.zones), settings);
    !scaler_status.karpenter_pools.is_empty() && is_contested(pod, read_pools(scaler_status), build_catalog, settings)
}
