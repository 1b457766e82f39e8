//! Queues: how a worker hands messages to the network proxy, in memory that both can reach.
//!
//! ```text
//! control and ring | envelope, chunk | envelope, chunk | ...
//! ```
//!
//! To post, the worker fills the slot's [`Envelope`] with `done` cleared, writes the slot's offset to
//! the ring, and then raises [`Control::posted`] with release ordering. The proxy moves the envelope's
//! last 32 bytes together with the chunk, compares a received signature with the expected one, and
//! only then sets `done`. Only one side writes each word at a time, so no atomic update is needed.
//!
//! If the queues have a [mirror](super::Network::mirror), slots of at least [`LEAST_MIRRORED`] keep their
//! chunks there, at the same offset, and the proxy moves envelope and chunk as two messages. That
//! excludes work whose network tag is 0, since the peer's proxy reads its messages itself.

use std::sync::atomic::AtomicU32;

use crate::Bytes;

/// The number of ring entries. A plan has at most this many staging slots, so the ring cannot overflow.
pub const RING_ENTRIES: usize = 1 << 14;

/// The shortest slot that uses a mirror. Below that, a second message costs more than it saves.
pub const LEAST_MIRRORED: Bytes = Bytes::kib(32);

/// The start of a queue.
#[repr(C)]
pub struct Control {
    /// How many messages have been posted, wrapping. Only the worker writes it.
    pub posted: AtomicU32,
    _line: [u32; 31],
    /// Entry `n % RING_ENTRIES` is the offset in the queue of message `n`'s envelope.
    pub ring: [AtomicU32; RING_ENTRIES],
}

/// What precedes a chunk in a staging slot.
#[repr(C)]
pub struct Envelope {
    /// Cleared by the worker, and set to 1 by the proxy with release ordering.
    pub done: AtomicU32,
    /// What the worker asks for.
    pub order: Order,
    /// The part of the envelope that travels. For a receive, the worker puts here what it expects.
    pub stamp: Stamp,
}

/// A send or a receive.
#[derive(Clone, Copy, Debug)]
#[repr(C, packed(4))]
pub struct Order {
    /// Any of the flags below.
    pub flags: u32,
    /// The rank at the other end.
    pub peer: u32,
    /// The network tag.
    pub tag: u32,
    /// The chunk's size in bytes.
    pub size: u64,
    /// Where the chunk starts in its part, in elements.
    pub position: u64,
}

impl Order {
    /// The flag of a receive.
    pub const RECEIVE: u32 = 1;
    /// The flag of a [patient](super::Call::patient) call.
    pub const PATIENT: u32 = 2;
    /// The flag of a call with a [timeout of its own](super::Call::timeout), which the worker keeps and not the proxy.
    pub const TIMED: u32 = 16;
    /// The flag of a chunk in the mirror.
    pub const MIRRORED: u32 = 4;
    /// The flag of a chunk that stays in the caller's host memory, whose address fills the slot's first 8 bytes. Only
    /// queues that [take loans](super::Network::takes_loans) have it. If the launch ends with such a message unsettled,
    /// it must [poll](super::Pump::poll) once after the status has stopped. The proxy then touches the chunk no more.
    ///
    /// Together with [`Self::MIRRORED`], the address is instead that of a chunk to send from a registered
    /// [source](super::PeerArguments::Source) in device memory, which any queues with a mirror take.
    pub const LENT: u32 = 8;
}

/// The call that a message belongs to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[repr(C)]
pub struct Stamp {
    /// The words of the [`Signature`](crate::Signature).
    pub signature: [u64; 3],
    /// The piece's sequence number on its channel.
    pub sequence: u64,
}

const _: () = assert!(size_of::<Envelope>() == 64 && std::mem::offset_of!(Envelope, stamp) == 32);

/// The room that one staging slot takes, for chunks of size `chunk`.
pub const fn slot_size(chunk: Bytes) -> Bytes {
    Bytes(size_of::<Envelope>() + chunk.0.next_multiple_of(64))
}

/// Where the envelope of staging slot `slot` is in a queue.
pub const fn slot_at(slot: u32, chunk: Bytes) -> Bytes {
    Bytes(size_of::<Control>() + slot as usize * slot_size(chunk).0)
}
