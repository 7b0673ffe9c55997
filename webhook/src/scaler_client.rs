//! The IPC client of the scaler. A request only reads the last status and enqueues a notification, so it never blocks.

use std::{
    convert::Infallible,
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use berth_api::ipc::{PodAdmissionNotification, ScalerStatus};
use berth_runtime::ipc::{self, STATUS_TTL};
use futures::{SinkExt, StreamExt};
use itertools::Itertools;
use tokio::{
    sync::{mpsc, watch},
    time::{sleep, timeout},
};

use crate::{metrics::WebhookMetrics, response_cache::ResponseCache};

const QUEUE_CAPACITY: usize = 4_096;
const RECONNECT_DELAY: Duration = Duration::from_millis(100);
/// The first notification of a burst is sent immediately, and the rest in one write per interval.
const BATCH_INTERVAL: Duration = Duration::from_millis(10);

/// The scaler's last status, and the responses that were computed from it. A new status replaces both.
#[derive(Default)]
pub struct ScalerClientState {
    pub status: ScalerStatus,
    pub response_cache: ResponseCache,
}

#[derive(Clone)]
pub struct ScalerClient {
    state: watch::Receiver<ScalerClientState>,
    notifications: mpsc::Sender<Arc<PodAdmissionNotification>>,
    metrics: WebhookMetrics,
}

impl ScalerClient {
    /// Returns the client, and the task that maintains its connection to the scaler at `socket_path`.
    pub fn new(socket_path: PathBuf, metrics: WebhookMetrics) -> (Self, impl Future<Output = Infallible>) {
        let (state_sender, state) = watch::channel(ScalerClientState::default());
        let (notifications, mut queue) = mpsc::channel(QUEUE_CAPACITY);
        let client = Self { state, notifications, metrics: metrics.clone() };
        let task = async move {
            loop {
                let Err(error) = run_connection(&socket_path, &state_sender, &mut queue, &metrics).await;
                metrics.scaler_available.set(0);
                if update_status(&state_sender, ScalerStatus::default()) {
                    tracing::warn!(%error, "disconnected from the scaler: new pods get no selector or gate");
                }
                while queue.try_recv().is_ok() {
                    metrics.notifications_dropped.inc();
                }
                sleep(RECONNECT_DELAY).await;
            }
        };
        (client, task)
    }

    pub fn borrow_state(&self) -> watch::Ref<'_, ScalerClientState> {
        self.state.borrow()
    }

    /// Drops `notification` if the queue is full.
    pub fn enqueue_notification(&self, notification: Arc<PodAdmissionNotification>) {
        if self.notifications.try_send(notification).is_err() {
            self.metrics.notifications_dropped.inc();
        }
    }
}

/// Stores `status` with an empty cache, unless it equals the current one. Returns whether `can_launch` changed.
fn update_status(state_sender: &watch::Sender<ScalerClientState>, status: ScalerStatus) -> bool {
    if state_sender.borrow().status == status {
        return false;
    }
    let can_launch = status.can_launch;
    let previous = state_sender.send_replace(ScalerClientState { status, response_cache: ResponseCache::default() });
    previous.status.can_launch != can_launch
}

/// Connects, and then receives statuses and sends notifications until an I/O error or a timeout.
async fn run_connection(
    socket_path: &Path,
    state_sender: &watch::Sender<ScalerClientState>,
    queue: &mut mpsc::Receiver<Arc<PodAdmissionNotification>>,
    metrics: &WebhookMetrics,
) -> io::Result<Infallible> {
    let (mut writer, mut reader) = ipc::connect(socket_path).await?.split();
    let receive_loop = async {
        loop {
            let message = timeout(STATUS_TTL, reader.next()).await?;
            let status = message.ok_or(io::ErrorKind::UnexpectedEof)??;
            let can_launch = status.can_launch;
            if update_status(state_sender, status) {
                tracing::info!(can_launch, "the scaler's status changed");
            }
            metrics.scaler_available.set(can_launch.into());
        }
    };
    let send_loop = async {
        let mut batch = Vec::new();
        loop {
            let batch_size = queue.recv_many(&mut batch, QUEUE_CAPACITY).await;
            // Consecutive replicas share one notification.
            for (pod_count, notification) in batch.drain(..).dedup_with_count() {
                writer
                    .feed(PodAdmissionNotification { pods: pod_count as u64, ..Arc::unwrap_or_clone(notification) })
                    .await?;
            }
            writer.flush().await?;
            metrics.notifications_sent.inc_by(batch_size as u64);
            sleep(BATCH_INTERVAL).await;
        }
    };
    tokio::select! {
        result = receive_loop => result,
        result = send_loop => result,
    }
}
