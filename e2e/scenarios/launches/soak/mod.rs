//! A soak test: light workload churn, with faults injected into every dependency.

mod churn;
mod process_monitor;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Context, bail};
use berth_e2e::{Server, ZONES, aws::Scope, retry_with_timeout};
use fastrand::Rng;
use itertools::Itertools;
use k8s_openapi::api::apps::v1::Deployment;
use kube::ResourceExt;
use tokio::time::{Instant, sleep};

use self::{churn::Churn, process_monitor::ProcessMonitor};
use super::*;
use crate::harness::{get_phase, read_env_number};

const NODE_LIMIT: usize = 20;
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    /// Its new watch cache has no history, so watches expire.
    ApiServerRestart,
    EtcdRestart,
    /// Its connections stay open and carry nothing.
    ApiServerStall,
    /// The webhook's socket stays open and nobody reads it.
    ScalerStall,
    LeaderKill,
    WebhookKill,
    AwsOutage,
    FlakyAws,
    NodeDeletion,
}
use Fault::*;

/// These end no process, so memory has time to grow.
const MILD_FAULTS: [Fault; 3] = [AwsOutage, FlakyAws, NodeDeletion];
const SEVERE_FAULTS: [Fault; 6] = [ApiServerRestart, EtcdRestart, ApiServerStall, ScalerStall, LeaderKill, WebhookKill];

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes over 20 minutes, or BERTH_SOAK_MINUTES"]
async fn long_soak() -> Result<()> {
    let duration = Duration::from_secs(read_env_number("BERTH_SOAK_MINUTES", 20) * 60);
    let mut rng = Rng::with_seed(read_env_number("BERTH_SEED", 1));
    let limit = format!("limits.nodes={NODE_LIMIT}");
    let settings = [
        &limit,
        "scaleDown.nodeUnneededDuration=10s",
        "scaleDown.minNodeAge=10s",
        "scaleDown.settleDuration=1s",
        "scaleDown.drainTimeout=1m",
        "scaleDown.budget=3",
        "launch.sweepPeriod=5s",
        "launch.visibilityDelay=5s",
        "launch.avoidDuration=10s",
    ];
    let mut instance_types = InstanceTypeSpec::built_in();
    instance_types.retain(|spec| ["c6a.", "m6a."].iter().any(|family| spec.instance_type.starts_with(family)));
    let cluster =
        Scenario::start_without_berth(SandboxOptions { instance_types, replicas: 2, ..build_options(&settings) })
            .await?;
    cluster.start_berth().await?;

    let (mut churn, mut monitor) = (Churn::new(&cluster, rng.fork()), ProcessMonitor::default());
    let faults = tokio::select! {
        faults = inject_faults(&cluster, &mut rng, duration) => faults?,
        Err(error) = churn.run() => return Err(error),
        Err(error) = monitor.supervise(&cluster) => return Err(error),
    };
    let recovery_start = Instant::now();
    let mut recovery_monitor = ProcessMonitor::default();
    let running = tokio::select! {
        running = wait_for_recovery(&cluster, &mut churn) => running?,
        Err(error) = recovery_monitor.supervise(&cluster) => return Err(error),
    };

    let evictions =
        cluster.list_writes()?.into_iter().filter(|write| write.action == "create pods/eviction").collect_vec();
    let expired: usize = cluster.servers().map(|it| it.read_log().matches("too old resource version").count()).sum();
    let instances = cluster.aws().list_instances();
    println!("faults: {faults:?}; {expired} expired watches; {} exits after a lost lease", monitor.exit_count);
    println!(
        "{} instances, at most {} at once; {} evictions",
        instances.len(),
        count_peak_instances(&instances),
        evictions.len()
    );
    println!(
        "{} protected pods; {running} pods Running at the end; all gone after {:.0?}",
        churn.protected_pod_count,
        recovery_start.elapsed()
    );
    ensure!(evictions.iter().all(|it| !it.name.starts_with("protected")), "berth tried to evict a protected pod");
    ensure!(count_peak_instances(&instances) <= NODE_LIMIT, "limits.nodes was exceeded");
    ensure!(expired > 0 && !evictions.is_empty(), "the soak was too short to expire a watch and drain a node");
    monitor.check_memory_is_stable(duration / 3)
}

