//! Waits until the cluster reaches a steady state.

use std::time::{Duration, Instant};

use anyhow::Result;
use berth_e2e::Sandbox;

use crate::get_hourly_cost;

/// Long enough for several searches for a consolidation.
const STABILITY_WINDOW: Duration = Duration::from_secs(40);

/// Waits until no node is in transition, and no pod is evicted and the cost is constant for `STABILITY_WINDOW`.
/// Returns the time until the last change, or `None` if that exceeds `timeout`.
pub async fn wait_for_steady_state(sandbox: &Sandbox, timeout: Duration) -> Result<Option<Duration>> {
    let (start_time, mut last_change_time, mut previous) = (Instant::now(), Instant::now(), None);
    while last_change_time.elapsed() < STABILITY_WINDOW {
        if last_change_time - start_time > timeout {
            return Ok(None);
        }
        let mut transitioning_count = 0.0;
        for state in ["booting", "starting", "leaving"] {
            transitioning_count += sandbox.scaler().sum_metric(&format!(r#"berth_nodes{{state="{state}""#)).await?;
        }
        let current = (count_evictions(sandbox).await?, get_hourly_cost(sandbox));
        if previous.replace(current).is_some_and(|previous| previous != current) || transitioning_count > 0.0 {
            last_change_time = Instant::now();
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    Ok(Some(last_change_time - start_time))
}

pub async fn count_evictions(sandbox: &Sandbox) -> Result<f64> {
    sandbox.scaler().sum_metric("berth_evictions_total").await
}
