//! Tracks the actions that are in flight. Each key runs one sequence of actions, which stops at its first failure. A
//! failed sequence is not repeated: after a backoff, a later pass decides anew.

use std::collections::VecDeque;

use jiff::Timestamp;

use crate::{
    Map, Now,
    action::{Action, ActionError, ActionKey, ActionRequest},
    add_duration,
    backoff::Backoff,
    elapsed,
    state::{ClusterState, Key},
    timeouts::{
        ACTION_BACKOFF_TTL, ACTION_RETRY_DELAY, CONFLICT_RETRY_DELAY, DELETION_OBSERVATION_TIMEOUT,
        EVICTION_OBSERVATION_TIMEOUT,
    },
};

const MAX_RETRY_EXPONENT: u32 = 4;

/// How a sequence goes on after an action has succeeded.
pub enum Continuation {
    /// With the rest of the sequence.
    Proceed,
    /// With these actions, and then the rest.
    Insert(Vec<Action>),
    /// With the rest, and the key stays busy until the cache shows the effect of the action.
    Expect(Expectation),
    Stop,
}

/// A change that a watch has yet to deliver.
pub enum Expectation {
    PodTerminating { key: Key, uid: Key },
    NodeDeleted(Key),
    LaunchDeleted(String),
}

impl Expectation {
    fn is_met(&self, state: &ClusterState) -> bool {
        match self {
            Self::PodTerminating { key, uid } => {
                state.pods.get(key).is_none_or(|pod| pod.uid != *uid || pod.is_terminating())
            }
            Self::NodeDeleted(name) => state.nodes.get(name).is_none(),
            Self::LaunchDeleted(name) => state.launches.get(name).is_none(),
        }
    }

    fn get_deadline(&self, now: Timestamp) -> Timestamp {
        match self {
            Self::PodTerminating { .. } => add_duration(now, EVICTION_OBSERVATION_TIMEOUT),
            Self::NodeDeleted(_) | Self::LaunchDeleted(_) => add_duration(now, DELETION_OBSERVATION_TIMEOUT),
        }
    }
}

#[derive(Default)]
pub struct ActionQueue {
    /// The first action of each sequence is in flight.
    sequences: Map<ActionKey, VecDeque<Action>>,
    /// The keys that stay busy until a deadline, or until an expectation is met.
    blocked: Map<ActionKey, (Timestamp, Option<Expectation>)>,
    backoffs: Map<ActionKey, Backoff>,
    requests: Vec<ActionRequest>,
}

impl ActionQueue {
    pub fn is_busy(&self, key: &ActionKey) -> bool {
        self.sequences.contains_key(key) || self.blocked.contains_key(key)
    }

    /// Requests the first of `actions`. `key` must not have an action in flight.
    pub fn start(&mut self, key: ActionKey, mut actions: VecDeque<Action>) {
        while let Some(event) = actions.pop_front_if(|action| matches!(action, Action::RecordEvent(_))) {
            self.send(event);
        }
        let Some(action) = actions.front().cloned() else {
            self.backoffs.remove(&key);
            return;
        };
        self.requests.push(ActionRequest { key: Some(key.clone()), action });
        self.sequences.insert(key, actions);
    }

    /// Requests an action whose result does not matter.
    pub fn send(&mut self, action: Action) {
        self.requests.push(ActionRequest { key: None, action });
    }

    pub fn take_requests(&mut self) -> Vec<ActionRequest> {
        std::mem::take(&mut self.requests)
    }

    /// Removes the sequence of `key`, and returns the action that was in flight and the rest.
    pub fn take_sequence(&mut self, key: &ActionKey) -> Option<(Action, VecDeque<Action>)> {
        let mut sequence = self.sequences.remove(key)?;
        Some((sequence.pop_front()?, sequence))
    }

    pub fn resume(&mut self, key: ActionKey, continuation: Continuation, rest: VecDeque<Action>, now: Timestamp) {
        let actions = match continuation {
            Continuation::Proceed => rest,
            Continuation::Insert(actions) => actions.into_iter().chain(rest).collect(),
            Continuation::Expect(expectation) => {
                self.blocked.insert(key.clone(), (expectation.get_deadline(now), Some(expectation)));
                rest
            }
            Continuation::Stop => VecDeque::new(),
        };
        self.start(key, actions);
    }

    pub fn record_failure(&mut self, key: ActionKey, error: &ActionError, now: &Now) {
        let deadline = match error {
            ActionError::Stale(_) => {
                self.backoffs.remove(&key);
                add_duration(now.time(), CONFLICT_RETRY_DELAY)
            }
            ActionError::Failed(_) => {
                let backoff = self.backoffs.entry(key.clone()).or_default();
                backoff.record_failure(ACTION_RETRY_DELAY, MAX_RETRY_EXPONENT, now);
                backoff.until
            }
        };
        self.blocked.insert(key, (deadline, None));
    }

    /// Frees the keys whose deadline has passed or whose expectation is met.
    pub fn unblock_keys(&mut self, state: &ClusterState, now: &Now) {
        self.blocked.retain(|_, (deadline, expectation)| {
            !expectation.as_ref().is_some_and(|expectation| expectation.is_met(state)) && !now.has_reached(*deadline)
        });
        self.backoffs.retain(|_, backoff| elapsed(backoff.until, now.time()) < ACTION_BACKOFF_TTL);
    }
}
