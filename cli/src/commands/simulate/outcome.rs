//! The result of each configuration, and the sentences that the table and the page share.

use std::time::Duration;

use berth_api::price::Price;
use berth_simulator::{
    report::{Report, round_amount},
    trace::Trace,
};
use itertools::Itertools;
use serde::Serialize;

use super::configuration::Configuration;
use crate::{
    numbers::{format_dollars, format_duration, format_grouped_count, format_integer, format_percent},
    terminal::{format_list, format_workload},
};

/// The JSON lists them all.
const MAX_LISTED_WORKLOADS: usize = 5;

pub struct Results<'a> {
    pub trace: &'a Trace,
    /// About the trace.
    pub warnings: Vec<String>,
    pub boot_duration: Duration,
    /// The first is the base configuration's.
    pub outcomes: Vec<Outcome>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Outcome {
    pub configuration: String,
    /// Against the recorded nodes, and negative if berth costs more. `None` if they ran other workloads too.
    pub saved_dollars: Option<f64>,
    #[serde(flatten)]
    pub report: Report,
    pub not_opted_in: Vec<String>,
}

#[derive(Serialize)]
struct Document<'a> {
    trace: &'a str,
    #[serde(flatten)]
    base: &'a Outcome,
    comparisons: &'a [Outcome],
    warnings: &'a [String],
}

impl Results<'_> {
    pub fn to_document(&self) -> impl Serialize {
        Document {
            trace: &self.trace.name,
            base: &self.outcomes[0],
            comparisons: &self.outcomes[1..],
            warnings: &self.warnings,
        }
    }

    /// What the reader must know to trust the figures. With several configurations, each names its own.
    pub fn list_caveats(&self) -> impl Iterator<Item = String> {
        self.outcomes.iter().flat_map(|outcome| {
            let prefix = if self.outcomes.len() > 1 { format!("{}: ", outcome.configuration) } else { String::new() };
            outcome.list_caveats().into_iter().map(move |caveat| format!("{prefix}{caveat}"))
        })
    }
}

impl Outcome {
    pub fn new(configuration: &Configuration, report: Report) -> Self {
        let comparable =
            report.recorded.as_ref().filter(|it| it.costs.dollars > 0.0 && configuration.not_opted_in.is_empty());
        Self {
            configuration: configuration.name.clone(),
            saved_dollars: comparable.map(|recorded| round_amount(recorded.costs.dollars - report.costs.dollars)),
            not_opted_in: configuration.not_opted_in.iter().map(ToString::to_string).collect(),
            report,
        }
    }

    pub fn get_duration(&self) -> Duration {
        Duration::from_secs_f64(self.report.seconds)
    }

    /// Extrapolates `dollars` from the window to a month.
    pub fn format_monthly(&self, dollars: f64) -> String {
        let months = self.report.seconds / 3600.0 / Price::HOURS_PER_MONTH as f64;
        format_dollars(if months > 0.0 { dollars / months } else { 0.0 })
    }

    /// The saving as a percentage of the recorded cost, with its sign.
    pub fn format_saving(&self) -> Option<String> {
        let saved = self.saved_dollars?;
        Some(format!(
            "{}{}",
            if saved < 0.0 { "-" } else { "" },
            format_percent(saved.abs(), saved + self.report.costs.dollars)
        ))
    }

    pub fn format_headline(&self) -> String {
        let is_complete = self.report.unscheduled.is_empty();
        let [at_most, at_least] = ["at most ", "at least "].map(|words| if is_complete { "" } else { words });
        match self.saved_dollars {
            Some(saved) if saved >= 0.0 => format!("berth would save {at_most}{} a month", self.format_monthly(saved)),
            Some(saved) => format!("berth would cost {at_least}{} a month more", self.format_monthly(-saved)),
            None => {
                format!("berth's nodes would cost {at_least}{} a month", self.format_monthly(self.report.costs.dollars))
            }
        }
    }

    pub fn format_summary(&self) -> String {
        let (duration, dollars) = (format_duration(self.get_duration()), self.report.costs.dollars);
        let Some(saved) = self.saved_dollars else {
            return format!(
                "That is the rate of the {duration} simulated, in which they cost {}.",
                format_dollars(dollars)
            );
        };
        format!(
            "In the {duration} recorded, the cluster's nodes cost {}. berth's would have cost {}, which is {} {}.",
            format_dollars(dollars + saved),
            format_dollars(dollars),
            format_percent(saved.abs(), dollars + saved),
            if saved < 0.0 { "more" } else { "less" },
        )
    }

    fn list_caveats(&self) -> Vec<String> {
        let Report { unscheduled, recorded, .. } = &self.report;
        let by_reason = unscheduled.iter().unique_by(|pods| &pods.reason).take(MAX_LISTED_WORKLOADS).map(|first| {
            let workloads = unscheduled.iter().filter(|pods| pods.reason == first.reason).collect_vec();
            let names =
                workloads.iter().map(|it| format!("{} ×{}", format_workload(&it.namespace, &it.workload), it.count));
            let names = format_list(names, MAX_LISTED_WORKLOADS);
            format!(
                "No node ran these pods, so the cost leaves them out: {names}. Why: {}. Fix: {}.",
                first.reason, first.fix
            )
        });
        let not_opted_in = (!self.not_opted_in.is_empty()).then(|| {
            let names = format_list(self.not_opted_in.iter().cloned(), MAX_LISTED_WORKLOADS);
            let consequence =
                if recorded.is_some() { " The recorded nodes also ran them, so no saving is given." } else { "" };
            format!("Not opted in, so left out: {names}.{consequence} --all includes them.")
        });
        let unpriced = recorded.as_ref().filter(|recorded| recorded.unpriced_nodes > 0).map(|recorded| {
            let nodes = format_grouped_count(recorded.unpriced_nodes, "node");
            format!("The recorded cost leaves out {nodes} that the catalog has no price for.")
        });
        by_reason.chain(not_opted_in).chain(unpriced).collect()
    }

    /// The cells under [`COMPARISON_COLUMNS`].
    pub fn format_comparison_cells(&self) -> [String; 6] {
        let Report { costs, latency_seconds: latency, .. } = &self.report;
        [
            format_dollars(costs.dollars),
            self.format_saving().unwrap_or_else(|| "-".into()),
            format_integer(self.report.nodes_launched),
            format_integer(self.report.evictions),
            format_latency(&self.report, latency.p50),
            format_latency(&self.report, latency.p99),
        ]
    }
}

pub const COMPARISON_COLUMNS: [&str; 6] = ["Cost", "Saving", "Launches", "Evictions", "Start p50", "Start p99"];

/// One of the statistics of `report`'s start latency.
pub fn format_latency(report: &Report, seconds: f64) -> String {
    if report.latency_seconds.count == 0 { "-".into() } else { format_duration(Duration::from_secs_f64(seconds)) }
}
