//! `berth demo` and `berth sandbox`, as a user runs them.

use std::{fs, path::Path, process::Command as BlockingCommand};

use anyhow::{Result, ensure};
use serde_json::Value;
use tokio::process::Command;

use crate::harness::{BERTH, SandboxPermit, create_test_directory, retry_until_ok, wait_until};

fn build_berth_command(args: &[&str], dir: &Path) -> Command {
    let mut command = Command::new(BERTH);
    command.args(args).current_dir(dir).kill_on_drop(true);
    command
}

#[tokio::test]
async fn the_demo_succeeds() -> Result<()> {
    let _permit = SandboxPermit::acquire().await?;
    let output = build_berth_command(&["demo"], &create_test_directory()).output().await?;
    let stdout = String::from_utf8(output.stdout)?;
    println!("{stdout}");
    let stderr = String::from_utf8(output.stderr)?;
    assert!(output.status.success() && stderr.lines().all(|line| line.starts_with("Downloading")), "{stderr}");
    for expected in ["6 × small", "us-east-1c", "denied the request", "p3.2xlarge", "Every step came out right"] {
        assert!(stdout.contains(expected), "{expected}");
    }
    Ok(())
}

/// The ids of the live processes that `parent` started.
fn list_child_pids(parent: u32) -> Result<Vec<String>> {
    let mut children = Vec::new();
    for thread in fs::read_dir(format!("/proc/{parent}/task"))? {
        // A thread may end meanwhile.
        let listed = fs::read_to_string(thread?.path().join("children")).unwrap_or_default();
        children.extend(listed.split_whitespace().map(String::from));
    }
    Ok(children)
}

fn is_alive(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|status| !status.contains("(zombie)"))
}

fn send_signal(name: &str, pid: &Value) -> Result<()> {
    ensure!(BlockingCommand::new("/bin/sh").args(["-c", &format!("kill -s {name} {pid}")]).status()?.success());
    Ok(())
}

#[tokio::test]
async fn the_sandbox_restarts_exited_processes_and_cleans_up_when_killed() -> Result<()> {
    let _permit = SandboxPermit::acquire().await?;
    let (dir, temporary) = (create_test_directory(), tempfile::tempdir()?);
    let log = fs::File::create(dir.join("sandbox.log"))?;
    let mut sandbox = build_berth_command(&["sandbox", "--dir=.", "--boot-seconds=0"], &dir);
    let mut sandbox = sandbox.env("TMPDIR", temporary.path()).stdout(log.try_clone()?).stderr(log).spawn()?;
    let read_description = async || anyhow::Ok(serde_json::from_slice::<Value>(&fs::read(dir.join("sandbox.json"))?)?);
    let first = retry_until_ok("sandbox.json", &read_description).await?;
    let get_field = |key: &str| first[key].as_str().unwrap();

    let second = build_berth_command(&["sandbox", "--dir=."], &dir).output().await?;
    assert!(String::from_utf8(second.stderr)?.contains("another sandbox runs there"));

    let ca_certificates = reqwest::Certificate::from_pem_bundle(&fs::read(get_field("caFile"))?)?;
    let client = reqwest::Client::builder().no_proxy().tls_certs_only(ca_certificates).build()?;
    assert!(client.post(format!("{}/mutate", get_field("webhookUrl"))).send().await?.status().is_client_error());
    for url in first["metricsUrls"].as_array().unwrap() {
        client.get(url.as_str().unwrap()).send().await?.error_for_status()?;
    }

    send_signal("KILL", &first["pids"]["scaler"])?;
    wait_until("a new scaler", async || Ok(read_description().await?["pids"]["scaler"] != first["pids"]["scaler"]))
        .await?;
    let large_pod = crate::manifests::get_manifest_directory().join("examples/large-pod.yaml");
    let apply = ["apply", "--wait", "-f", large_pod.to_str().unwrap()];
    for args in [apply, ["rollout", "status", "--timeout=2m", "deployment/large"]] {
        let mut kubectl = Command::new(get_field("kubectl"));
        kubectl.env_clear().env("HOME", &dir).env("KUBECONFIG", get_field("kubeconfig")).args(args);
        let output = kubectl.output().await?;
        assert!(output.status.success(), "{}", String::from_utf8(output.stderr)?);
    }

    let started = list_child_pids(sandbox.id().unwrap())?;
    assert!(started.len() >= 6, "{started:?}");
    send_signal("STOP", &first["pids"]["webhook"])?;
    sandbox.kill().await?;
    wait_until("all its processes to end", async || Ok(!started.iter().any(|pid| is_alive(pid)))).await?;
    assert_eq!(fs::read_dir(temporary.path())?.count(), 0, "its keys and data are left");
    Ok(())
}
