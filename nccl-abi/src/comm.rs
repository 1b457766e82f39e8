//! What stands behind an `ncclComm_t`.

use std::collections::{BTreeMap, HashMap};
use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, RwLock};

use weftline::{Communicator, DataType, Error, ErrorKind, LazyWindow, Registration, Result, UniqueId};

use crate::boundary::{Code, lock};
use crate::group;
use crate::signals::SignalConfig;
use crate::types::Factor;

/// An `ncclComm_t`. Like every handle it is a number that is never used again.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct CommId(usize);

pub fn new_handle() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0x5746_0000_0000);
    NEXT.fetch_add(16, Ordering::Relaxed)
}

static COMMS: RwLock<BTreeMap<CommId, Arc<Comm>>> = RwLock::new(BTreeMap::new());

pub struct Comm {
    pub id: CommId,
    pub device: usize,
    pub is_blocking: bool,
    pub signal_config: SignalConfig,
    /// Held while a window is being opened, so that the signals are opened once, and first.
    pub opening: Mutex<()>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
pub struct State {
    /// The communicator, from the end of set-up until it is finalised.
    communicator: Option<Arc<Communicator>>,
    /// The rank and the number of ranks, once they are known.
    rank_and_size: Option<[c_int; 2]>,
    /// The failure of a [task](Comm::start), or the error of an abort.
    failure: Option<Error>,
    /// Whether the communicator was stopped on purpose, to be shrunk or destroyed. Such a stop is not reported as
    /// an error.
    is_revoked: bool,
    /// Whether a function has given the program the communicator's failure.
    has_shown_failure: bool,
    /// Stops the communicator, also while a task is closing it.
    leaver: Option<Arc<dyn Fn() + Send + Sync>>,
    /// How many tasks have been started. Tasks run in that order, so a task's turn comes when `ended` reaches its
    /// number.
    started: u64,
    ended: u64,
    pub registrations: HashMap<usize, Registration>,
    pub windows: HashMap<usize, Arc<LazyWindow>>,
    /// The window that holds the communicator's signals.
    pub signals: Option<Arc<LazyWindow>>,
    /// The id that this rank has made for the next growth.
    pub growth_id: Option<UniqueId>,
    pub operators: HashMap<c_int, (DataType, Factor)>,
}

impl Comm {
    /// A handle that has no communicator yet.
    pub fn new(device: usize, is_blocking: bool, signal_config: SignalConfig) -> Arc<Self> {
        let (id, state, changed) = (CommId(new_handle()), Mutex::default(), Condvar::new());
        let comm = Arc::new(Self {
            id,
            device,
            is_blocking,
            signal_config,
            opening: Mutex::default(),
            state,
            changed,
        });
        COMMS.write().unwrap_or_else(PoisonError::into_inner).insert(id, comm.clone());
        comm
    }

    pub fn get(id: CommId) -> Result<Arc<Self>> {
        let comm = COMMS.read().unwrap_or_else(PoisonError::into_inner).get(&id).cloned();
        comm.ok_or_else(|| match id.0 {
            0 => Error::invalid("the communicator is null"),
            other => Error::invalid(format!("{other:#x} is not a communicator, or was destroyed")),
        })
    }

    pub fn all() -> Vec<Arc<Self>> {
        Vec::from_iter(COMMS.read().unwrap_or_else(PoisonError::into_inner).values().cloned())
    }

    /// Makes the handle stale.
    pub fn retire(&self) {
        COMMS.write().unwrap_or_else(PoisonError::into_inner).remove(&self.id);
    }

    /// The text for an error that the program is about to get. If the error is a communicator's failure, the text
    /// adds that communicator's last calls, and the failure counts as shown.
    pub fn diagnose(error: &Error) -> String {
        let comms = Self::all();
        let mut communicators =
            comms.iter().filter_map(|comm| Some((comm, comm.state().communicator.clone()?)));
        let failed =
            communicators.find(|(_, communicator)| communicator.work_status().err().as_ref() == Some(error));
        let Some((comm, communicator)) = failed else { return error.to_string() };
        comm.state().has_shown_failure = true;
        communicator.report().to_string()
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// The state once `tasks` have ended, or the communicator has failed.
    fn state_after(&self, tasks: u64) -> MutexGuard<'_, State> {
        let is_early = |state: &mut State| state.ended < tasks && state.failure.is_none();
        self.changed.wait_while(self.state(), is_early).unwrap_or_else(PoisonError::into_inner)
    }

    /// The state once no task is left.
    fn settled(&self) -> MutexGuard<'_, State> {
        let is_busy = |state: &mut State| state.ended < state.started && state.failure.is_none();
        self.changed.wait_while(self.state(), is_busy).unwrap_or_else(PoisonError::into_inner)
    }

    pub fn communicator(&self) -> Result<Arc<Communicator>> {
        self.settled().communicator()
    }

    /// Like [`Self::communicator`], but once that exists it waits for no task. In a group, a task may be waiting for a
    /// rank whose call this thread has yet to make.
    pub fn communicator_now(&self) -> Result<Arc<Communicator>> {
        let present = self.state().communicator();
        present.or_else(|_| self.communicator())
    }

    pub fn rank_and_size(&self) -> Result<[c_int; 2]> {
        let known = self.state().rank_and_size;
        known.map_or_else(|| self.communicator().map(|communicator| rank_and_size_of(&communicator)), Ok)
    }

    /// The number of ranks, unless the communicator is still being made.
    pub fn known_size(&self) -> Option<c_int> {
        self.state().rank_and_size.map(|[_, size]| size)
    }

