//! Runs an autoscaler against the model on a virtual clock.
//!
//! The clock jumps to the next deadline or event, and a reconcile pass runs only after an event or at `requeue_at`. So a
//! missing deadline stalls a test, and a busy loop exceeds `MAX_PASS_COUNT`.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use berth_autoscaler::{
    Autoscaler, AutoscalerOptions, Event,
    action::{Action, ActionError, ActionRequest},
    add_duration,
    state::{KindVisitor, ResourceEvent, WatchEvent, Watched, visit_kinds},
};
use berth_cloudprovider::CloudProvider;
use berth_config::Settings;
use itertools::Itertools;
use jiff::Timestamp;
use serde::de::DeserializeOwned;

use crate::{
    cluster::{Cluster, RELEASE},
    executor::{execute_action, poll_once},
    store::{ObjectStore, decode},
};

pub const TIMEOUT: Duration = Duration::from_mins(30);
const ACTION_LATENCY: Duration = Duration::from_millis(20);
const MAX_PASS_COUNT: usize = 2000;

/// What happens after an action has taken effect.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The reply arrives, and the process restarts before any further action is sent.
    Restart,
    /// The process restarts before the reply arrives. Its other requests still take effect.
    RestartBeforeReply,
    /// The process keeps running, and gets an error instead of the reply.
    LostReply,
}

pub struct Simulation {
    pub cluster: Cluster,
    pub settings: Arc<Settings>,
    /// The requests in flight, each with the time at which it is executed.
    pub requests: VecDeque<(Timestamp, ActionRequest)>,
    pub executed_actions: Vec<(Timestamp, Action)>,
    /// The fault that follows the action with this index in `executed_actions`.
    pub fault: Option<(usize, Fault)>,
    pub pass_count: usize,
    /// The lowest number of available pods since a test set this field.
    pub min_available_pods: usize,
    seed: u64,
    /// `None` between a crash and the next start.
    process: Option<Process>,
}

struct Process {
    autoscaler: Autoscaler,
    requeue_at: Option<Timestamp>,
    watched_version: usize,
    received_receipts: Vec<String>,
}

impl Process {
    fn handle_event(&mut self, event: Event, now: Timestamp) {
        self.autoscaler.handle_event(event, now);
        self.requeue_at = Some(now);
    }
}

/// Sends each kind's changes after `version`, or a full list if that is `None`.
struct Informers<'a> {
    process: &'a mut Process,
    store: &'a ObjectStore,
    version: Option<usize>,
}

impl KindVisitor for Informers<'_> {
    fn visit<K: Watched + DeserializeOwned>(&mut self)
    where
        ResourceEvent: From<WatchEvent<K>>,
    {
        let kind = K::kind(&());
        let mut send = |event: WatchEvent<K>| self.process.handle_event(Event::Resource(event.into()), self.store.now);
        if let Some(version) = self.version {
            for change in self.store.changes[version..].iter().filter(|change| change.object["kind"] == *kind) {
                let object = decode(&change.object);
                send(if change.is_deletion { WatchEvent::Deleted(object) } else { WatchEvent::Applied(object) });
            }
        } else {
            send(WatchEvent::ListStarted);
            self.store.list(&kind).iter().for_each(|object| send(WatchEvent::Applied(decode(object))));
            send(WatchEvent::ListFinished);
        }
        self.process.watched_version = self.store.changes.len();
    }
}

impl Simulation {
    pub fn new(seed: u64) -> Self {
        // Shorter than the defaults, since each simulated minute costs a garbage collection and consolidation searches.
        let mut settings = Settings::default();
        settings.scale_down.node_unneeded_duration.0 = Duration::from_secs(90);
        settings.scale_down.min_node_age.0 = Duration::from_mins(2);
        let settings = Arc::new(settings);
        let (requests, executed_actions, fault, pass_count, min_available_pods, process) = Default::default();
        let cluster = Cluster::new(&settings);
        Self { cluster, settings, requests, executed_actions, fault, pass_count, min_available_pods, seed, process }
    }

    pub fn now(&self) -> Timestamp {
        self.cluster.store.now
    }

    /// Discards the autoscaler and its requests. The next step starts a new one.
    pub fn restart_autoscaler(&mut self) {
        self.process = None;
        self.requests.clear();
    }

    pub fn run_for(&mut self, duration: Duration) {
        self.run(duration, |_| false);
    }

