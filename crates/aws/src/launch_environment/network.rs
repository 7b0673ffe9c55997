//! The nodes' subnets and security groups, all in the cluster's VPC.

use std::sync::Arc;

use aws_sdk_ec2::types::{self as ec2, Filter};
use berth_config::Settings;
use itertools::Itertools;

use super::{
    Cluster,
    nodes::ExistingNodes,
    routes::{Egress, Routes},
};
use crate::{
    CallError, Error,
    clients::{Clients, filter},
    tags::{self, Tags},
};

#[derive(Clone, Debug)]
pub struct Subnet {
    pub id: String,
    pub zone: Arc<str>,
    pub zone_id: Option<String>,
    pub cidr: String,
    pub free_addresses: u32,
    pub egress: Egress,
}

impl Subnet {
    pub fn convert(subnet: &ec2::Subnet, egress: Egress) -> Option<Self> {
        Some(Self {
            id: subnet.subnet_id()?.to_owned(),
            zone: subnet.availability_zone()?.into(),
            zone_id: subnet.availability_zone_id.clone(),
            cidr: subnet.cidr_block().unwrap_or_default().to_owned(),
            free_addresses: subnet.available_ip_address_count()?.try_into().ok()?,
            egress,
        })
    }
}

/// Selects resources by `tags` or by `ids`. If both are empty, it selects all in the VPC.
struct Selector<'a> {
    cluster: &'a Cluster,
    ids: &'a [String],
    tags: &'a Tags,
}

impl Selector<'_> {
    fn is_empty(&self) -> bool {
        self.ids.is_empty() && self.tags.is_empty()
    }

    fn build_filters(&self, id_filter: &str) -> Vec<Filter> {
        let by_id = (!self.ids.is_empty()).then(|| filter(id_filter, self.ids));
        tags::build_filters(self.tags).chain(by_id).chain([filter("vpc-id", [&self.cluster.vpc])]).collect()
    }

    /// EC2 filters ignore unknown IDs, so a typo would otherwise exclude a zone silently.
    fn validate_matches(&self, found: &[&str], [by_id, by_tag]: [&'static str; 2]) -> Result<(), Error> {
        let vpc = &self.cluster.vpc;
        match self.ids.iter().find(|id| !found.contains(&id.as_str())) {
            Some(id) => Err(Error::setting(by_id, format_args!("{id} is not in the cluster's VPC, {vpc}"))),
            None if !found.is_empty() => Ok(()),
            None if self.tags.is_empty() => Err(Error::setting(by_id, "the cluster has none to use; name some")),
            None => Err(Error::setting(by_tag, format_args!("nothing in {vpc} has all of these tags"))),
        }
    }
}

/// The inputs from which the default subnets and security groups are derived.
pub struct Network {
    pub nodes: ExistingNodes,
    /// An error if AWS denies the calls, as it does under the IAM policy of version 0.1.0.
    pub routes: Result<Routes, CallError>,
}

impl Network {
    pub async fn describe(clients: &Clients, cluster: &Cluster, settings: &Settings) -> Result<Self, Error> {
        let nodes = ExistingNodes::describe(clients, cluster, settings).await?;
        match Routes::describe(clients, cluster, &nodes).await {
            Err(error) if error.transient => Err(error.into()),
            routes => Ok(Self { nodes, routes }),
        }
    }

    pub async fn select_subnets(
        &self,
        clients: &Clients,
        cluster: &Cluster,
        settings: &berth_config::AwsConfig,
    ) -> Result<Vec<Subnet>, Error> {
        let selector = Selector { cluster, ids: &settings.subnet_ids, tags: &settings.subnet_tags };
        let found = describe_subnets(clients, selector.build_filters("subnet-id")).await?;
        let selected = if selector.is_empty() { self.select_defaults(&found, cluster) } else { found.iter().collect() };
        let ids: Vec<_> = selected.iter().filter_map(|subnet| subnet.subnet_id()).collect();
        selector.validate_matches(&ids, ["aws.subnetIds", "aws.subnetTags"])?;

        let subnets = selected.into_iter().filter_map(|subnet| Subnet::convert(subnet, self.get_egress(subnet)));
        Ok(subnets.sorted_by(|a, b| a.id.cmp(&b.id)).collect())
    }

