//! The client-side rate limit of a Kubernetes component.

use std::time::Duration;

use berth_autoscaler::add_duration;
use jiff::Timestamp;

/// A token bucket.
pub struct RateLimiter {
    interval: Duration,
    burst: u32,
    /// When the bucket is full again.
    full_time: Timestamp,
}

impl RateLimiter {
    pub fn new(requests_per_second: u32, burst: u32) -> Self {
        Self { interval: Duration::from_secs(1) / requests_per_second, burst, full_time: Timestamp::UNIX_EPOCH }
    }

    /// Takes `count` tokens, and returns when they are available.
    pub fn reserve(&mut self, count: u32, now: Timestamp) -> Timestamp {
        self.full_time = add_duration(self.full_time.max(now), self.interval * count);
        now.max(self.full_time - self.interval * self.burst)
    }
}
