//! The free IP addresses of each subnet, minus those reserved for in-flight launches.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use berth_cloudprovider::catalog::InstanceTypeSpec;

use crate::launch_environment::{Cluster, Subnet};

/// After this duration a node has booted, and EC2's count of free addresses accounts for its pods.
const RESERVATION_TTL: Duration = Duration::from_secs(180);
const MIN_ADDRESSES_PER_NODE: u32 = 20;

/// Returns the IP addresses that a new node of `spec` needs, or the minimum for any type if `spec` is `None`.
pub fn count_per_node(cluster: &Cluster, spec: Option<&InstanceTypeSpec>, settings: &berth_config::AwsConfig) -> u32 {
    // The VPC CNI attaches a warm ENI when the first pod starts.
    let of_two_enis = spec.map(|it| 2 * (it.get_pods_per_eni() + 1));
    match settings.addresses_per_node {
        _ if cluster.is_ipv6() => 1,
        Some(count) => count.get(),
        None => of_two_enis.unwrap_or(0).max(MIN_ADDRESSES_PER_NODE),
    }
}

pub struct SubnetCapacity {
    /// Under the `aws` settings.
    default_subnets: Vec<Subnet>,
    subnets_by_class: BTreeMap<String, Vec<Subnet>>,
    min_per_node: u32,
    /// By client token, or by the id of a subnet that is avoided.
    reservations: BTreeMap<String, AddressReservation>,
}

struct AddressReservation {
    subnet: String,
    address_count: u32,
    creation_time: Instant,
    ttl: Duration,
}

impl AddressReservation {
    fn is_active(&self) -> bool {
        self.creation_time.elapsed() < self.ttl
    }
}

impl SubnetCapacity {
    pub fn new(default_subnets: Vec<Subnet>, min_per_node: u32) -> Self {
        Self { default_subnets, subnets_by_class: BTreeMap::new(), min_per_node, reservations: BTreeMap::new() }
    }

    fn list_subnets(&self, node_class: Option<&str>) -> &[Subnet] {
        node_class.map_or(&self.default_subnets, |name| self.subnets_by_class.get(name).map_or(&[], Vec::as_slice))
    }

    pub fn update(&mut self, node_class: Option<&str>, subnets: Vec<Subnet>) {
        match node_class {
            None => self.default_subnets = subnets,
            Some(name) if subnets.is_empty() => _ = self.subnets_by_class.remove(name),
            Some(name) => _ = self.subnets_by_class.insert(name.to_owned(), subnets),
        }
        self.reservations.retain(|_, reservation| reservation.is_active());
    }

    fn count_available_addresses(&self, subnet: &Subnet) -> u32 {
        let reservations =
            self.reservations.values().filter(|reservation| reservation.subnet == subnet.id && reservation.is_active());
        reservations.fold(subnet.free_addresses, |count, reservation| count.saturating_sub(reservation.address_count))
    }

    pub fn find_subnet_with_most_addresses(&self, node_class: Option<&str>, zone: &str) -> Option<&Subnet> {
        self.list_subnets(node_class)
            .iter()
            .filter(|subnet| *subnet.zone == *zone)
            .rev()
            .max_by_key(|it| self.count_available_addresses(it))
    }

    /// Returns how many nodes fit in the subnet of `zone` with the most addresses, since a launch request uses one
    /// subnet.
    pub fn count_nodes(&self, node_class: Option<&str>, zone: &str, addresses_per_node: u32) -> u32 {
        self.find_subnet_with_most_addresses(node_class, zone)
            .map_or(0, |subnet| self.count_available_addresses(subnet) / addresses_per_node)
    }

    pub fn count_nodes_by_zone(&self, node_class: Option<&str>) -> BTreeMap<Arc<str>, u32> {
        let subnets = self.list_subnets(node_class).iter();
        subnets.map(|it| (it.zone.clone(), self.count_nodes(node_class, &it.zone, self.min_per_node))).collect()
    }

    /// Reserves `address_count` addresses of `subnet`, replacing any reservation with the same `token`.
    pub fn reserve_addresses(&mut self, token: &str, subnet: &str, address_count: u32) {
        let reservation = AddressReservation {
            subnet: subnet.to_owned(),
            address_count,
            creation_time: Instant::now(),
            ttl: RESERVATION_TTL,
        };
        self.reservations.insert(token.to_owned(), reservation);
    }

    /// Excludes `subnet` from launch requests for `duration`.
    pub fn avoid_subnet(&mut self, subnet: &str, ttl: Duration) {
        let reservation = AddressReservation {
            subnet: subnet.to_owned(),
            address_count: u32::MAX,
            creation_time: Instant::now(),
            ttl,
        };
        self.reservations.insert(subnet.to_owned(), reservation);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::launch_environment::routes::Egress;

    #[test]
    fn reservations_change_the_selected_subnet() {
        let subnet = |id: &str, free_addresses| Subnet {
            id: id.into(),
            zone: "a".into(),
            zone_id: None,
            cidr: String::new(),
            free_addresses,
            egress: Egress::Available,
        };
        let mut capacity = SubnetCapacity::new(vec![subnet("small", 100), subnet("large", 250)], 20);
        let select_subnet = |capacity: &SubnetCapacity| {
            (
                capacity.find_subnet_with_most_addresses(None, "a").unwrap().id.clone(),
                capacity.count_nodes_by_zone(None)["a"],
            )
        };
        assert_eq!(select_subnet(&capacity), ("large".into(), 12));
        capacity.reserve_addresses("first", "large", 200);
        assert_eq!(select_subnet(&capacity), ("small".into(), 5));
        capacity.reserve_addresses("first", "large", 20);
        assert_eq!(select_subnet(&capacity), ("large".into(), 11));
        capacity.avoid_subnet("large", RESERVATION_TTL);
        assert_eq!(select_subnet(&capacity), ("small".into(), 5));
    }
}
