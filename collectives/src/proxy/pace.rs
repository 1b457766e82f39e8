//! When the thread that polls for a device may sleep. A device cannot wake it, so a request that is posted during a
//! nap waits for the nap's end.

use std::time::{Duration, Instant};

/// How long the thread stays awake when all launched work has ended. Waking it takes longer than a small call, so
/// calls that follow each other closely must find it awake.
const LINGER: Duration = Duration::from_millis(10);
/// How long the thread stays awake for a request that may come at any moment. A nap after that adds at most a
/// thousandth to the wait, and a job that is stalled, or has stopped replaying its graphs, keeps no core busy.
const VIGIL: Duration = Duration::from_secs(1);
const SHORTEST_NAP: Duration = Duration::from_micros(20);
pub(super) const LONGEST_NAP: Duration = Duration::from_millis(1);
/// A yield that takes this long has given another thread a whole time slice.
const SLICE: Duration = Duration::from_micros(700);
/// How long the CPU then counts as crowded.
const CROWDED_FOR: Duration = Duration::from_millis(20);

pub(super) struct Pace {
    /// The last launch or message.
    active: Instant,
    crowded_until: Instant,
}

impl Pace {
    pub fn new() -> Self {
        let now = Instant::now();
        Self { active: now, crowded_until: now }
    }

    pub fn note_activity(&mut self) {
        self.active = Instant::now();
    }

    /// Whether all has been quiet for so long that the thread only naps.
    pub fn is_idle(&self) -> bool {
        self.active.elapsed() > VIGIL
    }

    /// Yields, or sleeps until the next launch or for a short time. `is_expecting` says whether a request may come
    /// with no further launch.
    pub fn rest(&mut self, is_expecting: impl FnOnce() -> bool) {
        let now = Instant::now();
        if let Some(nap) = nap(now - self.active, now < self.crowded_until, is_expecting) {
            return std::thread::park_timeout(nap);
        }
        std::thread::yield_now();
        if now.elapsed() > SLICE {
            self.crowded_until = Instant::now() + CROWDED_FOR;
        }
    }
}

/// How long to sleep after `quiet`, if at all. On a crowded CPU, a thread that sleeps gets its next turn sooner than one
/// that yields.
fn nap(quiet: Duration, is_crowded: bool, is_expecting: impl FnOnce() -> bool) -> Option<Duration> {
    let stays_awake = !is_crowded && (quiet < LINGER || quiet < VIGIL && is_expecting());
    (!stays_awake).then(|| (quiet / 32).clamp(SHORTEST_NAP, LONGEST_NAP))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_thread_sleeps_only_when_idle_stalled_or_crowded() {
        let after = |milliseconds, is_crowded, is_expecting| {
            nap(Duration::from_millis(milliseconds), is_crowded, || is_expecting)
        };
        assert_eq!(after(5, false, false), None, "a short pause between calls");
        assert_eq!(after(500, false, true), None, "work that is queued behind a long kernel");
        assert_eq!(after(500, false, false), Some(LONGEST_NAP), "an idle job");
        assert_eq!(after(5000, false, true), Some(LONGEST_NAP), "a stalled job");
        assert_eq!(after(0, true, true), Some(SHORTEST_NAP), "a CPU that other threads need");
    }
}
