//! From a call to the plan that runs it, with the counts that the plan needs.
//!
//! Every choice here follows from facts that the ranks have agreed on, so all ranks choose alike.

mod cache;
mod excluded;
mod forced;
mod schedules;
mod select;
mod sizing;
mod tuned;

use std::sync::Arc;

use weftline_hal_core::exec::{Limits, Parts, Route};
use weftline_hal_core::plan::{Direction, Routing};
use weftline_hal_core::topology::Topology;
use weftline_hal_core::{Algorithm, Bytes, Collective, Count, DataType, Operator, Rank, Result};

use self::cache::Cache;
pub use self::excluded::Exclusions;
pub use self::forced::Algorithms;
use self::schedules::ScheduleWriter;
pub(crate) use self::select::parts;
pub(crate) use self::sizing::{Sizing, UNSTAGED_CHUNK};
use crate::algorithms::blocks::Passage;
use crate::geometry::Geometry;
use crate::topology_facts::tuning::{Candidate, Timings};
use crate::topology_facts::{Model, TopologyFacts};

/// The most schedules that are kept for collectives, and again for other calls.
const SCHEDULES: usize = 1024;
/// A piece that routes rows starts by reading tables, so it is worth as much data as this many others.
const ROUTED_PIECES: usize = 8;

/// The settings that steer the choice of algorithm, which are the same on all ranks.
#[derive(Clone, Debug, Default)]
pub(crate) struct Policy {
    pub forced: Algorithms,
    pub excluded: Exclusions,
    /// What was measured in a job of this shape.
    pub timings: Timings,
    pub reproducible: bool,
    pub model: Model,
    /// What multicast loads can reduce.
    pub multicast_reductions: Vec<(DataType, Operator)>,
}

/// A collective call, without its buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CallShape {
    pub collective: Collective,
    pub data_type: DataType,
    pub operator: Operator,
    pub root: Rank,
    /// The whole buffer for all-reduce, broadcast and reduce, and otherwise one rank's part: the
    /// greatest if they are uneven, but 0 for an uneven all-to-all, where no rank knows the greatest.
    pub count: Count,
    /// Whether there is a count per rank.
    pub uneven: bool,
    /// How many such calls are fused into one. With several, `count` is the greatest of theirs.
    pub calls: u32,
    /// The most channels to spread over.
    pub width: u32,
    /// The length of a row, if an all-reduce ends in RMSNorm.
    pub row: Option<Count>,
    /// The algorithm, if the call names its own.
    pub algorithm: Option<Algorithm>,
}

impl CallShape {
    /// An even call that has all channels to itself. It sums if it reduces, and its root is rank 0.
    pub fn new(collective: Collective, data_type: DataType, count: Count) -> Self {
        let (operator, root) = (Operator::Sum, Rank(0));
        Self {
            collective,
            data_type,
            operator,
            root,
            count,
            uneven: false,
            calls: 1,
            width: u32::MAX,
            row: None,
            algorithm: None,
        }
    }
}

/// All that a call's work needs from the planner.
#[derive(Clone, Debug)]
pub(crate) struct Schedule {
    pub algorithm: Algorithm,
    pub staged: Route,
    pub direct: Option<Route>,
    /// Whether `direct` is right when any of the ranks work in place.
    pub direct_in_place: bool,
    pub pieces: u32,
    /// The division into equal parts. The work of an uneven call replaces it with a list.
    pub parts: Parts,
    /// How many parts a call has.
    pub part_count: u32,
    /// Whether this is a send, or a receive, whose scratch is in the receiver's pool.
    pub is_pooled: bool,
    /// The route of a send over the network whose input the NIC can read.
    pub lending: Option<Route>,
    /// Equal on ranks whose schedules fit together.
    pub digest: u64,
    /// The model's time, or 0 for a call that moves nothing between ranks.
    pub predicted_us: f64,
}

/// Chooses how calls run, from what all ranks have agreed on.
pub(crate) struct Selector {
    pub facts: TopologyFacts,
    pub geometry: Geometry,
    pub limits: Limits,
    pub forced: Algorithms,
    excluded: Exclusions,
    timings: Timings,
    pub reproducible: bool,
    multicast_reductions: Vec<(DataType, Operator)>,
}

