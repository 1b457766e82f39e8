//! A communicator's open windows, and how they are closed. No put lands in a closed window, whatever state its
//! writer is in.
//!
//! The owner asks each peer of its domain to close the [gates](weftline_hal_core::exec::gate) of that peer's puts.
//! If a peer does not answer, the owner closes the gates itself. A GPU ends a put that it has begun even if its
//! process is stopped. A CPU does not, so as the last resort the owner moves its window to pages that no peer has
//! mapped.

use std::mem::offset_of;
use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use weftline_hal_core::exec::gate::Gate;
use weftline_hal_core::memory::Memory;
use weftline_hal_core::{Address, Bytes, Device, Error, ErrorKind, Rank, Result};
use weftline_hal_support::clock::Moment;
use weftline_hal_support::wait::outlasts;

use super::lazy_order::LazyOrder;
use super::{Registered, WindowState};
use crate::health::Health;
use crate::messages::Query;
use crate::proxy::Targets;
use crate::sync::lock;

/// How long a writer has to answer, before the owner closes the writer's gates itself.
const PATIENCE: Duration = Duration::from_millis(200);
/// How long a CPU of a healthy job may be in the middle of a put, before it is taken for stopped and not just slow.
const HEALTHY_PATIENCE: Duration = Duration::from_secs(3);
/// How long a GPU may run on after its process has been killed.
const KILLED_GPU_RUN_ON: Duration = Duration::from_millis(500);

/// A communicator's open windows.
pub(crate) struct Windows {
    pub(super) health: Arc<Health>,
    device: Arc<dyn Device>,
    /// The same windows, as the network proxy writes to them.
    pub targets: Arc<Targets>,
    states: Mutex<Vec<Weak<WindowState>>>,
    /// Held while windows are being closed, so that a second thread returns no sooner than the first.
    closing: Mutex<()>,
    pub order: LazyOrder,
}

impl Windows {
    pub fn new(health: Arc<Health>, device: Arc<dyn Device>) -> Self {
        let (targets, states, closing, order) = Default::default();
        Self { health, device, targets, states, closing, order }
    }

    pub fn add(&self, state: &Arc<WindowState>) {
        let mut states = lock(&self.states);
        states.retain(|state| state.strong_count() > 0);
        states.push(Arc::downgrade(state));
    }

    pub(super) fn all(&self) -> Vec<Arc<WindowState>> {
        lock(&self.states).iter().filter_map(Weak::upgrade).collect()
    }

    pub fn close_all(&self) {
        self.close(self.all());
    }

    /// [`Health::check`] for the program, which may reuse its windows as soon as it has seen a failure.
    #[inline]
    pub fn check_for_caller(&self) -> Result<()> {
        self.health.check().inspect_err(|_| self.close_all())
    }

    /// Closes a window that the program has dropped, so that the program can reuse its own memory and peers' gets fail.
    ///
    /// The communicator's memory stays open if queued or recorded work refers to it. A wait there would still count a
    /// peer's signal, so the puts before that signal must land.
    pub(super) fn let_go(&self, state: &Arc<WindowState>) {
        let may_run =
            || self.health.with_session(|session| session.is_idle() != Ok(true) || session.may_replay());
        if state.registered.is_callers() || Arc::strong_count(state) == 1 || may_run() != Some(true) {
            self.close(vec![state.clone()]);
        }
    }

    /// Closes windows of this rank. The bootstrap thread must not call this, since it waits for peers.
    fn close(&self, mut states: Vec<Arc<WindowState>>) {
        let (health, me) = (&self.health, self.health.bootstrap.rank());
        let Some(topology) = health.topology().filter(|_| !health.bootstrap.is_forked()) else { return };
        let _closing = lock(&self.closing);
        states.retain(|state| !state.is_closed.load(Ordering::Relaxed));
        states.iter().for_each(|state| *lock(&state.target.is_closed) = true);
        states.iter().flat_map(|state| &state.kernels).for_each(|kernels| kernels.stop());
        for &writer in topology.domain_of(me).ranks() {
            let states = Vec::from_iter(states.iter().filter(|state| state.is_known_to(writer)).cloned());
            if writer != me
                && !states.is_empty()
                && let Err(error) = shut_out(health, self.device.memory(), &states, writer)
            {
                tracing::error!("{}", health.fail(error.during("closing a window").with_peer(writer)));
            }
        }
        states.iter().for_each(|state| state.is_closed.store(true, Ordering::Relaxed));
    }

