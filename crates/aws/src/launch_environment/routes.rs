//! Whether a node in a subnet reaches EC2 and ECR, without which it cannot join.

use aws_sdk_ec2::types::{self as ec2, RouteState};

use super::{Cluster, nodes::ExistingNodes};
use crate::{
    CallError,
    clients::{Clients, filter},
};

/// The suffixes of the VPC endpoints that replace a default route.
const REQUIRED_ENDPOINTS: [&str; 4] = [".ec2", ".ecr.api", ".ecr.dkr", ".s3"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Egress {
    Available,
    NoRoute,
    /// The default route is to an internet gateway, and the subnet assigns no public addresses.
    NoPublicAddress,
    /// The route tables could not be read.
    Unknown,
}

pub struct Routes {
    tables: Vec<ec2::RouteTable>,
    /// False in a VPC that has endpoints, or whose nodes work without one, as through a proxy.
    needs_default_route: bool,
}

impl Routes {
    pub async fn describe(clients: &Clients, cluster: &Cluster, nodes: &ExistingNodes) -> Result<Self, CallError> {
        let tables = clients.ec2.describe_route_tables().filters(filter("vpc-id", [&cluster.vpc]));
        let endpoints = clients.ec2.describe_vpc_endpoints().filters(filter("vpc-id", [&cluster.vpc]));
        let (tables, endpoints) = tokio::try_join!(
            clients.call("ec2:DescribeRouteTables", tables.into_paginator().items().send().try_collect()),
            clients.call("ec2:DescribeVpcEndpoints", endpoints.into_paginator().items().send().try_collect()),
        )?;
        let services: Vec<_> = endpoints.iter().filter_map(ec2::VpcEndpoint::service_name).collect();
        let has_endpoints = REQUIRED_ENDPOINTS.iter().all(|suffix| services.iter().any(|name| name.ends_with(suffix)));
        let mut routes = Self { tables, needs_default_route: false };
        routes.needs_default_route =
            !has_endpoints && nodes.subnet_ids.iter().all(|id| routes.find_default_route(id).is_some());
        Ok(routes)
    }

    pub fn get_egress(&self, subnet: &ec2::Subnet) -> Egress {
        let is_to_internet_gateway = |route: &ec2::Route| route.gateway_id().is_some_and(|id| id.starts_with("igw-"));
        match self.find_default_route(subnet.subnet_id().unwrap_or_default()) {
            _ if !self.needs_default_route => Egress::Available,
            None => Egress::NoRoute,
            Some(route) if is_to_internet_gateway(route) && subnet.map_public_ip_on_launch() != Some(true) => {
                Egress::NoPublicAddress
            }
            Some(_) => Egress::Available,
        }
    }

    /// A subnet that is associated with no table uses the VPC's main one.
    fn find_default_route(&self, subnet_id: &str) -> Option<&ec2::Route> {
        let find_table = |matches: &dyn Fn(&ec2::RouteTableAssociation) -> bool| {
            self.tables.iter().find(|table| table.associations().iter().any(matches))
        };
        let table = find_table(&|it| it.subnet_id() == Some(subnet_id))
            .or_else(|| find_table(&|it| it.main() == Some(true)))?;
        table.routes().iter().find(|route| {
            route.destination_cidr_block() == Some("0.0.0.0/0") && route.state() != Some(&RouteState::Blackhole)
        })
    }
}
