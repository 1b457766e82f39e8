//! Weftline's network provider on UCX, 1.13 to 1.22, which is opened at run time.
//!
//! Each endpoint has a context and a worker of its own, on one NIC, so that Weftline shares out and stripes over a
//! host's NICs as it does with other providers.

mod context;
mod endpoint;
mod nic;
mod resources;
mod sys;
#[cfg(test)]
mod tests;
mod worker;

use std::ffi::c_int;

use once_cell::sync::OnceCell;
use weftline_hal_core::net::{DeviceMemory, Endpoint, EndpointOptions, Nic, Provider};
use weftline_hal_core::{Absent, Bytes, Capability, Error, Result};
use weftline_hal_support::nics::RdmaPort;

use self::context::Context;
use self::endpoint::{DeviceAccess, UcxEndpoint};
use self::resources::Resources;

/// From this length on, the NIC reads a message from host memory straight into its receive. UCX's own estimate charges
/// each message for a registration, which ours do not need.
const LEAST_READ: Bytes = Bytes::kib(32);

/// Messages over UCX.
#[derive(Debug, Default)]
pub struct UcxProvider {
    needs_rdma: bool,
    may_copy: bool,
    survey: OnceCell<Survey>,
}

/// What UCX has on this host, within the user's settings.
#[derive(Debug)]
struct Survey {
    resources: Resources,
    ports: Vec<RdmaPort>,
    memory_types: u64,
    /// Whether a receive that the NIC reads into uses the registration that it names, as it does from release 1.14 on.
    reuses_registrations: bool,
}

impl UcxProvider {
    /// UCX on whatever `UCX_TLS` and `UCX_NET_DEVICES` allow: RDMA, TCP or shared memory.
    pub fn any() -> Self {
        Self::default()
    }

    /// Like [`Self::any`], but it offers nothing unless UCX can use an RDMA NIC.
    pub fn hardware() -> Self {
        Self { needs_rdma: true, ..Self::any() }
    }

    /// Like [`Self::any`], under the name `ucx:copy`. It hands UCX device memory even where no NIC reaches that, and
    /// UCX copies with the vendor's API. Such a copy can wait behind another thread's call, which in turn waits for the
    /// kernel that needs the message, so this serves to test the path of device memory without RDMA.
    pub fn with_device_copies() -> Self {
        Self { may_copy: true, ..Self::any() }
    }

    fn survey(&self) -> Result<&Survey> {
        self.survey.get_or_try_init(|| {
            let context = Context::open(&[], 1)?;
            let (resources, version) = (context.resources()?, context.api.version());
            tracing::debug!("UCX {}.{} has {resources}", version.0, version.1);
            let ports = nic::usable(&resources, &RdmaPort::all());
            Ok(Survey {
                resources,
                ports,
                memory_types: context.memory_types()?,
                reuses_registrations: version >= (1, 14),
            })
        })
    }

    /// Checks that UCX would move device memory without copies on `nic`, or on any card if none is named.
    fn check_reads(&self, nic: Option<&str>) -> Result<()> {
        let Survey { resources, ports, reuses_registrations, .. } = self.survey()?;
        let mut cards = ports.iter().map(nic::name).filter(|card| nic.is_none_or(|name| card == name));
        if !cards.any(|card| resources.can_read_remotely(&card)) {
            return Err(Error::unsupported(format!(
                "UCX has no RDMA NIC with remote reads here; it has {resources}"
            )));
        }
        if !reuses_registrations {
            return Err(Error::unsupported(
                "UCX before 1.14 registers a device's memory again for each message",
            ));
        }
        Ok(())
    }
}

