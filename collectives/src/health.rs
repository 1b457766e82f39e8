//! A communicator's health: its first failure, the status block that stops its work, and which peers are gone.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use weftline_hal_core::exec::Session;
use weftline_hal_core::exec::handle::{HostWords, KernelCall};
use weftline_hal_core::exec::status::{Cause, Fault, Stall, Status};
use weftline_hal_core::links::LinkKind;
use weftline_hal_core::memory::Staging;
use weftline_hal_core::topology::Topology;
use weftline_hal_core::{Address, Bytes, Collective, Error, LocalRank, Rank, Result, Signature};
use weftline_hal_support::clock::Moment;

use crate::bootstrap::{Bootstrap, FOR_EVER, Fate, warning_time};
use crate::config::Config;
use crate::diagnosis;
use crate::job_status::{Progress, RankState, RankStatus};
use crate::messages::Notice;
use crate::night_watch::{NightWatch, Watched};
use crate::recorder::{FlightRecorder, Report};
use crate::stalls::{Finding, StallTracer, Wait};
use crate::suspenders::Suspenders;
use crate::sync::lock;
use crate::waits::Waits;

/// The host of a rank that has been awaited for this long is probed, since the tree may have no link to it.
const DOUBT_AFTER: Duration = Duration::from_secs(1);

/// A wait that goes on for this long after its peer has begun to suspend will never end.
const SUSPENDER_GRACE: Duration = Duration::from_secs(1);

/// How and when a rank went.
#[derive(Clone, Copy)]
pub(crate) struct Departure {
    pub fate: Fate,
    pub noticed: Moment,
}

/// How often a device's session lets go of what its finished work was using.
const REAP_EVERY: Duration = Duration::from_millis(50);

/// Makes the calls into drivers that would otherwise fall to the bootstrap thread. A driver can hold a call up for as
/// long as some kernel runs, and that kernel may be waiting for news which only that thread brings.
static DEVICE_WATCH: NightWatch = NightWatch::new("weftline-reap");

struct Attachment {
    session: Arc<dyn Session>,
    /// Absent on a blocking backend, whose session has nothing to reap and never waits to alert.
    watched: Option<Watched>,
}

/// Shared by all of a communicator's threads. Holding it keeps the rank in the job.
pub(crate) struct Health {
    rank: Rank,
    /// Carries a failure to the other ranks.
    pub bootstrap: Arc<Bootstrap>,
    /// The longest wait in a call.
    pub call_timeout: Duration,
    pub status_memory: Arc<dyn Staging>,
    /// The start of `status_memory`, kept so that a call reads the status block without a virtual call.
    status: Address,
    /// When the clock for users' kernels read 0.
    started: Moment,
    /// The last calls, which a failure's report shows.
    pub recorder: FlightRecorder,
    pub stalls: Arc<StallTracer>,
    pub waits: Waits,
    pub suspenders: Suspenders,
    is_suspended: AtomicBool,
    /// Whether the arena is there for an alert to write to. The lock is held during an alert.
    may_alert: Arc<Mutex<bool>>,
    trace_folder: Option<PathBuf>,
    /// The session that a failure wakes. It is present from the end of set-up until the communicator is dropped.
    session: Mutex<Option<Attachment>>,
    /// Translates between ranks and the status block's local ranks, once set-up has settled the domains.
    topology: OnceLock<Arc<Topology>>,
    departures: Mutex<HashMap<Rank, Departure>>,
    /// The first rank that is known to have been killed.
    killed: OnceLock<Rank>,
    has_left: AtomicBool,
    failure: Arc<OnceLock<Error>>,
}

