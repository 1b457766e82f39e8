//! Weftline's NVIDIA backend.
//!
//! The driver (`libcuda.so.1`) is opened at run time, so nothing of NVIDIA's is needed to build or
//! to start. The backend works in each device's primary context, which the CUDA runtime, PyTorch and
//! cudarc use too, and a [`Stream`](weftline_hal_core::Stream) is a `CUstream` of that context.
//!
//! # Layers
//!
//! A module imports only those of the rows above its own.
//!
//! | Modules | Job |
//! |---|---|
//! | `sys`, `per_gpu` | The driver's and NVML's entry points; state that lasts as long as the process |
//! | `gpu` | Which GPU a device is, and what it can run |
//! | `context` | The primary context, and the rules for calling the driver in it |
//! | `memory`, `modules` | Allocating and sharing memory; loading the kernels' code |
//! | `links`, `executor` | The paths to other GPUs; running plans |

mod context;
mod executor;
mod gpu;
mod links;
mod memory;
mod modules;
mod per_gpu;
mod sys;

use std::sync::Arc;

use weftline_hal_core::exec::Executor;
use weftline_hal_core::links::Links;
use weftline_hal_core::memory::Memory;
use weftline_hal_core::{Absent, Backend, Capability, Device, DeviceInfo, Result};

use crate::context::Context;

/// The backend named `cuda`.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct CudaBackend;

impl Backend for CudaBackend {
    fn name(&self) -> &str {
        "cuda"
    }

    fn device_count(&self) -> Capability<usize> {
        match sys::driver()?.device_count()? {
            0 => Err(Absent::because("the NVIDIA driver lists no GPU; check CUDA_VISIBLE_DEVICES")),
            count => Ok(count),
        }
    }

    fn driver(&self) -> Option<String> {
        let mut version = 0;
        // SAFETY: the call only writes `version`.
        unsafe { sys::driver().ok()?.cuDriverGetVersion(&mut version) }.ok()?;
        Some(format!("NVIDIA, for CUDA {}.{}", version / 1000, version % 1000 / 10))
    }

    fn current_device(&self) -> Option<usize> {
        let mut device = 0;
        // SAFETY: the call only writes `device`.
        unsafe { sys::driver().ok()?.cuCtxGetDevice(&mut device) }.ok()?;
        usize::try_from(device).ok()
    }

    fn open(&self, index: usize) -> Result<Arc<dyn Device>> {
        CudaDevice::open(index, None)
    }
}

impl CudaBackend {
    /// For tests: opens a device that runs multicast steps with `module` in place of the shipped one.
    ///
    /// # Safety
    /// `module` must be a build of the same kernel, and the same in every call.
    #[doc(hidden)]
    pub unsafe fn open_with_multicast_module(index: usize, module: &'static [u8]) -> Result<Arc<dyn Device>> {
        CudaDevice::open(index, Some(module))
    }
}

struct CudaDevice {
    info: DeviceInfo,
    memory: Arc<memory::CudaMemory>,
    links: links::CudaLinks,
    executor: executor::CudaExecutor,
}

impl CudaDevice {
    /// The fabric's state is read anew, so a later communicator finds a fabric that has come up since.
    fn open(index: usize, module: Option<&'static [u8]>) -> Result<Arc<dyn Device>> {
        let context = Context::of_device(index)?;
        let memory = Arc::new(memory::CudaMemory::new(context));
        let links = links::CudaLinks::new(context, memory.clone());
        let mut info = context.gpu.info.clone();
        info.link_data = links.data()?;
        let executor = executor::CudaExecutor(context, module, modules::Modules::of(context));
        let device: Arc<dyn Device> = Arc::new(Self { info, memory: memory.clone(), links, executor });
        memory.belong_to(&device);
        Ok(device)
    }
}

// SAFETY: all parts are made once, for one GPU's context.
unsafe impl Device for CudaDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn ordinal(&self) -> Option<usize> {
        Some(self.executor.0.index)
    }

    fn memory(&self) -> &dyn Memory {
        &*self.memory
    }

    fn links(&self) -> &dyn Links {
        &self.links
    }

    fn executor(&self) -> &dyn Executor {
        &self.executor
    }
}
