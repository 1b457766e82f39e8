//! The variables that choose interfaces, addresses and NICs.

use weftline::hal::net::NicFilter;
use weftline::{AddressFamily, Error, Result};
use weftline_hal_support::nics::{Fabric, RdmaPort};
use weftline_hal_support::sockets::Scope;

use super::variables::{describe, disregard, flag, is_set, variable, warn_once};

const FAMILY: &str = "NCCL_SOCKET_FAMILY";
const INTERFACES: &str = "NCCL_SOCKET_IFNAME";

/// The family of addresses that `WEFTLINE_FAMILY` names, or else `NCCL_SOCKET_FAMILY`.
fn named_family() -> Result<Option<AddressFamily>> {
    if let Some(name) = variable("WEFTLINE_FAMILY") {
        return name.parse().map(Some).map_err(|error: Error| error.during("WEFTLINE_FAMILY"));
    }
    Ok(variable(FAMILY).and_then(|name| match name.to_ascii_uppercase().as_str() {
        "AF_INET" => Some(AddressFamily::Ipv4),
        "AF_INET6" => Some(AddressFamily::Ipv6),
        _ => {
            disregard(FAMILY, "it is neither AF_INET nor AF_INET6");
            None
        }
    }))
}

/// The family that `NCCL_SOCKET_FAMILY` picks, unless that is unset or `WEFTLINE_FAMILY` overrides it.
pub fn family() -> Result<Option<AddressFamily>> {
    let Some(family) = named_family()?.filter(|_| !is_set("WEFTLINE_FAMILY")) else { return Ok(None) };
    let named = interface()?.or_else(|| variable("WEFTLINE_IFACE"));
    // NCCL makes do with a link-local IPv6 address, which Weftline never offers. So a lack of others is no error.
    if Scope::new(named.as_deref(), Some(family)).is_err() {
        disregard(
            FAMILY,
            &format!("{} has no usable {family} address", named.as_deref().unwrap_or("this host")),
        );
        return Ok(None);
    }
    Ok(Some(family))
}

/// The interface that `NCCL_SOCKET_IFNAME` picks, unless that is unset or `WEFTLINE_IFACE` overrides it.
pub fn interface() -> Result<Option<String>> {
    let Some(list) = variable(INTERFACES).filter(|_| !is_set("WEFTLINE_IFACE")) else { return Ok(None) };
    let family = named_family()?;
    let mut interfaces =
        if_addrs::get_if_addrs().map_err(|cause| Error::system("listing interfaces", cause))?;
    // A direct cable often has only a link-local IPv4 address. One of IPv6 means nothing on another host.
    interfaces.retain(|interface| !interface.is_link_local() || interface.ip().is_ipv4());
    interfaces.sort_by_key(|interface| {
        let is_other_family = !AddressFamily::admits(family, interface.ip());
        (interface.is_loopback(), !interface.is_oper_up(), is_other_family, interface.is_link_local())
    });
    let (filter, mut seen) = (NicFilter::new(&list), std::collections::HashSet::new());
    let names = Vec::from_iter(
        interfaces.iter().map(|interface| interface.name.as_str()).filter(|&name| seen.insert(name)),
    );
    match names.iter().find(|name| filter.admits_interface(name)) {
        Some(&name) => Ok(Some(name.into())),
        None => Err(Error::invalid(format!(
            "{}: {list} matches none of {}",
            describe(INTERFACES),
            names.join(", ")
        ))),
    }
}

/// The filter for `NCCL_IB_DISABLE` and `NCCL_IB_HCA`, if they rule out some port of this host.
pub fn nics() -> Option<String> {
    let (is_disabled, list) = (flag("NCCL_IB_DISABLE") == Some(true), variable("NCCL_IB_HCA"));
    if is_set("WEFTLINE_NICS") || !is_disabled && list.is_none() {
        return None;
    }
    let (ports, filter) = (RdmaPort::all(), NicFilter::new(&list.unwrap_or_default()));
    let (kept, ruled_out) =
        divide(&ports, |port| !is_disabled && filter.admits_port(&port.device, port.number));
    if ruled_out.is_empty() {
        return None;
    }
    if kept.is_empty() {
        // A user who names a provider wants it to have NICs.
        if variable("WEFTLINE_NET").is_some_and(|net| !net.eq_ignore_ascii_case("auto")) {
            return None;
        }
        if !is_disabled {
            let (name, all) = (describe("NCCL_IB_HCA"), ruled_out.join(", "));
            warn_once(format!("{name} matches none of {all}, so InfiniBand and RoCE are not used"));
        }
    }
    Some(format!("^={}", ruled_out.join(",")))
}

/// The names of the InfiniBand and RoCE ports that are wanted, and of those that are not. NCCL reaches other fabrics,
/// such as EFA, through plug-ins, to which its variables for InfiniBand mean nothing.
fn divide(ports: &[RdmaPort], is_wanted: impl Fn(&RdmaPort) -> bool) -> (Vec<String>, Vec<String>) {
    let names = |wanted: bool| {
        let chosen = ports.iter().filter(|port| port.fabric != Fabric::Other && is_wanted(port) == wanted);
        chosen.map(|port| format!("{}:{}", port.device, port.number)).collect()
    };
    (names(true), names(false))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_infiniband_and_roce_ports_are_ruled_out() {
        let listed =
            [("mlx5_0", Fabric::InfiniBand), ("mlx5_1", Fabric::Roce), ("rdmap16s27", Fabric::Other)];
        let ports = listed.map(|(device, fabric)| RdmaPort {
            device: device.into(),
            number: 1,
            pci_address: String::new(),
            fabric,
            speed: 400,
        });
        let (kept, ruled_out) = divide(&ports, |port| port.device == "mlx5_1");
        assert_eq!([kept, ruled_out], [["mlx5_1:1"], ["mlx5_0:1"]]);
    }
}
