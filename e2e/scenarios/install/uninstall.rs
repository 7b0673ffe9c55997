//! berth is uninstalled in the middle of launches and drains, installed again, and removed once more by hand.

use anyhow::{Context, Result, ensure};
use berth_api::labels;
use berth_e2e::{
    NAME, NAMESPACE, ZONES,
    aws::{BootOutcome, Instance, Notice, Scope},
    kubelets::{READY_AFTER, build_foreign_node},
};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    build_elastic_workload, get_finalizers,
    hook::{UNSCHEDULABLE_HOOKS, run_helm_with_hook},
};
use crate::{
    harness::{
        BERTH, Scenario, build_deployment, build_pod, get_label, get_node_name, get_phase, retry_until_ok, wait_until,
    },
    recorders::wait_for_event,
};

const SETTINGS: [&str; 3] = [UNSCHEDULABLE_HOOKS, "launch.slotDeadline=1h", "scaleDown.settleDuration=0s"];
const EXCLUDE_FROM_LOAD_BALANCERS: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
const MARKERS: [&str; 8] = [
    labels::TERMINATION_FINALIZER,
    labels::RESTORE_REPLICAS_FINALIZER,
    labels::DISRUPTION_TAINT,
    labels::RESERVATION_TAINT,
    labels::INITIALIZING_ANNOTATION,
    labels::SURGE_ANNOTATION,
    labels::ZONE_GATE,
    EXCLUDE_FROM_LOAD_BALANCERS,
];

/// Returns the `MARKERS` that are present in the cluster. Tolerations block nothing, and are ignored.
async fn list_markers(cluster: &Scenario) -> Result<Vec<&'static str>> {
    let fields =
        "{.items[*].metadata['labels','annotations','finalizers']}{.items[*].spec['taints','schedulingGates']}";
    let text = cluster.kubectl(&["get", "nodes,pods,elasticworkloads", &format!("-o=jsonpath={fields}")]).await?;
    Ok(MARKERS.into_iter().chain([labels::STARTUP_TAINT]).filter(|marker| text.contains(marker)).collect())
}

async fn run_berth(cluster: &Scenario, args: &[&str]) -> Result<(Option<i32>, String)> {
    let output = cluster.command(BERTH.as_ref()).args(args).output().await?;
    let output_text = String::from_utf8([output.stdout, output.stderr].concat())?;
    println!("{output_text}");
    Ok((output.status.code(), output_text))
}

