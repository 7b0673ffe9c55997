//! Runs the container of a Helm hook, which no simulated kubelet would.

use std::fs;

use anyhow::{Context, Result};
use berth_e2e::NAMESPACE;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::{
    Api, ResourceExt,
    api::{ListParams, Patch},
};
use serde_json::json;

use crate::harness::{BERTH, Scenario, get_phase, retry_until_ok};

/// No node has this label, so a hook's pod waits for the test.
pub const UNSCHEDULABLE_HOOKS: &str = "deployment.nodeSelector.runs=hooks";

/// Runs Helm and its hook. Returns whether Helm succeeded, and what the hook printed.
pub async fn run_helm_with_hook(cluster: &Scenario, args: &[&str]) -> Result<(bool, String)> {
    let restricted = "pod-security.kubernetes.io/enforce=restricted";
    cluster.kubectl(&["label", "--overwrite", "namespace", NAMESPACE, restricted]).await?;
    let args = [args, &["--namespace", NAMESPACE, "--timeout=3m"]].concat();
    let helm = async { Ok(cluster.helm(&args).await.inspect_err(|error| println!("{error}")).is_ok()) };
    tokio::try_join!(helm, run_next_hook(cluster))
}

/// Runs the pod's own arguments, with its own account and ConfigMap, and reports the outcome as a kubelet would.
async fn run_next_hook(cluster: &Scenario) -> Result<String> {
    let pods = Api::<Pod>::namespaced(cluster.client(), NAMESPACE);
    let pod = retry_until_ok("a hook's pod", async || {
        let listed = pods.list(&ListParams::default().labels("batch.kubernetes.io/job-name")).await?;
        listed.into_iter().find(|pod| get_phase(pod) == "Pending").context("there is none")
    })
    .await?;
    let spec = pod.spec.as_ref().unwrap();
    let mount_directory = cluster.dir().join("mounted");
    fs::create_dir_all(&mount_directory)?;
    for volume in spec.volumes.iter().flatten().filter_map(|volume| volume.config_map.as_ref()) {
        let files = Api::<ConfigMap>::namespaced(cluster.client(), NAMESPACE).get(&volume.name).await?.data;
        files.iter().flatten().try_for_each(|(name, text)| fs::write(mount_directory.join(name), text))?;
    }
    let kubeconfig = cluster.supervisor().scratch().join("hook.kubeconfig");
    cluster.write_kubeconfig(spec.service_account_name.as_ref().unwrap(), &kubeconfig).await?;

    let args = spec.containers[0]
        .args
        .iter()
        .flatten()
        .map(|arg| arg.replace("/etc/berth", mount_directory.to_str().unwrap()));
    let output = cluster.command(BERTH.as_ref()).env("KUBECONFIG", kubeconfig).args(args).output().await?;
    let status = json!({"status": {"phase": if output.status.success() { "Succeeded" } else { "Failed" }}});
    pods.patch_status(&pod.name_any(), &Default::default(), &Patch::Merge(status)).await?;
    let output_text = String::from_utf8([output.stdout, output.stderr].concat())?;
    println!("{output_text}");
    Ok(output_text)
}
