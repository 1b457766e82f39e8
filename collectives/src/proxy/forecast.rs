//! Tells the proxy's thread of a launch, which a device cannot do.
//!
//! The host counts the messages that the launched work will post, and the proxy counts those that are done. While
//! the two differ, either launched work has yet to end, or a graph is being replayed and may be again.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use weftline_hal_core::Count;
use weftline_hal_core::exec::Work;
use weftline_hal_core::plan::{Action, StepKinds};

/// The totals of all that was ever announced.
#[derive(Default)]
pub(super) struct Announced {
    pub launches: AtomicU64,
    pub messages: AtomicU64,
}

/// The launching side of a proxy's thread.
#[derive(Clone)]
pub(crate) struct Forecast {
    pub(super) announced: Arc<Announced>,
    /// Wakes the thread, or starts one.
    pub(super) wake: Arc<dyn Fn() + Send + Sync>,
}

impl Forecast {
    /// Wakes the thread for work that is about to be launched, if that work needs it.
    pub fn announce(&self, list: &[Work]) {
        let needs_proxy =
            |work: &&Work| work.staged.plan.needs().intersects(StepKinds::NETWORK.union(StepKinds::COUNTERS));
        if let Some(messages) = list.iter().filter(needs_proxy).map(messages_of).reduce(u64::wrapping_add) {
            self.announced.messages.fetch_add(messages, Ordering::Relaxed);
            self.announced.launches.fetch_add(1, Ordering::Relaxed);
            (self.wake)();
        }
    }
}

/// How many messages all pieces of `work` post together.
fn messages_of(work: &Work) -> u64 {
    let (lanes, pieces, parts) = (work.staged.plan.lanes(), work.pieces as usize, &work.call.parts);
    let chunks_in = |length: Count| length.0.max(1).div_ceil(work.staged.chunk.0);
    let (all, mut total) = (chunks_in(parts.longest()), 0);
    for (index, lane) in lanes.iter().enumerate().take(pieces) {
        // Chunks are dealt out to the pieces in turn, and pieces to the lanes.
        let own_pieces = |first: usize| first.saturating_sub(index).div_ceil(lanes.len());
        let own_chunks = |first: usize| first / pieces * own_pieces(pieces) + own_pieces(first % pieces);
        let every_chunk = own_chunks(all);
        for step in lane.steps() {
            let Action::Post(messages) = &step.action else { continue };
            // The pieces' last chunks are the last of all.
            let skipped = if step.last_only { own_chunks(all.saturating_sub(pieces)) } else { 0 };
            for message in messages {
                let due = match message.guarded {
                    true => own_chunks(chunks_in(parts.span(message.extent).count)),
                    false => every_chunk,
                };
                total += due.saturating_sub(skipped) as u64;
            }
        }
    }
    total
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use weftline_hal_core::exec::{Call, Cut, Parts, Route, Span};
    use weftline_hal_core::plan::{Direction, Lane, Message, Part, Plan, Slot, Step, Turn};
    use weftline_hal_core::{Address, Rank, Signature};

    use super::*;
    use crate::geometry::Geometry;

    fn post((part, guarded, last_only): (u32, bool, bool)) -> Step {
        let (slot, extent) = (Slot { base: 0, depth: 1, turn: Turn::CHUNK }, Part(part));
        let message = Message { direction: Direction::Send, peer: Rank(1), stream: 0, slot, extent, guarded };
        Step { action: Action::Post(vec![message]), lag: 0, last_only }
    }

    /// The count that an executor arrives at.
    fn posted_by(work: &Work) -> u64 {
        let (lanes, parts, mut posted) = (work.staged.plan.lanes(), &work.call.parts, 0);
        for piece in 0..work.pieces {
            let cut = Cut::new(parts.longest(), work.staged.chunk, piece, work.pieces);
            for step in lanes[piece as usize % lanes.len()].steps() {
                let Action::Post(messages) = &step.action else { unreachable!() };
                let Message { guarded, extent, .. } = messages[0];
                let chunks = (0..cut.chunks()).filter_map(|round| step.chunk(round, cut.chunks()));
                posted += chunks.filter(|&chunk| !guarded || !cut.skips(chunk, parts.span(extent))).count();
            }
        }
        posted as u64
    }

    proptest! {
        #[test]
        fn the_forecast_is_what_the_pieces_post(
            lanes in vec(vec((0..3_u32, any::<bool>(), any::<bool>()), 0..4), 1..5),
            counts in vec(prop_oneof![Just(0), 0..400_usize], 3),
            pieces in 1..12_u32,
        ) {
            let lanes = lanes.into_iter().map(|steps| Lane::new(steps.into_iter().map(post).collect()));
            let spans = counts.into_iter().map(|count| Span { offset: Count(0), count: Count(count) });
            let signature = Signature::from_words([0; 3]).unwrap();
            let call = Call::new(signature, Address(0), Address(0), Parts::Listed(spans.collect()));
            let route = Route::new(Arc::new(Plan::new(lanes.collect())), Count(16));
            let mut work = Work::new(call, route, Geometry::bare_channels(1, 0));
            work.pieces = pieces;

            let forecast = Forecast { announced: Arc::default(), wake: Arc::new(|| ()) };
            forecast.announce(&[work.clone(), work.clone()]);
            prop_assert_eq!(forecast.announced.messages.load(Ordering::Relaxed), 2 * posted_by(&work));
        }
    }
}
