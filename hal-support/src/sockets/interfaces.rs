//! This host's network interfaces and their addresses.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::unix::fs::MetadataExt;

use if_addrs::Interface;
use weftline_hal_core::net::{AddressFamily, Nic};
use weftline_hal_core::{Error, Result};

/// The most candidates of IPv4 and of IPv6. A node of Kubernetes can have thousands of addresses.
const MOST: [usize; 2] = [10, 4];
/// Bridges and tunnels that container runtimes make, which seldom lead to another host.
const LOCAL_ONLY: [&str; 8] = ["docker", "br-", "virbr", "veth", "cni", "podman", "lxc", "kube-"];

/// The interfaces in a list of names with commas, each with its IPv4 address if it has one.
pub fn interface_nics(list: &str) -> Result<Vec<Nic>> {
    interface_nics_of(list, None)
}

/// Like [`interface_nics`], with each interface's address of `family` if one is given.
pub fn interface_nics_of(list: &str, family: Option<AddressFamily>) -> Result<Vec<Nic>> {
    let mut nics = Vec::new();
    for name in list.split(',').map(str::trim) {
        let best = &named(name, family)?[0];
        let nic = Nic::interface(&best.name, best.ip());
        if nics.contains(&nic) {
            return Err(Error::invalid(format!("the network interface {name:?} is listed twice")));
        }
        nics.push(nic);
    }
    Ok(nics)
}

/// An interface's best address of each family that it has, IPv4 first, or only that of `family`. There is at least one.
pub(super) fn named(name: &str, family: Option<AddressFamily>) -> Result<Vec<Interface>> {
    let mut all = usable()?;
    all.retain(|each| AddressFamily::admits(family, each.ip()));
    let has_exact = all.iter().any(|each| each.name == name);
    let is_meant =
        |each: &&Interface| each.name == name || !has_exact && each.name.eq_ignore_ascii_case(name);
    let mut found = Vec::from_iter(all.iter().filter(is_meant).cloned());
    // Whoever names `lo` on a host with a routable address there means that address.
    found.sort_by_key(|each| (each.ip().is_ipv6(), each.is_loopback(), each.is_link_local()));
    found.dedup_by_key(|each| each.ip().is_ipv6());
    if found.is_empty() {
        let known = Vec::from_iter(all.iter().map(|each| format!("{} ({})", each.name, each.ip())));
        let kind = family.map(|family| format!("{family} ")).unwrap_or_default();
        return Err(Error::invalid(format!(
            "no network interface called {name:?} has a usable {kind}address"
        ))
        .with_hint(format!("set WEFTLINE_IFACE to one of {}, or several with commas", known.join(", "))));
    }
    Ok(found)
}

/// Fails if other hosts can reach this one, but not at an address of `family`.
pub(super) fn require(family: AddressFamily) -> Result<()> {
    let all = ranked();
    if all.is_empty() || all.iter().any(|&ip| AddressFamily::admits(Some(family), ip)) {
        return Ok(());
    }
    Err(Error::invalid(format!("this host has no {family} address that other hosts can reach"))
        .with_hint("change or unset WEFTLINE_FAMILY"))
}

/// The addresses to offer for listeners that are bound to `bound`, best first. A wildcard stands for this host's
/// addresses, or for loopback if it has no other. `preferred` comes first if a listener serves it.
pub fn candidates(bound: &[SocketAddr], preferred: Option<IpAddr>) -> Vec<SocketAddr> {
    let mut offered = Vec::new();
    for &address in bound {
        let mut ips = vec![address.ip()];
        if address.ip().is_unspecified() {
            ips = preferred
                .into_iter()
                .chain(ranked().into_iter().filter(|&ip| Some(ip) != preferred))
                .collect();
            ips.retain(|ip| ip.is_ipv4() || address.is_ipv6());
        }
        ips.extend(ips.is_empty().then_some(IpAddr::from(Ipv4Addr::LOCALHOST)));
        offered.extend(ips.into_iter().map(|ip| SocketAddr::new(ip, address.port())));
    }
    offered.sort_by_key(|address| Some(address.ip()) != preferred);
    offered
}

/// The addresses that other hosts may reach, the likeliest first.
fn ranked() -> Vec<IpAddr> {
    let routes = std::fs::read_to_string("/proc/net/route").unwrap_or_default();
    let mut all = usable().unwrap_or_default();
    all.retain(|each| !each.is_loopback());
    all.sort_by_cached_key(|each| {
        let is_local_only = LOCAL_ONLY.iter().any(|prefix| each.name.starts_with(prefix));
        let is_default = has_default_route(&routes, &each.name);
        (
            !each.is_oper_up(),
            is_local_only && !is_default,
            each.is_link_local(),
            !is_default,
            each.ip().is_ipv6(),
        )
    });
    let mut counts = [0; 2];
    let has_room = |ip: &IpAddr| {
        let family = usize::from(ip.is_ipv6());
        counts[family] += 1;
        counts[family] <= MOST[family]
    };
    all.iter().map(Interface::ip).filter(has_room).collect()
}

/// A VPN's route to half of all addresses has the same destination as a default route, and another mask.
fn has_default_route(routes: &str, name: &str) -> bool {
    let is_default = |fields: Vec<&str>| matches!(fields[..], [device, "00000000", _, _, _, _, _, "00000000", ..] if device == name);
    routes.lines().map(|route| route.split_whitespace().collect()).any(is_default)
}

/// Whether `ip` is one of this host's addresses.
pub fn is_own(ip: IpAddr) -> bool {
    ip.is_loopback() || own().contains(&ip)
}

pub(super) fn own() -> Vec<IpAddr> {
    usable().unwrap_or_default().iter().map(Interface::ip).collect()
}

pub(super) fn usable() -> Result<Vec<Interface>> {
    let mut all = if_addrs::get_if_addrs().map_err(|cause| Error::system("listing interfaces", cause))?;
    // A link-local IPv6 address needs a scope, which means nothing on another host.
    all.retain(|interface| !(interface.ip().is_ipv6() && interface.is_link_local()));
    Ok(all)
}

/// The device and the inode of the calling thread's namespace of a `kind` such as `"net"`, if `/proc` says.
pub fn namespace(kind: &str) -> Option<(u64, u64)> {
    std::fs::metadata(format!("/proc/thread-self/ns/{kind}")).ok().map(|file| (file.dev(), file.ino()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interfaces_are_found_or_listed() {
        assert_eq!(interface_nics(" LO ").unwrap()[0].name, "lo");
        for (list, words) in
            [("nonesuch", "lo (127.0.0.1)"), ("lo, nonesuch", "\"nonesuch\""), ("lo,LO", "listed twice")]
        {
            let error = interface_nics(list).unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    }

    #[test]
    fn half_of_all_addresses_is_no_default_route() {
        let routes = "tun0 00000000 0100080A 0003 0 0 0 00000080 0 0 0\neth0 00000000 FE00000A 0003 0 0 0 00000000 0 0 0";
        assert_eq!(["tun0", "eth0"].map(|name| has_default_route(routes, name)), [false, true]);
    }
}
