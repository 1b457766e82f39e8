//! The steps of a lane, and the symbolic memory that they name.

use serde::{Deserialize, Serialize};

use super::{Norm, Routing, StepKinds};
use crate::{LocalRank, Rank};

/// The number of a part of the call's buffers. Below 2^22.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Part(pub u32);

/// A count that advances with the chunk: `chunk * period + phase`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Turn {
    /// The advance per chunk.
    pub period: u32,
    /// The count at chunk 0.
    pub phase: i32,
}

impl Turn {
    /// The chunk's own number.
    pub const CHUNK: Self = Self { period: 1, phase: 0 };

    /// The count at `chunk`. It must stay below 2^31.
    pub const fn at(self, chunk: u32) -> i64 {
        chunk as i64 * self.period as i64 + self.phase as i64
    }
}

/// Room for one chunk, chosen in turn from `depth` neighbouring slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Slot {
    /// The first of the slots. Below 2^22.
    pub base: u32,
    /// How many there are: a power of two, at most [`Self::MAX_DEPTH`].
    pub depth: u8,
    /// Which of them to use, modulo `depth`.
    pub turn: Turn,
}

impl Slot {
    /// The greatest depth.
    pub const MAX_DEPTH: u8 = 64;

    /// The slot's number at `chunk`.
    pub const fn at(self, chunk: u32) -> u32 {
        self.base + (self.turn.at(chunk) & (self.depth as i64 - 1)) as u32
    }
}

/// Where one chunk is read or written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Place {
    /// The call's input, which is never a target.
    Input {
        /// A peer whose registered buffer is meant, or `None` for this rank's.
        peer: Option<LocalRank>,
        /// The part, or `None` if the buffer holds just one part, at its start.
        part: Option<Part>,
    },
    /// The call's output.
    Output {
        /// A peer whose registered buffer is meant, or `None` for this rank's.
        peer: Option<LocalRank>,
        /// The part, or `None` if the buffer holds just one part, at its start.
        part: Option<Part>,
    },
    /// Scratch, ordered by signals and waits.
    Scratch {
        /// The local rank that holds it, which may be this rank.
        owner: LocalRank,
        /// The slot.
        slot: Slot,
    },
    /// An LL slot, in which every 8 bytes are a packet: 4 of data and a flag. A read waits for the data,
    /// and orders nothing else. A piece writes each such slot at most once.
    Ll {
        /// As a target, the local rank that holds the slot. As a source, the slot is this rank's and
        /// this is the local rank that writes it.
        peer: LocalRank,
        /// The slot.
        slot: Slot,
    },
    /// The same scratch slot of every local rank, this rank included. As a source it is their reduction,
    /// and must be the only source. As a target it writes them all.
    Multicast(Slot),
    /// A part of the input of every local rank, as their reduction. It must be the only source. Like the next, it
    /// needs [symmetric](crate::exec::PeerArguments::Symmetric) buffers.
    MulticastInput(Part),
    /// A part of the output of every local rank, as a target.
    MulticastOutput(Part),
    /// This rank's network staging.
    Staging(Slot),
}

/// Folds one chunk of the sources, in their order, and writes the result to every target.
///
/// In a pre-multiplied sum, every read of [`Place::Input`] is multiplied first. A single source that
/// needs no arithmetic is copied bit for bit. A target may be the very memory of a source, but may not
/// overlap one in any other way.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Transfer {
    /// At least one.
    pub sources: Vec<Place>,
    /// At least one, in a move.
    pub targets: Vec<Place>,
    /// The part whose chunk gives the length.
    pub extent: Part,
    /// Whether this completes a reduction, so that an average divides here.
    pub finishes: bool,
    /// Empty, or for each source the number of ranks whose mean it holds. The transfer then gives the mean
    /// of all those ranks, whether or not it finishes: it adds the sources times their weights in `f32`, and
    /// divides by the sum of the weights. Only averages of types that [keep means](crate::DataType::keeps_means)
    /// have weights.
    pub weights: Vec<u32>,
}

impl Transfer {
    /// A transfer with no weights.
    pub fn new(sources: Vec<Place>, targets: Vec<Place>, extent: Part, finishes: bool) -> Self {
        Self { sources, targets, extent, finishes, weights: Vec::new() }
    }

    fn writes_a_peer(&self) -> bool {
        self.targets
            .iter()
            .any(|place| matches!(place, Place::Output { peer: Some(_), .. } | Place::MulticastOutput(_)))
    }
}

/// One of the flags that a local rank can raise at another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Flag {
    /// The local rank that is signalled, or whose signal is awaited.
    pub peer: LocalRank,
    /// Which flag of that ordered pair. Below [`Self::PER_PAIR`].
    pub index: u8,
    /// Skips the flag in chunks where this part is empty, except in the call's very first chunk.
    pub guard: Option<Part>,
}

impl Flag {
    /// The number of flags from one local rank to another.
    pub const PER_PAIR: u8 = 8;
}

/// Which way a [`Message`] goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Direction {
    /// From the slot to the peer.
    Send,
    /// From the peer to the slot.
    Receive,
}