impl Survey {
    /// What an endpoint on `nic` needs in place of UCX's defaults.
    fn settings(&self, nic: &str, has_device_memory: bool) -> Vec<(&'static str, String)> {
        let Self { resources, ports, .. } = self;
        let (is_rdma, is_unset) =
            (ports.iter().any(|port| nic::name(port) == nic), |name| std::env::var_os(name).is_none());
        let mut settings = vec![("NET_DEVICES", nic.into())];
        if is_rdma {
            // Ranks that can share memory use no provider. Between them, the trial should still try the NIC.
            settings.push(("SHM_DEVICES", String::new()));
        } else if resources.has_transport("posix") || resources.has_transport("sysv") {
            // UCX leaves out a transport that does not report a lost peer, and shared memory does so only if asked.
            settings.push(("MM_ERROR_HANDLING", "y".into()));
        }
        // A peer's software acknowledges datagrams, so one that is stopped for 30 s would be lost for good.
        let timeouts = ["UCX_UD_TIMEOUT", "UCX_UD_VERBS_TIMEOUT", "UCX_UD_MLX5_TIMEOUT"];
        if is_rdma && resources.has_datagrams() && timeouts.into_iter().all(is_unset) {
            settings.push(("UD_TIMEOUT", "1000000s".into()));
        }
        // In mid-call, UCX must not copy or pin with the vendor's API, which can wait for the kernel that waits for the
        // message. So it gets no accelerator, or else the NIC reads each of the device's messages into its receive.
        if has_device_memory {
            settings.push(("RNDV_THRESH", DeviceMemory::LEAST_MESSAGE.0.to_string()));
            settings.extend(is_rdma.then(|| ("RNDV_SCHEME", "get_zcopy".into())));
        } else {
            settings.push(("ACC_DEVICES", String::new()));
            settings.extend(
                (is_rdma && self.reuses_registrations && is_unset("UCX_RNDV_THRESH"))
                    .then(|| ("RNDV_THRESH", LEAST_READ.0.to_string())),
            );
        }
        settings
    }
}

impl Provider for UcxProvider {
    fn name(&self) -> &str {
        if self.may_copy { "ucx:copy" } else { "ucx" }
    }

    fn offers(&self) -> Result<Vec<String>> {
        let Survey { resources, ports, .. } = self.survey()?;
        if self.needs_rdma && ports.is_empty() {
            let hint = sys::limits().unwrap_or_else(|| {
                "`ibv_devinfo` must list an active port; install ibverbs-providers (libibverbs and ucx-ib on RHEL), \
                 and give a container /dev/infiniband"
                    .into()
            });
            return Err(
                Error::unsupported(format!("UCX can use no RDMA NIC; it has {resources}")).with_hint(hint)
            );
        }
        Ok(vec![self.name().into()])
    }

    fn device_memory(&self, _offer: &str, backend: &str) -> Capability {
        let survey = self.survey()?;
        if survey.memory_types & (1 << memory_type(backend)?) == 0 {
            let cause = sys::limits().unwrap_or_else(|| "it was built or installed without that".into());
            return Err(Absent::because(format!("UCX has no support for {backend} memory: {cause}")));
        }
        if self.may_copy { Ok(()) } else { Ok(self.check_reads(None)?) }
    }

    fn nics(&self, options: &EndpointOptions) -> Result<Vec<Nic>> {
        let Survey { resources, ports, .. } = self.survey()?;
        nic::list(resources, ports, options)
    }

    fn open(&self, options: &EndpointOptions) -> Result<Box<dyn Endpoint>> {
        let nic = match &options.nic {
            Some(name) => name.clone(),
            None => {
                let nics = self.nics(options)?;
                nics.iter().cycle().nth(options.local_rank).map(|nic| nic.name.clone()).unwrap_or_default()
            }
        };
        let settings = self.survey()?.settings(&nic, options.device_memory.is_some());
        let context = Context::open(&settings, options.size)?;
        let resources = context.resources()?;
        tracing::debug!(rank = options.rank.0, nic, %resources, "opening UCX");
        let access = |memory: DeviceMemory| -> Result<DeviceAccess> {
            let mut access = DeviceAccess { memory_type: memory_type(&memory.backend)?, memory, nic: None };
            if !self.may_copy {
                self.check_reads(Some(&nic))?;
                let domain = resources
                    .domain(&nic)
                    .ok_or_else(|| Error::unsupported(format!("UCX cannot use {nic}")))?;
                access.nic = Some((nic.clone(), domain));
            }
            Ok(access)
        };
        let device = options.device_memory.clone().map(access).transpose()?;
        Ok(Box::new(UcxEndpoint::new(context, &resources, device, options)?))
    }
}

/// What UCX calls the memory of a backend's devices.
fn memory_type(backend: &str) -> Result<c_int> {
    match backend {
        "cuda" => Ok(sys::UCS_MEMORY_TYPE_CUDA),
        "levelzero" => Ok(sys::UCS_MEMORY_TYPE_ZE_DEVICE),
        "host" => Ok(sys::UCS_MEMORY_TYPE_HOST),
        _ => Err(Error::unsupported(format!(
            "the UCX provider cannot register the memory of {backend} devices"
        ))),
    }
}
