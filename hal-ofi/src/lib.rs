//! Weftline's network provider on libfabric, 1.17 to 2.x, which is opened at run time.
//!
//! It asks little of a libfabric provider: reliable datagrams with tags, and remote writes or reads if there are
//! any. Ordering, matching and flow control are done here, since that is where providers differ most.

mod catalogue;
mod endpoint;
mod nic;
mod port;
mod queue;
#[cfg(test)]
mod stand_in;
mod sys;

use rustix::fs::Access;
use weftline_hal_core::net::{Endpoint, EndpointOptions, Nic, Provider};
use weftline_hal_core::{Absent, Capability, Error, Result};
use weftline_hal_support::exit;
use weftline_hal_support::nics::RdmaPort;

use self::catalogue::{Catalogue, Extras};
use self::endpoint::OfiEndpoint;
use self::port::Port;

/// The providers that drive a NIC themselves, best first.
const HARDWARE: [&str; 6] = ["cxi", "efa", "opx", "psm2", "verbs", "psm3"];
/// Where those start that serve InfiniBand and RoCE.
const FIRST_ON_VERBS: usize = 4;
/// The software providers that are worth trying unasked.
const SOFTWARE: [&str; 3] = ["tcp", "net", "shm"];
/// The providers whose remote reads are the NIC's own work.
const READING_NICS: [&str; 3] = ["cxi", "efa", "verbs"];

/// Messages over libfabric. Its transports are called `ofi:` and then the name of libfabric's provider.
#[derive(Clone, Debug)]
pub struct OfiProvider {
    name: String,
    hardware: &'static [&'static str],
    is_hardware_only: bool,
    uses_rma: bool,
    uses_writes: bool,
}

impl OfiProvider {
    /// The providers that libfabric has here and that `FI_PROVIDER` allows, best first.
    pub fn any() -> Self {
        Self {
            name: "ofi".into(),
            hardware: &HARDWARE,
            is_hardware_only: false,
            uses_rma: true,
            uses_writes: true,
        }
    }

    /// Like [`Self::any`], with only the providers that drive a NIC themselves.
    pub fn hardware() -> Self {
        Self { is_hardware_only: true, ..Self::any() }
    }

    /// Keeps only the hardware providers that serve InfiniBand and RoCE, or only the others.
    #[must_use]
    pub fn for_verbs(self, is_wanted: bool) -> Self {
        let (others, on_verbs) = HARDWARE.split_at(FIRST_ON_VERBS);
        Self { hardware: if is_wanted { on_verbs } else { others }, ..self }
    }

    /// One provider, such as `"psm3"`, `"verbs"` or `"tcp;ofi_rxm"`.
    pub fn named(provider: &str) -> Self {
        Self { name: format!("ofi:{}", provider.to_ascii_lowercase()), ..Self::any() }
    }

    /// Moves long messages as tagged ones too, as is done where a provider has no remote reads.
    #[must_use]
    pub fn without_rma(self) -> Self {
        Self { uses_rma: false, ..self }
    }

    /// Has receivers read long messages, as is done where a provider's writes do not tell their target.
    #[must_use]
    pub fn without_writes(self) -> Self {
        Self { uses_writes: false, ..self }
    }

    /// Remote reads would save shm no copy.
    fn may_read(&self, provider: &str) -> bool {
        self.uses_rma && provider != "shm"
    }

    /// The name of the libfabric provider that `options` asks for.
    fn chosen(&self, options: &EndpointOptions) -> Result<String> {
        let offer = match &options.offer {
            Some(offer) => offer.clone(),
            None => self.offers()?.swap_remove(0),
        };
        Ok(offer.trim_start_matches("ofi:").into())
    }

