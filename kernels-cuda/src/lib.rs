//! The kernels that run Weftline's plans on NVIDIA GPUs: `weftline-kernels-common` with a platform header for CUDA.
//!
//! `cargo xtask kernels` generates machine code and PTX from the sources in `cuda/`. Both are committed, compressed, so
//! that no build needs a CUDA toolkit and no set-up waits for the driver's compiler.

pub mod recipe;

use std::ffi::CStr;
use std::io::Read;

/// The kernel that runs any launch that has no steps on rows.
pub const INTERPRETER: &CStr = c"run_plans";

/// The kernel for a few short calls, whose plans the host has resolved to addresses.
pub const LL: &CStr = c"run_ll";

/// The kernel for one short all-reduce whose ranks send each other their whole inputs.
pub const ONE_SHOT: &CStr = c"run_one_shot";

/// [`INTERPRETER`] with the steps on rows, and without the direct fast path.
pub const ROWS: &CStr = c"run_rows";

/// [`ONE_SHOT`] with RMSNorm.
pub const ONE_SHOT_NORM: &CStr = c"run_one_shot_norm";

/// The device memory in [`PLAIN`] that holds images which do not fit in the parameters.
pub const IMAGES: &CStr = c"images";

/// The threads per block that the kernels must be launched with.
pub const THREADS: u32 = 512;

/// A set of kernels. From sm_90 they wait for the stream's earlier kernels themselves, and so may be launched before
/// those have ended.
pub struct Module {
    /// The name of its source, and the start of the names of its files in `code/`.
    pub name: &'static str,
    /// Each architecture that has machine code, oldest first and as in `sm_90`, and that code.
    machine_code: &'static [(u32, &'static [u8])],
    ptx: &'static [u8],
}

macro_rules! module {
    ($name:literal: $($architecture:literal)*) => {
        Module {
            name: $name,
            machine_code: &[$(($architecture, include_bytes!(concat!("../code/", $name, ".sm_", $architecture, ".zst")))),*],
            ptx: include_bytes!(concat!("../code/", $name, ".ptx.zst")),
        }
    };
}

/// All the kernels, with no multicast steps.
pub static PLAIN: Module = module!("run_plans": 80 86 89 90 100 120);

/// [`INTERPRETER`] and [`ROWS`] with the multicast steps, for the GPUs that a switch can join.
pub static MULTICAST: Module = module!("run_multicast": 90 100);

impl Module {
    /// The architectures that have machine code, oldest first.
    pub fn architectures(&self) -> impl Iterator<Item = u32> {
        self.machine_code.iter().map(|&(architecture, _)| architecture)
    }

    /// The machine code that a GPU of this architecture runs: the latest of its generation that is no later than the GPU.
    pub fn machine_code(&self, architecture: u32) -> Option<Vec<u8>> {
        let suits = |built_for: u32| built_for / 10 == architecture / 10 && built_for <= architecture;
        self.machine_code.iter().rfind(|&&(built_for, _)| suits(built_for)).map(|(_, code)| decompress(code))
    }

    /// The PTX for a GPU of this architecture, which drivers from R535 can compile. That takes seconds.
    pub fn ptx(&self, architecture: u32) -> String {
        recipe::ptx_for(String::from_utf8(decompress(self.ptx)).expect("PTX is text"), architecture)
    }
}

fn decompress(compressed: &[u8]) -> Vec<u8> {
    let mut code = Vec::new();
    let mut decoder =
        ruzstd::decoding::StreamingDecoder::new(compressed).expect("the committed code is compressed");
    decoder.read_to_end(&mut code).expect("the committed code is whole");
    code
}