/// Every fault in random order for the first 60% of the time, and then the mild ones.
async fn inject_faults(cluster: &Scenario, rng: &mut Rng, duration: Duration) -> Result<BTreeMap<Fault, usize>> {
    let (start_time, mut counts, mut queue) = (Instant::now(), BTreeMap::new(), Vec::new());
    while start_time.elapsed() < duration {
        sleep(Duration::from_secs(rng.u64(5..20))).await;
        if queue.is_empty() {
            queue
                .extend(MILD_FAULTS.iter().chain(SEVERE_FAULTS.iter().filter(|_| start_time.elapsed() < duration / 2)));
            rng.shuffle(&mut queue);
        }
        queue.retain(|fault| MILD_FAULTS.contains(fault) || start_time.elapsed() < duration * 3 / 5);
        let Some(fault) = queue.pop() else { continue };
        // Half of them outlast the leader's lease.
        let fault_duration = Duration::from_secs(rng.u64(2..20));
        println!("{} {fault:?} for {fault_duration:?}", jiff::Timestamp::now());
        inject_fault(cluster, fault, fault_duration, rng).await.with_context(|| format!("in {fault:?}"))?;
        *counts.entry(fault).or_default() += 1;
    }
    Ok(counts)
}

async fn inject_fault(cluster: &Scenario, fault: Fault, fault_duration: Duration, rng: &mut Rng) -> Result<()> {
    let process = match fault {
        ApiServerRestart | ApiServerStall => cluster.find_component("kube-apiserver")?,
        EtcdRestart => cluster.find_component("etcd")?,
        ScalerStall | LeaderKill => &**find_leader(cluster).await?,
        // The other one lives through the whole soak.
        WebhookKill => &**cluster.webhook(),
        AwsOutage | FlakyAws => {
            cluster.aws().update_faults(|faults| {
                let throttling = if fault == AwsOutage { 1.0 } else { 0.1 };
                *faults = Faults {
                    throttling_probability: throttling,
                    lost_response_probability: 0.25,
                    partial_fleet_probability: 0.4,
                    ..Faults::default()
                };
                (faults.rng, faults.visibility_lag) = (rng.fork(), Duration::from_secs(2));
                faults.exhaust_capacity(Scope::zone(ZONES[rng.usize(..ZONES.len())]));
            });
            sleep(fault_duration * 2).await;
            cluster.aws().update_faults(|faults| *faults = Faults::default());
            return Ok(());
        }
        NodeDeletion => {
            let Some(node) = rng.choice(cluster.list_nodes().await?) else { return Ok(()) };
            let delete = ["delete", "node", &node.name_any(), "--wait=false", "--ignore-not-found"];
            return cluster.kubectl(&delete).await.map(drop);
        }
    };
    if matches!(fault, ApiServerStall | ScalerStall) {
        process.pause()?;
        sleep(fault_duration).await;
        process.resume()?;
    } else {
        process.kill();
        sleep(fault_duration).await;
        process.start()?;
    }
    retry_until_ok("the API server", async || cluster.kubectl(&["get", "--raw=/readyz"]).await).await.map(drop)
}

async fn find_leader(cluster: &Scenario) -> Result<&Server> {
    retry_until_ok("a leader", async || {
        for replica in cluster.replicas() {
            if replica.scaler.sum_metric("berth_leader").await.is_ok_and(|is_leader| is_leader == 1.0) {
                return Ok(&replica.scaler);
            }
        }
        bail!("no scaler leads")
    })
    .await
}

/// Waits until all pods run, deletes the workloads, and waits until no instance is left. Returns the pod count.
async fn wait_for_recovery(cluster: &Scenario, churn: &mut Churn<'_>) -> Result<usize> {
    let running =
        retry_with_timeout(RECOVERY_TIMEOUT, "every pod to run, and every instance to have its Node", async || {
            let deployments = Api::<Deployment>::default_namespaced(cluster.client()).list(&Default::default()).await?;
            for deployment in deployments {
                let ready = deployment.status.as_ref().and_then(|status| status.ready_replicas).unwrap_or(0);
                ensure!(deployment.spec.replicas == Some(ready), "{} is short", deployment.name_any());
            }
            let mut pods = cluster.list_pods("").await?;
            pods.retain(|pod| get_phase(pod) != "Succeeded");
            let not_running =
                pods.iter().filter(|pod| get_phase(pod) != "Running").map(ResourceExt::name_any).collect_vec();
            ensure!(not_running.is_empty(), "{not_running:?} are not Running");
            let nodes: BTreeSet<_> = cluster.list_nodes().await?.iter().map(ResourceExt::name_any).collect();
            let instance_nodes: BTreeSet<_> =
                list_live_instances(cluster).into_iter().map(|instance| instance.node.name).collect();
            ensure!(nodes == instance_nodes, "the Nodes are {nodes:?}, and the instances {instance_nodes:?}");
            Ok(pods.len())
        })
        .await?;
    while !churn.protected.is_empty() {
        churn.delete_oldest_protected_pod().await?;
    }
    cluster.delete_workloads().await?;
    retry_with_timeout(RECOVERY_TIMEOUT, "every node and Launch to go", async || {
        ensure!(list_launches(cluster).await?.is_empty(), "a Launch is left");
        check_no_nodes(cluster).await
    })
    .await?;
    Ok(running)
}
