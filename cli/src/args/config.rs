//! `--config` and `--set`, for every command that has settings.

use std::path::PathBuf;

use berth_config::{
    Settings,
    loader::{LoadedSettings, load_settings},
};

#[derive(Clone, Debug, Default, clap::Args)]
pub struct ConfigArgs {
    /// The chart's values, in YAML; of several files the later wins
    #[arg(long, value_name = "FILE")]
    pub config: Vec<PathBuf>,
    /// Sets a value as `helm --set` does, and wins over the files
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
}

impl ConfigArgs {
    /// Reads the settings, and warns of each value that berth ignores.
    pub fn load_settings(&self) -> anyhow::Result<Settings> {
        let LoadedSettings { settings, warnings } = load_settings(&self.config, &self.set)?;
        for warning in warnings {
            tracing::warn!("{warning}");
        }
        Ok(settings)
    }
}
