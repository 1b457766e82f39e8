//! The network providers that this build knows, and the order in which they are tried.

use std::sync::Arc;

use weftline_hal_core::net::{Endpoint, EndpointOptions, Nic, NicFilter, Provider};
use weftline_hal_core::{Error, Result};
use weftline_hal_host::TcpProvider;
#[cfg(feature = "ofi")]
use weftline_hal_ofi::OfiProvider;
use weftline_hal_support::nics::{Fabric, RdmaPort};
#[cfg(feature = "ucx")]
use weftline_hal_ucx::UcxProvider;

use crate::registry;

const NAMES: &[&str] = &[
    "auto",
    "tcp",
    #[cfg(feature = "mpi")]
    "mpi",
    #[cfg(feature = "ofi")]
    "ofi",
    #[cfg(feature = "ofi")]
    "ofi:PROVIDER",
    #[cfg(feature = "ucx")]
    "ucx",
];

/// Every network provider, usable here or not. Like [`backends`](crate::backends), it loads only plug-ins.
pub fn networks() -> Vec<Arc<dyn Provider>> {
    let _ = registry::load_from_environment();
    let named = |name| providers(name, &NicFilter::default());
    with_registered(["ucx", "ofi", "mpi", "tcp"].into_iter().flat_map(named).flatten().collect())
}

fn with_registered(built_in: Vec<Arc<dyn Provider>>) -> Vec<Arc<dyn Provider>> {
    registry::merge(registry::registered().providers.clone(), built_in, |provider| provider.name())
}

/// One transport of a registered provider, such as `acme:fast`.
struct Transport(String, Arc<dyn Provider>);

impl Provider for Transport {
    fn name(&self) -> &str {
        &self.0
    }

    fn device_memory(&self, offer: &str, backend: &str) -> weftline_hal_core::Capability {
        self.1.device_memory(offer, backend)
    }

    fn nics(&self, options: &EndpointOptions) -> Result<Vec<Nic>> {
        self.1.nics(options)
    }

    fn open(&self, options: &EndpointOptions) -> Result<Box<dyn Endpoint>> {
        self.1.open(options)
    }
}

/// The providers to try for a list of names, in order, by a rank that may use these `nics`. This loads nothing.
pub(crate) fn providers(names: &str, nics: &NicFilter) -> Result<Vec<Arc<dyn Provider>>> {
    let mut providers: Vec<Arc<dyn Provider>> = Vec::new();
    let registered = with_registered(Vec::new());
    for name in names.split(',') {
        let name = name.to_ascii_lowercase();
        let words: Vec<&str> = name.split(':').map(str::trim).collect();
        let own = registered.iter().find(|provider| provider.name() == words[0]).cloned();
        match words[..] {
            ["auto"] => providers.extend(with_registered(automatic(FastNics::of_this_host(nics))?)),
            [_] if own.is_some() => providers.extend(own),
            [_, _] if own.is_some() => {
                providers.extend(own.map(|own| Arc::new(Transport(words.join(":"), own)) as _))
            }
            ["tcp"] => providers.push(Arc::new(TcpProvider)),
            #[cfg(feature = "mpi")]
            ["mpi"] => providers.push(Arc::new(crate::mpi::provider()?)),
            #[cfg(feature = "ofi")]
            ["ofi"] => providers.push(Arc::new(OfiProvider::any())),
            #[cfg(feature = "ofi")]
            ["ofi", provider] if !provider.is_empty() => {
                providers.push(Arc::new(OfiProvider::named(provider)))
            }
            #[cfg(feature = "ucx")]
            ["ucx"] => providers.push(Arc::new(UcxProvider::any())),
            #[cfg(feature = "ucx")]
            ["ucx", "copy"] => providers.push(Arc::new(UcxProvider::with_device_copies())),
            _ => {
                let known =
                    Vec::from_iter(NAMES.iter().copied().chain(registered.iter().map(|own| own.name())));
                return Err(Error::invalid(format!("unknown network provider {:?}", name.trim()))
                    .with_hint(format!("use one of {}, or several with commas", known.join(", "))));
            }
        }
    }
    Ok(providers)
}

