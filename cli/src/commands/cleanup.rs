//! `berth cleanup`: what the chart runs once it has been uninstalled.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use berth_scaler::uninstall::{self, CleanupReport, InstanceNodeState, RemainingInstance, UninstallOptions};
use itertools::Itertools;

use crate::{
    args::{kubeconfig::KubeconfigArgs, release::ReleaseArgs},
    terminal,
};

#[derive(clap::Args)]
pub struct CleanupArgs {
    #[command(flatten)]
    cluster: KubeconfigArgs,
    #[command(flatten)]
    release: ReleaseArgs,
    /// How long to wait for instances that are still booting, to take the start-up taint off their Nodes
    #[arg(long, value_name = "DURATION", default_value = "2m")]
    wait: humantime::Duration,
}

pub async fn run(CleanupArgs { cluster, release, wait }: CleanupArgs) -> anyhow::Result<ExitCode> {
    let options = UninstallOptions { namespace: release.namespace, name: release.name, boot_timeout: wait.into() };
    let report = uninstall::run(cluster.create_client().await?, options).await?;
    terminal::write_stdout(|out| write_report(&report, out))?;
    Ok(if list_draining_nodes(&report).next().is_some() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn list_draining_nodes(report: &CleanupReport) -> impl Iterator<Item = &String> {
    report.instances.values().filter_map(|instance| match &instance.node_state {
        InstanceNodeState::Draining { name, .. } => Some(name),
        _ => None,
    })
}

fn write_report(report: &CleanupReport, out: &mut impl Write) -> io::Result<()> {
    let CleanupReport { instances, unschedulable_pods: stranded, pending_launch_count: unanswered } = report;
    if instances.is_empty() {
        writeln!(out, "The cluster shows no instance of berth's.")?;
    } else {
        writeln!(out, "These instances of berth's remain, and go on costing money:\n")?;
        for (id, RemainingInstance { instance_type, zone, node_state: presence }) in instances {
            let presence = match presence {
                InstanceNodeState::Node { name, pods } => format!("node {name}, pods: {pods}"),
                InstanceNodeState::Draining { name, pods } => format!("node {name} (deleted), pods: {pods}"),
                InstanceNodeState::NoNode => "no node".to_owned(),
            };
            writeln!(out, "  {}  {instance_type:<14} {zone}  {presence}", terminal::escape_control_characters(id))?;
        }
        // The line is meant for a shell, and a Node's provider id may be any text.
        let ids = instances
            .keys()
            .filter(|id| id.strip_prefix("i-").is_some_and(|suffix| suffix.chars().all(char::is_alphanumeric)));
        writeln!(
            out,
            "\nInstalling berth again takes them back. To remove them, once their pods have capacity elsewhere:\n"
        )?;
        writeln!(out, "  kubectl drain --selector berth.dev/market --ignore-daemonsets --delete-emptydir-data")?;
        writeln!(out, "  aws ec2 terminate-instances --instance-ids {}", ids.format(" "))?;
    }
    if *unanswered > 0 {
        writeln!(out, "\nLaunches that have no response yet, and may have created more instances: {unanswered}.")?;
    }
    writeln!(out, "\nEC2 has the full list, by cluster:\n")?;
    for kind in ["instances", "launch-templates"] {
        writeln!(out, "  aws ec2 describe-{kind} --filters Name=tag:berth.dev/cluster,Values=CLUSTER")?;
    }
    if !stranded.is_empty() {
        writeln!(out, "\nThese pods select berth's nodes and have none yet. Recreate those that stay Pending:\n")?;
        stranded.iter().try_for_each(|pod| writeln!(out, "  {pod}"))?;
    }
    for node in list_draining_nodes(report) {
        writeln!(
            out,
            "\nNot done: the Node {node} was deleted, and removing berth's finalizer would delete its pods."
        )?;
        writeln!(out, "Run `kubectl drain {node} --ignore-daemonsets`, and then `berth cleanup`.")?;
    }
    Ok(())
}
