//! The kinds of plan that a backend may run without interpreting their steps.
//!
//! A plan's kind is derived once, when the plan is made. A fast path must do just what the steps say, because the
//! ranks of one call may each take a different path.

use super::{Action, Flag, Lane, Norm, Part, Place, Step, Transfer, Turn};
use crate::LocalRank;

/// What a plan does, as far as a fast path needs to know. All kinds but [`Self::General`] have one lane, and no
/// transfer with weights.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// Any plan.
    General,
    /// One transfer from this rank's input to its output, and nothing else.
    Local(BufferTransfer),
    /// Only moves. A transfer reads LL slots and at most one part of this rank's input, and writes LL slots and at
    /// most one part of its output. These are the moves, in the order in which a piece of one chunk runs them.
    Ll(Vec<Vec<Transfer>>),
    /// The [`Self::Ll`] plan of a one-shot all-reduce. Its first transfer sends part 0 of the input to every peer, and
    /// its second reduces part 0 of all local ranks into the output. Both list the local ranks in order.
    OneShotLl(Vec<Vec<Transfer>>),
    /// The two transfers of [`Self::OneShotLl`], except that the sum goes to this rank's own scratch. A last step
    /// normalises it from there, and has no target.
    OneShotLlNorm([Transfer; 2]),
    /// One transfer between the local ranks' own buffers. After its last chunk, a piece raises flag 0 at these peers to
    /// count 0, and waits for theirs. A fast path checks that they are all its peers.
    Direct(BufferTransfer, Vec<LocalRank>),
    /// One move whose transfers each copy a part of an input to outputs, and then only signals and waits.
    DirectCopies(Vec<Transfer>),
}

/// A transfer from one part of some inputs to one part of some outputs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BufferTransfer {
    /// The owners of the inputs, in the order of local ranks. `None` is this rank.
    pub sources: Vec<Option<LocalRank>>,
    /// The owners of the outputs.
    pub targets: Vec<Option<LocalRank>>,
    /// The part of the inputs.
    pub source_part: Option<Part>,
    /// The part of the outputs.
    pub target_part: Option<Part>,
    /// The part that gives the length.
    pub extent: Part,
}

impl Kind {
    pub(super) fn of(lanes: &[Lane]) -> Self {
        let [lane] = lanes else { return Self::General };
        let steps = lane.steps();
        local(steps)
            .or_else(|| ll(steps))
            .or_else(|| one_shot_norm(steps))
            .or_else(|| direct(steps))
            .or_else(|| direct_copies(steps))
            .unwrap_or(Self::General)
    }

    /// The moves of either LL kind.
    pub fn ll_moves(&self) -> Option<&[Vec<Transfer>]> {
        match self {
            Self::Ll(moves) | Self::OneShotLl(moves) => Some(moves),
            _ => None,
        }
    }
}

/// The transfers of a move that runs on every chunk.
fn every_chunk(step: &Step) -> Option<&[Transfer]> {
    step.action.unweighted_transfers().filter(|_| !step.last_only)
}

fn local(steps: &[Step]) -> Option<Kind> {
    let [step] = steps else { return None };
    let [transfer] = every_chunk(step)? else { return None };
    BufferTransfer::of(transfer)
        .filter(|only| only.sources == [None] && only.targets == [None])
        .map(Kind::Local)
}

fn ll(steps: &[Step]) -> Option<Kind> {
    // With one chunk, a step's lag is its round.
    let mut steps = Vec::from_iter(steps);
    steps.sort_by_key(|step| step.lag);
    let moves = steps.iter().map(|step| step.action.unweighted_transfers()).collect::<Option<Vec<_>>>()?;
    fn beside_ll(places: &[Place]) -> Vec<&Place> {
        places.iter().filter(|place| !matches!(place, Place::Ll { .. })).collect()
    }
    // The output is no source: a thread that gives up leaves its output unwritten, which must never be passed on.
    let fits = |Transfer { sources, targets, .. }: &Transfer| {
        matches!(beside_ll(sources)[..], [] | [Place::Input { peer: None, .. }])
            && matches!(beside_ll(targets)[..], [] | [Place::Output { peer: None, .. }])
    };
    let kind = if is_one_shot(&moves) { Kind::OneShotLl } else { Kind::Ll };
    moves.iter().copied().flatten().all(fits).then(|| kind(moves.into_iter().map(<[_]>::to_vec).collect()))
}

