//! The sizes that suit accelerators which meet in host memory.
//!
//! An executor's [`Limits`] are for scratch in its own memory, where polls and counters cost next to nothing. In host
//! memory each of them is a round trip over PCIe, on the same wires as the data.

use weftline_hal_core::exec::Limits;
use weftline_hal_core::links::LinkKind;
use weftline_hal_core::topology::{Domain, Topology};
use weftline_hal_core::{Bytes, LocalRank};

/// These fill PCIe in both directions. Each further one polls, and counts its end in a word that all of them update in turn.
const MOST_PIECES: u32 = 16;
/// About what a piece copies over PCIe during the round trips of its handshake.
const PIECE_SIZE: Bytes = Bytes::kib(64);
/// A piece's first round only writes and its last only reads. Short rounds keep both directions busy for longer.
const ROUND_SIZE: Bytes = Bytes::kib(128);
/// A rank that waits for LL packets reads all of them again and again, at twice the data's size. Beyond this much for
/// each piece, a fence and one polled flag take less time.
const LL_SIZE: Bytes = Bytes::kib(16);

/// The limits by which to plan on `topology`, for executors that have `limits`.
pub(crate) fn limits_on(topology: &Topology, mut limits: Limits) -> Limits {
    let is_in_host_memory = |domain: &Domain| {
        domain.ranks().len() > 1 && domain.link(LocalRank(0), LocalRank(1)).kind == LinkKind::HostMemory
    };
    if topology.domains().iter().any(is_in_host_memory) {
        limits.parallelism = limits.parallelism.min(MOST_PIECES);
        limits.piece_size = limits.piece_size.max(PIECE_SIZE);
        limits.round_size = limits.round_size.min(ROUND_SIZE);
        limits.ll_size = limits.ll_size.min(LL_SIZE);
    }
    limits
}
