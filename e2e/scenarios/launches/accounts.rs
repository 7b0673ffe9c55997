//! berth with default settings and all instance types, in accounts as common tools create them.

use berth_api::labels;
use berth_e2e::{ZONES, aws::VpcLayout};

use super::{add_ons::build_affinity, *};
use crate::harness::build_pod;

async fn run_pods_in_layout(layout: VpcLayout) -> Result<()> {
    let cluster = Scenario::start_without_berth(build_options(&[])).await?;
    cluster.aws().set_layout(layout);
    let managed = list_live_instances(&cluster);
    cluster.start_berth().await?;

    // Each of these would fit an m1.small, which is the cheapest type and cannot join.
    for zone in ZONES {
        let mut small = build_pod("small", "100m", "128Mi");
        small["metadata"]["name"] = format!("small-{zone}").into();
        small["spec"]["affinity"] = build_affinity(labels::ZONE, "In", zone);
        cluster.apply(small).await?;
    }
    cluster.wait_until_running("app=small", ZONES.len()).await?;

    let launched = &cluster.list_launched_nodes().await?[managed.len()..];
    assert_eq!(cluster.aws().list_instances().len(), managed.len() + ZONES.len());
    for node in launched {
        let instance = &node.instance;
        let subnet = cluster.aws().list_subnets().into_iter().find(|subnet| subnet.id == instance.subnet).unwrap();
        assert!(node.count_pods("small") == 1 && subnet.has_default_route() && instance.resolves_names, "{instance:?}");
        assert_eq!(instance.security_groups, managed[0].security_groups);
        assert!(managed.iter().all(|other| other.zone != instance.zone || other.subnet == instance.subnet));
    }
    Ok(())
}

#[tokio::test]
async fn pods_run_in_an_account_made_by_eksctl() -> Result<()> {
    run_pods_in_layout(VpcLayout::Eksctl).await
}

#[tokio::test]
async fn pods_run_in_an_account_made_by_terraform() -> Result<()> {
    run_pods_in_layout(VpcLayout::Terraform).await
}