    /// The code for `ncclCommGetAsyncError`, found without waiting for any task or call.
    pub fn status(&self) -> Result<Code> {
        let state = self.state();
        state.failure.clone().map_or(Ok(()), Err)?;
        state
            .communicator
            .iter()
            .filter(|_| !state.is_revoked)
            .try_for_each(|communicator| communicator.work_status())?;
        Ok(if state.ended < state.started { Code::InProgress } else { Code::Success })
    }

    pub fn set_communicator(&self, communicator: Communicator) -> Result<()> {
        let signals =
            self.signal_config.is_eager().then(|| self.signal_config.open(&communicator)).transpose()?;
        let mut state = self.state();
        // The handle may have been aborted while the communicator was connecting.
        if state.failure.is_none() {
            state.signals = signals;
            state.leaver = Some(Arc::new(communicator.leaver()));
            (state.rank_and_size, state.communicator) =
                (Some(rank_and_size_of(&communicator)), Some(Arc::new(communicator)));
        }
        Ok(())
    }

    /// Ends the communicator's work on every rank, and leaves it fit to be shrunk.
    pub fn revoke(&self) -> Result<()> {
        // A communicator that exists is taken without waiting for the tasks, since one may be waiting for other
        // ranks until this abort stops it.
        let present = self.state().communicator.clone();
        let communicator = present.map_or_else(|| self.settled().survivor(), Ok)?;
        self.state().is_revoked = true;
        communicator.abort();
        Ok(())
    }

    /// Ends this rank's work and what is waiting for the handle, and returns its communicator.
    pub fn abort(&self) -> Option<Arc<Communicator>> {
        let mut state = self.state();
        state.failure.get_or_insert(Error::new(ErrorKind::Aborted, "the communicator was aborted"));
        self.changed.notify_all();
        let (leaver, communicator) = (state.leaver.take(), state.communicator.take());
        drop(state);
        leaver.inspect(|leave| leave());
        communicator
    }

    /// Reserves the next place in the order of tasks.
    pub fn take_ticket(self: &Arc<Self>) -> Ticket {
        let mut state = self.state();
        state.started += 1;
        Ticket { comm: self.clone(), earlier: state.started - 1, is_vital: true }
    }

    /// Runs a task, which is work that waits for other ranks, after the earlier tasks. In a group, or for a
    /// communicator that does not block, the task gets a thread of its own.
    pub fn start(
        self: &Arc<Self>,
        work: impl FnOnce(&Ticket) -> Result<()> + Send + 'static,
    ) -> Result<Code> {
        self.run(self.take_ticket(), work)
    }

    /// Like [`Self::start`], for a task whose error does not fail the communicator. One that does not block fails all the
    /// same, since it has no other way to show the error.
    pub fn attempt(
        self: &Arc<Self>,
        work: impl FnOnce(&Ticket) -> Result<()> + Send + 'static,
    ) -> Result<Code> {
        let mut ticket = self.take_ticket();
        ticket.is_vital = !self.is_blocking;
        self.run(ticket, work)
    }

    fn run(&self, ticket: Ticket, work: impl FnOnce(&Ticket) -> Result<()> + Send + 'static) -> Result<Code> {
        let task = move || ticket.serve(work);
        if self.is_blocking && !group::is_open() {
            return task().map(Code::from);
        }
        let thread = std::thread::Builder::new().name("weftline-nccl".into()).spawn(task);
        let thread = thread.map_err(|cause| Error::system("starting a thread", cause))?;
        Ok(group::track_task(self.is_blocking.then_some(thread)))
    }
}

fn rank_and_size_of(communicator: &Communicator) -> [c_int; 2] {
    [communicator.rank().0 as c_int, communicator.size() as c_int]
}

impl State {
    /// Whether the program already knows that it cannot trust the communicator's results.
    pub fn is_known_to_have_failed(&self) -> bool {
        self.has_shown_failure || self.is_revoked || self.failure.is_some()
    }

    /// The communicator, even if a task has failed.
    fn survivor(&self) -> Result<Arc<Communicator>> {
        self.communicator.clone().map_or_else(|| self.communicator(), Ok)
    }

    fn communicator(&self) -> Result<Arc<Communicator>> {
        self.failure.clone().map_or(Ok(()), Err)?;
        self.communicator.clone().ok_or_else(|| Error::invalid("the communicator has been finalised"))
    }
}

/// A task's place in a communicator's order of tasks. Dropping the ticket marks the task as ended.
pub struct Ticket {
    pub comm: Arc<Comm>,
    earlier: u64,
    /// Whether the task's error becomes the communicator's failure.
    is_vital: bool,
}

impl Ticket {
    /// Runs the task once the earlier ones have ended.
    pub fn serve(self, work: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        drop(self.comm.state_after(self.earlier));
        let outcome = catch_unwind(AssertUnwindSafe(|| work(&self)))
            .unwrap_or_else(|_| Err(Error::new(ErrorKind::System, "a bug in Weftline: it panicked")));
        if let (Err(error), true) = (&outcome, self.is_vital) {
            self.comm.state().failure.get_or_insert_with(|| error.clone());
        }
        outcome
    }

    pub fn communicator(&self) -> Result<Arc<Communicator>> {
        self.comm.state().survivor()
    }

    pub fn take_communicator(&self) -> Option<Arc<Communicator>> {
        self.comm.state().communicator.take()
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.comm.state().ended += 1;
        self.comm.changed.notify_all();
    }
}
