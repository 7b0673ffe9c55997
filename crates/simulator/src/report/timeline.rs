//! Divides the measurement window into intervals.

use std::{ops::Range, time::Duration};

use berth_autoscaler::elapsed;
use jiff::Timestamp;

const MAX_INTERVAL_COUNT: u64 = 240;
const ROUND_STEP_SECONDS: [u64; 17] =
    [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21_600, 43_200, 86_400];

/// Intervals of equal length, of which the last may be shorter. Offsets count from the start of the window.
pub struct Intervals {
    start_time: Timestamp,
    pub duration: Duration,
    pub step: Duration,
}

impl Intervals {
    pub fn new(window: &Range<Timestamp>) -> Self {
        let duration = elapsed(window.start, window.end);
        let min_seconds = duration.as_secs().div_ceil(MAX_INTERVAL_COUNT);
        let seconds = ROUND_STEP_SECONDS.into_iter().find(|seconds| *seconds >= min_seconds).unwrap_or(min_seconds);
        Self { start_time: window.start, duration, step: Duration::from_secs(seconds) }
    }

    pub fn count(&self) -> usize {
        self.duration.as_nanos().div_ceil(self.step.as_nanos()) as usize
    }

    /// The offsets of the part of `start..end` that is in the window. Without an `end`, it lasts to the window's.
    pub fn clip(&self, start: Timestamp, end: Option<Timestamp>) -> Range<Duration> {
        let to_offset = |time| elapsed(self.start_time, time).min(self.duration);
        to_offset(start)..end.map_or(self.duration, to_offset)
    }

    /// The interval in which `time` lies, if it is in the window.
    pub fn find_index(&self, time: Timestamp) -> Option<usize> {
        let offset = (time >= self.start_time).then(|| elapsed(self.start_time, time));
        Some(self.get_index(offset.filter(|offset| *offset <= self.duration)?).min(self.count().checked_sub(1)?))
    }

    fn get_index(&self, offset: Duration) -> usize {
        (offset.as_nanos() / self.step.as_nanos()) as usize
    }

    pub fn get_range(&self, index: usize) -> Range<Duration> {
        self.step * index as u32..(self.step * (index as u32 + 1)).min(self.duration)
    }

    /// The index of each interval that `offsets` overlaps, with the fraction of the interval that it covers.
    pub fn list_overlaps(&self, offsets: Range<Duration>) -> impl Iterator<Item = (usize, f64)> {
        let indices = self.get_index(offsets.start)..self.count().min(self.get_index(offsets.end) + 1);
        indices.filter_map(move |index| {
            let interval = self.get_range(index);
            let overlap = offsets.end.min(interval.end).saturating_sub(offsets.start.max(interval.start));
            (!overlap.is_zero()).then(|| (index, overlap.div_duration_f64(interval.end - interval.start)))
        })
    }

    /// The mean, in each interval, of the sum of the values whose offsets cover a time.
    pub fn compute_means(&self, values: impl IntoIterator<Item = (Range<Duration>, f64)>) -> Vec<f64> {
        let mut means = vec![0.0; self.count()];
        for (offsets, value) in values {
            self.list_overlaps(offsets).for_each(|(index, fraction)| means[index] += value * fraction);
        }
        means.into_iter().map(round_amount).collect()
    }
}

pub fn get_hours(offsets: &Range<Duration>) -> f64 {
    offsets.end.saturating_sub(offsets.start).as_secs_f64() / 3600.0
}

/// Rounds to the precision of prices.
pub fn round_amount(amount: f64) -> f64 {
    // Adding zero turns the negative zero of an empty sum into zero.
    (amount * 1e6).round() / 1e6 + 0.0
}
