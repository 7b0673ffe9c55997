//! The chart's pod, run from the image's root directory as a kubelet and a container runtime would run it.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use berth_e2e::{NAME, NAMESPACE, Port, Process};
use k8s_openapi::{
    api::core::v1::{ConfigMap, Container, Pod, Volume},
    apimachinery::pkg::util::intstr::IntOrString,
};
use kube::{Api, ResourceExt, config::Kubeconfig};
use tokio::process::Command;

use crate::{
    harness::{BERTH, Scenario, build_options, build_pod, retry_until_ok},
    manifests::get_manifest_directory,
};

struct Runtime<'a> {
    cluster: &'a Scenario,
    pod: Pod,
    root: PathBuf,
    volume_directory: PathBuf,
    /// The loopback port of each container port. The containers share the host's network.
    ports: BTreeMap<i32, u16>,
}

impl Runtime<'_> {
    async fn write_config_map(&self, name: &str, directory: &Path) -> Result<()> {
        let config_map = Api::<ConfigMap>::namespaced(self.cluster.client(), NAMESPACE).get(name).await?;
        Ok(config_map.data.iter().flatten().try_for_each(|(key, text)| fs::write(directory.join(key), text))?)
    }

    async fn create_volume(&self, volume: &Volume) -> Result<()> {
        let directory = self.volume_directory.join(&volume.name);
        fs::create_dir_all(&directory)?;
        let sources = match volume {
            Volume { empty_dir: Some(_), .. } => return Ok(()),
            Volume { config_map: Some(source), .. } => return self.write_config_map(&source.name, &directory).await,
            Volume { projected: Some(projected), .. } => projected.sources.iter().flatten(),
            _ => bail!("the volume {} is of an unsupported type", volume.name),
        };
        let account = self.pod.spec.as_ref().and_then(|spec| spec.service_account_name.as_deref()).unwrap();
        for source in sources {
            if let Some(projection) = &source.service_account_token {
                let token = self.cluster.kubectl(&["create", "token", account, "--namespace", NAMESPACE]).await?;
                fs::write(directory.join(&projection.path), token.trim())?;
            }
            if let Some(projection) = &source.config_map {
                retry_until_ok(&projection.name, async || self.write_config_map(&projection.name, &directory).await)
                    .await?;
            }
            for item in source.downward_api.iter().flat_map(|projection| &projection.items).flatten() {
                ensure!(item.field_ref.as_ref().is_some_and(|field| field.field_path == "metadata.namespace"));
                fs::write(directory.join(&item.path), NAMESPACE)?;
            }
        }
        Ok(())
    }

    /// The container's variables, then those of the kubelet, then the AWS credentials that EKS would inject.
    fn build_environment(&self, container: &Container) -> Result<Vec<(String, String)>> {
        let server =
            Kubeconfig::read_from(self.cluster.kubeconfig())?.clusters.remove(0).cluster.unwrap().server.unwrap();
        let (host, port) = server.trim_start_matches("https://").split_once(':').unwrap();
        let name = self.pod.name_any();
        let injected = [("KUBERNETES_SERVICE_HOST", host), ("KUBERNETES_SERVICE_PORT", port), ("HOSTNAME", &name)];
        let own = container.env.iter().flatten().map(|it| (it.name.clone(), it.value.clone().unwrap()));
        let injected = injected.map(|(name, value)| (name.to_owned(), value.to_owned()));
        Ok(own.chain(injected).chain(self.cluster.aws().get_environment()).collect())
    }

    fn start_container(&self, container: &Container) -> Result<Process> {
        let user = self.pod.spec.as_ref().and_then(|spec| spec.security_context.as_ref()).unwrap();
        let [uid, gid] = [user.run_as_user, user.run_as_group].map(|id| id.unwrap().to_string());
        assert_eq!(container.security_context.as_ref().unwrap().read_only_root_filesystem, Some(true));

        let mut command = self.cluster.supervisor().command("bwrap");
        command.env("PATH", std::env::var("PATH")?);
        command.args(["--unshare-user", "--uid", &uid, "--gid", &gid, "--cap-drop", "ALL", "--clearenv"]);
        command.args(["--unshare-pid", "--as-pid-1", "--die-with-parent", "--ro-bind"]).arg(&self.root).arg("/");
        for (flag, path) in [("--proc", "proc"), ("--dev", "dev")] {
            fs::create_dir_all(self.root.join(path))?;
            command.args([flag, &format!("/{path}")]);
        }
        for mount in container.volume_mounts.iter().flatten() {
            fs::create_dir_all(self.root.join(mount.mount_path.trim_start_matches('/')))?;
            command.arg(if mount.read_only == Some(true) { "--ro-bind" } else { "--bind" });
            command.arg(self.volume_directory.join(&mount.name)).arg(&mount.mount_path);
        }
        for (name, value) in self.build_environment(container)? {
            command.args(["--setenv", &name, &value]);
        }
        command.args(container.command.clone().map_or_else(read_entrypoint, Ok)?);
        for argument in container.args.iter().flatten() {
            command.arg(match argument.split_once("[::]:") {
                Some((flag, port)) => format!("{flag}127.0.0.1:{}", self.ports[&port.parse()?]),
                None => argument.clone(),
            });
        }
        let process = self.cluster.supervisor().create_process(&format!("image-{}", container.name), command)?;
        process.start().map(|()| process)
    }

    async fn wait_for_probes(&self, container: &Container, process: &Process) -> Result<()> {
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?;
        for probe in [&container.startup_probe, &container.readiness_probe, &container.liveness_probe] {
            let request = probe.as_ref().and_then(|probe| probe.http_get.as_ref()).context("a probe is missing")?;
            let IntOrString::Int(port) = &request.port else { bail!("a probe has a named port") };
            let url = format!("http://127.0.0.1:{}{}", self.ports[port], request.path.as_deref().unwrap());
            process.wait_until_ready(async || Ok(client.get(&url).send().await?.error_for_status().map(drop)?)).await?;
        }
        Ok(())
    }
}

