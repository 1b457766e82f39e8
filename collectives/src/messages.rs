//! The notices and queries that a communicator's ranks send each other over the bootstrap.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use weftline_hal_core::exec::queue::Stamp;
use weftline_hal_core::{Bytes, Error, Rank, Result};

use crate::bootstrap::{Bootstrap, Directory, UniqueId};

/// What a rank tells all others, without waiting.
#[derive(Serialize, Deserialize)]
pub(crate) enum Notice {
    /// The memory that the sender shared under this number can be unmapped.
    Release(u64),
    /// The sender has long been waiting on the network, on this channel and in the call with this stamp.
    Stalled(u32, Stamp),
    /// The job is to attend its root address from now on.
    OpenLobby,
    /// The sender's work has ended, and it waits for the others to suspend, in the meeting with this number.
    Suspending(u64),
}

impl Notice {
    pub fn announce(&self, bootstrap: &Bootstrap) {
        if let Ok(body) = encode(self) {
            bootstrap.announce(&body);
        }
    }
}

/// What a rank asks of one peer, whose bootstrap thread answers.
#[derive(Serialize, Deserialize)]
pub(crate) enum Query {
    /// Asks the peer to import the memory handles that the bytes describe.
    Memory(Vec<u8>),
    /// Asks which ranks the peer is waiting for.
    Waiting,
    /// Asks for the peer's state and counters.
    Progress,
    /// Asks for the peer's [`Standing`] in a shrink, of which the asker excludes the ranks with this digest. The
    /// asker's failure comes along, since a stopped rank in the tree may be holding up its flood.
    Roll(u64, Option<Error>),
    /// Tells the peer that it is left out of a shrink, and asks for its standing after that. If this is binding, the
    /// peer promises to be part of no other.
    StandDown { is_binding: bool },
    /// Brings a leader's decision on a shrink, and asks whether the peer takes it.
    Invite(Result<Invitation>),
    /// Asks the peer to put no more into the asker's windows of these numbers, and whether its last put has landed.
    CloseGates(Vec<u64>),
    /// Asks for the peer's side of the lazy window with this number, and brings the asker's.
    Meet(u64, WindowSide),
    /// Asks whether the peer has opened as many lazy windows as the asker.
    Level(WindowCount),
}

/// How far a rank has got with its lazy windows.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct WindowCount {
    /// The index of its last window.
    pub last: usize,
    pub place: WindowPlace,
    /// How many collectives it has issued by now.
    pub collectives: u64,
}

/// When a rank opened a lazy window.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct WindowPlace {
    /// How many collectives it had issued.
    pub collectives: u64,
    /// A digest of that number for all its windows up to this one.
    pub history: u64,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Levelling {
    /// The rank has fewer windows, if any.
    Behind(Option<WindowCount>),
    Level,
    /// The ranks differ on the place of the window with this index, or of an earlier one.
    Differs(usize),
}

/// One rank's side of a lazy window.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct WindowSide {
    pub size: Bytes,
    pub signals: usize,
    /// The number under which the rank has shared the data with its link domain, or why it could not.
    pub data: Result<u64>,
    /// The same for the buffer that holds the window's counters, and where in it they start.
    pub counters: Result<u64>,
    pub counters_offset: Bytes,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum WindowAnswer {
    NotYet,
    Open(WindowSide),
    /// The rank has dropped the window, or failed to open it.
    Closed,
}

/// Where a rank stands in a shrink.
#[derive(Serialize, Deserialize)]
pub(crate) enum Standing {
    /// It has not called for one.
    Apart,
    /// It waits for an invitation. The ranks that it excludes are listed only if they differ from the asker's. Those
    /// that an earlier attempt has `barred` must be left out, whatever others say.
    Ready { has_failed: bool, excluded: Option<BTreeSet<Rank>>, barred: BTreeSet<Rank> },
    /// It is busy with one, and cannot be counted on.
    Joining,
    /// It will be part of none.
    Out,
    /// It will be part of none, but has another communicator without the asker.
    Withdrawn,
    /// It has taken an invitation that leaves out these ranks, the asker among them. Others may not have heard yet.
    LeavesOut(BTreeSet<Rank>),
    /// It has gone on without the asker.
    MovedOn,
}

/// What a rank needs to join a shrunk communicator.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Invitation {
    pub id: UniqueId,
    /// The new communicator's ranks, by their numbers in the old one, which rise.
    pub parent_ranks: Vec<Rank>,
    /// Whether the new communicator takes the old one's place, so that the ranks left out may form no other.
    pub is_binding: bool,
}

impl Query {
    /// Asks `to`, whether or not the communicator has failed.
    pub fn ask<T: DeserializeOwned>(&self, directory: &Directory, to: Rank, patience: Duration) -> Result<T> {
        decode(to, &directory.inquire(to, &encode(self)?, patience)?)
    }
}

pub(crate) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_stdvec(value).map_err(|cause| Error::invalid(format!("encoding a message: {cause}")))
}

pub(crate) fn decode<T: DeserializeOwned>(from: Rank, bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes)
        .map_err(|cause| Error::invalid(format!("{from} sent a malformed message: {cause}")).with_peer(from))
}
