//! Channels: the arena memory that a piece uses, and the handshake that makes its reuse safe.
//!
//! ```text
//! counter | mailboxes 0 | mailboxes 1 | LL slots 0 | LL slots 1 | scratch 0 | scratch 1
//! ```
//!
//! The counter is private to its rank. It holds twice the number of pieces that have run on the
//! channel, plus 1 while one runs, which reveals overlapping launches. A piece's *sequence number*
//! is the binding's origin plus that number of pieces plus 1. Its lowest bit picks half 0 or 1.
//!
//! A mailbox is what one peer writes: a [`Header`] in one cache line and its flags in the next.
//! The two words after the header are the backend's, and are zeroed like flags.
//! Everything is pushed with plain stores and polled in local memory.
//!
//! # The handshake
//!
//! A piece starts by storing its header at every peer, and ends only when it has seen a matching one
//! from each. It also compares headers whenever a wait grows long, since ranks that disagree may be
//! waiting for different things. A peer's header for piece `k` proves that the peer has finished
//! piece `k - 1`, so the half that piece used is free for piece `k + 1`.
//!
//! A [`Role::Sender`] instead starts by waiting for the header of the *previous* piece. That frees
//! the same half, and lets a short send finish before its receive has started.
//!
//! # The pool
//!
//! Scratch for every pair that might talk would leave each a sliver. So an arena may also have a *pool*, with a
//! share for each worker, which serves whichever peer that worker is receiving from. In work with
//! [`PeerArguments::Pool`](super::PeerArguments::Pool), the plan's scratch is the share of the receiver's worker.
//! The receiver's header gives that share's offset in the arena, in place of an input, and the sender waits for this
//! header before its first step. The header also proves that the share's last user is done.
//!
//! # Wrap-around
//!
//! Flags and LL packets carry a [`tag`] of 31 bits, and are never reset. So that no stale one lasts
//! until its tag comes round again, a piece for which [`scrubs`] holds first zeroes the flags and
//! LL slots of its own other half. No peer uses that half before it has seen this piece's header.

use crate::{Bytes, LocalRank, Signature};

/// The size of the counter's room.
pub const COUNTER_SIZE: usize = 128;
/// The size of a mailbox.
pub const MAILBOX_SIZE: usize = 128;
/// Where the flags start in a mailbox. Each is 64 bits: the [`tag`] above the turn's count plus 1.
pub const FLAGS_OFFSET: usize = 64;

/// What marks the flags and LL packets of a piece. It is never 0.
pub const fn tag(sequence: u64) -> u32 {
    sequence as u32 | 1 << 31
}

/// After how many pieces a channel's flags and LL slots are cleared.
pub const SCRUB_PERIOD: u64 = 1 << 30;

/// Whether the piece clears its other half before it starts.
pub const fn scrubs(sequence: u64) -> bool {
    sequence % SCRUB_PERIOD < 2
}

/// What a rank tells a peer at the start of a piece.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The words of the [`Signature`].
    pub signature: [u64; 3],
    /// The sender's input and output as the peer sees them, if it offers a direct plan.
    pub buffers: Option<[u64; 2]>,
}

impl Header {
    /// The number of 64-bit words in a header.
    pub const WORDS: usize = 6;

    /// The words to store. Each has the sequence number's low byte on top, so they may land in any
    /// order. Every piece rewrites all of them, which is why one byte is enough.
    #[inline]
    pub fn to_words(&self, sequence: u64) -> [u64; Self::WORDS] {
        let [input, output] = self.buffers.unwrap_or_default();
        let rest = input >> 56 | (output >> 56) << 8 | u64::from(self.buffers.is_some()) << 16;
        let [kinds, count, digest] = self.signature;
        [kinds, count, digest, input, output, rest].map(|word| word & Signature::WORD_MASK | sequence << 56)
    }

