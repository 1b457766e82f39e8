//! A communicator, with what calls from Python need beside it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use pyo3::prelude::*;
use weftline::hal::exec::{Executor, OwnedStream};
use weftline::hal::memory::Mapping;
use weftline::{Communicator, Completion, Error, ErrorKind, Result, Stream};

use crate::backlog::Backlog;
use crate::dlpack::Device;
use crate::error::{Failure, Outcome};
use crate::interpreter;

pub struct Member {
    pub communicator: Communicator,
    /// The device as DLPack names it, if arrays on it can be exchanged.
    pub device: Option<Device>,
    /// Device memory through which host arrays have passed, kept for the next ones.
    pub spare: Mutex<Vec<Box<dyn Mapping>>>,
    own_stream: OnceLock<Box<dyn OwnedStream>>,
    pub backlog: Backlog,
    /// Whether the program knows that the communicator has failed.
    pub is_failure_known: AtomicBool,
}

impl Member {
    pub fn new(communicator: Communicator) -> Self {
        let own = communicator.device();
        let device = match own.ordinal() {
            _ if own.memory().is_host_memory() => Some(Device::HOST),
            Some(index) if own.info().backend == "cuda" => {
                Some(Device { kind: Device::CUDA, index: index as i32 })
            }
            _ => None,
        };
        let (spare, own_stream, backlog, is_failure_known) = Default::default();
        Self { communicator, device, spare, own_stream, backlog, is_failure_known }
    }

    pub fn is_on_host(&self) -> bool {
        self.device == Some(Device::HOST)
    }

    pub fn executor(&self) -> &dyn Executor {
        self.communicator.device().executor()
    }

    /// The stream of calls that have no other.
    pub fn own_stream(&self) -> Result<Stream> {
        if let Some(stream) = self.own_stream.get() {
            return Ok(stream.stream());
        }
        let stream = self.executor().create_stream()?;
        Ok(self.own_stream.get_or_init(|| stream).stream())
    }

    /// The error for a call with bad arguments.
    pub fn refuse(&self, message: impl Into<String>) -> Failure {
        self.raising(Error::invalid(message))
    }

    /// Prepares an error for the program. It may be how that learns of the communicator's failure.
    pub fn raising(&self, error: Error) -> Failure {
        if self.communicator.work_status().is_err_and(|failure| failure == error) {
            self.is_failure_known.store(true, Ordering::Relaxed);
            self.end_hold();
        }
        error.on_rank(self.communicator.rank()).into()
    }

    /// Lets a stream that a failed call holds go on. The caller must then raise the failure.
    pub fn end_hold(&self) {
        if self.communicator.work_status().is_err() {
            self.communicator.abort();
        }
    }

    /// Waits for `end`, which a held stream would not reach.
    pub fn wait_for(&self, end: Completion) -> Result<()> {
        while !end.wait_timeout(Duration::from_millis(100)) {
            self.end_hold();
        }
        end.wait()
    }

    /// Refuses a call from a signal handler that would wait for the very call which is running that handler.
    pub fn check_not_waiting(&self) -> Outcome {
        if interpreter::is_inside_wait_of(&self.communicator) {
            let error =
                Error::new(ErrorKind::Busy, "a signal handler has interrupted a call on this communicator");
            return Err(self.raising(error.with_hint("have the handler set a flag, raise or abort")));
        }
        Ok(())
    }

    /// Runs a call that may wait, as [`interpreter::wait`] does.
    pub fn wait<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&Communicator) -> Result<T> + Send,
    ) -> Outcome<T> {
        self.check_not_waiting()?;
        let outcome = interpreter::wait(py, &[&self.communicator], || work(&self.communicator));
        let outcome = outcome.inspect_err(|_| self.is_failure_known.store(true, Ordering::Relaxed))?;
        outcome.map_err(|error| self.raising(error))
    }
}
