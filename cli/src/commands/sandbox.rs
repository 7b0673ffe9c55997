//! `berth sandbox`: a cluster to try berth on, until it is stopped.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use berth_cloudprovider::catalog::InstanceTypeSpec;
use berth_e2e::{Fleet, Sandbox, SandboxOptions, Server, ZONES};
use futures::future::{join_all, try_join_all};
use serde_json::{Value, json};

use crate::{args::config::ConfigArgs, commands::fleet::SchedulingArgs, process::listen_for_shutdown};

/// The interval at which exited processes are restarted.
const RESTART_DELAY: Duration = Duration::from_millis(500);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct SandboxArgs {
    /// Where the kubeconfig, the logs and sandbox.json go
    #[arg(long)]
    dir: PathBuf,
    /// The instance types that the simulated AWS offers [default: the built-in catalog]
    #[arg(long, value_name = "FILE.csv")]
    catalog: Option<PathBuf>,
    /// The availability zones, all of one region; a letter alone is a zone of us-east-1
    #[arg(long, value_name = "ZONE,...", value_delimiter = ',', default_values = ZONES)]
    zones: Vec<String>,
    /// How long an instance takes to become a Node
    #[arg(long, value_name = "N", default_value = "2", value_parser = parse_seconds)]
    boot_seconds: Duration,
    /// A directory with etcd, kube-apiserver, kube-controller-manager, kube-scheduler and optionally kubectl, to run
    /// instead of the pinned ones [default: $BERTH_KUBERNETES_DIRECTORY]
    #[arg(long, value_name = "DIR")]
    kubernetes_directory: Option<PathBuf>,
    /// Run a hub with so many members, each with its own berth and AWS account
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=16))]
    clusters: Option<u8>,
    #[command(flatten)]
    settings: ConfigArgs,
    #[command(flatten)]
    fleet: SchedulingArgs,
}

fn parse_seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

pub async fn run(args: SandboxArgs) -> Result<()> {
    args.settings.load_settings()?;
    let mut options = SandboxOptions::new(args.dir.clone(), std::env::current_exe()?);
    (options.config, options.set, options.boot_duration) = (args.settings.config, args.settings.set, args.boot_seconds);
    let expand_zone = |zone: String| if zone.len() == 1 { format!("us-east-1{zone}") } else { zone };
    options.zones = args.zones.into_iter().map(expand_zone).collect();
    options.get_region().context("invalid --zones")?;
    options.kubernetes_directory = args.kubernetes_directory.or(options.kubernetes_directory);
    if let Some(path) = &args.catalog {
        options.instance_types = read_catalog(path).with_context(|| format!("cannot read {}", path.display()))?;
    }

    let _lock = lock_directory(&args.dir).with_context(|| format!("cannot use {}", args.dir.display()))?;
    let description = args.dir.join("sandbox.json");
    // The file signals readiness, so remove a stale one that a killed process left.
    let _ = fs::remove_file(&description);
    eprintln!("Starting real Kubernetes control planes, with simulated AWS and kubelets.");
    let serving = async {
        match args.clusters {
            Some(clusters) => serve_fleet(options, clusters.into(), &args.fleet.to_flags(), &description).await,
            None => serve_cluster(options, &description).await,
        }
    };
    let result = tokio::select! {
        () = listen_for_shutdown()? => Ok(()),
        failure = serving => failure,
    };
    let _ = fs::remove_file(&description);
    result
}

fn read_catalog(path: &Path) -> Result<Vec<InstanceTypeSpec>> {
    Ok(InstanceTypeSpec::read_csv(File::open(path)?)?)
}

fn lock_directory(dir: &Path) -> Result<File> {
    fs::create_dir_all(dir)?;
    let lock = File::open(dir)?;
    lock.try_lock().map_err(|_| anyhow!("another sandbox runs there"))?;
    Ok(lock)
}

async fn serve_cluster(options: SandboxOptions, description: &Path) -> Result<()> {
    let sandbox = Sandbox::start(options).await?;
    sandbox.start_berth().await?;
    write_description(description, &describe_sandbox(&sandbox).await?)?;
    let example_commands = [
        "kubectl create deployment web --image=nginx --replicas=0",
        &format!("kubectl patch deployment web -p '{OPT_IN_PATCH}'"),
        "kubectl get nodes,pods",
    ];
    print_instructions(sandbox.dir(), sandbox.kubeconfig(), sandbox.kubectl_path(), &example_commands)?;
    loop {
        tokio::time::sleep(RESTART_DELAY).await;
        sandbox.check()?;
        apply_upgrade(&sandbox).await;
        sandbox.servers().try_for_each(restart_if_exited)?;
        write_description(description, &describe_sandbox(&sandbox).await?)?;
    }
}

