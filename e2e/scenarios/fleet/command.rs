//! `berth sandbox --clusters`, as a user runs it.

use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use tokio::process::Command;

use super::*;
use crate::{
    harness::{BERTH, create_test_directory},
    manifests::get_manifest_directory,
};

#[tokio::test]
async fn the_example_forms_two_groups_each_on_a_single_cluster() -> Result<()> {
    let (_permit, dir) = (SandboxPermit::acquire().await?, create_test_directory());
    let mut sandbox = Command::new(BERTH);
    sandbox.args(["sandbox", "--clusters=2", "--boot-seconds=1", "--dir"]).arg(&dir);
    let _sandbox = sandbox.stdout(Stdio::null()).kill_on_drop(true).spawn()?;
    let read_description =
        async || anyhow::Ok(serde_json::from_slice::<Value>(&std::fs::read(dir.join("sandbox.json"))?)?);
    let description = retry_until_ok("the sandbox to be ready", read_description).await?;
    let kubectl = async |args: &[&str]| {
        let mut command = Command::new(description["kubectl"].as_str().unwrap());
        command.env_clear().env("HOME", &dir).env("KUBECONFIG", description["kubeconfig"].as_str().unwrap());
        let output = command.current_dir(get_manifest_directory()).args(args).output().await?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?)
    };
    assert_eq!(kubectl(&["config", "get-contexts", "-oname"]).await?, "hub\nmember-1\nmember-2\n");

    kubectl(&["apply", "-f", "examples/fleet-groups.yaml"]).await?;
    let leader = Pid::from_raw(description["pids"]["fleet"].as_i64().unwrap() as i32).unwrap();
    kill_process(leader, Signal::KILL)?;
    for workload in ["deployment/store-api", "deployment/store-cache", "statefulset/store-db", "deployment/metrics"] {
        kubectl(&["rollout", "status", "--timeout=2m", workload]).await?;
    }
    let groups: Value = serde_json::from_str(&kubectl(&["get", "schedulegroups", "-ojson"]).await?)?;
    assert_eq!(groups["items"].as_array().unwrap().len(), 2);
    let name_pattern = regex::Regex::new("^by-app-[0-9a-f]{8}$")?;
    for (part, objects) in [("store", 4), ("monitoring", 1)] {
        let has_part_label = |group: &&Value| group["metadata"]["labels"]["kubernetes.io/part-of"] == part;
        let group = groups["items"].as_array().unwrap().iter().find(has_part_label).unwrap();
        assert_eq!((&group["scheduled"], group["objectRefs"].as_array().unwrap().len()), (&json!(true), objects));
        assert!(name_pattern.is_match(get_name(group)));
        for member in ["member-1", "member-2"] {
            let selector = format!("--selector=kubernetes.io/part-of={part}");
            let listing =
                kubectl(&["--context", member, "get", "configmaps,deployments,statefulsets", &selector, "-oname"])
                    .await?;
            let is_target = group["metadata"]["labels"][labels::TARGET_CLUSTER] == member;
            assert_eq!(listing.lines().count(), if is_target { objects } else { 0 }, "{part} on {member}");
        }
    }
    let mut running = 0;
    for member in ["member-1", "member-2"] {
        running += kubectl(&["--context", member, "get", "pods", "--field-selector=status.phase=Running", "-oname"])
            .await?
            .lines()
            .count();
    }
    assert_eq!((running, kubectl(&["get", "pods", "-oname"]).await?.as_str()), (5, ""));
    Ok(())
}
