//! Reading NCCL's config structs, each of which starts with its size, a magic number and its maker's version.

use std::ffi::{c_int, c_uint};
use std::mem::offset_of;

use weftline::{Error, Result};

/// `NCCL_CONFIG_UNDEF_INT`.
pub const UNSET: c_int = c_int::MIN;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Header {
    size: usize,
    magic: c_uint,
    pub version: c_uint,
}

/// A caller's struct. One from an older release lacks the later fields, and one from a newer has more.
pub struct Versioned {
    start: *const u8,
    pub header: Header,
}

impl Versioned {
    /// `None` for a null pointer. `initializer` names the macro that makes such a struct.
    ///
    /// # Safety
    /// `given` must be null, or stay as large as its first field says while the result is used.
    pub unsafe fn open<T>(given: *const T, initializer: &str) -> Result<Option<Self>> {
        const MAGIC: c_uint = 0xcafe_beef;
        if given.is_null() {
            return Ok(None);
        }
        // SAFETY: the caller's promise.
        let size = unsafe { given.cast::<usize>().read_unaligned() };
        let mut opened = Self { start: given.cast(), header: Header { size, ..Header::default() } };
        // SAFETY: any bits are a header.
        opened.header = unsafe { opened.field(offset_of!(Header, size)) }.unwrap_or_default();
        if opened.header.magic != MAGIC {
            return Err(Error::invalid(format!("the config was not set to {initializer}")));
        }
        Ok(Some(opened))
    }

    /// The field at `offset`, if the struct has all of it.
    ///
    /// # Safety
    /// The field must be a `T`.
    pub unsafe fn field<T>(&self, offset: usize) -> Option<T> {
        // SAFETY: the bytes are inside the struct, and the caller vouches for their type.
        (offset + size_of::<T>() <= self.header.size)
            .then(|| unsafe { self.start.add(offset).cast::<T>().read_unaligned() })
    }
}
