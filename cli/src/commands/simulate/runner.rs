//! Replays configurations in parallel, and shows their progress on standard error.

use std::{
    io::{IsTerminal, stderr},
    sync::{
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

use berth_simulator::{
    replay_trace,
    report::{Report, ReportInput},
};
use itertools::Itertools;

use super::{configuration::Configuration, outcome::Outcome};
use crate::numbers::format_duration;

const TERMINAL_PROGRESS_INTERVAL: Duration = Duration::from_secs(1);
const LOG_PROGRESS_INTERVAL: Duration = Duration::from_secs(10);

/// Returns the outcomes in the order of `configurations`.
pub fn run_all(configurations: &[Configuration]) -> Vec<Outcome> {
    let thread_count = thread::available_parallelism().map_or(1, usize::from).min(configurations.len());
    let (next_index, replayed_millis) = (&AtomicUsize::new(0), &AtomicU64::new(0));
    let total_duration = configurations.iter().filter_map(|it| it.trace.steps.last()).map(|step| step.offset).sum();
    let (sender, receiver) = mpsc::channel();
    let mut outcomes = Vec::new();
    thread::scope(|scope| {
        for sender in std::iter::repeat_n(sender, thread_count) {
            scope.spawn(move || {
                let indices = std::iter::repeat_with(|| next_index.fetch_add(1, Relaxed));
                for index in indices.take_while(|index| *index < configurations.len()) {
                    _ = sender.send((index, run_configuration(&configurations[index], replayed_millis)));
                }
            });
        }
        let progress = Progress { is_terminal: stderr().is_terminal(), start_time: Instant::now(), total_duration };
        loop {
            match receiver.recv_timeout(progress.get_interval()) {
                Ok(outcome) => outcomes.push(outcome),
                Err(RecvTimeoutError::Timeout) => progress.show(Duration::from_millis(replayed_millis.load(Relaxed))),
                Err(RecvTimeoutError::Disconnected) => break progress.clear(),
            }
        }
    });
    outcomes.into_iter().sorted_by_key(|(index, _)| *index).map(|(_, outcome)| outcome).collect()
}

fn run_configuration(configuration: &Configuration, replayed_millis: &AtomicU64) -> Outcome {
    let Configuration { trace, options, .. } = configuration;
    let mut previous_millis = 0;
    let history = replay_trace(trace, options, &mut |offset| {
        let millis = (offset.as_millis() as u64).max(previous_millis);
        replayed_millis.fetch_add(millis - std::mem::replace(&mut previous_millis, millis), Relaxed);
    });
    Outcome::new(configuration, Report::new(&ReportInput { trace, history: &history, options }))
}

struct Progress {
    is_terminal: bool,
    start_time: Instant,
    /// The sum of the traces' lengths.
    total_duration: Duration,
}

impl Progress {
    fn get_interval(&self) -> Duration {
        if self.is_terminal { TERMINAL_PROGRESS_INTERVAL } else { LOG_PROGRESS_INTERVAL }
    }

    fn show(&self, replayed: Duration) {
        let percent = replayed.as_millis() * 100 / self.total_duration.as_millis().max(1);
        let elapsed = format_duration(Duration::from_secs(self.start_time.elapsed().as_secs()));
        self.clear();
        eprint!("Simulated {percent}% in {elapsed}{}", if self.is_terminal { "" } else { "\n" });
    }

    fn clear(&self) {
        if self.is_terminal {
            eprint!("\r\x1b[K");
        }
    }
}
