//! Hands a call to the checker, shortened to the rounds that differ from each other.

use std::sync::Arc;

use weftline_hal_core::exec::Parts;
use weftline_hal_core::exec::channel::Layout;
use weftline_hal_core::plan::{Action, Place, Plan};
use weftline_hal_core::{Collective, Count, DataType, Rank, Result};

use crate::checker::{self, Case, Environment};
use crate::planner::{CallShape, Planner, Schedule, Selector};

/// The most chunks per piece that are checked. Slots alternate, so by the fourth chunk each has been reused, and
/// later chunks only repeat that.
const CHUNKS: usize = 4;
/// The most places in all ranks' plans that are checked, which keeps the check to seconds.
const MOST_PLACES: usize = 3_000_000;

/// What the checker found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// Every output is right, and nothing deadlocks, races or leaves its buffer.
    Verified {
        /// The most times that an element of a floating-point result is rounded.
        roundings: u32,
    },
    /// The plans have this flaw.
    Flawed(String),
    /// The plans of all ranks together are too large to check.
    TooLarge,
}

/// All ranks' schedules, unless they are too large.
pub(super) fn schedules(selector: &Arc<Selector>, shape: &CallShape) -> Result<Option<Vec<Schedule>>> {
    let (topology, mut all, mut total) = (&selector.facts.topology, Vec::new(), 0);
    for rank in topology.ranks() {
        let schedule = Planner::sharing(Arc::clone(selector), rank).collective(shape)?.clone();
        total += places(&schedule.staged.plan, topology.domain_of(rank).ranks().len());
        if total > MOST_PLACES {
            return Ok(None);
        }
        all.push(schedule);
    }
    Ok(Some(all))
}

fn places(plan: &Plan, local_ranks: usize) -> usize {
    let weight = |place: &Place| if matches!(place, Place::Multicast(_)) { local_ranks } else { 1 };
    let of_action = |action: &Action| match action {
        Action::Move(all) => {
            all.iter().flat_map(|one| one.sources.iter().chain(&one.targets)).map(weight).sum()
        }
        _ => 1,
    };
    plan.lanes().iter().flat_map(|lane| lane.steps()).map(|step| of_action(&step.action)).sum()
}

/// Checks the call out of place, then in place, then on registered buffers if it has a plan for them.
pub(super) fn collective(selector: &Selector, shape: &CallShape, schedules: &[Schedule]) -> Verdict {
    let schedules: Vec<_> = schedules.iter().map(shorten).collect();
    let count = match (&schedules[0].parts, shape.collective) {
        (&Parts::Even { total, .. }, Collective::AllReduce | Collective::Broadcast | Collective::Reduce) => {
            total
        }
        (parts, _) => parts.longest(),
    };
    let case = |in_place, direct| Case::collective(shape, &schedules, |_, _| count.0, |_| in_place, direct);
    let mut cases = vec![case(false, false), case(true, false)];
    if schedules[0].direct.is_some() {
        cases.push(case(schedules[0].direct_in_place, true));
    }
    judge(selector, selector.geometry.collective, &cases)
}

/// Checks the send three times over, so that a half of the channel is reused.
pub(super) fn pair(selector: &Selector, data_type: DataType, ends: [(Rank, &Schedule); 2]) -> Verdict {
    let [(from, send), (to, receive)] = ends.map(|(rank, schedule)| (rank, shorten(schedule)));
    let case = Case::pair(&selector.facts.topology, data_type, [(from, &send), (to, &receive)]);
    judge(selector, selector.geometry.pair_room(), &vec![case; 3])
}

fn judge(selector: &Selector, layout: Layout, cases: &[Case]) -> Verdict {
    let (topology, queue_size) = (&selector.facts.topology, selector.geometry.queue_size);
    let (steps, reproducible) = (selector.limits.steps, selector.reproducible);
    match checker::check(Environment { topology, layout, queue_size, steps, reproducible }, cases) {
        Ok(roundings) => Verdict::Verified { roundings },
        Err(flaw) => Verdict::Flawed(flaw.to_string()),
    }
}

/// The same plans and chunk, with one piece per lane and few chunks in each. Whole chunks are taken out
/// of every part, so the ragged ends stay as they are.
fn shorten(schedule: &Schedule) -> Schedule {
    let Parts::Even { stride, total } = schedule.parts else { return schedule.clone() };
    let chunk = schedule.staged.chunk.0;
    let chunks = schedule.parts.longest().0.div_ceil(chunk);
    let pieces = schedule.pieces.min(schedule.staged.plan.lanes().len() as u32);
    let kept = pieces as usize * chunks.div_ceil(schedule.pieces as usize).min(CHUNKS);
    let cut = chunks.saturating_sub(kept) * chunk;
    let stride_after = stride.0 - cut;
    let (whole, rest) = (total.0 / stride.0.max(1), total.0 % stride.0.max(1));
    let total = Count(whole * stride_after + rest.saturating_sub(cut));
    Schedule { pieces, parts: Parts::Even { stride: Count(stride_after), total }, ..schedule.clone() }
}
