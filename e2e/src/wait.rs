//! Waiting on a condition.

use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::time::{Instant, sleep, timeout_at};

/// Allows for a heavily loaded machine.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);
const MIN_RETRY_DELAY: Duration = Duration::from_millis(50);

/// Tries until `attempt` succeeds. After two minutes it fails with `description` and the last error.
pub async fn retry_until_ok<T>(description: &str, attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    retry_with_timeout(DEFAULT_TIMEOUT, description, attempt).await
}

pub async fn retry_with_timeout<T>(
    timeout: Duration,
    description: &str,
    mut attempt: impl AsyncFnMut() -> Result<T>,
) -> Result<T> {
    let deadline = Instant::now() + timeout;
    let mut last_error = anyhow!("no answer");
    while Instant::now() < deadline {
        let started = Instant::now();
        match timeout_at(deadline, attempt()).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => last_error = error,
            Err(_) => break,
        }
        // A costly check must not starve the work that it waits for.
        sleep((started.elapsed() * 3).clamp(MIN_RETRY_DELAY, Duration::from_secs(2))).await;
    }
    Err(last_error.context(format!("waited {timeout:?} for {description}")))
}

/// Like `retry_until_ok`, for a boolean `condition`.
pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    retry_until_ok(description, async || condition().await?.then_some(()).ok_or_else(|| anyhow!("it has not happened")))
        .await
}
