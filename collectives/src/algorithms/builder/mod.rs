//! Turns transfers between ranks into the steps of a lane.
//!
//! An algorithm puts each transfer in a numbered *stage*. What one rank writes to a [`Port`] in stage `s`, another
//! reads in stage `s + 1`. The builder picks the memory that the link calls for (scratch, LL slots or network
//! staging), and the [`Protocol`] adds the flags and messages. Every rank passes the stages in the same order and
//! waits only for earlier ones, so no plan can deadlock.

mod pipeline;
mod ports;
mod sequence;

use std::collections::{BTreeMap, BTreeSet};

use weftline_hal_core::plan::{
    Action, Direction, Flag, Lane, Message, Part, Place, Slot, Step, Transfer, Turn,
};
use weftline_hal_core::topology::Topology;
use weftline_hal_core::{Collective, LocalRank, Rank};

pub(crate) use self::ports::{Port, Row, Term};
use super::{FusedParts, Outline, Request};
use crate::topology_facts::TopologyFacts;

/// How chunks pass through the stages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Protocol {
    /// One chunk per piece, with a tag in every 8 bytes instead of flags and fences. Users know it as `packets`.
    #[strum(serialize = "packets")]
    Ll,
    /// One chunk per piece, through scratch. No slot is reused, so readers send nothing back.
    Single,
    /// Each stage works one chunk behind the stage before it.
    Pipeline,
    /// Each chunk passes all stages before the next starts.
    Sequence,
}

impl Protocol {
    /// The number of slots behind one inbox or network pipe.
    pub fn depth(self) -> u32 {
        match self {
            Self::Ll | Self::Single => 1,
            Self::Pipeline | Self::Sequence => 2,
        }
    }
}

/// A local rank at the other end of some scratch that a stage uses.
#[derive(Clone, Copy)]
struct Partner {
    local_rank: LocalRank,
    inbox: u32,
    part: Part,
}

#[derive(Default)]
struct Stage {
    transfers: Vec<Transfer>,
    /// Who wrote what this stage reads.
    writers: Vec<Partner>,
    /// Who reads what this stage writes.
    readers: Vec<Partner>,
    /// What this rank sends in this stage.
    sends: Vec<Message>,
    /// What others send in this stage, for this rank's next.
    receives: Vec<Message>,
}

/// One lane of one rank's plan, being written.
pub(crate) struct Builder<'a> {
    pub facts: &'a TopologyFacts,
    pub topology: &'a Topology,
    pub me: Rank,
    pub request: Request,
    /// The lane's number.
    pub index: u32,
    /// The number of parts.
    pub parts: u32,
    /// Which of the request's calls is being written. An algorithm numbers parts and inboxes as if there were one.
    pub call: u32,
    inboxes_per_call: u32,
    inbox_depth: u32,
    protocol: Protocol,
    duplex: bool,
    period: u32,
    stages: BTreeMap<u32, Stage>,
    network_pipes: u32,
    /// The most network pipes that the outline allows.
    most_network_pipes: u32,
    /// The local ranks whose scratch this rank reduces by multicast, and those that reduce this rank's.
    pooled: [BTreeSet<LocalRank>; 2],
}

impl<'a> Builder<'a> {
    pub fn new(
        facts: &'a TopologyFacts,
        me: Rank,
        request: Request,
        outline: &Outline,
        protocol: Protocol,
        index: u32,
    ) -> Self {
        Self {
            facts,
            topology: &facts.topology,
            me,
            request,
            index,
            parts: outline.parts,
            call: 0,
            inboxes_per_call: outline.inboxes / request.calls,
            inbox_depth: outline.inbox_depth(protocol),
            protocol,
            duplex: outline.duplex,
            period: outline.stages,
            stages: BTreeMap::new(),
            network_pipes: 0,
            most_network_pipes: outline.network_pipes,
            pooled: Default::default(),
        }
    }

    /// Every rank but this one.
    pub fn others(&self) -> impl Iterator<Item = Rank> + use<> {
        let me = self.me;
        self.topology.ranks().filter(move |&rank| rank != me)
    }

    /// Copies `part`, or folds it into a result that is not yet complete.
    pub fn pass(
        &mut self,
        stage: u32,
        part: Part,
        sources: impl IntoIterator<Item: Into<Term>>,
        targets: impl IntoIterator<Item = Port>,
    ) {
        self.transfer(stage, part, sources, targets, false);
    }

    /// Folds the last contributions into `part`.
    pub fn complete(
        &mut self,
        stage: u32,
        part: Part,
        sources: impl IntoIterator<Item: Into<Term>>,
        targets: impl IntoIterator<Item = Port>,
    ) {
        self.transfer(stage, part, sources, targets, true);
    }

    /// [`Self::complete`] if `finishes`, else [`Self::pass`].
    pub fn transfer(
        &mut self,
        stage: u32,
        part: Part,
        sources: impl IntoIterator<Item: Into<Term>>,
        targets: impl IntoIterator<Item = Port>,
        finishes: bool,
    ) {
        let (part, first_inbox) =
            (self.numbering().input(self.call, part), self.call * self.inboxes_per_call);
        let terms: Vec<Term> = sources.into_iter().map(Into::into).collect();
        let sources =
            terms.iter().map(|term| self.source(stage, part, term.port.moved_by(first_inbox))).collect();
        let targets =
            targets.into_iter().map(|port| self.target(stage, part, port.moved_by(first_inbox))).collect();
        let mut transfer = Transfer::new(sources, targets, part, finishes);
        // A copy keeps a mean as it is, and one fold of all inputs divides by their number anyway.
        let needs_weights = if finishes { terms.iter().any(|term| term.ranks > 1) } else { terms.len() > 1 };
        if self.request.keeps_means && needs_weights {
            transfer.weights = terms.iter().map(|term| term.ranks).collect();
        }
        // A barrier is an all-reduce of nothing: it keeps the flags and messages alone.
        if self.request.collective != Collective::Barrier {
            self.stage(stage).transfers.push(transfer);
        }
    }