impl Health {
    pub fn new(bootstrap: Arc<Bootstrap>, config: &Config) -> Result<Self> {
        let (rank, timeout) = (bootstrap.rank(), bootstrap.timeout());
        let status_memory = config.device.memory().staging(Bytes(size_of::<HostWords>()));
        let status_memory = status_memory
            .map_err(|error| error.on_rank(rank))
            .inspect_err(|error| bootstrap.fail(error.clone()))?;
        Ok(Self {
            rank,
            call_timeout: if config.patient { FOR_EVER } else { timeout },
            status: Address::of(status_memory.host().as_ptr()),
            status_memory: status_memory.into(),
            started: Moment::now(),
            recorder: FlightRecorder::new(),
            stalls: Arc::new(StallTracer::new(bootstrap.directory().clone(), timeout, config.patient)),
            waits: Waits::new(),
            suspenders: Suspenders::default(),
            is_suspended: false.into(),
            may_alert: Arc::new(Mutex::new(true)),
            bootstrap,
            trace_folder: config.trace_folder.clone(),
            session: Mutex::default(),
            topology: OnceLock::new(),
            departures: Mutex::default(),
            killed: OnceLock::new(),
            has_left: false.into(),
            failure: Arc::default(),
        })
    }

    #[inline]
    pub fn status(&self) -> &Status {
        // SAFETY: `status_memory` starts with the status block and lives as long as `self`, and every field is atomic.
        unsafe { &*self.status.pointer() }
    }

    pub fn topology(&self) -> Option<&Topology> {
        self.topology.get().map(Arc::as_ref)
    }

    pub fn set_topology(&self, topology: Arc<Topology>) {
        self.topology.get_or_init(|| topology);
        lock(&self.departures).keys().for_each(|&rank| self.mark_gone(rank));
    }

    pub fn departure(&self, rank: Rank) -> Option<Departure> {
        lock(&self.departures).get(&rank).copied()
    }

    pub fn note_departure(&self, rank: Rank, fate: Fate) {
        let departure =
            *lock(&self.departures).entry(rank).or_insert(Departure { fate, noticed: Moment::now() });
        match departure.fate {
            // Nobody can know what such a rank has done or will do, so the communicator fails even if it is idle.
            Fate::Silent => _ = self.fail(diagnosis::lost_while_idle(&self.bootstrap, rank, fate)),
            Fate::Killed => _ = self.killed.set(rank),
            _ => {}
        }
        self.mark_gone(rank);
    }

    pub fn departures(&self) -> Vec<(Rank, Departure)> {
        lock(&self.departures).iter().map(|(&rank, &departure)| (rank, departure)).collect()
    }

    /// Fails the communicator if a rank has been killed, although no call may have needed it.
    #[inline]
    pub fn count_the_killed(&self) {
        if let Some(&rank) = self.killed.get().filter(|_| self.check().is_ok()) {
            self.fail(diagnosis::lost_while_idle(&self.bootstrap, rank, Fate::Killed));
        }
    }

