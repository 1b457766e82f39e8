//! Turns one communicator's operations into work for its executor.

use std::collections::HashMap;
use std::sync::Arc;

use weftline_hal_core::exec::channel::Channels;
use weftline_hal_core::exec::{Call, Parts, PeerArguments, Scalar, Span, Work};
use weftline_hal_core::plan::{Direction, Plan};
use weftline_hal_core::{
    Address, Algorithm, Collective, Count, DataType, Error, LocalRank, Operator, Rank, Result, Signature,
};

use super::Caller;
use super::arguments::overlap;
use super::buffers::{Buffers, Side};
use super::division::Division;
use super::fuse::{self, Checked};
use super::offer::{offer_buffers, offer_symmetric_buffers};
use super::operation::{Deadline, Kind, Operation, Reduction};
use super::routed::Launches;
use super::steering::Steering;
use super::transfers::Lists;
use super::work_list::{Track, WorkList};
use crate::digest::digest;
use crate::geometry::Geometry;
use crate::planner::{CallShape, Planner, Schedule, Selector};
use crate::sync::lock;
use crate::topology_facts::tuning::Candidate;

/// Prepares a communicator's launches. Its lists are reused from one launch to the next, so that a warm call
/// allocates nothing.
pub(crate) struct LaunchBuilder {
    pub(super) planner: Planner,
    pub work_list: WorkList,
    /// The launches of an operation that takes several. The work list is empty until the first of them.
    pub launches: Launches,
    /// The one-step plans of waits, by the local rank awaited, and under `None` that of signals.
    pub(super) counter_plans: HashMap<Option<Option<LocalRank>>, Arc<Plan>>,
    pub(super) lists: Lists,
    /// This rank's sends to itself, and its receives from itself.
    pub(super) loops: [Vec<(DataType, Side)>; 2],
    /// The group's latest short collectives, which wait for others to fuse with.
    waiting: Vec<Checked>,
    /// Set if the last launch was a single collective whose work can be reused for any call with the same key.
    repeat_key: Option<RepeatKey>,
    /// Whether the last collective has a zero-copy plan. Its work can then be reused only while no buffer is
    /// registered, since other buffers might qualify for that plan.
    has_direct_plan: bool,
    /// The model's time for the slowest of the launch's calls, which run side by side.
    pub predicted_us: f64,
}

/// All of an even collective but its addresses and its factor. Calls with equal keys get the same plan.
#[derive(Clone, Copy, PartialEq, Eq)]
struct RepeatKey {
    kinds: (Collective, DataType, Operator),
    root: Rank,
    lengths: [Count; 2],
    is_one_buffer: bool,
}

impl RepeatKey {
    #[inline]
    fn new(collective: Collective, reduction: Reduction, root: Rank, buffers: &Buffers<'_>) -> Self {
        let (kinds, lengths) = (
            (collective, buffers.data_type, reduction.operator),
            [buffers.input.count, buffers.output.count],
        );
        Self { kinds, root, lengths, is_one_buffer: buffers.is_one_buffer }
    }
}

/// Where a collective stands among those that are issued together.
#[derive(Default)]
pub(super) struct GroupPosition {
    index: u64,
    of: u64,
    /// The sum of the weights of all the group's collectives.
    weight: u128,
    next_channel: u32,
    /// The key of the group's latest collective, if its work can be reused.
    repeat_key: Option<RepeatKey>,
}

/// Work with one plan, no result and no arguments for its peers. The workers are handed out later.
pub(super) fn plain_work(
    schedule: &Schedule,
    channels: Channels,
    signature: Signature,
    input: Address,
    output: Address,
) -> Work {
    let call = Call::new(signature, input, output, schedule.parts.clone());
    let mut work = Work::new(call, schedule.staged.clone(), channels);
    work.pieces = schedule.pieces;
    work
}

/// The signature of a call that has no operator and no root.
pub(super) fn plain_signature(
    collective: Collective,
    data_type: DataType,
    count: Count,
    schedule: &Schedule,
) -> Signature {
    let (algorithm, digest) = (schedule.algorithm, schedule.digest);
    Signature { collective, data_type, operator: Operator::Sum, algorithm, root: Rank(0), count, digest }
}

impl LaunchBuilder {
    pub fn new(planner: Planner) -> Self {
        Self {
            planner,
            work_list: WorkList::default(),
            launches: Launches::default(),
            counter_plans: HashMap::new(),
            lists: Lists::default(),
            loops: Default::default(),
            waiting: Vec::new(),
            repeat_key: None,
            has_direct_plan: false,
            predicted_us: 0.0,
        }
    }

    pub fn pin(&mut self, candidate: Option<Candidate>) {
        self.planner.pin(candidate);
        self.forbid_repeat();
    }

