//! Long all-reduces on the CPU over TCP, on two threads and two connections.
//!
//! A CPU rank sends, receives and adds on the calling thread, and over TCP that one core is the limit. Linux locks a
//! socket while it copies, so a second thread needs connections of its own: those of a second communicator.
//!
//! The second communicator follows the first, which alone the program sees. A failure of either is one of both.

#[cfg(test)]
mod tests;

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use weftline_hal_core::{Bytes, Error, Result, interrupt};

use crate::bootstrap::FOR_EVER;
use crate::call::Operation;
use crate::communicator::Communicator;
use crate::diagnosis;
use crate::task_thread::TaskThread;

/// The shortest all-reduce that repays waking a thread.
const LONG: Bytes = Bytes::mib(2);
/// How often a thread that waits for the other's half looks whether it has been interrupted.
const GLANCE: Duration = Duration::from_millis(10);

/// A communicator that shares each all-reduce of 2 MiB or more between two threads, if its ranks are CPUs that talk
/// over TCP and all have a second core. Other operations, and other communicators, run as they always do.
///
/// All ranks must give a long all-reduce to [`Self::run`], or none. The first one makes a
/// second communicator, within this one's timeout. That has scratch memory and connections of its own.
pub struct Tandem {
    first: Communicator,
    cores: usize,
    /// Unset until the ranks have compared their cores, and `None` if one has too few.
    second: OnceLock<Option<Communicator>>,
    /// Held by the thread that sets `second`.
    settling: Mutex<()>,
    /// Kept between calls, since a new thread for each made them about a sixth slower.
    helper: TaskThread,
}

impl Tandem {
    /// `cores` is how many this rank can keep busy without taking them from other ranks of its host.
    pub fn new(communicator: Communicator, cores: usize) -> Self {
        Self {
            first: communicator,
            cores,
            second: OnceLock::new(),
            settling: Mutex::new(()),
            helper: TaskThread::new("weftline-tandem", FOR_EVER),
        }
    }

    /// The communicator, for all else. Its status covers both threads, and aborting it ends both.
    pub fn communicator(&self) -> &Communicator {
        &self.first
    }

    /// Drops the second communicator, and gives the first one back.
    pub fn into_communicator(self) -> Communicator {
        self.first
    }

    /// Like [`Communicator::run`].
    pub fn run(&self, operation: Operation<'_>) -> Result<()> {
        let Some([front, back]) = operation.halves(LONG).filter(|_| self.first.network() == Some("tcp"))
        else {
            return self.first.run(operation);
        };
        let outcome = self.second_for(&operation).and_then(|second| {
            let Some(second) = second else { return self.first.run(operation.again()) };
            // The turn lasts for both halves, so that no other thread's call comes between them.
            let mut turn = self.first.take_turn_to_launch()?;
            self.side_by_side(|| self.first.run_in_turn(&mut turn, front), || self.follow(second, back))
        });
        if outcome.is_err() && self.first.work_status().is_err() {
            // One half may have succeeded. On a failed communicator, this sets all bits of the whole output.
            let _ = self.first.run(operation);
        }
        outcome
    }

    /// The second communicator, if there is one. The first long all-reduce, which is `operation`, settles that.
    fn second_for(&self, operation: &Operation<'_>) -> Result<Option<&Communicator>> {
        if self.second.get().is_none() {
            let _alone =
                self.settling.try_lock().map_err(|_| diagnosis::busy().on_rank(self.first.rank()))?;
            if self.second.get().is_none() {
                // A rank that is in another call would never come to compare its cores. An empty part finds that out.
                self.first.run(operation.part(0..0))?;
                self.make_second()?;
            }
        }
        Ok(self.second.get().and_then(Option::as_ref))
    }

    /// Has the ranks compare their cores, and make the second communicator if all have two.
    fn make_second(&self) -> Result<()> {
        let first = &self.first;
        let make = || {
            let able = first.exchange(first.is_blocking && self.cores >= 2)?;
            let second = if able.contains(&false) { None } else { first.split(Some(0), 0)? };
            self.second.get_or_init(|| second);
            Ok(())
        };
        // A thread has one watch, and that of the caller's thread is the program's.
        self.side_by_side(|| Ok(()), || interrupt::watching(&|| first.health.check(), make))
    }

    /// Runs `ours` on this thread and `theirs` on the helper, where it must end once the first communicator has failed.
    fn side_by_side(
        &self,
        ours: impl FnOnce() -> Result<()>,
        theirs: impl FnOnce() -> Result<()> + Send,
    ) -> Result<()> {
        // A forked child has no such thread.
        self.first.health.bootstrap.check_caller()?;
        let (sender, receiver) = channel();
        let answer = Outlasting(receiver);
        // SAFETY: only the lifetime changes. `answer` keeps this function from returning or unwinding until the task has
        // dropped its sender, which it does after `theirs` has returned or been dropped.
        let theirs = unsafe { std::mem::transmute::<Half<'_>, Half<'static>>(Box::new(theirs)) };
        let task = Task { theirs, sender };
        let outcomes = self.helper.push(move || task.run()).and_then(|()| {
            let ours = ours();
            loop {
                match answer.0.recv_timeout(GLANCE) {
                    // An interruption aborts the first communicator, and the other thread follows.
                    Err(RecvTimeoutError::Timeout) => _ = interrupt::check(),
                    Err(RecvTimeoutError::Disconnected) => {
                        return Err(Error::invalid("a thread has panicked"));
                    }
                    Ok(theirs) => return Ok((ours, theirs)),
                }
            }
        });
        match outcomes {
            Ok((Ok(()), Ok(()))) => Ok(()),
            // Both halves were refused for their arguments, so nothing has been sent or written.
            Ok((Err(error), Err(_))) if self.first.work_status().is_ok() => Err(error),
            Ok((Err(error), _) | (_, Err(error))) | Err(error) => Err(self.first.health.fail(error)),
        }
    }

    /// Runs an operation on the second communicator, and passes a failure of either on to the other.
    fn follow(&self, second: &Communicator, operation: Operation<'_>) -> Result<()> {
        let first = &self.first.health;
        let watch = || {
            first.check().inspect_err(|error| match first.has_left() {
                true => second.leave(),
                false => _ = second.health.fail(error.clone()),
            })
        };
        interrupt::watching(&watch, || second.run(operation))
            .inspect_err(|_| _ = second.work_status().map_err(|failure| first.fail(failure)))
    }
}

impl std::fmt::Debug for Tandem {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Tandem").field(&self.first).finish_non_exhaustive()
    }
}

type Half<'a> = Box<dyn FnOnce() -> Result<()> + Send + 'a>;

/// The helper's work. Its fields drop in this order, so the sender outlives what `theirs` borrows.
struct Task {
    theirs: Half<'static>,
    sender: Sender<Result<()>>,
}

impl Task {
    fn run(self) {
        let _ = self.sender.send((self.theirs)());
    }
}

/// Waits on drop until the sender is gone.
struct Outlasting(Receiver<Result<()>>);

impl Drop for Outlasting {
    fn drop(&mut self) {
        self.0.iter().for_each(drop);
    }
}