    fn open_port(&self, provider: &str, options: &EndpointOptions) -> Result<Port> {
        if matches!(provider, "shm" | "psm3") {
            // Without a writable /dev/shm, both providers would report a lack of memory, or crash.
            rustix::fs::access("/dev/shm", Access::WRITE_OK)
                .map_err(|cause| Error::system(format!("{provider} needs to write to /dev/shm"), cause))?;
        }
        let choices: &[Extras] = match options.device_memory {
            Some(_) => &[Extras::DeviceReads],
            None if self.may_read(provider) => &[Extras::Reads, Extras::None],
            None => &[Extras::None],
        };
        for &extras in choices {
            let catalogue = Catalogue::query(Some(provider), extras)?;
            if let Some(entry) = nic::choose(&catalogue, &RdmaPort::all(), options)? {
                tracing::debug!(
                    rank = options.rank.0,
                    provider = entry.stack(),
                    nic = entry.name(),
                    ?extras,
                    "opening"
                );
                let context = format!("{} on {}", entry.stack(), entry.name());
                return Port::open(entry.duplicate()?, options).map_err(|error| error.during(context));
            }
        }
        let present = present()?;
        Err(if present.iter().any(|name| name == provider) {
            let nic = options.nic.clone().unwrap_or_else(|| options.local_address.to_string());
            Error::unsupported(format!("libfabric's {provider} provider cannot use {nic}"))
                .with_hint("choose another interface with WEFTLINE_IFACE")
        } else {
            absence(&format!("no usable {provider} provider"), &present)
        })
    }
}

impl Provider for OfiProvider {
    fn name(&self) -> &str {
        &self.name
    }

    fn offers(&self) -> Result<Vec<String>> {
        if self.name.contains(':') {
            return Ok(vec![self.name.clone()]);
        }
        let present = present()?;
        let ranked = self.hardware.iter().chain(SOFTWARE.iter().filter(|_| !self.is_hardware_only));
        let mut names: Vec<&str> =
            ranked.copied().filter(|name| present.iter().any(|each| each == name)).collect();
        if names.is_empty() && !self.is_hardware_only {
            names.extend(present.iter().map(String::as_str));
        }
        if names.is_empty() {
            return Err(absence("no provider for this host's NICs", &present));
        }
        Ok(names.iter().map(|name| format!("ofi:{name}")).collect())
    }

    // What the NIC does not move by itself, a provider may copy with the vendor's API, and such a copy can
    // wait for the very kernel that is waiting for the message.
    fn device_memory(&self, offer: &str, backend: &str) -> Capability {
        let provider = offer.trim_start_matches("ofi:");
        port::interface_of(backend)?;
        if self.uses_rma
            && READING_NICS.contains(&core_of(provider))
            && Catalogue::query(Some(provider), Extras::DeviceReads)?.entries().next().is_some()
        {
            return Ok(());
        }
        Err(Absent::because(format!("libfabric's {provider} provider has no remote reads with FI_HMEM")))
    }

    fn nics(&self, options: &EndpointOptions) -> Result<Vec<Nic>> {
        let catalogue = Catalogue::query(Some(&self.chosen(options)?), Extras::None)?;
        nic::list(&catalogue, &RdmaPort::all(), options)
    }

    fn open(&self, options: &EndpointOptions) -> Result<Box<dyn Endpoint>> {
        let mut port = self.open_port(&self.chosen(options)?, options)?;
        port.writes &= self.uses_writes;
        // The provider may have brought exit handlers of its own.
        exit::guard();
        Ok(Box::new(OfiEndpoint::new(port, options)?))
    }
}

/// The provider at the bottom of a stack such as `verbs;ofi_rxm`.
fn core_of(stack: &str) -> &str {
    stack.split_once(';').map_or(stack, |(core, _)| core)
}

/// The providers that have reliable datagrams with tags.
fn present() -> Result<Vec<String>> {
    let catalogue = Catalogue::query(None, Extras::None)?;
    let mut names: Vec<String> = catalogue.entries().map(|entry| core_of(&entry.stack()).into()).collect();
    names.sort();
    names.dedup();
    Ok(names)
}

fn absence(what: &str, present: &[String]) -> Error {
    let error = Error::unsupported(format!("libfabric has {what}; it has [{}]", present.join(", ")));
    error.with_hint(match std::env::var("FI_PROVIDER") {
        Ok(filter) if !filter.is_empty() => format!("FI_PROVIDER={filter} limits the choice"),
        _ => "FI_PROVIDER_PATH names the folder of providers that are installed apart".into(),
    })
}
