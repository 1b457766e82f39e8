//! Lets the thread that is inside a long wait notice a request to stop, such as a signal that its runtime has noted.
//!
//! A thread sets a watch with [`watching`]. Each loop that waits for other ranks on the caller's thread calls [`check`]
//! once its wait has grown long, so a short call pays only for setting the watch.

use std::cell::{Cell, OnceCell};
use std::time::{Duration, Instant};

use crate::{Error, Result};

/// How long a wait lasts before the watch is first asked, and the time between two questions.
const PERIOD: Duration = Duration::from_millis(20);

struct Watch<'a> {
    ask: &'a dyn Fn() -> Result<()>,
    due: Cell<Option<Instant>>,
    interruption: OnceCell<Error>,
}

thread_local! {
    static WATCH: Cell<*const Watch<'static>> = const { Cell::new(std::ptr::null()) };
}

/// Holds the watch that a thread had before, and gives it back on drop.
struct Replaced(*const Watch<'static>);

impl Drop for Replaced {
    fn drop(&mut self) {
        WATCH.set(self.0);
    }
}

/// Runs `work`, whose long waits on this thread call `ask` from time to time, until that returns an error.
#[inline]
pub fn watching<T>(ask: &dyn Fn() -> Result<()>, work: impl FnOnce() -> T) -> T {
    let watch = Watch { ask, due: Cell::new(None), interruption: OnceCell::new() };
    let _replaced = Replaced(WATCH.replace(std::ptr::from_ref(&watch).cast()));
    work()
}

/// Asks this thread's watch, if it has one and that is due. Once the watch has given an error, this keeps returning it.
///
/// The watch runs the program's code, so the caller must hold no lock that aborting a communicator needs.
pub fn check() -> Result<()> {
    // The watch is taken off the thread meanwhile, so that waits inside it do not ask it again.
    let current = Replaced(WATCH.replace(std::ptr::null()));
    // SAFETY: only `watching` sets the pointer, and it restores the earlier one before its watch is dropped.
    let Some(Watch { ask, due, interruption }) = (unsafe { current.0.as_ref() }) else { return Ok(()) };
    if let Some(error) = interruption.get() {
        return Err(error.clone());
    }
    let outcome = match due.get() {
        Some(due) if Instant::now() < due => return Ok(()),
        Some(_) => ask(),
        None => Ok(()),
    };
    due.set(Some(Instant::now() + PERIOD));
    outcome.map_err(|error| interruption.get_or_init(|| error).clone())
}
