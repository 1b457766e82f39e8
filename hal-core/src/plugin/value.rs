//! The C forms of values.

use std::ffi::c_void;
use std::ptr::NonNull;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Address, Bytes, Error, Handles, Rank, Result, Stream};

/// A value that can cross the boundary.
pub trait Cross: Sized {
    type C;

    fn export(self) -> Self::C;

    /// # Safety
    /// `value` must come from the other side's `export`, and what it borrows must outlive the result.
    unsafe fn import(value: Self::C) -> Result<Self>;
}

macro_rules! numbers {
    ($($kind:ty as $c:ty: $export:expr, $import:expr;)*) => {$(
        impl Cross for $kind {
            type C = $c;

            fn export(self) -> $c {
                $export(self)
            }

            unsafe fn import(value: $c) -> Result<Self> {
                Ok($import(value))
            }
        }
    )*};
}

numbers! {
    () as u8: |()| 0, |_| ();
    bool as u8: u8::from, |byte| byte != 0;
    u64 as u64: u64::from, u64::from;
    usize as usize: usize::from, usize::from;
    Rank as u32: |rank: Rank| rank.0, Rank;
    Bytes as usize: |size: Bytes| size.0, Bytes;
    Address as u64: |address: Address| address.0, Address;
    Stream as usize: |stream: Stream| stream.0, Stream;
    NonNull<c_void> as Self: Self::from, Self::from;
    Handles as [*mut c_void; 2]: |own: Handles| [own.context, own.device], |[context, device]: [_; 2]| Handles::new(context, device);
}

/// Elements that are lent for the length of a call.
#[repr(C)]
pub struct Slice<T> {
    data: NonNull<T>,
    length: usize,
}

impl<T> Slice<T> {
    pub fn of(elements: &[T]) -> Self {
        Self { data: NonNull::from(elements).cast(), length: elements.len() }
    }

    /// # Safety
    /// The elements must outlive the result.
    pub unsafe fn get<'a>(&self) -> &'a [T] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.data.as_ptr(), self.length) }
    }
}

/// The elements must be of a C type.
impl<T> Cross for &[T] {
    type C = Slice<T>;

    fn export(self) -> Slice<T> {
        Slice::of(self)
    }

    unsafe fn import(slice: Slice<T>) -> Result<Self> {
        // SAFETY: the caller's promise.
        Ok(unsafe { slice.get() })
    }
}

impl<T> Cross for &mut [T] {
    type C = Slice<T>;

    fn export(self) -> Slice<T> {
        Slice { length: self.len(), data: NonNull::from(self).cast() }
    }

    unsafe fn import(slice: Slice<T>) -> Result<Self> {
        // SAFETY: the caller's promise.
        Ok(unsafe { std::slice::from_raw_parts_mut(slice.data.as_ptr(), slice.length) })
    }
}

/// Bytes that go back to the allocator of the side that made them. Null stands for no error.
#[repr(C)]
pub struct Blob {
    data: *mut u8,
    length: usize,
    free: Option<unsafe extern "C" fn(*mut u8, usize)>,
}

impl Blob {
    pub const NULL: Self = Self { data: std::ptr::null_mut(), length: 0, free: None };

    pub fn is_null(&self) -> bool {
        self.data.is_null()
    }
}

/// A record that crosses as JSON, to which later releases can add fields.
pub struct Json<T>(pub T);

impl<T: Serialize> Json<T> {
    pub fn to_blob(&self) -> Blob {
        unsafe extern "C" fn free(data: *mut u8, length: usize) {
            // SAFETY: these are the parts of the box below.
            drop(unsafe { Box::from_raw(std::ptr::slice_from_raw_parts_mut(data, length)) });
        }
        let bytes =
            serde_json::to_vec(&self.0).expect("numbers and names always serialise").into_boxed_slice();
        Blob { length: bytes.len(), data: Box::into_raw(bytes).cast(), free: Some(free) }
    }
}

impl<T: Serialize + DeserializeOwned> Cross for Json<T> {
    type C = Blob;

    fn export(self) -> Blob {
        self.to_blob()
    }

    unsafe fn import(Blob { data, length, free }: Blob) -> Result<Self> {
        // SAFETY: the blob is ours, and is not used once it is freed.
        let record = unsafe {
            let record = serde_json::from_slice(if data.is_null() {
                &[]
            } else {
                std::slice::from_raw_parts(data, length)
            });
            free.inspect(|free| free(data, length));
            record
        };
        record.map(Json).map_err(|cause| {
            Error::unsupported(format!("a record did not cross a plug-in's boundary: {cause}"))
        })
    }
}
