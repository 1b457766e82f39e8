//! Memory that a communicator has allocated, which frameworks borrow by DLPack.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use weftline::hal::{self, Capability};
use weftline::{Address, Bytes, Stream};

use crate::array::current_streams;
use crate::call::AnyWindow;
use crate::courier::lock;
use crate::dlpack::{self, Device, Loan, View};
use crate::element::Dtype;
use crate::error::Outcome;
use crate::interpreter::Released;
use crate::member::Member;

/// Registered memory on a rank's device, from `Communicator.allocate`.
///
/// Every call takes it as an array, and every framework's `from_dlpack` gives a view of it. The memory lives for as long
/// as the buffer or any view does.
#[pyclass(module = "weftline", frozen, subclass, weakref)]
pub struct Buffer {
    address: Address,
    shape: Vec<usize>,
    dtype: &'static Dtype,
    memory: Arc<dyn Send + Sync>,
    device: Arc<dyn hal::Device>,
    dlpack_device: Option<Device>,
    zero_copy: Capability,
    /// The communicator that has last queued a call on the buffer, until an export has waited for that.
    user: Mutex<Weak<Member>>,
    has_queued_work: AtomicBool,
}

impl Buffer {
    pub fn new(
        member: &Member,
        (address, memory): (Address, Arc<dyn Send + Sync>),
        (shape, dtype): (Vec<usize>, &'static Dtype),
        zero_copy: Capability,
    ) -> Self {
        let (device, dlpack_device) = (member.communicator.device().clone(), member.device);
        let (user, has_queued_work) = Default::default();
        Self { address, shape, dtype, memory, device, dlpack_device, zero_copy, user, has_queued_work }
    }

    /// The elements as an argument of a call of `member`.
    pub fn view(&self, member: &Member) -> Result<View, String> {
        let is_host = self.dlpack_device == Some(Device::HOST);
        if !is_host && self.device.info().uuid != member.communicator.device().info().uuid {
            return Err("is a buffer on another device than this rank's".into());
        }
        let Self { address, dtype, ref shape, .. } = *self;
        let (len, row) = (shape.iter().product(), shape.last().copied().filter(|_| shape.len() > 1));
        // No type of device has the number 0.
        let device = self.dlpack_device.unwrap_or(Device { kind: 0, index: 0 });
        Ok(View { address, len, row, dtype, device, write_obstacle: None })
    }

    /// Notes a call that has returned before its end.
    pub fn note_queued(&self, member: &Arc<Member>) {
        *lock(&self.user) = Arc::downgrade(member);
        self.has_queued_work.store(true, Ordering::Relaxed);
    }

    /// The elements on `device`, copied if they must be or `copy` says so. A copy always waits for queued calls.
    fn lend(&self, py: Python<'_>, device: Device, copy: Option<bool>, must_wait: bool) -> Outcome<Loan<'_>> {
        let is_elsewhere = Some(device) != self.dlpack_device;
        if is_elsewhere && (device != Device::HOST || copy == Some(false)) {
            let message = format!("the buffer is not on {device}, and can be copied only to the CPU");
            return Err(PyBufferError::new_err(message).into());
        }
        let is_copy = is_elsewhere || copy == Some(true);
        if (must_wait || is_copy) && self.has_queued_work.load(Ordering::Relaxed) {
            let user = lock(&self.user).upgrade();
            user.map_or(Ok(()), |member| member.wait(py, weftline::Communicator::wait_until_idle))?;
            self.has_queued_work.store(false, Ordering::Relaxed);
        }
        let (address, owner): (_, Box<dyn Send>) = if is_copy {
            let gpu = self.dlpack_device.filter(|own| !own.is_host());
            let writers = gpu.map_or(Ok(Vec::new()), |gpu| current_streams(py, gpu))?;
            py.detach(|| self.copy(&writers, device == Device::HOST))?
        } else {
            (self.address, Box::new(self.memory.clone()))
        };
        Ok(Loan { address, shape: &self.shape, dtype: self.dtype, device, is_copy, owner })
    }

    /// A copy of the elements as `writers` leave them, in host memory if `to_host`.
    fn copy(&self, writers: &[Stream], to_host: bool) -> weftline::Result<(Address, Box<dyn Send>)> {
        // SAFETY: the streams are frameworks' current ones on this device.
        writers.iter().try_for_each(|&stream| unsafe { self.device.executor().synchronize(stream) })?;
        let (size, memory) = (self.nbytes(), self.device.memory());
        if to_host {
            // Words keep the copy aligned for every dtype.
            let mut words = vec![0_u128; size.div_ceil(16).max(1)];
            // SAFETY: the words cover `size` bytes, and so does the buffer.
            unsafe {
                memory.read(self.address, std::slice::from_raw_parts_mut(words.as_mut_ptr().cast(), size))
            }?;
            return Ok((Address::of(words.as_mut_ptr()), Box::new(words)));
        }
        let copy = memory.allocate(Bytes(size.max(1)))?;
        // SAFETY: both have `size` bytes on this device.
        unsafe { self.device.executor().copy_now(copy.address(), self.address, Bytes(size)) }?;
        Ok((copy.address(), Box::new(Released::share(copy))))
    }
}

#[pymethods]
impl Buffer {
    /// The extent of each dimension.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.shape)
    }

    /// The name of the elements' type, such as "bfloat16".
    #[getter]
    fn dtype(&self) -> &'static str {
        self.dtype.name
    }

