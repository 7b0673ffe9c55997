//! `berth plan --cluster`: computes the cost comparison of shadow mode once.

use std::io::Write;

use anyhow::{Result, ensure};
use berth_autoscaler::diagnostics::{Comparison, ExcludedNodes, ExclusionReason, NodeSetCost};
use itertools::Itertools;

use crate::{
    args::cluster_reader::ClusterReaderArgs,
    terminal::{self, ReportFormat, escape_control_characters, format_count, format_instance_type, format_table},
};

pub async fn run(args: &ClusterReaderArgs, all_pods: bool, output: ReportFormat) -> Result<()> {
    ensure!(
        output != ReportFormat::Html,
        "--cluster has no HTML output; for a page about a cluster, use berth record and berth simulate"
    );
    let reader = args.connect(|settings| {
        settings.shadow.enabled = true;
        settings.shadow.all_pods |= all_pods;
    });
    let reader = reader.await?;
    let comparison = reader.inspector.compare(&reader.get_catalog());
    let text = match output {
        ReportFormat::Json => terminal::format_json(&comparison)?,
        ReportFormat::Table | ReportFormat::Html => {
            let has_pods_not_opted_in =
                comparison.excluded_nodes.iter().any(|it| it.reason == ExclusionReason::NotOptedIn);
            let hint = "--all treats every pod outside kube-system as opted in.";
            let hint = (has_pods_not_opted_in && !reader.settings.shadow.all_pods).then(|| hint.to_owned());
            let capacity_types = comparison.present.types.iter().map(|group| group.capacity_type);
            render(&comparison, hint.into_iter().chain(reader.get_price_note(capacity_types)).collect())
        }
    };
    terminal::write_stdout(|out| out.write_all(text.as_bytes())).map(drop)
}

fn render(comparison: &Comparison, notes: Vec<String>) -> String {
    let Comparison { present, planned, excluded_nodes: left_out, .. } = comparison;
    let summary_lines = [comparison.format_summary()].into_iter().chain(list_caveats(comparison)).chain(notes);
    let sections = [
        (present.nodes > 0).then(|| format_cost_table(present, planned)),
        (!left_out.is_empty()).then(|| format_exclusions(left_out)),
        Some(summary_lines.map(|line| escape_control_characters(&line)).join("\n")),
    ];
    sections.into_iter().flatten().join("\n\n") + "\n"
}

fn format_cost_table(present: &NodeSetCost, planned: &NodeSetCost) -> String {
    let offerings =
        present.types.iter().chain(&planned.types).map(|group| (&group.instance_type, group.capacity_type)).unique();
    let rows = offerings.map(|(name, capacity_type)| {
        let [current_cells, planned_cells] = [present, planned].map(|node_set| {
            let group = node_set
                .types
                .iter()
                .find(|group| (&group.instance_type, group.capacity_type) == (name, capacity_type));
            group.map_or(["-".into(), "-".into()], |group| {
                [group.nodes.to_string(), format!("{:.4}", group.hourly_cost.0)]
            })
        });
        [format_instance_type(name, capacity_type)].into_iter().chain(current_cells).chain(planned_cells).collect_vec()
    });
    let totals =
        [present, planned].map(|node_set| [node_set.nodes.to_string(), format!("{:.4}", node_set.hourly_cost.0)]);
    let totals = ["in all".to_owned()].into_iter().chain(totals.into_iter().flatten()).collect_vec();
    let header = ["TYPE", "NODES NOW", "$/HOUR", "WITH BERTH", "$/HOUR"];
    format_table(&header, &header[1..], rows.chain([totals]))
}

fn format_exclusions(left_out: &[ExcludedNodes]) -> String {
    let rows = left_out.iter().flat_map(|ExcludedNodes { reason: cause, nodes, hourly_cost, examples }| {
        let cost = if *cause == ExclusionReason::Unpriced { "-".into() } else { format!("{:.4}", hourly_cost.0) };
        let mut leading_cells = [<&str>::from(cause).to_owned(), nodes.to_string(), cost];
        let unlisted = nodes - examples.iter().map(|example| example.nodes).sum::<usize>();
        let reasons = examples.iter().map(|example| match example.nodes {
            1 => format!("On {}: {}", example.node, example.message),
            count => format!("On {} and {} more: {}", example.node, count - 1, example.message),
        });
        let remainder = (unlisted > 0).then(|| format!("{} for other reasons", format_count(unlisted, "node")));
        reasons
            .chain(remainder)
            .map(move |reason| std::mem::take(&mut leading_cells).into_iter().chain([reason]).collect_vec())
    });
    format_table(&["LEFT OUT", "NODES", "$/HOUR", "WHY"], &["NODES", "$/HOUR"], rows)
}

fn list_caveats(comparison: &Comparison) -> impl Iterator<Item = String> {
    let Comparison {
        pods,
        pods_without_requests: unsized_count,
        pending_pods: pending_count,
        exceeded_limit: passes_limit,
        ..
    } = *comparison;
    let caveats = [
        (pods > 0)
            .then(|| format!("That is the best case: {} packed afresh, by their requests.", format_count(pods, "pod"))),
        (unsized_count > 0)
            .then(|| format!("No capacity is reserved for {} without requests.", format_count(unsized_count, "pod"))),
        (pending_count > 0).then(|| format!("Neither side counts {}.", format_count(pending_count, "pending pod"))),
        passes_limit.map(|limit| format!("Warning: berth's nodes would pass {limit}; raise it before you move.")),
    ];
    caveats.into_iter().flatten()
}
