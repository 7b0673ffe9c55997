//! Block device mappings.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{AmiFamily, EC2NodeClassSpec, is_default};
use crate::quantity::Quantity;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BlockDeviceMapping {
    /// Such as `/dev/xvda`.
    pub device_name: String,
    /// Whether this volume holds the kubelet's root directory, and so determines the node's ephemeral storage.
    #[serde(default, skip_serializing_if = "is_default")]
    pub root_volume: bool,
    #[serde(default)]
    #[schemars(!default)]
    pub ebs: EbsVolume,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EbsVolume {
    /// A quantity such as `100Gi`, rounded up to whole GiB. Required unless `snapshotID` is set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume_size: Option<String>,
    /// Defaults to `gp3`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume_type: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = i32::MAX))]
    pub iops: Option<i32>,
    /// In MiB/s.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = i32::MAX))]
    pub throughput: Option<i32>,
    /// Defaults to true.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encrypted: Option<bool>,
    #[serde(rename = "kmsKeyID", skip_serializing_if = "Option::is_none")]
    pub kms_key_id: Option<String>,
    #[serde(rename = "snapshotID", skip_serializing_if = "Option::is_none")]
    pub snapshot_id: Option<String>,
    /// The rate at which the snapshot is copied to the volume, in MiB/s.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 100, max = 300))]
    pub volume_initialization_rate: Option<i32>,
    /// Defaults to true.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delete_on_termination: Option<bool>,
}

impl EbsVolume {
    /// `None` if `volumeSize` is absent or not a quantity.
    pub fn get_size_gib(&self) -> Option<u64> {
        Some(self.volume_size.as_ref()?.parse::<Quantity>().ok()?.mib().div_ceil(1 << 10))
    }
}

impl EC2NodeClassSpec {
    /// The size of the EKS-optimized images' own data volume.
    pub const DEFAULT_DISK_GIB: u64 = 20;

    /// Returns the size of the volume for container images and ephemeral storage.
    pub fn get_data_disk_gib(&self) -> u64 {
        let find_device = |name: &str| self.block_device_mappings.iter().find(|disk| disk.device_name == name);
        let marked = self.block_device_mappings.iter().find(|disk| disk.root_volume);
        let data_disk = marked.or_else(|| match self.get_family() {
            AmiFamily::Bottlerocket => find_device("/dev/xvdb"),
            AmiFamily::Custom => self.block_device_mappings.last(),
            _ => find_device("/dev/xvda"),
        });
        data_disk.and_then(|disk| disk.ebs.get_size_gib()).unwrap_or(Self::DEFAULT_DISK_GIB)
    }
}
