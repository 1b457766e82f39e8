//! An argument of a call: any framework's array, checked and borrowed.

use pyo3::exceptions::PyBufferError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyDict, PyType};
use weftline::Stream;

use crate::buffer::Buffer;
use crate::dlpack::{self, Device, View};
use crate::element::Dtype;
use crate::error::Outcome;
use crate::member::Member;

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
}

/// Where the work that produces an array's elements is queued.
#[derive(Clone, Copy, PartialEq)]
pub enum Producer {
    /// The array is in host memory, and ready.
    Host,
    /// Its framework's current stream. If that framework `guards_memory`, it reuses none while that stream may need it.
    Current { stream: Stream, guards_memory: bool },
    /// Its framework has no current stream, and has made the member's own stream wait for the elements.
    Foreign,
    /// It is one of our buffers, which any framework may have written through a view.
    Unknown,
}

pub struct Array {
    /// The argument's name, for messages.
    pub name: &'static str,
    pub view: View,
    pub access: Access,
    pub producer: Producer,
    /// Keeps the elements allocated: a capsule, or a [`Buffer`].
    pub owner: Py<PyAny>,
    /// A function that tells whether the framework has moved the elements all the same.
    has_moved: Option<Py<PyAny>>,
}

/// What `weftline._arrays.export` returns.
#[derive(FromPyObject)]
struct Export<'py>(Bound<'py, PyAny>, bool, Option<String>, Option<usize>, bool, Option<Py<PyAny>>);

/// A stream's handle, with one spelling for the legacy default stream.
pub fn stream_at(handle: usize) -> Stream {
    if handle == 1 { Stream::DEFAULT } else { Stream(handle) }
}

/// The current stream on `gpu` of each framework that is in use.
pub fn current_streams(py: Python<'_>, gpu: Device) -> PyResult<Vec<Stream>> {
    let handles = py.import("weftline._arrays")?.call_method1("current_streams", (gpu.index,))?;
    Ok(handles.extract::<Vec<usize>>()?.into_iter().map(stream_at).collect())
}

impl Array {
    pub fn borrow(
        member: &Member,
        name: &'static str,
        object: &Bound<'_, PyAny>,
        access: Access,
    ) -> Outcome<Self> {
        let refuse = |trouble: &dyn std::fmt::Display| member.refuse(format!("`{name}` {trouble}"));
        let mut has_moved = None;
        let (view, producer, owner) = if let Some(capsule) = export_plain_numpy(object) {
            (dlpack::import(&capsule, false).map_err(|trouble| refuse(&trouble))?, Producer::Host, capsule)
        } else if let Ok(buffer) = object.cast::<Buffer>() {
            let view = buffer.get().view(member).map_err(|trouble| refuse(&trouble))?;
            (view, Producer::Unknown, object.clone())
        } else {
            static EXPORT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
            let (py, is_cuda) =
                (object.py(), member.device.is_some_and(|device| device.kind == Device::CUDA));
            let own_stream = is_cuda.then(|| member.own_stream()).transpose()?.map(|stream| stream.0);
            let export = EXPORT.import(py, "weftline._arrays", "export")?;
            let Export(capsule, is_writable, dtype, stream, guards_memory, check) =
                match export.call1((object, name, access == Access::Write, own_stream)) {
                    Err(error) if error.is_instance_of::<PyBufferError>(py) => {
                        return Err(refuse(&format_args!("cannot be used: {}", error.value(py))));
                    }
                    export => export?.extract()?,
                };
            has_moved = check;
            let mut view = dlpack::import(&capsule, is_writable).map_err(|trouble| refuse(&trouble))?;
            if let Some(dtype) = dtype {
                view.dtype = Dtype::named(&dtype)
                    .map_err(|error| member.raising(error.during(format!("`{name}`"))))?;
                view.len /= view.dtype.size();
                view.row = view.row.map(|bytes| bytes / view.dtype.size());
            }
            let current = |handle| Producer::Current { stream: stream_at(handle), guards_memory };
            (view, stream.map_or(Producer::Foreign, current), capsule)
        };
        if let Some(obstacle) = view.write_obstacle.filter(|_| access == Access::Write) {
            let advice = "write to a writable array, or to a buffer from `allocate`";
            return Err(refuse(&format_args!("{obstacle}; {advice}")));
        }
        let is_reached = |own: Device| {
            view.device == own || (view.device.kind, own.kind) == (Device::CUDA_MANAGED, Device::CUDA)
        };
        if !view.device.is_host() && producer != Producer::Unknown && !member.device.is_some_and(is_reached) {
            let own = member
                .device
                .map_or_else(|| member.communicator.device().info().name.clone(), |own| own.to_string());
            let advice = "move the array, or choose the `backend` and `device` in `connect`";
            return Err(refuse(&format_args!(
                "is on {}, but this rank runs on {own}; {advice}",
                view.device
            )));
        }
        let producer = if view.device.is_host() { Producer::Host } else { producer };
        Ok(Self { name, view, access, producer, owner: owner.unbind(), has_moved })
    }

    /// Refuses an array that the program has resized since it was borrowed.
    pub fn check_in_place(&self, py: Python<'_>, member: &Member) -> Outcome {
        if let Some(has_moved) = &self.has_moved
            && self.view.len != 0
            && has_moved.bind(py).call0()?.is_truthy()?
        {
            return Err(member.refuse(format!("`{}` was resized before the end of its group", self.name)));
        }
        Ok(())
    }

    /// The length in the library's elements.
    pub fn units(&self) -> usize {
        self.view.dtype.in_units(self.view.len)
    }

    pub fn size(&self) -> usize {
        self.view.len * self.view.dtype.size()
    }
}

/// The capsule of an exact `numpy.ndarray`, which needs none of the slower checks in Python.
fn export_plain_numpy<'py>(object: &Bound<'py, PyAny>) -> Option<Bound<'py, PyAny>> {
    static NDARRAY: PyOnceLock<(Py<PyType>, Py<PyDict>)> = PyOnceLock::new();
    let (py, class) = (object.py(), object.get_type());
    let (ndarray, options) = match NDARRAY.get(py) {
        Some(known) => known,
        None if class.name().ok()? == "ndarray" && class.module().ok()? == "numpy" => {
            let options = [("max_version", dlpack::VERSION)].into_py_dict(py).ok()?;
            NDARRAY.get_or_init(py, || (class.clone().unbind(), options.unbind()))
        }
        None => return None,
    };
    class
        .is(ndarray)
        .then(|| object.call_method(intern!(py, "__dlpack__"), (), Some(options.bind(py))).ok())?
}
