//! The kernels that run Weftline's plans on NVIDIA GPUs, as PTX.
//!
//! The PTX is generated from the sources in `cuda/` by `cargo xtask kernels`, and committed, so that
//! no build needs a CUDA toolkit. The driver compiles it on first use and caches the result.

pub mod recipe;

use std::borrow::Cow;
use std::ffi::CStr;

/// The module, for drivers from R535 and GPUs from sm_80.
pub const PTX: &str = include_str!("../ptx/run_plans.ptx");

/// [`PTX`] for a GPU whose compute capability has this major number. From 9, its kernels wait for the
/// stream's earlier ones themselves, and so may be launched before those have ended.
pub fn ptx_for(generation: i32) -> Cow<'static, str> {
    if generation < 9 {
        return PTX.into();
    }
    PTX.replacen(".target sm_80", ".target sm_90", 1).replace("// sm_90: ", "").into()
}

/// The module that has the multicast steps, for GPUs from sm_90. Its one kernel is [`INTERPRETER`].
pub const SWITCHED_PTX: &str = include_str!("../ptx/run_switched.ptx");

/// The kernel that runs any launch.
pub const INTERPRETER: &CStr = c"run_plans";

/// The kernel for a few short calls, whose plans the host has resolved to addresses.
pub const EXPRESS: &CStr = c"run_express";

/// The kernel for one short call whose ranks send each other their whole inputs, and sum them.
pub const EXCHANGE: &CStr = c"run_exchange";

/// The most members that the exchange kernel serves.
pub const EXCHANGE_MEMBERS: usize = 8;

/// The most members for which the interpreter has a quick way through a direct plan.
pub const DIRECT_MEMBERS: usize = 8;

/// The device memory in [`PTX`] that holds images which do not fit in the parameters.
pub const IMAGES: &CStr = c"images";

/// The threads per block that the kernels must be launched with.
pub const THREADS: u32 = 512;

/// The most 64-bit words of a launch image that fit in the interpreter's parameters.
pub const INLINE_WORDS: usize = 254;

/// The 64-bit words of the express kernel's parameter.
pub const EXPRESS_WORDS: usize = 256;

/// How many times 8 bytes each thread moves at once in a long step of the express kernel.
pub const EXPRESS_DEPTH: usize = 4;
