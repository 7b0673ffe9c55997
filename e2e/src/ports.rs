//! Loopback ports that stay reserved while a process restarts.

use std::{
    fmt,
    net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket},
    ops::Range,
};

use anyhow::{Context, Result};

/// Below the range that the kernel gives to outgoing connections.
const PORT_RANGE: Range<u16> = 20_000..32_000;

/// A free TCP port. Holding the UDP port of the same number keeps other sandboxes off it.
pub struct Port {
    address: SocketAddr,
    _lock: UdpSocket,
}

impl Port {
    pub fn reserve() -> Result<Self> {
        let try_reserve = |_| {
            let address = SocketAddr::from((Ipv4Addr::LOCALHOST, fastrand::u16(PORT_RANGE)));
            let lock = UdpSocket::bind(address).ok()?;
            TcpListener::bind(address).is_ok().then_some(Self { address, _lock: lock })
        };
        PORT_RANGE.clone().find_map(try_reserve).context("no port is free on 127.0.0.1")
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn number(&self) -> u16 {
        self.address.port()
    }
}

/// As in `127.0.0.1:20443`.
impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.address.fmt(f)
    }
}
