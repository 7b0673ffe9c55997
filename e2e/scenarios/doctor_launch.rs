//! `berth doctor --launch` names the stage that fails, and leaves nothing behind.

use std::{process::Stdio, time::Duration};

use anyhow::{Context, Result, ensure};
use berth_aws::doctor::PROBE_KEY;
use berth_e2e::{
    NAME, NAMESPACE,
    aws::{BootOutcome, CallStage, Instance, PausedCall, Scope, VpcLayout},
};
use kube::ResourceExt;
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::Child;

use crate::harness::{BERTH, Scenario, build_options, build_pod, get_node_name, retry_until_ok, wait_until};

fn start_doctor(cluster: &Scenario, extra_settings: &[&str]) -> Result<Child> {
    let account = cluster.aws().get_settings();
    let settings = account.iter().map(String::as_str).chain(extra_settings.iter().copied());
    let mut command = cluster.command(BERTH.as_ref());
    command.args(["doctor", "--launch"]).args(settings.flat_map(|setting| ["--set", setting]));
    Ok(command.stdout(Stdio::piped()).spawn()?)
}

/// Returns once EC2 has launched the instance and has not replied.
async fn start_doctor_until_launch(cluster: &Scenario) -> Result<(Child, PausedCall)> {
    let [dry_run, launch] = [(); 2].map(|()| cluster.aws().pause_next_call("ec2:CreateFleet", CallStage::Applied));
    let doctor = start_doctor(cluster, &[])?;
    let calls = async {
        dry_run.await.release();
        launch.await
    };
    Ok((doctor, tokio::time::timeout(Duration::from_mins(2), calls).await?))
}

fn send_interrupt(doctor: &Child) -> Result<()> {
    Ok(kill_process(Pid::from_raw(doctor.id().unwrap().cast_signed()).unwrap(), Signal::INT)?)
}

fn list_live_probes(cluster: &Scenario) -> Vec<Instance> {
    cluster.aws().list_instances().into_iter().filter(|it| it.is_alive() && it.tags.contains_key(PROBE_KEY)).collect()
}

async fn has_probe_node(cluster: &Scenario) -> Result<bool> {
    Ok(cluster.list_nodes().await?.iter().any(|node| node.labels().contains_key(PROBE_KEY)))
}

/// Checks that only `failed_stage` fails, and that no instance, Node or pod is left. Returns the stages' output.
async fn check_outcome(cluster: &Scenario, doctor: Child, failed_stage: Option<&str>) -> Result<String> {
    let output = doctor.wait_with_output().await?;
    let text = String::from_utf8(output.stdout)?;
    println!("{text}");
    let failures = text.lines().filter_map(|line| line.strip_prefix("FAILED   probe: ")?.split(' ').next());
    assert_eq!(Vec::from_iter(failures), Vec::from_iter(failed_stage));
    assert_eq!(output.status.code(), Some(failed_stage.is_some().into()));
    assert!(text.contains("ok       probe: removal") && list_live_probes(cluster).is_empty());
    assert!(cluster.list_pods("app.kubernetes.io/name=berth-doctor").await?.is_empty());
    // A simulated kubelet's registration may be in flight at the termination; the cloud controller deletes that Node.
    wait_until("the Node's deletion", async || Ok(!has_probe_node(cluster).await?)).await?;
    Ok(text)
}

