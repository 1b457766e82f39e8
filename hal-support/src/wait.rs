//! Polling, for drivers and network libraries that have nothing to sleep on.

use std::time::{Duration, Instant};

#[doc(inline)]
pub use weftline_hal_core::reaper::outlasts;

/// Sleeps that grow with the time since the last progress, so that they add little to any wait.
#[derive(Debug, Default)]
pub struct Backoff {
    idle_since: Option<Instant>,
}

impl Backoff {
    const SHORTEST: Duration = Duration::from_micros(20);
    const LONGEST: Duration = Duration::from_millis(1);

    /// Notes progress, which makes the next sleep short.
    pub fn reset(&mut self) {
        self.idle_since = None;
    }

    /// How long the next sleep should last.
    pub fn pause(&mut self) -> Duration {
        let idle = self.idle_since.get_or_insert_with(Instant::now).elapsed();
        (idle / 16).clamp(Self::SHORTEST, Self::LONGEST)
    }

    /// Sleeps for at most `limit`.
    pub fn sleep(&mut self, limit: Duration) {
        std::thread::sleep(self.pause().min(limit));
    }
}