    pub fn algorithm(&mut self, shape: &CallShape) -> Result<Algorithm> {
        Ok(self.planner.collective(shape)?.algorithm)
    }

    pub fn selector(&self) -> &Arc<Selector> {
        self.planner.selector()
    }

    /// Points the last launch's work at the buffers of `operation`, if their keys are equal, and says whether it
    /// did. Loops make the same short call again and again, and building its work takes about as long as running
    /// it.
    #[inline]
    pub fn repeat(&mut self, caller: &Caller<'_>, operation: &Operation<'_>) -> bool {
        let Operation {
            kind: Kind::Collective { collective, reduction, root, division: Division::Even },
            ref buffers,
            deadline,
            steering,
        } = *operation
        else {
            return false;
        };
        let is_alike = self.repeat_key == Some(RepeatKey::new(collective, reduction, root, buffers))
            && !steering.is_set()
            && (!self.has_direct_plan || lock(&caller.memory.registry).is_empty());
        let (true, [Work { call, .. }]) = (is_alike, self.work_list.as_mut_slice()) else { return false };
        let sides = caller.sides(collective, root, Division::Even, buffers, &mut Vec::new());
        // A call with bad arguments is left to `lower`, which reports the error.
        let (Ok(sides), Ok(scalar)) = (sides, caller.scalar(reduction, buffers.data_type)) else {
            return false;
        };
        (call.input, call.output, call.scalar) = (sides.input.address, sides.output.address, scalar);
        call.result = sides.result(collective);
        deadline.apply(call);
        self.trace(caller.rank);
        true
    }

    /// Makes the next call build its work afresh, even if it is like the last.
    pub fn forbid_repeat(&mut self) {
        self.repeat_key = None;
    }

    /// Lets go of what the launched work keeps alive. Work that can be repeated keeps nothing alive, so it stays in
    /// the list.
    #[inline]
    pub fn release_work(&mut self) {
        if self.repeat_key.is_none() {
            self.work_list.clear();
            self.launches.clear();
        }
    }

    #[inline]
    fn trace(&self, rank: Rank) {
        for work in self.work_list.as_slice() {
            tracing::trace!(
                rank = rank.0,
                pieces = work.pieces,
                direct = work.direct.is_some(),
                "{}",
                work.call.signature
            );
        }
    }