#[tokio::test]
async fn before_installation_each_failed_stage_is_named_and_nothing_is_left() -> Result<()> {
    let cluster = Scenario::start_without_berth(build_options(&[])).await?;
    cluster.helm(&["uninstall", NAME, "--namespace", NAMESPACE, "--no-hooks"]).await?;
    cluster.aws().set_layout(VpcLayout::Terraform);
    let run_doctor = async |settings: &[&str], failed_stage: Option<&str>| {
        check_outcome(&cluster, start_doctor(&cluster, settings)?, failed_stage).await
    };

    assert!(run_doctor(&[], None).await?.contains("ok       probe: dns"));
    let output = run_doctor(&["aws.securityGroupTags.Name=cluster"], Some("dns")).await?;
    assert!(output.contains("no servers could be reached"));

    cluster.aws().update_faults(|faults| faults.boot_outcomes = vec![(Scope::default(), BootOutcome::NeverJoins)]);
    run_doctor(&["launch.joinDeadline=2s"], Some("join")).await?;
    cluster.aws().update_faults(|faults| faults.boot_outcomes = vec![(Scope::default(), BootOutcome::NeverReady)]);
    run_doctor(&["launch.readyDeadline=2s"], Some("ready")).await?;

    // Ctrl-C arrives when the instance exists, and its id has not been returned. That reply is then lost.
    cluster.aws().update_faults(|faults| faults.boot_outcomes = vec![(Scope::default(), BootOutcome::NeverJoins)]);
    let (doctor, call) = start_doctor_until_launch(&cluster).await?;
    send_interrupt(&doctor)?;
    drop(call);
    assert!(check_outcome(&cluster, doctor, Some("join")).await?.contains("interrupted"));

    cluster.aws().update_faults(|faults| faults.exhaust_capacity(Scope::default()));
    assert!(run_doctor(&[], Some("launch")).await?.contains("InsufficientInstanceCapacity"));
    assert_eq!(cluster.aws().list_template_names(), [""; 0]);
    Ok(())
}

#[tokio::test]
async fn a_scaler_ignores_the_probe_until_it_expires() -> Result<()> {
    let cluster = Scenario::start(&["launch.sweepPeriod=200ms"]).await?;
    let wait_for_garbage_collection = async || {
        let count_collections = || cluster.aws().list_calls("ec2:DescribeLaunchTemplates").len();
        let expected = count_collections() + 4;
        wait_until("four garbage collections", async || Ok(count_collections() >= expected)).await
    };
    let wait_for_probe =
        async || retry_until_ok("a probe", async || list_live_probes(&cluster).pop().context("there is none")).await;

    // An instance without a Node would be an orphan at the second garbage collection.
    cluster.aws().update_faults(|faults| faults.boot_outcomes = vec![(Scope::default(), BootOutcome::NeverJoins)]);
    let doctor = start_doctor(&cluster, &[])?;
    wait_for_probe().await?;
    wait_for_garbage_collection().await?;
    assert_eq!(list_live_probes(&cluster).len(), 1);
    send_interrupt(&doctor)?;
    check_outcome(&cluster, doctor, Some("join")).await?;

    cluster.aws().update_faults(|faults| faults.boot_outcomes.clear());
    check_outcome(&cluster, start_doctor(&cluster, &[])?, None).await?;

    // After SIGKILL a Ready Node remains, which takes no pods.
    let (mut doctor, call) = start_doctor_until_launch(&cluster).await?;
    doctor.kill().await?;
    drop(call);
    let probe = wait_for_probe().await?;
    let node = format!("node/{}", probe.node.name);
    retry_until_ok("its Node", async || cluster.wait_for("condition=Ready", &node).await).await?;
    let mut unmanaged = build_pod("user", "10m", "16Mi");
    unmanaged["metadata"]["name"] = "unmanaged".into();
    unmanaged["metadata"]["labels"]["elotl-luna"] = "false".into();
    cluster.apply(unmanaged).await?;
    cluster.apply(build_pod("user", "10m", "16Mi")).await?;
    assert!(
        cluster.wait_until_running("app=user", 2).await?.iter().all(|pod| get_node_name(pod) != Some(&probe.node.name))
    );
    wait_for_garbage_collection().await?;
    assert!(cluster.list_writes()?.iter().all(|write| write.name != probe.node.name));
    assert_eq!(list_live_probes(&cluster).len(), 1);

    // The simulator runs no scripts, so this checks the request that makes the instance terminate itself.
    let minutes: u64 = probe.tags[PROBE_KEY].parse()?;
    assert!(probe.user_data.contains(&format!("shutdown -P +{minutes}\n")));
    let behavior = "LaunchTemplateData.InstanceInitiatedShutdownBehavior";
    let templates = cluster.aws().list_calls("ec2:CreateLaunchTemplate");
    let behaviors = templates.iter().filter_map(|call| call.parameters.get(behavior));
    assert_eq!(Vec::from_iter(behaviors), ["terminate"; 3], "only the probes' templates have it");

    cluster.aws().backdate(Duration::from_mins(minutes));
    retry_until_ok("the scaler to terminate the probe", async || {
        ensure!(list_live_probes(&cluster).is_empty() && !has_probe_node(&cluster).await?);
        Ok(())
    })
    .await
}
