//! Where a rank listens, and by which ways it dials.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;

use weftline_hal_core::net::AddressFamily;
use weftline_hal_core::{Error, ErrorKind, Result};

use super::{Socket, Way, interfaces, ties};

/// The TCP ports that may be listened on, or `None` for any.
pub type Ports = Option<RangeInclusive<u16>>;

/// Reads a range of ports such as `40000-40099`, or a single port.
pub fn parse_ports(text: &str) -> Result<RangeInclusive<u16>> {
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if 0 < first && first <= last => Ok(first..=last),
        _ => Err(Error::invalid(format!("{text:?} is not a range of ports"))
            .with_hint("give the first and the last, such as 40000-40099")),
    }
}

/// The part of this host's network that a rank uses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Every address.
    Everywhere,
    /// One address.
    Address(IpAddr),
    /// The interface of this name, which carries the traffic even if the routes prefer another.
    Interface(String),
    /// The addresses of one family: on the interface of this name, or else everywhere.
    Family(AddressFamily, Option<String>),
}

impl Scope {
    /// The first in a list of `interfaces` with commas, or else everywhere. It is an error if one of them does not
    /// exist, or has no address of `family`.
    pub fn new(interfaces: Option<&str>, family: Option<AddressFamily>) -> Result<Self> {
        let nics = interfaces.map(|list| interfaces::interface_nics_of(list, family)).transpose()?;
        Ok(match (nics.map(|mut nics| nics.swap_remove(0).name), family) {
            (None, None) => Self::Everywhere,
            (Some(name), None) => Self::Interface(name),
            (None, Some(family)) => interfaces::require(family).map(|()| Self::Family(family, None))?,
            (name, Some(family)) => Self::Family(family, name),
        })
    }

    /// The only family of addresses that the user allows.
    pub fn family(&self) -> Option<AddressFamily> {
        if let Self::Family(family, _) = self { Some(*family) } else { None }
    }

    /// Whether the scope covers all interfaces.
    pub fn is_everywhere(&self) -> bool {
        matches!(self, Self::Everywhere | Self::Family(_, None))
    }

    /// The [candidates](super::candidates) of listeners that were opened within this scope.
    pub fn candidates(&self, bound: &[SocketAddr], preferred: Option<IpAddr>) -> Vec<SocketAddr> {
        let all = interfaces::candidates(bound, preferred);
        let admitted = all.iter().copied().filter(|each| AddressFamily::admits(self.family(), each.ip()));
        // A host with no network has only IPv4's loopback address to offer.
        Some(Vec::from_iter(admitted)).filter(|admitted| !admitted.is_empty()).unwrap_or(all)
    }

    /// Opens listeners on free `ports`, best first.
    pub fn listen(&self, ports: &Ports) -> Result<Vec<Socket>> {
        let failed = |cause: io::Error| match ports {
            Some(ports) if cause.kind() == io::ErrorKind::AddrInUse => Error::new(
                ErrorKind::Exhausted,
                format!("every port from {} to {} is taken", ports.start(), ports.end()),
            )
            .with_hint("widen WEFTLINE_PORTS"),
            _ => Error::system(format_args!("listening for ranks on {self}"), cause),
        };
        let at = |ip: IpAddr, device| on_free_port(ports, |port| Socket::listen((ip, port).into(), device));
        match self {
            Self::Family(AddressFamily::Ipv4, None) => {
                Ok(vec![at(Ipv4Addr::UNSPECIFIED.into(), None).map_err(failed)?])
            }
            Self::Everywhere | Self::Family(_, None) => {
                Ok(vec![on_free_port(ports, Self::listen_everywhere).map_err(failed)?])
            }
            Self::Address(ip) => Ok(vec![at(*ip, None).map_err(failed)?]),
            Self::Interface(name) | Self::Family(_, Some(name)) => {
                let addresses = interfaces::named(name, self.family())?;
                let (device, mut listeners) = (ties::device_to_tie(&addresses[0]), Vec::new());
                // Where NICs share a subnet, a peer's packets may arrive by another one, which a listener that is
                // tied to the device never sees. A second listener takes those.
                for device in device.as_deref().map(Some).into_iter().chain([None]) {
                    for (index, address) in addresses.iter().enumerate() {
                        match at(address.ip(), device) {
                            Err(cause) if index == 0 && device.is_none() => return Err(failed(cause)),
                            outcome => listeners.extend(outcome),
                        }
                    }
                }
                Ok(listeners)
            }
        }
    }

