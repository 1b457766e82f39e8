//! The parameter of the kernel for a short all-reduce with RMSNorm.

use super::declare::records;
use super::fast::{BlockShape, FAST_RANKS, OneShotLaunch, Resolver};
use crate::exec::operands::{NormRecord, OperandsRecord};
use crate::exec::{Binding, Work};
use crate::plan::Kind;
use crate::{Bytes, DataType};

/// The most words of 8 bytes that a thread of that kernel holds.
pub(super) const NORM_DEPTH: usize = 4;
/// The most blocks that share a row.
pub const MOST_SPREAD: u32 = 8;
/// A row in registers is padded to at least this power of two of words.
pub(super) const LEAST_LEAF_SHIFT: u32 = 6;

records! {
    /// The parameter of the one-shot LL all-reduce with RMSNorm.
    NormLaunch as NormLaunch {
        /// The all-reduce.
        sum: OneShotLaunch,
        /// The call's results.
        head: OperandsRecord,
        /// The norm.
        norm: NormRecord,
        /// An LL slot of this rank's that the plan does not use, through which the blocks of a piece share their sums.
        partials: u64,
        /// The rows of the call.
        rows: u32,
        /// Zero.
        unused: u32,
        /// The logarithm of the number of blocks for each piece. With several, a piece has one row.
        spread_shift: u32,
        /// The logarithm of the words that a block has of each row, padding included.
        segment_shift: u32,
    }
}

impl NormLaunch {
    /// The parameter for a launch of `work`. Workers beyond the number of pieces share the pieces' rows.
    pub fn of(binding: &Binding, work: &[Work], shape: BlockShape) -> Option<Self> {
        let [only @ Work { call, staged, pieces, channels, workers, .. }] = work else { return None };
        let Kind::OneShotLlNorm([send, sum]) = staged.plan.kind() else { return None };
        let (&head, &norm) = (call.operands_head(), call.operands::<NormRecord>().0);
        let (at, spread) = (Resolver { binding, work: only }, workers.count / pieces);
        let (words, rows) = (norm.width as usize / 4, norm.chunk_rows);
        let (segment, chunk) = (
            words.next_power_of_two().max(1 << LEAST_LEAF_SHIFT) / spread.max(1) as usize,
            at.bytes(staged.chunk)?,
        );
        let partials = 2 * (binding.arenas.len() - 1) * chunk as usize;
        let can_spread = rows == 1 && partials + 16 * spread as usize <= channels.layout.ll.0;
        let fits = matches!(call.signature.data_type, DataType::F16 | DataType::Bf16)
            && norm.width.is_multiple_of(4)
            && (norm.weight | norm.residual).is_multiple_of(8)
            && (channels.first, workers.count) == (0, spread * pieces)
            && *pieces <= channels.count
            && call.parts.longest().0.div_ceil(staged.chunk.0) == *pieces as usize
            && (spread == 1 || (spread.is_power_of_two() && spread <= MOST_SPREAD && can_spread))
            && (1 << LEAST_LEAF_SHIFT..=NORM_DEPTH * shape.threads).contains(&segment)
            && shape.threads >= FAST_RANKS.max(MOST_SPREAD as usize);
        let sum = OneShotLaunch::between(at, send, sum).filter(|_| fits)?;
        Some(Self {
            sum,
            head,
            norm,
            partials: (at.ll_area(binding.me) + Bytes(partials)).0,
            rows: sum.size / (2 * norm.width),
            unused: 0,
            spread_shift: spread.ilog2(),
            segment_shift: segment.ilog2(),
        })
    }
}
