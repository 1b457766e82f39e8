//! Reading another framework's capsule.

use pyo3::ffi;
use pyo3::prelude::*;
use weftline::Address;

use super::{Device, IS_COPIED, Managed, NAME, READ_ONLY, Tensor, VERSION, VERSIONED_NAME, Versioned};
use crate::element::Dtype;

/// Contiguous elements in C's order. They stay allocated while their capsule lives.
pub struct View {
    pub address: Address,
    pub len: usize,
    /// The last extent, if there are several.
    pub row: Option<usize>,
    pub dtype: &'static Dtype,
    pub device: Device,
    /// Why a result must not be written there.
    pub write_obstacle: Option<&'static str>,
}

/// An unversioned capsule has no flags, so it is writable only if `is_known_writable`. The error completes a sentence
/// about the array.
///
/// The capsule is left unconsumed, so that dropping it releases the array.
pub fn import(capsule: &Bound<'_, PyAny>, is_known_writable: bool) -> Result<View, String> {
    // SAFETY: the object is live, and its pointer is read only under the name that it has.
    let pointer = |name: &std::ffi::CStr| unsafe {
        (ffi::PyCapsule_IsValid(capsule.as_ptr(), name.as_ptr()) != 0)
            .then(|| ffi::PyCapsule_GetPointer(capsule.as_ptr(), name.as_ptr()))
    };
    // SAFETY: the capsule's name is its producer's promise of the layout. Every version starts with its number.
    unsafe {
        if let Some(pointer) = pointer(VERSIONED_NAME) {
            let major = *pointer.cast::<u32>();
            if major != VERSION.0 {
                return Err(format!(
                    "comes in version {major} of DLPack, and only {} is understood",
                    VERSION.0
                ));
            }
            let Versioned { flags, tensor, .. } = &*pointer.cast();
            let obstacle = (flags & READ_ONLY != 0)
                .then_some("is read-only")
                .or((flags & IS_COPIED != 0).then_some("can be exported only as a copy"));
            return view(tensor, obstacle);
        }
        let pointer = pointer(NAME).ok_or("gave no fresh DLPack capsule")?;
        let obstacle =
            "may be immutable, as JAX's arrays are: its DLPack capsule does not say that it is writable";
        view(&(*pointer.cast::<Managed>()).tensor, (!is_known_writable).then_some(obstacle))
    }
}

/// # Safety
/// The shape and the strides must be null, or have an entry for each dimension.
unsafe fn view(tensor: &Tensor, write_obstacle: Option<&'static str>) -> Result<View, String> {
    let &Tensor { data, device, dimensions, code, bits, lanes, shape, strides, byte_offset } = tensor;
    let dtype = Dtype::of_dlpack(code, bits).filter(|_| lanes == 1).ok_or_else(|| {
        format!("has an unknown dtype (DLPack's code {code}, {bits} bits, {lanes} lanes); view it as uint8")
    })?;
    let malformed = || "has a malformed shape".to_owned();
    let dimensions = usize::try_from(dimensions).map_err(|_| malformed())?;
    let list = |start: *const i64| {
        // SAFETY: the caller's promise.
        (!start.is_null()).then(|| unsafe { std::slice::from_raw_parts(start, dimensions) })
    };
    let shape = list(shape).or((dimensions == 0).then_some(&[])).ok_or_else(malformed)?;
    let size = shape.iter().try_fold(dtype.size(), |size, &extent| size.checked_mul(extent.try_into().ok()?));
    let len = size.ok_or_else(malformed)? / dtype.size();
    if let Some(strides) = list(strides).filter(|&strides| len != 0 && !is_contiguous(shape, strides)) {
        return Err(format!(
            "is not contiguous in C's order, with the shape {shape:?} and the strides {strides:?}; pass a contiguous copy"
        ));
    }
    if data.is_null() && len != 0 {
        return Err("has no memory".into());
    }
    let row = shape.last().filter(|_| dimensions > 1).map(|&extent| extent as usize);
    Ok(View {
        address: Address((data as u64).wrapping_add(byte_offset)),
        len,
        row,
        dtype,
        device,
        write_obstacle,
    })
}

/// The stride of a dimension with one element means nothing, and frameworks fill it in differently.
fn is_contiguous(shape: &[i64], strides: &[i64]) -> bool {
    let step = |wanted: i64, (&extent, &stride): (&i64, &i64)| {
        (extent == 1 || stride == wanted).then(|| wanted * extent)
    };
    shape.iter().zip(strides).rev().try_fold(1, step).is_some()
}
