//! Work that goes on after the call that started it has returned.

mod interrupt;
mod poller;

use std::pin::Pin;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use weftline_hal_core::{Result, Stream};
use weftline_hal_support::wait::outlasts;

pub use self::interrupt::interruptible;
use crate::communicator::Communicator;
use crate::sync::lock;

/// The end of some work of a [`Communicator`], to poll, to wait for, or to await on any executor.
///
/// The communicator's timeout bounds the work. Dropping the completion does not cancel the work.
///
/// ```
/// # use std::{sync::Arc, time::Duration};
/// # use weftline_collectives::*;
/// # use weftline_hal_core::*;
/// # fn overlap(communicator: &Arc<Communicator>, mut gradients: Vec<f32>) -> Result<Vec<f32>> {
/// let completion = communicator.spawn(move |communicator| {
///     communicator.all_reduce_in_place(&mut gradients, Operator::Sum).map(|()| gradients)
/// })?;
/// while !completion.wait_timeout(Duration::from_secs(1)) {
///     println!("still adding");
/// }
/// completion.wait()
/// # }
/// ```
#[must_use = "this is how the work's error is learnt"]
pub struct Completion<T = ()>(Arc<Promise<T>>);

type Outcome<T> = std::thread::Result<Result<T>>;
/// Gives the outcome of work on a device, once there is one.
type Probe<T> = Box<dyn Fn() -> Option<Result<T>> + Send + Sync>;

struct Promise<T> {
    state: Mutex<State<T>>,
    filled: Condvar,
    /// Polls work on a device. Spawned work has no probe, because its thread fills the promise.
    probe: Option<Probe<T>>,
}

struct State<T> {
    is_done: bool,
    outcome: Option<Outcome<T>>,
    waker: Option<Waker>,
}

impl<T> Promise<T> {
    fn new(probe: Option<Probe<T>>) -> Arc<Self> {
        let state = Mutex::new(State { is_done: false, outcome: None, waker: None });
        Arc::new(Self { state, filled: Condvar::new(), probe })
    }

    fn fill(&self, outcome: Outcome<T>) {
        let mut state = lock(&self.state);
        if !std::mem::replace(&mut state.is_done, true) {
            state.outcome = Some(outcome);
        }
        let waker = state.waker.take();
        drop(state);
        self.filled.notify_all();
        waker.into_iter().for_each(Waker::wake);
    }

    fn is_done(&self) -> bool {
        let was_done = lock(&self.state).is_done;
        was_done
            || self.probe.as_ref().and_then(|probe| probe()).map(|outcome| self.fill(Ok(outcome))).is_some()
    }

    fn take(&self) -> Result<T> {
        let outcome = lock(&self.state).outcome.take().expect("a completion was polled after it was ready");
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl<T> Completion<T> {
    /// Whether the work has ended, in success or failure. This never waits.
    pub fn is_done(&self) -> bool {
        self.0.is_done()
    }

    /// Waits for at most `timeout`, and says whether the work has ended.
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        let start = Instant::now();
        while !self.is_done() {
            // An interruption aborts the communicator. The wait goes on, until the device has let go of the buffers.
            let _ = weftline_hal_core::interrupt::check();
            let Some(left) = timeout.checked_sub(start.elapsed()) else { return false };
            let nap = if self.0.probe.is_some() { poller::pause(start).min(left) } else { left };
            let state = self.0.filled.wait_timeout_while(lock(&self.0.state), nap, |state| !state.is_done);
            drop(state.unwrap_or_else(PoisonError::into_inner));
        }
        true
    }

    /// Waits for the work, and returns its result. A panic in [spawned](Communicator::spawn) work resumes on the
    /// calling thread.
    pub fn wait(self) -> Result<T> {
        self.wait_timeout(Duration::MAX);
        self.0.take()
    }
}

impl<T: Send + 'static> Future for Completion<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        // The waker is stored before the check, so that work which ends just after the check still wakes the task.
        let is_first = lock(&self.0.state).waker.replace(context.waker().clone()).is_none();
        if self.is_done() {
            return Poll::Ready(self.0.take());
        }
        if is_first && self.0.probe.is_some() {
            let promise = Arc::downgrade(&self.0);
            if let Err(error) =
                poller::watch(move || promise.upgrade().is_none_or(|promise| promise.is_done()))
            {
                return Poll::Ready(Err(error));
            }
        }
        Poll::Pending
    }
}

impl<T> std::fmt::Debug for Completion<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Completion").field("is_done", &self.is_done()).finish()
    }
}

impl Communicator {
    /// The end of all that is now queued on `stream`. Its result is [`Self::status`] at that point.
    ///
    /// # Safety
    /// `stream` must be a live stream of this rank's device, and must not be capturing a graph.
    pub unsafe fn completion(&self, stream: Stream) -> Result<Completion> {
        // SAFETY: the caller's promise.
        let (mark, status) = (unsafe { self.device().executor().mark(stream) }?, self.detached_status());
        let probe = move || match mark.is_passed() {
            Ok(passed) => passed.then(&status),
            Err(error) => Some(Err(error)),
        };
        Ok(Completion(Promise::new(Some(Box::new(probe)))))
    }

    /// Waits until all queued calls and replays have ended, on whichever streams, and returns [`Self::work_status`]. It
    /// is an error if the backend cannot tell when that is.
    ///
    /// After a failure or an [interruption](interruptible) it waits only briefly, since a call may hold its stream, or be
    /// behind work that is not ours.
    pub fn wait_until_idle(&self) -> Result<()> {
        const AFTER_ABORT: Duration = Duration::from_secs(1);
        self.reports_idle.clone()?;
        let is_busy = || !self.is_blocking && self.session().is_idle() == Ok(false);
        outlasts(Duration::MAX, || {
            is_busy() && weftline_hal_core::interrupt::check().and_then(|()| self.work_status()).is_ok()
        });
        if self.is_blocking || self.work_status().is_err() {
            outlasts(AFTER_ABORT, is_busy);
            return self.work_status();
        }
        // A device that has faulted seems idle too, and shows its error on any stream.
        // SAFETY: the stream is this device's, and live.
        unsafe { self.synchronize(self.own_stream()?) }
    }

    /// Runs `work` on a thread of the communicator's own, after the work that was spawned before. This is
    /// how blocking calls overlap with others: the closure owns their buffers, and can give them back.
    ///
    /// Until all spawned work has ended, make calls on this communicator in no other way.
    pub fn spawn<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<Completion<T>> {
        let (communicator, promise) = (self.clone(), Promise::new(None));
        let completion = Completion(promise.clone());
        self.task_thread.push(move || {
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(&communicator)));
            // The communicator is let go before the promise is filled, so that the thread which waits can be the
            // one to drop it.
            drop(communicator);
            promise.fill(outcome);
        })?;
        Ok(completion)
    }
}
