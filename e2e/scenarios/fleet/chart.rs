//! The chart that hosts a hub. No container runs in the sandbox, so its commands run as local processes.

use std::fs;

use berth_e2e::{
    HUB_ADMISSION, HUB_CONTROLLERS, Port,
    tools::{ETCD, KUBERNETES_SERVER},
};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::ResourceExt;

use super::*;
use crate::{
    harness::BERTH,
    manifests::{check_generated_file, get_manifest_directory},
};

#[test]
fn the_generated_crds_are_current() -> Result<()> {
    let render_crd = |crd: &_| {
        anyhow::Ok((format!("fleet-crds/{}.yaml", ResourceExt::name_any(crd)), serde_saphyr::to_string(crd)?))
    };
    berth_api::fleet::list_crds()
        .iter()
        .try_for_each(|crd| render_crd(crd).and_then(|(name, text)| check_generated_file(&name, &text)))
}

pub async fn installs_and_its_hub_runs(hub: &TestHub) -> Result<()> {
    let (host, chart) = (&hub.members()[1], get_manifest_directory().join("fleet"));
    host.kubectl(&["create", "namespace", "hosted"]).await?;
    host.kubectl(&["label", "namespace", "hosted", "pod-security.kubernetes.io/enforce=restricted"]).await?;
    let mut versions = Vec::new();
    for _ in 0..2 {
        host.helm(&["upgrade", "--install", "--namespace=hosted", "x", chart.to_str().unwrap()]).await?;
        versions.push(Api::<Secret>::namespaced(host.client(), "hosted").get("x-hub").await?.data.unwrap());
    }
    let (first, keys) = (&versions[0], &versions[1]);
    assert!(first["ca.key"] == keys["ca.key"] && first["accounts.key"] == keys["accounts.key"]);
    let get_containers = async |component: &str| {
        retry_until_ok("the chart's pods to be admitted", async || {
            let pods = host.list_pods(&format!("app.kubernetes.io/component={component}")).await?;
            Ok(pods.into_iter().next().and_then(|pod| pod.spec).context("there is no pod")?.containers)
        })
        .await
    };
    let (containers, scheduler) = (get_containers("hub").await?, get_containers("scheduler").await?);

    // The same commands and files, with this machine's ports and directories.
    let (ports, dir) = ([(); 4].map(|()| Port::reserve().unwrap()), host.supervisor().scratch().join("hosted"));
    let localize = |text: &str| {
        let text =
            text.replace("x-hub.hosted.svc:", "localhost:").replace("[::]", "127.0.0.1").replace("10.96.", "127.96.");
        let text =
            ["/etc/hub", "/var/lib/hub"].iter().fold(text, |text, path| text.replace(path, dir.to_str().unwrap()));
        let port_pattern = regex::Regex::new(r"([:=])(2379|2380|6443|8081)\b").unwrap();
        let map_port = |port: &str| {
            ports[["2379", "2380", "6443", "8081"].iter().position(|default| *default == port).unwrap()].number()
        };
        port_pattern
            .replace_all(&text, |captures: &regex::Captures| format!("{}{}", &captures[1], map_port(&captures[2])))
            .into_owned()
    };
    fs::create_dir(&dir)?;
    for (name, ByteString(content)) in keys {
        fs::write(dir.join(name), localize(std::str::from_utf8(content)?))?;
    }
    let start_process = |name: &str, program: std::path::PathBuf, args: &[String]| {
        let mut command = host.supervisor().command(program);
        command.args(args.iter().map(|arg| localize(arg)));
        if name == "kube-apiserver" {
            command.args(["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"]);
        }
        let process = host.supervisor().create_process(&format!("hosted-{name}"), command)?;
        process.start().map(|()| process)
    };
    let added_capabilities =
        containers[1].security_context.as_ref().and_then(|context| context.capabilities.as_ref()?.add.clone());
    assert_eq!(added_capabilities.unwrap(), ["NET_BIND_SERVICE"]);
    let commands: Vec<_> = containers.into_iter().filter_map(|container| container.command).collect();
    assert!(commands[1].iter().any(|arg| arg == HUB_ADMISSION) && commands[2].iter().any(|arg| arg == HUB_CONTROLLERS));
    let _etcd = start_process("etcd", ETCD.fetch_program("etcd").await?, &commands[0][1..])?;
    let server =
        start_process(&commands[1][0], KUBERNETES_SERVER.fetch_program(&commands[1][0]).await?, &commands[1][1..])?;
    let kubeconfig = format!("--kubeconfig={}", dir.join("local.kubeconfig").display());
    server.wait_until_ready(async || host.kubectl(&[&kubeconfig, "get", "--raw=/readyz"]).await.map(drop)).await?;
    let manager =
        start_process(&commands[2][0], KUBERNETES_SERVER.fetch_program(&commands[2][0]).await?, &commands[2][1..])?;
    let fleet = start_process("fleet", BERTH.into(), scheduler[0].args.as_ref().unwrap())?;
    fleet.wait_until_ready(async || hub.run_berth(&["fleet", "status", &kubeconfig]).await.map(drop)).await?;

    // The member that has left the sandbox's hub joins this one.
    let member = format!("--member-kubeconfig={}", hub.members()[0].kubeconfig().display());
    hub.run_berth(&["fleet", "join", "member-1", &kubeconfig, &member]).await?;
    let config_map = pin_to_member(build_object("v1", "ConfigMap", "hosted"), 0);
    host.kubectl_with_input(&[&kubeconfig, "apply", "-f-"], &config_map.to_string()).await?;
    hub.wait_until_only_on(&[0], &config_map).await?;
    // Only the garbage collector ends a foreground deletion.
    host.kubectl(&[&kubeconfig, "delete", "configmap/hosted", "--cascade=foreground", "--timeout=2m"]).await?;
    hub.wait_until_only_on(&[], &config_map).await?;
    manager.check()
}
