//! Administrators, namespace users, EC2 and other releases act while nodes are in flight.

use anyhow::Context;
use berth_api::labels;
use berth_e2e::{
    NAMESPACE,
    aws::{BootOutcome, CallStage, Notice, Scope},
};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::*;
use crate::harness::{BERTH, build_deployment, build_pod, get_label};

fn build_daemon_set(namespace: &str, cpu: &str) -> Value {
    let mut agent = build_pod("agent", cpu, "16Mi");
    agent["metadata"]["labels"] = json!({"app": "agent"});
    let mut set = build_deployment(agent, 0);
    (set["kind"], set["metadata"]["namespace"]) = (json!("DaemonSet"), json!(namespace));
    set["spec"].as_object_mut().unwrap().remove("replicas");
    set
}

async fn wait_for_instances(cluster: &Scenario, count: usize) -> Result<()> {
    wait_until(&format!("Launches to record {count} instances"), async || {
        let statuses = list_launches(cluster).await?.into_iter().filter_map(|launch| launch.status);
        Ok(statuses.map(|status| status.instances.len()).sum::<usize>() == count)
    })
    .await
}

#[tokio::test]
async fn a_tenants_unusual_objects_neither_stall_the_scaler_nor_enlarge_nodes() -> Result<()> {
    let cluster = Scenario::start(&[]).await?;
    let mut dated = build_deployment(build_pod("dated", "1", "1Gi"), 0);
    dated["spec"]["template"]["metadata"]["creationTimestamp"] = json!("9999-12-31T23:59:59Z");
    let mut patterned = build_pod("patterned", "100m", "64Mi");
    let pattern = r"(?i)[\pL&&\p{Any}]{0}".repeat(4000);
    patterned["metadata"] =
        json!({"name": "patterned", "annotations": {"node.elotl.co/instance-type-regexp": pattern}});
    cluster.kubectl(&["create", "namespace", "limited"]).await?;
    cluster.kubectl(&["create", "quota", "small", "--namespace=limited", "--hard=requests.cpu=1"]).await?;
    cluster.scaler().kill();
    for object in [dated, patterned, build_daemon_set("limited", "3"), build_daemon_set("default", "100")] {
        cluster.kubectl_with_input(&["create", "-f=-"], &object.to_string()).await?;
    }
    cluster.start_berth().await?;
    cluster.apply(build_pod("victim", "3", "1Gi")).await?;
    cluster.wait_until_running("app=victim", 1).await?;
    assert_eq!(Vec::from_iter(list_live_instances(&cluster).into_iter().map(|it| it.instance_type)), ["c6a.xlarge"]);
    cluster.servers().try_for_each(|server| server.check())
}

#[tokio::test]
async fn a_deleted_launch_and_a_notice_for_a_booting_instance_keep_the_limit_and_a_cordon_stays() -> Result<()> {
    let cluster = start_with_instance_types(&EQUIVALENT_TYPES, &["limits.nodes=2", "scaleDown.budget=0"]).await?;
    cluster
        .aws()
        .update_faults(|faults| faults.boot_outcomes.push((Scope::types("c6a.xlarge"), BootOutcome::NeverJoins)));
    cluster.apply(build_deployment(build_pod("load", "3", "1Gi"), 4)).await?;
    wait_for_instances(&cluster, 2).await?;
    cluster.kubectl(&["delete", "launches", "--all", "--wait=false"]).await?;
    wait_for_instances(&cluster, 2).await?;
    wait_for_garbage_collection(&cluster).await?;
    assert_eq!((cluster.aws().list_instances().len(), list_live_instances(&cluster).len()), (2, 2));

    // The replacements are of another type, which joins and does not turn Ready.
    let first = list_live_instances(&cluster);
    cluster.aws().update_faults(|faults| {
        faults.boot_outcomes.push((Scope::types("c5a.xlarge"), BootOutcome::NeverReady));
        faults.exhaust_capacity(Scope::types("c6a.xlarge"));
    });
    first.iter().for_each(|instance| cluster.aws().notify(&instance.id, Notice::Interruption));
    let nodes = retry_until_ok("two adopted nodes", async || {
        let nodes = cluster.list_nodes().await?;
        ensure!(nodes.iter().filter(|node| !node.finalizers().is_empty()).count() == 2);
        Ok(nodes)
    })
    .await?;
    assert_eq!(count_peak_instances(&cluster.aws().list_instances()), 2);

    let name = nodes[0].name_any();
    assert_eq!(cluster.kubectl(&["cordon", &name]).await?.trim(), format!("node/{name} cordoned"));
    let get_node = async |path: &str| cluster.kubectl(&["get", "node", &name, &format!("-o=jsonpath={path}")]).await;
    wait_until("the start-up taint to go", async || {
        Ok(!get_node("{.spec.taints}").await?.contains(labels::STARTUP_TAINT))
    })
    .await?;
    assert_eq!(get_node("{.spec.unschedulable}").await?, "true");
    Ok(())
}

