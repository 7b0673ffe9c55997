//! Publishes the `ScalerStatus` to the webhook. A follower does so too, since it takes over if there is no leader.

use std::time::Duration;

use berth_api::ipc::ScalerStatus;
use berth_autoscaler::scaler_status::StatusTracker;
use jiff::Timestamp;
use tokio::{sync::watch, time::sleep};

use crate::context::Context;

const UPDATE_INTERVAL: Duration = Duration::from_millis(200);

pub async fn publish(context: &Context, sender: watch::Sender<ScalerStatus>) {
    let mut tracker = StatusTracker::default();
    loop {
        tracker.update(context.autoscaler.lock().state(), &*context.cloud, Timestamp::now());
        if *sender.borrow() != tracker.status {
            sender.send_replace(tracker.status.clone());
        }
        sleep(UPDATE_INTERVAL).await;
    }
}
