//! Chooses a rank's NICs among those that UCX may use: RDMA ports if there are any, and else interfaces.

use weftline_hal_core::net::{EndpointOptions, Nic, NicFilter};
use weftline_hal_core::{Error, Result};
use weftline_hal_support::nics::{self, Card, Fabric, RdmaPort};

use crate::resources::Resources;
use crate::sys;

/// UCX's name for a port.
pub fn name(port: &RdmaPort) -> String {
    format!("{}:{}", port.device, port.number)
}

/// The `ports` that UCX may use.
pub fn usable(resources: &Resources, ports: &[RdmaPort]) -> Vec<RdmaPort> {
    ports.iter().filter(|port| resources.domain(&name(port)).is_some()).cloned().collect()
}

/// The `ports` of one fabric that `filter` admits. InfiniBand cannot talk to RoCE, and a host that has both usually
/// keeps Ethernet for storage, so InfiniBand comes first.
fn cards(ports: &[RdmaPort], filter: &NicFilter) -> Result<Vec<Card>> {
    let on = |fabric: Fabric| {
        let admitted = ports
            .iter()
            .filter(|port| port.fabric == fabric && filter.admits_port(&port.device, port.number));
        Vec::from_iter(admitted.map(|port| Card {
            name: name(port),
            pci_address: port.pci_address.clone(),
            speed: port.speed,
        }))
    };
    let mut fabrics = [Fabric::InfiniBand, Fabric::Roce, Fabric::Other].into_iter().map(on);
    fabrics
        .find(|cards| !cards.is_empty())
        .ok_or_else(|| filter.refusal(&Vec::from_iter(ports.iter().map(name))))
}

/// The NICs that a rank should use, given the [usable] `ports`. There are none if UCX is limited to shared memory.
pub fn list(resources: &Resources, ports: &[RdmaPort], options: &EndpointOptions) -> Result<Vec<Nic>> {
    if !ports.is_empty() {
        return Ok(nics::nearest(options.pci_address.as_deref(), &cards(ports, &options.nic_filter)?));
    }
    if resources.interfaces().next().is_none() {
        return Ok(Vec::new());
    }
    let all = if_addrs::get_if_addrs().map_err(|cause| Error::system("listing interfaces", cause))?;
    let all = Vec::from_iter(all.iter().map(|interface| Nic::interface(&interface.name, interface.ip())));
    let is_chosen =
        std::env::var("UCX_NET_DEVICES").is_ok_and(|list| list != "all" && !list.starts_with('^'));
    let wanted = if !options.interfaces.is_empty() {
        options.interfaces.clone()
    } else if is_chosen {
        resources.interfaces().filter_map(|name| all.iter().find(|nic| nic.name == name).cloned()).collect()
    } else {
        Vec::from_iter(all.into_iter().find(|nic| nic.address == Some(options.local_address)))
    };
    let unusable = match wanted.iter().find(|nic| resources.interfaces().all(|name| name != nic.name)) {
        Some(nic) => nic.name.clone(),
        None if wanted.is_empty() => options.local_address.to_string(),
        None => return Ok(wanted),
    };
    let hint = sys::limits().unwrap_or_else(|| "choose another interface with WEFTLINE_IFACE".into());
    Err(Error::unsupported(format!("UCX cannot use {unusable}; it has {resources}")).with_hint(hint))
}
