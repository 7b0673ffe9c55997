//! Each file of `manifests/examples`, applied with kubectl, does what its header says.

use anyhow::Result;
use berth_api::{labels, node::Arch, price::Price};
use berth_cloudprovider::catalog::InstanceTypeSpec;
use berth_e2e::ZONES;
use kube::ResourceExt;

use crate::harness::{LaunchedNode, Scenario, get_example, get_label, list_pod_zones, wait_until};

/// Returns the lowest catalog price of a type with at least this allocatable. Excludes burstable and flex types, which
/// berth launches only on request.
fn find_lowest_price(cpu_milli: u64, memory_mib: u64, pods: u32) -> Price {
    let fits = |spec: &InstanceTypeSpec| {
        (spec.arch, spec.nvidia_gpus) == (Arch::Amd64, 0)
            && !(spec.instance_type.starts_with('t') || spec.instance_type.contains("-flex"))
            && spec.allocatable_cpu_milli >= cpu_milli
            && spec.allocatable_memory_mib >= memory_mib
            && spec.max_pods >= pods
    };
    InstanceTypeSpec::built_in().into_iter().filter(fits).map(|spec| spec.usd_per_hour).min().unwrap()
}

fn get_tenancy(node: &LaunchedNode) -> &str {
    &node.instance.node.labels[labels::TENANCY]
}

async fn check_zone_spread(cluster: &Scenario) -> Result<()> {
    cluster.apply(get_example("zone-spread")?).await?;
    cluster.wait_until_running("app in (small-spread, large-spread)", 6).await?;
    let launched_nodes = cluster.list_launched_nodes().await?;
    assert_eq!(list_pod_zones(&launched_nodes, "small-spread"), ZONES);
    assert_eq!(list_pod_zones(&launched_nodes, "large-spread"), ZONES);
    assert!(launched_nodes.iter().all(|node| !node.pods.is_empty()), "a node is empty");
    assert_eq!(cluster.aws().list_instances().len(), 6);
    Ok(())
}

#[tokio::test]
async fn small_pods_share_one_node_whose_free_capacity_does_not_skew_a_later_spread() -> Result<()> {
    let cluster = Scenario::start(&[]).await?;
    cluster.apply(get_example("small-pods")?).await?;
    cluster.wait_until_running("app=small", 6).await?;
    let [node] = &cluster.list_launched_nodes().await?[..] else {
        panic!("not one instance: {:#?}", cluster.aws().list_instances())
    };
    assert_eq!((get_tenancy(node), node.count_pods("small")), ("shared", 6));
    assert_eq!(node.instance.price, find_lowest_price(1200, 768, 6), "{}", node.instance.instance_type);

    check_zone_spread(&cluster).await
}

#[tokio::test]
async fn zone_spread_fills_an_empty_cluster_evenly() -> Result<()> {
    check_zone_spread(&Scenario::start(&[]).await?).await
}

#[tokio::test]
async fn large_pod_gets_the_cheapest_node_that_fits() -> Result<()> {
    let cluster = Scenario::start(&[]).await?;
    cluster.apply(get_example("large-pod")?).await?;
    cluster.wait_until_running("app=large", 1).await?;
    let [node] = &cluster.list_launched_nodes().await?[..] else {
        panic!("not one instance: {:#?}", cluster.aws().list_instances())
    };
    assert_eq!(get_tenancy(node), "dedicated");
    assert_eq!(node.instance.price, find_lowest_price(4000, 256, 1), "{}", node.instance.instance_type);
    Ok(())
}

#[tokio::test]
async fn gpu_job_completes_on_a_v100_node_that_is_then_removed() -> Result<()> {
    let cluster = Scenario::start(&["scaleDown.nodeUnneededDuration=3s"]).await?;
    cluster.apply(get_example("gpu-job")?).await?;
    cluster.wait_for("jsonpath={.status.phase}=Succeeded", "pod/gpu-job").await?;
    wait_until("the instance and its Node to go", async || {
        Ok(cluster.list_launched_nodes().await?.is_empty() && cluster.list_nodes().await?.is_empty())
    })
    .await?;
    let types: Vec<_> = cluster.aws().list_instances().into_iter().map(|instance| instance.instance_type).collect();
    assert_eq!(types, ["p3.2xlarge"]);
    assert_eq!(cluster.list_forbidden_requests()?, [].into());
    Ok(())
}

#[tokio::test]
async fn zone_affinity_puts_both_kinds_of_node_in_the_zone() -> Result<()> {
    let cluster = Scenario::start(&[]).await?;
    cluster.apply(get_example("zone-affinity")?).await?;
    cluster.wait_until_running("app in (small-pinned, large-pinned)", 2).await?;
    let launched_nodes = cluster.list_launched_nodes().await?;
    assert_eq!(launched_nodes.len(), 2);
    for (app, expected) in [("small-pinned", "shared"), ("large-pinned", "dedicated")] {
        let node = launched_nodes.iter().find(|node| node.count_pods(app) == 1).unwrap();
        assert_eq!((node.instance.zone.as_str(), get_tenancy(node)), ("us-east-1c", expected));
    }
    Ok(())
}

#[tokio::test]
async fn rejected_stores_and_launches_nothing_and_qos_is_labelled() -> Result<()> {
    let cluster = Scenario::start(&[]).await?;
    let error = cluster.apply(get_example("rejected")?).await.unwrap_err().to_string();
    let denials: Vec<_> = error.split("denied the request").skip(1).collect();
    assert_eq!(denials.len(), 2, "{error}");
    for denial in denials {
        let expected_fields = ["topologySpreadConstraints", "nodeAffinity", "allowZoneSpreadWithAffinity"];
        assert!(expected_fields.iter().all(|word| denial.contains(word)), "{denial}");
    }
    assert_eq!(cluster.kubectl(&["get", "pods,deployments,launches", "-o=name"]).await?, "");

    cluster.apply(get_example("qos")?).await?;
    for pod in cluster.wait_until_running("", 3).await? {
        let class = pod.status.as_ref().and_then(|status| status.qos_class.as_deref()).unwrap();
        assert_eq!(get_label(&pod, labels::QOS), class, "{}", pod.name_any());
        assert_eq!(get_label(&pod, "app"), class.to_lowercase());
    }
    assert_eq!(cluster.aws().list_instances().len(), 1, "only the admitted pods get a node");
    Ok(())
}

#[tokio::test]
async fn two_hundred_mixed_pods_all_run_and_leave_no_node_empty() -> Result<()> {
    let cluster = Scenario::start(&[]).await?;
    cluster.apply(include_str!("web-200.json")).await?;
    cluster.wait_until_running("elotl-luna=true", 200).await?;
    let launched_nodes = cluster.list_launched_nodes().await?;
    cluster.wait_until_running("app=node-agent", launched_nodes.len()).await?;
    assert!(launched_nodes.iter().all(|node| !node.pods.is_empty()), "a node is empty");
    assert_eq!(cluster.aws().list_instances().len(), launched_nodes.len());
    assert_eq!(cluster.list_forbidden_requests()?, [].into());
    let cost: Price = launched_nodes.iter().map(|node| node.instance.price).sum();
    println!("{} nodes for ${cost:.4} an hour", launched_nodes.len());
    Ok(())
}
