//! The arguments of a call beyond its input and output: those of RMSNorm, of experts, and of counts in device memory.
//!
//! They are a list of words that starts with an [`OperandsRecord`]. The record of the plan's steps follows it.
//!
//! # RMSNorm
//!
//! Chunks and parts are whole rows. With `s` the ranks' sum as the element type, every backend computes these bits, in
//! `f32` and with no fused multiply-add:
//!
//! ```text
//! r      = s + residual, rounded to the element type (s, if there is no residual)
//! factor = 1 / sqrt(sum(r * r) / width + epsilon)
//! y      = (r * factor) * (weight + bias)
//! scale  = max(max|r * (weight + bias)| * factor, LEAST_PEAK) / 448      if there is one for each row
//! output = y, or y * (1 / scale) as e4m3
//! ```
//!
//! The squares are added as a balanced tree of neighbours, over the row padded with zeroes to a power of two. Any number
//! of threads can share that out and get the same bits.
//!
//! A row in scratch has its *factors*, `factor` and `scale`, in the same half of the channel: those of row `i` of slot
//! `n` are the `n * rows per chunk + i`th pair from [`NormRecord::factors_at`].
//!
//! # Experts
//!
//! Each rank has a *workspace* with the layout of an [`ExpertsRecord`], which its link domain maps. Senders write to its
//! *inbox*. What goes to another domain is put in the sender's own *outbox*, from which an all-to-all takes it.
//!
//! Tokens travel in one *box* per pair of ranks. A box starts with its number of records, as a `u64`. For each of the
//! receiver's experts, two `u32` follow: how many of the sender's tokens chose it, and where the rows for those start
//! when they come back. A record is a token, its scales if it is quantised, a word, and its *routes*. If that word is not 0,
//! the token is *lent*: the receiver reads it at that address instead. A route is the expert above [`INDEX_BITS`] bits
//! that count the sender's earlier tokens for that expert, or all ones for none.
//!
//! The host cannot see in which order graphs replay, so each send has a *stamp*: twice its number, plus 1 if it sends rows.
//! A workspace starts with the address of each rank's, or 0 for another domain's. Each linked rank's last stamp follows,
//! and then the stamp that this rank last received. A send needs its last to have been received, and a receive needs equal,
//! new stamps of its own kind.
//!
//! Rows come back in the order of expert and token. A token is quantised in groups of [`SCALE_GROUP`], each with the
//! scale `max(max|x|, LEAST_PEAK) / 448`, to `x * (1 / scale)`.

use std::ops::Range;

use bytemuck::Pod;

use super::Call;
use super::image::declare::{codes, records};
use crate::{Address, Bytes};

/// The most elements in a row of RMSNorm.
pub const MOST_WIDTH: usize = 1 << 15;
/// The most experts, and the most ranks that share them.
pub const MOST_EXPERTS: usize = 1024;
/// The most experts that one token chooses.
pub const MOST_CHOICES: usize = 32;
/// A rank has at most this power of two of tokens.
pub const INDEX_BITS: u32 = 20;
/// The elements of a token that share a scale.
pub const SCALE_GROUP: usize = 128;
/// Keeps the scale of zeroes above zero.
pub const LEAST_PEAK: f32 = 1e-10;

codes! {
    /// Where the scale of a quantised output comes from.
    pub Scaling as Scaling {
        /// The output is not quantised.
        Unscaled,
        /// It is in the record.
        FixedScale,
        /// It is read from memory.
        ScaleInMemory,
        /// Each row gets its own, which is written to memory.
        ScalePerRow,
    }
    /// What is wrong with the data that a step has read. A fault of [`Cause::BadData`](super::status::Cause::BadData)
    /// has this and two numbers in place of the peer's signature.
    pub BadData as BadData {
        /// A token, and its choice.
        NoSuchExpert,
        /// The rows that are needed at least, and those that the buffer holds.
        TooManyRows,
        /// An expert, and its number of rows, which is above the room for one expert.
        ExpertOverflows,
        /// The tokens of the combine, and those of the dispatch.
        OtherTokens,
        /// A part, and its count.
        NegativeCount,
        /// The elements that the counts need, and those of the input.
        InputTooShort,
        /// The same for the output.
        OutputTooShort,
        /// The rank whose send or receive is missing.
        OutOfTurn,
    }
}

