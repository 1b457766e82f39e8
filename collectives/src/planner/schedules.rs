//! Puts together one rank's schedules, from plans that calls of any count share.

use std::sync::Arc;

use weftline_hal_core::exec::queue::LEAST_MIRRORED;
use weftline_hal_core::exec::{Parts, Route};
use weftline_hal_core::plan::{Direction, Plan, Routing, StepKinds};
use weftline_hal_core::{Algorithm, Bytes, Collective, Count, DataType, Error, Operator, Rank, Result};

use super::cache::Cache;
use super::select::Choice;
use super::sizing::{self, Sizing};
use super::{CallShape, Schedule, Selector};
use crate::algorithms::blocks::{self, Passage};
use crate::algorithms::builder::Protocol;
use crate::algorithms::{Arrangement, Request, direct, norm, pair, routing};
use crate::digest::digest;
use crate::topology_facts::tuning::Candidate;

/// The most plans that are kept, besides those that a kept schedule uses.
const PLANS: usize = 512;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum PlanKey {
    Staged(Arrangement, Request, Protocol),
    Direct(direct::Form, Request, u32),
    Pair(Rank, Direction, Protocol),
    Lending(Rank),
    Copy,
    Blocks(Passage, usize),
    Handshake,
    Norm,
    Routing(Routing),
}

pub(super) struct ScheduleWriter {
    pub selector: Arc<Selector>,
    me: Rank,
    plans: Cache<PlanKey, Arc<Plan>>,
    pub pinned: Option<Candidate>,
}

impl ScheduleWriter {
    pub fn new(selector: Arc<Selector>, me: Rank) -> Self {
        Self { selector, me, plans: Cache::new(PLANS), pinned: None }
    }

    #[cold]
    pub fn collective(&mut self, shape: &CallShape) -> Result<Schedule> {
        let (selector, me) = (Arc::clone(&self.selector), self.me);
        let data_type = shape.data_type;
        if shape.collective == Collective::Barrier && selector.facts.domains == 1 {
            let staged = self.route(PlanKey::Handshake, Bytes(16), data_type, pair::handshake);
            return Ok(plain(staged, 1, Count(0), 0));
        }
        if selector.facts.size == 1 && !shape.uneven {
            let algorithm = selector.forced.of(shape.collective).unwrap_or(Algorithm::OneShot);
            let mut schedule = Schedule { algorithm, ..self.copy(data_type, shape.count, shape.width) };
            if let Some(Count(row)) = shape.row {
                let chunk = Count(schedule.staged.chunk.0.next_multiple_of(row));
                schedule.pieces = shape.count.0.div_ceil(chunk.0).clamp(1, schedule.pieces as usize) as u32;
                schedule.staged = self.route(PlanKey::Norm, chunk.bytes(data_type), data_type, norm::alone);
            }
            return Ok(schedule);
        }

        let pinned = self.pinned.filter(|_| shape.collective != Collective::Barrier);
        let choice = match (shape.algorithm, pinned) {
            (Some(named), _) => selector.best_of(named, shape).map_err(|why| {
                Error::unsupported(format!("the {named} algorithm cannot serve this call: {why}"))
            }),
            (None, Some(pinned)) => selector.as_candidate(pinned, shape),
            (None, None) => selector.choose(shape),
        }?;
        let Choice { algorithm, arrangement, request, outline, sizing, .. } = choice;
        let Sizing { protocol, pieces, chunk, predicted_us } = sizing;
        let staged = self.route(PlanKey::Staged(arrangement, request, protocol), chunk, data_type, || {
            arrangement.plan(&selector.facts, me, &request, &outline, protocol)
        });
        let longest = choice.parts.longest().bytes(data_type);
        let form = direct::Form::of(arrangement, selector.limits.steps).filter(|&form| {
            let flag_hops = form.flag_hops(shape.collective, outline.parts);
            // The switch moves whole words, which must not reach into another part, or past the buffer.
            let has_whole_words = !shape.uneven && shape.count.bytes(data_type).0.is_multiple_of(16);
            selector.facts.domains == 1
                && selector.facts.size > 1
                && form.serves(shape.collective, outline.parts)
                && (form != direct::Form::Multicast || has_whole_words)
                && sizing::direct_us(&selector.facts, form, &outline, longest, pieces, flag_hops)
                    < predicted_us
                && !request.is_ragged()
                && shape.calls == 1
                && shape.row.is_none()
                && shape.operator != Operator::PreMulSum
        });
        let direct = form.map(|form| {
            let chunk = sizing::unstaged_chunk(longest, pieces);
            self.route(PlanKey::Direct(form, request, outline.parts), chunk, data_type, || {
                direct::plan(form, selector.facts.size, me, &request, outline.parts)
            })
        });
        let variant = Arrangement::ALL.iter().take_while(|&&other| other != arrangement).count();
        Ok(Schedule {
            algorithm,
            direct_in_place: direct.is_some() && direct::works_in_place(shape.collective, outline.parts),
            digest: digest([variant, protocol as usize, chunk.0, pieces as usize].map(|word| word as u64)),
            staged,
            direct,
            pieces,
            parts: choice.parts,
            part_count: outline.parts,
            is_pooled: false,
            lending: None,
            predicted_us,
        })
    }

