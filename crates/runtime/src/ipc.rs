//! The Unix socket between the webhook and the scaler of one pod.
//!
//! The webhook sends a [`PodAdmissionNotification`] for admitted pods, and the scaler sends its [`ScalerStatus`]. Each
//! message is one length-prefixed JSON frame. Delivery is best-effort: the scaler also watches every pod.

use std::{io, marker::PhantomData, path::Path, time::Duration};

use bytes::BytesMut;
use futures::{SinkExt, StreamExt};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    net::{UnixListener, UnixStream},
    sync::watch,
    task::JoinSet,
};
use tokio_util::codec::{Decoder, Encoder, Framed, LengthDelimitedCodec};

use berth_api::ipc::{PodAdmissionNotification, ScalerStatus};

/// The interval at which the scaler resends its status, so that the webhook can detect an unresponsive scaler.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

/// The webhook discards a status that is not resent within this duration.
pub const STATUS_TTL: Duration = Duration::from_secs(5);

/// The webhook's connection: a sink of notifications and a stream of scaler statuses.
pub type WebhookConnection = Framed<UnixStream, JsonCodec<ScalerStatus>>;

pub async fn connect(path: &Path) -> io::Result<WebhookConnection> {
    Ok(Framed::new(UnixStream::connect(path).await?, JsonCodec::default()))
}

/// Publishes `status` to each webhook that connects to `path`, and calls `on_notification` for each notification.
/// Returns only if the socket cannot be served.
pub async fn serve(
    path: &Path,
    status: watch::Receiver<ScalerStatus>,
    on_notification: impl Fn(PodAdmissionNotification) + Clone + Send + 'static,
) -> io::Result<()> {
    // A killed scaler leaves a stale socket file. If its removal fails, `bind` reports the error.
    std::fs::remove_file(path).ok();
    let listener = UnixListener::bind(path)?;
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => {
                connections.spawn(handle_connection(accepted?.0, status.clone(), on_notification.clone()));
            }
            Some(result) = connections.join_next() => tracing::debug!(?result, "the webhook disconnected"),
        }
    }
}

async fn handle_connection(
    stream: UnixStream,
    mut status: watch::Receiver<ScalerStatus>,
    on_notification: impl Fn(PodAdmissionNotification),
) -> io::Result<()> {
    let mut connection = Framed::new(stream, JsonCodec::<PodAdmissionNotification>::default());
    let mut heartbeat = tokio::time::interval(HEARTBEAT_INTERVAL);
    heartbeat.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            notification = connection.next() => match notification {
                Some(notification) => on_notification(notification?),
                None => return Ok(()),
            },
            Ok(()) = status.changed() => heartbeat.reset_immediately(),
            _ = heartbeat.tick() => {
                let current = status.borrow_and_update().clone();
                connection.send(current).await?;
            }
        }
    }
}

/// A codec for frames that each contain one JSON document.
pub struct JsonCodec<Incoming> {
    frames: LengthDelimitedCodec,
    incoming: PhantomData<Incoming>,
}

impl<Incoming> Default for JsonCodec<Incoming> {
    fn default() -> Self {
        Self { frames: LengthDelimitedCodec::new(), incoming: PhantomData }
    }
}

impl<Incoming: DeserializeOwned> Decoder for JsonCodec<Incoming> {
    type Item = Incoming;
    type Error = io::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Incoming>> {
        Ok(self.frames.decode(buffer)?.map(|frame| serde_json::from_slice(&frame)).transpose()?)
    }
}

impl<Incoming, Outgoing: Serialize> Encoder<Outgoing> for JsonCodec<Incoming> {
    type Error = io::Error;

    fn encode(&mut self, message: Outgoing, buffer: &mut BytesMut) -> io::Result<()> {
        self.frames.encode(bytes::Bytes::from(serde_json::to_vec(&message)?), buffer)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use berth_api::node::NodeGroup;

    fn build_zone_set(names: &[&str]) -> BTreeSet<String> {
        names.iter().map(ToString::to_string).collect()
    }

    #[test]
    fn has_zone_without_considers_only_usable_zones() {
        let status = ScalerStatus {
            can_launch: true,
            zones: build_zone_set(&["a", "b"]),
            shared: build_zone_set(&["a", "b", "c"]),
            dedicated: [("partial".into(), build_zone_set(&["a", "c"])), ("full".into(), build_zone_set(&["a", "b"]))]
                .into(),
            ..ScalerStatus::default()
        };
        assert!(!status.has_zone_without(&NodeGroup::Shared));
        assert!(!status.has_zone_without(&NodeGroup::Dedicated("full".into())));
        assert!(status.has_zone_without(&NodeGroup::Dedicated("partial".into())));
        assert!(status.has_zone_without(&NodeGroup::Dedicated("new".into())));
        assert!(!ScalerStatus::default().has_zone_without(&NodeGroup::Shared));
    }

    #[tokio::test]
    async fn messages_are_exchanged_after_a_stale_socket_is_replaced() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("link.sock");
        drop(UnixListener::bind(&path).unwrap());
        let (status_sender, status) = watch::channel(ScalerStatus::default());
        let (notification_sender, mut notifications) = tokio::sync::mpsc::unbounded_channel();

        let webhook = async {
            let mut connection = connect(&path).await.unwrap();
            assert!(!connection.next().await.unwrap().unwrap().can_launch);
            status_sender.send_modify(|status| status.can_launch = true);
            while !connection.next().await.unwrap().unwrap().can_launch {}

            let notification = PodAdmissionNotification {
                namespace: "shop".into(),
                controller: Some("1-2".into()),
                group: "abc".into(),
                pods: 3,
            };
            connection.send(notification.clone()).await.unwrap();
            assert_eq!(notifications.recv().await, Some(notification));
        };
        let on_notification = move |notification| notification_sender.send(notification).unwrap();
        tokio::select! {
            biased;
            result = serve(&path, status, on_notification) => panic!("{result:?}"),
            () = webhook => {}
        }
    }
}
