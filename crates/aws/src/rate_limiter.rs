//! Client-side token buckets that mirror EC2's API rate limits, so that berth waits instead of being throttled.

use std::{collections::BTreeMap, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

/// The capacity of the resource token buckets, which limits the instances that one call can launch or terminate.
pub const MAX_INSTANCES_PER_CALL: u32 = 1000;

pub struct RateLimiter {
    requests: Mutex<BTreeMap<&'static str, TokenBucket>>,
    pub launches: TokenBucket,
    pub terminations: TokenBucket,
}

impl Default for RateLimiter {
    fn default() -> Self {
        Self {
            requests: Mutex::default(),
            launches: TokenBucket::new(MAX_INSTANCES_PER_CALL, 2),
            terminations: TokenBucket::new(MAX_INSTANCES_PER_CALL, 20),
        }
    }
}

impl RateLimiter {
    pub async fn acquire_request_token(&self, action: &'static str) {
        // A fifth of each burst is left for the SDK's retries and for the account's other users.
        let (capacity, refill) = match action.split_once(':') {
            Some(("ec2", "TerminateInstances")) => (80, 5),
            Some(("ec2", operation)) if operation.starts_with("Describe") => (80, 20),
            Some(("ec2", _)) => (40, 5),
            _ => return,
        };
        let ready_time = self
            .requests
            .lock()
            .entry(action)
            .or_insert_with(|| TokenBucket::new(capacity, refill))
            .reserve(1, Instant::now());
        wait_until(ready_time).await;
    }
}

/// A token bucket with refunds, since instances that EC2 fails to launch consume no tokens.
pub struct TokenBucket {
    capacity: u32,
    /// The time to refill one token.
    refill_interval: Duration,
    full_time: Mutex<Instant>,
}

impl TokenBucket {
    fn new(capacity: u32, refill_per_second: u32) -> Self {
        Self {
            capacity,
            refill_interval: Duration::from_secs(1) / refill_per_second,
            full_time: Mutex::new(Instant::now()),
        }
    }

    pub async fn acquire(&self, token_count: u32) {
        wait_until(self.reserve(token_count, Instant::now())).await;
    }

    pub fn refund(&self, token_count: u32) {
        let mut full_time = self.full_time.lock();
        *full_time = full_time.checked_sub(self.refill_interval * token_count).unwrap_or_else(Instant::now);
    }

    /// Reserves `token_count` tokens. Returns the time at which they are available, or `None` if they are at `now`.
    fn reserve(&self, token_count: u32, now: Instant) -> Option<Instant> {
        let mut full_time = self.full_time.lock();
        *full_time = now.max(*full_time) + self.refill_interval * token_count;
        let delay = (*full_time - now).saturating_sub(self.refill_interval * self.capacity);
        (!delay.is_zero()).then(|| now + delay)
    }
}

async fn wait_until(ready_time: Option<Instant>) {
    if let Some(ready_time) = ready_time {
        sleep_until(ready_time).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_the_burst_tokens_come_at_the_refill_rate() {
        let (bucket, now) = (TokenBucket::new(1000, 2), Instant::now());
        assert_eq!(bucket.reserve(1000, now), None);
        assert_eq!(bucket.reserve(10, now), Some(now + Duration::from_secs(5)));
        assert_eq!(bucket.reserve(10, now + Duration::from_secs(10)), None);
    }

    #[test]
    fn refunded_tokens_do_not_delay_the_next_launch() {
        let (bucket, now) = (TokenBucket::new(1000, 2), Instant::now());
        bucket.reserve(900, now);
        bucket.refund(900);
        assert_eq!(bucket.reserve(900, now), None);
    }
}
