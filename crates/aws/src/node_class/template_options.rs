//! The parts of a launch template that only an EC2NodeClass sets.

use aws_sdk_ec2::types::{
    ConnectionTrackingSpecificationRequest, LaunchTemplateCpuOptionsRequest, LaunchTemplateEnclaveOptionsRequest,
    LaunchTemplateInstanceMetadataOptionsRequest, LaunchTemplateInstanceMetadataTagsState,
    LaunchTemplateInstanceNetworkInterfaceSpecificationRequest, LaunchTemplatesMonitoringRequest,
    builders::RequestLaunchTemplateDataBuilder,
};
use berth_api::node_class::{BlockDeviceMapping, ConnectionTracking, EC2NodeClassSpec, MetadataOptions, Tags};
use berth_config::{Disk, Ebs};
use serde::Serialize;

/// The JSON of this struct is hashed: changing the name, order or type of a field makes every node of a class drift.
#[derive(Clone, Serialize)]
pub struct ClassOptions {
    /// They are sent with each fleet, and are here so that a change is drift.
    pub tags: Tags,
    metadata: MetadataOptions,
    has_detailed_monitoring: bool,
    has_enclaves: bool,
    has_nested_virtualization: bool,
    has_public_address: Option<bool>,
    ip_prefix_count: Option<i32>,
    connection_tracking: Option<ConnectionTracking>,
    is_ipv6: bool,
}

impl ClassOptions {
    pub fn new(spec: &EC2NodeClassSpec, is_ipv6: bool) -> Self {
        Self {
            tags: spec.tags.clone(),
            metadata: spec.metadata_options,
            has_detailed_monitoring: spec.detailed_monitoring == Some(true),
            has_enclaves: spec.has_enclaves(),
            has_nested_virtualization: spec.has_nested_virtualization(),
            has_public_address: spec.associate_public_ip_address,
            ip_prefix_count: spec.ip_prefix_count.filter(|count| *count > 0),
            connection_tracking: spec.connection_tracking,
            is_ipv6,
        }
    }

    pub fn apply(&self, data: RequestLaunchTemplateDataBuilder) -> RequestLaunchTemplateDataBuilder {
        let metadata = LaunchTemplateInstanceMetadataOptionsRequest::builder()
            .http_endpoint(<&str>::from(self.metadata.http_endpoint).into())
            .http_protocol_ipv6(<&str>::from(self.metadata.http_protocol_ipv6).into())
            .http_tokens(<&str>::from(self.metadata.http_tokens).into())
            .http_put_response_hop_limit(self.metadata.http_put_response_hop_limit.into())
            .instance_metadata_tags(LaunchTemplateInstanceMetadataTagsState::Disabled);
        let monitoring = LaunchTemplatesMonitoringRequest::builder().enabled(self.has_detailed_monitoring);
        let enclaves = LaunchTemplateEnclaveOptionsRequest::builder().enabled(true);
        let cpu_options = LaunchTemplateCpuOptionsRequest::builder().nested_virtualization("enabled".into());
        let data = (data.metadata_options(metadata.build()).monitoring(monitoring.build()))
            .set_enclave_options(self.has_enclaves.then(|| enclaves.build()))
            .set_cpu_options(self.has_nested_virtualization.then(|| cpu_options.build()));
        if self.has_public_address.is_none() && self.ip_prefix_count.is_none() && self.connection_tracking.is_none() {
            return data;
        }
        let connection_tracking = self.connection_tracking.map(|timeouts| {
            ConnectionTrackingSpecificationRequest::builder()
                .set_tcp_established_timeout(timeouts.tcp_established_timeout)
                .set_udp_stream_timeout(timeouts.udp_stream_timeout)
                .set_udp_timeout(timeouts.udp_timeout)
                .build()
        });
        // EC2 refuses a template that has both an interface and security groups outside it.
        let interface = LaunchTemplateInstanceNetworkInterfaceSpecificationRequest::builder()
            .device_index(0)
            .delete_on_termination(true)
            .set_groups(data.get_security_group_ids().clone())
            .set_associate_public_ip_address(self.has_public_address)
            .set_ipv4_prefix_count(self.ip_prefix_count.filter(|_| !self.is_ipv6))
            .set_ipv6_prefix_count(self.ip_prefix_count.filter(|_| self.is_ipv6))
            .set_connection_tracking_specification(connection_tracking);
        data.set_security_group_ids(None).network_interfaces(interface.build())
    }
}

pub fn convert_disk(mapping: &BlockDeviceMapping) -> Disk {
    let volume = mapping.ebs.clone();
    let ebs = Ebs {
        volume_size: volume.get_size_gib().and_then(|gib| gib.try_into().ok()),
        volume_type: volume.volume_type,
        iops: volume.iops,
        throughput: volume.throughput,
        encrypted: volume.encrypted,
        kms_key_id: volume.kms_key_id,
        snapshot_id: volume.snapshot_id,
        volume_initialization_rate: volume.volume_initialization_rate,
        delete_on_termination: volume.delete_on_termination,
    };
    Disk { device_name: mapping.device_name.clone(), ebs: Some(ebs), ..Disk::default() }
}
