//! Packets: short messages and the steps of long ones, which pass through buffers of the endpoint's own.

use bytemuck::{Pod, Zeroable};
use weftline_hal_core::Rank;

/// The size of a packet buffer, which is what providers commonly send without a handshake of their own.
pub const PACKET_SIZE: usize = 16 << 10;
/// The longest message that travels in a packet.
pub const SHORT: usize = PACKET_SIZE - size_of::<Header>();
/// The libfabric tag of all packets. The pieces of long messages have the other tags.
pub const PACKET_TAG: u64 = 0;

/// The rank at the other end of a message, its tag and its number.
pub type MessageId = (Rank, u16, u32);

/// In the byte order of both supported architectures.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    /// Tells this job's packets from the packets of a job that had the address before.
    pub job: u64,
    pub kind: u16,
    pub tag: u16,
    pub from: u32,
    /// The message's number among those with this sender, receiver and tag, wrapping.
    pub number: u32,
    pub size: u32,
    /// The name that the packet's sender has for a long message.
    pub transfer: u32,
    /// In an answer, the name that the offer had.
    pub offer: u32,
    pub address: u64,
    pub key: u64,
}

impl Header {
    /// A message of `size` bytes follows.
    pub const MESSAGE: u16 = 1;
    /// A message of `size` bytes waits at the sender, where `address` and `key` allow reading it.
    pub const OFFER: u16 = 2;
    /// `size` bytes of an offered message are wanted: written where `address` and `key` allow, or if the ranks
    /// cannot write, sent with tags from `key` on.
    pub const PULL: u16 = 3;
    /// An offered message has been read.
    pub const TAKEN: u16 = 4;
    /// The message with this tag and number can be written where `address` and `key` allow, if it has `size` bytes.
    pub const SLOT: u16 = 5;
    /// A message is in its slot. The receiver makes up this header, to put the message in order with the others.
    pub const WRITTEN: u16 = 6;

    pub fn id(&self) -> MessageId {
        (Rank(self.from), self.tag, self.number)
    }
}

/// A packet that waits for a buffer.
pub struct Unsent {
    pub to: Rank,
    pub header: Header,
    /// The send whose data the packet carries.
    pub request: Option<weftline_hal_core::net::Request>,
}

/// A message that has arrived, or been offered.
pub struct Arrival {
    pub header: Header,
    /// Empty for a long message.
    pub data: Vec<u8>,
}
