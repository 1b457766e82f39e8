//! `weftline.torch._native`, on which the `torch.distributed` backend stands.
//!
//! It knows addresses, counts and streams, and nothing of PyTorch. It trusts the addresses, so it is private to the
//! package.

mod call;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use weftline::{Builder, Error, ErrorKind, Group, Result, Stream, Tandem, UniqueId};

use self::call::Call;
use crate::connect::HOLD;
use crate::courier::lock;
use crate::error::Outcome;
use crate::interpreter;

const NAME: &str = "weftline.torch._native";

/// Makes the module importable. It has no file of its own, so it goes straight into `sys.modules`.
pub fn register(parent: &Bound<'_, PyModule>) -> PyResult<()> {
    let module = PyModule::new(parent.py(), NAME)?;
    module.add_class::<Communicator>()?;
    module.add_function(wrap_pyfunction!(unique_id, &module)?)?;
    parent.py().import("sys")?.getattr("modules")?.set_item(NAME, module)
}

/// Starts a bootstrap root, and returns an id that is safe to pass through a store that strangers can read.
#[pyfunction]
fn unique_id(py: Python<'_>) -> Outcome<Bound<'_, PyBytes>> {
    Ok(PyBytes::new(py, py.detach(|| UniqueId::for_user(None))?.as_bytes()))
}

fn seconds(value: f64) -> Result<Duration> {
    Duration::try_from_secs_f64(value).map_err(|_| Error::invalid(format!("{value} s is not a timeout")))
}

#[pyclass(frozen, module = "weftline.torch._native")]
struct Communicator {
    /// The communicator, until it is closed. A call holds a clone, so that no lock is held while it waits.
    open: Mutex<Option<Arc<Tandem>>>,
    leaver: Box<dyn Fn() + Send + Sync>,
    is_on_host: bool,
}

impl Communicator {
    fn get(&self) -> Result<Arc<Tandem>> {
        let open = lock(&self.open).clone();
        open.ok_or_else(|| Error::new(ErrorKind::Aborted, "the process group was destroyed or aborted"))
    }
}

#[pymethods]
impl Communicator {
    #[new]
    fn connect(
        py: Python<'_>,
        id: &[u8],
        rank: u32,
        size: usize,
        cuda_device: Option<usize>,
        timeout: f64,
        cores: usize,
    ) -> Outcome<Self> {
        let id = UniqueId::from_bytes(id)?;
        // Whoever can write to the store could have put the id of their own bootstrap root there.
        if !id.is_for_user() {
            return Err(Error::invalid("the id in the store does not come from a process group").into());
        }
        let builder = match cuda_device {
            Some(index) => Builder::new().backend("cuda").device(index).default_hold(HOLD),
            None => Builder::new().backend("host"),
        };
        let builder = builder.timeout(seconds(timeout)?);
        let communicator = interpreter::wait(py, &[], || builder.connect(id, rank, size))??;
        let leaver = Box::new(communicator.leaver());
        let open = Mutex::new(Some(Arc::new(Tandem::new(communicator, cores))));
        Ok(Self { open, leaver, is_on_host: cuda_device.is_none() })
    }

    /// Issues the calls as one group. On the CPU they have ended when this returns.
    fn issue(&self, py: Python<'_>, calls: Vec<Call>, stream: usize, timeout: Option<f64>) -> Outcome {
        let (tandem, stream) = (self.get()?, Stream(stream as _));
        let communicator = tandem.communicator();
        // An infinite timeout is none at all.
        let timeout =
            timeout.map(|limit| limit.is_finite().then(|| seconds(limit)).transpose()).transpose()?;
        let operation = |call| {
            // SAFETY: the package gives the addresses of tensors, which it keeps alive until the calls have ended.
            let operation = unsafe { Call::operation(call) }?;
            Ok::<_, Error>(timeout.into_iter().fold(operation, weftline::Operation::timeout))
        };
        // SAFETY: the stream is PyTorch's current one on the communicator's device, and the buffers are as above.
        Ok(interpreter::wait(py, &[communicator], || unsafe {
            if let [call] = &calls[..] {
                let operation = operation(call)?;
                return if self.is_on_host {
                    tandem.run(operation)
                } else {
                    communicator.enqueue(operation, stream)
                };
            }
            let mut group = Group::new();
            for call in &calls {
                group.add_on(communicator, operation(call)?, stream);
            }
            group.enqueue()
        })??)
    }

    fn work_status(&self) -> Outcome {
        Ok(self.get()?.communicator().work_status()?)
    }

    fn status(&self) -> Outcome {
        Ok(self.get()?.communicator().status()?)
    }

    fn peer_status(&self, peer: u32) -> Outcome {
        Ok(self.get()?.communicator().peer_status(peer)?)
    }

    fn leave(&self, py: Python<'_>) {
        py.detach(|| (self.leaver)());
    }

    /// Waits for queued work, and raises its failure. If another thread is in a call, that thread drops the
    /// communicator instead.
    fn close(&self, py: Python<'_>) -> Outcome {
        let open = lock(&self.open).take();
        Ok(py.detach(|| {
            open.and_then(Arc::into_inner).map_or(Ok(()), |tandem| tandem.into_communicator().close())
        })?)
    }
}
