//! The EC2 token buckets of an account with default limits.

use std::{collections::BTreeMap, num::NonZeroU32};

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};

use super::wire::{ApiError, Parameters, fail};

#[derive(Default)]
pub struct RateLimiters(BTreeMap<String, DefaultDirectRateLimiter>);

impl RateLimiters {
    pub fn acquire_request(&mut self, operation: &str, request: &Parameters) -> Result<(), ApiError> {
        let is_filtered =
            ["Filter", "MaxResults", "InstanceId"].iter().any(|parameter| request.get_child(parameter).is_some());
        match operation {
            "RunInstances" => self.acquire(operation, (5, 2), 1),
            "TerminateInstances" => self.acquire(operation, (100, 5), 1),
            "DescribeInstances" if !is_filtered => self.acquire("unfiltered", (50, 10), 1),
            _ if operation.starts_with("Describe") => self.acquire(operation, (100, 20), 1),
            _ => self.acquire(operation, (50, 5), 1),
        }
    }

    pub fn acquire_launch(&mut self) -> Result<(), ApiError> {
        self.acquire("launched instances", (1000, 2), 1)
    }

    pub fn acquire_terminations(&mut self, count: usize) -> Result<(), ApiError> {
        self.acquire("terminated instances", (1000, 20), count as u32)
    }

    fn acquire(
        &mut self,
        bucket: &str,
        (burst, refill_per_second): (u32, u32),
        token_count: u32,
    ) -> Result<(), ApiError> {
        let to_nonzero = |count| NonZeroU32::new(count).unwrap_or(NonZeroU32::MIN);
        let quota = Quota::per_second(to_nonzero(refill_per_second)).allow_burst(to_nonzero(burst));
        match self
            .0
            .entry(bucket.to_owned())
            .or_insert_with(|| RateLimiter::direct(quota))
            .check_n(to_nonzero(token_count))
        {
            Ok(Ok(())) => Ok(()),
            _ => fail("RequestLimitExceeded", "Request limit exceeded."),
        }
    }
}
