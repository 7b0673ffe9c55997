//! berth beside the real Karpenter, with its kwok provider: a workload moves to berth and back.

use std::{
    collections::BTreeSet,
    fmt::Debug,
    pin::pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use berth_api::labels;
use berth_e2e::{Port, Process};
use futures::StreamExt;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    Api, Resource, ResourceExt,
    runtime::{WatchStreamExt, watcher},
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::{
    harness::{
        BERTH, Scenario, build_deployment, build_options, build_pod, get_node_name, get_phase, retry_with_timeout,
    },
    node_classes::build_class,
    recorders::CountRangeRecorder,
};

/// Karpenter's kwok controller, which must listen on loopback only.
const PROGRAM_VARIABLE: &str = "BERTH_KARPENTER_PROGRAM";
/// The directory with the CRDs of that controller.
const CRD_VARIABLE: &str = "BERTH_KARPENTER_CRD_DIRECTORY";
const KARPENTER_POOL: &str = "nodepool.karpenter.sh/web";
/// One selects the pool by name, and the other has no selector.
const APPS: [&str; 2] = ["selecting", "plain"];
const MIN_AVAILABLE: usize = 3;
const MOVE_TIMEOUT: Duration = Duration::from_secs(600);

async fn start_karpenter(cluster: &Scenario) -> Result<(Process, [Port; 2])> {
    let read_variable = |name| std::env::var(name).with_context(|| format!("set {name}"));
    cluster.kubectl(&["apply", "--server-side", "-f", &read_variable(CRD_VARIABLE)?]).await?;
    cluster.wait_for("condition=Established", "crd/nodepools.karpenter.sh").await?;
    let ports = [Port::reserve()?, Port::reserve()?];
    let mut command = cluster.supervisor().command(read_variable(PROGRAM_VARIABLE)?);
    command.env("KUBECONFIG", cluster.kubeconfig()).env("DISABLE_LEADER_ELECTION", "true");
    command.env("METRICS_PORT", ports[0].number().to_string()).env("HEALTH_PROBE_PORT", ports[1].number().to_string());
    let process = cluster.supervisor().create_process("karpenter", command)?;
    process.start()?;
    Ok((process, ports))
}

fn build_karpenter_pool(class_group: &str, class_kind: &str) -> Value {
    json!({
        "apiVersion": "karpenter.sh/v1", "kind": "NodePool", "metadata": {"name": "web"},
        "spec": {"template": {"spec": {
            "nodeClassRef": {"group": class_group, "kind": class_kind, "name": "web"},
            "requirements": [
                {"key": labels::OS, "operator": "In", "values": ["linux"]},
                {"key": labels::KARPENTER_CAPACITY_TYPE, "operator": "In", "values": ["on-demand"]},
            ],
        }}},
    })
}

/// Each replica needs a node of its own, so that the node count shows every purchase.
async fn apply_workloads(cluster: &Scenario) -> Result<()> {
    for app in APPS {
        let mut pod = build_pod(app, "500m", "256Mi");
        pod["metadata"]["labels"] = json!({"app": app, "moving": "true"});
        let term = json!({"topologyKey": labels::HOSTNAME, "labelSelector": {"matchLabels": {"moving": "true"}}});
        pod["spec"]["affinity"] =
            json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
        pod["spec"]["nodeSelector"] = json!((app == "selecting").then(|| json!({labels::KARPENTER_NODE_POOL: "web"})));
        cluster.apply(build_deployment(pod, MIN_AVAILABLE)).await?;
        let budget = [&format!("--selector=app={app}"), &format!("--min-available={MIN_AVAILABLE}")];
        cluster.kubectl(&["create", "poddisruptionbudget", app, budget[0], budget[1]]).await?;
    }
    Ok(())
}

/// Converts the pool as it would be written for EC2, since kwok's node class is not one that berth imports.
async fn import_pool(cluster: &Scenario) -> Result<()> {
    let from_cluster = cluster.command(BERTH.as_ref()).args(["import", "karpenter"]).output().await?;
    assert!(
        String::from_utf8(from_cluster.stderr)?.contains(r#"NodePool "web": spec.template.spec.nodeClassRef.kind"#)
    );
    let (mut class, file) = (build_class("web", json!({})), cluster.dir().join("karpenter.json"));
    class["apiVersion"] = "karpenter.k8s.aws/v1".into();
    std::fs::write(&file, format!("{class}\n{}", build_karpenter_pool("karpenter.k8s.aws", "EC2NodeClass")))?;
    let output = cluster.command(BERTH.as_ref()).args(["import", "karpenter", "-f"]).arg(file).output().await?;
    cluster.apply(String::from_utf8(output.stdout)?).await?;
    cluster.wait_for("condition=Ready", "nodepool.berth.dev/web").await
}

fn is_karpenter_node(name: &str) -> bool {
    name.starts_with("kwok-")
}

fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    pod.metadata.deletion_timestamp.is_none() && conditions.any(|it| it.type_ == "Ready" && it.status == "True")
}

fn has_both_finalizers(node: &Node) -> bool {
    ["karpenter.sh/termination", labels::TERMINATION_FINALIZER]
        .iter()
        .all(|name| node.finalizers().iter().any(|it| it == name))
}

/// Waits until Karpenter and berth have `expected` nodes, in that order, each with one running pod.
async fn wait_for_nodes(cluster: &Scenario, expected: [usize; 2]) -> Result<()> {
    retry_with_timeout(MOVE_TIMEOUT, &format!("{expected:?} nodes"), async || {
        let (nodes, pods) = (cluster.list_nodes().await?, cluster.list_pods("moving").await?);
        let karpenter_count = nodes.iter().filter(|node| is_karpenter_node(&node.name_any())).count();
        let counts = [karpenter_count, nodes.len() - karpenter_count];
        let phases = Vec::from_iter(pods.iter().map(get_phase));
        ensure!(
            counts == expected && pods.len() == nodes.len() && pods.iter().all(is_ready),
            "{counts:?} nodes, pods {phases:?}"
        );
        Ok(())
    })
    .await
}

/// Collects the values that `get_value` has had for any object of the kind.
fn record_values<K>(
    cluster: &Scenario,
    tasks: &mut JoinSet<()>,
    get_value: fn(&K) -> Option<String>,
) -> Arc<Mutex<BTreeSet<String>>>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let objects = watcher(Api::<K>::all(cluster.client()), Default::default()).default_backoff().touched_objects();
    let values = Arc::<Mutex<BTreeSet<String>>>::default();
    let shared_values = values.clone();
    tasks.spawn(async move {
        let mut objects = pin!(objects);
        while let Some(object) = objects.next().await {
            shared_values.lock().unwrap().extend(object.ok().as_ref().and_then(get_value));
        }
    });
    values
}

