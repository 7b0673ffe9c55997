//! `berth demo`: a sequence of examples on a sandbox. Each step verifies its result.

use std::time::Instant;

use anyhow::{Context, Result, anyhow, bail, ensure};
use berth_api::{labels, price::Price};
use berth_e2e::{
    Sandbox, SandboxOptions, ZONES,
    inspect::{LaunchedNode, get_label, get_node_name, list_pod_zones},
    manifests::get_example,
    retry_until_ok, wait_until,
};
use comfy_table::{Table, presets};
use itertools::Itertools;
use tempfile::TempDir;

use crate::process::listen_for_shutdown;

const UNNEEDED_DURATION: &str = "5s";

pub async fn run() -> Result<()> {
    let dir = TempDir::with_prefix("berth-demo-")?;
    let mut options = SandboxOptions::new(dir.path().to_owned(), std::env::current_exe()?);
    options.set.push(format!("scaleDown.nodeUnneededDuration={UNNEEDED_DURATION}"));
    tokio::select! {
        () = listen_for_shutdown()? => bail!("the demo was interrupted"),
        result = run_steps(options) => result.with_context(|| format!("the demo failed (logs in {})", dir.keep().display())),
    }
}

async fn run_steps(options: SandboxOptions) -> Result<()> {
    println!("Starting a real Kubernetes control plane with no nodes, and installing berth from its Helm chart.");
    println!("AWS and the kubelets are simulated: no real instance is launched, and no container runs.");
    let sandbox = Sandbox::start(options).await?;
    let started = Instant::now();
    sandbox.start_berth().await?;

    demonstrate_small_pods(&sandbox).await?;
    demonstrate_large_pod(&sandbox).await?;
    demonstrate_zone_spread(&sandbox).await?;
    demonstrate_denial(&sandbox).await?;
    demonstrate_gpu_job(&sandbox).await?;
    demonstrate_elastic_workload(&sandbox).await?;

    println!("\nEvery step came out right, in {:.0?}.", started.elapsed());
    println!("To try your own workloads: berth sandbox --dir DIR");
    Ok(())
}

async fn demonstrate_small_pods(sandbox: &Sandbox) -> Result<()> {
    apply_example(sandbox, "1. Small pods share a node. These six ask for 200m of CPU each.", "small-pods").await?;
    sandbox.wait_until_running("app=small", 6).await?;
    let nodes = print_nodes(sandbox).await?;
    ensure!(nodes.len() == 1, "six small pods got {} nodes", nodes.len());
    Ok(())
}

async fn demonstrate_large_pod(sandbox: &Sandbox) -> Result<()> {
    apply_example(sandbox, "2. A pod of 4 CPUs gets a node of its own, of the cheapest type that fits.", "large-pod")
        .await?;
    sandbox.wait_until_running("app=large", 1).await?;
    let nodes = print_nodes(sandbox).await?;
    ensure!(
        nodes.iter().any(|node| node.count_pods("large") == 1 && node.pods.len() == 1),
        "the large pod shares a node"
    );
    Ok(())
}

async fn demonstrate_zone_spread(sandbox: &Sandbox) -> Result<()> {
    apply_example(sandbox, "3. Replicas spread over zones, also over those that have no node yet.", "zone-spread")
        .await?;
    sandbox.wait_until_running("app in (small-spread, large-spread)", 6).await?;
    let nodes = print_nodes(sandbox).await?;
    for app in ["small-spread", "large-spread"] {
        ensure!(list_pod_zones(&nodes, app) == ZONES, "{app} runs in {:?}", list_pod_zones(&nodes, app));
    }
    Ok(())
}

async fn demonstrate_denial(sandbox: &Sandbox) -> Result<()> {
    let instance_count = sandbox.aws().list_instances().len();
    let result =
        apply_example(sandbox, "4. Asking for both zone spread and zone affinity is denied.", "rejected").await;
    let denial = result.err().ok_or_else(|| anyhow!("the example was admitted"))?.to_string();
    println!("{}", indent_lines(&denial));
    ensure!(denial.matches("denied the request").count() == 2, "not both objects were denied");
    ensure!(sandbox.aws().list_instances().len() == instance_count, "a node was launched for a denied pod");
    Ok(())
}

