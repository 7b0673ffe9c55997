//! Time as an argument.

use std::{cell::Cell, time::Duration};

use jiff::Timestamp;

/// The time of one reconcile pass. It records the earliest future deadline that the pass compares it with, which is the
/// first moment at which the same state could lead to another decision.
#[derive(Debug)]
pub struct Now {
    time: Timestamp,
    next_deadline: Cell<Option<Timestamp>>,
}

impl Now {
    pub fn new(time: Timestamp) -> Self {
        Self { time, next_deadline: Cell::new(None) }
    }

    /// For storing. A comparison must use [`Self::has_reached`], or no pass would run when its result changes.
    pub fn time(&self) -> Timestamp {
        self.time
    }

    pub fn has_reached(&self, deadline: Timestamp) -> bool {
        let is_reached = deadline <= self.time;
        if !is_reached {
            self.requeue_at(deadline);
        }
        is_reached
    }

    pub fn has_elapsed(&self, start: Timestamp, duration: Duration) -> bool {
        duration.is_zero() || self.has_reached(add_duration(start, duration))
    }

    /// Requests another pass no later than `deadline`.
    pub fn requeue_at(&self, deadline: Timestamp) {
        self.next_deadline.update(|earliest| Some(earliest.map_or(deadline, |earliest| earliest.min(deadline))));
    }

    pub fn requeue_after(&self, delay: Duration) {
        self.requeue_at(add_duration(self.time, delay));
    }

    pub fn next_deadline(&self) -> Option<Timestamp> {
        self.next_deadline.get()
    }
}

/// The time from `start` to `end`, or zero.
pub fn elapsed(start: Timestamp, end: Timestamp) -> Duration {
    end.duration_since(start).try_into().unwrap_or_default()
}

/// `start + duration`, saturating.
pub fn add_duration(start: Timestamp, duration: Duration) -> Timestamp {
    start.checked_add(duration).unwrap_or(Timestamp::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_deadline_is_the_earliest_future_one_that_was_checked() {
        let start = Timestamp::UNIX_EPOCH;
        let now = Now::new(add_duration(start, Duration::from_secs(10)));
        assert!(now.has_elapsed(start, Duration::from_secs(10)));
        assert_eq!(now.next_deadline(), None);
        assert_eq!([60, 20, 30].map(|seconds| now.has_elapsed(start, Duration::from_secs(seconds))), [false; 3]);
        assert_eq!(now.next_deadline(), Some(add_duration(start, Duration::from_secs(20))));
    }
}
