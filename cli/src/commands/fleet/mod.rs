//! `berth fleet`: the hub's controller, and the commands that manage its members.

mod status;

use std::{net::SocketAddr, path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{Context, Result};
use berth_api::{fleet::ClusterSpec, scalar::KeyValueList};
use berth_fleet::{ControllerOptions, JoinOptions, LeaveOptions, MemberAccess, scheduler::SchedulerOptions};
use clap::ArgAction;

use crate::{args::kubeconfig::KubeconfigArgs, process::listen_for_shutdown};

const MAX_SETTLE_TIME: Duration = Duration::from_secs(3600);

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct FleetArgs {
    #[command(subcommand)]
    command: Option<FleetCommand>,
    #[command(flatten)]
    hub: KubeconfigArgs,
    #[command(flatten)]
    scheduling: SchedulingArgs,
    /// Where to serve /metrics, /healthz and /readyz
    #[arg(long, value_name = "ADDR", default_value = "0.0.0.0:8081")]
    metrics_listen: SocketAddr,
    /// The name of this pod or host, which must be unique among the hosts that run a controller
    #[arg(long, env = "HOSTNAME", default_value = "localhost")]
    host: String,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Fleet")]
pub struct SchedulingArgs {
    /// How long capacity is reserved for unbound pods; 0s disables reservations
    #[arg(long, value_name = "TIME", default_value = "90s")]
    capacity_reservation_ttl: humantime::Duration,
    /// Do not relocate a group that exceeds its cluster's capacity
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, require_equals = true)]
    #[arg(default_value = "false", default_missing_value = "true")]
    skip_capacity_relocate: bool,
    /// Split the replicas of a group that fits on no single cluster
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, require_equals = true)]
    #[arg(default_value = "false", default_missing_value = "true")]
    multi_cluster_capacity: bool,
    /// Label pod templates elotl-luna=true, so that a member's berth adds nodes for them
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, require_equals = true)]
    #[arg(default_value = "true", default_missing_value = "true")]
    luna_management_enabled: bool,
    /// How long a new group's set of objects must be unchanged before it is scheduled
    #[arg(long, value_name = "TIME", default_value = "500ms")]
    group_settle_time: humantime::Duration,
}

impl SchedulingArgs {
    /// Returns the command-line flags that pass these values to another process.
    #[cfg(feature = "sandbox")]
    pub fn to_flags(&self) -> Vec<String> {
        vec![
            format!("--capacity-reservation-ttl={}", self.capacity_reservation_ttl),
            format!("--skip-capacity-relocate={}", self.skip_capacity_relocate),
            format!("--multi-cluster-capacity={}", self.multi_cluster_capacity),
            format!("--luna-management-enabled={}", self.luna_management_enabled),
            format!("--group-settle-time={}", self.group_settle_time),
        ]
    }
}

#[derive(clap::Subcommand)]
enum FleetCommand {
    /// Add a member: create a service account for the hub on it, and store a short-lived token on the hub
    Join(Box<JoinArgs>),
    /// Remove a member: relocate its groups, and revoke the hub's service account on it
    Leave(LeaveArgs),
    /// Show the members, the groups, and why any group is unscheduled; exits 1 if something needs attention
    Status(status::FleetStatusArgs),
}

#[derive(clap::Args)]
struct JoinArgs {
    /// The member's name in the fleet
    name: String,
    #[command(flatten)]
    hub: KubeconfigArgs,
    /// The kubeconfig with an administrator's access to the member [default: the hub's]
    #[arg(long, value_name = "FILE")]
    member_kubeconfig: Option<PathBuf>,
    /// The member's context [default: NAME, or the current one of --member-kubeconfig]
    #[arg(long, value_name = "NAME")]
    member_context: Option<String>,
    /// The member's namespace for the hub's account, which must be that of its berth
    #[arg(long, value_name = "NS", default_value = berth_fleet::NAMESPACE)]
    member_namespace: String,
    /// The URL at which the hub reaches the member [default: the kubeconfig's]
    #[arg(long, value_name = "URL")]
    server: Option<String>,
    /// Give the hub access to these namespaces only, and create those that are missing
    #[arg(long, value_name = "NS,...", value_delimiter = ',', group = "access")]
    namespaces: Option<Vec<String>>,
    /// Give the hub access to all but the system namespaces [default for a new member]
    #[arg(long, group = "access")]
    all_namespaces: bool,
    /// Also let the hub write system namespaces, ClusterRoles and admission configuration, as an administrator can
    #[arg(long, group = "access")]
    privileged: bool,
    /// How long each of the hub's tokens is valid; a longer outage needs another join [default for a new member: 24h]
    #[arg(long, value_name = "TIME")]
    token_lifetime: Option<humantime::Duration>,
    /// A label by which policies select the member
    #[arg(long = "label", value_name = "KEY=VALUE")]
    labels: Vec<KeyValueList>,
    /// For the label nova.elotl.co/cluster.provider
    #[arg(long)]
    provider: Option<String>,
    /// For the label nova.elotl.co/cluster.region
    #[arg(long)]
    region: Option<String>,
    /// For the label nova.elotl.co/cluster.zone
    #[arg(long)]
    zone: Option<String>,
}

