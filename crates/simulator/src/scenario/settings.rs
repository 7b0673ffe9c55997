//! The settings and the cloud of a scenario.

use std::time::Duration;

use berth_api::{node::Taint, node_pool::NodePool, price::Price, scalar::ConfigDuration};
use berth_cloudprovider::catalog::{Catalog, InstanceTypeSpec};
use berth_config::Settings;
use fastrand::Rng;
use serde_json::json;

use super::workloads::decode;
use crate::{NodePoolSet, simulation::SimulationOptions};

pub const ZONES: [&str; 3] = ["us-east-1a", "us-east-1b", "us-east-1c"];
const INSTANCE_TYPES: &str = "\
instance_type,arch,vcpus,memory_mib,nvidia_gpus,gpu_model,max_pods,allocatable_cpu_milli,allocatable_memory_mib,usd_per_hour
c6a.large,amd64,2,4096,0,,29,1930,3114,0.0765
c6a.xlarge,amd64,4,8192,0,,58,3920,6584,0.153
c6a.2xlarge,amd64,8,16384,0,,58,7910,14162,0.306
m6a.large,amd64,2,8192,0,,29,1930,6903,0.0864
m6a.xlarge,amd64,4,16384,0,,58,3920,14162,0.1728
m6a.2xlarge,amd64,8,32768,0,,58,7910,29317,0.3456
m6a.4xlarge,amd64,16,65536,0,,234,15890,57691,0.6912
g4dn.xlarge,amd64,4,16384,1,T4,29,3920,14481,0.526
g4dn.2xlarge,amd64,8,32768,1,T4,29,7910,29636,0.752";

/// Every protection keeps its default.
pub fn generate_options(seed: u64, rng: &mut Rng) -> SimulationOptions {
    let mut settings = Settings { dedicated_nodes: rng.bool(), place_node_selector: true, ..Settings::default() };
    if rng.u8(..4) > 0 {
        settings.scale_down.node_unneeded_duration = ConfigDuration::seconds(rng.u64(30..120));
        settings.scale_down.min_node_age = ConfigDuration::seconds(rng.u64(30..240));
    }
    settings.scale_down.replace_drifted = rng.bool();
    settings.aws.bin_packing_zone_spread = rng.u8(..10) == 0;
    match rng.u8(..10) {
        0 => settings.limits.nodes = Some(rng.u64(2..10)),
        1 => settings.limits.cpu = Some(rng.u64(8..48)),
        2 => settings.limits.hourly_cost = Some(Price::from_micros(rng.u64(400_000..2_500_000))),
        _ => {}
    }
    if rng.u8(..8) == 0 {
        settings.startup_taints.push(Taint::no_schedule("example.com/agent-not-ready", ""));
    }
    let specs = InstanceTypeSpec::read_csv(INSTANCE_TYPES.as_bytes()).expect("every scenario reads this catalog");
    SimulationOptions {
        catalog: Catalog::offline(&specs, &ZONES, &settings).into(),
        settings: settings.into(),
        node_pools: NodePoolSet { objects: generate_pools(rng), ..Default::default() },
        seed,
        boot_duration: Duration::from_secs(rng.u64(5..60)),
        boot_jitter: Duration::from_secs(rng.u64(..30)),
        ready_delay: Duration::from_secs(rng.u64(..20)),
        visibility_delay: Duration::from_secs(rng.u64(..10)),
        max_latency: Duration::from_millis([10, 100, 1000][rng.usize(..3)]),
        revision_history_limit: [0, 10][rng.usize(..2)],
        checks_invariants: true,
    }
}

/// A third of the scenarios have a pool for all pods, and a tainted one of a higher weight.
fn generate_pools(rng: &mut Rng) -> Vec<NodePool> {
    let has_pools = rng.u8(..3) == 0;
    let taints = json!([{"key": "team", "value": "a", "effect": "NoSchedule"}]);
    let pools = [("general", 1, json!([])), ("team", 10, taints)].map(|(name, weight, taints)| {
        let capacity_types = rng.choice([json!(["on-demand"]), json!(["spot"]), json!(["spot", "on-demand"])]);
        let requirements = json!([{"key": "karpenter.sh/capacity-type", "operator": "In", "values": capacity_types}]);
        let limits = if rng.u8(..3) == 0 { json!({"nodes": rng.u8(1..6).to_string()}) } else { json!({}) };
        let spec = json!({
            "weight": weight,
            "limits": limits,
            "disruption": {"budgets": [{"nodes": rng.u8(1..3).to_string()}]},
            "template": {"spec": {"requirements": requirements, "taints": taints}},
        });
        NodePool::new(name, decode(spec))
    });
    pools.into_iter().filter(|_| has_pools).collect()
}