/// The kinds of NIC that the kernel lists, besides those for its own sockets.
#[derive(Clone, Copy)]
#[cfg_attr(not(all(feature = "ofi", feature = "ucx")), allow(dead_code))]
struct FastNics {
    /// InfiniBand or RoCE.
    has_infiniband: bool,
    /// Slingshot, EFA, Omni-Path or iWARP.
    has_other: bool,
}

impl FastNics {
    fn of_this_host(filter: &NicFilter) -> Self {
        let ports = RdmaPort::all().into_iter().filter(|port| filter.admits_port(&port.device, port.number));
        let fabrics = Vec::from_iter(ports.map(|port| port.fabric));
        let mut slingshot = std::fs::read_dir("/sys/class/cxi").into_iter().flatten().flatten();
        let has_slingshot = slingshot.any(|nic| filter.admits_port(&nic.file_name().to_string_lossy(), 1));
        Self {
            has_infiniband: fabrics.iter().any(|&fabric| fabric != Fabric::Other),
            has_other: has_slingshot || fabrics.contains(&Fabric::Other),
        }
    }
}

/// Without a fast NIC the libraries would only wrap TCP, so they are not even loaded.
#[cfg_attr(not(any(feature = "mpi", feature = "ofi", feature = "ucx")), allow(unused_variables))]
fn automatic(nics: FastNics) -> Result<Vec<Arc<dyn Provider>>> {
    let mut providers: Vec<Arc<dyn Provider>> = Vec::new();
    #[cfg(feature = "ofi")]
    let is_filtered = std::env::var_os("FI_PROVIDER").is_some_and(|filter| !filter.is_empty());
    #[cfg(feature = "ofi")]
    if is_filtered {
        providers.push(Arc::new(OfiProvider::any()));
    } else if nics.has_other {
        // Beside another fabric, an InfiniBand or RoCE NIC is usually there for storage.
        let hardware = OfiProvider::hardware();
        providers.push(Arc::new(if nics.has_infiniband { hardware.for_verbs(false) } else { hardware }));
    }
    #[cfg(feature = "ucx")]
    if nics.has_infiniband {
        providers.push(Arc::new(UcxProvider::hardware()));
    }
    #[cfg(feature = "ofi")]
    if nics.has_infiniband && !is_filtered {
        providers.push(Arc::new(OfiProvider::hardware().for_verbs(true)));
    }
    // Starting MPI can abort the process, and takes away the application's own chance to.
    #[cfg(feature = "mpi")]
    if (nics.has_infiniband || nics.has_other) && weftline_hal_mpi::is_running() {
        providers.push(Arc::new(crate::mpi::provider()?));
    }
    providers.extend([Arc::new(TcpProvider) as _]);
    Ok(providers)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(list: &str) -> Result<Vec<String>> {
        Ok(providers(list, &NicFilter::default())?.iter().map(|provider| provider.name().into()).collect())
    }

    #[test]
    fn plain_tcp_is_the_last_resort() {
        assert_eq!(names("auto").unwrap().last().unwrap(), "tcp");
    }

    #[test]
    #[cfg(all(feature = "ofi", feature = "ucx"))]
    fn ucx_is_tried_where_there_is_infiniband_and_after_the_hosts_other_fabrics() {
        for (has_infiniband, has_other, expected) in [
            (false, false, &["tcp"][..]),
            (true, false, &["ucx", "ofi", "tcp"]),
            (false, true, &["ofi", "tcp"]),
            (true, true, &["ofi", "ucx", "ofi", "tcp"]),
        ] {
            let providers = with_registered(automatic(FastNics { has_infiniband, has_other }).unwrap());
            assert_eq!(Vec::from_iter(providers.iter().map(|provider| provider.name())), expected);
        }
    }

    #[test]
    #[cfg(feature = "ofi")]
    fn named_providers_get_no_others() {
        assert_eq!(names(" OFI : Psm3 ").unwrap(), ["ofi:psm3"]);
        assert_eq!(names("ofi:verbs, tcp").unwrap(), ["ofi:verbs", "tcp"]);
    }

    #[test]
    fn a_bad_name_gets_the_good_ones() {
        for bad in ["udp", "ofi:", "tcp,", "tcp:x"] {
            assert!(names(bad).unwrap_err().to_string().contains("use one of auto, tcp"), "{bad}");
        }
    }
}
