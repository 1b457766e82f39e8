//! The driver's generic handles, which stand for physical memory or a multicast object, and their export.

use std::any::Any;
use std::ffi::c_int;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use bytemuck::Zeroable;
use weftline_hal_core::memory::{Allocation, Handle};
use weftline_hal_core::{Address, Bytes, Error, Result};

use super::ticket::Ticket;
use crate::context::Context;
use crate::sys::{self, AllocationProperties, FabricHandle, Physical};

pub struct CudaAllocation {
    pub context: &'static Context,
    /// This value's own reference.
    pub handle: Physical,
    pub size: Bytes,
}

impl CudaAllocation {
    pub fn of(allocation: &dyn Allocation) -> Result<&Self> {
        let ours = (allocation as &dyn Any).downcast_ref();
        ours.ok_or_else(|| Error::invalid("the allocation belongs to another backend"))
    }

    pub fn create(context: &'static Context, size: Bytes, handle_types: c_int) -> Result<Self> {
        let has_rdma =
            context.driver.attribute(context.device, sys::ATTRIBUTE_RDMA_WITH_VMM).is_ok_and(|has| has != 0);
        let properties = AllocationProperties::new(context.device, handle_types).with_rdma(has_rdma);
        let mut handle = 0;
        let _entered = context.enter()?;
        // SAFETY: the call reads `properties` and writes `handle`.
        unsafe { context.driver.cuMemCreate(&mut handle, size.0, &properties, 0) }.map_err(|failure| {
            Error::from(failure).during(format!("creating {size} on GPU {}", context.index))
        })?;
        Ok(Self { context, handle, size })
    }

    pub fn import(context: &'static Context, from: &Handle) -> Result<Self> {
        let (driver, mut handle) = (context.driver, 0);
        let _entered = context.enter()?;
        match Ticket::of(from)? {
            Ticket::Descriptor => {
                let descriptor = Ticket::descriptor(from)?.as_raw_fd() as usize;
                // SAFETY: the descriptor is open. For this handle type the driver takes its value, not its address.
                unsafe {
                    driver.cuMemImportFromShareableHandle(&mut handle, descriptor, sys::HANDLE_DESCRIPTOR)
                }?
            }
            Ticket::Fabric(mut bytes) => {
                let address = (&raw mut bytes).expose_provenance();
                // SAFETY: for this handle type the driver reads the bytes at the address, and validates them.
                unsafe { driver.cuMemImportFromShareableHandle(&mut handle, address, sys::HANDLE_FABRIC) }
                    .map_err(|failure| explain_import(failure.into()))?
            }
            Ticket::Legacy(_) | Ticket::SharedHost => {
                return Err(
                    Error::invalid("the handle is not of virtual memory").with_hint("attach it instead")
                );
            }
        }
        Ok(Self { context, handle, size: from.size })
    }

    /// A new hold on the memory that is mapped at `base`, if it came from `cuMemCreate`.
    pub fn mapped_at(context: &'static Context, base: Address, size: Bytes) -> Result<Self> {
        let mut handle = 0;
        let _entered = context.enter()?;
        // SAFETY: the driver looks the address up, and only writes `handle`.
        unsafe { context.driver.cuMemRetainAllocationHandle(&mut handle, base.0) }?;
        Ok(Self { context, handle, size })
    }

    /// Exports a fabric handle or a descriptor, whichever `kind` names.
    pub fn export_as(&self, kind: c_int) -> Result<Handle> {
        let driver = self.context.driver;
        let _entered = self.context.enter()?;
        if kind == sys::HANDLE_FABRIC {
            let mut bytes = FabricHandle::zeroed();
            // SAFETY: for this handle type the driver writes a `FabricHandle`.
            unsafe { driver.cuMemExportToShareableHandle((&raw mut bytes).cast(), self.handle, kind, 0) }?;
            return Ok(Ticket::Fabric(bytes).issue(self.size, None));
        }
        let mut raw: c_int = -1;
        // SAFETY: for this handle type the driver writes one int: a new descriptor, which is ours to close.
        let descriptor = unsafe {
            driver.cuMemExportToShareableHandle(
                (&raw mut raw).cast(),
                self.handle,
                sys::HANDLE_DESCRIPTOR,
                0,
            )?;
            OwnedFd::from_raw_fd(raw)
        };
        Ok(Ticket::Descriptor.issue(self.size, Some(descriptor)))
    }
}

fn explain_import(error: Error) -> Error {
    match error.code() == Some(sys::ERROR_NOT_PERMITTED.into()) {
        true => error.during("this process has no permission on the exporter's IMEX channel"),
        false => error,
    }
}

impl Allocation for CudaAllocation {
    fn size(&self) -> Bytes {
        self.size
    }

    fn export(&self) -> Result<Handle> {
        self.export_as(sys::HANDLE_DESCRIPTOR)
    }
}

impl Drop for CudaAllocation {
    fn drop(&mut self) {
        // SAFETY: the handle is ours. The driver keeps the memory while anything maps it.
        self.context.release(|driver| unsafe { driver.cuMemRelease(self.handle) });
    }
}