impl Selector {
    pub fn new(topology: Arc<Topology>, geometry: Geometry, limits: Limits, policy: Policy) -> Self {
        let Policy { forced, excluded, timings, reproducible, model, multicast_reductions } = policy;
        let model = model.under(topology.conditions());
        let facts = TopologyFacts::new(topology, model, geometry.channels);
        Self { facts, geometry, limits, forced, excluded, timings, reproducible, multicast_reductions }
    }
}

/// A call that is not a collective.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum TransferKind {
    Pair(Rank, Direction),
    Copy,
    Put(Rank),
    Blocks(Passage),
    Routing(Routing),
}

/// One rank's source of schedules. Looking up a recent schedule allocates nothing.
pub(crate) struct Planner {
    writer: ScheduleWriter,
    collectives: Cache<CallShape, Schedule>,
    transfers: Cache<(TransferKind, DataType, Count), Schedule>,
}

impl Planner {
    /// `limits` is the least that any rank's executor can do.
    pub fn new(
        topology: Arc<Topology>,
        rank: Rank,
        geometry: Geometry,
        limits: Limits,
        policy: Policy,
    ) -> Self {
        Self::sharing(Arc::new(Selector::new(topology, geometry, limits, policy)), rank)
    }

    /// A planner over facts that other ranks' planners may use too.
    pub fn sharing(selector: Arc<Selector>, rank: Rank) -> Self {
        let writer = ScheduleWriter::new(selector, rank);
        Self { writer, collectives: Cache::new(SCHEDULES), transfers: Cache::new(SCHEDULES) }
    }

    pub fn selector(&self) -> &Arc<Selector> {
        &self.writer.selector
    }

    /// Makes collectives run as `candidate` from now on, or with `None` as the selector chooses.
    pub fn pin(&mut self, candidate: Option<Candidate>) {
        (self.writer.pinned, self.collectives) = (candidate, Cache::new(SCHEDULES));
    }

    #[inline]
    pub fn collective(&mut self, shape: &CallShape) -> Result<&Schedule> {
        self.collectives.get_or_try(shape, || self.writer.collective(shape))
    }

    /// A send from the input to another rank, or the receive into the output. The two ends may be in
    /// different groups, so a group's width plays no part.
    #[inline]
    pub fn pair(
        &mut self,
        peer: Rank,
        direction: Direction,
        data_type: DataType,
        count: Count,
    ) -> Result<&Schedule> {
        let key = (TransferKind::Pair(peer, direction), data_type, count);
        self.transfers.get_or_try(&key, || self.writer.pair(peer, direction, data_type, count))
    }

    /// A copy from the input to the output, which uses no channel memory.
    #[inline]
    pub fn copy(&mut self, data_type: DataType, count: Count) -> &Schedule {
        self.transfers
            .get_or(&(TransferKind::Copy, data_type, count), || self.writer.copy(data_type, count, u32::MAX))
    }

    /// How many pieces a copy of `size` has.
    pub fn copy_pieces(&self, size: Bytes) -> u32 {
        let Selector { limits, geometry, .. } = &*self.writer.selector;
        sizing::pieces(limits, size.0, geometry.channels)
    }

    /// One piece that moves up to `room` blocks, which its work lists.
    #[inline]
    pub fn blocks(&mut self, passage: Passage, data_type: DataType, room: usize) -> &Schedule {
        let key = (TransferKind::Blocks(passage), data_type, Count(room));
        self.transfers.get_or(&key, || self.writer.blocks(passage, data_type, room))
    }

    /// A step that moves about `volume` bytes, by counts in device memory.
    pub fn routing(&mut self, routing: Routing, volume: usize) -> &Schedule {
        let Selector { limits, geometry, .. } = &*self.writer.selector;
        let pieces = sizing::pieces(limits, volume / ROUTED_PIECES, geometry.channels);
        let key = (TransferKind::Routing(routing), DataType::U8, Count(pieces as usize));
        self.transfers.get_or(&key, || self.writer.routing(routing, pieces))
    }

    /// The input as network messages, which the peer's proxy receives without a plan.
    #[inline]
    pub fn put(&mut self, peer: Rank, data_type: DataType, count: Count) -> Result<&Schedule> {
        self.transfers.get_or_try(&(TransferKind::Put(peer), data_type, count), || {
            self.writer.put(peer, data_type, count)
        })
    }
}