/// Makes berth set all `MARKERS`. Returns the name of the node that the user cordoned.
async fn create_all_markers(cluster: &Scenario) -> Result<String> {
    let mut protected = build_pod("precious", "3", "1Gi");
    protected["metadata"]["annotations"] = json!({"pod.elotl.co/do-not-evict": "true"});
    let mut single_replica = build_pod("lone", "5", "1Gi");
    single_replica["metadata"]["annotations"] = json!({READY_AFTER: "never"});
    for object in [
        protected,
        build_deployment(single_replica, 1),
        build_deployment(build_pod("split", "100m", "64Mi"), 1),
        build_elastic_workload("split"),
    ] {
        cluster.apply(object).await?;
    }
    cluster.wait_until_running("app in (precious, lone, split)", 4).await?;
    let cordoned = cluster.get_node_of(&cluster.list_pods("app=precious").await?[0]).await?.name_any();
    wait_until("its node to be open", async || Ok(!list_markers(cluster).await?.contains(&labels::RESERVATION_TAINT)))
        .await?;
    cluster.kubectl(&["cordon", &cordoned]).await?;

    // A single replica whose replacement never gets ready.
    cluster.kubectl(&["annotate", "--overwrite", "pods", "-l=app=lone", &format!("{READY_AFTER}=0s")]).await?;
    cluster.kubectl(&["wait", "--for=condition=Ready", "pods", "-l=app=lone", "--timeout=2m"]).await?;
    let node = cluster
        .list_launched_nodes()
        .await?
        .into_iter()
        .find(|node| node.count_pods("lone") > 0)
        .context("it has no node")?;
    cluster.aws().notify(&node.instance.id, Notice::Maintenance);
    cluster.wait_until_running("app=lone", 2).await?;

    // A node in each zone: one reserved for its gated pod, one cordoned, and one still booting.
    let boots = [(Scope::zone(ZONES[1]), BootOutcome::NeverReady), (Scope::zone(ZONES[2]), BootOutcome::NeverJoins)];
    cluster.aws().update_faults(|faults| faults.boot_outcomes.extend(boots));
    // berth cordons a node only while a DaemonSet's pod waits for it.
    let agent = json!({
        "nodeSelector": {labels::ZONE: ZONES[1]}, "schedulingGates": [{"name": "example.com/never"}],
        "tolerations": [{"key": "node.kubernetes.io/not-ready", "operator": "Exists"}],
        "containers": [{"name": "main", "image": "busybox"}],
    });
    let labels = json!({"app": "agent"});
    let agent =
        json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": agent}});
    cluster
        .apply(json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "agent"}, "spec": agent}))
        .await?;
    let mut spread = build_pod("spread", "2", "1Gi");
    let peers = json!({"matchLabels": {"app": "spread"}});
    spread["spec"]["topologySpreadConstraints"] = json!([{"maxSkew": 1, "topologyKey": labels::ZONE, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": peers}]);
    // A pod's gate waits only for the nodes of its own workload, so the bare pod must not take one of the three.
    cluster.apply(build_deployment(spread.clone(), 3)).await?;
    spread["spec"]["schedulingGates"] = json!([{"name": "example.com/queue"}]);
    cluster.apply(spread).await?;
    retry_until_ok("every mark", async || {
        let markers = list_markers(cluster).await?;
        ensure!(markers == MARKERS, "there are {markers:?}");
        find_booting_instance(cluster).map(drop)
    })
    .await?;
    Ok(cordoned)
}

fn find_booting_instance(cluster: &Scenario) -> Result<Instance> {
    cluster
        .aws()
        .list_instances()
        .into_iter()
        .find(|it| it.boot == BootOutcome::NeverJoins)
        .context("no instance is booting")
}

/// Registers the booting instance only once the clean-up has dealt with the rest.
async fn register_booting_instance(cluster: &Scenario) -> Result<()> {
    wait_until("the marks to go", async || Ok(list_markers(cluster).await?.is_empty())).await?;
    let Instance { node: late, zone, .. } = find_booting_instance(cluster)?;
    let mut node: Value = build_foreign_node(&late.name, &zone);
    node["metadata"]["labels"] = json!(late.labels);
    node["spec"] =
        json!({"providerID": late.provider_id, "taints": [{"key": labels::STARTUP_TAINT, "effect": "NoSchedule"}]});
    cluster.kubectl_with_input(&["create", "-f", "-"], &node.to_string()).await.map(drop)
}

#[tokio::test]
async fn uninstalling_keeps_pods_running_and_removes_taints_gates_and_finalizers() -> Result<()> {
    let cluster = Scenario::start(&SETTINGS).await?;
    let cordoned = create_all_markers(&cluster).await?;
    let mut ready_pods = cluster.list_pods("app in (precious, lone, split)").await?;
    ready_pods
        .retain(|pod| get_label(pod, "app") != "lone" || pod.annotations().contains_key(labels::SURGE_ANNOTATION));
    let (status, output_text) = run_berth(&cluster, &["cleanup"]).await?;
    assert!(status == Some(2) && output_text.contains("still installed"));

    // The scaler keeps running until it detects that its permissions were removed.
    let uninstall = run_helm_with_hook(&cluster, &["uninstall", NAME]);
    let ((uninstalled, output_text), ()) = tokio::try_join!(uninstall, register_booting_instance(&cluster))?;
    assert!(uninstalled && cluster.scaler().exit_status().is_some());
    assert_eq!(list_markers(&cluster).await?, [""; 0]);
    let cordons = cluster.kubectl(&["get", "nodes", "--field-selector=spec.unschedulable=true", "-o=name"]).await?;
    assert_eq!(cordons.trim(), format!("node/{cordoned}"));
    let instances = cluster.aws().list_instances();
    let removal =
        output_text.lines().find(|line| line.contains("terminate-instances")).context("no way to remove them")?;
    assert!(instances.iter().all(|instance| instance.is_alive() && removal.contains(&instance.id)));

    let running_pods = cluster.wait_until_running("app in (precious, lone, split)", 4).await?;
    assert!(
        ready_pods.iter().all(|pod| running_pods.iter().any(|it| it.uid() == pod.uid())),
        "a serving pod was replaced"
    );
    let replicas = cluster.list_pods("app=spread,pod-template-hash").await?;
    assert!(replicas.iter().all(|pod| pod.spec.as_ref().unwrap().node_selector.is_none()));
    let resource_types =
        "clusterroles,clusterrolebindings,roles,rolebindings,serviceaccounts,secrets,configmaps,leases,launches";
    let remaining = cluster.kubectl(&["get", "-n", NAMESPACE, resource_types, "-o=name"]).await?;
    assert!(!remaining.contains(&format!("/{NAME}")), "{remaining}");
    cluster.kubectl(&["get", "crd/elasticworkloads.autoscaling.alibabacloud.com"]).await?;

    cluster.kubectl(&["delete", "deployment/spread", "pod/spread", "--wait=false"]).await?;
    cluster.install(&[]).await?;
    cluster.start_berth().await?;
    retry_until_ok("berth to take everything back", async || {
        let nodes = get_finalizers(&cluster, "nodes").await?;
        ensure!(nodes.matches(labels::TERMINATION_FINALIZER).count() == instances.len(), "{nodes}");
        ensure!(get_finalizers(&cluster, "elasticworkloads").await?.contains(labels::RESTORE_REPLICAS_FINALIZER));
        Ok(())
    })
    .await?;
    check_deleted_node_keeps_finalizer_until_drained(&cluster, &cordoned).await
}

async fn check_deleted_node_keeps_finalizer_until_drained(cluster: &Scenario, node: &str) -> Result<()> {
    cluster.kubectl(&["delete", "node", node, "--wait=false"]).await?;
    wait_for_event(cluster, node, &["RemovalBlocked", "default/precious"]).await?;
    cluster.scaler().terminate().await?;
    cluster.helm(&["uninstall", "--no-hooks", "-n", NAMESPACE, NAME]).await?;

    let (status, output_text) = run_berth(cluster, &["cleanup", "--wait=0s"]).await?;
    assert!(status == Some(1) && output_text.contains(&format!("kubectl drain {node}")));
    let protected = &cluster.list_pods("app=precious").await?[0];
    assert_eq!((get_phase(protected), get_node_name(protected)), ("Running", Some(node)));

    cluster.kubectl(&["drain", node, "--ignore-daemonsets", "--force", "--timeout=2m"]).await?;
    let (status, output_text) = run_berth(cluster, &["cleanup", "--wait=0s"]).await?;
    assert!(status == Some(0) && output_text.contains("no node"));
    assert_eq!(list_markers(cluster).await?, [""; 0]);
    Ok(())
}
