//! Turns a plan into the words that a kernel interprets.

use super::declare::{codes, words};
use super::records::{INPUT, NO_PART, NOBODY, OUTPUT};
use crate::plan::{
    Action, Direction, Flag, Message, Norm, Part, Place, Plan, Routing, Slot, Step, StepKinds, Transfer, Turn,
};
use crate::{Error, LocalRank, Result};

codes! {
    /// What a step does.
    pub(super) ActionCode as Action {
        Move, Signal, Wait, Post, Settle, Notify, Await, Measure, Apply, ListParts, CountTokens, SendTokens,
        SendRows, ReceiveTokens, ReceiveRows,
    }
    /// Where a place lies.
    pub(super) PlaceCode as PlaceKind { Buffer, Scratch, LlSource, LlTarget, Multicast, Staging, MulticastBuffer, }
}

words! {
    /// A plan starts with one of these for each lane.
    LaneWord as Lane {
        greatest_lag: 0..16,
        /// In words from the start of the plan.
        steps_at: 16..40,
        /// The words of all its steps.
        size: 40..64,
    }
    /// The first word of a step. After that of a move or a norm come `count` transfers, their places, and, if it has weights, a
    /// word for each place: a source's weight, a target's divisor, or 0. After that of a signal or a wait come a turn and
    /// `count` flags, and after that of a post or a settle `count` pairs of a place and a message.
    StepWord as Step {
        action: 0..4,
        last_only: 4..5,
        has_ll: 5..6,
        has_multicast: 6..7,
        has_weights: 7..8,
        lag: 16..32,
        /// In an await, the local rank that is awaited.
        count: 32..48,
        /// The words that follow.
        size: 48..64,
    }
    /// A transfer of a move.
    TransferWord as Transfer {
        /// The number of its first source among the step's places. Its targets follow its sources.
        first_place: 0..10,
        sources: 10..20,
        targets: 20..30,
        finishes: 30..31,
        /// The part that gives the length.
        extent: 32..54,
    }
    /// A source or a target. A buffer has `buffer` and `part`, and a slot has the fields after those, in the same bits.
    PlaceWord as Place {
        kind: 0..3,
        /// The owner of the memory, or the writer of an LL source.
        local_rank: 3..12,
        /// An entry of the work's buffer table.
        buffer: 12..28,
        part: 32..64,
        /// The slot of chunk `c` is `base + ((c * period + phase) & mask)`.
        mask: 12..18,
        period: 18..24,
        phase: 24..30,
        base: 32..64,
    }
    /// The count of a signal or a wait on chunk `c` is `c * period + phase`, with a signed phase.
    TurnWord as Turn {
        period: 0..32,
        phase: 32..64,
    }
    /// A flag of a signal or a wait.
    FlagWord as Flag {
        peer: 0..16,
        index: 16..32,
        guard: 32..64,
    }
    /// A message of a post or a settle.
    MessageWord as Message {
        peer: 0..24,
        stream: 24..27,
        receives: 27..28,
        guarded: 28..29,
        extent: 32..64,
    }
}

/// One word per lane, and then each lane's steps.
pub fn plan(plan: &Plan) -> Result<Vec<u64>> {
    let mut words = vec![0; plan.lanes().len()];
    for (index, lane) in plan.lanes().iter().enumerate() {
        let steps_at = words.len() as u64;
        lane.steps().iter().try_for_each(|step| push_step(&mut words, step))?;
        let size = words.len() as u64 - steps_at;
        words[index] = LaneWord { greatest_lag: lane.greatest_lag().into(), steps_at, size }.pack()?;
    }
    Ok(words)
}

fn push_step(words: &mut Vec<u64>, step: &Step) -> Result<()> {
    let (start, needs) = (words.len(), step.action.needs());
    words.push(0);
    let (action, count) = match &step.action {
        Action::Move(transfers) => (ActionCode::Move, push_move(words, transfers)?),
        Action::Signal(turn, flags) => (ActionCode::Signal, push_flags(words, *turn, flags)?),
        Action::Wait(turn, flags) => (ActionCode::Wait, push_flags(words, *turn, flags)?),
        Action::Post(messages) => (ActionCode::Post, push_messages(words, messages)?),
        Action::Settle(messages) => (ActionCode::Settle, push_messages(words, messages)?),
        Action::Notify => (ActionCode::Notify, 0),
        Action::Await(peer) => (ActionCode::Await, local_rank(*peer) as usize),
        Action::Normalize(Norm::Measure, transfers) => (ActionCode::Measure, push_move(words, transfers)?),
        Action::Normalize(Norm::Apply, transfers) => (ActionCode::Apply, push_move(words, transfers)?),
        Action::Route(Routing::ListParts) => (ActionCode::ListParts, 0),
        Action::Route(Routing::CountTokens) => (ActionCode::CountTokens, 0),
        Action::Route(Routing::SendTokens) => (ActionCode::SendTokens, 0),
        Action::Route(Routing::SendRows) => (ActionCode::SendRows, 0),
        Action::Route(Routing::ReceiveTokens) => (ActionCode::ReceiveTokens, 0),
        Action::Route(Routing::ReceiveRows) => (ActionCode::ReceiveRows, 0),
    };
    let first = StepWord {
        action: action as u64,
        last_only: step.last_only.into(),
        has_ll: needs.contains(StepKinds::PACKETS).into(),
        has_multicast: needs.contains(StepKinds::MULTICAST).into(),
        has_weights: matches!(&step.action, Action::Move(transfers) if has_weights(transfers)).into(),
        lag: step.lag.into(),
        count: count as u64,
        size: (words.len() - start - 1) as u64,
    };
    words[start] = first.pack()?;
    Ok(())
}

