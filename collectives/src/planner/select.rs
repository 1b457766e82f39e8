//! Chooses how a collective runs, from facts that all ranks share.

use weftline_hal_core::exec::Parts;
use weftline_hal_core::exec::image::MOST_SPREAD;
use weftline_hal_core::plan::StepKinds;
use weftline_hal_core::{Algorithm, Bytes, Collective, Count, Error, Operator, Rank, Result};

use super::sizing::{Budget, Rows, Sizing};
use super::{CallShape, Selector};
use crate::algorithms::{Arrange, Arrangement, Outline, Refusal, Request, norm, pair};
use crate::geometry::{LARGEST_MESSAGE, factors_at};

/// The largest network message of a put, which must fit the inbox of the peer's proxy.
const LARGEST_PUT: Bytes = Bytes::kib(256);
/// About what a worker copies in the time that starting a piece takes.
const PIECE_COST: Bytes = Bytes::kib(256);
/// The most packets of one row that a worker sends alone, while others are idle.
const SPREAD_SHARE: Bytes = Bytes::kib(8);
/// What a norm adds to a call on an H100 if it is interpreted, and not a part of the fast path for packets.
const INTERPRETED_NORM_US: f64 = 8.0;

/// One way to run a call.
#[derive(Clone, Debug)]
pub(crate) struct Choice {
    pub algorithm: Algorithm,
    pub arrangement: Arrangement,
    pub request: Request,
    pub outline: Outline,
    pub parts: Parts,
    pub sizing: Sizing,
}

fn faster(a: &Choice, b: &Choice) -> std::cmp::Ordering {
    a.sizing.predicted_us.total_cmp(&b.sizing.predicted_us)
}

impl Selector {
    /// Chooses how a collective runs: by the forced algorithm, or else by the fastest that is not excluded.
    pub(crate) fn choose(&self, shape: &CallShape) -> Result<Choice> {
        let collective = shape.collective;
        if let Some(forced) = self.forced.of(collective).filter(|_| self.facts.size > 1) {
            return self.best_of(forced, shape).map_err(|why| {
                Error::unsupported(format!("the {forced} algorithm cannot serve this {collective}: {why}"))
                    .with_hint("force another algorithm, or none")
            });
        }
        // Rows may be too long for the many inboxes of two-shot, and one-shot is no good for a large call.
        let is_open = shape.row.is_some() && self.best_of(Algorithm::TwoShot, shape).is_err();
        let is_excluded = |algorithm| self.excluded.contains(collective, algorithm);
        // Neither one-shot nor two-shot is good at every size, so the others compete if one of them is excluded.
        let has_gap = is_excluded(Algorithm::OneShot) || is_excluded(Algorithm::TwoShot);
        let tier = |algorithm| {
            let competes = is_open || self.prefers(algorithm) || has_gap && !is_excluded(algorithm);
            2 * u8::from(is_excluded(algorithm)) + u8::from(!competes)
        };
        let fastest = |wanted: u8| {
            let algorithms = Algorithm::ALL.iter().filter(|&&algorithm| tier(algorithm) == wanted);
            algorithms.filter_map(|&algorithm| self.best_of(algorithm, shape).ok()).min_by(faster)
        };
        self.measured_best(shape).or_else(|| (0..4).find_map(fastest)).ok_or_else(|| {
            let why = self.best_of(Algorithm::OneShot, shape).err().unwrap_or_default();
            let size = self.facts.size;
            Error::unsupported(format!("no algorithm can serve this {collective} of {size} ranks: {why}"))
                .with_hint("if that is the scratch, raise WEFTLINE_SCRATCH")
        })
    }

    /// Whether `algorithm` competes when none is forced. The others run only if none of these can.
    pub(crate) fn prefers(&self, algorithm: Algorithm) -> bool {
        match algorithm {
            Algorithm::OneShot | Algorithm::TwoShot => true,
            Algorithm::Nvls => self.facts.domains == 1,
            // Where every pair has the same link, more hops only add latency and roundings.
            _ => !self.facts.uniform,
        }
    }

    /// The fastest form of `algorithm`.
    pub(crate) fn best_of(&self, algorithm: Algorithm, shape: &CallShape) -> Result<Choice, Refusal> {
        self.best_among(algorithm, shape, |_| true)
    }