async fn demonstrate_gpu_job(sandbox: &Sandbox) -> Result<()> {
    apply_example(sandbox, "5. A job asks for a V100.", "gpu-job").await?;
    sandbox.wait_for("jsonpath={.status.phase}=Succeeded", "pod/gpu-job").await?;
    let job = sandbox.list_pods("app=gpu-job").await?.pop().context("the job has gone")?;
    let mut instances = sandbox.aws().list_instances().into_iter();
    let gpu = instances.find(|instance| get_node_name(&job) == Some(&instance.node.name));
    let gpu = gpu.context("the job ran on no instance")?;
    ensure!(gpu.instance_type.starts_with("p3"), "a {} has no V100", gpu.instance_type);
    println!("\n   It ran on a {} at ${:.2} an hour, and has completed.", gpu.instance_type, gpu.price);
    println!("   An empty node goes after scaleDown.nodeUnneededDuration: {UNNEEDED_DURATION} here, 5m by default.");
    wait_until("the GPU instance to be terminated", async || {
        Ok(sandbox.list_launched_nodes().await?.iter().all(|node| node.instance.id != gpu.id))
    })
    .await?;
    print_nodes(sandbox).await.map(drop)
}

async fn demonstrate_elastic_workload(sandbox: &Sandbox) -> Result<()> {
    let description = "6. An ElasticWorkload keeps four replicas on demand, and runs the rest on spot.";
    apply_example(sandbox, description, "elastic-workload").await?;
    print_split(sandbox, 4, 2).await?;
    println!("\n   $ kubectl scale ew/shop --replicas=4");
    println!("{}", indent_lines(&sandbox.kubectl(&["scale", "ew/shop", "--replicas=4"]).await?));
    print_split(sandbox, 4, 0).await
}

async fn print_split(sandbox: &Sandbox, on_demand: usize, spot: usize) -> Result<()> {
    for (selector, count, capacity_type) in
        [("app=shop,!tier", on_demand, "on-demand"), ("app=shop,tier", spot, "spot")]
    {
        for pod in sandbox.wait_until_running(selector, count).await? {
            ensure!(
                get_label(&sandbox.get_node_of(&pod).await?, labels::CAPACITY_TYPE) == capacity_type,
                "a replica is not on a {capacity_type} node"
            );
        }
    }
    let table = retry_until_ok("the status to show the split", async || {
        let table = sandbox.kubectl(&["get", "ew"]).await?;
        ensure!(table.contains(&format!(" {on_demand}+{spot} ")) && table.contains("Available"), "{table}");
        Ok(table)
    });
    println!("\n   $ kubectl get ew\n{}", indent_lines(&table.await?));
    Ok(())
}

async fn apply_example(sandbox: &Sandbox, description: &str, name: &str) -> Result<()> {
    println!("\n{description}\n\n   $ kubectl apply -f manifests/examples/{name}.yaml");
    println!("{}", indent_lines(&sandbox.apply(get_example(name)?).await?));
    Ok(())
}

/// Prints the instances that AWS would bill, and fails if one is empty.
async fn print_nodes(sandbox: &Sandbox) -> Result<Vec<LaunchedNode>> {
    let nodes = sandbox.list_launched_nodes().await?;
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(["TYPE", "ZONE", "$/HOUR", "PODS"]);
    for node @ LaunchedNode { instance, pods } in &nodes {
        let apps = pods.iter().map(|pod| get_label(pod, "app")).unique();
        let pods = apps.map(|app| format!("{} × {app}", node.count_pods(app))).join(", ");
        table.add_row([&instance.instance_type, &instance.zone, &format!("{:.4}", instance.price), &pods]);
    }
    let total: Price = nodes.iter().map(|node| node.instance.price).sum();
    table.add_row(["in all", "", &format!("{total:.4}")]);
    println!("\n{}", indent_lines(&table.trim_fmt()));
    ensure!(nodes.iter().all(|node| !node.pods.is_empty()), "a node is empty");
    Ok(nodes)
}

fn indent_lines(text: &str) -> String {
    text.lines().map(|line| format!("   {line}")).join("\n")
}
