//! What kube-proxy does for a Service: each new connection goes to a replica that is ready.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use crate::{Port, http::fetch_text};

const PROBE_PERIOD: Duration = Duration::from_millis(500);

pub struct Endpoint {
    pub address: SocketAddr,
    /// The metrics ports of its containers.
    pub probes: [SocketAddr; 2],
}

pub struct Proxy {
    pub port: Port,
    ready: Arc<Mutex<Vec<SocketAddr>>>,
    _task: JoinSet<()>,
}

impl Proxy {
    pub async fn start(endpoints: Vec<Endpoint>) -> anyhow::Result<Self> {
        let (port, ready, mut task) = (Port::reserve()?, Arc::default(), JoinSet::new());
        task.spawn(run(TcpListener::bind(port.address()).await?, endpoints, Arc::clone(&ready)));
        Ok(Self { port, ready, _task: task })
    }

    pub fn reaches(&self, address: SocketAddr) -> bool {
        self.ready.lock().contains(&address)
    }
}

async fn run(listener: TcpListener, endpoints: Vec<Endpoint>, ready: Arc<Mutex<Vec<SocketAddr>>>) {
    let probe = async {
        let mut previously_ready = Vec::new();
        loop {
            let mut currently_ready = Vec::new();
            for Endpoint { address, probes: [webhook, scaler] } in &endpoints {
                let both = futures::future::try_join(fetch_text(*webhook, "readyz"), fetch_text(*scaler, "readyz"));
                if let Ok(Ok(_)) = tokio::time::timeout(Duration::from_secs(2), both).await {
                    currently_ready.push(*address);
                }
            }
            // The chart asks for two successes in a row.
            *ready.lock() =
                currently_ready.iter().copied().filter(|address| previously_ready.contains(address)).collect();
            previously_ready = currently_ready;
            tokio::time::sleep(PROBE_PERIOD).await;
        }
    };
    let forward = async {
        let mut connections = JoinSet::new();
        while let Ok((client, _)) = listener.accept().await {
            if let Some(address) = fastrand::choice(ready.lock().clone()) {
                connections.spawn(connect(client, address));
            }
            while connections.try_join_next().is_some() {}
        }
    };
    tokio::join!(probe, forward);
}

async fn connect(mut client: TcpStream, address: SocketAddr) -> std::io::Result<()> {
    let mut server = TcpStream::connect(address).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    copy_bidirectional(&mut client, &mut server).await.map(drop)
}
