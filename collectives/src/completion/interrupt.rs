//! Ending a call from within its own wait.

use weftline_hal_core::{Error, ErrorKind, interrupt};

use crate::communicator::Communicator;

/// Runs `work`, and asks `is_interrupted` about every 20 ms while that waits for other ranks. The question is asked on
/// this thread, as an interpreter needs in order to run its signal handlers. A short call never asks it.
///
/// At the first yes, `communicators` are [aborted](Communicator::abort), which ends their calls. Name all that `work`
/// uses. Connecting needs none, and ends with [`ErrorKind::Aborted`].
///
/// On an accelerator, wait through [`Communicator::completion`] or [`Communicator::wait_until_idle`]. The wait of
/// [`Communicator::run`] is the driver's, and asks nothing.
///
/// ```
/// # use std::sync::atomic::{AtomicBool, Ordering};
/// # use weftline_collectives::*;
/// # fn wait(communicator: &Communicator, has_had_signal: &AtomicBool) -> weftline_hal_core::Result<()> {
/// interruptible(&[communicator], || has_had_signal.load(Ordering::Relaxed), || communicator.barrier())
/// # }
/// ```
#[inline]
pub fn interruptible<T>(
    communicators: &[&Communicator],
    is_interrupted: impl Fn() -> bool,
    work: impl FnOnce() -> T,
) -> T {
    let ask = || {
        if !is_interrupted() {
            return Ok(());
        }
        communicators.iter().for_each(|communicator| communicator.abort());
        Err(Error::new(ErrorKind::Aborted, "the wait was interrupted"))
    };
    interrupt::watching(&ask, work)
}