    #[cold]
    pub fn pair(
        &mut self,
        peer: Rank,
        direction: Direction,
        data_type: DataType,
        count: Count,
    ) -> Result<Schedule> {
        self.one_end(peer, direction, data_type, count, false)
    }

    #[cold]
    pub fn put(&mut self, peer: Rank, data_type: DataType, count: Count) -> Result<Schedule> {
        if self.selector.facts.topology.are_linked(self.me, peer) {
            return Err(Error::invalid(format!("a put to {peer} needs no network")).with_peer(peer));
        }
        self.one_end(peer, Direction::Send, data_type, count, true)
    }

    #[cold]
    pub fn copy(&mut self, data_type: DataType, count: Count, width: u32) -> Schedule {
        let size = count.bytes(data_type);
        let pieces =
            sizing::pieces(&self.selector.limits, size.0, width.clamp(1, self.selector.geometry.channels));
        let staged = self.route(PlanKey::Copy, sizing::unstaged_chunk(size, pieces), data_type, pair::copy);
        plain(staged, pieces, count, 0)
    }

    #[cold]
    pub fn blocks(&mut self, passage: Passage, data_type: DataType, room: usize) -> Schedule {
        let (key, chunk) = (PlanKey::Blocks(passage, room), Bytes(sizing::UNSTAGED_CHUNK));
        plain(self.route(key, chunk, data_type, || blocks::plan(passage, room)), 1, Count(0), 0)
    }

    #[cold]
    pub fn routing(&mut self, step: Routing, pieces: u32) -> Schedule {
        // Each piece has one chunk, which stands for its share. This length is a valid one for every type.
        const CHUNK: usize = 16;
        let (selector, me) = (Arc::clone(&self.selector), self.me);
        let topology = &selector.facts.topology;
        let staged = self.route(PlanKey::Routing(step), Bytes(CHUNK), DataType::U8, || {
            routing::plan(
                step,
                topology.local_rank(me),
                topology.domain_of(me).ranks().len(),
                selector.limits.steps,
            )
        });
        plain(staged, pieces, Count(pieces as usize * CHUNK), pieces.into())
    }

    fn one_end(
        &mut self,
        peer: Rank,
        direction: Direction,
        data_type: DataType,
        count: Count,
        one_sided: bool,
    ) -> Result<Schedule> {
        let (selector, me) = (Arc::clone(&self.selector), self.me);
        let Sizing { protocol, pieces, chunk, predicted_us } =
            selector.cut_pair(me, peer, count.bytes(data_type), one_sided)?;
        let staged = self.route(PlanKey::Pair(peer, direction, protocol), chunk, data_type, || {
            pair::plan(&selector.facts, me, peer, direction, protocol)
        });
        let digest = digest([protocol as usize, chunk.0, pieces as usize].map(|word| word as u64));
        let is_pooled = selector.geometry.pool.0 != 0
            && protocol != Protocol::Ll
            && selector.facts.topology.are_linked(me, peer);
        let may_lend = direction == Direction::Send
            && !one_sided
            && !selector.facts.topology.are_linked(me, peer)
            && selector.limits.steps.contains(StepKinds::SOURCES)
            && protocol == Protocol::Pipeline
            && chunk >= LEAST_MIRRORED
            && count.bytes(data_type).0.div_ceil(chunk.0) >= 2 * pieces as usize;
        let lending = may_lend
            .then(|| self.route(PlanKey::Lending(peer), chunk, data_type, || pair::lending(&staged.plan)));
        Ok(Schedule { predicted_us, is_pooled, lending, ..plain(staged, pieces, count, digest) })
    }

    fn route(
        &mut self,
        key: PlanKey,
        chunk: Bytes,
        data_type: DataType,
        write: impl FnOnce() -> Plan,
    ) -> Route {
        let plan = Arc::clone(self.plans.get_or(&key, || Arc::new(write())));
        Route::new(plan, Count(chunk.0 / data_type.size().0))
    }
}

/// A schedule of one part and one hop.
fn plain(staged: Route, pieces: u32, count: Count, digest: u64) -> Schedule {
    let parts = Parts::Even { stride: count, total: count };
    Schedule {
        algorithm: Algorithm::OneShot,
        staged,
        direct: None,
        direct_in_place: false,
        pieces,
        parts,
        part_count: 1,
        is_pooled: false,
        lending: None,
        digest,
        predicted_us: 0.0,
    }
}
