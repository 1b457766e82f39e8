//! The time that a rank has spent in long waits, and for whom.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use weftline_hal_core::Rank;
use weftline_hal_core::exec::status::Status;
use weftline_hal_support::clock::Moment;

use crate::sync::lock;

/// How many peers a rank reports on, so that a report of the whole job grows only in line with its ranks.
const REPORTED: usize = 16;
/// How often the executor's counters are read, which is long before they wrap.
const READ_EVERY: Duration = Duration::from_secs(3600);
/// A wait that goes on is noted far more often than this.
const NOTE_GAP: Duration = Duration::from_secs(1);
/// About how long a wait has lasted when it is first noted, unless the process was suspended.
const FIRST_NOTE: Duration = Duration::from_millis(150);

pub(crate) struct Waits(Mutex<State>);

struct State {
    /// When the executor's counters were last read, and their totals then.
    read: Moment,
    waiting: Duration,
    by_local_rank: Vec<Duration>,
    by_network: HashMap<Rank, Duration>,
    /// When the executor's current wait began, and when it last noted that.
    stall: Option<(Moment, Moment)>,
}

impl Waits {
    pub fn new() -> Self {
        let (waiting, by_local_rank, by_network, stall) = Default::default();
        Self(Mutex::new(State { read: Moment::now(), waiting, by_local_rank, by_network, stall }))
    }

    /// Counts a wait for messages to or from `peers`.
    pub fn add(&self, peers: &[Rank], waited: Duration) {
        let by_network = &mut lock(&self.0).by_network;
        peers.iter().for_each(|&peer| *by_network.entry(peer).or_default() += waited);
    }

    /// Takes the length of a wait by the executor's clock, and leaves out the time for which the process was suspended.
    pub fn watch(&self, waited: Duration) -> Duration {
        let (mut state, now) = (lock(&self.0), Moment::now());
        let known = state.stall.filter(|&(_, noted)| now - noted < NOTE_GAP);
        // A suspension makes the wait seem to have begun earlier, so the latest estimate of its start is kept.
        let began = known.map_or(now - FIRST_NOTE, |(began, _)| began).max(now - waited);
        state.stall = Some((began, now));
        now - began
    }

    /// Whether it is time to call [`Self::totals`], even if nobody wants them.
    pub fn is_stale(&self, now: Moment) -> bool {
        now - lock(&self.0).read > READ_EVERY
    }

    /// The time in all long waits, and the ranks that have had the most of it. `local_ranks` are those of `status`.
    pub fn totals(&self, status: &Status, local_ranks: &[Rank]) -> (Duration, Vec<(Rank, Duration)>) {
        let State { read, waiting, by_local_rank, by_network, .. } = &mut *lock(&self.0);
        (*read, *waiting) = (Moment::now(), status.waiting.total(*waiting));
        by_local_rank.resize(local_ranks.len(), Duration::ZERO);
        by_local_rank
            .iter_mut()
            .zip(&status.waited_for)
            .for_each(|(total, counter)| *total = counter.total(*total));
        let local = local_ranks.iter().zip(&*by_local_rank);
        let mut longest = Vec::from_iter(local.chain(&*by_network).map(|(&rank, &waited)| (rank, waited)));
        longest.sort_by_key(|&(_, waited)| std::cmp::Reverse(waited));
        longest.truncate(REPORTED);
        (*waiting, longest)
    }
}
