//! Proves plans right without running them.
//!
//! The checker executes all ranks' plans on symbols instead of data. A chunk's symbol says whose inputs
//! it holds and from which offset. Vector clocks record what the flags and the handshake order, and
//! nothing else. No step can tell in which order the others ran, except by a race, so one execution
//! without races stands for all of them.
//!
//! The checker assumes the worst that the protocols allow: pieces run one after another, a move starts only when
//! all its LL data is there, a wait is ended by the earliest signal that can end it, and a send finishes only once
//! its receive is posted.

mod case;
mod clock;
mod machine;
mod memory;
mod moves;
mod network;
mod rows;
#[cfg(test)]
mod tests;
mod value;

use std::fmt;

use weftline_hal_core::exec::channel::Layout;
use weftline_hal_core::plan::StepKinds;
use weftline_hal_core::topology::Topology;
use weftline_hal_core::{Bytes, Rank};

pub(crate) use self::case::Case;

/// What is wrong with a plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub(crate) enum Defect {
    /// A step breaks a rule of the plan format.
    #[strum(to_string = "a malformed step")]
    Malformed,
    /// An access leaves a buffer, a channel or a queue.
    #[strum(to_string = "an access out of bounds")]
    Bounds,
    #[strum(to_string = "a deadlock")]
    Deadlock,
    /// Two steps touch the same memory in no set order, or one reads what nothing wrote.
    #[strum(to_string = "a race")]
    Race,
    /// An output is not what the collective promises.
    #[strum(to_string = "a wrong result")]
    Wrong,
}

/// A defect, and where it showed.
#[derive(Clone, Debug)]
pub(crate) struct Flaw {
    pub defect: Defect,
    pub detail: String,
    place: String,
}

impl Defect {
    fn because(self, detail: impl Into<String>) -> Flaw {
        Flaw { defect: self, detail: detail.into(), place: String::new() }
    }

    /// Fails with `detail` if `broken`.
    fn when(self, broken: bool, detail: &str) -> Result<(), Flaw> {
        if broken { Err(self.because(detail)) } else { Ok(()) }
    }
}

impl fmt::Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}: {}", self.defect, self.place, self.detail)
    }
}

/// Where the calls run.
#[derive(Clone, Copy)]
pub(crate) struct Environment<'a> {
    pub topology: &'a Topology,
    pub layout: Layout,
    pub queue_size: Bytes,
    /// What the backends run.
    pub steps: StepKinds,
    /// Whether every reduction must be one fold in rank order.
    pub reproducible: bool,
}

/// Checks calls that the same ranks make back to back on one channel, and returns the most times that an element of
/// a result is rounded.
pub(crate) fn check(environment: Environment<'_>, cases: &[Case]) -> Result<u32, Flaw> {
    machine::Machine::new(environment, cases).run()
}

fn ranks_in_words(mut ranks: impl Iterator<Item = Rank>) -> String {
    let mut words: Vec<_> = ranks.by_ref().take(8).map(|rank| rank.0.to_string()).collect();
    words.extend(ranks.next().map(|_| "...".to_owned()));
    words.join(", ")
}
