//! Building the module for a tile, and launching its kernel.

use std::ffi::{CStr, c_char};
use std::ptr::null_mut;
use std::sync::Mutex;

use weftline_hal_core::{Address, Error, Result};
use weftline_kernels_sycl::{BUILD_FLAGS, INTERPRETER, LANES, ROWS_SPIRV, SPIRV};

use crate::context::Owned;
use crate::gpu::{Gpu, Module};
use crate::streams::Appending;
use crate::sys::{self, Api, Failure, lock, tagged, ze};

/// Compiling takes seconds, so a process does it once for each driver and model of tile.
fn load(gpu: &Gpu, has_rows: bool) -> Result<Module> {
    type Compiled = Vec<((usize, u32, bool), Vec<u8>)>;
    static COMPILED: Mutex<Compiled> = Mutex::new(Vec::new());
    let (mut compiled, key) = (lock(&COMPILED), (gpu.tile.driver.0 as usize, gpu.tile.model, has_rows));
    let mut binaries = compiled.iter().filter(|(other, _)| *other == key);
    if let Some(module) =
        binaries.find_map(|(_, binary)| build(gpu, sys::ZE_MODULE_FORMAT_NATIVE, binary).ok())
    {
        return Ok(module);
    }
    let (module, api) = (
        build(gpu, sys::ZE_MODULE_FORMAT_IL_SPIRV, if has_rows { ROWS_SPIRV } else { SPIRV })?,
        gpu.context.api,
    );
    // SAFETY: `sized` passes room for as many bytes as the size says.
    let binary =
        sized(|size, bytes| unsafe { ze!(api, zeModuleGetNativeBinary(module.handle(), size, bytes)) });
    compiled.extend(binary.map(|binary| (key, binary)));
    Ok(module)
}

fn build(gpu: &Gpu, format: sys::ze_module_format_t, code: &[u8]) -> Result<Module> {
    let description = tagged!(ze_module_desc_t: ZE_STRUCTURE_TYPE_MODULE_DESC,
        format: format, inputSize: code.len(), pInputModule: code.as_ptr(), pBuildFlags: BUILD_FLAGS.as_ptr());
    let (context, device, mut log) = (&gpu.context, gpu.tile.handle.0, null_mut());
    let module = Owned::new(
        context,
        // SAFETY: the code outlives the call, which only writes `module` and `log`.
        |module| unsafe {
            ze!(context.api, zeModuleCreate(context.handle(), device, &description, module, &mut log))
        },
        // SAFETY: a kernel's session holds the module's tile, so no kernel is left.
        |context, module| unsafe { ze!(context.api, zeModuleDestroy(module)) },
    );
    let log = if log.is_null() { String::new() } else { take_log(context.api, log) };
    module.map_err(|failure| Error::from(failure).with_hint(format!("the compiler said {:?}", log.trim())))
}

fn take_log(api: &Api, log: sys::ze_module_build_log_handle_t) -> String {
    // SAFETY: the log is live until it is destroyed here, and `sized` passes the room that the size says.
    unsafe {
        let text = sized(|size, text: *mut u8| {
            ze!(api, zeModuleBuildLogGetString(log, size, text.cast::<c_char>()))
        });
        let _ = ze!(api, zeModuleBuildLogDestroy(log));
        CStr::from_bytes_until_nul(&text.unwrap_or_default())
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned()
    }
}

/// Asks a query for its size, and then has it fill in that many bytes.
fn sized(query: impl Fn(&mut usize, *mut u8) -> Result<(), Failure>) -> Result<Vec<u8>, Failure> {
    let mut size = 0;
    query(&mut size, null_mut())?;
    let mut bytes = vec![0; size];
    query(&mut size, bytes.as_mut_ptr()).map(|()| bytes)
}

/// A kernel holds its arguments, so each session has its own.
pub struct Kernel {
    kernel: Owned<sys::_ze_kernel_handle_t>,
    /// The last argument as it stands, which most launches leave alone.
    request: u64,
}

