//! What starts every frame.

use bytemuck::{Pod, Zeroable};

/// In the byte order of both supported architectures.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Header {
    pub kind: u16,
    pub tag: u16,
    pub value: u32,
    /// How many bytes the sender has read from this connection, wrapping.
    pub read: u32,
}

impl Header {
    pub const SIZE: usize = size_of::<Self>();

    /// A message of `value` bytes follows.
    pub const DATA: u16 = 1;
    /// The message whose number is `value` waits for credit.
    pub const ASK: u16 = 2;
    /// Receives have been started for the messages with numbers below `value`.
    pub const GRANT: u16 = 3;
    /// The stream goes on with the pair's [next connection](super::parking).
    pub const PARK: u16 = 4;
}

/// Whether one wrapping count is past another.
pub(super) fn is_after(count: u32, other: u32) -> bool {
    (count.wrapping_sub(other) as i32) > 0
}
