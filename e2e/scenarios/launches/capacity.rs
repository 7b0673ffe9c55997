//! The scaler immediately replans after insufficient capacity, quota or subnet addresses.

use berth_api::node::CapacityType;
use berth_e2e::{
    ZONES,
    aws::{Call, Scope},
};
use serde_json::Value;

use super::*;
use crate::harness::{build_deployment, build_pod};

fn set_capacity_types(mut pod: Value, capacity_types: &str) -> Value {
    pod["metadata"]["annotations"]["node.elotl.co/instance-offerings"] = capacity_types.into();
    pod
}

#[tokio::test]
async fn unavailable_offerings_are_avoided() -> Result<()> {
    // No case may wait for a backoff to expire.
    let settings = ["launch.backoff=1h", "launch.avoidDuration=1h"];
    let cluster =
        start_with_instance_types(&[&EQUIVALENT_TYPES[..], &["c6a.large", "r6a.2xlarge"]].concat(), &settings).await?;
    check_insufficient_capacity(&cluster).await?;
    reset_cluster(&cluster).await?;
    check_partial_fleet(&cluster).await?;
    reset_cluster(&cluster).await?;
    check_exhausted_quota(&cluster).await?;
    reset_cluster(&cluster).await?;
    check_spot_fallback(&cluster).await?;
    reset_cluster(&cluster).await?;
    check_subnet_address_exhaustion(&cluster).await
}

async fn check_insufficient_capacity(cluster: &Scenario) -> Result<()> {
    cluster.aws().update_faults(|faults| faults.fleet_errors.push_back("InsufficientInstanceCapacity"));
    cluster.apply(build_pod("first", "3", "1Gi")).await?;
    cluster.wait_until_running("app=first", 1).await?;

    let [failed, next] = &cluster.aws().list_calls("ec2:CreateFleet")[..] else { panic!("there were not two fleets") };
    let get_first_override = |call: &Call| {
        ["InstanceType", "SubnetId"]
            .map(|field| call.parameters[&format!("LaunchTemplateConfigs.1.Overrides.1.{field}")].clone())
    };
    assert_ne!(get_first_override(failed), get_first_override(next));
    assert_ne!(failed.parameters["ClientToken"], next.parameters["ClientToken"]);
    assert_eq!(
        list_live_instances(cluster)[0].instance_type,
        EQUIVALENT_TYPES[0],
        "another zone has the cheapest type"
    );
    println!("the next CreateFleet followed the failed one after {:#}", failed.time.duration_until(next.time));
    Ok(())
}

async fn check_partial_fleet(cluster: &Scenario) -> Result<()> {
    cluster.aws().update_faults(|faults| faults.capacity = vec![(Scope::types("c"), 2), (Scope::types("m"), 1)]);
    cluster.apply(build_deployment(build_pod("many", "3", "1Gi"), 5)).await?;
    cluster.wait_until_running("app=many", 5).await?;
    let families: String = list_live_instances(cluster).iter().map(|instance| &instance.instance_type[..1]).collect();
    assert_eq!(families, "ccmr");
    Ok(())
}

async fn check_exhausted_quota(cluster: &Scenario) -> Result<()> {
    let initial_count = cluster.aws().list_calls("ec2:CreateFleet").len();
    cluster.aws().update_faults(|faults| faults.standard_vcpu_quota = Some(3));
    cluster.apply(build_pod("large", "3", "1Gi")).await?;
    wait_for_event(cluster, "large", &["Running On-Demand Standard"]).await?;
    cluster.apply(build_pod("small", "1", "1Gi")).await?;
    cluster.wait_until_running("app=small", 1).await?;
    let fleets = cluster.aws().list_calls("ec2:CreateFleet").split_off(initial_count);
    let types = fleets.iter().map(|call| &call.parameters["LaunchTemplateConfigs.1.Overrides.1.InstanceType"]);
    assert_eq!(Vec::from_iter(types), ["c6a.xlarge", "c6a.large"], "no other family of the quota is tried");
    Ok(())
}

async fn check_spot_fallback(cluster: &Scenario) -> Result<()> {
    cluster.apply(set_capacity_types(build_pod("spot", "3", "1Gi"), "spot")).await?;
    cluster.wait_until_running("app=spot", 1).await?;
    let fleet = cluster.aws().list_calls("ec2:CreateFleet").pop().unwrap().parameters;
    assert_eq!(fleet["SpotOptions.AllocationStrategy"], "price-capacity-optimized");
    assert!(fleet.contains_key("LaunchTemplateConfigs.1.Overrides.3.InstanceType"), "too few types: {fleet:#?}");

    cluster.aws().update_faults(|faults| faults.exhaust_capacity(Scope::from_capacity_type(CapacityType::Spot)));
    cluster.apply(set_capacity_types(build_pod("waits", "3", "2Gi"), "spot")).await?;
    cluster.apply(set_capacity_types(build_pod("either", "3", "3Gi"), "spot,on-demand")).await?;
    cluster.wait_until_running("app=either", 1).await?;
    wait_for_event(cluster, "waits", &["InsufficientInstanceCapacity"]).await?;
    let capacity_types: Vec<_> = list_live_instances(cluster).iter().map(|instance| instance.capacity_type).collect();
    assert_eq!(capacity_types, [CapacityType::Spot, CapacityType::OnDemand]);
    Ok(())
}

async fn check_subnet_address_exhaustion(cluster: &Scenario) -> Result<()> {
    // Each private subnet of the last zone fits two nodes of 30 addresses. The other subnets fit none.
    let subnets = cluster.aws().list_subnets();
    let addresses = subnets.iter().map(|subnet| (subnet.id.clone(), if subnet.zone == ZONES[2] { 65 } else { 5 }));
    cluster.aws().update_faults(|faults| faults.subnet_address_counts = addresses.collect());
    cluster.start_berth().await?;
    cluster.apply(build_deployment(build_pod("tight", "3", "7Gi"), 3)).await?;
    cluster.wait_until_running("app=tight", 3).await?;
    let instances = list_live_instances(cluster);
    for instance in &instances {
        let subnet_instance_count = instances.iter().filter(|other| other.subnet == instance.subnet).count();
        assert!(
            instance.zone == ZONES[2] && subnet_instance_count <= 2,
            "{subnet_instance_count} are in {}",
            instance.subnet
        );
    }
    Ok(())
}