    fn get_egress(&self, subnet: &ec2::Subnet) -> Egress {
        self.routes.as_ref().map_or(Egress::Unknown, |routes| routes.get_egress(subnet))
    }

    /// In each zone, the subnets of the best rank, and of those the private ones if there are any.
    fn select_defaults<'a>(&self, all: &'a [ec2::Subnet], cluster: &Cluster) -> Vec<&'a ec2::Subnet> {
        let is_in = |ids: &[String], subnet: &ec2::Subnet| subnet.subnet_id.as_ref().is_some_and(|id| ids.contains(id));
        let of_cluster = || all.iter().filter(|subnet| is_in(&cluster.subnet_ids, subnet));
        let node_subnets = &self.nodes.subnet_ids;
        // Otherwise the cluster's subnets are dedicated to the control plane.
        let are_shared = node_subnets.is_empty() || of_cluster().any(|subnet| is_in(node_subnets, subnet));
        let get_rank = |subnet: &ec2::Subnet| {
            let (egress, is_of_cluster) = (self.get_egress(subnet), is_in(&cluster.subnet_ids, subnet));
            let is_for_workloads = tags::get_value(subnet.tags(), "kubernetes.io/role/internal-elb").is_some()
                && of_cluster().any(|other| other.availability_zone == subnet.availability_zone);
            let ranks = [
                is_in(node_subnets, subnet),
                is_of_cluster && are_shared,
                is_for_workloads,
                is_of_cluster && egress == Egress::Available,
            ];
            ranks
                .into_iter()
                .position(|matches| matches)
                .filter(|_| matches!(egress, Egress::Available | Egress::Unknown))
        };
        let mut ranked: Vec<_> = all.iter().filter_map(|subnet| Some((get_rank(subnet)?, subnet))).collect();
        if ranked.is_empty() {
            // Nodes may have egress that the route tables do not show. `berth doctor` reports these subnets.
            ranked.extend(of_cluster().map(|subnet| (0, subnet)));
        }
        let by_zone = ranked.into_iter().into_group_map_by(|(_, subnet)| subnet.availability_zone()).into_values();
        let best = by_zone.flat_map(|it| it.into_iter().min_set_by_key(|(rank, subnet)| (*rank, is_public(subnet))));
        best.map(|(_, subnet)| subnet).collect()
    }

    /// Sorted, since they are part of a launch template's name.
    pub async fn select_security_groups(
        &self,
        clients: &Clients,
        cluster: &Cluster,
        settings: &berth_config::AwsConfig,
    ) -> Result<Vec<String>, Error> {
        let selector = Selector { cluster, ids: &settings.security_group_ids, tags: &settings.security_group_tags };
        let found = if selector.is_empty() {
            self.nodes.security_groups.clone().unwrap_or_else(|| Vec::from_iter(cluster.security_group.clone()))
        } else {
            let groups = describe_security_groups(clients, selector.build_filters("group-id")).await?;
            groups.into_iter().filter_map(|group| group.group_id).sorted().collect()
        };
        let found_ids: Vec<_> = found.iter().map(String::as_str).collect();
        selector.validate_matches(&found_ids, ["aws.securityGroupIds", "aws.securityGroupTags"])?;
        Ok(found)
    }
}

fn is_public(subnet: &ec2::Subnet) -> bool {
    subnet.map_public_ip_on_launch() == Some(true) || tags::get_value(subnet.tags(), "kubernetes.io/role/elb").is_some()
}

pub async fn describe_subnets(clients: &Clients, filters: Vec<Filter>) -> Result<Vec<ec2::Subnet>, CallError> {
    let request = clients.ec2.describe_subnets().set_filters(Some(filters));
    clients.call("ec2:DescribeSubnets", request.into_paginator().items().send().try_collect()).await
}

pub async fn describe_security_groups(
    clients: &Clients,
    filters: Vec<Filter>,
) -> Result<Vec<ec2::SecurityGroup>, CallError> {
    let request = clients.ec2.describe_security_groups().set_filters(Some(filters));
    clients.call("ec2:DescribeSecurityGroups", request.into_paginator().items().send().try_collect()).await
}
