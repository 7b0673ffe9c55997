//! `berth fleet status`.

use std::{collections::BTreeMap, io::Write, process::ExitCode};

use anyhow::Result;
use berth_api::{
    fleet::{Cluster, ScheduleGroup, TargetCluster},
    resources::{ResourceList, Resources},
};
use berth_fleet::FleetStatus;
use itertools::Itertools;
use kube::ResourceExt;

use crate::{
    args::kubeconfig::KubeconfigArgs,
    terminal::{self, OutputFormat, escape_control_characters, format_table},
};

#[derive(clap::Args)]
pub struct FleetStatusArgs {
    #[command(flatten)]
    hub: KubeconfigArgs,
    /// The output format
    #[arg(short, long, value_enum, default_value_t)]
    output: OutputFormat,
}

pub async fn run(args: FleetStatusArgs) -> Result<ExitCode> {
    let fleet_status = berth_fleet::fetch_status(args.hub.create_client().await?).await?;
    let problems = list_problems(&fleet_status);
    let text = match args.output {
        OutputFormat::Json => terminal::format_json(&fleet_status)?,
        OutputFormat::Table => {
            let header = ["CLUSTER", "STATE", "NODES", "CPU FREE", "GIB FREE", "GPUS FREE", "GROWS", "GROUPS"];
            let clusters = format_table(
                &header,
                &header[2..],
                fleet_status.clusters.iter().map(|cluster| format_cluster_row(cluster, &fleet_status)),
            );
            let header = ["GROUP", "OF", "OBJECTS", "STATE", "HEALTH", "CLUSTERS (PODS)"];
            let groups = format_table(
                &header,
                &["OBJECTS"],
                fleet_status.groups.iter().map(|(name, group)| format_group_row(name, group)),
            );
            let problems = problems.iter().map(|problem| escape_control_characters(problem).replace("; ", "\n  "));
            [clusters, groups].into_iter().chain(problems).join("\n\n") + "\n"
        }
    };
    terminal::write_stdout(|out| out.write_all(text.as_bytes()))?;
    Ok(ExitCode::from(u8::from(!problems.is_empty())))
}

fn format_cluster_row(cluster: &Cluster, fleet_status: &FleetStatus) -> [String; 8] {
    let (name, status) = (cluster.name_any(), cluster.status.clone().unwrap_or_default());
    let sum_resources = |nodes: &BTreeMap<String, ResourceList>| {
        let mut sum = Resources::default();
        nodes.values().for_each(|list| sum += &Resources::parse(Some(list)).unwrap_or_default());
        sum
    };
    let (available, allocatable) =
        (sum_resources(&status.available_resources), sum_resources(&status.capacity_resources));
    let format_ratio =
        |get_amount: fn(&Resources) -> u64| format!("{} of {}", get_amount(&available), get_amount(&allocatable));
    let is_on_cluster = |group: &&ScheduleGroup| group.placement.find_target(&name).is_some();
    [
        name.clone(),
        status.conditions.first().map_or("Unknown".into(), |ready| ready.reason.clone()),
        status.capacity_resources.len().to_string(),
        format!("{} of {}", available.cpu(), allocatable.cpu()),
        format_ratio(|resources| resources.memory().mib() >> 10),
        format_ratio(Resources::gpus),
        if status.autoscaled { "yes" } else { "no" }.into(),
        fleet_status.groups.values().filter(is_on_cluster).count().to_string(),
    ]
}

fn format_group_row(name: &str, group: &ScheduleGroup) -> [String; 6] {
    let format_target = |target: &TargetCluster| {
        let pod_count: u64 = target.workloads.values().map(|assignment| u64::from(assignment.replicas)).sum();
        format!("{} ({pod_count})", target.cluster)
    };
    let get_reason =
        |index: usize| group.conditions.get(index).map(|condition| condition.reason.clone()).unwrap_or_default();
    [
        name.to_owned(),
        group.id.split_once(':').map_or("", |(_, selector)| selector.trim_start_matches('/')).to_owned(),
        group.object_refs.len().to_string(),
        get_reason(0),
        get_reason(1),
        group.placement.targets.iter().map(format_target).join(", "),
    ]
}

fn list_problems(fleet_status: &FleetStatus) -> Vec<String> {
    let no_leader = fleet_status
        .leader
        .is_none()
        .then(|| "No `berth fleet` controller is the leader, so this status may be stale.".into());
    let unreachable_clusters = fleet_status.clusters.iter().filter_map(|cluster| {
        let ready = cluster.status.as_ref()?.conditions.first().filter(|ready| ready.status != "True")?;
        Some(format!("Cluster {} is unreachable: {}", cluster.name_any(), ready.message))
    });
    let overdue_tokens = fleet_status.clusters.iter().filter_map(|cluster| {
        let overdue = cluster.status.as_ref()?.conditions.iter().find(|condition| condition.reason == "Overdue")?;
        Some(format!("Cluster {}: {}", cluster.name_any(), overdue.message))
    });
    let invalid_policies =
        fleet_status.invalid_policies.iter().map(|(name, error)| format!("Policy {name} is invalid: {error}"));
    let group_problems = fleet_status.groups.iter().flat_map(|(name, group)| {
        let abnormal = group
            .conditions
            .iter()
            .filter(|condition| !condition.message.is_empty() && !matches!(&*condition.reason, "Placed" | "Split"));
        abnormal.map(move |condition| format!("Group {name}: {}", condition.message))
    });
    no_leader
        .into_iter()
        .chain(unreachable_clusters)
        .chain(overdue_tokens)
        .chain(invalid_policies)
        .chain(group_problems)
        .collect()
}
