//! Whether new nodes get an address, and reach AWS, the API server and CoreDNS.

use std::net::Ipv4Addr;

use aws_sdk_ec2::types::{IpPermission, SecurityGroup};
use itertools::Itertools;

use super::{CheckStatus, Report};
use crate::{
    clients::{Clients, filter},
    launch_environment::{
        Cluster, Subnet,
        network::{Network, describe_security_groups},
        routes::Egress,
    },
    subnet_capacity,
};

/// A protocol as EC2 names it, and a port.
type Port = (&'static str, i32);
const HTTPS: Port = ("tcp", 443);
const DNS: Port = ("udp", 53);

pub fn check_addresses(report: &mut Report, subnets: &[Subnet], cluster: &Cluster, settings: &berth_config::AwsConfig) {
    let count_nodes =
        |subnet: &Subnet| subnet.free_addresses / subnet_capacity::count_per_node(cluster, None, settings);
    let verdict = if subnets.iter().any(|it| count_nodes(it) > 0) { CheckStatus::Warning } else { CheckStatus::Failed };
    for zone in subnets.iter().map(|subnet| &subnet.zone).sorted().dedup() {
        let in_zone = || subnets.iter().filter(|subnet| subnet.zone == *zone);
        let (node_count, ids) = (in_zone().map(count_nodes).sum::<u32>(), in_zone().map(|it| &it.id).join(", "));
        let detail = format!("{zone} has addresses for {node_count} nodes in {ids}");
        match node_count {
            0 => report.add_finding(
                "subnets",
                verdict,
                detail,
                "add a subnet to aws.subnetIds, or lower aws.addressesPerNode",
            ),
            _ => report.add_success("subnets", detail),
        }
    }
}

pub fn check_routes(report: &mut Report, subnets: &[Subnet], network: &Network) -> Option<()> {
    report.record_error("routes", CheckStatus::Warning, network.routes.as_ref().map_err(Clone::clone))?;
    let problems = [
        (Egress::NoRoute, "no default route, and the VPC lacks an endpoint for ec2, ecr.api, ecr.dkr or s3"),
        (Egress::NoPublicAddress, "a default route to an internet gateway, but no automatic public addresses"),
    ];
    for (egress, problem) in problems {
        let ids = subnets.iter().filter(|subnet| subnet.egress == egress).map(|subnet| &subnet.id).join(", ");
        if !ids.is_empty() {
            let fix = "route 0.0.0.0/0 to a NAT gateway, or name other subnets in aws.subnetIds";
            report.add_finding(
                "routes",
                CheckStatus::Failed,
                format_args!("no node can join from {ids}: {problem}"),
                fix,
            );
        }
    }
    if subnets.iter().all(|subnet| subnet.egress == Egress::Available) {
        report.add_success("routes", "every subnet has a default route or VPC endpoints");
    }
    Some(())
}

/// `group_ids` and `subnets` are those of new nodes.
pub async fn check_traffic(
    report: &mut Report,
    clients: &Clients,
    (cluster, network): (&Cluster, &Network),
    group_ids: &[String],
    subnets: &[Subnet],
) -> Option<()> {
    const SUBJECT: &str = "security groups";
    let control_plane = cluster.security_group.iter().chain(&cluster.additional_security_groups).cloned().collect_vec();
    let existing = network.nodes.security_groups.as_deref();
    let all_ids = group_ids.iter().chain(&control_plane).chain(existing.unwrap_or_default()).unique();
    let groups = describe_security_groups(clients, vec![filter("group-id", all_ids)]).await;
    let groups = report.record_error(SUBJECT, CheckStatus::Warning, groups)?;
    let list_rules = |ids: &[String], direction: fn(&SecurityGroup) -> &[IpPermission], port: Port| {
        let selected = groups.iter().filter(|group| group.group_id.as_ref().is_some_and(|id| ids.contains(id)));
        selected.flat_map(direction).filter(|rule| covers_port(rule, port)).collect_vec()
    };
    let allows_ingress = |ids: &[String], port: Port| {
        let rules = list_rules(ids, SecurityGroup::ip_permissions, port);
        subnets.iter().all(|subnet| rules.iter().any(|rule| covers_source(rule, group_ids, subnet)))
    };
    let problems = [
        (
            list_rules(group_ids, SecurityGroup::ip_permissions_egress, HTTPS).is_empty(),
            "no node can join: no outbound rule allows TCP port 443",
        ),
        (
            list_rules(group_ids, SecurityGroup::ip_permissions_egress, DNS).is_empty(),
            "pods cannot resolve names: no outbound rule allows UDP port 53",
        ),
        (
            cluster.has_private_endpoint && !allows_ingress(&control_plane, HTTPS),
            "no node can join: the control plane's groups do not admit TCP port 443",
        ),
        (
            existing.is_some_and(|ids| !allows_ingress(ids, DNS)),
            "pods cannot resolve names: the existing nodes' groups do not admit UDP port 53",
        ),
    ];
    let expected = existing.map(|ids| format!("; the existing nodes have {}", ids.join(", "))).unwrap_or_default();
    for (_, problem) in problems.iter().filter(|(applies, _)| *applies) {
        let fix = format_args!("add that rule, or change aws.securityGroupIds{expected}");
        report.add_finding(SUBJECT, CheckStatus::Failed, format_args!("{problem} from {}", group_ids.join(", ")), fix);
    }
    Some(())
}

fn covers_port(rule: &IpPermission, (protocol, port): Port) -> bool {
    let range = rule.from_port().unwrap_or(0)..=rule.to_port().unwrap_or(i32::MAX);
    rule.ip_protocol() == Some("-1") || rule.ip_protocol() == Some(protocol) && range.contains(&port)
}

/// Prefix lists and IPv6 ranges are not resolved, and count as a match.
fn covers_source(rule: &IpPermission, group_ids: &[String], subnet: &Subnet) -> bool {
    rule.user_id_group_pairs().iter().any(|pair| pair.group_id.as_ref().is_some_and(|id| group_ids.contains(id)))
        || rule.ip_ranges().iter().filter_map(|range| range.cidr_ip()).any(|cidr| contains_cidr(cidr, &subnet.cidr))
        || !rule.prefix_list_ids().is_empty()
        || !rule.ipv6_ranges().is_empty()
}

fn contains_cidr(outer: &str, inner: &str) -> bool {
    let parse = |cidr: &str| {
        let (address, length) = cidr.split_once('/')?;
        Some((address.parse::<Ipv4Addr>().ok()?.to_bits(), length.parse::<u32>().ok()?))
    };
    parse(outer).zip(parse(inner)).is_some_and(|((outer, outer_length), (inner, inner_length))| {
        outer_length <= inner_length && (outer ^ inner).leading_zeros() >= outer_length
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_must_contain_the_whole_subnet() {
        let ranges = ["0.0.0.0/0", "10.0.0.0/8", "10.1.0.0/16", "10.1.0.0/17", "10.2.0.0/16"];
        assert_eq!(ranges.map(|range| contains_cidr(range, "10.1.0.0/16")), [true, true, true, false, false]);
    }
}
