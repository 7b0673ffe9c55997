//! The programs of one Kubernetes version: the pinned packages, or those in a user's directory.

use std::{
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use crate::tools::{ETCD, KUBERNETES_CLIENT, KUBERNETES_SERVER};

/// The default of `SandboxOptions::kubernetes_directory`.
pub const KUBERNETES_DIRECTORY_VARIABLE: &str = "BERTH_KUBERNETES_DIRECTORY";
const REQUIRED_PROGRAMS: [&str; 4] = ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"];

/// Absolute paths.
#[derive(Debug)]
pub struct Programs {
    pub etcd: PathBuf,
    /// Holds kube-apiserver, kube-controller-manager and kube-scheduler.
    pub server_directory: PathBuf,
    pub kubectl: PathBuf,
}

impl Programs {
    /// Downloads the pinned packages without a `directory`, and the pinned kubectl if `directory` has none.
    pub async fn find(directory: Option<&Path>) -> Result<Self> {
        let (etcd, server_directory) = match directory {
            Some(directory) => check_directory(directory).map(|directory| (directory.join("etcd"), directory))?,
            None => (ETCD.fetch_program("etcd").await?, KUBERNETES_SERVER.fetch_program("").await?),
        };
        let kubectl = match server_directory.join("kubectl") {
            path if is_executable(&path) => path,
            _ => KUBERNETES_CLIENT.fetch_program("kubectl").await?,
        };
        Ok(Self { etcd, server_directory, kubectl })
    }
}

/// Returns the absolute path of `directory`, if it has every required program.
fn check_directory(directory: &Path) -> Result<PathBuf> {
    let name = format!("the Kubernetes directory {}", directory.display());
    let directory = directory.canonicalize().with_context(|| format!("cannot open {name}"))?;
    let missing = Vec::from_iter(REQUIRED_PROGRAMS.into_iter().filter(|it| !is_executable(&directory.join(it))));
    ensure!(missing.is_empty(), "{name} has no executable file named {}", missing.join(" or "));
    Ok(directory)
}

fn is_executable(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.permissions().mode() & 0o111 != 0)
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};

    use super::*;

    #[tokio::test]
    async fn a_directory_needs_every_server_as_an_executable_file() {
        let directory = tempfile::tempdir().unwrap();
        let create_file = |name: &str, mode| {
            fs::write(directory.path().join(name), "").unwrap();
            fs::set_permissions(directory.path().join(name), Permissions::from_mode(mode)).unwrap();
        };
        ["kubectl", "kube-apiserver", "kube-controller-manager"].iter().for_each(|name| create_file(name, 0o755));
        create_file("etcd", 0o644);
        let error = Programs::find(Some(directory.path())).await.unwrap_err().to_string();
        assert!(error.ends_with("has no executable file named etcd or kube-scheduler"), "{error}");

        ["etcd", "kube-scheduler"].iter().for_each(|name| create_file(name, 0o755));
        let programs = Programs::find(Some(directory.path())).await.unwrap();
        assert_eq!(programs.kubectl, directory.path().canonicalize().unwrap().join("kubectl"));
    }
}
