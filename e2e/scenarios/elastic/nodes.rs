//! Units whose pods run on berth's nodes, run on foreign nodes or are unschedulable.

use super::*;
use crate::harness::{get_example, get_label, get_node_name, wait_until};

pub async fn check_example_runs_on_demand_and_on_spot(cluster: &Scenario) -> Result<()> {
    cluster.apply(get_example("elastic-workload")?).await?;
    wait_for_split(cluster, "shop", [4, 2]).await?;
    for pod in cluster.list_pods("app=shop").await? {
        let expected = if get_label(&pod, "tier") == "spot" { "spot" } else { "on-demand" };
        assert_eq!(get_label(&cluster.get_node_of(&pod).await?, labels::CAPACITY_TYPE), expected);
    }
    cluster.kubectl(&["expose", "deployment/shop", "--port=80"]).await?;
    retry_until_ok("the source's Service to reach every pod", async || {
        let pods = "-o=jsonpath={.items[*].endpoints[*].targetRef.name}";
        let pods = cluster.kubectl(&["get", "endpointslices", "-l=kubernetes.io/service-name=shop", pods]).await?;
        ensure!(pods.split_whitespace().count() == 6, "{pods}");
        Ok(())
    })
    .await?;
    let table = cluster.kubectl(&["get", "ew", "shop"]).await?;
    let words: Vec<_> = table.split_whitespace().collect();
    assert_eq!(words[7..13], ["shop", "shop", "6", "6", "4+2", "Available"], "{table}");

    cluster.kubectl(&["scale", "ew/shop", "--replicas=4"]).await?;
    wait_for_split(cluster, "shop", [4, 0]).await?;
    retry_until_ok("an Event for the scaling", async || {
        let description = cluster.kubectl(&["describe", "ew/shop"]).await?;
        let expected = ["Elastic Units Status:", "Desired Replicas:", "scaled shop-unit-spot from 2 to 0"];
        ensure!(expected.iter().all(|text| description.contains(text)), "{description}");
        Ok(())
    })
    .await
}

pub async fn check_virtual_kubelet_unit_launches_no_node(cluster: &Scenario) -> Result<()> {
    let mut node = build_foreign_node("virtual", ZONES[1]);
    node["metadata"]["labels"]["type"] = json!("virtual-kubelet");
    node["spec"] = json!({"taints": [{"key": "virtual-kubelet.io/provider", "effect": "NoSchedule"}]});
    let mut workload = build_workload("burst", 6, 4);
    workload["spec"]["elasticUnit"][0] = json!({
        "name": "virtual-kubelet",
        "nodeSelector": {"type": "virtual-kubelet"},
        "tolerations": [{"key": "virtual-kubelet.io/provider", "operator": "Exists", "value": "", "effect": ""}],
        // The API server omits these empty fields from the clone, which must still count as up to date.
        "affinity": {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{
            "weight": 1,
            "podAffinityTerm": {"topologyKey": labels::HOSTNAME, "namespaces": [], "labelSelector": {"matchLabels": {}}},
        }]}},
    });
    // Large pods get dedicated nodes, which can be distinguished from those of the other cases.
    cluster.apply(build_list(&[&build_deployment(build_pod("burst", "3", "1Gi"), 4), &workload])).await?;
    let source_pods = cluster.wait_until_running(&format!("app=burst,!{}", labels::UNIT), 4).await?;
    cluster.apply(node).await?;

    wait_for_split(cluster, "burst", [4, 2]).await?;
    let unit_pods = cluster.list_pods(&format!("app=burst,{}", labels::UNIT)).await?;
    assert!(unit_pods.iter().all(|pod| get_node_name(pod) == Some("virtual")));
    let group = get_label(&source_pods[0], labels::GROUP);
    let instances = cluster.aws().list_instances();
    let instance_groups = instances.iter().filter_map(|instance| instance.node.labels.get(labels::GROUP));
    assert_eq!(instance_groups.filter(|instance_group| *instance_group == group).count(), 4);

    cluster.kubectl(&["scale", "ew/burst", "--replicas=4"]).await?;
    wait_for_split(cluster, "burst", [4, 0]).await
}

pub async fn check_unschedulable_replicas_overflow_and_return(cluster: &Scenario) -> Result<()> {
    let mut source = build_source("spill", 3);
    source["spec"]["template"]["spec"]["nodeSelector"] = json!({labels::HOSTNAME: "late"});
    let mut workload = build_workload("spill", 3, 3);
    workload["spec"]["spillover"] = json!({"afterSeconds": 2});
    workload["spec"]["elasticUnit"][0]["nodeSelector"] = json!({labels::HOSTNAME: "own"});
    cluster.apply(build_list(&[&source, &workload])).await?;

    cluster.wait_until_running(&format!("app=spill,{}", labels::UNIT), 3).await?;
    wait_until("the condition to count all three", async || {
        Ok(wait_for_condition(cluster, "spill", "Spilling", "Unschedulable").await?.contains("3 in spill-unit-extra"))
    })
    .await?;
    cluster.apply(build_foreign_node("late", ZONES[2])).await?;
    wait_for_split(cluster, "spill", [3, 0]).await
}
