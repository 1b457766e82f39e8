//! The network providers that this build knows, and the order in which they are tried.

use std::sync::Arc;

use weftline_hal_core::net::{Endpoint, EndpointOptions, Nic, Provider};
use weftline_hal_core::{Error, Result};
use weftline_hal_host::TcpProvider;
#[cfg(feature = "ofi")]
use weftline_hal_ofi::OfiProvider;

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
];

/// Every network provider, usable here or not. Like [`backends`](crate::backends), it loads only plug-ins.
pub fn networks() -> Vec<Arc<dyn Provider>> {
    let _ = registry::load_from_environment();
    with_registered(["ofi", "mpi", "tcp"].into_iter().flat_map(providers).flatten().collect())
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

/// The providers to try for a list of names, in order. This loads nothing.
pub(crate) fn providers(names: &str) -> Result<Vec<Arc<dyn Provider>>> {
    let mut providers: Vec<Arc<dyn Provider>> = Vec::new();
    let registered = with_registered(Vec::new());
    for name in names.split(',') {
        let name = name.to_ascii_lowercase();
        let words: Vec<&str> = name.split(':').map(str::trim).collect();
        let own = registered.iter().find(|provider| provider.name() == words[0]).cloned();
        match words[..] {
            ["auto"] => providers.extend(with_registered(automatic()?)),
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

/// Without a fast NIC the libraries would only wrap TCP, so they are not even loaded.
fn automatic() -> Result<Vec<Arc<dyn Provider>>> {
    let mut providers: Vec<Arc<dyn Provider>> = Vec::new();
    #[cfg(feature = "ofi")]
    if std::env::var_os("FI_PROVIDER").is_some_and(|filter| !filter.is_empty()) {
        providers.push(Arc::new(OfiProvider::any()));
    } else if has_fast_nic() {
        providers.push(Arc::new(OfiProvider::hardware()));
    }
    // Starting MPI can abort the process, and takes away the application's own chance to.
    #[cfg(feature = "mpi")]
    if has_fast_nic() && weftline_hal_mpi::is_running() {
        providers.push(Arc::new(crate::mpi::provider()?));
    }
    providers.extend([Arc::new(TcpProvider) as _]);
    Ok(providers)
}

/// Whether the kernel lists an RDMA device (InfiniBand, RoCE, EFA, Omni-Path) or a Slingshot one.
#[cfg(any(feature = "mpi", feature = "ofi"))]
fn has_fast_nic() -> bool {
    ["/sys/class/infiniband", "/sys/class/cxi"]
        .iter()
        .any(|class| std::fs::read_dir(class).is_ok_and(|mut devices| devices.next().is_some()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(list: &str) -> Result<Vec<String>> {
        Ok(providers(list)?.iter().map(|provider| provider.name().into()).collect())
    }

    #[test]
    fn plain_tcp_is_the_last_resort() {
        assert_eq!(names("auto").unwrap().last().unwrap(), "tcp");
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
