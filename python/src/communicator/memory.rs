//! The calls that make buffers, registrations and windows.

use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use weftline::{Address, Bytes};

use super::Communicator;
use crate::array::{Access, Array, Producer};
use crate::buffer::{Buffer, Window};
use crate::call::{AnyWindow, Object};
use crate::courier::lock;
use crate::element::{Dtype, with_type};
use crate::error::Outcome;
use crate::interpreter::Released;
use crate::member::Member;

/// The extents of a shape, which may be one number, and its length in units. One that overflows is too large, which the
/// library reports.
fn measure(shape: Object, dtype: &Dtype) -> PyResult<(Vec<usize>, usize)> {
    let extents: Vec<usize> =
        if shape.hasattr("__len__")? { shape.extract()? } else { vec![shape.extract()?] };
    let units = extents.iter().fold(dtype.units, |units, &extent| units.saturating_mul(extent));
    Ok((extents, units))
}

/// A registration, and the owner of its memory, which is dropped after it.
type Registered = (weftline::Registration, Py<PyAny>);

/// An array that peers may map, from `Communicator.register`. It keeps the array alive until it is closed or dropped.
#[pyclass(module = "weftline", frozen)]
pub struct Registration {
    registered: Mutex<Option<Arc<Registered>>>,
    /// Why peers cannot map the array, so that calls copy it through scratch. None if they can.
    #[pyo3(get)]
    why_staged: Option<String>,
}

#[pymethods]
impl Registration {
    /// Ends the registration.
    fn close(&self, py: Python<'_>) {
        let registered = lock(&self.registered).take();
        if let Some((registration, _array)) = registered.and_then(Arc::into_inner) {
            py.detach(|| drop(registration));
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        Python::try_attach(|py| self.close(py));
    }
}

/// An array that is to be shared with peers, and so must be on the rank's own device.
fn resident(member: &Member, x: Object) -> Outcome<Array> {
    let array = Array::borrow(member, "x", x, Access::Write)?;
    if array.producer == Producer::Host && !member.is_on_host() {
        return Err(
            member.refuse("`x` is in host memory, but only memory of this rank's device can be registered")
        );
    }
    Ok(array)
}

fn window_object<'py>(
    py: Python<'py>,
    member: &Member,
    (address, window): (Address, Arc<dyn AnyWindow>),
    layout: (Vec<usize>, &'static Dtype),
) -> Outcome<Bound<'py, Window>> {
    let buffer = Buffer::new(member, (address, Arc::new(window.clone())), layout, Ok(()));
    Ok(Bound::new(py, PyClassInitializer::from(buffer).add_subclass(Window(window)))?)
}

#[pymethods]
impl Communicator {
    /// Allocates a zeroed, registered buffer on this rank's device. No other rank has to make a call.
    ///
    /// Large collectives copy nothing through scratch when every rank's arrays are registered. `dtype` is a name such as
    /// "bfloat16", or any framework's dtype.
    fn allocate(&self, py: Python<'_>, shape: Object, dtype: Object) -> Outcome<Buffer> {
        let (member, dtype) = (self.member()?, self.dtype(dtype)?);
        let (shape, units) = measure(shape, dtype)?;
        member.wait(py, |communicator| {
            with_type!(dtype.unit, T => {
                let buffer = communicator.allocate::<T>(units)?;
                let zero_copy = buffer.zero_copy();
                Ok(Buffer::new(&member, (buffer.address(), Released::share(buffer)), (shape, dtype), zero_copy))
            })
        })
    }

    /// Registers an array of your own. Memory that cannot be shared is no error: `why_staged` then gives the reason.
    fn register(&self, x: Object) -> Outcome<Registration> {
        let member = self.member()?;
        let array = resident(&member, x)?;
        // SAFETY: the registration keeps the array, and is dropped before that.
        let registration = member.wait(x.py(), |communicator| unsafe {
            communicator.register(array.view.address, Bytes(array.size()))
        })?;
        let why_staged = registration.zero_copy().err().map(|reason| reason.to_string());
        Ok(Registration { registered: Mutex::new(Some(Arc::new((registration, array.owner)))), why_staged })
    }

    /// Binds a registration of every rank to a multicast object, as a window is bound behind an NVSwitch.
    ///
    /// Every rank calls this, with None if it has no registration. It returns why they cannot be bound, or None.
    fn bind_multicast(&self, py: Python<'_>, registration: Option<&Registration>) -> Outcome<Option<String>> {
        let registered = registration.and_then(|registration| lock(&registration.registered).clone());
        let registration = registered.as_ref().map(|registered| &registered.0);
        let bound = self.member()?.wait(py, |communicator| communicator.bind_multicast(registration))?;
        Ok(bound.err().map(|reason| reason.to_string()))
    }

    /// Allocates a zeroed window. Every rank calls this, with the same length and dtype.
    fn window<'py>(&self, py: Python<'py>, shape: Object, dtype: Object) -> Outcome<Bound<'py, Window>> {
        let (member, dtype) = (self.member()?, self.dtype(dtype)?);
        let (shape, units) = measure(shape, dtype)?;
        let window = member.wait(py, |communicator| {
            with_type!(dtype.unit, T => {
                let window = communicator.window::<T>(units)?;
                Ok((window.address(), Released::share((window, ())) as _))
            })
        })?;
        window_object(py, &member, window, (shape, dtype))
    }

    /// Makes a flat window of an array of your own, which it keeps alive.
    ///
    /// Every rank calls this, with the same length and dtype. If any rank's memory cannot be shared, all get the error.
    /// On the CPU only views of a `Buffer` can be.
    fn window_at<'py>(&self, x: Object<'_, 'py>) -> Outcome<Bound<'py, Window>> {
        let member = self.member()?;
        let array = resident(&member, x)?;
        let (units, Array { view, owner, .. }) = (array.units(), array);
        let window = member.wait(x.py(), |communicator| {
            with_type!(view.dtype.unit, T => {
                // SAFETY: the window keeps the array, and a queued call keeps the window.
                let window = unsafe { communicator.window_at::<T>(view.address, units) }?;
                Ok((view.address, Released::share((window, owner)) as _))
            })
        })?;
        window_object(x.py(), &member, window, (vec![view.len], view.dtype))
    }
}
