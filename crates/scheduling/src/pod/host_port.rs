//! The host ports that a pod's containers use.

use k8s_openapi::api::core::v1 as core;
use strum::EnumString;

use super::requests::is_sidecar;
use crate::parse_error::UnsupportedField;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, EnumString)]
#[strum(serialize_all = "UPPERCASE")]
pub(crate) enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct HostPort {
    pub protocol: Protocol,
    pub number: i32,
    /// `None` is every address.
    pub address: Option<String>,
}

impl HostPort {
    pub(super) fn list_from_spec(spec: &core::PodSpec, unsupported: &mut UnsupportedField) -> Vec<Self> {
        let sidecars = spec.init_containers.iter().flatten().filter(|container| is_sidecar(container));
        let mut host_ports = Vec::new();
        for port in sidecars.chain(&spec.containers).flat_map(|container| container.ports.iter().flatten()) {
            let on_host_network = (spec.host_network == Some(true)).then_some(port.container_port);
            let Some(number) = port.host_port.filter(|number| *number > 0).or(on_host_network) else { continue };
            let protocol = port.protocol.as_deref().filter(|protocol| !protocol.is_empty()).unwrap_or("TCP");
            let Some(protocol) = unsupported.record("an unknown protocol in ports", protocol.parse()) else { continue };
            let address = port.host_ip.clone().filter(|address| !matches!(address.as_str(), "" | "0.0.0.0"));
            host_ports.push(Self { protocol, number, address });
        }
        host_ports
    }
}