#[tokio::test]
async fn pods_that_are_admitted_while_the_scaler_is_down_get_the_nodes_that_were_launched_for_their_peers() -> Result<()>
{
    let cluster = start_with_instance_types(&EQUIVALENT_TYPES, &[]).await?;
    let launch = cluster.aws().pause_next_call("ec2:CreateFleet", CallStage::Applied);
    cluster.apply(build_deployment(build_pod("load", "3", "1Gi"), 4)).await?;
    let launch = launch.await;
    cluster.scaler().kill();
    launch.release();
    cluster.wait_for_admission(|pod| pod.spec.as_ref().is_some_and(|spec| spec.node_selector.is_none())).await?;
    let list_all =
        async || Some(cluster.list_pods("app=load").await?).filter(|pods| pods.len() == 4).context("not yet");
    for pod in &retry_until_ok("four pods", list_all).await?[..2] {
        cluster.kubectl(&["delete", "pod", &pod.name_any()]).await?;
    }
    retry_until_ok("their replacements", list_all).await?;
    cluster.scaler().restart().await?;
    cluster.wait_until_running("app=load", 4).await?;
    assert_eq!(cluster.aws().list_instances().len(), 4);
    Ok(())
}

#[tokio::test]
async fn a_node_waits_for_a_paused_scheduler_and_a_rebalance_notice_for_the_next_leader() -> Result<()> {
    let cluster =
        start_with_instance_types(&EQUIVALENT_TYPES, &["launch.slotDeadline=1s", "scaleDown.budget=0"]).await?;
    let (scheduler, launch) = (
        cluster.find_component("kube-scheduler")?,
        cluster.aws().pause_next_call("ec2:CreateFleet", CallStage::Received),
    );
    cluster.apply(build_deployment(build_pod("load", "3", "1Gi"), 1)).await?;
    let launch = launch.await;
    scheduler.pause()?;
    launch.release();
    wait_until("the node to be open", async || Ok(list_launches(&cluster).await?.is_empty())).await?;
    for _ in 0..4 {
        wait_for_garbage_collection(&cluster).await?;
    }
    scheduler.resume()?;
    cluster.wait_until_running("app=load", 1).await?;
    let [instance] = &cluster.aws().list_instances()[..] else { panic!("the node was replaced") };

    cluster.aws().notify(&instance.id, Notice::Rebalance);
    wait_until("the notice to be acknowledged", async || Ok(cluster.aws().count_queued_notices() == 0)).await?;
    cluster.install(&["scaleDown.budget=1"]).await?;
    cluster.scaler().restart().await?;
    wait_for_event(&cluster, &instance.node.name, &["Removing as rebalanced"]).await.map(drop)
}

#[tokio::test]
async fn two_releases_leave_each_others_nodes_alone() -> Result<()> {
    let cluster = start_with_instance_types(&EQUIVALENT_TYPES, &["namespaces={default}", "limits.nodes=1"]).await?;
    cluster.kubectl(&["create", "namespace", "second"]).await?;
    let chart = cluster.chart().display().to_string();
    let values = "--set=aws.clusterName=sandbox,deployment.replicas=0,namespaces={second}";
    cluster.helm(&["install", "second", &chart, "--namespace", NAMESPACE, "--no-hooks", values]).await?;
    let mut second = cluster.command(BERTH.as_ref());
    second.args(["scaler", "--namespace", NAMESPACE, "--name=second", "--metrics-listen=127.0.0.1:0"]);
    let settings = ["namespaces={second}".to_owned(), "launch.sweepPeriod=1s".to_owned()];
    second.args(cluster.aws().get_settings().iter().chain(&settings).flat_map(|setting| ["--set", setting]));
    second.arg("--socket").arg(cluster.supervisor().scratch().join("second.sock"));
    let _second = second.stderr(std::fs::File::create(cluster.dir().join("second.log"))?).spawn()?;

    // The second release's node is empty for long enough for the first to remove its own, and is outside its limit.
    let mut other = build_pod("other", "3", "2Gi");
    other["metadata"]["namespace"] = json!("second");
    cluster.apply(other).await?;
    let other = cluster.get_node_of(&cluster.wait_until_running("app=other", 1).await?[0]).await?;
    cluster.apply(build_pod("own", "3", "1Gi")).await?;
    let own = cluster.get_node_of(&cluster.wait_until_running("app=own", 1).await?[0]).await?;
    assert_eq!([&own, &other].map(|node| get_label(node, labels::RELEASE)), ["berth", "second"]);
    cluster.scaler().restart().await?;
    cluster.kubectl(&["delete", "pod", "other", "--namespace=second"]).await?;
    cluster.delete_workloads().await?;
    wait_until("the first release's node to go", async || Ok(cluster.list_nodes().await?.len() < 2)).await?;
    wait_for_garbage_collection(&cluster).await?;
    assert_eq!(Vec::from_iter(list_live_instances(&cluster).into_iter().map(|it| it.node.name)), [other.name_any()]);
    assert_eq!(cluster.aws().list_instances().len(), 2);
    let is_about_other = |write: &berth_e2e::inspect::Write| write.name == other.name_any();
    assert_eq!(cluster.list_writes()?.into_iter().find(is_about_other), None);
    Ok(())
}
