//! The state behind deferred release and the exit guard: one thread and one exit handler for the process.
//!
//! The state is in this crate because the [plug-in ABI](crate::plugin) guards the exit whenever it opens a device.
//! The modules `release`, `exit` and `wait` of `weftline-hal-support` explain these functions, and add to them.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::exec::{Keep, Work};
use crate::{Error, ErrorKind, Result};

static DEFERRED: Mutex<Vec<Keep>> = Mutex::new(Vec::new());
static ARRIVAL: Condvar = Condvar::new();
static EXITING: AtomicBool = AtomicBool::new(false);
/// How many values are deferred and not yet dropped.
static PENDING: AtomicUsize = AtomicUsize::new(0);
static PASSES: AtomicUsize = AtomicUsize::new(0);
/// The process whose threads the counts describe. A forked child has the counts and not the threads.
static GUARDED: AtomicU32 = AtomicU32::new(0);

/// Starts the thread that drops deferred values unless it runs already, and guards the exit. A backend calls this
/// whenever it opens a device, after initialising its driver.
pub fn start() -> Result<()> {
    static STARTED: Mutex<bool> = Mutex::new(false);
    let mut started = STARTED.lock().unwrap_or_else(PoisonError::into_inner);
    if !*started {
        let thread = std::thread::Builder::new().name("weftline-reaper".into());
        thread.spawn(drop_deferred).map_err(|cause| Error::system("starting a thread", cause))?;
        *started = true;
    }
    guard_exit();
    Ok(())
}

/// Makes the process's exit wait for each [`Pass`], before it runs the exit handlers that are registered
/// by now. Call this again after loading another driver.
pub fn guard_exit() {
    GUARDED.store(std::process::id(), Ordering::Relaxed);
    // SAFETY: the handler only uses statics, and may run many times.
    unsafe { libc::atexit(wait_for_threads) };
}

/// Has a background thread drop `values`, for a caller that must not wait or must not call the driver.
/// The process's exit waits briefly for that thread to catch up.
pub fn bury(values: impl IntoIterator<Item = Keep>) {
    let values = values.into_iter().inspect(|_| _ = PENDING.fetch_add(1, Ordering::Relaxed));
    DEFERRED.lock().unwrap_or_else(PoisonError::into_inner).extend(values);
    ARRIVAL.notify_one();
}

fn drop_deferred() {
    loop {
        let deferred = DEFERRED.lock().unwrap_or_else(PoisonError::into_inner);
        let mut deferred = ARRIVAL
            .wait_while(deferred, |deferred| deferred.is_empty())
            .unwrap_or_else(PoisonError::into_inner);
        let values = std::mem::take(&mut *deferred);
        drop(deferred);
        let count = values.len();
        drop(values);
        PENDING.fetch_sub(count, Ordering::Relaxed);
    }
}

/// Adds to `list` each value that `work` keeps alive, unless the list has that value already.
pub fn add_keeps(list: &mut Vec<Keep>, work: &[Work]) {
    for keep in work.iter().flat_map(|work| work.keep.iter().flatten()) {
        if !list.iter().any(|kept| Arc::ptr_eq(kept, keep)) {
            list.push(keep.clone());
        }
    }
}

/// Polls `is_pending` for at most `limit`, and says whether it still holds. A suspension of the process counts as
/// half a second.
pub fn outlasts(limit: Duration, is_pending: impl Fn() -> bool) -> bool {
    let (mut polled, mut waited) = (Instant::now(), Duration::ZERO);
    while is_pending() {
        let last = std::mem::replace(&mut polled, Instant::now());
        waited += (polled - last).min(Duration::from_millis(500));
        if waited > limit {
            return true;
        }
        std::thread::sleep((waited / 8).min(Duration::from_millis(2)));
    }
    false
}

/// Permission to call a driver. While a pass lives, the process's exit waits, for up to two seconds.
pub struct Pass(());

impl Pass {
    /// A pass, or `None` once the process is exiting, when nothing needs releasing any more.
    pub fn take() -> Option<Self> {
        // Sequentially consistent with `wait_for_threads`: either the handler sees the count, or this call sees the flag.
        PASSES.fetch_add(1, Ordering::SeqCst);
        Some(Self(())).filter(|_| !EXITING.load(Ordering::SeqCst))
    }

    /// Like [`Self::take`], for work that must report why it was not done, as an error of `kind`.
    pub fn take_or(kind: ErrorKind) -> Result<Self> {
        Self::take().ok_or_else(|| Error::new(kind, "the process is exiting"))
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        PASSES.fetch_sub(1, Ordering::SeqCst);
    }
}

extern "C" fn wait_for_threads() {
    // What the program has let go of is released, so that a leak checker sees only true leaks.
    if !EXITING.load(Ordering::SeqCst) && GUARDED.load(Ordering::Relaxed) == std::process::id() {
        outlasts(Duration::from_secs(2), || PENDING.load(Ordering::Relaxed) != 0);
        EXITING.store(true, Ordering::SeqCst);
        outlasts(Duration::from_secs(2), || PASSES.load(Ordering::SeqCst) != 0);
    }
}