    /// The header of piece `sequence`, if all its words have landed.
    #[inline]
    pub fn from_words(words: [u64; Self::WORDS], sequence: u64) -> Option<Self> {
        if words.iter().any(|word| word >> 56 != sequence & 0xff) {
            return None;
        }
        let [kinds, count, digest, input, output, rest] = words.map(|word| word & Signature::WORD_MASK);
        let buffers = (rest >> 16 != 0).then_some([input | rest << 56, output | (rest >> 8) << 56]);
        Some(Self { signature: [kinds, count, digest], buffers })
    }
}

/// Whom a piece shakes hands with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Every other local rank. Mailbox `m` is local rank `m`'s.
    Collective,
    /// The local rank that receives. There is one mailbox, and this rank holds no LL slots or scratch.
    Sender(LocalRank),
    /// The local rank that sends. There is one mailbox.
    Receiver(LocalRank),
    /// Nobody: the piece touches no channel memory, and its sequence number is 0.
    Alone,
}

impl Role {
    /// The local ranks that `me`, one of `local_ranks`, shakes hands with.
    #[inline]
    pub fn peers(self, me: LocalRank, local_ranks: usize) -> impl Iterator<Item = LocalRank> {
        let range = match self {
            Self::Collective => 0..local_ranks as u16,
            Self::Sender(peer) | Self::Receiver(peer) => peer.0..peer.0 + 1,
            Self::Alone => 0..0,
        };
        range.map(LocalRank).filter(move |&local_rank| local_rank != me)
    }

    /// The number of the mailbox that `writer` fills.
    #[inline]
    pub fn slot(self, writer: LocalRank) -> usize {
        if self == Self::Collective { writer.index() } else { 0 }
    }
}

/// The sizes within a channel. Each is for one half, and a multiple of 128 bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    /// The mailboxes.
    pub mailboxes: Bytes,
    /// The LL slots. Each takes twice the chunk's size.
    pub ll: Bytes,
    /// The scratch. A slot there takes the chunk's size.
    pub scratch: Bytes,
}

impl Layout {
    /// Where a half's mailboxes start.
    #[inline]
    pub const fn mailboxes_at(&self, half: usize) -> Bytes {
        Bytes(COUNTER_SIZE + half * self.mailboxes.0)
    }

    /// Where a half's LL slots start.
    #[inline]
    pub const fn ll_at(&self, half: usize) -> Bytes {
        Bytes(self.mailboxes_at(2).0 + half * self.ll.0)
    }

    /// Where a half's scratch starts.
    #[inline]
    pub const fn scratch_at(&self, half: usize) -> Bytes {
        Bytes(self.ll_at(2).0 + half * self.scratch.0)
    }

    /// The size of the whole channel.
    pub const fn size(&self) -> Bytes {
        self.scratch_at(2)
    }
}

/// Equally spaced channels of an arena.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Channels {
    /// Whom the pieces shake hands with.
    pub role: Role,
    /// The sizes within each channel.
    pub layout: Layout,
    /// Where channel 0 is in this rank's arena.
    pub own: Bytes,
    /// Where channel 0 is in the peers' arenas.
    pub theirs: Bytes,
    /// The distance from one channel to the next.
    pub stride: Bytes,
    /// How many channels there are, at least 1.
    pub count: u32,
    /// The channel of piece 0. Later pieces take the next ones, and wrap around.
    pub first: u32,
    /// The network tag of channel 0's stream 0. Each channel has a tag per stream.
    pub tag: u32,
}

impl Channels {
    /// The channel that `piece` uses.
    #[inline]
    pub fn of_piece(&self, piece: u32) -> u32 {
        (self.first + piece) % self.count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_keeps_all_64_bits_of_its_addresses() {
        let header = Header { signature: [1, 2, 3], buffers: Some([0xff00_1234_5678_9abc, 0x81 << 56 | 7]) };
        assert_eq!(Header::from_words(header.to_words(0x1ff), 0x1ff), Some(header));
    }

    #[test]
    fn a_header_with_one_old_word_has_not_arrived() {
        let header = Header { signature: [1, 2, 3], buffers: None };
        for stale in 0..Header::WORDS {
            let mut words = header.to_words(256);
            words[stale] = header.to_words(254)[stale];
            assert_eq!(Header::from_words(words, 256), None);
        }
    }
}
