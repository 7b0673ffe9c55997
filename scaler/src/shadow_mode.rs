//! The leader's loop in shadow mode: it periodically updates the cost comparison's report and metrics.

use std::{sync::Arc, time::Duration};

use berth_autoscaler::diagnostics::{Comparison, ComparisonInput, ExclusionReason};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use prometheus::{GaugeVec, IntGaugeVec, Opts, Registry};
use serde_json::json;
use strum::IntoEnumIterator;
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use crate::{Release, context::Context, error::CallError};

const MIN_REPORT_INTERVAL: Duration = Duration::from_secs(1);
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);

/// Returns only if its metrics cannot be registered.
pub async fn run(context: Arc<Context>, release: Release) {
    let metrics = match ShadowMetrics::register(&context.metrics.registry) {
        Ok(metrics) => metrics,
        Err(error) => return error!(%error, "cannot register the metrics"),
    };
    let mut last_report = None;
    loop {
        let Some(comparison) = tokio::task::block_in_place(|| build_comparison(&context)) else {
            sleep(MIN_REPORT_INTERVAL).await;
            continue;
        };
        metrics.record_comparison(&comparison);
        if last_report.as_ref() != Some(&comparison) {
            match write_report(&context, &release, &comparison).await {
                Ok(()) => {
                    info!("{}", comparison.format_summary());
                    last_report = Some(comparison);
                }
                Err(error) => {
                    warn!(%error, "cannot write the report");
                    context.metrics.failed_writes.inc();
                }
            }
        }
        sleep(context.settings.shadow.period.0.max(MIN_REPORT_INTERVAL)).await;
    }
}

fn build_comparison(context: &Context) -> Option<Comparison> {
    let catalog = context.cloud.get_catalog();
    let input = {
        let autoscaler = context.autoscaler.lock();
        autoscaler.state().set_class_catalogs(context.cloud.get_class_catalogs());
        autoscaler
            .state()
            .is_synced()
            .then(|| ComparisonInput::from_state(autoscaler.state(), &catalog, Timestamp::now()))?
    };
    Some(context.metrics.plan_duration.observe_closure_duration(|| input.compare(&catalog)))
}

async fn write_report(context: &Context, release: &Release, comparison: &Comparison) -> Result<(), CallError> {
    context.check_leading()?;
    let patch = Patch::Merge(json!({"data": {
        "summary": comparison.format_summary(),
        "report.json": serde_json::to_string_pretty(comparison)?,
        "changed": Timestamp::now().strftime("%FT%TZ").to_string(),
    }}));
    let config_maps = Api::<ConfigMap>::namespaced(context.client.clone(), &release.namespace);
    let (name, params) = (format!("{}-shadow", release.name), PatchParams::default());
    timeout(WRITE_TIMEOUT, config_maps.patch(&name, &params, &patch)).await.map_err(|_| CallError::TimedOut)??;
    Ok(())
}

struct ShadowMetrics {
    nodes: IntGaugeVec,
    hourly_cost: GaugeVec,
    excluded_nodes: IntGaugeVec,
}

impl ShadowMetrics {
    fn register(registry: &Registry) -> prometheus::Result<Self> {
        let nodes = Opts::new("berth_shadow_nodes", "The nodes that berth could replace, and those that it would run.");
        let cost = Opts::new("berth_shadow_hourly_cost_dollars", "What the nodes of each side cost an hour.");
        let excluded_nodes = Opts::new("berth_shadow_left_out_nodes", "The nodes that count on neither side.");
        let metrics = Self {
            nodes: IntGaugeVec::new(nodes, &["side"])?,
            hourly_cost: GaugeVec::new(cost, &["side"])?,
            excluded_nodes: IntGaugeVec::new(excluded_nodes, &["cause"])?,
        };
        registry.register(Box::new(metrics.nodes.clone()))?;
        registry.register(Box::new(metrics.hourly_cost.clone()))?;
        registry.register(Box::new(metrics.excluded_nodes.clone()))?;
        Ok(metrics)
    }

    fn record_comparison(&self, comparison: &Comparison) {
        for (side, node_set) in [("present", &comparison.present), ("planned", &comparison.planned)] {
            self.nodes.with_label_values(&[side]).set(node_set.nodes as i64);
            self.hourly_cost.with_label_values(&[side]).set(node_set.hourly_cost.0.dollars());
        }
        for reason in ExclusionReason::iter() {
            let nodes = comparison.excluded_nodes.iter().find(|it| it.reason == reason).map_or(0, |it| it.nodes);
            self.excluded_nodes.with_label_values(&[<&str>::from(reason)]).set(nodes as i64);
        }
    }
}
