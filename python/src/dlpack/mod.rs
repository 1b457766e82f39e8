//! DLPack, by which frameworks lend each other arrays: the layouts of its version 1, and their capsules.

mod export;
mod import;

use std::ffi::{CStr, c_void};

pub use self::export::{Loan, export};
pub use self::import::{View, import};

const NAME: &CStr = c"dltensor";
const VERSIONED_NAME: &CStr = c"dltensor_versioned";

/// The newest version that is understood, which is the first with 8-bit floats.
pub const VERSION: (u32, u32) = (1, 1);

const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Device {
    pub kind: i32,
    pub index: i32,
}

impl Device {
    pub const CPU: i32 = 1;
    pub const CUDA: i32 = 2;
    pub const CUDA_PINNED: i32 = 3;
    pub const CUDA_MANAGED: i32 = 13;

    pub const HOST: Self = Self { kind: Self::CPU, index: 0 };

    pub fn is_host(self) -> bool {
        matches!(self.kind, Self::CPU | Self::CUDA_PINNED)
    }
}

impl std::fmt::Display for Device {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.kind {
            Self::CPU | Self::CUDA_PINNED => write!(f, "cpu"),
            Self::CUDA | Self::CUDA_MANAGED => write!(f, "cuda:{}", self.index),
            kind => write!(f, "a device of DLPack's type {kind}"),
        }
    }
}

#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device: Device,
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In elements. Null stands for C's order.
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Managed {
    tensor: Tensor,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
    flags: u64,
    tensor: Tensor,
}
