//! Installing the chart, and starting what its pods would run.

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::{Context, Result, ensure};
use berth_api::labels;
use berth_config::{ServiceValues, Settings, loader::load_settings};
use futures::future::try_join_all;
use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Pod, PodTemplateSpec, Secret},
};
use kube::{Api, ResourceExt, api::PostParams};
use serde_json::json;

use super::Sandbox;
use crate::{NAME, NAMESPACE, Replica, Server, berth, command::run, retry_until_ok, wait_until};

impl Sandbox {
    /// Installs or upgrades the chart with more settings, which berth reads at its next start. Returns Helm's output.
    pub async fn install(&self, extra_settings: &[&str]) -> Result<String> {
        let set: Vec<String> = (self.aws.get_settings().into_iter())
            .chain(self.options.set.iter().cloned())
            .chain(extra_settings.iter().map(ToString::to_string))
            .collect();
        let mut values = load_settings(&self.options.config, &set)?.settings;
        // The pods' processes run here, where the API server reaches them by name.
        values.deployment.replicas = 0;
        let port = self.proxy.as_ref().map_or(&self.replicas[0].admission, |proxy| &proxy.port).number();
        values.service = ServiceValues { external_name: Some("localhost".into()), port };
        values.limits = values.limits.with_cluster_defaults();
        let mut helm = self.command(&self.helm);
        helm.args(["upgrade", "--install", "--create-namespace", "--values=-", "--namespace", NAMESPACE, NAME]);
        // A hook is a Job, which needs a node.
        helm.arg("--no-hooks");
        let output = run(helm.arg(self.chart()), &serde_json::to_string(&values)?).await?;

        *self.pod_template.lock() = self.get_pod_template().await?;
        self.mount_settings(&self.get_installed_values().await?).await?;
        Ok(output)
    }

    /// Writes the settings and the credentials that berth's processes read at their next start.
    async fn mount_settings(&self, values: &str) -> Result<()> {
        self.write_kubeconfig(NAME, &self.supervisor.scratch().join(berth::KUBECONFIG)).await?;
        Ok(fs::write(self.supervisor.scratch().join(berth::CONFIG), values)?)
    }

    /// `None` while the chart is not installed.
    async fn get_pod_template(&self) -> Result<Option<PodTemplateSpec>> {
        let deployment = Api::<Deployment>::namespaced(self.client(), NAMESPACE).get_opt(NAME).await?;
        Ok(deployment.map(|deployment| deployment.spec.template))
    }

    /// Whether the Deployment's pod template has changed since the last call, as by `helm upgrade`.
    pub async fn take_template_change(&self) -> Result<bool> {
        let Some(template) = self.get_pod_template().await? else { return Ok(false) };
        Ok(self.pod_template.lock().replace(template.clone()) != Some(template))
    }

    /// Restarts berth's processes with the installed settings. If those are invalid, the processes keep running, as
    /// old pods do when their replacements never become ready.
    pub async fn roll_out(&self) -> Result<()> {
        let (values, path) =
            (self.get_installed_values().await?, self.supervisor.scratch().join("upgraded-values.yaml"));
        fs::write(&path, &values)?;
        let is_shadow = load_settings(&[path], &[])?.settings.shadow.enabled;
        self.mount_settings(&values).await?;
        for replica in &self.replicas {
            for server in replica.servers() {
                // It fails for a process that is not running.
                let _ = server.terminate().await;
                server.kill();
            }
            let webhook = (!is_shadow).then_some(&replica.webhook);
            try_join_all(webhook.into_iter().chain([&replica.scaler]).map(Server::restart)).await?;
        }
        Ok(())
    }

    /// For a service account of berth's namespace.
    pub async fn write_kubeconfig(&self, account: &str, path: &Path) -> Result<()> {
        let token = self.kubectl(&["create", "token", account, "--namespace", NAMESPACE, "--duration=8760h"]).await?;
        self.control_plane.write_kubeconfig_for_token(path, token.trim())
    }

    /// Starts or restarts all of berth's processes, and waits until an admitted pod would get a node.
    pub async fn start_berth(&self) -> Result<()> {
        if serde_saphyr::from_str::<Settings>(&self.get_installed_values().await?)?.shadow.enabled {
            return try_join_all(self.replicas.iter().map(|replica| replica.scaler.restart())).await.map(drop);
        }
        try_join_all(self.servers().map(Server::restart)).await?;
        try_join_all(self.replicas.iter().map(|replica| self.wait_for_endpoint(replica))).await?;
        self.wait_for_admission(|pod| pod.spec.as_ref().is_some_and(|spec| spec.node_selector.is_some())).await
    }

    /// Starts the webhook without the scaler, and waits until the API server calls it.
    pub async fn start_webhook(&self) -> Result<()> {
        self.webhook().restart().await?;
        self.wait_for_admission(|pod| pod.labels().contains_key(labels::QOS)).await
    }

    /// Waits until the Service sends new connections to this replica.
    pub async fn wait_for_endpoint(&self, replica: &Replica) -> Result<()> {
        let is_reached = || self.proxy.as_ref().is_none_or(|proxy| proxy.reaches(replica.admission.address()));
        wait_until("a replica to be ready", async || Ok(is_reached())).await
    }

    /// Waits until a dry run of a small opted-in pod comes back as `expected`.
    pub async fn wait_for_admission(&self, expected: impl Fn(&Pod) -> bool) -> Result<()> {
        let settings: Settings = serde_saphyr::from_str(&self.get_installed_values().await?)?;
        let [labels, annotations] =
            [settings.labels, settings.pod_annotations].map(|pairs| pairs.0.into_iter().collect::<BTreeMap<_, _>>());
        if labels.is_empty() && annotations.is_empty() {
            return Ok(());
        }
        let probe = serde_json::from_value(json!({
            "metadata": {"generateName": "probe-", "labels": labels, "annotations": annotations},
            "spec": {"containers": [{"name": "main", "image": "probe"}]},
        }))?;
        let pods = Api::<Pod>::default_namespaced(self.client());
        retry_until_ok("berth to admit pods", async || {
            let pod = pods.create(&PostParams { dry_run: true, ..Default::default() }, &probe).await?;
            ensure!(expected(&pod), "a dry run gave a pod with the labels {:?}", pod.labels());
            Ok(())
        })
        .await
    }

    async fn get_installed_values(&self) -> Result<String> {
        let installed = Api::<ConfigMap>::namespaced(self.client(), NAMESPACE).get(NAME).await?;
        installed.data.and_then(|mut data| data.remove("values.yaml")).context("the chart's ConfigMap has no values")
    }

    /// The CAs that sign the webhook's certificate.
    pub async fn fetch_webhook_ca(&self) -> Result<Vec<u8>> {
        let secret = Api::<Secret>::namespaced(self.client(), NAMESPACE).get(&format!("{NAME}-tls")).await?;
        Ok(secret.data.and_then(|mut data| data.remove("ca.crt")).context("the webhook has issued no CA yet")?.0)
    }
}
