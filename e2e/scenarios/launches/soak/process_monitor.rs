//! Keeps berth's processes running, and samples their resident memory once a second.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use anyhow::{Result, ensure};
use itertools::Itertools;
use tokio::time::{Instant, sleep};

use crate::harness::Scenario;

#[derive(Default)]
pub struct ProcessMonitor {
    memory_samples: BTreeMap<(String, u32), Vec<(Instant, u64)>>,
    pub exit_count: usize,
}

impl ProcessMonitor {
    /// Restarts processes as a kubelet would. Only a lost lease may end one.
    pub async fn supervise(&mut self, cluster: &Scenario) -> Result<Infallible> {
        loop {
            sleep(Duration::from_secs(1)).await;
            for server in cluster.servers() {
                if server.exit_status().is_some() {
                    ensure!(
                        server.read_log_tail(3).contains("lost the lease"),
                        "{} ended:\n{}",
                        server.name(),
                        server.read_log_tail(9)
                    );
                    self.exit_count += 1;
                    server.start()?;
                } else if let (Some(pid), Ok(usage)) = (server.pid(), server.get_resource_usage()) {
                    let samples = self.memory_samples.entry((server.name().to_owned(), pid)).or_default();
                    samples.push((Instant::now(), usage.resident_bytes));
                }
            }
        }
    }

    /// Ignores the first quarter of each process's lifetime as warm-up. The median of the last quarter may exceed that
    /// of the second by 10%.
    pub fn check_memory_is_stable(&self, min_lifetime: Duration) -> Result<()> {
        let long_lived = self
            .memory_samples
            .iter()
            .filter(|(_, samples)| samples[samples.len() - 1].0 - samples[0].0 >= min_lifetime)
            .collect_vec();
        let measured_count = long_lived.iter().map(|((name, _), _)| name).unique().count();
        for ((name, _), samples) in long_lived {
            let median =
                |part: &[(Instant, u64)]| part.iter().map(|it| it.1).sorted().nth(part.len() / 2).unwrap() / 1024;
            let quarters = samples.chunks(samples.len().div_ceil(4)).map(median).collect_vec();
            println!("{name}: {quarters:?} KiB over {:.0?}", samples[samples.len() - 1].0 - samples[0].0);
            ensure!(quarters[3] * 10 <= quarters[1] * 11, "the memory of {name} grows");
        }
        ensure!(measured_count == 4, "only {measured_count} processes lived long enough to judge their memory");
        Ok(())
    }
}
