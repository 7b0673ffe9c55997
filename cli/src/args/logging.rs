//! Logs go to standard error, as text or as JSON.

use std::io::{IsTerminal, stderr};

use clap::ValueEnum;
use tracing_subscriber::{
    filter::{LevelFilter, Targets},
    prelude::*,
};

#[derive(clap::Args)]
#[command(next_help_heading = "Logging")]
pub struct LoggingArgs {
    /// How log lines are written
    #[arg(long, global = true, env = "BERTH_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
    /// What is logged: a level, or a list such as `warn,berth_scaler=debug`
    #[arg(long, global = true, env = "BERTH_LOG_LEVEL", value_name = "FILTER")]
    log_level: Option<Targets>,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

impl LoggingArgs {
    /// Installs the subscriber. A server logs at INFO with timestamps; other commands log at WARN.
    pub fn init_logging(&self, is_server: bool) {
        let berth_level = if is_server { tracing::Level::INFO } else { tracing::Level::WARN };
        // A command reports a failed call itself.
        let client_level = if is_server { LevelFilter::WARN } else { LevelFilter::OFF };
        let base_filter = || Targets::new().with_default(tracing::Level::WARN).with_target("berth", berth_level);
        let default_filter = || base_filter().with_target("kube", client_level);
        let layer = tracing_subscriber::fmt::layer().with_writer(stderr).with_ansi(stderr().is_terminal());
        let layer = match self.log_format {
            LogFormat::Json => layer.json().flatten_event(true).boxed(),
            LogFormat::Text if is_server => layer.boxed(),
            LogFormat::Text => layer.without_time().with_target(false).boxed(),
        };
        tracing_subscriber::registry().with(layer).with(self.log_level.clone().unwrap_or_else(default_filter)).init();
    }

    /// Reports the error that ends the process.
    pub fn report_error(&self, error: &anyhow::Error) {
        match self.log_format {
            LogFormat::Json => tracing::error!("{error:#}"),
            LogFormat::Text => eprintln!("error: {error:#}"),
        }
    }
}
