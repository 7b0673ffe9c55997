//! Starts a sandbox for a test, and builds the objects that tests apply.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    ops::Deref,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Result, ensure};
pub use berth_e2e::inspect::{LaunchedNode, get_label, get_node_name, get_phase, list_pod_zones};
pub use berth_e2e::manifests::get_example;
use berth_e2e::{Sandbox, SandboxOptions};
pub use berth_e2e::{retry_until_ok, retry_with_timeout, wait_until};
use serde_json::{Value, json};

pub const BERTH: &str = env!("CARGO_BIN_EXE_berth");

/// A control plane keeps about one core busy while it starts.
const MAX_SANDBOXES: usize = 4;

/// A sandbox whose logs stay in `target/tmp/scenarios/TEST`. A failed test prints the end of berth's logs.
pub struct Scenario {
    sandbox: Sandbox,
    _permit: SandboxPermit,
}

impl Scenario {
    /// Starts a sandbox and berth, with these `key=value` settings.
    pub async fn start(settings: &[&str]) -> Result<Self> {
        let scenario = Self::start_without_berth(build_options(settings)).await?;
        scenario.start_berth().await?;
        Ok(scenario)
    }

    /// Starts a sandbox with the chart installed. Call `start_berth` or `start_webhook` next.
    pub async fn start_without_berth(options: SandboxOptions) -> Result<Self> {
        let permit = SandboxPermit::acquire().await?;
        Ok(Self { sandbox: Sandbox::start(options).await?, _permit: permit })
    }

    /// Returns berth's requests that RBAC denied, each as `VERB URI`.
    pub fn list_forbidden_requests(&self) -> Result<BTreeSet<String>> {
        let log = fs::read_to_string(self.audit_log())?;
        let forbidden_lines = log.lines().filter(|line| line.contains(r#""authorization.k8s.io/decision":"forbid""#));
        let events = forbidden_lines.map(serde_json::from_str::<Value>);
        events.map(|event| Ok(event.map(|event| format!("{} {}", event["verb"], event["requestURI"]))?)).collect()
    }

    /// Applies a Node, and waits until it is Ready and has lost the taint that every new one gets.
    pub async fn add_node(&self, node: Value) -> Result<()> {
        self.apply(&node).await?;
        let name = node["metadata"]["name"].as_str().unwrap();
        let state = r#"-o=jsonpath={.status.conditions[?(@.type=="Ready")].status} {.spec.taints[*].key}"#;
        retry_until_ok(&format!("{name} to take pods"), async || {
            let state = self.kubectl(&["get", "node", name, state]).await?;
            ensure!(state.starts_with("True") && !state.contains("node.kubernetes.io/not-ready"), "{state}");
            Ok(())
        })
        .await
    }

    /// Deletes the workloads of the default namespace, and waits until their pods have gone.
    pub async fn delete_workloads(&self) -> Result<()> {
        self.kubectl(&["delete", "deployments,statefulsets,daemonsets,jobs,pods", "--all", "--wait=false"]).await?;
        retry_until_ok("all pods to go", async || {
            let remaining_count = self.list_pods("").await?.len();
            ensure!(remaining_count == 0, "{remaining_count} are left");
            Ok(())
        })
        .await
    }
}

impl Deref for Scenario {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl Drop for Scenario {
    fn drop(&mut self) {
        for server in self.servers() {
            println!("--- {} ---\n{}", server.name(), server.read_log_tail(30));
        }
        for request in self.list_forbidden_requests().unwrap_or_default() {
            println!("--- the chart's RBAC does not allow {request} ---");
        }
        println!("--- all logs are in {} ---", self.dir().display());
    }
}

/// Returns the options that `Scenario::start` uses, for a test to adjust.
pub fn build_options(settings: &[&str]) -> SandboxOptions {
    SandboxOptions {
        set: settings.iter().map(ToString::to_string).collect(),
        ..SandboxOptions::new(create_test_directory(), BERTH.into())
    }
}

/// Creates an empty directory named after the running test.
pub fn create_test_directory() -> PathBuf {
    let dir = get_output_directory().join(std::thread::current().name().unwrap().replace("::", "."));
    let _ = fs::remove_dir_all(&dir);
    fs::create_dir_all(&dir).unwrap();
    dir
}

/// Parses the environment variable `variable`, or returns `default` if it is unset.
pub fn read_env_number(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |text| text.parse().unwrap())
}

fn get_output_directory() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("scenarios")
}

/// A permit to run one sandbox. It is a file lock, so it also works when each test is a process.
pub struct SandboxPermit(#[expect(dead_code, reason = "held for its lock")] File);

impl SandboxPermit {
    pub async fn acquire() -> Result<Self> {
        fs::create_dir_all(get_output_directory())?;
        let permit_count = std::thread::available_parallelism()?.get().min(MAX_SANDBOXES);
        loop {
            for index in 0..permit_count {
                let file = File::create(get_output_directory().join(format!("permit-{index}")))?;
                if file.try_lock().is_ok() {
                    return Ok(Self(file));
                }
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }
}

/// An opted-in pod with the label `app=NAME`.
pub fn build_pod(name: &str, cpu: &str, memory: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {"name": name, "labels": {"app": name, "elotl-luna": "true"}},
        "spec": {"containers": [
            {"name": "main", "image": "busybox", "resources": {"requests": {"cpu": cpu, "memory": memory}}},
        ]},
    })
}

/// Builds a Deployment with `pod` as its template.
pub fn build_deployment(pod: Value, replicas: usize) -> Value {
    let name = &pod["metadata"]["name"];
    json!({
        "apiVersion": "apps/v1", "kind": "Deployment",
        "metadata": {"name": name},
        "spec": {
            "replicas": replicas,
            "selector": {"matchLabels": {"app": name}},
            "template": {"metadata": pod["metadata"], "spec": pod["spec"]},
        },
    })
}

/// The hourly price of the default 80 GiB disk.
pub const DISK_HOURLY_PRICE: berth_api::price::Price = berth_api::price::Price::from_micros(8767);