fn has_weights(transfers: &[Transfer]) -> bool {
    transfers.iter().any(|transfer| !transfer.weights.is_empty())
}

fn push_move(words: &mut Vec<u64>, transfers: &[Transfer]) -> Result<usize> {
    let places: usize = transfers.iter().map(|each| each.sources.len() + each.targets.len()).sum();
    if places > Step::MAX_PLACES {
        return Err(Error::unsupported(format!(
            "a step names {places} places, and {} is the most",
            Step::MAX_PLACES
        )));
    }
    let mut first_place = 0;
    for Transfer { sources, targets, extent, finishes, .. } in transfers {
        let (sources, targets) = (sources.len() as u64, targets.len() as u64);
        words.push(
            TransferWord {
                first_place,
                sources,
                targets,
                finishes: (*finishes).into(),
                extent: extent.0.into(),
            }
            .pack()?,
        );
        first_place += sources + targets;
    }
    for Transfer { sources, targets, .. } in transfers {
        for (index, &each) in sources.iter().chain(targets).enumerate() {
            words.push(place(each, index < sources.len())?);
        }
    }
    for Transfer { sources, targets, weights, .. } in transfers.iter().filter(|_| has_weights(transfers)) {
        let divisor = std::iter::repeat(weights.iter().sum());
        words.extend(
            weights.iter().copied().chain(divisor).take(sources.len() + targets.len()).map(u64::from),
        );
    }
    Ok(transfers.len())
}

fn place(place: Place, is_source: bool) -> Result<u64> {
    let buffer = |buffer: usize, part| PlaceWord {
        buffer: buffer as u64,
        part: optional(part),
        ..PlaceWord::default()
    };
    let slot = |Slot { base, depth, turn }| {
        // The depth is a power of two, so only the turn's low bits matter.
        let mask = u64::from(depth) - 1;
        let (period, phase) = (u64::from(turn.period) & mask, u64::from(turn.phase.cast_unsigned()) & mask);
        PlaceWord { mask, period, phase, base: base.into(), ..PlaceWord::default() }
    };
    let (kind, owner, fields) = match place {
        Place::Input { peer, part } => (PlaceCode::Buffer, peer, buffer(INPUT, part)),
        Place::Output { peer, part } => (PlaceCode::Buffer, peer, buffer(OUTPUT, part)),
        Place::Scratch { owner, slot: at } => (PlaceCode::Scratch, Some(owner), slot(at)),
        Place::Ll { peer, slot: at } if is_source => (PlaceCode::LlSource, Some(peer), slot(at)),
        Place::Ll { peer, slot: at } => (PlaceCode::LlTarget, Some(peer), slot(at)),
        Place::Multicast(at) => (PlaceCode::Multicast, None, slot(at)),
        Place::MulticastInput(part) => (PlaceCode::MulticastBuffer, None, buffer(INPUT, Some(part))),
        Place::MulticastOutput(part) => (PlaceCode::MulticastBuffer, None, buffer(OUTPUT, Some(part))),
        Place::Staging(at) => (PlaceCode::Staging, None, slot(at)),
    };
    PlaceWord { kind: kind as u64, local_rank: local_rank(owner), ..fields }.pack()
}

fn push_flags(words: &mut Vec<u64>, turn: Turn, flags: &[Flag]) -> Result<usize> {
    words.push(TurnWord { period: turn.period.into(), phase: turn.phase.cast_unsigned().into() }.pack()?);
    for flag in flags {
        words.push(
            FlagWord { peer: flag.peer.0.into(), index: flag.index.into(), guard: optional(flag.guard) }
                .pack()?,
        );
    }
    Ok(flags.len())
}

fn push_messages(words: &mut Vec<u64>, messages: &[Message]) -> Result<usize> {
    for message in messages {
        let word = MessageWord {
            peer: message.peer.0.into(),
            stream: message.stream.into(),
            receives: (message.direction == Direction::Receive).into(),
            guarded: message.guarded.into(),
            extent: message.extent.0.into(),
        };
        words.extend([place(Place::Staging(message.slot), false)?, word.pack()?]);
    }
    Ok(messages.len())
}

fn local_rank(local_rank: Option<LocalRank>) -> u64 {
    local_rank.map_or(NOBODY as u64, |local_rank| local_rank.0.into())
}

fn optional(part: Option<Part>) -> u64 {
    part.map_or(NO_PART as u64, |part| part.0.into())
}