async fn serve_fleet(options: SandboxOptions, clusters: usize, flags: &[String], description: &Path) -> Result<()> {
    let fleet = Fleet::start(options, clusters, flags).await?;
    try_join_all(fleet.members().iter().map(Sandbox::start_berth)).await?;
    fleet.start_controller().await?;
    let members = try_join_all(fleet.members().iter().map(describe_sandbox)).await?;
    write_description(description, &describe_fleet(&fleet, &members))?;
    let example_commands = [
        "kubectl apply -f manifests/examples/fleet-groups.yaml",
        "kubectl get clusters,schedulegroups,deployments",
        "kubectl --context member-1 get nodes,pods",
    ];
    print_instructions(fleet.dir(), &fleet.kubeconfig(), fleet.members()[0].kubectl_path(), &example_commands)?;
    loop {
        tokio::time::sleep(RESTART_DELAY).await;
        fleet.check()?;
        join_all(fleet.members().iter().map(apply_upgrade)).await;
        fleet
            .members()
            .iter()
            .flat_map(Sandbox::servers)
            .chain([fleet.controller()])
            .try_for_each(restart_if_exited)?;
        let members = try_join_all(fleet.members().iter().map(describe_sandbox)).await?;
        write_description(description, &describe_fleet(&fleet, &members))?;
    }
}

/// Restarts berth's processes if their pods would be replaced.
async fn apply_upgrade(sandbox: &Sandbox) {
    if let Ok(Ok(true)) = tokio::time::timeout(REQUEST_TIMEOUT, sandbox.take_template_change()).await {
        match sandbox.roll_out().await {
            Ok(()) => eprintln!("The Deployment changed; berth has restarted with the installed settings."),
            Err(error) => eprintln!("The Deployment changed, and the rollout failed: {error:#}"),
        }
    }
}

fn restart_if_exited(server: &Server) -> Result<()> {
    let Some(status) = server.exit_status() else { return Ok(()) };
    eprintln!("The {} ended with {status}; starting it again.", server.name());
    server.start()
}

fn print_instructions(dir: &Path, kubeconfig: &Path, kubectl: &Path, example_commands: &[&str]) -> Result<()> {
    println!(
        "The sandbox is ready, with its logs in {}. Ctrl-C stops it. In another shell:\n\n  \
         export KUBECONFIG={} PATH={}:$PATH\n  {}",
        dir.display(),
        quote_for_shell(kubeconfig),
        quote_for_shell(kubectl.parent().context("the path of kubectl has no parent directory")?),
        example_commands.join("\n  "),
    );
    Ok(())
}

const OPT_IN_PATCH: &str = r#"{"spec":{"replicas":3,"template":{"metadata":{"labels":{"elotl-luna":"true"}}}}}"#;

fn quote_for_shell(path: &Path) -> String {
    format!("'{}'", path.display().to_string().replace('\'', r"'\''"))
}

async fn describe_sandbox(sandbox: &Sandbox) -> Result<Value> {
    let ca_file = sandbox.dir().join("webhook-ca.crt");
    // The Secret is empty for a moment after a user has deleted it, and a user may have paused the API server.
    if let Ok(Ok(ca_bundle)) = tokio::time::timeout(REQUEST_TIMEOUT, sandbox.fetch_webhook_ca()).await {
        write_atomically(&ca_file, &ca_bundle)?;
    }
    Ok(json!({
        "kubeconfig": sandbox.kubeconfig(),
        "kubectl": sandbox.kubectl_path(),
        "helm": sandbox.get_helm_path(),
        "chart": sandbox.chart(),
        "caFile": ca_file,
        "webhookUrl": sandbox.replicas()[0].webhook_url(),
        "metricsUrls": sandbox.servers().map(Server::metrics_url).collect::<Vec<_>>(),
        "awsUrl": sandbox.aws().url(),
        "pids": {"webhook": sandbox.webhook().pid(), "scaler": sandbox.scaler().pid()},
    }))
}

/// The first member's description, with the hub's kubeconfig and process, and with every member's by name.
fn describe_fleet(fleet: &Fleet, members: &[Value]) -> Value {
    let mut description = members[0].clone();
    let servers = fleet.members().iter().flat_map(Sandbox::servers).chain([fleet.controller()]);
    description["kubeconfig"] = json!(fleet.kubeconfig());
    description["metricsUrls"] = servers.map(Server::metrics_url).collect();
    description["pids"]["fleet"] = json!(fleet.controller().pid());
    description["members"] =
        members.iter().enumerate().map(|(index, member)| (Fleet::get_member_name(index), member.clone())).collect();
    description
}

fn write_description(path: &Path, description: &Value) -> Result<()> {
    write_atomically(path, format!("{description:#}\n").as_bytes())
}

/// Replaces the file at `path` atomically, unless it already has `content`.
fn write_atomically(path: &Path, content: &[u8]) -> Result<()> {
    if fs::read(path).is_ok_and(|existing| existing == content) {
        return Ok(());
    }
    let temporary_path = path.with_extension("partial");
    fs::write(&temporary_path, content).with_context(|| format!("cannot write {}", temporary_path.display()))?;
    Ok(fs::rename(temporary_path, path)?)
}
