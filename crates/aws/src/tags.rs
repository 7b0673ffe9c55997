//! The tags that identify the resources that berth manages. They are set only on creation.

use std::collections::BTreeMap;

use aws_sdk_ec2::types::{Filter, ResourceType, Tag, TagSpecification};

use crate::clients::filter;

pub const CLUSTER: &str = "berth.dev/cluster";
pub const LAUNCH: &str = "berth.dev/launch";
pub const REVISION: &str = "berth.dev/revision";

pub type Tags = BTreeMap<String, String>;

/// The name that the CloudFormation template gives the cluster's resources.
pub fn get_default_name(settings: &berth_config::AwsConfig) -> String {
    format!("berth-{}", settings.cluster_name)
}

/// The key of the tag that every node of an EKS cluster has.
pub fn build_cluster_key(cluster_name: &str) -> String {
    format!("kubernetes.io/cluster/{cluster_name}")
}

/// The tags of everything that berth creates.
pub fn build_common_tags(settings: &berth_config::AwsConfig) -> Tags {
    let mut tags = Tags::from([("Name".to_owned(), get_default_name(settings))]);
    tags.extend(settings.tags.clone());
    tags.insert(build_cluster_key(&settings.cluster_name), "owned".into());
    tags.insert(CLUSTER.into(), settings.cluster_name.clone());
    tags
}

pub fn build_specification(resource: ResourceType, tags: &Tags) -> TagSpecification {
    let tags = tags.iter().map(|(key, value)| Tag::builder().key(key).value(value).build());
    TagSpecification::builder().resource_type(resource).set_tags(Some(tags.collect())).build()
}

pub fn get_value<'a>(tags: &'a [Tag], key: &str) -> Option<&'a str> {
    tags.iter().find(|tag| tag.key() == Some(key))?.value()
}

pub fn has_cluster_tag(tags: &[Tag], settings: &berth_config::AwsConfig) -> bool {
    get_value(tags, CLUSTER) == Some(&settings.cluster_name)
}

pub fn build_ownership_filter(settings: &berth_config::AwsConfig) -> Filter {
    filter(format!("tag:{CLUSTER}"), [&settings.cluster_name])
}

/// Returns filters that match the resources with all of `tags`.
pub fn build_filters(tags: &Tags) -> impl Iterator<Item = Filter> {
    tags.iter().map(|(key, value)| filter(format!("tag:{key}"), [value]))
}
