//! Hands a launch's workers to its work, so that no order of issue can deadlock.
//!
//! Collectives, sends, receives and local copies never share a worker, so none of them waits behind
//! another sort. Collectives run in the order issued, which is the same on every rank. Sends and
//! receives run in the order of their distance around the ring of ranks, which both ends agree on: the
//! unfinished pair with the least distance is always at the front of both its workers.

use weftline_hal_core::exec::{Parts, PeerArguments, Span, Work, Workers};

use super::crew::{self, Crew};

/// Work on one track must share its workers, because it shares channels or must stay in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Track {
    Collectives,
    /// Sends to the rank this far ahead.
    Send(u32),
    /// Receives from the rank this far behind.
    Receive(u32),
    Local,
}

impl Track {
    fn same_sort(self, other: Self) -> bool {
        std::mem::discriminant(&self) == std::mem::discriminant(&other)
    }
}

/// One communicator's work for a launch, in track order.
#[derive(Default)]
pub(crate) struct WorkList {
    entries: Vec<Work>,
    tracks: Vec<Track>,
    crews: Vec<Crew>,
    /// The number of each entry's crew.
    crew_of: Vec<usize>,
    spare_pairs: Vec<Vec<[u64; 2]>>,
    spare_spans: Vec<Vec<Span>>,
    spare_words: Vec<Vec<u64>>,
    /// How many workers can share each piece of a launch's only work, as a power of two, or 0.
    pub(super) spread: u32,
}

impl WorkList {
    #[inline]
    pub fn as_slice(&self) -> &[Work] {
        &self.entries
    }

    #[inline]
    pub(super) fn as_mut_slice(&mut self) -> &mut [Work] {
        &mut self.entries
    }

    #[inline]
    pub(super) fn push(&mut self, track: Track, work: Work) {
        let at = self.tracks.partition_point(|&other| other <= track);
        self.tracks.insert(at, track);
        self.entries.insert(at, work);
    }

    /// Drops the work, and keeps its vectors for later launches to reuse.
    #[inline]
    pub(super) fn clear(&mut self) {
        self.tracks.clear();
        self.spread = 0;
        for Work { call, .. } in &mut self.entries {
            if !call.operands.is_empty() {
                self.spare_words.push(std::mem::take(&mut call.operands));
            }
            if let PeerArguments::Buffers(pairs) | PeerArguments::Counts(pairs) = &mut call.peers {
                pairs.clear();
                self.spare_pairs.push(std::mem::take(pairs));
            }
            if let Parts::Listed(spans) = &mut call.parts {
                spans.clear();
                self.spare_spans.push(std::mem::take(spans));
            }
        }
        self.entries.clear();
    }

    pub(super) fn spare_pairs(&mut self) -> Vec<[u64; 2]> {
        self.spare_pairs.pop().unwrap_or_default()
    }

    pub(super) fn spare_spans(&mut self) -> Vec<Span> {
        self.spare_spans.pop().unwrap_or_default()
    }

    pub(super) fn spare_words(&mut self) -> Vec<u64> {
        self.spare_words.pop().unwrap_or_default()
    }

    /// Like [`Self::place`], on a stream that may have `room` for fewer workers. Those that ran first would otherwise
    /// wait for peers' workers, which in turn wait for ours that cannot start. A short call does not ask.
    #[inline]
    pub fn place_within(&mut self, budget: u32, room: impl FnOnce() -> Option<u32>) -> u32 {
        let workers = self.place(budget);
        match (workers > 1).then(room).flatten() {
            Some(room) if room < workers => self.place(room),
            _ => workers,
        }
    }

    /// Hands out at most `budget` workers, or one per sort if that is more, and says how many.
    #[inline]
    pub fn place(&mut self, budget: u32) -> u32 {
        let budget = budget.max(1);
        if let [work] = &mut self.entries[..] {
            work.workers.count = channels_used(work).min(budget);
            if self.spread > 1 {
                work.workers.count *= self.spread.min(1 << (budget / work.workers.count).ilog2());
            }
            return work.workers.count;
        }
        self.form_crews(budget);
        let used = crew::staff(&mut self.crews, budget);
        for (work, &crew) in self.entries.iter_mut().zip(&self.crew_of) {
            work.workers = Workers { first: self.crews[crew].first, count: self.crews[crew].workers };
        }
        used
    }

    /// Gives each track a crew. With more tracks than workers, the sends take turns in theirs, and so do the receives.
    fn form_crews(&mut self, budget: u32) {
        let (tracks, budget) = (&self.tracks, budget as usize);
        let sorts = tracks.chunk_by(|a, b| a.same_sort(*b));
        let most_per_sort = if tracks.chunk_by(PartialEq::eq).count() <= budget {
            budget
        } else {
            let for_collectives = if tracks.first() == Some(&Track::Collectives) { budget / 3 } else { 0 };
            let for_copies = usize::from(tracks.last() == Some(&Track::Local));
            let with_peers =
                sorts.clone().filter(|sort| matches!(sort[0], Track::Send(_) | Track::Receive(_)));
            (budget.saturating_sub(for_collectives + for_copies) / with_peers.count().max(1)).max(1)
        };
        self.crews.clear();
        self.crew_of.clear();
        for sort in sorts {
            let first = self.crews.len();
            for (index, track) in sort.chunk_by(PartialEq::eq).enumerate() {
                if index < most_per_sort {
                    self.crews.push(Crew::default());
                }
                self.crew_of.extend(track.iter().map(|_| first + index % most_per_sort));
            }
        }
        for (work, &crew) in self.entries.iter().zip(&self.crew_of) {
            let crew = &mut self.crews[crew];
            crew.channels = crew.channels.max(channels_used(work));
            crew.weight = crew.weight.saturating_add(weight(work));
        }
    }
}

/// About the bytes that `work` moves.
fn weight(Work { call, .. }: &Work) -> u64 {
    let elements = match &call.parts {
        Parts::Even { total, .. } => total.0,
        Parts::Listed(spans) => spans.iter().map(|span| span.count.0).sum(),
        parts => parts.longest().0,
    };
    (elements as u64).saturating_mul(call.signature.data_type.size().0 as u64)
}

/// The number of channels up to the last that `work` uses.
#[inline]
fn channels_used(work: &Work) -> u32 {
    (work.channels.first + work.pieces).min(work.channels.count)
}
