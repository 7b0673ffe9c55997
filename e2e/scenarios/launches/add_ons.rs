//! The taints and labels that add-ons and workloads expect of a node.

use berth_api::labels;
use berth_e2e::aws::Scope;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::*;
use crate::harness::{build_pod, get_label};

const TAINT: &str = "cni.istio.io/not-ready";

#[tokio::test]
async fn a_node_with_a_startup_taint_is_capacity_and_opens_once_the_taint_is_removed() -> Result<()> {
    let user_data = format!(
        "aws.userData=apiVersion: node.eks.aws/v1alpha1\nkind: NodeConfig\nspec:\n  kubelet:\n    flags:\n    - --register-with-taints={TAINT}=true:NoSchedule"
    );
    let cluster = start_with_instance_types(&EQUIVALENT_TYPES, &[&user_data, "launch.slotDeadline=1s"]).await?;
    cluster.apply(build_pod("first", "500m", "128Mi")).await?;
    let name = retry_until_ok("a node", async || cluster.list_nodes().await?.pop().ok_or(anyhow::anyhow!("none")))
        .await?
        .name_any();
    cluster.wait_for("condition=Ready", &format!("node/{name}")).await?;
    cluster.apply(build_pod("second", "500m", "256Mi")).await?;
    wait_for_event(&cluster, "second", &["Launched"]).await?;
    wait_for_garbage_collection(&cluster).await?;

    let taints = cluster.kubectl(&["get", "node", &name, "-o=jsonpath={.spec.taints[*].key}"]).await?;
    assert!(taints.contains(TAINT) && taints.contains(labels::STARTUP_TAINT), "{taints}");
    cluster.kubectl(&["taint", "node", &name, &format!("{TAINT}-")]).await?;
    cluster.wait_until_running("app in (first,second)", 2).await?;
    assert_eq!(cluster.aws().list_instances().len(), 1);
    Ok(())
}

pub fn build_affinity(key: &str, operator: &str, value: &str) -> Value {
    let term = json!({"matchExpressions": [{"key": key, "operator": operator, "values": [value]}]});
    json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}})
}

#[tokio::test]
async fn nodes_have_the_labels_that_pods_and_nvidias_chart_select() -> Result<()> {
    let cluster =
        start_with_instance_types(&["c6a.xlarge", "c5a.xlarge", "g4dn.xlarge"], &["gpuTaintValue=present"]).await?;
    // The node is labelled with the launched type, which is not the first of the launch request.
    cluster.aws().update_faults(|faults| faults.exhaust_capacity(Scope::types("c6a.")));
    let mut batch = build_pod("batch", "2100m", "1Gi");
    batch["metadata"]["annotations"]["node.elotl.co/instance-offerings"] = "spot".into();
    cluster.apply(batch).await?;
    let node = cluster.get_node_of(&cluster.wait_until_running("app=batch", 1).await?[0]).await?;
    let label_keys = [labels::KARPENTER_CAPACITY_TYPE, labels::EKS_CAPACITY_TYPE, "karpenter.k8s.aws/instance-family"];
    assert_eq!(label_keys.map(|key| get_label(&node, key)), ["spot", "SPOT", "c5a"]);

    let mut ledger = build_pod("ledger", "50m", "64Mi");
    ledger["metadata"]["labels"]["elotl-luna"] = "false".into();
    ledger["spec"]["affinity"] = build_affinity(labels::KARPENTER_CAPACITY_TYPE, "NotIn", "spot");
    cluster.apply(ledger).await?;
    wait_for_event(&cluster, "ledger", &["FailedScheduling", "node affinity"]).await?;

    let mut worker = build_pod("worker", "10m", "16Mi");
    worker["metadata"]["labels"]["elotl-luna"] = "false".into();
    worker["spec"]["affinity"] = build_affinity(labels::GPU_PRESENT, "In", "true");
    worker["spec"]["tolerations"] = json!([{"key": labels::GPU, "value": "present", "effect": "NoSchedule"}]);
    let spec = json!({"selector": {"matchLabels": {"app": "worker"}}, "template": {"metadata": worker["metadata"], "spec": worker["spec"]}});
    cluster
        .apply(json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "worker"}, "spec": spec}))
        .await?;
    let mut training = build_pod("training", "1", "1Gi");
    training["spec"]["containers"][0]["resources"]["limits"] = json!({ labels::GPU: 1 });
    training["spec"]["nodeSelector"] = json!({ labels::GPU_PRESENT: "true" });
    cluster.apply(training).await?;
    cluster.wait_until_running("app in (training,worker)", 2).await.map(drop)
}

#[tokio::test]
async fn a_full_node_is_replaced_to_fit_a_new_daemon_set() -> Result<()> {
    let cluster = start_with_instance_types(&["c6a.large", "c6a.xlarge"], &[]).await?;
    cluster.apply(crate::harness::build_deployment(build_pod("web", "900m", "128Mi"), 2)).await?;
    let full_node = cluster.get_node_of(&cluster.wait_until_running("app=web", 2).await?[0]).await?.name_any();

    let mut template = build_pod("agent", "300m", "128Mi");
    template = json!({"metadata": {"labels": {"app": "agent"}}, "spec": template["spec"]});
    let spec = json!({"selector": {"matchLabels": {"app": "agent"}}, "template": template});
    cluster
        .apply(json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "agent"}, "spec": spec}))
        .await?;
    wait_for_event(&cluster, &full_node, &["too little cpu left for DaemonSet default/agent"]).await?;
    wait_until("the full node to be replaced", async || {
        let nodes = cluster.list_nodes().await?;
        Ok(nodes.len() == 1 && nodes[0].name_any() != full_node)
    })
    .await?;
    cluster.wait_until_running("app in (agent,web)", 3).await.map(drop)
}
