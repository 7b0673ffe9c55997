//! What a user of `berth sandbox` can do from a shell: zones, volumes, shortages, interruptions and upgrades.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result, ensure};
use berth_api::labels;
use berth_e2e::{kubelets::INTERRUPT, manifests::apply_merge_patch};
use serde_json::{Value, json};
use tokio::process::{Child, Command};

use crate::harness::{
    BERTH, SandboxPermit, build_deployment, build_pod, create_test_directory, retry_until_ok, wait_until,
};

/// A running `berth sandbox`.
struct Session {
    _process: Child,
    directory: PathBuf,
    _permit: SandboxPermit,
}

impl Session {
    async fn start(flags: &[&str]) -> Result<Self> {
        let (permit, directory) = (SandboxPermit::acquire().await?, create_test_directory());
        let log = fs::File::create(directory.join("sandbox.log"))?;
        let mut command = Command::new(BERTH);
        command.args(["sandbox", "--boot-seconds=0", "--dir"]).arg(&directory).args(flags).kill_on_drop(true);
        let process = command.stdout(log.try_clone()?).stderr(log).spawn()?;
        let session = Self { _process: process, directory, _permit: permit };
        retry_until_ok("sandbox.json", async || session.read_description()).await?;
        Ok(session)
    }

    fn read_description(&self) -> Result<Value> {
        Ok(serde_json::from_slice(&fs::read(self.directory.join("sandbox.json"))?)?)
    }

    /// Runs `kubectl` or `helm` with the space-separated `arguments`, and returns its standard output.
    async fn run_command(&self, program: &str, arguments: &str) -> Result<String> {
        let description = self.read_description()?;
        let get_path = |key: &str| description[key].as_str().unwrap();
        let mut command = Command::new(get_path(program));
        command.env_clear().env("HOME", &self.directory).env("KUBECONFIG", get_path("kubeconfig"));
        let arguments = arguments.split(' ').map(|it| if it == "CHART" { get_path("chart") } else { it });
        let output = command.current_dir(&self.directory).args(arguments).output().await?;
        ensure!(output.status.success(), "{}", String::from_utf8(output.stderr)?);
        Ok(String::from_utf8(output.stdout)?)
    }

    async fn run_kubectl(&self, arguments: &str) -> Result<String> {
        self.run_command("kubectl", arguments).await
    }

    async fn apply_manifest(&self, manifest: Value) -> Result<()> {
        fs::write(self.directory.join("manifest.json"), manifest.to_string())?;
        self.run_kubectl("apply -f manifest.json").await.map(drop)
    }

    /// Waits until a pod of `app` runs on a node other than `excluded`, and returns that Node's labels.
    async fn wait_for_node(&self, app: &str, excluded: Option<&str>) -> Result<Value> {
        retry_until_ok(&format!("a running pod of {app}"), async || {
            let query =
                format!("get pods -l app={app} --field-selector=status.phase=Running -o=jsonpath={{..nodeName}}");
            let names = self.run_kubectl(&query).await?;
            let name = names.split_whitespace().find(|name| Some(*name) != excluded).context("there is none")?;
            let labels = self.run_kubectl(&format!("get node {name} -o=jsonpath={{.metadata.labels}}")).await?;
            Ok(serde_json::from_str(&labels)?)
        })
        .await
    }

    /// Creates the ConfigMap with one scope, and returns its status annotation.
    async fn create_shortage(&self, scope: &str) -> Result<String> {
        self.run_kubectl(&format!("create {SHORTAGE} --from-literal=first={scope}")).await?;
        retry_until_ok("the status annotation", async || {
            let query = r"-o=jsonpath={.metadata.annotations.sandbox\.berth\.dev/status}";
            Some(self.run_kubectl(&format!("get {SHORTAGE} {query}")).await?)
                .filter(|it| !it.is_empty())
                .context("it is unset")
        })
        .await
    }
}

const SHORTAGE: &str = "configmap insufficient-capacity --namespace=kube-system";

