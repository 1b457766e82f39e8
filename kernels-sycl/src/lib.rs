//! The kernel that runs Weftline's plans on Intel GPUs, as SPIR-V.
//!
//! The SPIR-V is generated from `sycl/` and the common executor by `cargo xtask kernels`, and committed, so that
//! no build needs oneAPI. The driver compiles it for its device on first use.

pub mod recipe;
mod requests;
#[cfg(test)]
mod tests;

use std::ffi::CStr;
use std::time::Duration;

pub use requests::{RequestQueue, RequestedCopy};

/// The module. It needs a device with 64-bit floats and sub-groups of [`LANES`].
pub const SPIRV: &[u8] = include_bytes!("../spirv/run_plans.spv");

/// The module for work that has operands. Its kernel also has the steps on rows, and so takes longer to compile and spills
/// a few registers.
pub const ROWS_SPIRV: &[u8] = include_bytes!("../spirv/run_rows.spv");

/// What the driver's compiler must be told.
pub const BUILD_FLAGS: &CStr = c"-ze-opt-greater-than-4GB-buffer-required";

/// The kernel of either module, with a work-group per worker. Its arguments are the address of the launch image, the
/// image's number of words as a `u32`, the address of a [`RequestQueue`] as a `u64`, and the `u64` number of the launch's
/// request. With the number 0, the kernel makes all moves itself and needs no queue.
pub const INTERPRETER: &CStr = c"__sycl_kernel_run_plans";

/// The size of a sub-group; with 32, registers would spill. A work-group's size must be a power of two, and
/// no less than this.
pub const LANES: u32 = 16;

/// The most by which the host may advance the kernel's clock at once. The kernel takes this off every time that it
/// measures, because a step may come just after the first reading.
pub const CLOCK_STEP: Duration = Duration::from_millis(20);
