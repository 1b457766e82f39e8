//! Runs each rank until it blocks, and all of them until none can go on.

use std::rc::Rc;

use rustc_hash::FxHashMap;
use weftline_hal_core::exec::Cut;
use weftline_hal_core::exec::channel::Role;
use weftline_hal_core::plan::{Action, Flag, StepKinds, Turn};
use weftline_hal_core::{Collective, LocalRank, Rank};

use super::case::{Case, Task};
use super::clock::{Clock, Event};
use super::memory::{Buffers, ChannelHalf, Slots};
use super::network::Network;
use super::rows::Inbox;
use super::{Defect, Environment, Flaw, ranks_in_words};

/// Whether a step ran, or must be tried again later.
pub(super) type Progress = Result<bool, Flaw>;

/// Each count to which a flag was raised, with the clock of its raiser.
type Raises = Vec<(i64, Rc<Clock>)>;

/// How far a rank has come.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Cursor {
    pub call: usize,
    piece: u32,
    /// The number of pieces that have ended.
    pub sequence: usize,
    pub running: bool,
    /// Whether this piece has seen all its peers' headers.
    has_headers: bool,
    round: u32,
    step: usize,
}

pub(super) struct State {
    pub at: Cursor,
    pub clock: Clock,
    /// The clock at the start of each piece, which its header carries.
    pub headers: Vec<Rc<Clock>>,
    /// The flags that peers have raised here, by sequence number, raiser and index.
    flags: FxHashMap<(usize, LocalRank, u8), Raises>,
    pub halves: [ChannelHalf; 2],
    pub buffers: Buffers,
    /// Peers' uses of the buffers.
    pub visits: Clock,
    /// For each peer, this rank's last read of its buffers that the peer has not yet confirmed by a later flag.
    pub unconfirmed: FxHashMap<LocalRank, Event>,
    pub staging: Slots,
    pub unsettled: usize,
    pub inbox: Inbox,
}

/// One step's view of its call.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub me: Rank,
    pub task: &'a Task,
    pub cut: Cut,
    pub chunk: u32,
}

pub(super) struct Machine<'a> {
    pub environment: Environment<'a>,
    pub cases: &'a [Case],
    pub states: Vec<State>,
    pub network: Network,
    /// How each chunk of a reduction was computed, by call and offset.
    pub recipes: FxHashMap<(usize, usize), u64>,
    pub multicast_loads: u64,
    pub roundings: u32,
}

impl<'a> Machine<'a> {
    pub fn new(environment: Environment<'a>, cases: &'a [Case]) -> Self {
        let state = |rank| {
            let local_ranks = environment.topology.domain_of(rank).ranks().len();
            State {
                at: Cursor::default(),
                clock: Clock::new(local_ranks),
                headers: Vec::new(),
                flags: FxHashMap::default(),
                halves: [ChannelHalf::new(local_ranks), ChannelHalf::new(local_ranks)],
                buffers: Buffers::default(),
                visits: Clock::new(local_ranks),
                unconfirmed: FxHashMap::default(),
                staging: Slots::default(),
                unsettled: 0,
                inbox: Inbox::new(local_ranks),
            }
        };
        let states = environment.topology.ranks().map(state).collect();
        let (network, recipes) = Default::default();
        Self { environment, cases, states, network, recipes, multicast_loads: 0, roundings: 0 }
    }

    pub fn run(mut self) -> Result<u32, Flaw> {
        let mut blocked: Vec<_> = self.environment.topology.ranks().collect();
        loop {
            let mut moved = false;
            for &rank in &blocked {
                let before = self.states[rank.index()].at;
                while self.advance(rank).map_err(|flaw| self.locate(flaw, rank))? {}
                moved |= self.states[rank.index()].at != before;
            }
            blocked.retain(|&rank| self.task(rank).is_some());
            match blocked.first() {
                None => return Ok(self.roundings),
                Some(&first) if !moved => {
                    let detail = format!("ranks {} wait for ever", ranks_in_words(blocked.iter().copied()));
                    return Err(self.locate(Defect::Deadlock.because(detail), first));
                }
                // Data flows both ways along the ranks, so the sweeps do too.
                Some(_) => blocked.reverse(),
            }
        }
    }

