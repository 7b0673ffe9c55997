//! The subnets and security groups of a class, all in the cluster's VPC.

use aws_sdk_ec2::types::Filter;
use berth_api::node_class::{ResolvedSecurityGroup, SecurityGroupSelectorTerm, SubnetSelectorTerm, Tags};
use futures::future::try_join_all;
use itertools::Itertools;

use crate::{
    Error,
    clients::{Clients, filter},
    launch_environment::{
        Cluster, Subnet,
        network::{describe_security_groups, describe_subnets},
        routes::Egress,
    },
};

/// Returns the filters of one term. `fields` pairs filter names with the term's values. An empty tag value matches any.
pub fn build_filters<'a>(tags: &Tags, fields: impl IntoIterator<Item = (&'a str, Option<&'a String>)>) -> Vec<Filter> {
    let by_tag = tags.iter().map(|(key, value)| match value.as_str() {
        "" | "*" => filter("tag-key", [key]),
        _ => filter(format!("tag:{key}"), [value]),
    });
    by_tag.chain(fields.into_iter().filter_map(|(name, value)| Some(filter(name, [value?])))).collect()
}

fn require_any<T>(found: Vec<T>, field: &'static str, cluster: &Cluster) -> Result<Vec<T>, Error> {
    if found.is_empty() {
        return Err(Error::setting(
            field,
            format_args!("no term matches anything in the cluster's VPC, {}", cluster.vpc),
        ));
    }
    Ok(found)
}

pub async fn select_subnets(
    clients: &Clients,
    cluster: &Cluster,
    terms: &[SubnetSelectorTerm],
) -> Result<Vec<Subnet>, Error> {
    let calls = terms.iter().map(|term| {
        let filters = build_filters(&term.tags, [("subnet-id", term.id.as_ref()), ("vpc-id", Some(&cluster.vpc))]);
        describe_subnets(clients, filters)
    });
    let found = try_join_all(calls).await?;
    let subnets = found.iter().flatten().filter_map(|subnet| Subnet::convert(subnet, Egress::Unknown));
    let subnets = subnets.sorted_by(|a, b| a.id.cmp(&b.id)).dedup_by(|a, b| a.id == b.id);
    require_any(subnets.collect(), "spec.subnetSelectorTerms", cluster)
}

pub async fn select_security_groups(
    clients: &Clients,
    cluster: &Cluster,
    terms: &[SecurityGroupSelectorTerm],
) -> Result<Vec<ResolvedSecurityGroup>, Error> {
    let calls = terms.iter().map(|term| {
        let fields =
            [("group-id", term.id.as_ref()), ("group-name", term.name.as_ref()), ("vpc-id", Some(&cluster.vpc))];
        describe_security_groups(clients, build_filters(&term.tags, fields))
    });
    let found = try_join_all(calls).await?.into_iter().flatten();
    let groups = found
        .filter_map(|it| Some(ResolvedSecurityGroup { id: it.group_id?, name: it.group_name.unwrap_or_default() }));
    require_any(groups.sorted_by(|a, b| a.id.cmp(&b.id)).dedup().collect(), "spec.securityGroupSelectorTerms", cluster)
}
