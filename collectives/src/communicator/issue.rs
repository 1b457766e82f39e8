//! Issuing one operation alone.

use std::sync::atomic::Ordering;

use weftline_hal_core::{Result, Stream};

use super::{Communicator, group};
use crate::call::{LaunchBuilder, Operation};

impl Communicator {
    /// Runs an operation and waits for it to end.
    ///
    /// On an accelerator the operation runs on a stream of the communicator's own, so earlier writes to its buffers
    /// must have ended.
    pub fn run(&self, operation: Operation<'_>) -> Result<()> {
        let stream = self.own_stream()?;
        // SAFETY: the stream is live, and the buffers stay borrowed until the work has ended.
        unsafe { self.run_on(&operation, stream) }
    }

    /// Queues an operation on `stream`, after the communicator's earlier ones. On the host backend, whose
    /// only stream is [`Stream::DEFAULT`], the operation has ended when this returns.
    ///
    /// The stream may be capturing a graph, which then keeps alive all that it needs of the
    /// communicator. A failure of queued work shows in [`Self::status`], and in every later call.
    ///
    /// # Safety
    /// `stream` must be a live stream of this rank's device. The operation's buffers must stay as
    /// borrowed until it has ended, in every replay if it is captured.
    pub unsafe fn enqueue(&self, operation: Operation<'_>, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            if self.is_blocking { self.run_on(&operation, stream) } else { self.issue(&operation, stream) }
        }
    }

    /// Issues an operation and waits for it.
    ///
    /// # Safety
    /// `stream` must be a live stream of this rank's device.
    #[inline]
    unsafe fn run_on(&self, operation: &Operation<'_>, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise, and the buffers stay borrowed until the work has ended.
        unsafe {
            let wait = || if self.is_blocking { self.work_status() } else { self.synchronize(stream) };
            // An error may come after the launch has been queued, so the wait is needed in either case.
            let (queued, ended) = (self.issue(operation, stream), wait());
            // The failure may have come just after the work had ended, leaving a result in the output. Issuing the
            // call again sets all of the output's bits, as a failed call must.
            if queued.is_ok() && ended.is_err() {
                let _ = (self.issue(operation, stream), wait());
            }
            queued.and(ended)
        }
    }

    /// Launches an operation, and returns the communicator's status from before the launch. A failed communicator
    /// still launches, since the output must be filled in the stream's order.
    ///
    /// # Safety
    /// As for [`Self::enqueue`].
    #[inline]
    unsafe fn issue(&self, operation: &Operation<'_>, stream: Stream) -> Result<()> {
        if operation.is_routed() {
            // SAFETY: the caller's promise.
            return unsafe { group::issue_alone(self, operation, stream) };
        }
        // SAFETY: the caller's promise.
        unsafe { self.launch(&mut *self.take_turn_to_launch()?, operation, stream) }
    }

    /// [`Self::run`] for a collective on a blocking backend, by a thread that keeps its turn for longer than the call.
    pub(crate) fn run_in_turn(&self, turn: &mut LaunchBuilder, operation: Operation<'_>) -> Result<()> {
        assert!(self.is_blocking && !operation.is_routed());
        // SAFETY: the stream is live, and on a blocking backend the work ends while the buffers are borrowed.
        unsafe { self.launch(turn, &operation, self.own_stream()?) }.and(self.work_status())
    }

    /// [`Self::issue`] for an operation that is not routed, with the builder that the turn gives.
    ///
    /// # Safety
    /// As for [`Self::enqueue`].
    #[inline]
    unsafe fn launch(
        &self,
        builder: &mut LaunchBuilder,
        operation: &Operation<'_>,
        stream: Stream,
    ) -> Result<()> {
        let executor = self.device().executor();
        // SAFETY: the caller vouches for the stream.
        let may_be_in_graph = |address| unsafe { executor.may_be_in_graph(stream, address) };
        let caller = self.caller(&may_be_in_graph);
        let is_repeat = builder.repeat(&caller, operation);
        if !is_repeat {
            builder.lower(&caller, std::iter::once(operation)).map_err(|error| self.refusal(error))?;
        }
        self.memory.windows.order.note_collectives(operation.is_collective().into());
        self.follow_waits(stream);
        let (status, recorder) = (self.work_status(), &self.health.recorder);
        match (&status, is_repeat) {
            (Ok(()), true) => recorder.repeat(),
            (Ok(()), false) => recorder.begin(std::iter::once(operation.summary())),
            (Err(_), _) => {}
        }
        // SAFETY: the caller vouches for the stream.
        let workers =
            builder.work_list.place_within(self.geometry.workers, || unsafe { executor.room(stream) });
        self.last_workers.store(workers, Ordering::Relaxed);
        let batch = self.batch(builder.work_list.as_slice(), workers);
        // SAFETY: the planner's plans stay inside their channels, the turn is ours, and the caller
        // vouches for the stream and the buffers.
        let outcome = unsafe { executor.launch(stream, &[batch]) };
        builder.release_work();
        status.inspect(|()| recorder.end()).and(outcome.map_err(|error| error.on_rank(self.rank())))
    }
}