    /// What `rank` is working on, unless it is done.
    pub fn task(&self, rank: Rank) -> Option<&'a Task> {
        self.cases.get(self.states[rank.index()].at.call)?.tasks[rank.index()].as_ref()
    }

    /// The call that `rank` is in.
    pub fn case(&self, rank: Rank) -> &'a Case {
        &self.cases[self.states[rank.index()].at.call]
    }

    /// The rank that is `local_rank` to `me`.
    pub fn local_rank(&self, me: Rank, local_rank: LocalRank) -> Result<Rank, Flaw> {
        let rank = self.environment.topology.domain_of(me).ranks().get(local_rank.index()).copied();
        let in_call = rank.filter(|rank| self.cases[0].tasks[rank.index()].is_some());
        in_call.ok_or_else(|| {
            Defect::Malformed.because(format!("local rank {} is not in the call", local_rank.0))
        })
    }

    fn locate(&self, flaw: Flaw, rank: Rank) -> Flaw {
        let Cursor { call, piece, round, step, .. } = self.states[rank.index()].at;
        Flaw { place: format!("on {rank} (call {call}, piece {piece}, round {round}, step {step})"), ..flaw }
    }

    fn advance(&mut self, me: Rank) -> Progress {
        let Some(task) = self.task(me) else { return Ok(false) };
        let at = self.states[me.index()].at;
        if !at.running {
            return self.start(me, task);
        }
        let lanes = task.route.plan.lanes();
        let lane = &lanes[at.piece as usize % lanes.len()];
        let cut = Cut::new(task.parts.longest(), task.route.chunk, at.piece, task.pieces);
        if at.round == 0 && at.step == 0 {
            Defect::Malformed.when(lane.greatest_lag() >= 1 << 16, "a lag is too great")?;
            let is_declared = self.environment.steps.contains(task.route.plan.needs());
            Defect::Malformed.when(!is_declared, "it has a kind of step that the backends do not run")?;
            if task.route.plan.needs().contains(StepKinds::DIRECT) && !self.await_headers(me, task)? {
                return Ok(false);
            }
        }
        if at.round >= cut.chunks() + lane.greatest_lag() {
            return self.end(me, task);
        }
        for (index, step) in lane.steps().iter().enumerate().skip(at.step) {
            let Some(chunk) = step.chunk(at.round, cut.chunks()) else { continue };
            self.states[me.index()].at.step = index;
            let context = Context { me, task, cut, chunk };
            let ran = match &step.action {
                Action::Move(transfers) => self.run_move(context, None, transfers)?,
                Action::Normalize(norm, transfers) => self.run_move(context, Some(*norm), transfers)?,
                Action::Route(routing) if routing.receives() && !self.await_headers(me, task)? => false,
                Action::Route(routing) => self.route(me, *routing).map(|()| true)?,
                Action::Signal(turn, flags) => self.signal(context, *turn, flags)?,
                Action::Wait(turn, flags) => self.wait(context, *turn, flags)?,
                Action::Post(messages) => self.await_headers(me, task)? && self.post(context, messages)?,
                Action::Settle(messages) => self.settle(context, messages)?,
                Action::Notify | Action::Await(_) => {
                    return Err(Defect::Malformed.because("a collective has no use for counters"));
                }
                other => unreachable!("no algorithm writes {other:?}"),
            };
            if !ran {
                return Ok(false);
            }
        }
        let at = &mut self.states[me.index()].at;
        (at.round, at.step) = (at.round + 1, 0);
        Ok(true)
    }

    fn start(&mut self, me: Rank, task: &Task) -> Progress {
        let at = self.states[me.index()].at;
        if let (Role::Sender(peer), Some(previous)) = (task.role, at.sequence.checked_sub(1)) {
            let header = self.states[self.local_rank(me, peer)?.index()].headers.get(previous).cloned();
            let Some(header) = header else { return Ok(false) };
            self.states[me.index()].clock.join(&header);
        }
        let (topology, case) = (self.environment.topology, &self.cases[at.call]);
        let chunk = task.route.chunk.bytes(case.data_type).0;
        let moves_words = task.route.plan.needs().intersects(StepKinds::PACKETS | StepKinds::MULTICAST);
        let unit = case.row.filter(|_| !moves_words).map_or(16, |_| case.data_type.size().0);
        let is_valid = chunk.is_multiple_of(unit) && (unit..=16 << 20).contains(&chunk);
        Defect::Malformed.when(!is_valid, "the chunk has a bad size")?;
        let state = &mut self.states[me.index()];
        if case.collective == Collective::Barrier {
            state.clock.enter_barrier(me, topology.size());
        }
        state.clock.see(state.clock.next(topology.local_rank(me), 1));
        state.headers.push(Rc::new(state.clock.clone()));
        state.at.running = true;
        Ok(true)
    }

    /// Waits for the headers of this piece.
    fn await_headers(&mut self, me: Rank, task: &Task) -> Progress {
        let at = self.states[me.index()].at;
        if at.has_headers {
            return Ok(true);
        }
        let peers = match task.role {
            Role::Collective => self.environment.topology.domain_of(me).ranks().to_vec(),
            Role::Receiver(peer) => vec![self.local_rank(me, peer)?],
            Role::Sender(_) | Role::Alone => Vec::new(),
        };
        let headers = peers.iter().map(|peer| self.states[peer.index()].headers.get(at.sequence).cloned());
        let Some(headers) = headers.collect::<Option<Vec<_>>>() else { return Ok(false) };
        let state = &mut self.states[me.index()];
        headers.iter().for_each(|header| state.clock.join(header));
        state.at.has_headers = true;
        Ok(true)
    }

    fn end(&mut self, me: Rank, task: &Task) -> Progress {
        if !self.await_headers(me, task)? {
            return Ok(false);
        }
        let state = &mut self.states[me.index()];
        let at = state.at;
        Defect::Malformed.when(state.unsettled > 0, "the piece ends with messages that are not settled")?;
        Defect::Race
            .when(!state.clock.covers(&state.visits), "the piece ends while a peer may use its buffers")?;
        let is_unsure =
            !state.unconfirmed.is_empty() && !self.environment.steps.contains(StepKinds::PEER_WRITES);
        Defect::Race.when(
            is_unsure,
            "the piece ends with data of a peer that may have failed and reused its buffers",
        )?;
        if self.cases[at.call].collective == Collective::Barrier {
            let early = state.clock.leave_barrier() < self.environment.topology.size();
            Defect::Wrong.when(early, "it can leave the barrier before all ranks have entered")?;
        }
        state.staging = Slots::default();
        state.flags.retain(|&(sequence, ..), _| sequence > at.sequence);
        let mut next =
            Cursor { call: at.call, piece: at.piece + 1, sequence: at.sequence + 1, ..Cursor::default() };
        if next.piece == task.pieces {
            self.check_output(me, task)?;
            (next.call, next.piece) = (at.call + 1, 0);
        }
        self.states[me.index()].at = next;
        Ok(true)
    }

    fn signal(&mut self, context: Context<'_>, turn: Turn, flags: &[Flag]) -> Progress {
        let (me, count) = (context.me, turn.at(context.chunk));
        Defect::Malformed.when(!(0..1 << 31).contains(&count), "a signal's count is out of range")?;
        let state = &self.states[me.index()];
        let (sequence, clock) = (state.at.sequence, Rc::new(state.clock.clone()));
        for flag in flags.iter().filter(|flag| !context.skips(flag.guard)) {
            Defect::Malformed.when(flag.index >= Flag::PER_PAIR, "there is no such flag")?;
            let (peer, key) = (
                self.local_rank(me, flag.peer)?,
                (sequence, self.environment.topology.local_rank(me), flag.index),
            );
            let raises = self.states[peer.index()].flags.entry(key).or_default();
            Defect::Malformed
                .when(raises.last().is_some_and(|last| last.0 > count), "a flag's count falls")?;
            raises.push((count, Rc::clone(&clock)));
        }
        Ok(true)
    }

    fn wait(&mut self, context: Context<'_>, turn: Turn, flags: &[Flag]) -> Progress {
        let count = turn.at(context.chunk);
        let State { flags: raised, clock, at, unconfirmed, .. } = &mut self.states[context.me.index()];
        let earliest = |flag: &Flag| {
            let raises = raised.get(&(at.sequence, flag.peer, flag.index))?;
            raises.get(raises.partition_point(|raise| raise.0 < count))
        };
        let awaited = flags.iter().filter(|flag| count >= 0 && !context.skips(flag.guard));
        let Some(raises) = awaited.clone().map(earliest).collect::<Option<Vec<_>>>() else {
            return Ok(false);
        };
        for (flag, (_, seen)) in awaited.zip(raises) {
            clock.join(seen);
            if unconfirmed.get(&flag.peer).is_some_and(|&read| seen.has_seen(read)) {
                unconfirmed.remove(&flag.peer);
            }
        }
        Ok(true)
    }
}