    /// Checks `operations` and makes their work. All must be for the communicator of `caller`.
    pub fn lower<'a, 'b: 'a>(
        &mut self,
        caller: &Caller<'_>,
        operations: impl Iterator<Item = &'a Operation<'b>> + Clone,
    ) -> Result<()> {
        (self.repeat_key, self.predicted_us) = (None, 0.0);
        self.work_list.clear();
        self.launches.clear();
        self.loops.iter_mut().for_each(Vec::clear);
        self.waiting.clear();
        let mut position = GroupPosition::default();
        for operation in operations
            .clone()
            .filter(|operation| matches!(operation.kind, Kind::Collective { .. } | Kind::Norm(_)))
        {
            position.of += 1;
            position.weight += weight(operation, caller);
        }

        for operation @ &Operation { ref kind, ref buffers, deadline, steering } in operations {
            let (outcome, name) = match *kind {
                Kind::Collective { collective, reduction, root, division } => {
                    let call = (collective, reduction, root, division, deadline, steering);
                    (
                        self.collective(caller, call, buffers, weight(operation, caller), &mut position),
                        collective.name(),
                    )
                }
                Kind::Pair { peer, direction } => {
                    let name = if direction == Direction::Send { "send" } else { "receive" };
                    (self.pair(caller, peer, direction, deadline, buffers), name)
                }
                Kind::OneSided { window, peer, action } => {
                    (self.one_sided(caller, window, peer, action, deadline, buffers), action.into())
                }
                Kind::Norm(ref norm) => (
                    self.norm(caller, (norm, deadline), buffers, weight(operation, caller), &mut position),
                    Collective::AllReduceRmsNorm.name(),
                ),
                Kind::Routed(ref routed) => (
                    self.routed(caller, routed, deadline, buffers).inspect_err(|_| self.launches.clear()),
                    routed.name(),
                ),
            };
            outcome.map_err(|error| error.during(name))?;
        }
        self.fuse_waiting(caller, &mut position)?;
        self.close_loops(caller.geometry)?;
        self.repeat_key =
            position.repeat_key.filter(|_| position.of == 1 && self.work_list.as_slice().len() == 1);
        self.trace(caller.rank);
        Ok(())
    }

    #[inline]
    fn collective(
        &mut self,
        caller: &Caller<'_>,
        (collective, reduction, root, division, deadline, steering): (
            Collective,
            Reduction,
            Rank,
            Division<'_>,
            Deadline,
            Steering,
        ),
        buffers: &Buffers<'_>,
        weight: u128,
        position: &mut GroupPosition,
    ) -> Result<()> {
        // A lone rank's average becomes a sum. Otherwise some plans would divide by 1 and others only copy, which
        // gives different bits for a NaN.
        let is_own_average = caller.size == 1 && reduction.operator == Operator::Average;
        let (data_type, operator) =
            (buffers.data_type, if is_own_average { Operator::Sum } else { reduction.operator });
        let uneven = !matches!(division, Division::Even);
        let mut spans = if uneven { self.work_list.spare_spans() } else { Vec::new() };
        let sides = caller.sides(collective, root, division, buffers, &mut spans)?;
        let scalar = caller.scalar(reduction, data_type)?;
        let shape =
            CallShape { operator, root, uneven, ..CallShape::new(collective, data_type, sides.count) };
        let (call, channels) = (Checked { shape, sides, weight, deadline }, caller.geometry.channels);

        // Calls that have a channel each run side by side, handshakes and all.
        let fuses = position.of > channels.into() && caller.size > 1 && call.may_fuse() && !steering.is_set();
        if !fuses || self.waiting.first().is_some_and(|first| !first.is_like(&call)) {
            self.fuse_waiting(caller, position)?;
        }
        if !fuses {
            let is_direct = self.alone(caller, &call, (scalar, division, spans, steering), position)?;
            position.repeat_key = (!uneven && !is_direct && !steering.is_set())
                .then(|| RepeatKey::new(collective, reduction, root, buffers));
            return Ok(());
        }
        self.waiting.push(call);
        if fuse::is_full(&self.waiting, position.weight.div_ceil(channels.into())) {
            self.fuse_waiting(caller, position)?;
        }
        Ok(())
    }

    /// Makes the work of a collective that has a plan to itself, and says whether it offers the direct plan.
    #[inline]
    fn alone(
        &mut self,
        caller: &Caller<'_>,
        Checked { shape, sides, weight, deadline }: &Checked,
        (scalar, division, mut spans, steering): (Scalar, Division<'_>, Vec<Span>, Steering),
        position: &mut GroupPosition,
    ) -> Result<bool> {
        let mut shape = CallShape { width: position.width(*weight, caller.geometry.channels), ..*shape };
        if steering.is_set() {
            shape = steering.apply(&mut self.planner, shape)?;
        }
        let schedule = self.planner.collective(&shape)?;
        self.predicted_us = self.predicted_us.max(schedule.predicted_us);
        self.has_direct_plan = schedule.direct.is_some();
        let counts = if let Division::Counts(counts) = division { counts } else { &[] };
        let mut work = position.next_work(caller, &shape, schedule, counts.iter().copied());
        (work.call.input, work.call.output) = (sides.input.address, sides.output.address);
        (work.call.scalar, work.call.result) = (scalar, sides.result(shape.collective));
        deadline.apply(&mut work.call);
        if let Some(whole) = steering.whole {
            let signature = &mut work.call.signature;
            (signature.count, signature.digest) = (Count(whole.get()), digest([signature.digest]));
        }

        let local_ranks = || caller.topology.domain_of(caller.rank).ranks();
        if matches!(division, Division::Pairs { .. }) {
            let mut pairs = self.work_list.spare_pairs();
            let pair = |rank: &Rank| {
                [rank.index(), caller.size + rank.index()].map(|part| spans[part].count.0 as u64)
            };
            pairs.extend(local_ranks().iter().map(pair));
            (work.call.peers, work.call.lists_results) = (PeerArguments::Counts(pairs), true);
        } else if let Some(direct) =
            schedule.direct.as_ref().filter(|_| schedule.direct_in_place || !sides.in_place)
            && match schedule.algorithm == Algorithm::Nvls {
                true => offer_symmetric_buffers(&mut work, caller, sides),
                false => offer_buffers(&mut work, caller, sides, local_ranks().len(), &mut self.work_list),
            }
        {
            work.direct = Some(direct.clone());
        }
        if shape.uneven {
            // Domains cross-check a rooted call with empty messages, whose extent is the part after the ranks' own.
            spans.extend(shape.collective.is_rooted().then_some(Span { offset: Count(0), count: Count(0) }));
            work.call.parts = Parts::Listed(spans);
        }
        let is_direct = work.direct.is_some();
        self.work_list.push(Track::Collectives, work);
        Ok(is_direct)
    }

    #[inline]
    pub(super) fn fuse_waiting(&mut self, caller: &Caller<'_>, position: &mut GroupPosition) -> Result<()> {
        if self.waiting.is_empty() {
            return Ok(());
        }
        let mut calls = std::mem::take(&mut self.waiting);
        let outcome = self.fuse(caller, &calls, position);
        calls.clear();
        self.waiting = calls;
        outcome
    }

    /// Makes one work of `calls`, or more if the scratch has no room for them all at once.
    fn fuse(&mut self, caller: &Caller<'_>, calls: &[Checked], position: &mut GroupPosition) -> Result<()> {
        if let [call] = calls {
            return self
                .alone(
                    caller,
                    call,
                    (Scalar::Bits(0), Division::Even, Vec::new(), Steering::default()),
                    position,
                )
                .map(drop);
        }
        let shape = fuse::shape(calls, position.width(fuse::weight(calls), caller.geometry.channels));
        let Ok(schedule) = self.planner.collective(&shape) else {
            let (earlier, later) = calls.split_at(calls.len() / 2);
            return self.fuse(caller, earlier, position).and_then(|()| self.fuse(caller, later, position));
        };
        self.predicted_us = self.predicted_us.max(schedule.predicted_us);
        let mut work =
            position.next_work(caller, &shape, schedule, calls.iter().map(|call| call.shape.count.0));
        fuse::join_buffers(&mut work.call, caller, calls, schedule.part_count, self.work_list.spare_spans());
        calls.iter().map(|call| call.deadline).min().inspect(|deadline| deadline.apply(&mut work.call));
        self.work_list.push(Track::Collectives, work);
        Ok(())
    }
}

