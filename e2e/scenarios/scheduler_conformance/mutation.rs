//! Compares kube-scheduler's decisions for the same pods with and without berth's mutation.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use berth_api::{
    ipc::ScalerStatus,
    labels::{self, HOSTNAME, ZONE},
    node::{CapacityType, NodeGroup},
};
use berth_config::Settings;
use berth_e2e::{ZONES, kubelets::build_foreign_node, manifests::apply_merge_patch};
use berth_runtime::ipc;
use serde_json::{Value, json};

use super::{
    cluster::{ConformanceCluster, pin_to_node},
    generate::{REQUIRED_DURING_SCHEDULING, build_fixtures},
};
use crate::harness::{Scenario, build_options, build_pod};

const RACK: &str = "example.com/rack";
/// A zone in which berth does not launch.
const OTHER_ZONE: &str = "us-east-1f";

struct TestNode {
    name: String,
    zone: &'static str,
    node_group: Option<NodeGroup>,
}

impl TestNode {
    fn build_manifest(&self) -> Value {
        let labels = match &self.node_group {
            Some(node_group) => json!(Settings::default().build_node_labels(node_group, CapacityType::OnDemand)),
            None => json!({RACK: self.name}),
        };
        apply_merge_patch(build_foreign_node(&self.name, self.zone), json!({"metadata": {"labels": labels}}))
    }
}

/// A shared node in each zone, a dedicated node and two foreign nodes.
fn list_nodes() -> Vec<TestNode> {
    let shared = ZONES.map(|zone| (zone, Some(NodeGroup::Shared)));
    let others = [(ZONES[0], Some(NodeGroup::Dedicated("other".into()))), (ZONES[1], None), (OTHER_ZONE, None)];
    let nodes = shared.into_iter().chain(others).enumerate();
    nodes.map(|(index, (zone, node_group))| TestNode { name: format!("node-{index}"), zone, node_group }).collect()
}

/// The pod specs to compare. Their rules select pods with the label `app=peer`.
fn list_constraints() -> Vec<Value> {
    let term = |key| json!({"topologyKey": key, "labelSelector": {"matchLabels": {"app": "peer"}}});
    let spread = |key| {
        let spread = apply_merge_patch(term(key), json!({"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}));
        json!({"topologySpreadConstraints": [spread]})
    };
    let affinity = |kind: &str, key| json!({"affinity": {kind: {REQUIRED_DURING_SCHEDULING: [term(key)]}}});
    let in_other_zone = json!({"matchExpressions": [{"key": ZONE, "operator": "In", "values": [OTHER_ZONE]}]});
    let mut constraints = vec![
        apply_merge_patch(spread(ZONE), json!({"nodeSelector": {labels::ARCH: "amd64"}})),
        json!({"affinity": {"nodeAffinity": {REQUIRED_DURING_SCHEDULING: {"nodeSelectorTerms": [in_other_zone]}}}}),
        affinity("podAntiAffinity", ZONE),
    ];
    constraints.extend([ZONE, HOSTNAME, RACK].into_iter().flat_map(|key| [spread(key), affinity("podAffinity", key)]));
    constraints
}

fn build_pod_with_spec(name: &str, spec: &Value) -> Value {
    apply_merge_patch(build_pod(name, "10m", "8Mi"), json!({"metadata": {"namespace": "default"}, "spec": spec}))
}

/// For each node, whether kube-scheduler binds `pod` there.
async fn probe_nodes(cluster: &ConformanceCluster<'_>, pod: &Value, nodes: &[TestNode]) -> Result<Vec<bool>> {
    let probes = nodes.iter().map(async |node| {
        let metadata = json!({"metadata": {"name": null, "generateName": "probe-"}});
        anyhow::Ok(
            cluster.try_schedule(&pin_to_node(apply_merge_patch(pod.clone(), metadata), &node.name)).await?.is_none(),
        )
    });
    futures::future::try_join_all(probes).await
}

#[tokio::test]
async fn the_mutation_preserves_filter_results_in_the_node_group_and_keeps_pods_schedulable() -> Result<()> {
    let scenario = Scenario::start_without_berth(build_options(&[])).await?;
    scenario.start_webhook().await?;
    let zones: BTreeSet<_> = ZONES.map(String::from).into();
    let scaler_status = ScalerStatus {
        can_launch: true,
        shared: zones.clone(),
        zones,
        has_other_zones: true,
        ..ScalerStatus::default()
    };
    tokio::select! {
        result = ipc::serve(&scenario.replicas()[0].socket, tokio::sync::watch::channel(scaler_status).1, drop) => Ok(result?),
        outcome = compare_filter_results(&scenario) => outcome,
    }
}

/// The mutation must not change kube-scheduler's result for a node of the pod's node group, make an infeasible node
/// feasible, or make a schedulable pod unschedulable.
async fn compare_filter_results(scenario: &Scenario) -> Result<()> {
    let (cluster, nodes) = (ConformanceCluster::new(scenario, build_fixtures()).await?, list_nodes());
    cluster.add_nodes(nodes.iter().map(|node| (node.build_manifest(), 1)).collect()).await?;
    let is_mutated = |pod: &k8s_openapi::api::core::v1::Pod| pod.spec.iter().any(|spec| spec.node_selector.is_some());
    scenario.wait_for_admission(is_mutated).await?;
    // The first peers are on nodes that a node group selector excludes. In the end only `OTHER_ZONE` has none.
    for (round, indexes) in [[3, 4], [0, 2]].iter().enumerate() {
        for index in indexes {
            let peer = json!({"metadata": {"labels": {"app": "peer", "elotl-luna": null}}});
            let peer = apply_merge_patch(build_pod_with_spec(&format!("peer-{index}"), &json!({})), peer);
            cluster.expect_bound(vec![pin_to_node(peer, &nodes[*index].name)]).await?;
        }
        for constraint in list_constraints() {
            let opted_in = build_pod_with_spec("probe", &constraint);
            let plain = apply_merge_patch(opted_in.clone(), json!({"metadata": {"labels": {"elotl-luna": null}}}));
            let (without, with) =
                (probe_nodes(&cluster, &plain, &nodes).await?, probe_nodes(&cluster, &opted_in, &nodes).await?);
            let agrees = |((node, without), with): ((&TestNode, &bool), &bool)| {
                with == without || (*without && node.node_group != Some(NodeGroup::Shared))
            };
            ensure!(
                nodes.iter().zip(&without).zip(&with).all(agrees) && with.contains(&true) == without.contains(&true),
                "round {round}, {constraint}: binds on {without:?} without the mutation, and on {with:?} with it"
            );
        }
        // Their anti-affinity would block the next peers.
        cluster.kubectl(&["delete", "pods", "-l=app=probe", "--force", "--wait=false"]).await?;
    }
    Ok(())
}
