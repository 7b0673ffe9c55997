//! The async runtime and signal handling, for the commands that use the network.

use std::process::{ExitCode, Termination};

use anyhow::{Context, anyhow};
use futures::future::BoxFuture;
use tokio::signal::unix::{SignalKind, signal};

/// Runs an asynchronous command. Offline commands skip this, and so start no threads.
pub fn block_on(command: impl Future<Output = anyhow::Result<impl Termination>>) -> anyhow::Result<ExitCode> {
    let provider = rustls::crypto::aws_lc_rs::default_provider();
    provider.install_default().map_err(|_| anyhow!("a TLS provider is already installed"))?;
    let runtime = tokio::runtime::Runtime::new().context("cannot start the runtime")?;
    runtime.block_on(command).map(Termination::report)
}

/// Starts listening for SIGINT and SIGTERM. The future completes at the first of them.
pub fn listen_for_shutdown() -> anyhow::Result<BoxFuture<'static, ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(Box::pin(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }))
}
