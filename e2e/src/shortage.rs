//! Lets a user cause a capacity shortage with a ConfigMap.

use anyhow::{Context, Result, bail};
use berth_api::scalar::KeyValueList;
use futures::StreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, Client,
    api::Patch,
    runtime::{WatchStreamExt, watcher::watch_object},
};
use serde_json::json;

use crate::aws::{Scope, SimulatedAws};

/// In `kube-system`. Each value is a scope without capacity.
const CONFIG_MAP: &str = "insufficient-capacity";
/// Annotation of that ConfigMap: `applied`, or the validation error.
const STATUS: &str = "sandbox.berth.dev/status";

pub async fn run(client: Client, aws: SimulatedAws) {
    let config_maps = Api::<ConfigMap>::namespaced(client, "kube-system");
    let mut updates = watch_object(config_maps.clone(), CONFIG_MAP).default_backoff().boxed();
    // Scenarios set `Faults::capacity` directly, so a ConfigMap that never existed must not clear it.
    let mut has_existed = false;
    while let Some(update) = updates.next().await {
        match update {
            Ok(Some(config_map)) => {
                has_existed = true;
                let entries = config_map.data.iter().flatten();
                let limits = entries.map(|(key, text)| Ok((parse_scope(text).context(key.clone())?, 0)));
                let status = match limits.collect::<Result<_>>() {
                    Ok(limits) => {
                        aws.update_faults(|faults| faults.capacity = limits);
                        "applied".to_owned()
                    }
                    Err(error) => format!("{error:#}"),
                };
                let patch = Patch::Merge(json!({"metadata": {"annotations": {STATUS: status}}}));
                if let Err(error) = config_maps.patch(CONFIG_MAP, &Default::default(), &patch).await {
                    tracing::warn!(%error, "cannot annotate the ConfigMap {CONFIG_MAP}");
                }
            }
            Ok(None) if has_existed => aws.update_faults(|faults| faults.capacity.clear()),
            Ok(None) | Err(_) => {}
        }
    }
}

/// Parses text such as `types=c6a.,zone=us-east-1a,market=spot`.
fn parse_scope(text: &str) -> Result<Scope> {
    let mut scope = Scope::default();
    for (key, value) in text.parse::<KeyValueList>()?.0 {
        match key.as_str() {
            "types" => scope.types = value,
            "zone" => scope.zone = Some(value),
            "market" => scope.capacity_type = Some(value.parse().ok().context("market must be on-demand or spot")?),
            _ => bail!("{key} is not one of types, zone and market"),
        }
    }
    Ok(scope)
}
