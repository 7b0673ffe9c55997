//! `berth status`.

pub mod table;

use std::{
    io::{IsTerminal, Write, stdout},
    time::Duration,
};

use anyhow::Result;
use berth_autoscaler::diagnostics::ClusterReport;
use jiff::Timestamp;
use serde::Serialize;

use crate::{
    args::cluster_reader::{ClusterReader, ClusterReaderArgs},
    process::listen_for_shutdown,
    terminal::{self, OutputFormat},
};

const REFRESH_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct StatusArgs {
    /// List only the pods of this namespace [default: all]
    #[arg(short, long, value_name = "NS")]
    namespace: Option<String>,
    /// Keep following the cluster
    #[arg(short, long)]
    watch: bool,
    /// The output format
    #[arg(short, long, value_enum, default_value_t)]
    output: OutputFormat,
    #[command(flatten)]
    reader: ClusterReaderArgs,
}

#[derive(PartialEq, Serialize)]
struct StatusOutput {
    #[serde(flatten)]
    status: ClusterReport,
    warnings: Vec<String>,
}

pub async fn run(args: StatusArgs) -> Result<()> {
    let reader = args.reader.connect(|_| {}).await?;
    if !args.watch {
        let text = args.render(&args.fetch_status(&reader).await, &reader)?;
        return terminal::write_stdout(|out| out.write_all(text.as_bytes())).map(drop);
    }
    tokio::select! {
        () = listen_for_shutdown()? => Ok(()),
        result = args.watch_status(&reader) => result,
    }
}

impl StatusArgs {
    async fn fetch_status(&self, reader: &ClusterReader) -> StatusOutput {
        let warnings = reader.list_warnings().await;
        StatusOutput { status: reader.inspector.get_status(self.namespace.as_deref(), &reader.get_catalog()), warnings }
    }

    fn render(&self, snapshot: &StatusOutput, reader: &ClusterReader) -> Result<String> {
        match self.output {
            OutputFormat::Json => terminal::format_json(snapshot),
            OutputFormat::Table => {
                let ClusterReport { nodes, launches, .. } = &snapshot.status;
                let capacity_types = nodes
                    .iter()
                    .map(|node| node.capacity_type)
                    .chain(launches.iter().map(|launch| launch.capacity_type));
                let notes = reader.get_price_note(capacity_types).into_iter();
                let warnings = snapshot.warnings.iter().map(|warning| format!("Warning: {warning}"));
                Ok(table::render(&snapshot.status, &notes.chain(warnings).collect::<Vec<_>>(), Timestamp::now()))
            }
        }
    }

    /// Redraws a terminal on each refresh. For a pipe or a file, appends the status whenever it changes.
    async fn watch_status(&self, reader: &ClusterReader) -> Result<()> {
        let redraws_screen = self.output == OutputFormat::Table && stdout().is_terminal();
        let mut previous = None;
        loop {
            let mut snapshot = self.fetch_status(reader).await;
            if let Some(error) = reader.inspector.get_recent_failure() {
                snapshot.warnings.push(format!("This may be out of date: {error}."));
            }
            if redraws_screen || previous.as_ref() != Some(&snapshot) {
                let text = match (self.render(&snapshot, reader)?, self.output) {
                    (text, _) if redraws_screen => terminal::format_screen_update(&text),
                    (text, OutputFormat::Table) if previous.is_some() => format!("\n{text}"),
                    (text, _) => text,
                };
                if !terminal::write_stdout(|out| out.write_all(text.as_bytes()))? {
                    return Ok(());
                }
            }
            previous = Some(snapshot);
            tokio::time::sleep(REFRESH_INTERVAL).await;
        }
    }
}
