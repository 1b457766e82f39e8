//! How a user narrows down the addresses and the NICs that a rank may use.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// A version of the Internet Protocol. It parses from `"ipv4"` or `"ipv6"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
pub enum AddressFamily {
    /// Version 4.
    #[strum(to_string = "IPv4")]
    Ipv4,
    /// Version 6.
    #[strum(to_string = "IPv6")]
    Ipv6,
}

impl AddressFamily {
    /// Whether `ip` is of `family`. With no family, every address is.
    pub fn admits(family: Option<Self>, ip: IpAddr) -> bool {
        family.is_none_or(|family| ip.to_canonical().is_ipv4() == (family == Self::Ipv4))
    }
}

impl std::str::FromStr for AddressFamily {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut families = [Self::Ipv4, Self::Ipv6].into_iter();
        families.find(|family| family.to_string().eq_ignore_ascii_case(text.trim())).ok_or_else(|| {
            Error::invalid(format!("unknown address family {text:?}")).with_hint("use ipv4 or ipv6")
        })
    }
}

/// A choice of NICs by name, written as in `NCCL_IB_HCA`. The default admits all.
///
/// It is a list of prefixes with commas, each of which may end in a colon and a port's number. After a leading `=` the
/// list has whole names. After a leading `^`, or `^=`, it names the NICs to leave out.
///
/// ```
/// # use weftline_hal_core::net::NicFilter;
/// let filter = NicFilter::new("^=mlx5_1,mlx5_2:2");
/// assert!(filter.admits_port("mlx5_10", 1) && filter.admits_port("mlx5_2", 1));
/// assert!(!filter.admits_port("mlx5_1", 1) && !filter.admits_port("mlx5_2", 2));
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct NicFilter(String);

impl NicFilter {
    /// The filter that `list` describes.
    pub fn new(list: &str) -> Self {
        Self(list.trim().into())
    }

    /// Whether the port with this `number` on `device` may be used.
    pub fn admits_port(&self, device: &str, number: u32) -> bool {
        self.admits(device, |entry| {
            // Any further fields place the port in the network, and select nothing.
            let mut fields = entry.split(':').map(str::trim);
            let (name, port) = (fields.next()?, fields.next().unwrap_or_default());
            (matches!(port, "" | "-1") || port.parse() == Ok(number)).then_some(name)
        })
    }

    /// Whether one of the kernel's interfaces may be used. A colon is then part of a name, as in the alias `eth0:1`.
    pub fn admits_interface(&self, name: &str) -> bool {
        self.admits(name, Some)
    }

    /// `pattern_of` gives the name or prefix in an entry of the list, unless the entry is about something else.
    fn admits<'a>(&'a self, name: &str, pattern_of: impl Fn(&'a str) -> Option<&'a str>) -> bool {
        let (avoids, list) = self.0.strip_prefix('^').map_or((false, &*self.0), |rest| (true, rest));
        let (is_exact, list) = list.strip_prefix('=').map_or((false, list), |rest| (true, rest));
        let mut entries = list.split(',').map(str::trim).filter(|entry| !entry.is_empty()).peekable();
        let matches = |pattern: &str| if is_exact { name == pattern } else { name.starts_with(pattern) };
        entries.peek().is_none() || entries.filter_map(pattern_of).any(matches) != avoids
    }

    /// The error of a provider that has only the NICs with these `names`, of which the filter admits none.
    pub fn refusal(&self, names: &[String]) -> Error {
        Error::unsupported(format!("the filter {:?} leaves none of the NICs {}", self.0, names.join(", ")))
            .with_hint("name one of them in WEFTLINE_NICS")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_has_prefixes_whole_names_ports_and_exclusions() {
        let ports = [("mlx5_1", 1), ("mlx5_1", 2), ("mlx5_10", 1), ("bnxt_re0", 1)];
        for (list, expected) in [
            ("", [true; 4]),
            ("mlx5_1", [true, true, true, false]),
            ("=mlx5_1", [true, true, false, false]),
            (" mlx5_1:2, bnxt ,", [false, true, false, true]),
            ("=mlx5_1:1:0:1,mlx5_10::1", [true, false, true, false]),
            ("^mlx5", [false, false, false, true]),
            ("^=mlx5_1:1", [false, true, true, true]),
            ("mlx5_1:x", [false; 4]),
        ] {
            let filter = NicFilter::new(list);
            assert_eq!(ports.map(|(device, number)| filter.admits_port(device, number)), expected, "{list}");
        }
        let alias = NicFilter::new("=eth0:1");
        assert_eq!(["eth0", "eth0:1"].map(|name| alias.admits_interface(name)), [false, true]);
    }

    #[test]
    fn a_family_parses_in_any_case_and_admits_its_own_addresses() {
        let family = Some(" IPV6".parse().unwrap());
        let admitted = |ip: &str| AddressFamily::admits(family, ip.parse().unwrap());
        assert_eq!(["fd00::1", "10.0.0.1", "::ffff:10.0.0.1"].map(admitted), [true, false, false]);
        assert!("inet".parse::<AddressFamily>().unwrap_err().to_string().contains("use ipv4 or ipv6"));
    }
}
