//! `berth simulate`: replays a trace under one or more configurations, and reports the cost of each.
//!
//! `configuration` builds the input of each replay, and `runner` runs them. Each yields an `outcome`, which is printed as
//! JSON, as a `table` or as `html`.

mod configuration;
mod html;
mod manifests;
mod outcome;
mod runner;
mod table;

use std::{
    io::Write,
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use berth_simulator::trace::{MAX_TRACE_BYTES, Seconds, Trace, read_trace};

use crate::{
    args::{catalog::CatalogArgs, config::ConfigArgs},
    manifest::reader::read_path,
    terminal::{self, ReportFormat, escape_control_characters},
};

/// Further warnings about a trace are counted.
const MAX_WARNINGS: usize = 10;

#[derive(clap::Args)]
pub struct SimulateArgs {
    /// A recording from `berth record`, or a JSON document of steps; - is standard input
    #[arg(long, value_name = "FILE")]
    trace: PathBuf,
    /// Manifests to apply before the trace: NodePools, DaemonSets and other workloads
    #[arg(short, long, value_name = "FILE", num_args = 1..)]
    filename: Vec<PathBuf>,
    /// Treat every pod as opted in
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    catalog: CatalogArgs,
    /// How long an instance takes to become a Node
    #[arg(long, value_name = "N", default_value = "45", value_parser = parse_seconds)]
    boot_seconds: Duration,
    /// Decides simulated latencies, and ties between nodes
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// The output format
    #[arg(short, long, value_enum, default_value_t)]
    output: ReportFormat,
    #[command(flatten)]
    settings: ConfigArgs,
    /// Also simulate with these further settings; each use is one more configuration
    #[arg(long, value_name = "KEY=VALUE,...", help_heading = "Comparison")]
    compare: Vec<String>,
    /// Also simulate with this further file of settings
    #[arg(long, value_name = "FILE", help_heading = "Comparison")]
    compare_config: Vec<PathBuf>,
    /// Also simulate with these further manifests
    #[arg(long, value_name = "FILE", help_heading = "Comparison")]
    compare_filename: Vec<PathBuf>,
}

fn parse_seconds(text: &str) -> Result<Duration> {
    Ok(Seconds::try_from(text.parse::<f64>()?).map_err(anyhow::Error::msg)?.0)
}

pub fn run(args: SimulateArgs) -> Result<ExitCode> {
    let (trace, warnings) = load_trace(&args.trace)?;
    let outcomes = runner::run_all(&configuration::build_configurations(&args, &trace)?);
    let results = outcome::Results { trace: &trace, warnings, boot_duration: args.boot_seconds, outcomes };
    let text = match args.output {
        ReportFormat::Table => table::render(&results),
        ReportFormat::Json => terminal::format_json(&results.to_document())?,
        ReportFormat::Html => html::render(&results),
    };
    terminal::write_stdout(|out| out.write_all(text.as_bytes())).map(|_| ExitCode::SUCCESS)
}

/// Returns the trace and its warnings, which it also logs.
fn load_trace(path: &Path) -> Result<(Trace, Vec<String>)> {
    let name = if path == Path::new("-") { "standard input".into() } else { path.display().to_string() };
    let text = read_path(path, MAX_TRACE_BYTES).with_context(|| name.clone())?;
    let (mut trace, warnings) =
        read_trace(&text).map_err(|error| anyhow!(escape_control_characters(&format!("{name}:{error}"))))?;
    if trace.name.is_empty() {
        trace.name = path.file_name().map_or(name.clone(), |name| name.display().to_string());
    }
    let omitted = warnings
        .len()
        .checked_sub(MAX_WARNINGS + 1)
        .map(|_| format!("{} further warnings", warnings.len() - MAX_WARNINGS));
    let warnings =
        warnings.iter().take(MAX_WARNINGS).map(|it| format!("line {}: {}", it.line, it.message)).chain(omitted);
    Ok((trace, warnings.inspect(|warning| tracing::warn!("{name}, {warning}")).collect()))
}