    /// The fastest of the forms of `algorithm` that `admits`, which is told whether a form uses LL.
    pub(super) fn best_among(
        &self,
        algorithm: Algorithm,
        shape: &CallShape,
        admits: impl Fn(bool) -> bool,
    ) -> Result<Choice, Refusal> {
        if self.facts.domains > 1 && !self.limits.steps.contains(StepKinds::NETWORK) {
            return Err("a backend cannot use the network");
        }
        if self.facts.size == 1 && algorithm != Algorithm::OneShot {
            return Err("a single rank only copies");
        }
        let mut refusal = match shape.row {
            Some(_) => "the scratch is too small for such rows on that many ranks",
            None => "the scratch is too small for that many ranks",
        };
        let mut choices = Vec::new();
        // Across domains, NVLS can only be the inner stage of the hierarchical algorithm.
        let inner = algorithm == Algorithm::Nvls && self.facts.domains > 1;
        let wanted = |way: &Arrangement| {
            if inner {
                way.algorithm() == Algorithm::Hierarchical && way.uses_multicast()
            } else {
                way.algorithm() == algorithm
            }
        };
        for (index, arrangement) in Arrangement::ALL.into_iter().filter(wanted).enumerate() {
            // An empty LL transfer sends nothing and so orders nothing, which rules LL out for a barrier.
            if self.suits_ll(shape)
                && shape.collective != Collective::Barrier
                && !arrangement.uses_multicast()
            {
                choices.extend(self.cut(algorithm, arrangement, shape, true).ok().flatten());
            }
            match self.cut(algorithm, arrangement, shape, false) {
                Ok(choice) => choices.extend(choice),
                Err(why) if index == 0 => refusal = why,
                Err(_) => {}
            }
        }
        choices.into_iter().filter(|choice| admits(choice.request.ll)).min_by(faster).ok_or(refusal)
    }

    /// Sizes one arrangement, with or without LL. The result is `None` if the arrangement serves the call, but not
    /// with that protocol or not in this scratch.
    fn cut(
        &self,
        algorithm: Algorithm,
        arrangement: Arrangement,
        shape: &CallShape,
        ll: bool,
    ) -> Result<Option<Choice>, Refusal> {
        let collective = shape.collective;
        let root = if collective.is_rooted() { shape.root } else { Rank(0) };
        let keeps_means = shape.operator == Operator::Average && shape.data_type.keeps_means();
        let (row, normalizes) = (shape.row.map(|row| row.bytes(shape.data_type)), shape.row.is_some());
        let request = Request {
            collective,
            root,
            uneven: shape.uneven,
            ll,
            keeps_means,
            calls: shape.calls,
            normalizes,
        };
        let mut outline = arrangement.outline(&self.facts, &request)?.times(shape.calls);
        outline.network_pipes += if request.needs_cross_check(&self.facts) { 2 } else { 0 };
        if self.reproducible && collective.reduces() && !arrangement.folds_in_order() {
            return Err("it does not fold in rank order, as reproducible mode requires");
        }
        if arrangement.uses_multicast() {
            self.check_multicast(shape)?;
        }
        if let Some(row) = row {
            // Packets and the switch move whole words, and packets have no room for a row's factors.
            let has_whole_words = row.0.is_multiple_of(16);
            if arrangement.uses_multicast() && !has_whole_words {
                return Err("the switch needs rows that are a multiple of 16 bytes");
            }
            if ll && !(has_whole_words && algorithm == Algorithm::OneShot) {
                return Ok(None);
            }
            outline = norm::outline(arrangement, &self.facts, outline);
        }
        let budget = Budget {
            rows: row.map(|size| Rows {
                size,
                factors_at: factors_at(self.geometry.collective, size),
                needs_spare: norm::needs_spare(arrangement, &self.facts, ll),
            }),
            facts: &self.facts,
            limits: &self.limits,
            layout: (self.facts.largest > 1).then_some(self.geometry.collective),
            queue: (self.facts.domains > 1).then_some(self.geometry.queue_size),
            largest_message: LARGEST_MESSAGE,
            width: shape.width.clamp(1, self.geometry.channels),
        };
        let parts = parts(shape, outline.parts);
        let sizing = if request.is_ragged() {
            budget.fit_blind(&outline).filter(|_| !ll)
        } else {
            budget.fit(&outline, parts.longest().bytes(shape.data_type), ll)
        };
        let extra = if normalizes && !ll && !self.limits.blocking { INTERPRETED_NORM_US } else { 0.0 };
        let sizing = sizing.map(|sizing| Sizing { predicted_us: sizing.predicted_us + extra, ..sizing });
        Ok(sizing.map(|sizing| Choice { algorithm, arrangement, request, outline, parts, sizing }))
    }

