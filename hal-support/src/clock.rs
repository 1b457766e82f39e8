//! A clock for deadlines, which stands still while this process is suspended.
//!
//! A scheduler or a debugger may stop a whole job for hours, and its ranks must not blame each other when they go on.
//! A process cannot see that it was stopped, only that time has jumped. So more than half a second from one reading
//! to the next, by any thread, counts as a tenth of one. A thread that waits for a deadline must therefore read the clock
//! at least every [`LONGEST_SLEEP`].

use std::ops::{Add, Sub};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// The longest that a waiting thread may sleep without making the clock slow.
pub const LONGEST_SLEEP: Duration = Duration::from_millis(200);
/// The most nanoseconds between two readings.
const LONGEST_STEP: u64 = 500_000_000;
/// What a longer step counts as. It is not zero, so that deadlines come even for a process that is starved.
const JUMP: u64 = 100_000_000;

/// A reading of the clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(Duration);

/// In nanoseconds. There is no lock, since a forked child could inherit it held.
struct Clock {
    latest: AtomicU64,
    skipped: AtomicU64,
}

impl Clock {
    const fn new() -> Self {
        Self { latest: AtomicU64::new(0), skipped: AtomicU64::new(0) }
    }

    fn read(&self, real: u64) -> u64 {
        // Acquire: whoever sees the reading after a jump also sees that the jump was skipped.
        let latest = self.latest.load(Ordering::Acquire);
        let mut now = real.saturating_sub(self.skipped.load(Ordering::Relaxed));
        if now > latest + LONGEST_STEP {
            now = latest + JUMP;
            self.skipped.fetch_max(real - now, Ordering::Relaxed);
        }
        self.latest.fetch_max(now, Ordering::Release).max(now)
    }
}

impl Moment {
    /// The present.
    pub fn now() -> Self {
        static CLOCK: Clock = Clock::new();
        let real = clock_gettime(ClockId::Monotonic);
        Self(Duration::from_nanos(CLOCK.read(real.tv_sec as u64 * 1_000_000_000 + real.tv_nsec as u64)))
    }

    /// The moment that is `duration` from now.
    pub fn after(duration: Duration) -> Self {
        Self::now() + duration
    }

    /// The time since this moment.
    pub fn elapsed(self) -> Duration {
        Self::now() - self
    }

    /// The time until this moment.
    pub fn remaining(self) -> Duration {
        self - Self::now()
    }

    /// Whether this moment is no longer in the future.
    pub fn has_come(self) -> bool {
        self <= Self::now()
    }

    /// The time since the clock's own start.
    pub fn reading(self) -> Duration {
        self.0
    }
}

/// Saturates, so that any duration makes a deadline.
impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration))
    }
}

/// Saturates at the clock's start.
impl Sub<Duration> for Moment {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(duration))
    }
}

/// Gives zero for a later moment.
impl Sub for Moment {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jump_counts_as_a_tenth_of_a_second_and_the_clock_never_goes_back() {
        let clock = Clock::new();
        let readings =
            [9_000, 9_200, 70_000, 70_100, 9_300, 70_400].map(|ms| clock.read(ms * 1_000_000) / 1_000_000);
        assert_eq!(readings, [100, 300, 400, 500, 500, 800]);
    }
}
