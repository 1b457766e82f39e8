//! NCCL's config struct, variables and files, in Weftline's terms. `docs/nccl-settings.md` describes them.
//!
//! A `WEFTLINE_` variable wins over NCCL's, and the environment wins over the files. Variables are read anew for each
//! communicator, because programs set them after this library has been loaded.

mod algorithms;
mod config;
mod features;
mod files;
mod logging;
mod network;
mod rendezvous;
mod variables;

use std::ffi::c_int;
use std::sync::Arc;

use weftline::hal::Backend;
use weftline::{Error, Result};

pub use self::algorithms::exclusions;
pub use self::config::{Config, RawConfig, number};
pub use self::features::allows;
pub use self::logging::start_logging;
pub use self::rendezvous::Rendezvous;

/// The backend to use. It is the CPU only on request, since the CPU backend would dereference a device's pointers.
pub fn backend() -> Result<Arc<dyn Backend>> {
    match weftline::backend_from_env()? {
        Some(backend) => Ok(backend),
        None => {
            weftline::backend("cuda").map_err(|error| error.with_hint("for CPUs, set WEFTLINE_BACKEND=host"))
        }
    }
}

/// The calling thread's device. As in CUDA, that is the first until it has chosen one. A missing backend shows when
/// the device is opened.
pub fn current_device() -> usize {
    backend().ok().and_then(|backend| backend.current_device()).unwrap_or(0)
}

/// The device with this number. On the CPU, every number means the one device.
pub fn device(number: c_int) -> Result<usize> {
    let backend = backend()?;
    let count = backend.device_count()?;
    match usize::try_from(number) {
        Ok(_) if backend.name() == "host" => Ok(0),
        Ok(index) if index < count => Ok(index),
        _ => Err(Error::invalid(format!("there is no device {number}: this process sees {count}"))),
    }
}