records! {
    /// The start of a call's operands.
    OperandsRecord as Operands {
        /// The address and the size in bytes of each further result, which a failure fills.
        results: [[u64; 2]; 3],
        /// The address of a table that replaces the call's parts, or 0. It has the offset of each part and then the count
        /// of each, as `u64`. A blocking executor whose memory is the host's gets listed parts instead.
        parts: u64,
        /// How many parts that table has.
        part_count: u64,
    }

    /// The operands of RMSNorm. Floats are given as their bits.
    NormRecord as NormOperands {
        /// The address of one row of weights.
        weight: u64,
        /// The address of the residual, or 0.
        residual: u64,
        /// The address of the scale that is read, or of those that are written.
        scales: u64,
        /// The elements in a row.
        width: u32,
        /// Where the factors start in a half's scratch.
        factors_at: u32,
        /// The rows in a chunk.
        chunk_rows: u32,
        /// Zero.
        unused: u32,
        /// What is added to the mean square.
        epsilon: u32,
        /// What is added to each weight.
        bias: u32,
        /// The scale, if it is fixed.
        scale: u32,
        /// A code of `Scaling`.
        scaling: u32,
    }

    /// The operands from which an all-to-all's parts are listed.
    CountsRecord as CountsOperands {
        /// The addresses of the `i64` counts to each rank, and of those from each.
        counts: [u64; 2],
        /// The elements in the input and in the output.
        lengths: [u64; 2],
        /// The elements for each unit of a count, at least 1.
        row: u64,
        /// The address of the table to write.
        table: u64,
        /// How many ranks there are.
        ranks: u64,
    }

    /// The operands of a step for experts. Fields that end in `_at` are offsets in a workspace. In a send, a word
    /// for each rank follows: the address at which that rank can read the input itself, or 0.
    ExpertsRecord as ExpertOperands {
        /// The address of this rank's workspace.
        workspace: u64,
        /// The table of parts for the all-to-all from outboxes to inboxes, in bytes.
        parts_at: u64,
        /// For each expert, the address of its first row for this rank, or 0 if its rows are in the inbox.
        lent_at: u64,
        /// For each expert and one more, where its rows for this rank start, as `u32`. The number of tokens follows.
        starts_at: u64,
        /// For each rank and each of this rank's experts, four `u32`: the first row, the number of rows, and where they
        /// start at that rank.
        segments_at: u64,
        /// The routes of this rank's tokens.
        routes_at: u64,
        /// Room for each piece's tallies, a `u32` for each expert and each rank. It is 0 in a send of tokens that no
        /// [count](crate::plan::Routing::CountTokens) has come before.
        tallies_at: u64,
        /// The inbox: a box from each rank, or the rows that have come back.
        inbox_at: u64,
        /// The outbox: a box for each rank, or rows in the order of rank, expert and token.
        outbox_at: u64,
        /// The distance from one box to the next.
        box_size: u64,
        /// The address of the tokens' choices, or of their weights.
        choices: u64,
        /// The address of the quantised rows' scales.
        scales: u64,
        /// The address of each local expert's `i32` number of rows.
        counts: u64,
        /// Where the records start in a box.
        head_size: u32,
        /// The distance from one record to the next.
        record_size: u32,
        /// Where the scales start in a record, or 0 if tokens are not quantised.
        record_scales: u32,
        /// Where the routes start in a record.
        record_routes: u32,
        /// How many experts there are.
        experts: u32,
        /// How many ranks there are.
        ranks: u32,
        /// This rank.
        rank: u32,
        /// The choices for each token.
        top_k: u32,
        /// The elements in a token.
        width: u32,
        /// Each expert's rows start at a multiple of this.
        align: u32,
        /// The distance from one expert's first row to the next's, or 0 if they are packed.
        rows_per_expert: u32,
        /// The call's tokens.
        tokens: u32,
        /// The rows that the call's buffer of rows holds.
        rows: u32,
        /// The size of a choice: 4 or 8 bytes.
        choice_size: u32,
    }
}

impl ExpertsRecord {
    /// The experts of `rank`.
    pub fn experts_of(&self, rank: u32) -> Range<u32> {
        rank * self.experts / self.ranks..(rank + 1) * self.experts / self.ranks
    }

    /// The rank that holds `expert`.
    pub fn rank_of(&self, expert: u32) -> u32 {
        ((expert + 1) * self.ranks - 1) / self.experts
    }
}

const HEAD_WORDS: usize = size_of::<OperandsRecord>() / 8;

impl Call {
    /// Gives the call its operands, in the memory of `room`. `rest` follows `record`.
    pub fn set_operands<R: Pod>(
        &mut self,
        mut room: Vec<u64>,
        head: OperandsRecord,
        record: &R,
        rest: impl IntoIterator<Item = u64>,
    ) {
        room.clear();
        for bytes in [bytemuck::bytes_of(&head), bytemuck::bytes_of(record)] {
            room.extend(bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes));
        }
        room.extend(rest);
        self.operands = room;
    }

    /// The record of the plan's steps, and the words that follow it.
    ///
    /// # Panics
    /// If the operands are too short for an `R`.
    pub fn operands<R: Pod>(&self) -> (&R, &[u64]) {
        let (record, rest) = self.operands[HEAD_WORDS..].split_at(size_of::<R>() / 8);
        (bytemuck::from_bytes(bytemuck::cast_slice(record)), rest)
    }

    pub(super) fn operands_head(&self) -> &OperandsRecord {
        bytemuck::from_bytes(bytemuck::cast_slice(&self.operands[..HEAD_WORDS]))
    }

    /// The memory beside the [results](Self::results) that a failure fills with all bits set.
    pub fn other_results(&self) -> impl Iterator<Item = (Address, Bytes)> {
        let head = (!self.operands.is_empty()).then(|| self.operands_head());
        let results = head.into_iter().flat_map(|head| head.results).filter(|&[_, size]| size != 0);
        results.map(|[address, size]| (Address(address), Bytes(size as usize)))
    }
}