    /// Listens on `port` at every address of both families, or of IPv4 where the host lacks IPv6.
    pub fn listen_everywhere(port: u16) -> io::Result<Socket> {
        Socket::listen((Ipv6Addr::UNSPECIFIED, port).into(), None).or_else(|cause| match cause.kind() {
            io::ErrorKind::AddrInUse => Err(cause),
            _ => Socket::listen((Ipv4Addr::UNSPECIFIED, port).into(), None),
        })
    }

    /// What turns a peer's candidates into the ways to [dial](super::Dial), best first. It reads this host's
    /// interfaces once.
    pub fn router(&self) -> impl Fn(&[SocketAddr]) -> Vec<Way> + Clone + Send + Sync + use<> {
        let (own, device) = match self {
            Self::Everywhere | Self::Family(_, None) => (interfaces::own(), None),
            Self::Address(_) => (Vec::new(), None),
            Self::Interface(name) | Self::Family(_, Some(name)) => (
                Vec::new(),
                interfaces::named(name, None).ok().and_then(|found| ties::device_to_tie(&found[0])),
            ),
        };
        move |candidates| {
            // An address that both hosts have, such as a container bridge's, would lead back to this one.
            let is_foreign = |to: &&SocketAddr| !to.ip().is_loopback() && !own.contains(&to.ip());
            let is_elsewhere = candidates.iter().any(|to| is_foreign(&to));
            let targets = || candidates.iter().filter(|to| !is_elsewhere || is_foreign(to));
            let devices = device.clone().map(Some).into_iter().chain([None]);
            devices
                .flat_map(|device| targets().map(move |&to| Way::Tcp { to, device: device.clone() }))
                .collect()
        }
    }
}

impl std::fmt::Display for Scope {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Everywhere => f.write_str("all addresses"),
            Self::Address(ip) => ip.fmt(f),
            Self::Interface(name) => f.write_str(name),
            Self::Family(family, None) => write!(f, "all {family} addresses"),
            Self::Family(family, Some(name)) => write!(f, "the {family} address of {name}"),
        }
    }
}

/// Two processes that start to listen on one port at the same moment can both be refused, so the range is tried twice.
fn on_free_port(ports: &Ports, listen: impl Fn(u16) -> io::Result<Socket>) -> io::Result<Socket> {
    let Some(ports) = ports else { return listen(0) };
    let is_taken = |outcome: &io::Result<Socket>| {
        outcome.as_ref().is_err_and(|cause| cause.kind() == io::ErrorKind::AddrInUse)
    };
    let mut outcomes = ports.clone().chain(ports.clone()).map(listen);
    outcomes.find(|outcome| !is_taken(outcome)).unwrap_or_else(|| Err(io::ErrorKind::AddrInUse.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_are_a_range_or_one() {
        assert_eq!([" 5 - 9", "5:9", "7"].map(|text| parse_ports(text).unwrap()), [5..=9, 5..=9, 7..=7]);
        for bad in ["", "9-5", "0-5", "1-65536", "a-b", "1,2"] {
            assert!(parse_ports(bad).unwrap_err().to_string().contains("40000-40099"), "{bad}");
        }
    }

    #[test]
    fn listeners_take_the_free_ports_of_a_range_and_then_say_so() {
        let [a, b] = crate::auth::random().unwrap();
        let (scope, ports) = (Scope::Address(Ipv4Addr::new(127, a, b, 3).into()), Some(19_001..=19_002));
        let listeners = [(); 2].map(|()| scope.listen(&ports).unwrap().remove(0));
        assert_eq!(listeners.each_ref().map(|each| each.local_address().unwrap().port()), [19_001, 19_002]);
        assert!(scope.listen(&ports).unwrap_err().to_string().contains("WEFTLINE_PORTS"));
    }
}
