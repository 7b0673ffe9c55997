//! Reads the account resources that launch templates and launch requests refer to.

pub mod cluster;
pub mod images;
pub mod network;
pub mod nodes;
pub mod routes;

use berth_config::Settings;

pub use self::{cluster::Cluster, images::ImageVariant, network::Subnet};
use self::{images::Images, network::Network};
use crate::{Error, clients::Clients};

/// The cluster, network and images that nodes are launched with.
pub struct LaunchEnvironment {
    pub cluster: Cluster,
    pub network: Network,
    pub subnets: Vec<Subnet>,
    pub security_groups: Vec<String>,
    pub images: Images,
}

impl LaunchEnvironment {
    pub async fn read(clients: &Clients, settings: &Settings) -> Result<Self, Error> {
        let cluster = cluster::describe(clients, &settings.aws).await?;
        let network = Network::describe(clients, &cluster, settings).await?;
        let (subnets, security_groups, images) = tokio::try_join!(
            network.select_subnets(clients, &cluster, &settings.aws),
            network.select_security_groups(clients, &cluster, &settings.aws),
            Images::resolve(clients, &cluster, settings),
        )?;
        Ok(Self { cluster, network, subnets, security_groups, images })
    }
}
