//! `--kubeconfig` and `--context`, for the commands that a user runs against a cluster.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
};

#[derive(Clone, Debug, Default, clap::Args)]
pub struct KubeconfigArgs {
    /// The kubeconfig file [default: those in $KUBECONFIG, or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context [default: the current one]
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
}

impl KubeconfigArgs {
    /// Loads the kubeconfig as kubectl does. Without either flag, a pod falls back to its service account.
    pub async fn load_config(&self) -> Result<Config> {
        let options = KubeConfigOptions { context: self.context.clone(), ..Default::default() };
        match self.kubeconfig.as_ref().map_or_else(Kubeconfig::read, Kubeconfig::read_from) {
            // The full error quotes the surrounding lines, which may contain a token or a private key.
            Err(KubeconfigError::Parse(error)) => {
                let file = self.kubeconfig.as_deref().unwrap_or(Path::new("$KUBECONFIG or ~/.kube/config"));
                bail!("{} is no valid kubeconfig: {}", file.display(), error.without_snippet())
            }
            _ if self.kubeconfig.is_none() && self.context.is_none() => {
                Config::infer().await.map_err(anyhow::Error::from)
            }
            read => Config::from_custom_kubeconfig(read?, &options).await.map_err(Into::into),
        }
        .context("cannot find the cluster")
    }

    /// Its `default_namespace` is that of the context.
    pub async fn create_client(&self) -> Result<Client> {
        Client::try_from(self.load_config().await?).context("cannot make a Kubernetes client")
    }
}