fn read_entrypoint() -> Result<Vec<String>> {
    let dockerfile = fs::read_to_string(get_manifest_directory().join("../Dockerfile"))?;
    Ok(serde_json::from_str(dockerfile.lines().find_map(|line| line.strip_prefix("ENTRYPOINT ")).unwrap())?)
}

#[tokio::test]
#[ignore = "needs bwrap on the PATH"]
async fn the_charts_pod_runs_from_the_image_under_bubblewrap() -> Result<()> {
    let cluster = Scenario::start_without_berth(build_options(&[])).await?;
    let [root, volume_directory] = ["image", "volumes"].map(|name| cluster.supervisor().scratch().join(name));
    ensure!(
        Command::new(get_manifest_directory().join("image/root.sh")).arg(BERTH).arg(&root).status().await?.success()
    );

    // The pod stays Pending, and has the service account's volume that admission adds.
    cluster.kubectl(&["scale", "deployment", NAME, "--namespace", NAMESPACE, "--replicas=1"]).await?;
    let find_pod = async || cluster.list_pods("app.kubernetes.io/name=berth").await?.pop().context("there is none");
    let chart_pod = retry_until_ok("the chart's pod", find_pod).await?;
    let spec = chart_pod.spec.clone().unwrap();

    let (mut ports, mut reservations) = (BTreeMap::new(), Vec::new());
    for port in spec.containers.iter().flat_map(|container| &container.ports).flatten() {
        let host_port = match port.name.as_deref() {
            // The sandbox's Service leads to this port.
            Some("admission") => &cluster.replicas()[0].admission,
            _ => &*reservations.push_mut(Port::reserve()?),
        };
        ports.insert(port.container_port, host_port.number());
    }
    let runtime = Runtime { cluster: &cluster, pod: chart_pod, root, volume_directory, ports };
    for volume in spec.volumes.iter().flatten() {
        runtime.create_volume(volume).await?;
    }
    let processes: Vec<_> = spec.containers.iter().map(|it| runtime.start_container(it)).collect::<Result<_>>()?;
    for (container, process) in spec.containers.iter().zip(&processes) {
        runtime.wait_for_probes(container, process).await?;
    }

    // Only a webhook that reaches its scaler through the shared volume adds a selector.
    cluster.wait_for_admission(|pod| pod.spec.as_ref().is_some_and(|spec| spec.node_selector.is_some())).await?;
    cluster.apply(build_pod("large", "4", "1Gi")).await?;
    cluster.wait_until_running("app=large", 1).await?;
    processes.iter().try_for_each(Process::check)
}
