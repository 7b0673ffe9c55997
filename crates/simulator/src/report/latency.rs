//! The distribution of the time from a pod's creation until it runs.

use std::time::Duration;

use serde::Serialize;

use super::timeline::round_amount;

const BUCKET_SECONDS: [u64; 7] = [1, 5, 15, 30, 60, 120, 300];

/// In seconds. Percentiles are by nearest rank, and all are zero if no pod has started.
#[derive(Debug, Serialize)]
pub struct Latency {
    pub count: u64,
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub max: f64,
    pub mean: f64,
    pub histogram: Vec<LatencyBucket>,
}

/// The pods that no earlier bucket counts.
#[derive(Debug, Serialize)]
pub struct LatencyBucket {
    /// `None` for the last bucket.
    pub below: Option<u64>,
    pub count: u64,
}

impl Latency {
    pub fn new(mut durations: Vec<Duration>) -> Self {
        durations.sort_unstable();
        let get_percentile = |percent: usize| {
            let rank = (durations.len() * percent).div_ceil(100);
            rank.checked_sub(1).map_or(0.0, |index| round_amount(durations[index].as_secs_f64()))
        };
        let mut remaining = &durations[..];
        let histogram = BUCKET_SECONDS.map(Some).into_iter().chain([None]).map(|below| {
            let count = remaining.partition_point(|duration| below.is_none_or(|below| duration.as_secs() < below));
            remaining = &remaining[count..];
            LatencyBucket { below, count: count as u64 }
        });
        let [p50, p90, p99, max] = [50, 90, 99, 100].map(get_percentile);
        let mean = round_amount(durations.iter().sum::<Duration>().as_secs_f64() / durations.len().max(1) as f64);
        Self { count: durations.len() as u64, p50, p90, p99, max, mean, histogram: histogram.collect() }
    }
}
