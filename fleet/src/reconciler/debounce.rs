//! Delays the scheduling of a new group until its set of objects is stable.

use std::time::Duration;

use itertools::Itertools;
use rustc_hash::FxHashMap;
use tokio::time::Instant;

use crate::model::{ObjectGroup, compute_digest};

#[derive(Clone, Copy)]
struct DebounceTimer {
    /// A digest of the keys of the group's objects. A change restarts the timer.
    keys_digest: u64,
    deadline: Instant,
}

pub struct GroupDebouncer {
    settle_time: Duration,
    timers_by_group: FxHashMap<String, DebounceTimer>,
}

impl GroupDebouncer {
    pub fn new(settle_time: Duration) -> Self {
        Self { settle_time, timers_by_group: FxHashMap::default() }
    }

    /// Keeps a timer for each of `new_groups` that is defined by a label, and drops all other timers.
    pub fn observe_groups<'a>(&mut self, new_groups: impl Iterator<Item = &'a ObjectGroup>) {
        let timers = new_groups.filter(|group| group.label.is_some()).map(|group| {
            let keys_digest = compute_digest(group.objects.iter().map(|object| &object.key).collect_vec());
            let running = self.timers_by_group.get(&group.id).copied().filter(|timer| timer.keys_digest == keys_digest);
            let start_timer = || DebounceTimer { keys_digest, deadline: Instant::now() + self.settle_time };
            (group.id.clone(), running.unwrap_or_else(start_timer))
        });
        self.timers_by_group = timers.collect();
    }

    pub fn is_settled(&self, group: &ObjectGroup) -> bool {
        self.timers_by_group.get(&group.id).is_none_or(|timer| timer.deadline <= Instant::now())
    }

    pub fn list_deadlines(&self) -> impl Iterator<Item = Instant> {
        self.timers_by_group.values().map(|timer| timer.deadline)
    }
}
