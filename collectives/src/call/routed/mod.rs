//! Operations whose counts are in device memory. Each takes several launches, and a launch reads the counts that the one
//! before it has written, so the host never has to.

mod counted;
mod exchange;
mod experts;
mod launches;

use weftline_hal_core::exec::Work;
use weftline_hal_core::plan::Routing;
use weftline_hal_core::{Address, Algorithm, Collective, Count, DataType, Operator, Rank, Result, Signature};

pub use self::counted::DeviceCounts;
use self::experts::ExpertCall;
pub use self::experts::{ExpertIndex, ExpertRows};
pub(crate) use self::launches::{Launches, TableReader};
use super::Caller;
use super::buffers::Buffers;
use super::lower::{LaunchBuilder, plain_work};
use super::operand::Operand;
use super::operation::Deadline;
use crate::digest::digest;
use crate::geometry::Geometry;

/// The arguments of such an operation.
#[derive(Clone, Copy)]
pub(super) enum Routed<'a> {
    /// The counts to each rank and from each, in rows of so many elements.
    Counted([Operand; 2], usize),
    Experts(ExpertCall<'a>),
}

impl Routed<'_> {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Counted(..) => Collective::AllToAllCounted.name(),
            Self::Experts(call) => call.name(),
        }
    }
}

/// What all launches of one operation have in common.
#[derive(Clone, Copy)]
struct Identity {
    collective: Collective,
    data_type: DataType,
    row: Count,
    /// Whatever else the ranks must agree on.
    digest: u64,
    deadline: Deadline,
}

impl Identity {
    /// The signature of the launch that has the number `phase` in the whole operation.
    fn signature(&self, phase: u64, schedule_digest: u64) -> Signature {
        Signature {
            collective: self.collective,
            data_type: self.data_type,
            operator: Operator::Sum,
            algorithm: Algorithm::OneShot,
            root: Rank(0),
            count: self.row,
            digest: digest([self.digest, phase, schedule_digest]),
        }
    }
}

impl LaunchBuilder {
    pub(super) fn routed(
        &mut self,
        caller: &Caller<'_>,
        routed: &Routed<'_>,
        deadline: Deadline,
        buffers: &Buffers<'_>,
    ) -> Result<()> {
        match routed {
            Routed::Counted(counts, row) => self.counted(caller, *counts, *row, deadline, buffers),
            Routed::Experts(call) => self.experts(caller, call, deadline),
        }
    }

    /// The work of a step that moves about `volume` bytes, still without buffers. Ranks must give the same volume for a
    /// receiving step.
    fn routing_work(
        &mut self,
        caller: &Caller<'_>,
        identity: &Identity,
        routing: Routing,
        volume: usize,
    ) -> Work {
        let schedule = self.planner.routing(routing, volume);
        let channels = match routing.receives() {
            true => caller.geometry.collective_channels(0),
            false => Geometry::bare_channels(caller.geometry.channels, 0),
        };
        let signature = identity.signature(0, schedule.digest);
        let mut work = plain_work(schedule, channels, signature, Address(0), Address(0));
        identity.deadline.apply(&mut work.call);
        work
    }
}
