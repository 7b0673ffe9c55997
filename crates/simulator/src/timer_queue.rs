//! The queue of a discrete-event simulation.

use std::collections::BTreeMap;

use jiff::Timestamp;

/// Timers fire in order of time, and then in order of insertion.
pub struct TimerQueue<T> {
    timers: BTreeMap<(Timestamp, u64), T>,
    insertion_count: u64,
}

impl<T> Default for TimerQueue<T> {
    fn default() -> Self {
        Self { timers: BTreeMap::new(), insertion_count: 0 }
    }
}

impl<T> TimerQueue<T> {
    pub fn push(&mut self, time: Timestamp, timer: T) {
        self.insertion_count += 1;
        self.timers.insert((time, self.insertion_count), timer);
    }

    /// Pushes `timer` unless `time` is `None`.
    pub fn push_optional(&mut self, time: Option<Timestamp>, timer: T) {
        if let Some(time) = time {
            self.push(time, timer);
        }
    }

    pub fn peek(&self) -> Option<(Timestamp, &T)> {
        self.timers.first_key_value().map(|((time, _), timer)| (*time, timer))
    }

    pub fn pop(&mut self) -> Option<T> {
        self.timers.pop_first().map(|(_, timer)| timer)
    }
}
