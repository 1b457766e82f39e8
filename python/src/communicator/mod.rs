//! The class `Communicator`: what it is, how it is doing, and how it ends.

// A method has a parameter for each of its keywords.
#![allow(clippy::too_many_arguments)]

mod collectives;
mod inference;
mod memory;
mod one_sided;
mod regroup;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pyo3::prelude::*;
use weftline::{Error, ErrorKind, Rank};

pub use self::inference::Experts;
pub use self::memory::Registration;
use crate::call::{Call, Object, held};
use crate::courier::lock;
use crate::element::Dtype;
use crate::error::{Failure, Outcome};
use crate::interpreter;
use crate::member::Member;

/// One rank of a set that makes collective calls together. `connect` makes one.
///
/// All ranks must make the same collectives in the same order. If they do not, if one is lost, or if a wait reaches the
/// timeout, the communicator fails on every rank, and stays failed. A failed call sets all bits of its output.
///
/// Every operation also takes `stream`, which replaces the current stream of its arrays' framework, and `timeout`, in
/// seconds, which replaces the communicator's. Counts and offsets are in elements, whatever the arrays' shapes.
#[pyclass(module = "weftline", frozen, weakref)]
pub struct Communicator {
    /// Absent once the communicator is closed.
    member: Mutex<Option<Arc<Member>>>,
    /// How many threads hold the member only for a moment, in [`Self::ask`].
    askers: AtomicUsize,
    rank: Rank,
    size: usize,
    generation: u32,
}

impl Communicator {
    pub fn new(communicator: weftline::Communicator) -> Self {
        let (rank, size) = (communicator.rank(), communicator.size());
        let member = Mutex::new(Some(Arc::new(Member::new(communicator))));
        Self { member, askers: AtomicUsize::new(0), rank, size, generation: interpreter::generation() }
    }

    fn is_inherited(&self) -> bool {
        self.generation != interpreter::generation()
    }

    fn member(&self) -> Outcome<Arc<Member>> {
        let refuse = |message| Error::invalid(message).on_rank(self.rank).into();
        if self.is_inherited() {
            return Err(refuse("a communicator cannot be used in a forked child"));
        }
        lock(&self.member).clone().ok_or_else(|| refuse("the communicator is closed"))
    }

    fn call(&self) -> Outcome<Call> {
        self.member().map(Call::new)
    }

    /// Asks what any thread may ask at any time, also from a signal handler.
    fn ask<T: Send>(
        &self,
        py: Python<'_>,
        question: impl FnOnce(&weftline::Communicator) -> weftline::Result<T> + Send,
    ) -> Outcome<T> {
        let member = self.member()?;
        self.askers.fetch_add(1, Ordering::Relaxed);
        py.detach(move || {
            let answer = question(&member.communicator).map_err(|error| member.raising(error));
            drop(member);
            self.askers.fetch_sub(1, Ordering::Release);
            answer
        })
    }

    /// The type that a name, or any framework's dtype, stands for.
    fn dtype(&self, dtype: Object) -> Outcome<&'static Dtype> {
        let name = dtype.py().import("weftline._arrays")?.call_method1("dtype_name", (dtype,))?;
        Ok(Dtype::named(&name.extract::<String>()?).map_err(|error| error.on_rank(self.rank))?)
    }

    /// Fails the communicator on purpose, so that closing it raises nothing.
    fn stop(&self, py: Python<'_>, stop: fn(&weftline::Communicator)) {
        if let Ok(member) = self.member() {
            member.is_failure_known.store(true, Ordering::Relaxed);
        }
        let _ = self.ask(py, |communicator| {
            stop(communicator);
            Ok(())
        });
    }
}

fn from_json<'py>(py: Python<'py>, text: serde_json::Result<String>) -> PyResult<Bound<'py, PyAny>> {
    py.import("json")?.call_method1("loads", (text.expect("a status has only plain fields"),))
}

#[pymethods]
impl Communicator {
    /// This rank's number, from 0.
    #[getter]
    fn rank(&self) -> u32 {
        self.rank.0
    }

    /// The number of ranks.
    #[getter]
    fn size(&self) -> usize {
        self.size
    }

    /// The backend's name: "host", "cuda", "levelzero" or a plug-in's.
    #[getter]
    fn backend(&self) -> Outcome<String> {
        Ok(self.member()?.communicator.device().info().backend.clone())
    }

    /// Where this rank's arrays belong, as PyTorch names it: "cpu", or a GPU such as "cuda:1".
    ///
    /// It is "cpu" on a backend that takes no framework's device arrays.
    #[getter]
    fn device(&self) -> Outcome<String> {
        Ok(self.member()?.device.unwrap_or(crate::dlpack::Device::HOST).to_string())
    }

    /// The network provider's name, or None if every pair of ranks has a direct link.
    #[getter]
    fn network(&self) -> Outcome<Option<String>> {
        Ok(self.member()?.communicator.network().map(Into::into))
    }

    /// Raises the communicator's failure, if it has had one. It waits for no call.
    fn status(&self, py: Python<'_>) -> Outcome {
        self.ask(py, weftline::Communicator::status)
    }

    /// Waits for all queued calls and replays of this communicator, and raises their failure.
    ///
    /// Unlike a framework's own wait for a stream, Ctrl-C interrupts it.
    fn synchronize(&self, py: Python<'_>) -> Outcome {
        let outcome = self.member()?.wait(py, weftline::Communicator::wait_until_idle);
        held::sweep(py);
        outcome
    }