#[tokio::test]
#[ignore = "needs Karpenter's kwok controller; see docs/karpenter.md"]
async fn a_workload_moves_to_berth_and_back() -> Result<()> {
    let cluster = Scenario::start_without_berth(build_options(&["allPods=true"])).await?;
    let (karpenter, _ports) = start_karpenter(&cluster).await?;
    let class = json!({"apiVersion": "karpenter.kwok.sh/v1alpha1", "kind": "KWOKNodeClass", "metadata": {"name": "web"}, "spec": {"nodeRegistrationDelay": "1s"}});
    cluster.apply(class).await?;
    cluster.apply(build_karpenter_pool("karpenter.kwok.sh", "KWOKNodeClass")).await?;
    cluster.wait_for("condition=Ready", KARPENTER_POOL).await?;
    cluster.start_berth().await?;
    let mut watches = JoinSet::new();
    let all_nodes = record_values::<Node>(&cluster, &mut watches, |node| Some(node.name_any()));
    let used_nodes = record_values::<Pod>(&cluster, &mut watches, |pod| get_node_name(pod).map(String::from));
    let count_purchases = || {
        let karpenter_count = karpenter.read_log().matches("created nodeclaim").count();
        [karpenter_count, cluster.aws().list_instances().len()]
    };
    let claimed_by_both = CountRangeRecorder::start::<Node>(&cluster, "", has_both_finalizers).await?;

    // Without a pool of its own, berth leaves the pods to Karpenter.
    apply_workloads(&cluster).await?;
    wait_for_nodes(&cluster, [6, 0]).await?;
    assert_eq!(count_purchases(), [6, 0]);
    let mut ready_counts = Vec::new();
    for app in APPS {
        ready_counts.push(CountRangeRecorder::start::<Pod>(&cluster, &format!("app={app}"), is_ready).await?);
    }

    // Both pools are live, and only berth launches nodes.
    import_pool(&cluster).await?;
    cluster.kubectl(&["scale", "deployments", "--all", "--replicas=4"]).await?;
    wait_for_nodes(&cluster, [6, 2]).await?;
    assert_eq!(count_purchases(), [6, 2]);

    cluster.kubectl(&["patch", KARPENTER_POOL, "--type=merge", r#"-p={"spec":{"limits":{"cpu":0}}}"#]).await?;
    cluster.kubectl(&["delete", "nodeclaims", "--selector=karpenter.sh/nodepool=web", "--wait=false"]).await?;
    wait_for_nodes(&cluster, [0, 8]).await?;
    assert_eq!(count_purchases(), [6, 8]);

    cluster.kubectl(&["patch", KARPENTER_POOL, "--type=merge", r#"-p={"spec":{"limits":null}}"#]).await?;
    cluster.kubectl(&["delete", "nodepool.berth.dev/web", "--wait=false"]).await?;
    wait_for_nodes(&cluster, [8, 0]).await?;
    assert_eq!(count_purchases(), [14, 8]);

    assert!(cluster.aws().list_instances().iter().all(|instance| !instance.is_alive()));
    assert_eq!(*all_nodes.lock().unwrap(), *used_nodes.lock().unwrap());
    assert_eq!(Vec::from_iter(ready_counts.iter().map(CountRangeRecorder::get_min)), [MIN_AVAILABLE; 2]);
    assert_eq!(claimed_by_both.get_max(), 0);
    karpenter.check()
}
