//! Waiting as Python expects: without the GIL, and until a signal handler raises.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use pyo3::prelude::*;
use weftline::Communicator;

thread_local! {
    /// The communicators whose waits on this thread are running signal handlers.
    static INTERRUPTED: RefCell<Vec<*const Communicator>> = const { RefCell::new(Vec::new()) };
}

static FORKS: AtomicU32 = AtomicU32::new(0);

/// A number that differs between a process and its forked children, and costs no system call.
pub fn generation() -> u32 {
    FORKS.load(Ordering::Relaxed)
}

pub fn note_fork() {
    FORKS.fetch_add(1, Ordering::Relaxed);
}

/// Runs `work` on this thread with the GIL released. Its long waits run Python's signal handlers. If one raises, as that
/// of Ctrl-C does, `communicators` are aborted, and the exception is returned once `work` has ended.
pub fn wait<T: Send>(
    py: Python<'_>,
    communicators: &[&Communicator],
    work: impl FnOnce() -> T + Send,
) -> PyResult<T> {
    let handles_signals = is_main_thread(py);
    py.detach(|| {
        let raised = Cell::new(None);
        let run_handlers = || {
            let outer = INTERRUPTED.with_borrow(Vec::len);
            INTERRUPTED
                .with_borrow_mut(|all| all.extend(communicators.iter().copied().map(std::ptr::from_ref)));
            let raised = Python::try_attach(|py| py.check_signals().err()).flatten();
            INTERRUPTED.with_borrow_mut(|all| all.truncate(outer));
            raised
        };
        let is_interrupted =
            || handles_signals && run_handlers().map(|error| raised.set(Some(error))).is_some();
        let value = weftline::interruptible(communicators, is_interrupted, work);
        raised.into_inner().map_or(Ok(value), Err)
    })
}

/// Whether this thread is in a signal handler that runs inside a wait of `communicator`.
pub fn is_inside_wait_of(communicator: &Communicator) -> bool {
    INTERRUPTED.with_borrow(|all| all.contains(&std::ptr::from_ref(communicator)))
}

/// Python runs signal handlers on its main thread alone, so other threads need not take the GIL to look.
fn is_main_thread(py: Python<'_>) -> bool {
    thread_local! {
        static KNOWN: Cell<Option<(u32, bool)>> = const { Cell::new(None) };
    }
    let ask = || -> PyResult<bool> {
        let threading = py.import("threading")?;
        let id = threading.call_method0("get_native_id")?;
        // After a fork, `threading` may still have the parent's id for the main thread.
        Ok(id.eq(std::process::id())?
            || id.eq(threading.call_method0("main_thread")?.getattr("native_id")?)?)
    };
    let known = KNOWN.get().filter(|&(asked_in, _)| asked_in == generation());
    let known = known.unwrap_or_else(|| (generation(), ask().unwrap_or(true)));
    KNOWN.set(Some(known));
    known.1
}

/// Drops a value whose release may wait for a peer or a driver, and lets other threads run meanwhile.
pub fn release<T: Send>(value: T) {
    Python::try_attach(|py| py.detach(|| drop(value)));
}

/// A shared value that is dropped by [`release`], whichever of its owners is the last.
pub struct Released<T: Send>(ManuallyDrop<T>);

impl<T: Send> Released<T> {
    pub fn share(value: T) -> Arc<Self> {
        Arc::new(Self(ManuallyDrop::new(value)))
    }
}

impl<T: Send> std::ops::Deref for Released<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Send> Drop for Released<T> {
    fn drop(&mut self) {
        // SAFETY: the value is not used again.
        release(unsafe { ManuallyDrop::take(&mut self.0) });
    }
}
