//! Choosing by measured times, and fixing the choice so that times can be measured.

use weftline_hal_core::{Bytes, Collective, Error, Result};

use super::select::Choice;
use super::{CallShape, Selector};
use crate::topology_facts::tuning::Candidate;

impl Selector {
    /// The candidate that was measured to be the fastest, among those that can serve the call.
    pub(crate) fn measured_best(&self, shape: &CallShape) -> Option<Choice> {
        use Collective::{AllReduce, Broadcast, Reduce};
        // The times are those of even calls that had all channels to themselves, and no norm.
        if shape.uneven || shape.calls > 1 || shape.row.is_some() || shape.width < self.geometry.channels {
            return None;
        }
        let parts =
            if matches!(shape.collective, AllReduce | Broadcast | Reduce) { 1 } else { self.facts.size };
        let size = Bytes(shape.count.bytes(shape.data_type).0.saturating_mul(parts as usize));
        let ranking = self.timings.ranking(shape.collective, size);
        let is_allowed =
            |candidate: &Candidate| !self.excluded.contains(shape.collective, candidate.algorithm);
        ranking.into_iter().filter(is_allowed).find_map(|candidate| self.as_candidate(candidate, shape).ok())
    }

    pub(super) fn as_candidate(&self, candidate: Candidate, shape: &CallShape) -> Result<Choice> {
        self.best_among(candidate.algorithm, shape, |ll| ll == candidate.ll).map_err(|why| {
            Error::unsupported(format!("{candidate} cannot serve this {}: {why}", shape.collective))
        })
    }
}
