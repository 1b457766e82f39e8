//! The steps that work on whole rows: RMSNorm, and moving tokens to experts and back. Their arguments are the call's
//! [operands](crate::exec::operands), which also lay down their arithmetic and their memory.

use serde::{Deserialize, Serialize};

use super::StepKinds;

/// How much of RMSNorm an [`Action::Normalize`](super::Action::Normalize) does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Norm {
    /// The sources add up to the ranks' sum. The step adds the residual, works out each row's factors, and writes the call's
    /// results. The transfer's targets, which are scratch, get the new residual and those factors.
    Measure,
    /// The source is scratch that a [`Self::Measure`] has written. The step only writes the call's results.
    Apply,
}

/// A step whose extents are counts in device memory. Each piece of the work does its share, and no piece of a launch
/// reads what another of that launch writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Routing {
    /// Checks the counts of an all-to-all, and writes the table of its parts. It has one piece.
    ListParts,
    /// Tallies the choices of each piece's tokens, for a [`Self::SendTokens`] of as many pieces. That can also do without,
    /// but each of its pieces must then read the choices of all earlier ones.
    CountTokens,
    /// Writes each token of the input to the box of every rank that holds one of its experts, or tells that rank where to
    /// read it.
    SendTokens,
    /// Sorts the tokens in this rank's boxes by expert, into the output.
    ReceiveTokens,
    /// Writes each row of the input back to the rank whose token it answers, or tells that rank where to read it.
    SendRows,
    /// Adds up each token's rows, times their weights, into the output.
    ReceiveRows,
}

impl Routing {
    /// Whether the step reads what the local ranks' earlier launches wrote, and so starts by waiting for their headers.
    /// Until they raise their flag 0, they may read what this rank has lent, as in a direct plan.
    pub const fn receives(self) -> bool {
        matches!(self, Self::ReceiveTokens | Self::ReceiveRows)
    }

    pub(super) const fn needs(self) -> StepKinds {
        if matches!(self, Self::ListParts) { StepKinds::DEVICE_COUNTS } else { StepKinds::EXPERTS }
    }
}