#[derive(clap::Args)]
struct LeaveArgs {
    /// The member's name in the fleet
    name: String,
    #[command(flatten)]
    hub: KubeconfigArgs,
    /// How long to wait for its groups to be relocated
    #[arg(long, value_name = "TIME", default_value = "5m")]
    timeout: humantime::Duration,
    /// Remove it without draining. Its workloads keep running, and are also rescheduled elsewhere unless they have
    /// volumes
    #[arg(long, conflicts_with = "timeout")]
    force: bool,
}

impl FleetArgs {
    pub fn is_server(&self) -> bool {
        self.command.is_none()
    }
}

pub async fn run(args: FleetArgs) -> Result<ExitCode> {
    match args.command {
        Some(FleetCommand::Join(args)) => run_join(*args).await?,
        Some(FleetCommand::Leave(args)) => run_leave(args).await?,
        Some(FleetCommand::Status(args)) => return status::run(args).await,
        None => run_controller(args).await?,
    }
    Ok(ExitCode::SUCCESS)
}

async fn run_controller(FleetArgs { hub, scheduling, metrics_listen, host, .. }: FleetArgs) -> Result<()> {
    let options = ControllerOptions {
        scheduler: SchedulerOptions {
            reservation_ttl: *scheduling.capacity_reservation_ttl,
            skip_capacity_relocate: scheduling.skip_capacity_relocate,
            multi_cluster_capacity: scheduling.multi_cluster_capacity,
            is_exhaustive: false,
        },
        opts_in_pods: scheduling.luna_management_enabled,
        settle_time: (*scheduling.group_settle_time).min(MAX_SETTLE_TIME),
        // Only one process on a host can bind a port, so this is unique, and stable across restarts.
        identity: format!("{host}:{metrics_listen}"),
        metrics_address: metrics_listen,
    };
    Ok(berth_fleet::run_controller(hub.load_config().await?, options, listen_for_shutdown()?).await?)
}

async fn run_join(args: JoinArgs) -> Result<()> {
    let JoinArgs { name, hub, member_kubeconfig, member_context, provider, region, zone, .. } = args;
    let member = KubeconfigArgs {
        context: member_context.or_else(|| member_kubeconfig.is_none().then(|| name.clone())),
        kubeconfig: member_kubeconfig.or(hub.kubeconfig.clone()),
    };
    let access = match args.namespaces {
        Some(names) => Some(MemberAccess::Namespaces(names.iter().map(|name| name.trim().to_owned()).collect())),
        None if args.privileged => Some(MemberAccess::Privileged),
        None => args.all_namespaces.then_some(MemberAccess::AllNamespaces),
    };
    let options = JoinOptions {
        spec: ClusterSpec { name: name.clone(), provider, region, zone, ..ClusterSpec::default() },
        labels: args.labels.into_iter().flat_map(|pairs| pairs.0).collect(),
        member_config: member
            .load_config()
            .await
            .context("cannot find the member; specify it with --member-context")?,
        server: args.server,
        namespace: args.member_namespace,
        access,
        token_lifetime: args.token_lifetime.map(Into::into),
    };
    let scope = match berth_fleet::join_member(hub.create_client().await?, options).await? {
        MemberAccess::Namespaces(names) => format!("the namespaces {}", Vec::from_iter(names).join(", ")),
        MemberAccess::AllNamespaces => "all but the system namespaces".into(),
        MemberAccess::Privileged => "everything that an administrator can write; --all-namespaces narrows that".into(),
    };
    println!("{name} has joined. `berth fleet status` shows when the hub has connected to it.");
    println!("The hub has access to {scope}.");
    Ok(())
}

async fn run_leave(LeaveArgs { name, hub, timeout, force }: LeaveArgs) -> Result<()> {
    let options = LeaveOptions { name: name.clone(), drain_timeout: (!force).then_some(*timeout) };
    if let Some(warning) = berth_fleet::remove_member(hub.create_client().await?, options).await? {
        tracing::warn!("{warning}");
    }
    println!("{name} has left.");
    Ok(())
}
