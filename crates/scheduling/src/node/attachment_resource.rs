//! The resource that represents a node's volume attachments for one CSI driver.

use berth_api::{labels, resources::Resource};

pub(crate) const IN_TREE_EBS: &str = "kubernetes.io/aws-ebs";

/// Returns the resource that counts the volume attachments of `driver`.
pub(crate) fn to_attachment_resource(driver: &str) -> Resource {
    let driver = if driver == IN_TREE_EBS { labels::EBS_DRIVER } else { driver };
    Resource::Other(format!("attachable-volumes-csi-{driver}").into())
}