#[tokio::test]
async fn invalid_flags_are_rejected_by_name() -> Result<()> {
    let directory = create_test_directory();
    for (flag, expected) in [
        ("--zones=a,eu-west-1b", r#""eu-west-1b" is not a zone of the region us-east-1"#),
        ("--zones=a,us-east-1a", "us-east-1a is listed twice"),
        ("--zones=north", r#""north" is not a zone name"#),
        ("--kubernetes-directory=.", "no executable file named etcd or kube-apiserver"),
    ] {
        let output = Command::new(BERTH).args(["sandbox", "--dir=.", flag]).current_dir(&directory).output().await?;
        let message = String::from_utf8(output.stderr)?;
        assert!(output.status.code() == Some(2) && message.contains(expected), "{message}");
    }
    Ok(())
}

#[tokio::test]
async fn a_shortage_decides_the_zone_and_the_volume_keeps_the_pod_there() -> Result<()> {
    let session = Session::start(&["--zones=eu-west-1a,eu-west-1d", "--set=launch.avoidDuration=5s"]).await?;
    assert_eq!(session.create_shortage("zome=x").await?, "first: zome is not one of types, zone and market");
    session.run_kubectl(&format!("delete {SHORTAGE}")).await?;
    assert_eq!(session.create_shortage("zone=eu-west-1a").await?, "applied");

    let claim = json!({
        "metadata": {"name": "data"},
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}},
    });
    let stateful = json!({"kind": "StatefulSet", "spec": {"volumeClaimTemplates": [claim]}});
    session.apply_manifest(apply_merge_patch(build_deployment(build_pod("db", "500m", "128Mi"), 1), stateful)).await?;
    let first = session.wait_for_node("db", None).await?;
    assert_eq!(first[labels::ZONE], "eu-west-1d");
    assert_eq!(session.run_kubectl("get pv -o=jsonpath={..values[*]}").await?, "eu-west-1d");

    // Without the ConfigMap the other zone has capacity again.
    session.run_kubectl(&format!("delete {SHORTAGE}")).await?;
    let term = json!({"matchExpressions": [{"key": labels::ZONE, "operator": "In", "values": ["eu-west-1a"]}]});
    let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}});
    let affinity = json!({"spec": {"affinity": {"nodeAffinity": required}}});
    session.apply_manifest(apply_merge_patch(build_pod("other", "100m", "64Mi"), affinity)).await?;
    session.wait_for_node("other", None).await?;
    let first_name = first[labels::HOSTNAME].as_str().unwrap();
    session.run_kubectl(&format!("delete node {first_name} --wait=false")).await?;
    assert_eq!(session.wait_for_node("db", Some(first_name)).await?[labels::ZONE], "eu-west-1d");

    session.run_kubectl("delete statefulset/db pvc/data-db-0 --wait=false").await?;
    wait_until("the volume's deletion", async || Ok(session.run_kubectl("get pv -o=name").await?.is_empty())).await
}

#[tokio::test]
async fn the_node_that_replaces_an_interrupted_one_has_the_upgraded_settings() -> Result<()> {
    let session = Session::start(&[]).await?;
    let spot = json!({"metadata": {"annotations": {"node.elotl.co/instance-offerings": "spot"}}});
    session.apply_manifest(build_deployment(apply_merge_patch(build_pod("web", "100m", "64Mi"), spot), 1)).await?;
    let first = session.wait_for_node("web", None).await?;
    assert!(first[labels::CAPACITY_TYPE] == "spot" && first["team"].is_null(), "{first}");

    let previous = session.read_description()?["pids"].clone();
    let upgrade = "upgrade berth CHART --namespace=berth-system --reuse-values --no-hooks --set=nodeLabels.team=ml";
    session.run_command("helm", upgrade).await?;
    wait_until("both processes to restart", async || {
        let pids = &session.read_description()?["pids"];
        Ok(["webhook", "scaler"].iter().all(|name| pids[name] != previous[name]))
    })
    .await?;

    let first_name = first[labels::HOSTNAME].as_str().unwrap();
    session.run_kubectl(&format!("annotate node {first_name} {INTERRUPT}=true")).await?;
    assert_eq!(session.wait_for_node("web", Some(first_name)).await?["team"], "ml");
    Ok(())
}
