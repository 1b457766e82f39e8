//! What one collective asks of the planner: which algorithms it may use, and how many workers.

use std::num::NonZeroUsize;

use weftline_hal_core::{Algorithm, Error, Result};

use super::Operation;
use crate::planner::{CallShape, Planner};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Steering {
    /// A bit for each algorithm that the call may use, if it has named any.
    algorithms: Option<u8>,
    /// Whether the call is refused if none of those can serve it.
    is_required: bool,
    max_workers: Option<u16>,
    /// The count of the all-reduce of which the call is [one part](Operation::as_one_part).
    pub whole: Option<NonZeroUsize>,
}

impl Steering {
    #[inline]
    pub fn is_set(self) -> bool {
        self != Self::default()
    }

    /// `shape` with the call's limit, and with the fastest of the call's algorithms if the planner would take another.
    #[cold]
    pub fn apply(self, planner: &mut Planner, mut shape: CallShape) -> Result<CallShape> {
        shape.width = shape.width.min(self.max_workers.map_or(u32::MAX, u32::from));
        let Some(bits) = self.algorithms else { return Ok(shape) };
        let is_named = |algorithm: Algorithm| bits >> algorithm as u8 & 1 != 0;
        if planner.collective(&shape).is_ok_and(|usual| is_named(usual.algorithm)) {
            return Ok(shape);
        }
        let (mut best, mut refusal) = (None, Error::unsupported("the call allows no algorithm"));
        for &algorithm in Algorithm::ALL.iter().filter(|&&algorithm| is_named(algorithm)) {
            let shape = CallShape { algorithm: Some(algorithm), ..shape };
            match planner.collective(&shape).map(|schedule| schedule.predicted_us) {
                Ok(time) if best.is_none_or(|(_, least)| time < least) => best = Some((shape, time)),
                Ok(_) => {}
                Err(error) => refusal = error,
            }
        }
        best.map(|(shape, _)| shape).or((!self.is_required).then_some(shape)).ok_or(refusal)
    }
}

/// These steer one collective, and have no effect on a fused norm, on experts or on other operations. All ranks must give
/// the call the same, or they get a mismatch.
impl Operation<'_> {
    /// Runs the collective with one of `algorithms`, whatever the communicator forces. If none of them can serve it, the
    /// call is refused.
    pub fn require(mut self, algorithms: &[Algorithm]) -> Self {
        self = self.prefer(algorithms);
        self.steering.is_required = true;
        self
    }

    /// Like [`Self::require`], but if none of `algorithms` can serve the collective, it runs as usual.
    pub fn prefer(mut self, algorithms: &[Algorithm]) -> Self {
        let bits = algorithms.iter().fold(0, |bits, &algorithm| bits | 1 << algorithm as u8);
        (self.steering.algorithms, self.steering.is_required) = (Some(bits), false);
        self
    }

    /// Gives the collective at most this many workers, and at least one. On a GPU, a worker is a block.
    pub fn max_workers(mut self, workers: u32) -> Self {
        self.steering.max_workers = Some(workers.clamp(1, u16::MAX.into()) as u16);
        self
    }
}