impl Kernel {
    /// The kernel must be dropped before `gpu`.
    pub fn new(gpu: &Gpu, request_queue: Option<Address>, has_rows: bool) -> Result<Self> {
        let module = gpu.modules[usize::from(has_rows)]
            .get_or_try_init(|| load(gpu, has_rows).map_err(|error| error.during("compiling the kernel")))?;
        let api = gpu.context.api;
        let description =
            tagged!(ze_kernel_desc_t: ZE_STRUCTURE_TYPE_KERNEL_DESC, pKernelName: INTERPRETER.as_ptr());
        let kernel = Owned::new(
            &gpu.context,
            // SAFETY: the name ends in a NUL, and the call only writes `kernel`.
            |kernel| unsafe { ze!(api, zeKernelCreate(module.handle(), &description, kernel)) },
            // SAFETY: the session has waited for its launches.
            |context, kernel| unsafe { ze!(context.api, zeKernelDestroy(kernel)) },
        )?;
        // Buffers, arenas and queues are all reached through the image, and may be of any kind.
        let indirect = sys::ZE_KERNEL_INDIRECT_ACCESS_FLAG_HOST
            | sys::ZE_KERNEL_INDIRECT_ACCESS_FLAG_DEVICE
            | sys::ZE_KERNEL_INDIRECT_ACCESS_FLAG_SHARED;
        let mut properties = tagged!(ze_kernel_properties_t: ZE_STRUCTURE_TYPE_KERNEL_PROPERTIES);
        // SAFETY: no other thread has the kernel, and its last two arguments are each a `u64`.
        unsafe {
            ze!(api, zeKernelGetProperties(kernel.handle(), &mut properties))?;
            let largest = gpu.tile.largest_group.min(properties.maxNumSubgroups * LANES).max(LANES);
            ze!(api, zeKernelSetGroupSize(kernel.handle(), 1 << largest.ilog2(), 1, 1))?;
            ze!(api, zeKernelSetIndirectAccess(kernel.handle(), indirect))?;
            set_argument(&kernel, 2, request_queue.unwrap_or_default().0)?;
            set_argument(&kernel, 3, 0_u64)?;
        }
        if properties.spillMemSize != 0 {
            tracing::debug!(
                "the kernel spills {} bytes of registers on {}",
                properties.spillMemSize,
                gpu.info.name
            );
        }
        Ok(Self { kernel, request: 0 })
    }

    /// `request` is the number that the copy-engine proxy has given the launch, or 0.
    ///
    /// # Safety
    /// `image` must be the address of a launch image of `words` words and `workers` workers, which stays valid
    /// until the launch has ended, as does all that it names.
    pub unsafe fn append(
        &mut self,
        list: &Appending<'_>,
        image: Address,
        words: u32,
        workers: u32,
        request: u64,
    ) -> Result<()> {
        let groups = sys::ze_group_count_t { groupCountX: workers, groupCountY: 1, groupCountZ: 1 };
        // SAFETY: the caller's promise. The launch copies the arguments.
        unsafe {
            set_argument(&self.kernel, 0, image.0)?;
            set_argument(&self.kernel, 1, words)?;
            if request != self.request {
                set_argument(&self.kernel, 3, request)?;
                self.request = request;
            }
            let kernel = self.kernel.handle();
            Ok(ze!(
                list.api,
                zeCommandListAppendLaunchKernel(list.list, kernel, &groups, null_mut(), 0, null_mut())
            )?)
        }
    }
}

/// # Safety
/// The value must be of the argument's type, and no other thread may be using the kernel.
unsafe fn set_argument<T>(
    kernel: &Owned<sys::_ze_kernel_handle_t>,
    index: u32,
    value: T,
) -> Result<(), Failure> {
    let (api, value) = (kernel.context.api, (&raw const value).cast());
    // SAFETY: the caller's promise.
    unsafe { ze!(api, zeKernelSetArgumentValue(kernel.handle(), index, size_of::<T>(), value)) }
}