    #[track_caller]
    pub fn run_until(&mut self, condition: impl Fn(&Self) -> bool) {
        assert!(self.run(TIMEOUT, condition), "condition not met within {TIMEOUT:?}\n{}", self.describe_run());
    }

    /// The fault, the Kubernetes Events and the remaining objects, for a failure message.
    fn describe_run(&self) -> String {
        let events = self.executed_actions.iter().enumerate().filter_map(|(index, (time, action))| match action {
            Action::RecordEvent(event) => Some(format!("action {index} at {time}: {}", event.note)),
            _ => None,
        });
        let objects = ["Launch", "Node", "Pod"].into_iter().flat_map(|kind| self.cluster.store.list(kind));
        format!("fault: {:?}\n{}\n{}", self.fault, events.format("\n"), objects.format("\n"))
    }

    /// Returns whether `condition` was met within `timeout`.
    fn run(&mut self, timeout: Duration, condition: impl Fn(&Self) -> bool) -> bool {
        let end = add_duration(self.now(), timeout);
        loop {
            let next_event = self.cluster.run_controllers();
            let requeue_at = self.run_autoscaler();
            self.min_available_pods = self.min_available_pods.min(self.cluster.count_available_pods());
            if condition(self) {
                return true;
            }
            let next_action = self.requests.front().map(|(time, _)| *time);
            let next = [next_event, requeue_at, next_action].into_iter().flatten().min().filter(|time| *time <= end);
            self.cluster.set_time(next.unwrap_or(end).max(self.now()));
            if next.is_none() {
                return false;
            }
            self.execute_due_action();
        }
    }

    fn start_process(&mut self) -> Process {
        self.seed += 1;
        let (settings, cloud, metrics) = (self.settings.clone(), self.cluster.cloud.clone(), Arc::default());
        let options = AutoscalerOptions { settings, cloud, metrics, release: RELEASE.into(), seed: self.seed };
        let autoscaler = Autoscaler::new(options, self.now());
        let mut process = Process { autoscaler, requeue_at: None, watched_version: 0, received_receipts: Vec::new() };
        process.handle_event(Event::ReleasesListed(vec![RELEASE.into()]), self.now());
        visit_kinds(&mut Informers { process: &mut process, store: &self.cluster.store, version: None });
        process
    }

    /// Delivers new events, runs a pass if one is due, and returns the time of the next.
    fn run_autoscaler(&mut self) -> Option<Timestamp> {
        let (now, mut process) = (self.now(), self.process.take().unwrap_or_else(|| self.start_process()));
        let version = Some(process.watched_version);
        visit_kinds(&mut Informers { process: &mut process, store: &self.cluster.store, version });
        for message in poll_once(self.cluster.cloud.receive_messages()).unwrap() {
            if !process.received_receipts.contains(&message.receipt) {
                process.received_receipts.push(message.receipt.clone());
                process.handle_event(Event::Interruption(message), now);
            }
        }
        if process.requeue_at.is_some_and(|time| time <= now) {
            self.pass_count += 1;
            assert!(
                self.pass_count <= MAX_PASS_COUNT,
                "over {MAX_PASS_COUNT} passes at {now}\n{}",
                self.describe_run()
            );
            let result = process.autoscaler.reconcile(now);
            self.requests.extend(result.actions.into_iter().map(|it| (add_duration(now, ACTION_LATENCY), it)));
            process.requeue_at = result.requeue_at;
        }
        self.process.insert(process).requeue_at
    }

    fn execute_due_action(&mut self) {
        let now = self.now();
        let Some((_, ActionRequest { key, action })) = self.requests.pop_front_if(|(time, _)| *time <= now) else {
            return;
        };
        let mut result = execute_action(&mut self.cluster, &action);
        let fault = self.fault.filter(|(index, _)| *index == self.executed_actions.len()).map(|(_, fault)| fault);
        self.executed_actions.push((now, action));
        match fault {
            Some(Fault::LostReply) => result = Err(ActionError::Failed("timed out".into())),
            Some(Fault::RestartBeforeReply) => {
                self.process = None;
                self.requests.iter_mut().for_each(|(_, request)| request.key = None);
            }
            Some(Fault::Restart) | None => {}
        }
        if let Some((process, key)) = self.process.as_mut().zip(key) {
            process.handle_event(Event::ActionFinished(key, result), now);
        }
        if let Some(Fault::Restart) = fault {
            self.restart_autoscaler();
        }
    }
}
