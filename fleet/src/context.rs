//! The configuration and the handles that the leader's tasks share.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use berth_runtime::{event_recorder::EventRecorder, leader_election::LeadershipDeadline};
use kube::Client;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::{
    metrics::FleetMetrics,
    readiness::Readiness,
    scheduler::SchedulerOptions,
    state::{ControllerState, MemberCache, StateUpdate, UpdateReceiver},
};

pub struct ControllerOptions {
    pub scheduler: SchedulerOptions,
    /// Whether pod templates are opted in to berth on the members.
    pub opts_in_pods: bool,
    /// The debounce period: a new group is scheduled once its set of objects has been unchanged for this long.
    pub settle_time: Duration,
    pub metrics_address: SocketAddr,
    /// Unique among running processes. A leader that restarts with the same identity reacquires the Lease immediately.
    pub identity: String,
}

#[derive(Debug, thiserror::Error)]
#[error("this process is no longer the leader")]
pub struct NotLeaderError;

pub struct ControllerContext {
    pub hub: Client,
    /// The cluster ID of the hub, which labels its propagated objects.
    pub hub_id: String,
    pub options: ControllerOptions,
    pub metrics: FleetMetrics,
    pub event_recorder: EventRecorder,
    pub leadership_deadline: Mutex<LeadershipDeadline>,
    pub readiness: Readiness,
    update_sender: mpsc::UnboundedSender<StateUpdate>,
}

impl ControllerContext {
    pub fn new(hub: Client, hub_id: String, options: ControllerOptions) -> (Arc<Self>, UpdateReceiver) {
        let (update_sender, update_receiver) = mpsc::unbounded_channel();
        let context = Self {
            hub,
            hub_id,
            options,
            metrics: FleetMetrics::default(),
            event_recorder: EventRecorder::new("fleet", "Place"),
            leadership_deadline: Mutex::new(LeadershipDeadline::ended()),
            readiness: Readiness::default(),
            update_sender,
        };
        (context.into(), update_receiver)
    }

    /// Applies `update` to the state before the next reconciliation.
    pub fn send_update(&self, update: impl FnOnce(&mut ControllerState) + Send + 'static) {
        // The receiver is closed only during shutdown.
        let _ = self.update_sender.send(Box::new(update));
    }

    /// Applies `update` to the cache of the member `cluster`, unless it has been removed by then.
    pub fn send_member_update(&self, cluster: &str, update: impl FnOnce(&mut MemberCache) + Send + 'static) {
        let cluster = cluster.to_owned();
        self.send_update(move |state| state.members.get_mut(&cluster).map_or((), update));
    }

    /// A suspended process may resume after another has acquired the Lease, so every write checks this first.
    pub fn ensure_leader(&self) -> Result<(), NotLeaderError> {
        if self.leadership_deadline.lock().has_ended() { Err(NotLeaderError) } else { Ok(()) }
    }
}