    /// The size in bytes.
    #[getter]
    fn nbytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }

    /// The first element's address on the device.
    #[getter]
    fn address(&self) -> u64 {
        self.address.0
    }

    /// Why peers cannot map the memory, so that calls copy it through scratch. None if they can.
    #[getter]
    fn why_staged(&self) -> Option<String> {
        self.zero_copy.as_ref().err().map(ToString::to_string)
    }

    fn __dlpack_device__(&self) -> PyResult<(i32, i32)> {
        let advice =
            || PyBufferError::new_err("this backend's buffers are exported only as copies for the CPU");
        self.dlpack_device.map(|device| (device.kind, device.index)).ok_or_else(advice)
    }

    /// A NumPy array of the elements: a view on the CPU, and otherwise a copy, which is read-only unless it was asked for.
    #[pyo3(signature = (dtype=None, copy=None))]
    fn __array__<'py>(
        this: &Bound<'py, Self>,
        dtype: Option<Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> Outcome<Bound<'py, PyAny>> {
        let py = this.py();
        let loan = this.get().lend(py, Device::HOST, copy, true)?;
        let (address, is_writable) = (loan.address.0, !loan.is_copy || copy == Some(true));
        let arguments = (this, dlpack::export(py, loan, true)?, address, is_writable, dtype);
        Ok(py.import("weftline._arrays")?.call_method1("to_numpy", arguments)?)
    }

    /// Lends the memory. Unless `stream` is -1, this first waits for the calls that were queued on the buffer.
    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<i64>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> Outcome<Bound<'py, PyAny>> {
        let (kind, index) = dl_device.map_or_else(|| self.__dlpack_device__(), Ok)?;
        let loan = self.lend(py, Device { kind, index }, copy, stream != Some(-1))?;
        Ok(dlpack::export(py, loan, max_version.is_some_and(|(major, _)| major >= 1))?)
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        let (class, buffer) = (this.get_type().name()?, this.get());
        Ok(format!("<weftline.{class} of {} with shape {}>", buffer.dtype.name, buffer.shape(this.py())?))
    }
}

/// A buffer that all ranks have made together, with `Communicator.window`. Peers can put into it and get from it.
#[pyclass(module = "weftline", frozen, extends = Buffer)]
pub struct Window(pub Arc<dyn AnyWindow>);
