//! Keeps the arrays of queued calls allocated until the device has passed those calls.

use std::collections::VecDeque;
use std::sync::Mutex;

use pyo3::prelude::*;
use weftline::hal::exec::Mark;

use crate::courier::{self, lock};

struct Held {
    end: Box<dyn Mark>,
    _owners: Vec<Py<PyAny>>,
}

impl Held {
    /// A device that reports an error runs nothing more.
    fn is_over(&self) -> bool {
        self.end.is_passed() != Ok(false)
    }
}

/// Oldest first. It is locked only under the GIL, so never at a fork, and no array is dropped while it is locked.
static HELD: Mutex<VecDeque<Held>> = Mutex::new(VecDeque::new());

pub fn hold(_py: Python<'_>, end: Box<dyn Mark>, owners: Vec<Py<PyAny>>) {
    lock(&HELD).push_back(Held { end, _owners: owners });
    courier::sweep_soon();
}

/// Lets go of the oldest calls' arrays, as far as those calls have ended.
pub fn release_oldest(_py: Python<'_>) {
    let take = || lock(&HELD).pop_front_if(|oldest| oldest.is_over());
    std::iter::from_fn(take).for_each(drop);
}

/// Lets go of all that can go, and has the courier come back for the rest.
pub fn sweep(_py: Python<'_>) {
    let over = {
        let mut held = lock(&HELD);
        let (over, pending): (VecDeque<_>, _) = held.drain(..).partition(Held::is_over);
        *held = pending;
        if !held.is_empty() {
            courier::sweep_soon();
        }
        over
    };
    drop(over);
}

/// For a forked child, which must not call the driver.
pub fn forget_all() {
    std::mem::forget(std::mem::take(&mut *lock(&HELD)));
}