/// Checks that a copy's two ends are the same memory, or have none in common.
pub(super) fn check_apart(source: Side, target: Address, data_type: DataType) -> Result<()> {
    if source.address != target && overlap(source, Side { address: target, ..source }, data_type) {
        return Err(Error::invalid("the source and the destination overlap"));
    }
    Ok(())
}

/// A copy within what this rank has mapped.
pub(super) fn copy_work(
    planner: &mut Planner,
    geometry: &Geometry,
    collective: Collective,
    data_type: DataType,
    source: Side,
    target: Address,
) -> Result<Work> {
    check_apart(source, target, data_type)?;
    let schedule = planner.copy(data_type, source.count);
    let signature = plain_signature(collective, data_type, source.count, schedule);
    Ok(plain_work(schedule, Geometry::bare_channels(geometry.channels, 0), signature, source.address, target))
}

impl GroupPosition {
    /// The group's next work, still without buffers. Ranks compare the `counts` too.
    #[inline]
    pub(super) fn next_work(
        &mut self,
        caller: &Caller<'_>,
        shape: &CallShape,
        schedule: &Schedule,
        counts: impl Iterator<Item = usize>,
    ) -> Work {
        let CallShape { collective, data_type, operator, root, count, uneven, .. } = *shape;
        let words = [schedule.digest, self.index, self.of, uneven.into()];
        let digest = digest(words.into_iter().chain(counts.map(|count| count as u64)));
        let signature =
            Signature { collective, data_type, operator, algorithm: schedule.algorithm, root, count, digest };
        let channels = caller.geometry.collective_channels(self.next_channel);
        self.index += 1;
        self.next_channel = channels.of_piece(schedule.pieces);
        let mut work = plain_work(schedule, channels, signature, Address(0), Address(0));
        work.call.ranks = caller.size as u32;
        work
    }

    /// The share of the channels for a collective of this weight.
    #[inline]
    pub(super) fn width(&self, weight: u128, channels: u32) -> u32 {
        if self.of == 1 { channels } else { (weight * u128::from(channels) / self.weight).max(1) as u32 }
    }
}

/// The weight of a collective: about the bytes that it moves, from facts that every rank knows. It is at least 1.
#[inline]
fn weight(Operation { kind, buffers, .. }: &Operation<'_>, caller: &Caller<'_>) -> u128 {
    let (input, output) = (buffers.input.count.0 as u128, buffers.output.count.0 as u128);
    // The root of a gather or a scatter in place has only the whole, and the others only a part.
    let whole = |root: Rank, whole: u128, part: u128| {
        if root == caller.rank { whole } else { part * caller.size as u128 }
    };
    let elements = match *kind {
        Kind::Collective { division: Division::Pairs { .. }, .. } => 1 << 20,
        Kind::Collective { division: Division::Counts(counts), .. } => {
            counts.iter().map(|&count| count as u128).sum()
        }
        Kind::Collective { collective: Collective::Gather, root, .. } => whole(root, output, input),
        Kind::Collective { collective: Collective::Scatter, root, .. } => whole(root, input, output),
        Kind::Collective { collective: Collective::AllGather | Collective::Broadcast, .. } => output,
        _ => input,
    };
    1 + elements * buffers.data_type.size().0 as u128
}
