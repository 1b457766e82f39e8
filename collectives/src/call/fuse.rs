//! Fuses the short collectives of a group, so that they share one plan, one handshake and one set of flags.
//!
//! Whether calls fuse follows from their kinds and counts alone, so all ranks decide alike.

use weftline_hal_core::exec::{Call, Parts, Span};
use weftline_hal_core::plan::Part;
use weftline_hal_core::{Address, Bytes, Collective, Count, Operator};

use super::Caller;
use super::arguments::Sides;
use super::buffers::Side;
use super::operation::Deadline;
use crate::planner::{self, CallShape};

/// The longest call that is fused. A longer one spends little of its time on the handshake, and may have a zero-copy plan.
const LONGEST_CALL: Bytes = Bytes::kib(256);
/// The most calls, and the most data, in one plan. More would only shorten the chunks.
const MOST_CALLS: usize = 64;
const MOST_DATA: Bytes = Bytes::mib(1);

/// A collective whose arguments have been checked.
#[derive(Clone, Copy)]
pub(super) struct Checked {
    pub shape: CallShape,
    pub sides: Sides,
    /// About the bytes that it moves.
    pub weight: u128,
    pub deadline: Deadline,
}

impl Checked {
    /// Whether the call may share a plan. A factor or a list of counts belongs to one call.
    pub fn may_fuse(&self) -> bool {
        let CallShape { operator, count, uneven, .. } = self.shape;
        self.weight <= LONGEST_CALL.0 as u128 && count.0 != 0 && !uneven && operator != Operator::PreMulSum
    }

    /// Whether the two differ at most in their counts and buffers.
    pub fn is_like(&self, other: &Self) -> bool {
        self.shape == CallShape { count: self.shape.count, ..other.shape }
    }
}

pub(super) fn weight(calls: &[Checked]) -> u128 {
    calls.iter().map(|call| call.weight).sum()
}

/// Whether `calls` are enough for one plan, in a group in which each channel has `share` of the weight to carry.
pub(super) fn is_full(calls: &[Checked], share: u128) -> bool {
    calls.len() == MOST_CALLS || weight(calls) >= share.min(MOST_DATA.0 as u128)
}

/// The shape of the plan that runs all of `calls`, which must be alike.
pub(super) fn shape(calls: &[Checked], width: u32) -> CallShape {
    let count = calls.iter().map(|call| call.shape.count).max().unwrap_or_default();
    CallShape { count, calls: calls.len() as u32, width, ..calls[0].shape }
}

/// Makes the buffers of `calls` the parts of `fused`, in the order of [`FusedParts`](crate::algorithms::FusedParts).
/// The lowest of the inputs serves as the input, and each part's offset reaches from there. So it is with the outputs.
pub(super) fn join_buffers(
    fused: &mut Call,
    caller: &Caller<'_>,
    calls: &[Checked],
    parts_per_call: u32,
    mut spans: Vec<Span>,
) {
    use Collective::{AllGather, Gather, ReduceScatter, Scatter};
    let CallShape { collective, data_type, .. } = calls[0].shape;
    for is_output in [false, true] {
        let side_of = |call: &Checked| if is_output { call.sides.output } else { call.sides.input };
        let used = calls.iter().map(side_of).filter(|side| side.count.0 != 0);
        let lowest = Address(used.map(|side| side.address.0).min().unwrap_or(0));
        let is_one_part = match is_output {
            true => matches!(collective, ReduceScatter | Scatter),
            false => matches!(collective, AllGather | Gather),
        };
        for call in calls {
            let Side { address, .. } = side_of(call);
            let start = address.0.saturating_sub(lowest.0) as usize / data_type.size().0;
            let (parts, has_result) =
                (planner::parts(&call.shape, parts_per_call), call.sides.result(collective).0 != 0);
            spans.extend((0..parts_per_call).map(|part| {
                let Span { offset, count } = parts.span(Part(part));
                // A transfer takes its length from the input's part. The output's says what a failure overwrites.
                let counts = !is_output || (has_result && (!is_one_part || part == caller.rank.0));
                Span {
                    offset: Count(start + if is_one_part { 0 } else { offset.0 }),
                    count: if counts { count } else { Count(0) },
                }
            }));
        }
        spans.push(Span::default());
        *(if is_output { &mut fused.output } else { &mut fused.input }) = lowest;
    }
    (fused.parts, fused.lists_results) = (Parts::Listed(spans), true);
}
