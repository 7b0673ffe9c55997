//! `berth record`: writes a trace of a cluster for `berth simulate`. It only lists and watches.

use std::{
    fs::File,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use berth_scaler::inspector::ClusterInspector;
use berth_simulator::recorder::Recorder;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::{args::kubeconfig::KubeconfigArgs, process};

/// The resolution of a recording's times, and the most that a killed recorder loses.
const WRITE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct RecordArgs {
    /// The recording to create; - is standard output
    file: PathBuf,
    /// Stop after this time, such as 24h or 7d [default: at Ctrl-C]
    #[arg(long, value_parser = humantime::parse_duration)]
    duration: Option<Duration>,
    #[command(flatten)]
    cluster: KubeconfigArgs,
}

pub async fn run(RecordArgs { file, duration, cluster }: RecordArgs) -> Result<()> {
    let is_stdout = file == Path::new("-");
    if !is_stdout && file.exists() {
        bail!("{} exists; name a new file", file.display());
    }
    let recorder = Arc::new(Mutex::new(Recorder::default()));
    let observer = recorder.clone();
    let observe = Box::new(move |event: &_| observer.lock().handle_event(event, Timestamp::now()));
    let inspector =
        ClusterInspector::start_with_observer(cluster.create_client().await?, Arc::default(), observe).await?;

    let mut shutdown = process::listen_for_shutdown()?;
    let describe_error = || format!("cannot write {}", file.display());
    let mut output: Box<dyn Write> = if is_stdout {
        Box::new(io::stdout())
    } else {
        Box::new(File::create_new(&file).with_context(describe_error)?)
    };
    let mut write_lines = |take_lines: fn(&mut Recorder, Timestamp) -> serde_json::Result<String>| {
        let lines = take_lines(&mut recorder.lock(), Timestamp::now())?;
        output.write_all(lines.as_bytes()).and_then(|()| output.flush()).with_context(describe_error)
    };
    write_lines(Recorder::take_lines)?;
    eprintln!("Recording to {}. Press Ctrl-C to stop.", file.display());

    let (mut timeout, mut was_synced) = (std::pin::pin!(sleep(duration.unwrap_or(Duration::MAX))), true);
    loop {
        tokio::select! {
            () = &mut shutdown => break,
            () = &mut timeout => break,
            () = sleep(WRITE_INTERVAL) => {}
        }
        let is_synced = inspector.is_synced();
        if is_synced {
            write_lines(Recorder::take_lines)?;
        } else if was_synced && let Some(error) = inspector.get_recent_failure() {
            tracing::warn!("the recording pauses until the cluster is reachable: {:#}", anyhow::Error::from(error));
        }
        was_synced = is_synced;
    }
    write_lines(Recorder::take_last_lines)?;
    eprintln!("Replay it with: berth simulate --all --trace {}", file.display());
    Ok(())
}
