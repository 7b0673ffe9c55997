//! Runs leader election on a thread, a runtime and a connection of its own. No work on the cluster's objects, and no
//! lock on the cluster state, can delay a renewal of the Lease.

use std::{io, sync::Arc};

use berth_runtime::leader_election::LeaderElector;
use kube::Client;
use tokio::sync::{oneshot, watch};

use crate::context::Context;

pub struct Election {
    is_leading: watch::Receiver<bool>,
    /// Dropping it ends the election.
    stop: oneshot::Sender<()>,
    /// Closes when the thread ends.
    finished: oneshot::Receiver<()>,
}

impl Election {
    pub fn start(config: kube::Config, identity: String, context: Arc<Context>) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let ((leading_sender, is_leading), (stop, stopped)) = (watch::channel(false), oneshot::channel());
        let (finished_sender, finished) = oneshot::channel::<()>();
        let election = async move {
            let _finished_sender = finished_sender;
            let client = Client::try_from(config)
                .map_err(|error| tracing::error!(%error, "cannot create the Kubernetes client for leader election"))?;
            let elector = LeaderElector::new(client, &context.release.namespace, &context.release.name, identity);
            let leadership = async {
                let leading_sender = leading_sender;
                let deadline = elector.acquire().await;
                *context.term.lock() = deadline;
                leading_sender.send_replace(true);
                elector.renew_until_lost(&context.term).await;
            };
            tokio::select! {
                () = leadership => {}
                _ = stopped => {}
            }
            elector.release_lease(&context.term).await;
            Ok::<_, ()>(())
        };
        std::thread::Builder::new().name("lease".into()).spawn(move || runtime.block_on(election))?;
        Ok(Self { is_leading, stop, finished })
    }

    /// Returns false if the election has ended first.
    pub async fn wait_until_leading(&mut self) -> bool {
        self.is_leading.wait_for(|is_leading| *is_leading).await.is_ok()
    }

    pub async fn wait_until_lost(&mut self) {
        while self.is_leading.changed().await.is_ok() {}
    }

    /// Ends the election, and waits until the Lease is released.
    pub async fn resign(self) {
        drop(self.stop);
        _ = self.finished.await;
    }
}
