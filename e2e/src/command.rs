//! Runs a command to completion.

use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use tokio::{io::AsyncWriteExt, process::Command};

/// Returns what the command printed, standard output first, or fails with that.
pub(crate) async fn run(command: &mut Command, input: &str) -> Result<String> {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let mut stdin = child.stdin.take().context("the command has no input")?;
    // A command that fails before it has read its input prints its own error, so a write error is ignored.
    let write_input = async move { stdin.write_all(input.as_bytes()).await };
    let (_, output) = tokio::join!(write_input, child.wait_with_output());
    let output = output?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    ensure!(output.status.success(), "{}", text.trim_end());
    Ok(text)
}
