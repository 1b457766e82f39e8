//! A worker: runs its pieces one after another, and can stop and resume at any wait.

use std::time::Duration;

use weftline_hal_core::LocalRank;
use weftline_hal_core::exec::status::{Cause, Stall, Status};
use weftline_hal_core::exec::{Call, Cut, Route, Work};
use weftline_hal_core::plan::{Action, Routing, StepKinds};
use weftline_hal_support::clock::Moment;

use super::doorbell::Bells;
use super::idle::Idle;
use super::loans::{Homes, Loans};
use super::moves::{Chunk, Operands};
use super::piece::{Flow, Piece, Stop};
use super::{HostSession, combine, counts, dispatch};

/// Parts longer than this take long enough to move that sleeping peers are rung first.
const LONG_MOVE: usize = 1024;
/// The network proxy knows whom a message is waiting for, so it gets this long to report the timeout first.
const PROXY_GRACE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Opening,
    SendingHeaders,
    Choosing,
    Running,
    Closing,
}

/// How far a piece has come.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Progress {
    phase: Phase,
    sequence: u64,
    has_headers: bool,
    direct: bool,
    round: u32,
    step: usize,
    transfer: usize,
}

/// Where in its lane a piece goes on.
#[derive(Clone, Copy)]
pub(super) struct Resume {
    pub round: u32,
    pub step: usize,
    pub transfer: usize,
}

impl Resume {
    pub const AFTER_THE_LANE: Self = Self { round: u32::MAX, step: 0, transfer: 0 };
}

/// A wait that has grown long.
#[derive(Clone, Copy)]
struct LongWait {
    since: Moment,
    /// The local rank that was gone at the last look.
    suspect: Option<LocalRank>,
}

#[derive(Default)]
pub(super) struct Worker {
    pub batch: usize,
    number: u32,
    /// The index of the current work in the batch.
    work: usize,
    /// How many of this work's pieces the worker has finished.
    finished: usize,
    progress: Progress,
    /// Those of the current piece.
    loans: Loans,
    stop: Option<Stop>,
    long_wait: Option<LongWait>,
}

impl Worker {
    #[inline]
    pub fn new(batch: usize, number: u32) -> Self {
        Self { batch, number, ..Self::default() }
    }

    /// Makes the worker go on with a first piece whose header is out.
    pub fn resume(&mut self, sequence: u64, Resume { round, step, transfer }: Resume) {
        self.progress =
            Progress { phase: Phase::Running, sequence, round, step, transfer, ..Progress::default() };
    }

    /// Whether the last [`Self::advance`] left nothing to do.
    #[inline]
    pub fn is_done(&self) -> bool {
        self.stop.is_none()
    }

    pub fn awaits_network(&self) -> bool {
        self.stop == Some(Stop::AwaitsNetwork)
    }

    /// Runs until the worker must wait or is done, and says whether it got any further. If it did not
    /// and the wait has grown long, it looks for a reason to give up.
    ///
    /// # Safety
    /// The work in `list` must be fit for `Executor::launch` on `session`, and the same in every call.
    #[inline]
    pub unsafe fn advance(
        &mut self,
        session: &HostSession,
        list: &[Work],
        operands: &mut Operands,
        idle: &Idle<'_>,
    ) -> bool {
        let (binding, status) = (&session.binding, session.status());
        let mut bells = Bells::default();
        let mut progressed = false;
        self.stop = None;
        while let Some(work) = list.get(self.work) {
            let Some((number, channel)) = work.pieces_of(self.number).nth(self.finished) else {
                (self.work, self.finished) = (self.work + 1, 0);
                continue;
            };
            if status.is_stopped() {
                break;
            }
            let before = self.progress;
            let mut piece = Piece::new(binding, work, self.number, channel, idle.spins_in_place());
            piece.sequence = before.sequence;
            if before.phase == Phase::Opening {
                self.loans = Loans::of(binding, work, number);
            }
            let outcome = self.progress.run(&mut piece, number, &self.loans, operands, &mut bells);
            if outcome.is_ok() || self.progress != before {
                (progressed, self.long_wait) = (true, None);
            }
            let Err(mut stop) = outcome else {
                (self.finished, self.progress) = (self.finished + 1, Progress::default());
                continue;
            };
            if idle.is_long()
                && let Err(failure) = self.inspect(&piece, status, stop)
            {
                stop = failure;
            }
            match stop {
                Stop::Failed(cause, peer, theirs) => status.report(&piece.fault(cause, peer, theirs)),
                waiting => self.stop = Some(waiting),
            }
            break;
        }
        bells.ring(binding);
        progressed
    }

