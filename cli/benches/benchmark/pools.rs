//! The planning time of `berth plan` with many NodePools, relative to that with one.

use std::{num::NonZeroUsize, path::Path};

use anyhow::Result;
use serde_json::{Value, json};

use crate::{
    compute_median,
    planning::{CatalogArgs, run_plan_command},
    print_header,
    workload::{Workload, WorkloadSpec},
};

const TEAM_LABEL: &str = "example.com/team";

#[derive(clap::Parser)]
pub struct PoolsArgs {
    #[arg(default_values = ["web-20k", "gpu-20k", "web-distinct-20k"])]
    workloads: Vec<WorkloadSpec>,
    #[command(flatten)]
    catalog: CatalogArgs,
    #[arg(long, default_value = "50")]
    pools: NonZeroUsize,
    /// Runs of berth for each median
    #[arg(long, default_value = "9")]
    runs: NonZeroUsize,
}

#[derive(Clone, Copy, Debug)]
enum Layout {
    /// Each pool has a label and a taint, and each workload selects one pool.
    Teams,
    /// Every pod matches every pool. The pools differ in their instance types and their weights.
    Weights,
    /// Like `Weights`, with equal weights, so that one packing spans all pools.
    Peers,
}

impl Layout {
    fn build_pool(self, index: usize) -> Value {
        let require =
            |key: &str, operator: &str, values: &[&str]| json!({"key": key, "operator": operator, "values": values});
        let mut requirements = vec![require("karpenter.sh/capacity-type", "In", &["on-demand"])];
        if index > 0 && !matches!(self, Self::Teams) {
            // 56 combinations.
            let families = ["c5", "c6a", "c6i", "m5", "m6a", "m6i", "r6a"];
            let sizes = ["large", "xlarge", "2xlarge", "4xlarge", "8xlarge", "12xlarge", "16xlarge", "24xlarge"];
            let (family, size) = (families[index % families.len()], sizes[index % sizes.len()]);
            requirements.push(require("karpenter.k8s.aws/instance-family", "NotIn", &[family]));
            requirements.push(require("karpenter.k8s.aws/instance-size", "NotIn", &[size]));
        }
        let (name, mut spec) = (format!("pool-{index}"), json!({"template": {"spec": {"requirements": requirements}}}));
        match self {
            Self::Teams => {
                spec["template"]["metadata"]["labels"][TEAM_LABEL] = name.clone().into();
                spec["template"]["spec"]["taints"] =
                    json!([{"key": TEAM_LABEL, "value": name, "effect": "NoSchedule"}]);
            }
            Self::Weights => spec["weight"] = (index % 100 + 1).into(),
            Self::Peers => {}
        }
        json!({"apiVersion": "berth.dev/v1alpha1", "kind": "NodePool", "metadata": {"name": name}, "spec": spec})
    }

    fn write_input(self, workload: &Workload, pool_count: usize, path: &Path) -> Result<()> {
        let deployments = workload.services.iter().enumerate().map(|(index, service)| {
            let mut deployment = service.build_manifest("Deployment");
            if matches!(self, Self::Teams) {
                let (pod, team) = (&mut deployment["spec"]["template"]["spec"], format!("pool-{}", index % pool_count));
                pod["tolerations"] = json!([{"key": TEAM_LABEL, "value": team}]);
                pod["nodeSelector"][TEAM_LABEL] = team.into();
            }
            deployment
        });
        let daemons = workload.daemons.iter().map(|daemon| daemon.build_manifest("DaemonSet"));
        let items =
            Vec::from_iter((0..pool_count).map(|index| self.build_pool(index)).chain(daemons).chain(deployments));
        Ok(std::fs::write(path, json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string())?)
    }
}

pub fn run(args: &PoolsArgs) -> Result<()> {
    let temporary_directory = tempfile::tempdir()?;
    let catalog = args.catalog.resolve_path(temporary_directory.path())?;
    let input = temporary_directory.path().join("input.json");
    print_header(&["Workload", "Pools", "One, ms", "Many, ms", "Ratio", "One, $/h", "Many, $/h"]);
    for spec in &args.workloads {
        let workload = spec.generate();
        for layout in [Layout::Teams, Layout::Weights, Layout::Peers] {
            let measure = |pool_count: usize| {
                layout.write_input(&workload, pool_count, &input)?;
                let runs = (0..args.runs.get()).map(|_| run_plan_command(&input, &catalog, &[]));
                let runs = runs.collect::<Result<Vec<_>>>()?;
                anyhow::Ok((
                    compute_median(runs.iter().map(|run| run.timings.plan_seconds * 1e3)),
                    runs[0].plan.hourly_cost,
                ))
            };
            let ((one, one_cost), (many, many_cost)) = (measure(1)?, measure(args.pools.get())?);
            let ratio = many / one;
            println!(
                "| {} | {layout:?} | {one:.1} | {many:.1} | {ratio:.2} | {one_cost:.2} | {many_cost:.2} |",
                spec.name
            );
        }
    }
    Ok(())
}
