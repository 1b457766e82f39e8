//! Chooses among this host's network addresses.

use std::net::{IpAddr, Ipv4Addr};

use if_addrs::Interface;
use weftline_hal_core::net::Nic;
use weftline_hal_core::{Error, Result};

/// The address of the first interface in `list`, all of which must exist.
pub(crate) fn interface_address(list: &str) -> Result<IpAddr> {
    Ok(named(list, &usable()?)?[0].ip())
}

/// The interfaces in `list`, as NICs.
pub(crate) fn interface_nics(list: &str) -> Result<Vec<Nic>> {
    Ok(named(list, &usable()?)?.into_iter().map(|each| Nic::interface(&each.name, each.ip())).collect())
}

/// The interfaces in a list of one or more names with commas, each with its IPv4 address if it has one.
fn named<'a>(list: &str, interfaces: &'a [Interface]) -> Result<Vec<&'a Interface>> {
    let mut found = Vec::<&Interface>::new();
    for name in list.split(',').map(str::trim) {
        let named = interfaces.iter().filter(|interface| interface.name.eq_ignore_ascii_case(name));
        let best = named.min_by_key(|interface| (interface.name != name, interface.ip().is_ipv6()));
        let best = best.ok_or_else(|| {
            let known =
                Vec::from_iter(interfaces.iter().map(|each| format!("{} ({})", each.name, each.ip())));
            Error::invalid(format!("no network interface called {name:?} has a usable address")).with_hint(
                format!("set WEFTLINE_IFACE to one of {}, or several with commas", known.join(", ")),
            )
        })?;
        if found.contains(&best) {
            return Err(Error::invalid(format!("the network interface {name:?} is listed twice")));
        }
        found.push(best);
    }
    Ok(found)
}

/// The address that other hosts most likely reach, or loopback if there is none.
pub(super) fn best_address() -> Result<IpAddr> {
    /// Bridges and tunnels that container runtimes make, which lead to no other host.
    const LOCAL_ONLY: [&str; 7] = ["docker", "br-", "virbr", "veth", "cni", "podman", "lxc"];
    let routes = std::fs::read_to_string("/proc/net/route").unwrap_or_default();
    let has_default_route =
        |name: &str| routes.lines().any(|route| route.split_whitespace().take(2).eq([name, "00000000"]));
    let candidates = usable()?.into_iter().filter(|each| !each.is_loopback() && each.is_oper_up());
    let best = candidates.min_by_key(|each| {
        let local_only = LOCAL_ONLY.iter().any(|prefix| each.name.starts_with(prefix));
        (each.is_link_local(), !has_default_route(&each.name), local_only, each.ip().is_ipv6())
    });
    Ok(best.map_or(Ipv4Addr::LOCALHOST.into(), |interface| interface.ip()))
}

/// Whether `ip` is one of this host's addresses.
pub(super) fn is_own(ip: IpAddr) -> bool {
    ip.is_loopback() || usable().is_ok_and(|all| all.iter().any(|interface| interface.ip() == ip))
}

fn usable() -> Result<Vec<Interface>> {
    let mut all = if_addrs::get_if_addrs().map_err(|cause| Error::system("listing interfaces", cause))?;
    // A link-local IPv6 address needs a scope, which means nothing on another host.
    all.retain(|interface| !(interface.ip().is_ipv6() && interface.is_link_local()));
    Ok(all)
}
