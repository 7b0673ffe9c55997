//! The commands that only read a cluster, run by a user with read-only permissions.

mod record;
mod shadow;
mod status;

use std::{fs, path::PathBuf};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::{
    harness::{BERTH, Scenario, retry_until_ok},
    manifests::get_manifest_directory,
};

/// A user with the ClusterRole of `manifests/viewer.yaml`. The kubeconfig's current context is another user, without
/// permissions.
struct Viewer<'a> {
    cluster: &'a Scenario,
    kubeconfig: PathBuf,
}

impl<'a> Viewer<'a> {
    async fn new(cluster: &'a Scenario) -> Result<Self> {
        cluster.apply(fs::read_to_string(get_manifest_directory().join("viewer.yaml"))?).await?;
        let mut config: Value = serde_json::from_slice(&fs::read(cluster.kubeconfig())?)?;
        let (mut users, mut contexts) = (Vec::new(), Vec::new());
        for name in ["viewer", "nobody"] {
            cluster.kubectl(&["create", "serviceaccount", name]).await?;
            let token = cluster.kubectl(&["create", "token", name]).await?;
            users.push(json!({"name": name, "user": {"token": token.trim()}}));
            contexts.push(json!({"name": name, "context": {"cluster": config["clusters"][0]["name"], "user": name}}));
        }
        contexts[0]["context"]["namespace"] = "shop".into();
        (config["users"], config["contexts"], config["current-context"]) =
            (users.into(), contexts.into(), "nobody".into());
        let binding = ["viewer", "--clusterrole=berth-viewer", "--serviceaccount=default:viewer"];
        cluster.kubectl(&[&["create", "clusterrolebinding"], &binding[..]].concat()).await?;
        let may_read = ["auth", "can-i", "list", "nodes", "--as=system:serviceaccount:default:viewer"];
        retry_until_ok("the role to take effect", async || cluster.kubectl(&may_read).await).await?;
        let kubeconfig = cluster.supervisor().scratch().join("viewer.kubeconfig");
        fs::write(&kubeconfig, config.to_string())?;
        Ok(Self { cluster, kubeconfig })
    }

    fn build_command(&self, args: &[&str]) -> Command {
        let mut command = self.cluster.command(BERTH.as_ref());
        command.args(args).arg("--kubeconfig").arg(&self.kubeconfig).arg("--context=viewer");
        command
    }

    /// The test's output shows what a user would see.
    async fn run_text(&self, args: &[&str]) -> Result<String> {
        let text = read_stdout(self.build_command(args)).await?;
        println!("$ berth {}\n{text}", args.join(" "));
        Ok(text)
    }

    async fn run_json(&self, args: &[&str]) -> Result<Value> {
        Ok(serde_json::from_str(&read_stdout(self.build_command(&[args, &["-o=json"]].concat())).await?)?)
    }
}

/// Returns the standard output of `command`. Fails if it fails or writes to standard error.
async fn read_stdout(mut command: Command) -> Result<String> {
    let output = command.output().await?;
    ensure!(output.status.success() && output.stderr.is_empty(), "{}", String::from_utf8(output.stderr)?);
    Ok(String::from_utf8(output.stdout)?)
}

#[track_caller]
fn assert_contains_all(text: impl ToString, substrings: &[&str]) {
    let text = text.to_string();
    substrings.iter().for_each(|substring| assert!(text.contains(substring), "no {substring:?} in\n{text}"));
}
