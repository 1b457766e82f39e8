//! What a program needs to time the candidates of each call, and to keep the result.

use weftline_hal_core::Result;

use super::Communicator;
use crate::topology_facts::Model;
use crate::topology_facts::tuning::{Candidate, Timings};

impl Communicator {
    /// Makes later collectives run as `candidate`, or with `None` as they did at first. A call that the candidate
    /// cannot serve is refused. Every rank must pin the same candidate between the same two calls, or they get a
    /// mismatch.
    pub fn pin(&self, candidate: Option<Candidate>) -> Result<()> {
        self.take_turn().map(|mut builder| builder.pin(candidate))
    }

    /// This communicator's model, with `timings` for jobs of this one's shape. The model keeps the times that it
    /// has for other shapes and other collectives.
    pub fn tuned_model(&self, timings: Timings) -> Model {
        self.config.model.with_timings(&self.shape, timings)
    }
}