    /// The cut of a send of `size` between two ranks, which is the same from both ends.
    pub(crate) fn cut_pair(&self, me: Rank, peer: Rank, size: Bytes, one_sided: bool) -> Result<Sizing> {
        let refuse = |why| Error::unsupported(format!("cannot reach {peer}: {why}")).with_peer(peer);
        let linked = self.facts.topology.are_linked(me, peer);
        if !linked && !self.limits.steps.contains(StepKinds::NETWORK) {
            return Err(refuse("a backend cannot use the network"));
        }
        let budget = Budget {
            facts: &self.facts,
            limits: &self.limits,
            rows: None,
            layout: linked.then_some(self.geometry.pair_room()),
            queue: (!linked).then_some(self.geometry.queue_size),
            largest_message: if one_sided { LARGEST_PUT } else { LARGEST_MESSAGE },
            width: if one_sided { 1 } else { self.pair_width(size, linked) },
        };
        let outline = pair::outline(&self.facts, linked);
        [true, false]
            .into_iter()
            .filter(|&ll| !ll || (linked && self.has_ll()))
            .filter_map(|ll| budget.fit(&outline, size, ll))
            .min_by(|a, b| a.predicted_us.total_cmp(&b.predicted_us))
            .ok_or_else(|| refuse("the scratch is too small"))
    }

    /// The most pieces for a send of `size`. Neither end knows how many other sends the other is busy with. A send
    /// that is alone gains by every piece, while one of many gets only a fair share of the workers, which then pay for
    /// starting its pieces in turn. The sum of the two times is least at the square root below.
    fn pair_width(&self, size: Bytes, linked: bool) -> u32 {
        let (most, peers) = match linked {
            true => (self.geometry.pair_channels, self.facts.largest - 1),
            false => (self.geometry.network_pair_channels(), self.facts.size - 1),
        };
        let fair = (self.geometry.workers / (2 * peers)).max(1) as usize;
        let best = (size.0 / PIECE_COST.0).saturating_mul(fair).isqrt().max(fair);
        // Workers divide a power of two evenly more often than another number.
        (1 << best.min(1 << 16).ilog2()).min(most)
    }

    /// Refuses a call whose `steps` some rank's backend lacks. `ability` is what those steps do.
    pub(crate) fn require(&self, steps: StepKinds, ability: &str) -> Result<()> {
        if !self.limits.steps.contains(steps) {
            let error = Error::unsupported(format!("the backend of at least one rank cannot {ability}"));
            return Err(error.with_hint("use a build of that backend which has these steps"));
        }
        Ok(())
    }

    /// How many workers are worth sharing a row of this size, which a rank sends to all its peers as packets.
    pub(crate) fn spread(&self, row: Bytes) -> u32 {
        let packets = 2 * row.0 * (self.facts.size as usize - 1);
        (packets.div_ceil(SPREAD_SHARE.0).next_power_of_two() as u32).min(MOST_SPREAD)
    }

    fn check_multicast(&self, shape: &CallShape) -> Result<(), Refusal> {
        let is_forced = self.forced.of(shape.collective) == Some(Algorithm::Nvls);
        if !self.facts.multicast || !self.limits.steps.contains(StepKinds::MULTICAST) {
            Err("the ranks have no multicast")
        } else if self.excluded.contains(shape.collective, Algorithm::Nvls) && !is_forced {
            Err("nvls is excluded")
        } else if self.facts.emulated_multicast && !is_forced {
            Err("multicast in software runs only when it is forced")
        } else if shape.collective.reduces()
            && !self.multicast_reductions.contains(&(shape.data_type, shape.operator))
        {
            Err("the switch cannot reduce this type with this operator")
        } else {
            Ok(())
        }
    }

    /// Fused calls have no fast path, and an interpreter moves packets so slowly that they pay only for the shortest.
    fn suits_ll(&self, shape: &CallShape) -> bool {
        let fused = shape.count.bytes(shape.data_type).0.saturating_mul(shape.calls as usize);
        self.has_ll() && (shape.calls == 1 || fused <= self.limits.ll_size.0 / 8)
    }

    fn has_ll(&self) -> bool {
        self.facts.largest > 1 && self.limits.ll_size.0 > 0 && self.limits.steps.contains(StepKinds::PACKETS)
    }
}

/// The call's buffers as `number` parts.
pub(crate) fn parts(shape: &CallShape, number: u32) -> Parts {
    use Collective::{AllReduce, Barrier, Broadcast, Reduce};
    let (count, number) = (shape.count, number as usize);
    if !matches!(shape.collective, AllReduce | Barrier | Broadcast | Reduce) {
        return Parts::Even { stride: count, total: Count(count.0.saturating_mul(number)) };
    }
    // Parts start on a row if there are rows. Others start on a vector, or on a cache line once that costs little balance.
    let (share, size) = (count.0.div_ceil(number), shape.data_type.size().0);
    let unit = shape.row.map_or(if share * size >= 1024 { 128 } else { 16 } / size, |row| row.0);
    Parts::Even { stride: Count(share.next_multiple_of(unit)), total: count }
}