    /// Closes this rank's gates to an `owner` that is gone, so that gets which are queued or replayed fail.
    pub fn close_gates_of_lost(&self, owner: Rank) -> Result<()> {
        self.all().iter().try_for_each(|state| close_gate(self.device.memory(), state.gate(owner)).map(drop))
    }

    /// Closes the gates of this rank's puts to these windows of `owner`, and says whether no put is still passing one.
    pub fn close_gates(&self, owner: Rank, numbers: &[u64]) -> Result<bool> {
        let mut states = self.all().into_iter().filter(|state| numbers.contains(&state.number));
        states.try_fold(true, |are_idle, state| {
            Ok(close_gate(self.device.memory(), state.gate(owner))? && are_idle)
        })
    }
}

/// Returns once no put of `writer` can reach `states`.
fn shut_out(health: &Health, memory: &dyn Memory, states: &[Arc<WindowState>], writer: Rank) -> Result<()> {
    let (bootstrap, me) = (&health.bootstrap, health.bootstrap.rank());
    let (directory, start) = (bootstrap.directory(), Moment::now());
    let query = Query::CloseGates(states.iter().map(|state| state.number).collect());
    while start.elapsed() < bootstrap.timeout() {
        match query.ask::<bool>(directory, writer, PATIENCE) {
            Ok(true) => return Ok(()),
            Ok(false) => {}
            Err(error) if error.kind() == ErrorKind::PeerLost => {
                // The writer's goodbye may arrive after its sockets have closed. If none comes, the writer was
                // killed, and its GPU may still be writing.
                let is_over = || {
                    health
                        .departure(writer)
                        .is_some_and(|end| end.fate.is_clean() || end.noticed.elapsed() > KILLED_GPU_RUN_ON)
                };
                outlasts(KILLED_GPU_RUN_ON, || !memory.is_host_memory() && !is_over());
                return Ok(());
            }
            Err(_) => {
                let may_sever = memory.is_host_memory()
                    && (health.check().is_err() || start.elapsed() > HEALTHY_PATIENCE);
                let mut is_shut_out = true;
                for (state, gate) in
                    states.iter().filter_map(|state| Some((state, state.gate_of(writer, me)?)))
                {
                    is_shut_out &= close_gate(memory, gate)?
                        || may_sever && sever(health, memory, state, writer).is_ok();
                }
                if is_shut_out {
                    return Ok(());
                }
            }
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    let message = format!(
        "{} has been in the middle of a put for {:?}",
        bootstrap.describe(writer),
        bootstrap.timeout()
    );
    Err(Error::new(ErrorKind::Timeout, message).with_hint("do not use the window's memory again"))
}

/// Closes a gate, and says whether no put is still passing it.
fn close_gate(memory: &dyn Memory, gate: Address) -> Result<bool> {
    let mut inside = [0; 8];
    // SAFETY: the gate lies in a window's counters, which the caller holds and no reference covers.
    unsafe {
        memory.write(gate + Bytes(offset_of!(Gate, closed)), &Gate::CLOSED.to_ne_bytes())?;
        fence(Ordering::SeqCst);
        memory.read(gate + Bytes(offset_of!(Gate, inside)), &mut inside)?;
    }
    fence(Ordering::Acquire);
    Ok(inside == [0; 8])
}

/// Takes the window's pages away from all peers. Any other registration of those pages would go on with the old
/// ones, so its communicator fails first.
fn sever(health: &Health, memory: &dyn Memory, state: &WindowState, writer: Rank) -> Result<()> {
    let end = state.address + state.target.size;
    let page = memory.vmm()?.granularity().0 as u64;
    let pages = Address(state.address.0 / page * page)..Address(end.0.next_multiple_of(page));
    let name = health.bootstrap.describe(writer);
    for other in Registered::communicators_within(pages.clone(), &state.registered) {
        let message = format!(
            "registered memory was taken from all peers, because {name} stopped in the middle of a put to it"
        );
        other.fail(
            Error::new(ErrorKind::Aborted, message).with_hint("allocate new memory, and register that"),
        );
    }
    // SAFETY: these are the window's pages, which its owner keeps allocated until it is closed.
    unsafe { memory.sever(pages.start, Bytes((pages.end.0 - pages.start.0) as usize)) }
}
