//! The cluster's existing nodes, whose network is known to work.

use std::cmp::Reverse;

use aws_sdk_ec2::types as ec2;
use berth_config::Settings;
use itertools::Itertools;
use jiff::Timestamp;

use super::Cluster;
use crate::{
    CallError,
    clients::{Clients, filter},
    instances, tags,
};

#[derive(Debug, Default)]
pub struct ExistingNodes {
    /// Empty if the cluster has no EC2 nodes besides berth's, as on Fargate.
    pub subnet_ids: Vec<String>,
    /// The sorted groups of a typical node that berth did not launch.
    pub security_groups: Option<Vec<String>>,
}

impl ExistingNodes {
    pub async fn describe(clients: &Clients, cluster: &Cluster, settings: &Settings) -> Result<Self, CallError> {
        let filters = vec![
            filter("tag-key", [tags::build_cluster_key(&cluster.name)]),
            filter("instance-state-name", ["running"]),
            filter("vpc-id", [&cluster.vpc]),
        ];
        let found = instances::describe(clients, filters).await?;
        let (managed, unmanaged): (Vec<_>, Vec<_>) =
            found.iter().partition(|it| instances::is_managed(it, &settings.aws));
        if unmanaged.is_empty() {
            return Ok(Self::default());
        }
        // berth terminates an instance that has no Node after `launch.joinDeadline`, so an older one has joined.
        let is_registered = |instance: &&ec2::Instance| {
            let age_seconds = instance.launch_time().map(|time| Timestamp::now().as_second() - time.secs());
            age_seconds.is_some_and(|age| u64::try_from(age).unwrap_or(0) > settings.launch.join_deadline.0.as_secs())
        };
        let registered = managed.into_iter().filter(is_registered).chain(unmanaged.iter().copied());
        let list_groups = |instance: &&ec2::Instance| {
            instance.security_groups().iter().filter_map(|group| group.group_id.clone()).sorted().collect()
        };
        Ok(Self {
            subnet_ids: registered.filter_map(|instance| instance.subnet_id.clone()).unique().collect(),
            security_groups: select_typical_groups(unmanaged.iter().map(list_groups)),
        })
    }
}

/// Returns the most common of `sets` that has no other set as a subset, so that new nodes do not inherit one node
/// group's additional access.
fn select_typical_groups(sets: impl Iterator<Item = Vec<String>>) -> Option<Vec<String>> {
    let counts = sets.filter(|set| !set.is_empty()).counts();
    let is_minimal =
        |set: &Vec<String>| !counts.keys().any(|other| other != set && other.iter().all(|id| set.contains(id)));
    let minimal = counts.iter().filter(|(set, _)| is_minimal(set));
    minimal.min_by_key(|(set, count)| (Reverse(**count), set.len(), *set)).map(|(set, _)| set.clone())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_extra_groups_nor_a_stray_instance_are_typical() {
        let select = |nodes: &[&str]| {
            let sets = nodes.iter().map(|groups| groups.split('+').map(String::from).collect());
            select_typical_groups(sets).map(|groups| groups.join("+"))
        };
        assert_eq!(select(&["database+node", "database+node", "node"]).unwrap(), "node");
        assert_eq!(select(&["bastion", "group+shared", "group+shared"]).unwrap(), "group+shared");
        assert_eq!(select(&[]), None);
    }
}
