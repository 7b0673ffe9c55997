//! `--catalog` and `--zones`: the instance types and zones, when they are not read from AWS.

use std::{collections::BTreeSet, fs::File, path::PathBuf};

use anyhow::{Context, Result, ensure};
use berth_cloudprovider::catalog::{Catalog, InstanceTypeSpec};
use berth_config::Settings;

/// The default zones, in the region of the built-in catalog.
const DEFAULT_ZONES: [&str; 3] = ["us-east-1a", "us-east-1b", "us-east-1c"];

#[derive(clap::Args)]
pub struct CatalogArgs {
    /// The available instance types, in CSV [default: those of us-east-1]
    #[arg(long, value_name = "FILE")]
    catalog: Option<PathBuf>,
    /// The zones where nodes may go [default: us-east-1a, b and c, or those of the Nodes if they are elsewhere]
    #[arg(long, value_delimiter = ',')]
    zones: Vec<String>,
}

impl CatalogArgs {
    pub fn is_specified(&self) -> bool {
        self.catalog.is_some() || !self.zones.is_empty()
    }

    pub fn load_instance_types(&self) -> Result<Vec<InstanceTypeSpec>> {
        let Some(path) = &self.catalog else { return Ok(InstanceTypeSpec::built_in()) };
        let read = || anyhow::Ok(InstanceTypeSpec::read_csv(File::open(path)?)?);
        read().with_context(|| path.display().to_string())
    }

    pub fn build_catalog<'a>(
        &'a self,
        instance_types: &[InstanceTypeSpec],
        node_zones: impl Iterator<Item = &'a String>,
        settings: &Settings,
    ) -> Result<Catalog> {
        let mut zones: BTreeSet<&str> = self.zones.iter().map(|zone| zone.trim()).collect();
        ensure!(!zones.contains(""), "--zones has an empty entry");
        if zones.is_empty() {
            zones.extend(node_zones.map(String::as_str));
            if zones.iter().all(|zone| DEFAULT_ZONES.contains(zone)) {
                zones.extend(DEFAULT_ZONES);
            }
        }
        let disk_price = match self.catalog {
            Some(_) => settings.aws.disk_price.unwrap_or_default(),
            None => settings.aws.get_disk_price(),
        };
        Ok(Catalog::offline(instance_types, &Vec::from_iter(zones), settings).with_disk_price(disk_price, settings))
    }

    /// Describes the source of the prices, since those of the scaler may differ.
    pub fn describe_price_source(&self, settings: &Settings) -> String {
        let source = self.catalog.as_ref().map_or("us-east-1's list".into(), |path| path.display().to_string());
        let spot_percent = settings.spot_price_ratio_estimate * 100.0;
        format!(
            "Prices are from {source}, with spot at {spot_percent:.0}%. --aws-prices reads those that the scaler has."
        )
    }
}
