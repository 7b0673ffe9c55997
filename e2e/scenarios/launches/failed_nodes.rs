//! Nodes that never register, have less memory than expected, or boot slowly.

use std::time::Duration;

use berth_api::labels;
use berth_e2e::{
    ZONES,
    aws::{BootOutcome, Scope},
};
use k8s_openapi::api::core::v1::Node;
use serde_json::json;

use super::*;
use crate::harness::{build_deployment, build_pod};

#[tokio::test]
async fn a_failed_node_is_replaced_up_to_max_attempts() -> Result<()> {
    let settings = [
        "launch.joinDeadline=4s",
        "launch.readyDeadline=6s",
        "launch.backoff=200ms",
        "launch.avoidDuration=200ms",
        "launch.maxAttempts=2",
        "limits.cpu=8",
    ];
    let cluster = start_with_instance_types(&["c6a.xlarge", "g4dn.xlarge"], &settings).await?;
    check_pod_churn_without_registration(&cluster).await?;
    reset_cluster(&cluster).await?;
    check_initialization_timeouts(&cluster).await
}

async fn check_pod_churn_without_registration(cluster: &Scenario) -> Result<()> {
    let aws = cluster.aws();
    aws.update_faults(|faults| faults.no_access_entry = true);
    for round in 1..=3 {
        let name = format!("passing-{round}");
        cluster.apply(build_deployment(build_pod(&name, "3", &format!("{round}Gi")), 3)).await?;
        wait_for_event(cluster, &name, &["limits.cpu"]).await?;
        cluster.delete_workloads().await?;
    }
    retry_until_ok("the instances to be given up", async || check_no_nodes(cluster).await).await?;
    wait_for_event(cluster, "dedicated-", &["did not join the cluster"]).await?;

    let initial_count = aws.list_instances().len();
    cluster.apply(build_pod("stays", "3", "5Gi")).await?;
    wait_for_event(cluster, "stays", &["launch.maxAttempts"]).await?;
    assert_eq!((aws.list_instances().len() - initial_count, list_live_instances(cluster).len()), (2, 0));
    assert_eq!(count_peak_instances(&aws.list_instances()), 2, "limits.cpu allows two");
    Ok(())
}

async fn check_initialization_timeouts(cluster: &Scenario) -> Result<()> {
    let (aws, initial_count) = (cluster.aws(), cluster.aws().list_instances().len());
    aws.update_faults(|faults| {
        faults.boot_outcomes =
            vec![(Scope::types("g"), BootOutcome::NoGpu), (Scope::default(), BootOutcome::NeverReady)]
    });
    let mut gpu = build_pod("gpu", "1", "1Gi");
    gpu["spec"]["containers"][0]["resources"]["limits"] = json!({ labels::GPU: 1 });
    cluster.apply(json!({"apiVersion": "v1", "kind": "List", "items": [gpu, build_pod("cpu", "3", "1Gi")]})).await?;
    wait_until("both to be launched", async || Ok(list_live_instances(cluster).len() == 2)).await?;
    aws.update_faults(|faults| faults.boot_outcomes.clear());

    cluster.wait_until_running("app in (gpu,cpu)", 2).await?;
    let outcomes: Vec<_> = aws.list_instances()[initial_count..]
        .iter()
        .map(|it| (it.boot == BootOutcome::Healthy, it.is_alive()))
        .collect();
    assert_eq!(outcomes, [(false, false), (false, false), (true, true), (true, true)]);
    wait_for_event(cluster, "ip-", &["shows no GPU"]).await?;
    wait_for_event(cluster, "ip-", &["did not turn Ready"]).await.map(drop)
}

