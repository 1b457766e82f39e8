//! Long all-reduces on the CPU over TCP, on two threads and two connections.
//!
//! A CPU rank sends, receives and adds on the calling thread, and over TCP that one core is the limit. Linux locks a
//! socket while it copies, so a second thread needs connections of its own: those of a second communicator.
//!
//! The second communicator follows the first, which alone the program sees. A failure of either is one of both.

use std::sync::OnceLock;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use weftline_hal_core::{Bytes, Error, Result, interrupt};

use crate::call::Operation;
use crate::communicator::Communicator;

/// The shortest all-reduce that repays a barrier and the start of a thread.
const LONG: Bytes = Bytes::mib(2);
/// How often a thread that waits for the other's half looks whether it has been interrupted.
const GLANCE: Duration = Duration::from_millis(10);

/// A communicator that shares each all-reduce of 2 MiB or more between two threads, if its ranks are CPUs that talk
/// over TCP and all have a second core. Other operations, and other communicators, run as they always do.
///
/// All ranks must give a long all-reduce to [`Self::run`], or none. The first one makes a second communicator, with
/// scratch memory and connections of its own.
#[derive(Debug)]
pub struct Tandem {
    first: Communicator,
    cores: usize,
    /// Unset until the ranks have compared their cores, and `None` if one has too few.
    second: OnceLock<Option<Communicator>>,
}

impl Tandem {
    /// `cores` is how many this rank can keep busy without taking them from other ranks of its host.
    pub fn new(communicator: Communicator, cores: usize) -> Self {
        Self { first: communicator, cores, second: OnceLock::new() }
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
        let may_divide = || self.first.network() == Some("tcp") && !matches!(self.second.get(), Some(None));
        let Some(halves) = operation.halves(LONG).filter(|_| may_divide()) else {
            return self.first.run(operation);
        };
        // Without the barrier, another rank's shorter call could match the first half and return a wrong result.
        let outcome = match self.first.run(operation.barrier_before()).and_then(|()| self.second()) {
            Ok(None) => return self.first.run(operation),
            Ok(Some(second)) => self.side_by_side(second, halves),
            Err(error) => Err(error),
        };
        outcome.map_err(|error| {
            let count = operation.input_count();
            if self.first.work_status().is_err() {
                // One half may have succeeded. On a failed communicator, this sets all bits of the whole output.
                let _ = self.first.run(operation);
            }
            error.during(format_args!("an all-reduce of {count} elements, as a barrier and two halves"))
        })
    }

    /// The second communicator. All ranks make it together, in their first long all-reduce.
    fn second(&self) -> Result<Option<&Communicator>> {
        if let Some(second) = self.second.get() {
            return Ok(second.as_ref());
        }
        let second = self
            .first
            .exchange(self.first.is_blocking && self.cores >= 2)
            .and_then(|able| if able.contains(&false) { Ok(None) } else { self.first.split(Some(0), 0) })
            .map_err(|error| self.first.health.fail(error))?;
        Ok(self.second.get_or_init(|| second).as_ref())
    }

    fn side_by_side(&self, second: &Communicator, [front, back]: [Operation<'_>; 2]) -> Result<()> {
        let first = &self.first;
        let (sender, receiver) = channel();
        let outcomes = std::thread::scope(|scope| {
            std::thread::Builder::new()
                .name("weftline-tandem".into())
                .spawn_scoped(scope, move || sender.send(self.follow(second, back)))
                .map_err(|cause| Error::system("starting a thread", cause))?;
            let ours = first.run(front);
            loop {
                match receiver.recv_timeout(GLANCE) {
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
            // Both halves were refused for their arguments, so nothing has been written.
            Ok((Err(error), Err(_))) if first.work_status().is_ok() => Err(error),
            Ok((Err(error), _) | (_, Err(error))) | Err(error) => Err(first.health.fail(error)),
        }
    }

    /// Runs a half on the second communicator, and passes a failure of either on to the other.
    fn follow(&self, second: &Communicator, half: Operation<'_>) -> Result<()> {
        let first = &self.first.health;
        let watch = || {
            first.check().inspect_err(|error| match first.has_left() {
                true => second.leave(),
                false => _ = second.health.fail(error.clone()),
            })
        };
        interrupt::watching(&watch, || second.run(half))
            .inspect_err(|_| _ = second.work_status().map_err(|failure| first.fail(failure)))
    }
}
