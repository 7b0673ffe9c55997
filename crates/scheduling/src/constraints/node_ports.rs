//! The NodePorts plugin: two pods on one node must not use the same host port.

use itertools::Itertools;

use crate::pod::HostPort;

/// A pod's host ports, sorted for lookup.
pub(crate) struct HostPortSet<'a>(Vec<&'a HostPort>);

impl<'a> HostPortSet<'a> {
    pub fn new(ports: &'a [HostPort]) -> Self {
        Self(ports.iter().sorted_unstable().collect())
    }

    pub fn conflicts_with(&self, port: &HostPort) -> bool {
        let get_key = |port: &HostPort| (port.protocol, port.number);
        // Among equal keys, the port on every address sorts first.
        let first = self.0.get(self.0.partition_point(|own| get_key(own) < get_key(port)));
        first.is_some_and(|first| {
            get_key(first) == get_key(port)
                && (first.address.is_none() || port.address.is_none() || self.0.binary_search(&port).is_ok())
        })
    }
}