    /// The communicator's first failure, if it has had one. This reads host memory only, and never waits for the
    /// device.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.status().is_stopped() { Err(self.failure()) } else { Ok(()) }
    }

    /// The cell that holds the first failure. It outlives `self`, and does not keep the rank in the job.
    pub fn failure_cell(&self) -> Arc<OnceLock<Error>> {
        self.failure.clone()
    }

    /// The periodic check on the bootstrap thread, by which peers hear of a fault even if the program never asks.
    pub fn tick(&self, now: Moment) {
        host_words(&*self.status_memory).set_clock(now - self.started);
        self.stalls.take_heard().map(|error| self.fail(error));
        let mut watched = Duration::ZERO;
        if self.check().is_ok() {
            if let Some(Stall { peer, waited, patient, ours: [kinds, count] }) = self.status().take_stall() {
                watched = self.waits.watch(waited);
                let call = [kinds, count, 0];
                diagnosis::stalled_get(&self.bootstrap, call).map(|error| self.fail(error));
                self.awaited(peer, call)
                    .inspect(|&peer| self.note_wait(Wait { peer, waited: watched, patient }, call));
            }
            for rank in self.stalls.awaited_for(DOUBT_AFTER) {
                self.bootstrap.doubt(rank);
            }
            self.suspenders
                .take_news()
                .inspect(|&meeting| Notice::Suspending(meeting).announce(&self.bootstrap));
        }
        self.status().confirm_wait(watched);
        if self.waits.is_stale(now) {
            self.waits.totals(self.status(), self.local_ranks());
        }
    }

    /// Ends a long wait for `peer` if that rank makes no more calls, because it waits for this one to suspend.
    fn fail_if_suspending(&self, peer: Rank) {
        // The peer's last data may still be on the network.
        let grace = match self.topology().is_some_and(|topology| topology.are_linked(self.rank, peer)) {
            true => SUSPENDER_GRACE,
            false => SUSPENDER_GRACE.max(warning_time(self.bootstrap.timeout())),
        };
        if self.suspenders.waited(peer).is_some_and(|waited| waited > grace) {
            self.fail(diagnosis::peer_suspends(&self.bootstrap, peer));
        }
    }

    /// See [`HostWords::has_stopped_work`].
    pub fn has_stopped_work(&self) -> bool {
        host_words(&*self.status_memory).has_stopped_work()
    }

    #[inline]
    pub fn is_suspended(&self) -> bool {
        self.is_suspended.load(Ordering::Relaxed)
    }

    /// Once this has suspended the communicator, no alert touches the arena. The caller holds the communicator's turn.
    pub fn set_suspended(&self, is_suspended: bool) {
        *lock(&self.may_alert) = !is_suspended;
        self.is_suspended.store(is_suspended, Ordering::Relaxed);
        if self.status().is_stopped() {
            self.with_session(|session| alert(session, &self.may_alert));
        }
    }

    /// Tells the stall tracer of a long wait in the call with the signature `ours`, and ends one that is hopeless.
    pub fn note_wait(&self, wait: Wait, ours: [u64; 3]) {
        let peer = wait.peer;
        // A suspending rank has not waited for the user's own kernels, so one of those may still signal.
        if wait.waited >= DOUBT_AFTER && KernelCall::from_words(ours).is_none() {
            self.fail_if_suspending(peer);
        }
        self.stalls.note(wait, || self.name(ours, Some(peer)));
    }

    #[cold]
    fn failure(&self) -> Error {
        match (self.failure.get(), self.status().fault()) {
            (Some(error), _) => error.clone(),
            (None, Some(fault)) => self.fail(self.diagnose(&fault)),
            // Only a dropped session halts without a reason.
            (None, None) => self.fail(diagnosis::aborted()),
        }
    }

    /// Stops the communicator on every rank, and returns its first failure, which may be an earlier one.
    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        self.stop(error, true)
    }

    /// Stops the communicator on this rank. Other ranks fail only in calls that need this rank.
    pub fn leave(&self) {
        // A thread that finds the communicator stopped by this must also find that it has left.
        self.has_left.store(true, Ordering::Relaxed);
        let failure = self.check().err().unwrap_or_else(|| self.stop(diagnosis::aborted(), false));
        // Even after a failure, peers may be waiting for this rank's device to let go of their buffers.
        self.bootstrap.resign(failure);
    }

    pub fn has_left(&self) -> bool {
        self.has_left.load(Ordering::Relaxed)
    }

    fn stop(&self, error: Error, tells_peers: bool) -> Error {
        let mut is_first = false;
        let failure = self.failure.get_or_init(|| {
            is_first = true;
            // A fault that the executor has written, but nobody has read yet, happened before `error`.
            let error = self.status().fault().map_or(error, |fault| self.diagnose(&fault)).on_rank(self.rank);
            // Peers are told before any caller can see the failure and leave, so that they hear the cause before
            // the goodbye.
            if tells_peers {
                self.bootstrap.fail(error.clone());
                self.file_report(&error);
            }
            error
        });
        self.status().halt();
        if is_first {
            let nudge =
                lock(&self.session).as_ref().and_then(|attached| Some(attached.watched.as_ref()?.nudge()));
            match nudge.filter(|_| self.bootstrap.check_caller().is_err()) {
                Some(nudge) => nudge.send(),
                None => {
                    self.with_session(|session| alert(session, &self.may_alert));
                    host_words(&*self.status_memory).confirm_stop();
                }
            }
        }
        failure.clone()
    }

    pub fn report(&self, failure: Option<Error>) -> Report {
        Report { rank: self.rank, size: self.bootstrap.peers().len(), failure, calls: self.recorder.calls() }
    }

    /// This rank's state and counters.
    pub fn progress(&self) -> Progress {
        let ((waiting, waits), last) =
            (self.waits.totals(self.status(), self.local_ranks()), self.recorder.last());
        let (failure, waiting_for) = (self.check().err(), self.stalls.awaited());
        let state = match &failure {
            _ if self.has_left() => RankState::Left,
            Some(_) => RankState::Failed,
            None if self.topology().is_none() => RankState::Connecting,
            None if self.is_suspended() => RankState::Suspended,
            None if waiting_for.is_empty() => RankState::Running,
            None => RankState::Waiting,
        };
        let (calls, bytes) =
            last.as_ref().map_or((0, 0), |last| (last.number + last.times - 1, last.bytes_so_far()));
        let (last_call, seconds_waiting) = (last.map(|last| last.to_string()), waiting.as_secs_f64());
        let status = RankStatus {
            rank: self.rank,
            state,
            waiting_for,
            last_call,
            calls,
            bytes,
            seconds_waiting,
            ..RankStatus::default()
        };
        Progress {
            status,
            waits,
            failure: failure.filter(|_| state == RankState::Failed).map(|error| error.to_string()),
        }
    }

    fn local_ranks(&self) -> &[Rank] {
        self.topology().map_or(&[], |topology| topology.domain_of(self.rank).ranks())
    }

    fn file_report(&self, failure: &Error) {
        let report = self.report(Some(failure.clone()));
        if self.status().holds() {
            // This is a warning because the program may be blocked on a held stream, and never ask for the status.
            let hold = "its streams wait until it is aborted, revoked, shrunk or destroyed";
            tracing::warn!("a communicator has failed, and {hold}: {report}");
        } else {
            tracing::info!("{report}");
        }
        if let Some(folder) = &self.trace_folder {
            report.save_in(folder, &self.bootstrap.secret());
        }
    }

    /// The error for a fault that the executor has written to the status block.
    fn diagnose(&self, &Fault { cause, peer, ours, theirs, .. }: &Fault) -> Error {
        match (cause, self.awaited(peer, ours)) {
            (Cause::Mismatch, Some(peer)) => self.mismatch(peer, ours, theirs),
            (Cause::PeerGone, Some(peer)) => self.lost(peer, ours),
            (Cause::BadData, _) => match KernelCall::from_words(ours) {
                Some(call) => {
                    Error::invalid(call.flaw(self.bootstrap.peers().len())).during(call.to_string())
                }
                None => diagnosis::bad_data(&self.name(ours, None), theirs, self.bootstrap.peers().len()),
            },
            (Cause::Overlap, _) => diagnosis::overlap(&self.name(ours, None)),
            (Cause::Suspended, _) => diagnosis::replayed_while_suspended(),
            (Cause::Withdrawn, peer) => diagnosis::withdrawn(&self.bootstrap, peer, &self.name(ours, peer)),
            (_, peer) => {
                self.timed_out(peer, ours, Some(Duration::from_nanos(theirs[0])).filter(|own| !own.is_zero()))
            }
        }
    }

    /// Whether this rank's call with the signature `ours` is a send, if that is known.
    fn is_send(&self, ours: [u64; 3], peer: Option<Rank>) -> Option<bool> {
        Signature::from_words(ours)
            .and_then(|ours| self.recorder.was_send((ours.count, ours.data_type), peer))
    }

    fn name(&self, ours: [u64; 3], peer: Option<Rank>) -> String {
        diagnosis::call(ours, self.is_send(ours, peer))
    }

    /// The error for calls with signatures that differ.
    pub fn mismatch(&self, peer: Rank, ours: [u64; 3], theirs: [u64; 3]) -> Error {
        let is_send = self.is_send(ours, Some(peer));
        let theirs = diagnosis::call(theirs, is_send.map(|is_send| !is_send));
        diagnosis::mismatch(&self.bootstrap, peer, &diagnosis::call(ours, is_send), &theirs)
    }

    /// The error of the call with the signature `ours`, which needs `peer` although that rank is gone.
    pub fn lost(&self, peer: Rank, ours: [u64; 3]) -> Error {
        let fate = self.departure(peer).map_or(Fate::Exited, |departure| departure.fate);
        diagnosis::lost(&self.bootstrap, peer, fate, &self.name(ours, Some(peer)))
    }

    /// The error of a call whose wait for `peer` has reached the timeout, or its `own_limit`. It blames the rank that
    /// holds `peer` up, if the stall tracer has found one.
    pub fn timed_out(&self, peer: Option<Rank>, ours: [u64; 3], own_limit: Option<Duration>) -> Error {
        let peer = peer.or_else(|| self.stalls.last_awaited());
        let (name, timeout) = (self.name(ours, peer), self.bootstrap.timeout());
        let (peer, awaited) = match self.stalls.finding(own_limit.unwrap_or(timeout)) {
            Some(Finding { culprit, description, .. }) => (Some(culprit), description),
            None => (peer, peer.map_or_else(|| "the network".into(), |peer| self.bootstrap.describe(peer))),
        };
        let shares_device = peer.zip(self.topology()).is_some_and(|(peer, topology)| {
            peer != self.rank && topology.link(self.rank, peer).kind == LinkKind::SameDevice
        });
        let awaited = if shares_device { format!("{awaited}; {}", diagnosis::CROWDED) } else { awaited };
        diagnosis::overdue(&name, (own_limit, timeout), peer, &awaited)
    }

    /// The rank that a call with the signature `ours` waits for, if the executor or the signature names one.
    fn awaited(&self, local_rank: Option<LocalRank>, ours: [u64; 3]) -> Option<Rank> {
        let of_domain = |(topology, local_rank): (&Topology, LocalRank)| {
            topology.domain_of(self.rank).ranks().get(local_rank.index()).copied()
        };
        // A wait for a window's signal has the peer as its root.
        let signaller = Signature::from_words(ours).filter(|ours| ours.collective == Collective::Signal);
        self.topology().zip(local_rank).and_then(of_domain).or(signaller.map(|ours| ours.root))
    }

    pub fn attach(&self, session: Arc<dyn Session>, is_blocking: bool) -> Result<()> {
        let (tended, may_alert) = (session.clone(), self.may_alert.clone());
        let status_memory = self.status_memory.clone();
        let look = move |is_nudged| {
            if is_nudged {
                alert(&*tended, &may_alert);
                host_words(&*status_memory).confirm_stop();
            } else {
                tended.reap()
            }
            REAP_EVERY
        };
        let watched = (!is_blocking).then(|| DEVICE_WATCH.add(look)).transpose()?;
        *lock(&self.session) = Some(Attachment { session, watched });
        Ok(())
    }

    pub fn detach(&self) {
        let attachment = lock(&self.session).take();
        drop(attachment);
    }

    pub fn with_session<T>(&self, action: impl FnOnce(&dyn Session) -> T) -> Option<T> {
        let session = lock(&self.session).as_ref().map(|attached| attached.session.clone());
        session.as_deref().map(action)
    }

    fn mark_gone(&self, rank: Rank) {
        if let Some(topology) = self.topology().filter(|topology| topology.are_linked(self.rank, rank)) {
            self.status().mark_gone(topology.local_rank(rank));
        }
    }
}

impl Drop for Health {
    fn drop(&mut self) {
        // A window keeps the status block for users' kernels, whose waits nobody watches from now on.
        if !self.bootstrap.is_forked() {
            self.status().halt();
            host_words(&*self.status_memory).confirm_stop();
        }
    }
}

fn host_words(status_memory: &dyn Staging) -> &HostWords {
    // SAFETY: this module passes only the staging that `Health::new` has allocated for these words.
    unsafe { HostWords::within(status_memory) }
}

fn alert(session: &dyn Session, may_alert: &Mutex<bool>) {
    let may_alert = lock(may_alert);
    if *may_alert {
        session.alert();
    }
}
