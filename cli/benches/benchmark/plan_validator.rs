//! Checks and prices a plan with none of the planner's code.

use std::{collections::HashMap, path::Path};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::workload::{Service, Workload, ZONES};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    pub nodes: Vec<Node>,
    pub hourly_cost: f64,
    pub lower_bound: f64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Node {
    pub instance_type: String,
    pub zone: String,
    pub pods: Vec<Pods>,
}

#[derive(Deserialize)]
pub struct Pods {
    pub workload: String,
    pub count: u64,
}

#[derive(Deserialize)]
struct CatalogRow {
    instance_type: String,
    allocatable_cpu_milli: u64,
    allocatable_memory_mib: u64,
    nvidia_gpus: u64,
    max_pods: u64,
    usd_per_hour: f64,
}

pub struct Catalog(HashMap<String, CatalogRow>);

impl Catalog {
    pub fn read(path: &Path) -> Result<Self> {
        let rows = csv::Reader::from_path(path)?.into_deserialize::<CatalogRow>();
        Ok(Self(rows.map(|row| row.map(|row| (row.instance_type.clone(), row))).collect::<Result<_, _>>()?))
    }

    /// Fails unless the plan places every pod legally and states its true cost.
    pub fn validate_plan(&self, workload: &Workload, plan: &Plan) -> Result<()> {
        let mut placed: HashMap<_, _> =
            workload.services.iter().map(|service| (&*service.name, (service, [0; ZONES.len()]))).collect();
        let mut cost = 0.0;
        for (index, node) in plan.nodes.iter().enumerate() {
            let row = self
                .0
                .get(&node.instance_type)
                .with_context(|| format!("node {index} has a type that is not in the catalog"))?;
            let zone = ZONES.iter().position(|zone| *zone == node.zone).context("a node is in an unknown zone")?;
            let mut counts = HashMap::<&str, u64>::new();
            for pods in &node.pods {
                *counts.entry(&pods.workload).or_default() += pods.count;
            }
            let mut node_pods: Vec<(&Service, u64)> = workload.daemons.iter().map(|daemon| (daemon, 1)).collect();
            for (name, count) in counts {
                let (service, by_zone) = placed.get_mut(name).with_context(|| format!("{name} is unknown"))?;
                ensure!(service.zones.is_empty() || service.zones.contains(&node.zone), "{name} is outside its zones");
                ensure!(count == 1 || !service.one_per_host, "{name} has {count} pods on node {index}");
                by_zone[zone] += count;
                node_pods.push((service, count));
            }
            let sum = |get_amount: fn(&Service) -> u64| {
                node_pods.iter().map(|(service, count)| get_amount(service) * count).sum::<u64>()
            };
            ensure!(sum(|service| service.cpu_milli) <= row.allocatable_cpu_milli, "node {index} lacks CPU");
            ensure!(sum(|service| service.memory_mib) <= row.allocatable_memory_mib, "node {index} lacks memory");
            ensure!(sum(|service| service.gpus) <= row.nvidia_gpus, "node {index} lacks GPUs");
            ensure!(sum(|_| 1) <= row.max_pods, "node {index} exceeds max_pods");
            cost += row.usd_per_hour;
        }
        for (name, (service, by_zone)) in placed {
            ensure!(by_zone.iter().sum::<u64>() == service.replicas, "{name}: {by_zone:?} of {}", service.replicas);
            let is_balanced = by_zone.iter().all(|max| by_zone.iter().all(|min| *max <= min + 1));
            ensure!(is_balanced || !service.spread, "{name} is skewed over the zones: {by_zone:?}");
        }
        ensure!((cost - plan.hourly_cost).abs() < 0.001, "the plan says {}, its nodes cost {cost}", plan.hourly_cost);
        ensure!(plan.lower_bound <= cost + 0.001, "the lower bound {} is above the cost {cost}", plan.lower_bound);
        Ok(())
    }
}