fn one_shot_norm(steps: &[Step]) -> Option<Kind> {
    let [send, sum, Step { action: Action::Normalize(Norm::Measure, norms), .. }] = steps else {
        return None;
    };
    let (send, [sum], [norm]) = (every_chunk(send)?, every_chunk(sum)?, &norms[..]) else { return None };
    let plain =
        Transfer { targets: vec![Place::Output { peer: None, part: Some(norm.extent) }], ..sum.clone() };
    let follows =
        norm.sources == sum.targets && norm.targets.is_empty() && steps.is_sorted_by_key(|step| step.lag);
    (follows && is_one_shot(&[send, &[plain]])).then(|| Kind::OneShotLlNorm([send[0].clone(), sum.clone()]))
}

fn is_one_shot(moves: &[&[Transfer]]) -> bool {
    let [[send], [sum]] = moves else { return false };
    let (peer, part) = (None, Some(Part(0)));
    let input = Place::Input { peer, part };
    let Some(me) = sum.sources.iter().position(|&source| source == input) else { return false };
    let peers = || (0..sum.sources.len()).filter(|&local_rank| local_rank != me).map(Some);
    let other_end =
        |place: &Place| if let Place::Ll { peer, .. } = place { Some(peer.index()) } else { None };
    (send.extent, send.finishes, sum.extent, sum.finishes) == (Part(0), false, Part(0), true)
        && (&send.sources[..], &sum.targets[..]) == (&[input], &[Place::Output { peer, part }])
        && send.targets.iter().map(other_end).eq(peers())
        && sum.sources.iter().filter(|&&source| source != input).map(other_end).eq(peers())
}

fn direct(steps: &[Step]) -> Option<Kind> {
    let [step, signal, wait] = steps else { return None };
    let ([transfer], Action::Signal(raised, flags), Action::Wait(awaited, theirs)) =
        (every_chunk(step)?, &signal.action, &wait.action)
    else {
        return None;
    };
    // The flags name every local rank but this one.
    let me = (0..).zip(flags).take_while(|(index, flag)| flag.peer.0 == *index).count() as u16;
    let peers = (0..=flags.len() as u16).filter(|&local_rank| local_rank != me).map(LocalRank);
    let closes = [*raised, *awaited] == [Turn { period: 0, phase: 0 }; 2]
        && flags == theirs
        && flags.iter().copied().eq(peers.map(|peer| Flag { peer, index: 0, guard: None }))
        && steps.iter().all(|step| step.lag == 0)
        && signal.last_only
        && wait.last_only;
    let ascends = |owners: &[Option<LocalRank>]| {
        owners
            .iter()
            .map(|owner| owner.map_or(me, |peer| peer.0))
            .is_sorted_by(|earlier, later| earlier < later)
    };
    BufferTransfer::of(transfer)
        .filter(|only| closes && transfer.finishes == (only.sources.len() > 1))
        .filter(|only| ascends(&only.sources) && ascends(&only.targets))
        .map(|only| Kind::Direct(only, flags.iter().map(|flag| flag.peer).collect()))
}

fn direct_copies(steps: &[Step]) -> Option<Kind> {
    let (first, rest) = steps.split_first()?;
    let transfers = every_chunk(first).filter(|transfers| !transfers.is_empty())?;
    let copies = |transfer: &Transfer| {
        !transfer.finishes && BufferTransfer::of(transfer).is_some_and(|copy| copy.sources.len() == 1)
    };
    let is_flag = |step: &Step| matches!(step.action, Action::Signal(..) | Action::Wait(..));
    (transfers.iter().all(copies) && rest.iter().all(is_flag)).then(|| Kind::DirectCopies(transfers.to_vec()))
}

impl BufferTransfer {
    fn of(Transfer { sources, targets, extent, .. }: &Transfer) -> Option<Self> {
        let (&Place::Input { part: source_part, .. }, &Place::Output { part: target_part, .. }) =
            (sources.first()?, targets.first()?)
        else {
            return None;
        };
        let sources = sources.iter().map(|place| match *place {
            Place::Input { peer, part } if part == source_part => Some(peer),
            _ => None,
        });
        let targets = targets.iter().map(|place| match *place {
            Place::Output { peer, part } if part == target_part => Some(peer),
            _ => None,
        });
        let (sources, targets) = (sources.collect::<Option<_>>()?, targets.collect::<Option<_>>()?);
        Some(Self { sources, targets, source_part, target_part, extent: *extent })
    }
}
