//! What a seed means, and what ranks tell the supervisor.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use weftline::Error;

use super::Options;

/// The number of steps in a round.
pub const STEPS: usize = 12;
/// The timeout of rounds that must end without reaching it.
pub const ENDLESS: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Harm {
    Delay,
    Mismatch,
    Kill,
    Exit,
    /// The victim stays stopped, and the others reach their timeout.
    Stop,
    /// The victim is stopped, another rank aborts, and the victim goes on once the others have reused their buffers.
    Pause,
}

/// What the victim is starting when its fuse is lit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    SetUp,
    /// The step with this number.
    Call(usize),
    Split,
    Shrink,
}

#[derive(Debug)]
pub struct Round {
    pub seed: u64,
    pub size: usize,
    pub victim: usize,
    pub harm: Harm,
    pub moment: Moment,
    /// Whether all buffers are registered or windows, and long enough for zero-copy plans.
    pub is_zero_copy: bool,
    pub fuse: Duration,
    pub timeout: Duration,
}

impl Round {
    pub fn new(seed: u64, options: &Options) -> Self {
        use Harm::*;
        let mut rng = fastrand::Rng::with_seed(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let harms = if options.launcher.is_some() {
            &[Delay, Mismatch][..]
        } else {
            &[Delay, Mismatch, Kill, Kill, Exit, Stop, Pause, Pause, Pause]
        };
        let (size, harm) = (rng.usize(2..=4), harms[rng.usize(..harms.len())]);
        let moment = match if matches!(harm, Mismatch | Pause) { 3 } else { rng.u8(..6) } {
            0 => Moment::SetUp,
            1 => Moment::Split,
            2 => Moment::Shrink,
            _ => Moment::Call(rng.usize(..STEPS)),
        };
        let is_call = matches!(moment, Moment::Call(_));
        let fuse = Duration::from_secs_f64(if is_call { 1e-5 } else { 2e-4 } * 200_f64.powf(rng.f64()));
        // A rank that dies before it has first arrived cannot be told from one that is late.
        let needs_timeout = harm == Stop || (moment == Moment::SetUp && harm != Delay);
        let timeout = if needs_timeout { Duration::from_secs(options.timeout) } else { ENDLESS };
        let is_zero_copy = rng.u8(..if harm == Pause { 4 } else { 2 }) != 0;
        Self { seed, size, victim: rng.usize(..size), harm, moment, is_zero_copy, fuse, timeout }
    }

    pub fn sort(&self) -> String {
        let moment = match self.moment {
            Moment::SetUp => "set-up",
            Moment::Call(_) => "a call",
            Moment::Split => "a split",
            Moment::Shrink => "a shrink",
        };
        format!("{:?} in {moment}", self.harm).to_lowercase()
    }

    pub fn is_in_a_call(&self) -> bool {
        matches!(self.moment, Moment::Call(_))
    }

    /// The rank that aborts during a pause.
    pub fn aborter(&self) -> usize {
        (self.victim + 1) % self.size
    }

    pub fn is_fatal(&self) -> bool {
        matches!(self.harm, Harm::Kill | Harm::Exit | Harm::Stop)
    }
}

/// A line on a rank's standard output.
#[derive(Serialize, Deserialize)]
pub enum Event {
    /// The rank has loaded its libraries, and waits for its standard input to close.
    Ready,
    Harmed(SystemTime),
    /// The rank's first error, if it had one, and when it came.
    Ended(Option<Error>, SystemTime),
    Recovered,
}

impl Event {
    pub fn tell(&self) {
        // One write, so that the lines of several ranks do not mix.
        let line = serde_json::to_string(self).unwrap() + "\n";
        print!("{line}");
    }
}