    pub fn finish(mut self) -> Lane {
        for stage in self.stages.values_mut() {
            // Messages match in the order posted, and this order is the same at both ends.
            stage.sends.sort_by_key(|message| message.extent);
            stage.receives.sort_by_key(|message| message.extent);
        }
        let (mut steps, cross_check) = (Steps::default(), self.cross_check());
        steps.push(0, true, Action::Post(cross_check.clone()));
        match self.protocol {
            Protocol::Pipeline => pipeline::lower(self.stages, &mut steps),
            protocol => {
                let flow = sequence::Flow {
                    period: self.period,
                    depth: self.inbox_depth.min(2),
                    credits: protocol == Protocol::Sequence,
                    guarded: self.request.is_ragged(),
                };
                flow.lower(self.stages, &mut steps);
            }
        }
        let lag = steps.0.iter().map(|step| step.lag).max().unwrap_or(0);
        steps.push(lag, true, Action::Settle(cross_check));
        // A rank that leaves takes its scratch out of the multicast object, even if peers still map it. So the rank
        // stays until the others have read that scratch. In an all-reduce their results already prove that they
        // have.
        if self.request.collective != Collective::AllReduce {
            const HAS_READ: u8 = 2;
            let turn = Turn { period: 0, phase: 0 };
            let flag = |peer| Flag { peer, index: HAS_READ, guard: None };
            let [writers, readers] =
                self.pooled.map(|local_ranks| local_ranks.into_iter().map(flag).collect());
            steps.push(lag, true, Action::Signal(turn, writers));
            steps.push(lag, true, Action::Wait(turn, readers));
        }
        Lane::new(steps.0)
    }

    /// The empty messages from the previous domain and to the next, if this rank is the first of its domain and the
    /// call [needs](Request::needs_cross_check) them. They use the last two network pipes, and a stream of their
    /// own.
    fn cross_check(&self) -> Vec<Message> {
        if !self.request.needs_cross_check(self.facts) || self.topology.local_rank(self.me) != LocalRank(0) {
            return Vec::new();
        }
        let (domains, own) = (self.topology.domains(), self.topology.domain_index(self.me));
        let message = |(direction, ahead, network_pipe): (Direction, usize, u32)| Message {
            direction,
            peer: domains[(own + ahead) % domains.len()].ranks()[0],
            stream: 1,
            slot: Slot {
                base: (self.most_network_pipes - network_pipe) * self.protocol.depth(),
                depth: 1,
                turn: Turn::CHUNK,
            },
            extent: self.numbering().empty(),
            guarded: false,
        };
        [(Direction::Receive, domains.len() - 1, 1), (Direction::Send, 1, 2)].map(message).into()
    }

    fn numbering(&self) -> FusedParts {
        FusedParts { calls: self.request.calls, parts_per_call: self.parts }
    }

    fn stage(&mut self, stage: u32) -> &mut Stage {
        self.stages.entry(stage).or_default()
    }

    /// The slots of `inbox`, for data that is written in stage `sent`.
    fn slot(&self, inbox: u32, sent: u32) -> Slot {
        let depth = self.inbox_depth;
        Slot {
            base: inbox * depth,
            depth: depth as u8,
            turn: Turn { period: 1, phase: (sent % depth) as i32 },
        }
    }

    /// One end of a network pipe, for data that is written in stage `sent`.
    fn network_pipe(&mut self, direction: Direction, peer: Rank, sent: u32, extent: Part) -> Place {
        let slot = if self.protocol == Protocol::Sequence {
            // A message lives through two stages, so stages take turns with two sets of slots.
            let stage = self.stage(sent);
            let taken = (stage.sends.len() + stage.receives.len()) as u32;
            Slot { base: 2 * taken + sent % 2, depth: 1, turn: Turn::CHUNK }
        } else {
            self.network_pipes += 1;
            self.slot(self.network_pipes - 1, 0)
        };
        let message = Message { direction, peer, stream: 0, slot, extent, guarded: self.request.uneven };
        let stage = self.stage(sent);
        match direction {
            Direction::Send => stage.sends.push(message),
            Direction::Receive => stage.receives.push(message),
        }
        Place::Staging(slot)
    }
}

/// A list of steps that leaves out those with nothing to do.
#[derive(Default)]
pub(super) struct Steps(pub Vec<Step>);

impl Steps {
    pub fn push(&mut self, lag: u32, last_only: bool, action: Action) {
        let idle = match &action {
            Action::Move(transfers) => transfers.is_empty(),
            Action::Signal(_, flags) | Action::Wait(_, flags) => flags.is_empty(),
            Action::Post(messages) | Action::Settle(messages) => messages.is_empty(),
            _ => false,
        };
        if !idle {
            self.0.push(Step { action, lag, last_only });
        }
    }

    /// Adds independent transfers, in as few steps as hold them.
    pub fn moves(&mut self, lag: u32, transfers: Vec<Transfer>) {
        let (mut batch, mut places) = (Vec::new(), 0);
        for transfer in transfers {
            let more = transfer.sources.len() + transfer.targets.len();
            if places + more > Step::MAX_PLACES {
                self.push(lag, false, Action::Move(std::mem::take(&mut batch)));
                places = 0;
            }
            places += more;
            batch.push(transfer);
        }
        self.push(lag, false, Action::Move(batch));
    }
}