#[tokio::test]
async fn a_failing_type_or_subnet_does_not_block_others() -> Result<()> {
    // No case may wait for a backoff to expire.
    let settings = ["launch.joinDeadline=6s", "launch.backoff=1h", "launch.avoidDuration=1h"];
    let cluster = start_with_instance_types(&[&EQUIVALENT_TYPES[..], &["m5.xlarge"]].concat(), &settings).await?;
    let aws = cluster.aws();
    let run_pod = async |name: &str| {
        let initial_count = aws.list_instances().len();
        cluster.apply(build_pod(name, "3", "1Gi")).await?;
        cluster.wait_until_running(&format!("app={name}"), 1).await?;
        wait_until("the node to be open", async || {
            let has_taint = |node: &Node| node.spec.as_ref().is_some_and(|spec| spec.taints.is_some());
            Ok(!cluster.list_nodes().await?.iter().any(has_taint))
        })
        .await?;
        anyhow::Ok(Vec::from_iter(aws.list_instances().drain(initial_count..).map(|it| it.instance_type)))
    };

    // The blocked subnet has the most addresses, so launch requests use it until it is avoided.
    let [blocked, other] = [1, 2].map(|index| aws.list_subnets()[index].id.clone());
    aws.update_faults(|faults| {
        (faults.blocked_subnets, faults.subnet_address_counts) = (vec![blocked], [(other, 1000)].into());
        ZONES[1..].iter().for_each(|zone| faults.not_offered.push(Scope::zone(zone)));
    });
    cluster.start_berth().await?;
    assert_eq!(run_pod("first").await?, ["c6a.xlarge", "c5a.xlarge", "c6i.xlarge"]);

    aws.update_faults(|faults| faults.boot_outcomes.push((Scope::types("c6i."), BootOutcome::NeverJoins)));
    assert_eq!(run_pod("second").await?, ["c6i.xlarge", "m6a.xlarge"]);

    let launch_error = (Scope::types("m6a."), "InvalidParameterCombination", "The type is not eligible for Free Tier.");
    aws.update_faults(|faults| faults.launch_errors.push(launch_error));
    assert_eq!(run_pod("third").await?, ["m5.xlarge"]);
    Ok(())
}

#[tokio::test]
async fn the_reason_why_ec2_terminated_an_instance_is_reported() -> Result<()> {
    let cluster =
        start_with_instance_types(&EQUIVALENT_TYPES, &["launch.backoff=1h", "launch.visibilityDelay=1h"]).await?;
    for (name, queue) in [("notified", "berth-sandbox"), ("listed", "")] {
        cluster.install(&[&format!("aws.interruptionQueue={queue}")]).await?;
        cluster.start_berth().await?;
        let initial_count = cluster.aws().list_instances().len();
        cluster.aws().update_faults(|faults| faults.denies_default_key = true);
        cluster.apply(build_pod(name, "3", "1Gi")).await?;
        wait_for_event(&cluster, name, &["Client.InvalidKMSKey.InvalidState", "KMS key of the disks"]).await?;
        assert_eq!(cluster.aws().list_instances().len(), initial_count + 1, "no other type is tried");
        reset_cluster(&cluster).await?;
    }
    Ok(())
}

#[tokio::test]
async fn in_flight_nodes_count_and_an_undersized_type_is_launched_once() -> Result<()> {
    let cluster = start_with_instance_types(&["c5n.xlarge", "c5n.2xlarge"], &[]).await?;
    check_undersized_type(&cluster).await?;
    reset_cluster(&cluster).await?;
    check_zone_affinity_across_restart(&cluster).await
}

async fn check_undersized_type(cluster: &Scenario) -> Result<()> {
    // The catalog expects 8,952 MiB.
    cluster.aws().update_faults(|faults| faults.missing_memory.push((Scope::types("c5n.xlarge"), 400)));
    cluster.apply(build_pod("tight", "1", "8900Mi")).await?;
    cluster.wait_until_running("app=tight", 1).await?;
    wait_until("the useless node to go", async || Ok(list_live_instances(cluster).len() == 1)).await?;
    cluster.apply(build_pod("tighter", "1", "8901Mi")).await?;
    cluster.wait_until_running("app=tighter", 1).await?;
    let types: Vec<_> = cluster.aws().list_instances().into_iter().map(|instance| instance.instance_type).collect();
    assert_eq!(types, ["c5n.xlarge", "c5n.2xlarge", "c5n.2xlarge"]);
    Ok(())
}

async fn check_zone_affinity_across_restart(cluster: &Scenario) -> Result<()> {
    let (aws, initial_count) = (cluster.aws(), cluster.aws().list_instances().len());
    aws.update_faults(|faults| faults.transition_time = Duration::from_secs(6));
    let term = |key| json!({"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": key, "labelSelector": {"matchLabels": {"app": "pair"}}}]});
    let mut pair = build_pod("pair", "3", "1Gi");
    pair["spec"]["affinity"] = json!({"podAffinity": term(labels::ZONE), "podAntiAffinity": term(labels::HOSTNAME)});
    cluster.apply(build_deployment(pair, 2)).await?;
    wait_until("both to be launched", async || Ok(list_live_instances(cluster).len() == 2)).await?;
    cluster.scaler().restart().await?;
    cluster.wait_until_running("app=pair", 2).await?;

    let [first, second] = &aws.list_instances()[initial_count..] else { panic!("there were not exactly two launches") };
    assert_eq!(first.zone, second.zone);
    assert_eq!(cluster.scaler().sum_metric("berth_orphan_instances_total").await?, 0.0);
    Ok(())
}