/// One chunk crossing the network. An empty chunk still makes a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Message {
    /// Which way it goes.
    pub direction: Direction,
    /// The rank at the other end, in another link domain.
    pub peer: Rank,
    /// Sends match receives in the order posted, per ordered pair and stream. Below [`Self::STREAMS`].
    pub stream: u8,
    /// The [`Place::Staging`] slot, which belongs to the network from the post until it is settled.
    pub slot: Slot,
    /// The part whose chunk gives the length.
    pub extent: Part,
    /// Skips the message in chunks where `extent` is empty, except in the call's very first chunk.
    pub guarded: bool,
}

impl Message {
    /// The number of streams from one rank to another.
    pub const STREAMS: u8 = 8;
}

/// What a step does. A backend gets only the kinds that it has [declared](StepKinds), so later ones need no code.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Action {
    /// Runs transfers that do not depend on each other, in any order or at once. Together they name
    /// at most [`Step::MAX_PLACES`] places.
    Move(Vec<Transfer>),
    /// Raises flags to the turn's count, which never falls for one flag. Whoever waits for that sees
    /// all that this piece did, or saw, before.
    Signal(Turn, Vec<Flag>),
    /// Waits until peers have raised these flags to at least the turn's count. A negative count needs
    /// no signal.
    Wait(Turn, Vec<Flag>),
    /// Hands messages to the network, and does not wait for them.
    Post(Vec<Message>),
    /// Waits until posted messages are done: a received one is in its slot, and a sent one's slot is
    /// free, which may need the peer to have posted the receive. A piece settles all that it posts.
    Settle(Vec<Message>),
    /// Adds 1 to the 64-bit counter at the call's input and stores the sum at the call's output.
    /// Whoever sees it also sees all that earlier calls on the stream wrote.
    Notify,
    /// Adds 1 to the 64-bit counter at the call's input, and waits until the counter at the call's
    /// output has reached the sum. It names the local rank that writes there, if it is one.
    Await(Option<LocalRank>),
    /// Applies RMSNorm to the rows of each transfer, and writes the results to the part of the call's buffers that gives
    /// its extent. No place is an LL slot, and no source is the multicast address. A plan with this step names the output
    /// nowhere else. There are at most [`Step::MAX_NORMS`] sources in all. Only a transfer that is alone has targets, or
    /// several sources, which it sums as a move does.
    Normalize(Norm, Vec<Transfer>),
    /// Moves rows by counts in device memory. It is the first step of a lane that has one chunk.
    Route(Routing),
}

impl Action {
    /// The transfers of a move in which none has weights, which is all that a fast path has to know.
    pub fn unweighted_transfers(&self) -> Option<&[Transfer]> {
        match self {
            Self::Move(transfers) if transfers.iter().all(|each| each.weights.is_empty()) => Some(transfers),
            _ => None,
        }
    }

    pub(crate) fn needs(&self) -> StepKinds {
        match self {
            Self::Move(transfers) | Self::Normalize(_, transfers) => (transfers.iter())
                .flat_map(|transfer| transfer.sources.iter().chain(&transfer.targets))
                .map(|place| match place {
                    Place::Input { peer: Some(_), .. } | Place::Output { peer: Some(_), .. } => {
                        StepKinds::DIRECT
                    }
                    Place::Input { .. } | Place::Output { .. } | Place::Scratch { .. } => StepKinds::BASIC,
                    Place::Ll { .. } => StepKinds::PACKETS,
                    Place::Multicast(_) => StepKinds::MULTICAST,
                    Place::MulticastInput(_) | Place::MulticastOutput(_) => {
                        StepKinds::DIRECT | StepKinds::MULTICAST | StepKinds::SYMMETRIC
                    }
                    Place::Staging(_) => StepKinds::NETWORK,
                })
                .chain(transfers.iter().any(Transfer::writes_a_peer).then_some(StepKinds::PEER_WRITES))
                .chain(matches!(self, Self::Normalize(..)).then_some(StepKinds::NORM))
                .fold(StepKinds::BASIC, StepKinds::union),
            Self::Route(routing) => routing.needs(),
            Self::Signal(..) | Self::Wait(..) => StepKinds::BASIC,
            Self::Post(_) | Self::Settle(_) => StepKinds::NETWORK,
            Self::Notify | Self::Await(_) => StepKinds::COUNTERS,
        }
    }
}

/// An action, and the chunks that it runs on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Step {
    /// What to do.
    pub action: Action,
    /// How many rounds the step runs behind. Below 2^16.
    pub lag: u32,
    /// Whether to run only on the piece's last chunk.
    pub last_only: bool,
}

impl Step {
    /// The most sources and targets in one step.
    pub const MAX_PLACES: usize = 1024;
    /// The most sources in one [norm](Action::Normalize).
    pub const MAX_NORMS: usize = 32;

    /// The chunk that the step runs on in `round`, in a piece of `chunks` chunks.
    pub fn chunk(&self, round: u32, chunks: u32) -> Option<u32> {
        round
            .checked_sub(self.lag)
            .filter(|&chunk| chunk < chunks && (!self.last_only || chunk + 1 == chunks))
    }
}