    #[cold]
    fn inspect(&mut self, piece: &Piece<'_>, status: &Status, stop: Stop) -> Flow {
        let awaited = match stop {
            Stop::Awaits(local_rank) => Some(local_rank),
            Stop::AwaitsNetwork => None,
            Stop::Failed(..) => return Err(stop),
        };
        // A local rank that has not even started is the cause, whoever this wait is for.
        let (mut absent, mut lost) = (None, awaited.filter(|&local_rank| status.is_gone(local_rank)));
        for peer in piece.peers() {
            if let Some(header) = piece.header(peer) {
                piece.compare(peer, &header)?;
            } else {
                absent = absent.or(Some(peer));
                lost = status.is_gone(peer).then_some(peer).or(lost);
            }
        }
        let now = Moment::now();
        let long_wait = self.long_wait.get_or_insert(LongWait { since: now, suspect: None });
        // A peer's last writes come before it is marked as gone, so it is lost only if they are still missing at the next look.
        if std::mem::replace(&mut long_wait.suspect, lost) == lost && lost.is_some() {
            return Err(Stop::Failed(Cause::PeerGone, lost, [0; 3]));
        }
        let (blamed, waited) = (absent.or(awaited), now - long_wait.since);
        let Call { patient, timeout, signature, .. } = piece.work.call;
        if waited > Stall::AFTER {
            let [kinds, count, _] = signature.to_words();
            status.note_stall(&Stall { peer: blamed, waited, patient, ours: [kinds, count] });
        }
        if patient {
            return Ok(());
        }
        for counter in
            blamed.map(|peer| &status.waited_for[peer.index()]).into_iter().chain([&status.waiting])
        {
            counter.count(long_wait.since.reading(), now.reading());
        }
        let grace = if blamed.is_none() { PROXY_GRACE } else { Duration::ZERO };
        if waited > timeout.unwrap_or(piece.binding.timeout.saturating_add(grace)) {
            return Err(Stop::Failed(
                Cause::Timeout,
                blamed,
                [timeout.map_or(0, |own| own.as_nanos() as u64), 0, 0],
            ));
        }
        Ok(())
    }
}

impl Progress {
    #[inline]
    fn run(
        &mut self,
        piece: &mut Piece<'_>,
        number: u32,
        loans: &Loans,
        operands: &mut Operands,
        bells: &mut Bells,
    ) -> Flow {
        if self.phase == Phase::Opening {
            piece.open();
            (self.sequence, self.phase) = (piece.sequence, Phase::SendingHeaders);
        }
        if self.phase == Phase::SendingHeaders {
            piece.await_free_half()?;
            piece.send_headers(piece.outboxes(), bells);
            self.phase = Phase::Choosing;
        }
        if self.phase == Phase::Choosing {
            if piece.work.direct.is_some() {
                (self.direct, self.has_headers) = (piece.await_headers(piece.inboxes())?, true);
            }
            self.phase = Phase::Running;
        }
        if self.phase == Phase::Running {
            let route = piece.work.direct.as_ref().filter(|_| self.direct).unwrap_or(&piece.work.staged);
            piece.through_gate(|| self.run_lane(piece, route, number, loans, operands, bells))?;
            self.phase = Phase::Closing;
        }
        self.await_headers(piece)
    }

    #[inline]
    fn await_headers(&mut self, piece: &Piece<'_>) -> Flow {
        if !self.has_headers {
            piece.await_headers(piece.inboxes())?;
            self.has_headers = true;
        }
        Ok(())
    }

