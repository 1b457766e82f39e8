//! Backends and the devices that they open.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::exec::Executor;
use crate::links::Links;
use crate::memory::Memory;
use crate::{Absent, Capability, Error, Result};

/// One vendor's devices. Constructing a backend loads nothing.
pub trait Backend: Send + Sync {
    /// The name that selects the backend, in lower case.
    fn name(&self) -> &str;

    /// How many devices this process can use, at least 1, or why it can use none.
    fn device_count(&self) -> Capability<usize>;

    /// The vendor's driver and its version, for people to read.
    fn driver(&self) -> Option<String> {
        None
    }

    /// The device that the calling thread already works with, if the vendor has such a notion.
    fn current_device(&self) -> Option<usize> {
        None
    }

    /// Opens a device. The same one may be open several times, from any threads.
    fn open(&self, index: usize) -> Result<Arc<dyn Device>>;

    /// Makes the backend work in the caller's context for the rest of the process, where the vendor ties buffers
    /// and streams to a context. The call fails while a device is open in another context.
    ///
    /// # Safety
    /// `context` must be the vendor's handle of a context that covers every device that is opened, and must live
    /// until the backend [is idle](Self::is_idle) for good.
    unsafe fn use_context(&self, context: NonNull<c_void>) -> Result<()> {
        let _ = context;
        Err(Error::unsupported(format!("the {} backend takes no context", self.name())))
    }

    /// Whether the context that the backend [was given](Self::use_context), if any, may be destroyed. A backend
    /// becomes idle soon after the last communicator, buffer and device has been dropped.
    fn is_idle(&self) -> bool {
        true
    }
}

/// An open device. No method changes the calling thread's current context or affinity.
///
/// # Safety
/// Each method must always return the same part, and the parts must belong together: the executor runs
/// plans on the addresses that the memory gives. The executor, and the sessions, streams and marks that it
/// makes, must do what their documentation says, since buffers are released once they report work as ended.
///
/// ```compile_fail,E0200
/// # use weftline_hal_core::{memory::*, *};
/// struct Wild;
/// impl Device for Wild {
/// #     fn info(&self) -> &DeviceInfo { unimplemented!() }
/// #     fn memory(&self) -> &dyn Memory { unimplemented!() }
/// #     fn links(&self) -> &dyn links::Links { unimplemented!() }
/// #     fn executor(&self) -> &dyn exec::Executor { unimplemented!() }
/// }
/// ```
pub unsafe trait Device: Send + Sync {
    /// Which device this is.
    fn info(&self) -> &DeviceInfo;

    /// The device's number in its vendor's API, by which other libraries in this process name it.
    fn ordinal(&self) -> Option<usize> {
        None
    }

    /// The device's memory.
    fn memory(&self) -> &dyn Memory;

    /// The device's links to other devices.
    fn links(&self) -> &dyn Links;

    /// What runs plans on the device.
    fn executor(&self) -> &dyn Executor;

    /// What a caller needs to make buffers and streams of its own for this device.
    fn handles(&self) -> Capability<Handles> {
        Err(Absent::because("the backend has no context to share"))
    }
}

/// The vendor's own handles of a device, which are valid while the device is open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Handles {
    /// The context that the backend works in.
    pub context: *mut c_void,
    /// The device.
    pub device: *mut c_void,
}

impl Handles {
    /// The handles of `device` in `context`.
    pub fn new(context: *mut c_void, device: *mut c_void) -> Self {
        Self { context, device }
    }
}

/// The identity of a device.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The backend's name.
    pub backend: String,
    /// The model, for people to read.
    pub name: String,
    /// Equal in two processes of one host exactly when they mean the same device.
    pub uuid: [u8; 16],
    /// The NUMA node nearest to the device, if known.
    pub numa_node: Option<u32>,
    /// The device's PCI address, such as `0000:3b:00.0`, if it has one.
    pub pci_address: Option<String>,
    /// The generation of NVLink that goes with the device's architecture, which sets the speed of each link.
    pub nvlink_generation: Option<u32>,
    /// Whatever else the backend needs to [classify a link](Links::link) to this device.
    pub link_data: Vec<u8>,
}

impl DeviceInfo {
    /// An identity with no NUMA node and no link data.
    pub fn new(backend: impl Into<String>, name: impl Into<String>, uuid: [u8; 16]) -> Self {
        Self {
            backend: backend.into(),
            name: name.into(),
            uuid,
            numa_node: None,
            pci_address: None,
            nvlink_generation: None,
            link_data: Vec::new(),
        }
    }
}
