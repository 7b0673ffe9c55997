//! The CPU and memory usage of a process, from `/proc`.

use std::{fs, time::Duration};

use anyhow::{Context, Result};

use crate::Process;

/// `USER_HZ` is 100 on x86-64.
const CLOCK_TICK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug)]
pub struct ResourceUsage {
    /// In user and kernel mode, on all threads.
    pub cpu: Duration,
    pub resident_bytes: u64,
    pub peak_bytes: u64,
}

impl Process {
    pub fn get_resource_usage(&self) -> Result<ResourceUsage> {
        let pid = self.pid().with_context(|| format!("{} is not running", self.name()))?;
        let read = |file| fs::read_to_string(format!("/proc/{pid}/{file}"));
        let (stat, status) = (read("stat")?, read("status")?);
        // The name, in brackets, may hold spaces.
        let after_name = stat.rsplit(") ").next().unwrap_or_default();
        let ticks = after_name.split(' ').skip(11).take(2).map(str::parse::<u32>).sum::<Result<u32, _>>()?;
        let read_bytes = |field| {
            let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"));
            anyhow::Ok(line.with_context(|| format!("{} has ended", self.name()))?.trim().parse::<u64>()? * 1024)
        };
        Ok(ResourceUsage {
            cpu: CLOCK_TICK * ticks,
            resident_bytes: read_bytes("VmRSS:")?,
            peak_bytes: read_bytes("VmHWM:")?,
        })
    }
}