    #[inline]
    fn run_lane(
        &mut self,
        piece: &Piece<'_>,
        route: &Route,
        number: u32,
        loans: &Loans,
        operands: &mut Operands,
        bells: &mut Bells,
    ) -> Flow {
        let lanes = route.plan.lanes();
        let lane = lanes.get(number as usize).unwrap_or_else(|| &lanes[number as usize % lanes.len()]);
        let longest = piece.work.call.parts.longest();
        let cut = Cut::new(longest, route.chunk, number, piece.work.pieces);
        while self.round < cut.chunks() + lane.greatest_lag() {
            while let Some(step) = lane.steps().get(self.step) {
                if let Some(number) = step.chunk(self.round, cut.chunks()) {
                    if longest.0 > LONG_MOVE {
                        bells.ring(piece.binding);
                    }
                    self.run_step(
                        piece,
                        &step.action,
                        Chunk { cut, number },
                        loans.at(self.step),
                        operands,
                        bells,
                    )?;
                }
                (self.step, self.transfer) = (self.step + 1, 0);
            }
            (self.round, self.step) = (self.round + 1, 0);
        }
        Ok(())
    }

    #[inline]
    fn run_step(
        &mut self,
        piece: &Piece<'_>,
        action: &Action,
        chunk: Chunk,
        homes: Homes<'_>,
        operands: &mut Operands,
        bells: &mut Bells,
    ) -> Flow {
        match action {
            Action::Move(transfers) => {
                while let Some(transfer) = transfers.get(self.transfer) {
                    piece.transfer(transfer, chunk, homes, operands, bells)?;
                    self.transfer += 1;
                }
            }
            // A peer takes the flag as proof that it has read the buffers that this rank still uses. The buffers can be
            // moved to other pages once the communicator has failed, so the worker goes back to look for a failure.
            Action::Signal(..) if self.may_lend(piece) && piece.is_stopped() => {
                return Err(Stop::Awaits(piece.binding.me));
            }
            Action::Signal(turn, flags) => piece.signal(*turn, flags, chunk, bells),
            Action::Wait(turn, flags) => piece.wait(*turn, flags, chunk)?,
            Action::Post(messages) => {
                self.await_headers(piece)?;
                piece.post(messages, chunk, homes);
            }
            Action::Settle(messages) => piece.settle(messages, chunk)?,
            Action::Notify => piece.notify(bells),
            Action::Await(writer) => piece.await_count(*writer)?,
            Action::Normalize(norm, transfers) => {
                transfers.iter().for_each(|each| piece.normalize(*norm, each, chunk, &mut operands.floats));
            }
            Action::Route(routing) => self.route(piece, *routing, operands)?,
            _ => unreachable!("the limits declare no such step as {action:?}"),
        }
        Ok(())
    }

    /// Whether peers may be reading this rank's own buffers.
    #[inline]
    fn may_lend(&self, piece: &Piece<'_>) -> bool {
        self.direct || piece.work.staged.plan.needs().contains(StepKinds::EXPERTS)
    }

    /// One thread runs a work's pieces in turn, so the first does the whole step.
    #[cold]
    fn route(&mut self, piece: &Piece<'_>, routing: Routing, operands: &mut Operands) -> Flow {
        if routing.receives() {
            self.await_headers(piece)?;
        }
        let (call, Operands { floats, tallies, .. }) = (&piece.work.call, operands);
        // SAFETY: whoever made the piece vouches for its work, and a receiving step has the local ranks' headers.
        let outcome = unsafe {
            match routing {
                _ if piece.channel != piece.work.channels.first => Ok(()),
                Routing::ListParts => counts::list_parts(call),
                // The send has all tokens in one piece, so it needs no tallies.
                Routing::CountTokens => Ok(()),
                Routing::SendTokens => dispatch::send_tokens(call, floats, tallies),
                Routing::ReceiveTokens => dispatch::receive_tokens(call),
                Routing::SendRows => combine::send_rows(call),
                Routing::ReceiveRows => combine::receive_rows(call, floats),
                _ => unreachable!("the limits declare no such step as {routing:?}"),
            }
        };
        outcome
            .map_err(|(what, first, second)| Stop::Failed(Cause::BadData, None, [what as u64, first, second]))
    }
}
