//! A hub with members, each of which is a sandbox of its own.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use berth_api::fleet::Cluster;
use futures::future::{try_join, try_join_all};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::{
    Port, Process, Sandbox, SandboxOptions, Server, Supervisor,
    command::run,
    control_plane::{ControlPlane, Role, write_private},
    programs::Programs,
    retry_until_ok,
    tools::HELM,
};

pub const HUB: &str = "hub";

/// Dropping it kills every process. The fields are declared in drop order.
pub struct Fleet {
    controller: Server,
    members: Vec<Sandbox>,
    hub: ControlPlane,
    supervisor: Supervisor,
    dir: PathBuf,
    program: PathBuf,
}

impl Fleet {
    /// Starts the clusters, and joins them to the hub. `berth fleet`, with `flags`, does not run before `lead`, nor
    /// does berth on a member before its `start_berth`.
    pub async fn start(options: SandboxOptions, clusters: usize, flags: &[String]) -> Result<Self> {
        ensure!(clusters > 0, "a fleet needs at least one member");
        let region = format!("--region={}", options.get_region()?);
        let hub_dir = options.dir.join(HUB);
        fs::create_dir_all(&hub_dir).with_context(|| format!("cannot create {}", hub_dir.display()))?;
        let (dir, hub_dir) = (options.dir.canonicalize()?, hub_dir.canonicalize()?);
        let programs = Programs::find(options.kubernetes_directory.as_deref()).await?;
        HELM.fetch_program("").await?;
        let supervisor = Supervisor::new(&hub_dir)?;
        let members = (0..clusters).map(|index| {
            Sandbox::start(SandboxOptions { dir: dir.join(Self::get_member_name(index)), ..options.clone() })
        });
        let (hub, members) =
            try_join(ControlPlane::start(&supervisor, &programs, &hub_dir, Role::Hub), try_join_all(members)).await?;

        let controller = build_controller(&supervisor, &options.program, &hub.kubeconfig, "fleet", flags)?;
        let fleet = Self { controller, members, hub, supervisor, dir, program: options.program };
        fleet.write_kubeconfig()?;
        for index in 0..clusters {
            fleet.run_berth(&["fleet", "join", &Self::get_member_name(index), "--provider=aws", &region]).await?;
        }
        Ok(fleet)
    }

    /// The name, and the context, of the member at `index`.
    pub fn get_member_name(index: usize) -> String {
        format!("member-{}", index + 1)
    }

    fn write_kubeconfig(&self) -> Result<()> {
        let members =
            self.members.iter().enumerate().map(|(index, member)| (Self::get_member_name(index), member.kubeconfig()));
        let (mut clusters, mut users, mut contexts) = (Vec::new(), Vec::new(), Vec::new());
        for (name, path) in [(HUB.to_owned(), &*self.hub.kubeconfig)].into_iter().chain(members) {
            let config: Value = serde_json::from_slice(&fs::read(path)?)?;
            clusters.push(json!({"name": name, "cluster": config["clusters"][0]["cluster"]}));
            users.push(json!({"name": name, "user": config["users"][0]["user"]}));
            contexts.push(json!({"name": name, "context": {"cluster": name, "user": name}}));
        }
        let merged_config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": HUB,
            "clusters": clusters, "users": users, "contexts": contexts,
        });
        write_private(&self.kubeconfig(), &format!("{merged_config:#}\n"))
    }

    /// Starts `berth fleet`, and waits until it is connected to every member and knows which are autoscaled.
    pub async fn start_controller(&self) -> Result<()> {
        self.controller.restart().await?;
        retry_until_ok("the hub to be in contact with its members", async || {
            self.controller.check()?;
            let clusters = Api::<Cluster>::all(self.client());
            for (index, member) in self.members.iter().enumerate() {
                let cluster = clusters.get(&Self::get_member_name(index)).await?;
                let status =
                    cluster.status.as_ref().with_context(|| format!("{} has no status", cluster.name_any()))?;
                ensure!(
                    status.conditions.first().is_some_and(|ready| ready.status == "True"),
                    "{:?}",
                    status.conditions
                );
                ensure!(status.autoscaled || member.scaler().pid().is_none(), "{} has no offer", cluster.name_any());
            }
            Ok(())
        })
        .await
    }

    /// Another `berth fleet`, which logs to `NAME.log`. It is not started yet.
    pub fn create_standby_controller(&self, name: &str, flags: &[String]) -> Result<Server> {
        build_controller(&self.supervisor, &self.program, &self.hub.kubeconfig, name, flags)
    }

    /// Fails if a part of a control plane has ended.
    pub fn check(&self) -> Result<()> {
        self.hub.processes.iter().try_for_each(|process| process.check())?;
        self.members.iter().try_for_each(Sandbox::check)
    }

    pub fn controller(&self) -> &Server {
        &self.controller
    }

    /// The hub's API server.
    pub fn api_server(&self) -> &Process {
        self.hub.api_server()
    }

    pub fn members(&self) -> &[Sandbox] {
        &self.members
    }

    /// An administrator's client for the hub.
    pub fn client(&self) -> Client {
        self.hub.client.clone()
    }

    /// Has the contexts `hub`, which is the current one, and `member-1` and so on.
    pub fn kubeconfig(&self) -> PathBuf {
        self.dir.join("kubeconfig")
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Runs kubectl against the hub. Returns its output, or fails with that.
    pub async fn kubectl(&self, args: &[&str]) -> Result<String> {
        run(self.command(self.members[0].kubectl_path()).args(args), "").await
    }

    /// `kubectl apply` of YAML or JSON text to the hub.
    pub async fn apply(&self, manifest: impl ToString) -> Result<String> {
        run(self.command(self.members[0].kubectl_path()).args(["apply", "-f", "-"]), &manifest.to_string()).await
    }

    pub async fn run_berth(&self, args: &[&str]) -> Result<String> {
        run(self.command(&self.program).args(args), "").await
    }

    fn command(&self, program: &Path) -> Command {
        let mut command = Command::from(self.supervisor.command(program));
        command.env("KUBECONFIG", self.kubeconfig()).env("HOME", self.supervisor.scratch()).kill_on_drop(true);
        command
    }
}

fn build_controller(
    supervisor: &Supervisor,
    program: &Path,
    hub: &Path,
    name: &str,
    flags: &[String],
) -> Result<Server> {
    let metrics = Port::reserve()?;
    let mut command = supervisor.command(program);
    command.args(["fleet", "--metrics-listen", &metrics.to_string()]).args(flags).env("KUBECONFIG", hub);
    command.envs(std::env::var("BERTH_LOG_LEVEL").map(|level| ("BERTH_LOG_LEVEL", level)));
    Ok(Server::new(supervisor.create_process(name, command)?, metrics))
}
