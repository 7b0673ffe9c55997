//! Running kubectl, Helm and other programs against the sandbox.

use std::path::Path;

use anyhow::Result;
use tokio::process::Command;

use super::Sandbox;
use crate::command::run;

impl Sandbox {
    /// Runs kubectl as an administrator. Returns its output and then its warnings, or fails with its error message.
    pub async fn kubectl(&self, args: &[&str]) -> Result<String> {
        self.kubectl_with_input(args, "").await
    }

    pub async fn kubectl_with_input(&self, args: &[&str], input: &str) -> Result<String> {
        run(self.command(&self.kubectl).args(args), input).await
    }

    /// `kubectl apply` of YAML or JSON text.
    pub async fn apply(&self, manifest: impl ToString) -> Result<String> {
        self.kubectl_with_input(&["apply", "-f", "-"], &manifest.to_string()).await
    }

    pub async fn helm(&self, args: &[&str]) -> Result<String> {
        run(self.command(&self.helm).args(args), "").await
    }

    /// A command that has an administrator's kubeconfig and the simulated AWS, and ends with the sandbox.
    pub fn command(&self, program: &Path) -> Command {
        let mut command = Command::from(self.supervisor.command(program));
        command
            .env("KUBECONFIG", self.kubeconfig())
            .env("HOME", self.supervisor.scratch())
            .envs(self.aws.get_environment());
        command.kill_on_drop(true);
        command
    }
}
