//! Plans: what one rank does in one call, as plain data.
//!
//! # Parts, chunks and pieces
//!
//! A call's buffers are divided into numbered [`Part`]s, usually one per rank. Where they start and
//! how long they are is an argument of the call, so a plan serves any count.
//!
//! All parts are cut into *chunks* of one length, at the same positions. A chunk of a short part can
//! be short or empty. The chunks are dealt out in turn to the call's *pieces*: of `p` pieces, piece
//! `i` gets chunks `i`, `i + p`, `i + 2p` and so on, which it numbers 0, 1, 2. Piece `i` runs lane
//! `i % lanes` of the plan. It talks only to piece `i` of other ranks, over scratch and flags of its
//! own, so pieces may run side by side or one after another.
//!
//! # Running a lane
//!
//! ```text
//! for round in 0 .. chunks + greatest lag:
//!     for step in steps:
//!         chunk = round - step.lag
//!         if 0 <= chunk < chunks: run the step on that chunk
//! ```
//!
//! Each step finishes before the next starts. Lags make the loop a pipeline.
//!
//! # What a lane can rely on
//!
//! The executor wraps each piece in a [handshake](crate::exec::channel) with the other local ranks of the
//! link domain. Because of it:
//!
//! - A piece starts with no flag raised and no LL packet present, and no earlier piece still touches the
//!   scratch that it sees, on any local rank. It may end with signals that nobody waited for.
//! - Every local rank has started the piece before this rank ends it, before it [posts](Action::Post) a
//!   message or [receives](Routing::receives) rows, and before it runs the first step of a plan that names a peer's own
//!   buffers.

mod kind;
mod rows;
mod step;

use std::sync::atomic::{AtomicU64, Ordering};

pub use kind::{BufferTransfer, Kind};
pub use rows::{Norm, Routing};
use serde::{Deserialize, Serialize};
pub use step::{Action, Direction, Flag, Message, Part, Place, Slot, Step, Transfer, Turn};

/// The version of the plan format and of the protocol under it. Ranks must have the same.
pub const VERSION: u32 = 3;

/// One rank's share of a call.
#[derive(Clone, Debug)]
pub struct Plan {
    lanes: Vec<Lane>,
    id: u64,
    needs: StepKinds,
    kind: Kind,
}

impl Plan {
    /// A plan of these lanes.
    ///
    /// # Panics
    /// If there are none.
    pub fn new(lanes: Vec<Lane>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        assert!(!lanes.is_empty(), "a plan has at least one lane");
        let steps = lanes.iter().flat_map(Lane::steps);
        let needs = steps.fold(StepKinds::BASIC, |kinds, step| kinds.union(step.action.needs()));
        Self { kind: Kind::of(&lanes), lanes, needs, id: NEXT_ID.fetch_add(1, Ordering::Relaxed) }
    }

    /// The lanes.
    pub fn lanes(&self) -> &[Lane] {
        &self.lanes
    }

    /// Equal only for a plan and its clones, so that a backend can cache what it derives from one.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Which fast path can run the plan.
    #[inline]
    pub fn kind(&self) -> &Kind {
        &self.kind
    }

    /// What a backend must be able to run.
    pub fn needs(&self) -> StepKinds {
        self.needs
    }
}

/// The steps of one piece.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Lane {
    steps: Vec<Step>,
    greatest_lag: u32,
}

impl Lane {
    /// A lane of these steps, which may be none.
    pub fn new(steps: Vec<Step>) -> Self {
        Self { greatest_lag: steps.iter().map(|step| step.lag).max().unwrap_or(0), steps }
    }

    /// The steps, in the order of one round.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// How many rounds the lane runs beyond its number of chunks.
    pub fn greatest_lag(&self) -> u32 {
        self.greatest_lag
    }
}

/// A set of step kinds. Selection uses only those that every rank's backend declares.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct StepKinds(u32);

bitflags::bitflags! {
    impl StepKinds: u32 {
        /// Moves between a rank's own buffers and scratch, signals and waits. Every backend has these.
        const BASIC = 1;
        /// [`Place::Ll`].
        const PACKETS = 1 << 1;
        /// [`Place::Input`] and [`Place::Output`] of a peer, as sources.
        const DIRECT = 1 << 2;
        /// [`Place::Multicast`].
        const MULTICAST = 1 << 3;
        /// [`Place::Staging`], [`Action::Post`] and [`Action::Settle`].
        const NETWORK = 1 << 4;
        /// [`Action::Notify`] and [`Action::Await`].
        const COUNTERS = 1 << 5;
        /// [`Place::Output`] of a peer as a target. Declaring it promises that a piece which fails does not end
        /// while a peer may still read or write this rank's buffers. That takes a device which runs on while its
        /// process is stopped, so a CPU cannot promise it.
        const PEER_WRITES = 1 << 6;
        /// Sends whose [`Place::Scratch`] is in the receiver's [pool](crate::exec::channel#the-pool).
        const POOL = 1 << 7;
        /// [`Place::MulticastInput`] and [`Place::MulticastOutput`].
        const SYMMETRIC = 1 << 8;
        /// Sends that the NIC reads from the [caller's buffer](crate::exec::PeerArguments::Source).
        const SOURCES = 1 << 9;
        /// [`Action::Normalize`].
        const NORM = 1 << 10;
        /// [`Routing::ListParts`], and [parts in device memory](crate::exec::operands::OperandsRecord::parts).
        const DEVICE_COUNTS = 1 << 11;
        /// The other kinds of [`Routing`].
        const EXPERTS = 1 << 12;
    }
}
