//! Lending memory to another framework.

use std::ffi::{CStr, c_void};

use pyo3::ffi;
use pyo3::prelude::*;
use weftline::Address;

use super::{Device, IS_COPIED, Managed, NAME, Tensor, VERSION, VERSIONED_NAME, Versioned};
use crate::element::Dtype;

/// Writable elements in C's order.
pub struct Loan<'a> {
    pub address: Address,
    pub shape: &'a [usize],
    pub dtype: &'static Dtype,
    pub device: Device,
    pub is_copy: bool,
    /// Keeps the elements. The borrower drops it on any thread, with or without the GIL.
    pub owner: Box<dyn Send>,
}

/// What a capsule points to. The header comes first, so that its address is that of the whole.
#[repr(C)]
struct Exported<H> {
    header: H,
    _shape_and_strides: Vec<i64>,
    _owner: Box<dyn Send>,
}

trait Header: Sized {
    const NAME: &CStr;
}

impl Header for Managed {
    const NAME: &CStr = NAME;
}

impl Header for Versioned {
    const NAME: &CStr = VERSIONED_NAME;
}

pub fn export<'py>(py: Python<'py>, loan: Loan<'_>, is_versioned: bool) -> PyResult<Bound<'py, PyAny>> {
    let Loan { address, shape, dtype, device, is_copy, owner } = loan;
    let stride =
        |axis: usize| shape[axis + 1..].iter().fold(1_usize, |all, &extent| all.wrapping_mul(extent));
    let lists =
        Vec::from_iter(shape.iter().copied().chain((0..shape.len()).map(stride)).map(|each| each as i64));
    let tensor = Tensor {
        data: address.0 as *mut c_void,
        device,
        dimensions: shape.len() as i32,
        code: dtype.code,
        bits: (8 * dtype.size()) as u8,
        lanes: 1,
        shape: lists.as_ptr(),
        strides: lists[shape.len()..].as_ptr(),
        byte_offset: 0,
    };
    let context = std::ptr::null_mut();
    if is_versioned {
        let (version, flags) = (VERSION.into(), if is_copy { IS_COPIED } else { 0 });
        capsule(py, Versioned { version, context, deleter: Some(delete), flags, tensor }, lists, owner)
    } else {
        capsule(py, Managed { tensor, context, deleter: Some(delete) }, lists, owner)
    }
}

fn capsule<H: Header>(
    py: Python<'_>,
    header: H,
    lists: Vec<i64>,
    owner: Box<dyn Send>,
) -> PyResult<Bound<'_, PyAny>> {
    let exported = Box::into_raw(Box::new(Exported { header, _shape_and_strides: lists, _owner: owner }));
    // SAFETY: the capsule takes the pointer over. If none could be made, the pointer is still ours to free.
    unsafe {
        let capsule = ffi::PyCapsule_New(exported.cast(), H::NAME.as_ptr(), Some(destroy::<H>));
        Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| delete(exported.cast::<H>()))
    }
}

/// # Safety
/// The header must come from [`capsule`], and must not be used again.
unsafe extern "C" fn delete<H>(header: *mut H) {
    // SAFETY: the caller's promise.
    drop(unsafe { Box::from_raw(header.cast::<Exported<H>>()) });
}

/// A borrower renames the capsule, and then calls the deleter itself.
///
/// # Safety
/// The capsule must come from [`capsule`], and be at the end of its life.
unsafe extern "C" fn destroy<H: Header>(capsule: *mut ffi::PyObject) {
    // SAFETY: a capsule that still has its name has not been consumed, so it owns its pointer.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, H::NAME.as_ptr()) != 0 {
            delete(ffi::PyCapsule_GetPointer(capsule, H::NAME.as_ptr()).cast::<H>());
        }
    }
}
