//! Exponential backoff.

use crate::Now;
use std::time::Duration;

use jiff::Timestamp;

use crate::add_duration;

#[derive(Clone, Copy, Debug, Default)]
pub struct Backoff {
    failure_count: u32,
    pub until: Timestamp,
}

impl Backoff {
    /// Waits `base * 2^failure_count`, at most `base * 2^max_exponent`. A failure during the wait does not extend it.
    pub fn record_failure(&mut self, base: Duration, max_exponent: u32, now: &Now) {
        if !self.is_active(now) {
            self.until = add_duration(now.time(), base.saturating_mul(1 << self.failure_count.min(max_exponent)));
            self.failure_count += 1;
        }
    }

    pub fn is_active(&self, now: &Now) -> bool {
        !now.has_reached(self.until)
    }
}
