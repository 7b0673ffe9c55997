//! All that the scheduler knows about AWS: EC2 family names, the EBS CSI driver, and the `aws` settings.

use berth_api::{labels, resources::Resource};
use berth_cloudprovider::catalog::{InstanceType, get_series, is_xen};
use berth_config::Settings;

use crate::node::to_attachment_resource;

const BURSTABLE_SERIES: &str = "t";
/// Series whose price includes an accelerator or other special hardware, even in a type without a whole NVIDIA GPU.
const SPECIAL_HARDWARE_SERIES: [&str; 9] = ["g", "gr", "p", "f", "dl", "inf", "trn", "vt", "mac"];

/// Returns the keyword by which a pod must name `instance_type` to get it, or `None` if the type is allowed by default.
pub(super) fn get_opt_in_keyword(instance_type: &InstanceType) -> Option<&str> {
    let family = instance_type.family();
    if is_metal(instance_type) {
        return Some("metal");
    }
    if family.ends_with("-flex") {
        return Some("flex");
    }
    let series = get_series(family);
    // Xen types with GPUs are allowed by default, because no newer type has a single V100.
    let is_special_or_legacy =
        instance_type.gpus() == 0 && (SPECIAL_HARDWARE_SERIES.contains(&series) || is_xen(&instance_type.name));
    (series == BURSTABLE_SERIES || is_special_or_legacy).then_some(family)
}

pub(super) fn is_metal(instance_type: &InstanceType) -> bool {
    instance_type.name.contains(".metal")
}

/// Returns the resource that an instance type's volume attachment limit applies to.
pub(super) fn get_volume_attachment_resource() -> Resource {
    to_attachment_resource(labels::EBS_DRIVER)
}

pub(super) fn requires_node_in_every_zone(settings: &Settings) -> bool {
    settings.aws.bin_packing_zone_spread
}
