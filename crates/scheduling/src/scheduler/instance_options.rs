//! The instance types that can be launched for a pod. A caller that computes many plans uses them to prune its catalog.

use berth_cloudprovider::catalog::Catalog;
use berth_config::Settings;
use itertools::Itertools;

use super::{ids::OfferingId, offerings::OfferingIndex, pod_class::PodClasses, types::PodBatch};
use crate::{ClusterSnapshot, PodInfo, Usage, binpacking::ResourceVector, typed_index::TypedIndex};

/// The cheapest compatible offering of an instance type.
pub struct InstanceTypeOption {
    /// An index into the catalog's instance types.
    pub instance_type_index: usize,
    pub usage: Usage,
    /// The allocatable resources, net of DaemonSet overhead.
    pub allocatable: ResourceVector,
}

/// Returns the instance types that can affect a plan for `pod_info`, at any requests, in ascending order of price.
pub fn list_instance_type_options(
    snapshot: &ClusterSnapshot,
    pod_info: PodInfo,
    catalog: &Catalog,
    settings: &Settings,
) -> Vec<InstanceTypeOption> {
    let batches = [PodBatch { pod_info: pod_info.into(), count: 1 }];
    let index = OfferingIndex::new(snapshot, &batches, catalog, settings);
    let pod_classes = PodClasses::new(batches.iter().map(|batch| &*batch.pod_info), &index);
    let Some(Ok(spec)) = pod_classes.classes.first().map(|class| &class.provisioning) else { return Vec::new() };
    let compatible = pod_classes.launch_options.get_compatible_offerings(spec.get_options()[0].requirements);
    let build_option = |offering: OfferingId| InstanceTypeOption {
        instance_type_index: index.offerings[offering].instance_type_id.to_index(),
        usage: index.offerings[offering].get_usage(),
        allocatable: *compatible.get_allocatable(offering),
    };
    let offerings = compatible.pareto_front.iter().chain(&compatible.over_max_cost).copied();
    offerings.unique_by(|offering| index.offerings[*offering].instance_type_id).map(build_option).collect()
}
