//! The one thread that takes the GIL for the library: to deliver its logs, and to let go of finished calls' arrays.
//!
//! The library's own threads never wait for the GIL, since its holder may be waiting for them. The courier starts when
//! it is first needed, and stays out of the interpreter once that begins to exit.

use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use crate::call::held;
use crate::interpreter;
use crate::logs::{self, Record};

/// How often arrays are looked at while any are held.
const SWEEP_EVERY: Duration = Duration::from_millis(50);
/// The most records that wait for the GIL. Later ones are dropped.
const MOST_RECORDS: usize = 1 << 16;

#[derive(Default)]
struct Courier {
    state: Mutex<State>,
    has_work: Condvar,
    /// Held while the thread is in the interpreter.
    visit: Mutex<()>,
}

#[derive(Default)]
struct State {
    records: Vec<Record>,
    must_sweep: bool,
    is_running: bool,
    is_exiting: bool,
}

/// A forked child replaces it, since the parent's thread may have held its locks.
static COURIER: AtomicPtr<Courier> = AtomicPtr::new(std::ptr::null_mut());

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn courier() -> &'static Courier {
    // SAFETY: the module's initialiser sets the pointer before all else, and no courier is ever freed.
    unsafe { &*COURIER.load(Ordering::Acquire) }
}

fn replace() {
    COURIER.store(Box::into_raw(Box::default()), Ordering::Release);
}

pub fn install(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = module.py();
    replace();
    // Exit handlers run newest first, so with this import ours comes before `logging` closes its handlers.
    py.import("logging")?;
    py.import("atexit")?.call_method1("register", (wrap_pyfunction!(before_exit, module)?,))?;
    let hooks = [("after_in_child", wrap_pyfunction!(after_fork, module)?)].into_py_dict(py)?;
    py.import("os")?.call_method("register_at_fork", (), Some(&hooks)).map(drop)
}

#[pyfunction]
fn after_fork() {
    replace();
    interpreter::note_fork();
    held::forget_all();
}

#[pyfunction]
fn before_exit(py: Python<'_>) {
    let records = py.detach(|| {
        let _visit = lock(&courier().visit);
        let mut state = lock(&courier().state);
        state.is_exiting = true;
        std::mem::take(&mut state.records)
    });
    logs::deliver(py, records);
}

/// Queues a record for `logging`. Any thread may call this, and it never waits for the GIL.
pub fn post(record: Record) {
    let mut state = lock(&courier().state);
    if state.is_exiting {
        drop(state);
        record.print();
    } else if state.records.len() < MOST_RECORDS {
        state.records.push(record);
        wake(state);
    }
}

/// Has [`held::sweep`] called from time to time, until it leaves nothing.
pub fn sweep_soon() {
    let mut state = lock(&courier().state);
    if !std::mem::replace(&mut state.must_sweep, true) {
        wake(state);
    }
}

/// If no thread can start, the work waits for the next try, or for the exit.
fn wake(mut state: MutexGuard<'_, State>) {
    state.is_running =
        state.is_running || std::thread::Builder::new().name("weftline-python".into()).spawn(serve).is_ok();
    courier().has_work.notify_one();
}

fn serve() {
    let Courier { state, has_work, visit } = courier();
    loop {
        let woken = has_work.wait_while(lock(state), |state| state.records.is_empty() && !state.must_sweep);
        let woken = woken.unwrap_or_else(PoisonError::into_inner);
        drop(has_work.wait_timeout_while(woken, SWEEP_EVERY, |state| state.records.is_empty()));

        let _visit = lock(visit);
        if lock(state).is_exiting {
            return;
        }
        let visited = Python::try_attach(|py| {
            let (records, must_sweep) = {
                let mut state = lock(state);
                (std::mem::take(&mut state.records), std::mem::take(&mut state.must_sweep))
            };
            logs::deliver(py, records);
            if must_sweep {
                held::sweep(py);
            }
        });
        if visited.is_none() {
            return;
        }
    }
}
