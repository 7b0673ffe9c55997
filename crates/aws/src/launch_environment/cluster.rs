use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use aws_sdk_eks::types::{self as eks, AuthenticationMode};

use crate::{Error, clients::Clients};

#[derive(Clone, Debug, Default)]
pub struct Cluster {
    pub name: String,
    pub version: String,
    pub endpoint: String,
    /// In base64, as EKS returns it and as user data requires it.
    pub certificate_authority: String,
    pub service_cidr: String,
    /// The address of the `kube-dns` Service.
    pub dns_address: Option<IpAddr>,
    pub vpc: String,
    pub subnet_ids: Vec<String>,
    /// The cluster security group, which EKS creates.
    pub security_group: Option<String>,
    /// The control plane's other security groups.
    pub additional_security_groups: Vec<String>,
    /// Whether nodes reach the API server inside the VPC, through the control plane's security groups.
    pub has_private_endpoint: bool,
    /// `None` if EKS does not report it.
    pub authentication: Option<AuthenticationMode>,
}

impl Cluster {
    pub fn is_ipv6(&self) -> bool {
        self.service_cidr.contains(':')
    }
}

/// EKS gives cluster DNS the tenth address of the service range.
fn get_dns_address(service_cidr: &str) -> Option<IpAddr> {
    Some(match service_cidr.split_once('/')?.0.parse().ok()? {
        IpAddr::V4(first) => Ipv4Addr::from_bits(first.to_bits() | 10).into(),
        IpAddr::V6(first) => Ipv6Addr::from_bits(first.to_bits() | 10).into(),
    })
}

pub async fn describe(clients: &Clients, settings: &berth_config::AwsConfig) -> Result<Cluster, Error> {
    let (name, region) = (&settings.cluster_name, &clients.region);
    let response = clients.call("eks:DescribeCluster", clients.eks.describe_cluster().name(name).send()).await;
    let missing = format!("{region} has no EKS cluster {name:?}; check the name and aws.region");
    let response =
        response.map_err(|error| error.map_code_to_setting("ResourceNotFoundException", "aws.clusterName", missing))?;
    let not_active_error =
        || Error::setting("aws.clusterName", format_args!("{name} has no endpoint yet; wait until it is ACTIVE"));
    response.cluster.and_then(convert_cluster).ok_or_else(not_active_error)
}

fn convert_cluster(cluster: eks::Cluster) -> Option<Cluster> {
    let (network, vpc) = (cluster.kubernetes_network_config?, cluster.resources_vpc_config?);
    let service_cidr = network.service_ipv6_cidr.or(network.service_ipv4_cidr)?;
    Some(Cluster {
        name: cluster.name?,
        version: cluster.version?,
        endpoint: cluster.endpoint?,
        certificate_authority: cluster.certificate_authority?.data?,
        dns_address: get_dns_address(&service_cidr),
        service_cidr,
        vpc: vpc.vpc_id?,
        subnet_ids: vpc.subnet_ids.unwrap_or_default(),
        security_group: vpc.cluster_security_group_id,
        additional_security_groups: vpc.security_group_ids.unwrap_or_default(),
        has_private_endpoint: vpc.endpoint_private_access,
        authentication: cluster.access_config.and_then(|access| access.authentication_mode),
    })
}
