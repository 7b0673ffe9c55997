//! The Describe calls for the VPC.

use serde_json::{Value, json};

use super::{
    build_tag_set,
    listing::{Filters, get_page_size, parse_selection},
};
use crate::aws::{
    account::Account,
    vpc::{Rule, Subnet, VPC},
    wire::{ApiResult, Parameters, paginate_by_index},
};

pub fn describe_subnets(account: &mut Account, request: &Parameters) -> ApiResult {
    let filters = Filters::new(request, &["subnet-id", "vpc-id", "availability-zone", "state"])?;
    let exists = |id: &str| account.vpc.subnets.iter().any(|subnet| subnet.id == id);
    let selected_ids = parse_selection(request, "SubnetId", "InvalidSubnetID.NotFound", exists)?;
    let subnets = account.vpc.subnets.iter().filter_map(|subnet| {
        let tags = subnet.get_tags(&account.config.cluster_name);
        let fields =
            [("subnet-id", &*subnet.id), ("vpc-id", VPC), ("availability-zone", &subnet.zone), ("state", "available")];
        (selected_ids.contains(&subnet.id) && filters.matches(&fields, &tags)).then(|| {
            json!({
                "subnetId": subnet.id, "vpcId": VPC, "availabilityZone": subnet.zone, "state": "available",
                "availabilityZoneId": account.get_zone_id(&subnet.zone),
                "cidrBlock": subnet.cidr, "availableIpAddressCount": account.count_free_addresses(&subnet.id),
                "mapPublicIpOnLaunch": subnet.public, "tagSet": build_tag_set(&tags),
            })
        })
    });
    let (subnets, next) =
        paginate_by_index(subnets, request.get_text("NextToken"), get_page_size(account, request, 1000)?);
    Ok(json!({ "subnetSet": subnets, "nextToken": next }))
}

pub fn describe_security_groups(account: &mut Account, request: &Parameters) -> ApiResult {
    let filters = Filters::new(request, &["group-id", "group-name", "vpc-id"])?;
    let selected_ids =
        parse_selection(request, "GroupId", "InvalidGroup.NotFound", |id| account.vpc.has_security_group(id))?;
    let describe_rule = |rule: &Rule| {
        let (protocol, port) = rule.port.unzip();
        json!({
            "ipProtocol": protocol.unwrap_or("-1"), "fromPort": port, "toPort": port,
            "groups": [{ "groupId": rule.source }],
        })
    };
    let groups = account.vpc.security_groups.iter().filter_map(|group| {
        let tags = group.get_tags(&account.config.cluster_name);
        let fields = [("group-id", group.id), ("group-name", group.name), ("vpc-id", VPC)];
        (selected_ids.contains(group.id) && filters.matches(&fields, &tags)).then(|| {
            json!({
                "groupId": group.id, "groupName": group.name, "vpcId": VPC, "tagSet": build_tag_set(&tags),
                "ipPermissions": group.ingress.iter().map(describe_rule).collect::<Value>(),
                "ipPermissionsEgress": [{ "ipProtocol": "-1", "ipRanges": [{ "cidrIp": "0.0.0.0/0" }] }],
            })
        })
    });
    Ok(json!({ "securityGroupInfo": groups.collect::<Value>() }))
}

/// Subnets without a default route use the main table, with which they have no explicit association.
pub fn describe_route_tables(account: &mut Account, request: &Parameters) -> ApiResult {
    Filters::new(request, &["vpc-id"])?;
    let local = json!({ "destinationCidrBlock": "10.0.0.0/8", "gatewayId": "local", "state": "active" });
    let describe_table = |subnet: &Subnet| {
        let (field, target) = if subnet.public { ("gatewayId", "igw-1") } else { ("natGatewayId", "nat-1") };
        let default = json!({ "destinationCidrBlock": "0.0.0.0/0", field: target, "state": "active" });
        json!({ "associationSet": [{ "subnetId": subnet.id, "main": false }], "routeSet": [local, default] })
    };
    let main = json!({ "associationSet": [{ "main": true }], "routeSet": [local] });
    let tables = account.vpc.subnets.iter().filter(|subnet| subnet.has_default_route()).map(describe_table);
    Ok(json!({ "routeTableSet": tables.chain([main]).collect::<Value>() }))
}

pub fn describe_endpoints(account: &mut Account, request: &Parameters) -> ApiResult {
    Filters::new(request, &["vpc-id"])?;
    let services = ["ec2", "ecr.api", "ecr.dkr", "s3"].into_iter().filter(|_| account.faults.has_vpc_endpoints);
    let endpoints = services.map(|name| json!({ "serviceName": format!("com.amazonaws.{}.{name}", account.region()) }));
    Ok(json!({ "vpcEndpointSet": endpoints.collect::<Value>() }))
}