    /// The communicator's failure, if it has had one, and its last calls, as text.
    fn report(&self, py: Python<'_>) -> Outcome<String> {
        self.ask(py, |communicator| Ok(communicator.report().to_string()))
    }

    /// Every rank's state and counters, as `weftline status --json` gives them. No other rank has to call this.
    fn job_status<'py>(&self, py: Python<'py>) -> Outcome<Bound<'py, PyAny>> {
        let status = self.ask(py, weftline::Communicator::job_status)?;
        Ok(from_json(py, serde_json::to_string(&status))?)
    }

    /// The memory that this rank holds, by purpose and location, while it runs and while it is suspended.
    fn memory_usage<'py>(&self, py: Python<'py>) -> Outcome<Bound<'py, PyAny>> {
        let usage = self.ask(py, |communicator| Ok(communicator.memory_usage()))?;
        Ok(from_json(py, serde_json::to_string(&usage))?)
    }

    /// Gives back the device memory of the scratch and of all `Experts`. Every rank calls this.
    ///
    /// Operations are refused until `resume`. Buffers and windows keep their contents, and graphs stay valid.
    fn suspend(&self, py: Python<'_>) -> Outcome {
        let member = self.member()?;
        member.wait(py, |communicator| communicator.suspend().map(|()| lock(&member.spare).clear()))
    }

    /// Takes the memory again that `suspend` gave back. Every rank calls this.
    fn resume(&self, py: Python<'_>) -> Outcome {
        self.member()?.wait(py, weftline::Communicator::resume)
    }

    /// Whether the communicator is suspended.
    #[getter]
    fn is_suspended(&self) -> Outcome<bool> {
        Ok(self.member()?.communicator.is_suspended())
    }

    /// Fails the communicator on every rank, and ends its running and queued calls. Any thread may call this.
    fn abort(&self, py: Python<'_>) {
        self.stop(py, weftline::Communicator::abort);
    }

    /// Like `abort`, on this rank alone. Other ranks fail only in the calls that need this one.
    fn leave(&self, py: Python<'_>) {
        self.stop(py, weftline::Communicator::leave);
    }

    /// Waits for queued calls, and releases the communicator. It needs no other rank, and can be called again.
    ///
    /// It raises a failure that no call has raised yet.
    fn close(&self, py: Python<'_>) -> Outcome {
        if self.is_inherited() {
            return Ok(());
        }
        let busy = || -> Failure {
            let error =
                Error::new(ErrorKind::Busy, "closing: a call or an open group is using the communicator");
            error.on_rank(self.rank).with_hint("wait for that call, or abort it").into()
        };
        let Some(member) = lock(&self.member).clone() else { return Ok(()) };
        let askers = self.askers.load(Ordering::Acquire);
        if Arc::strong_count(&member) > 2 + askers {
            return Err(busy());
        }
        let is_known = member.is_failure_known.load(Ordering::Relaxed);
        // Closing waits too, and reports the outcome. But only this wait can be interrupted, or aborted by another thread.
        let _ = { member }.wait(py, |communicator| Ok(communicator.wait_until_idle()))?;

        let Some(member) = lock(&self.member).take() else { return Ok(()) };
        while self.askers.load(Ordering::Acquire) != 0 {
            py.detach(|| std::thread::sleep(Duration::from_millis(1)));
        }
        let member = Arc::try_unwrap(member).map_err(|member| {
            *lock(&self.member) = Some(member);
            busy()
        })?;
        let closed = py.detach(move || { member }.communicator.close());
        held::sweep(py);
        if is_known { Ok(()) } else { Ok(closed?) }
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    /// Closes the communicator. After an exception it leaves first, so that it waits for nobody.
    #[pyo3(signature = (kind, _value, _traceback, /))]
    fn __exit__(&self, py: Python<'_>, kind: Option<Object>, _value: Object, _traceback: Object) -> Outcome {
        // `sys.exit` is no failure, and peers may need the calls that are queued.
        if kind.is_none_or(|kind| kind.is(py.get_type::<pyo3::exceptions::PySystemExit>())) {
            return self.close(py);
        }
        self.leave(py);
        if !self.is_inherited() {
            let member = lock(&self.member).take();
            interpreter::release(member);
        }
        Ok(())
    }

    fn __repr__(&self) -> String {
        let state = self.backend().map_or_else(|_| "closed".into(), |backend| format!("on {backend}"));
        format!("<weftline.Communicator, {} of {}, {state}>", self.rank, self.size)
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        let Some(member) = lock(&self.member).take() else { return };
        // A forked child shares the sockets and the memory with its parent, and owns none of it.
        if self.is_inherited() {
            return std::mem::forget(member);
        }
        // The release waits for queued calls too, but cannot be interrupted. An exception may be under way meanwhile.
        Python::try_attach(|py| {
            let under_way = PyErr::take(py);
            let communicator = &member.communicator;
            match interpreter::wait(py, &[communicator], || {
                communicator.wait_until_idle().or(communicator.work_status())
            }) {
                Err(interruption) => interruption.write_unraisable(py, None),
                // Nothing else would tell a program that the outputs of its last queued calls are no results.
                Ok(Err(failure)) if !member.is_failure_known.load(Ordering::Relaxed) => {
                    tracing::error!(
                        "a communicator was dropped with a failure that no call has raised: {failure}"
                    )
                }
                Ok(_) => {}
            }
            under_way.into_iter().for_each(|error| error.restore(py));
        });
        interpreter::release(member);
    }
}
