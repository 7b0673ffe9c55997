//! Cluster queries for the demo and the scenarios.

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{Event, Node, Pod};
use kube::{Api, ResourceExt, api::ListParams};
use serde_json::Value;

use crate::{Sandbox, aws::Instance, retry_until_ok};

/// A pending or running instance, and the pods on its node, excluding those of DaemonSets.
#[derive(Debug)]
pub struct LaunchedNode {
    pub instance: Instance,
    pub pods: Vec<Pod>,
}

impl LaunchedNode {
    /// How many of its pods have the label `app=NAME`.
    pub fn count_pods(&self, app: &str) -> usize {
        self.pods.iter().filter(|pod| get_label(*pod, "app") == app).count()
    }
}

/// The zone of each pod that has the label `app=NAME`, sorted.
pub fn list_pod_zones<'a>(nodes: &'a [LaunchedNode], app: &str) -> Vec<&'a str> {
    let mut zones: Vec<_> =
        nodes.iter().flat_map(|node| vec![node.instance.zone.as_str(); node.count_pods(app)]).collect();
    zones.sort_unstable();
    zones
}

/// A mutating request from berth to the API server.
#[derive(Debug, PartialEq)]
pub struct Write {
    /// Such as `patch nodes` or `create pods/eviction`.
    pub action: String,
    pub name: String,
    pub succeeded: bool,
}

pub fn get_phase(pod: &Pod) -> &str {
    pod.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or_default()
}

pub fn get_node_name(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

/// The value of a label, or the empty string.
pub fn get_label<'a>(object: &'a impl ResourceExt, key: &str) -> &'a str {
    object.labels().get(key).map_or("", String::as_str)
}

impl Sandbox {
    /// The pods of all namespaces that match a label selector, such as `app=web`.
    pub async fn list_pods(&self, selector: &str) -> Result<Vec<Pod>> {
        Ok(Api::all(self.client()).list(&ListParams::default().labels(selector)).await?.items)
    }

    /// Waits until exactly `count` pods match, apart from those being deleted, and all of them are Running.
    pub async fn wait_until_running(&self, selector: &str, count: usize) -> Result<Vec<Pod>> {
        retry_until_ok(&format!("{count} pods of {selector} to run"), async || {
            let mut pods = self.list_pods(selector).await?;
            pods.retain(|pod| pod.metadata.deletion_timestamp.is_none());
            let running = pods.iter().filter(|pod| get_phase(pod) == "Running").count();
            ensure!(running == count && pods.len() == count, "{running} of {} are Running", pods.len());
            Ok(pods)
        })
        .await
    }

    /// Oldest first.
    pub async fn list_launched_nodes(&self) -> Result<Vec<LaunchedNode>> {
        let mut pods = self.list_pods("").await?;
        pods.retain(|pod| pod.owner_references().iter().all(|owner| owner.kind != "DaemonSet"));
        let mut instances = self.aws().list_instances();
        instances.retain(Instance::is_alive);
        instances.sort_by_key(|instance| instance.launched_at);
        let with_pods = |instance: Instance| {
            let pods = pods.extract_if(.., |pod| get_node_name(pod) == Some(&instance.node.name)).collect();
            LaunchedNode { instance, pods }
        };
        Ok(instances.into_iter().map(with_pods).collect())
    }

    /// `kubectl wait --for=CONDITION OBJECT`.
    pub async fn wait_for(&self, condition: &str, object: &str) -> Result<()> {
        self.kubectl(&["wait", "--timeout=2m", &format!("--for={condition}"), object]).await.map(drop)
    }

    pub async fn list_nodes(&self) -> Result<Vec<Node>> {
        Ok(Api::all(self.client()).list(&ListParams::default()).await?.items)
    }

    pub async fn get_node_of(&self, pod: &Pod) -> Result<Node> {
        let name = get_node_name(pod).with_context(|| format!("{} is not bound", pod.name_any()))?;
        Ok(Api::all(self.client()).get(name).await?)
    }

    /// From the API server's audit log, oldest first.
    pub fn list_writes(&self) -> Result<Vec<Write>> {
        let log = std::fs::read_to_string(self.audit_log())?;
        let write = |entry: Value| {
            let (verb, object) = (entry["verb"].as_str()?, &entry["objectRef"]);
            let subresource =
                object["subresource"].as_str().map(|subresource| format!("/{subresource}")).unwrap_or_default();
            (!["get", "list", "watch"].contains(&verb)).then_some(Write {
                action: format!("{verb} {}{subresource}", object["resource"].as_str()?),
                name: object["name"].as_str().unwrap_or_default().to_owned(),
                succeeded: entry["responseStatus"]["code"].as_u64()? < 300,
            })
        };
        Ok(log.lines().filter_map(|line| write(serde_json::from_str(line).ok()?)).collect())
    }

    /// The Events about the objects whose names start with `prefix`, each as `REASON: MESSAGE`.
    pub async fn list_events(&self, prefix: &str) -> Result<Vec<String>> {
        let events = Api::<Event>::all(self.client()).list(&ListParams::default()).await?.into_iter();
        Ok(events
            .filter(|event| event.involved_object.name.as_ref().is_some_and(|name| name.starts_with(prefix)))
            .map(|event| format!("{}: {}", event.reason.unwrap_or_default(), event.message.unwrap_or_default()))
            .collect())
    }
}
