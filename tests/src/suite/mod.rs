//! The tests.

mod bad_input;
mod collectives;
mod completions;
mod copies;
#[cfg(feature = "built-in")]
mod cuda;
#[cfg(feature = "built-in")]
mod cudarc;
#[cfg(feature = "built-in")]
mod cudarc_inference;
mod events;
mod failed_outputs;
mod failed_waits;
mod failures;
mod graphs;
mod groups;
mod huge;
mod inference;
mod late_access;
mod lazy_windows;
#[cfg(feature = "built-in")]
mod levelzero;
mod memory;
mod mismatches;
mod numerics;
#[cfg(feature = "built-in")]
mod nvidia;
mod rails;
mod rdma;
mod recovery;
mod resources;
mod serving;
mod sharing;
mod steering;
mod surroundings;
mod suspension;
mod transfers;
mod typed;
mod uneven;
mod user_kernels;
mod windows;

#[cfg(feature = "built-in")]
pub use self::levelzero::note_end_to_stand_in;
use crate::harness::{Suite, Test};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

pub fn all() -> Vec<Test> {
    [
        collectives::tests,
        numerics::tests,
        typed::tests,
        uneven::tests,
        groups::tests,
        windows::tests,
        lazy_windows::tests,
        steering::tests,
        transfers::tests,
        user_kernels::tests,
        suspension::tests,
        graphs::tests,
        completions::tests,
        inference::tests,
        #[cfg(feature = "built-in")]
        cuda::tests,
        #[cfg(feature = "built-in")]
        nvidia::tests,
        #[cfg(feature = "built-in")]
        levelzero::tests,
        #[cfg(feature = "built-in")]
        cudarc::tests,
        #[cfg(feature = "built-in")]
        cudarc_inference::tests,
        memory::tests,
        sharing::tests,
        copies::tests,
        events::tests,
        failed_waits::tests,
        rdma::tests,
        rails::tests,
        resources::tests,
        bad_input::tests,
        mismatches::tests,
        failures::tests,
        failed_outputs::tests,
        late_access::tests,
        recovery::tests,
        serving::tests,
        surroundings::tests,
        huge::tests,
    ]
    .into_iter()
    .flat_map(|tests| tests())
    .collect()
}

/// Whether `condition` comes to hold within the suite's timeout.
fn eventually(suite: &Suite, condition: impl FnMut() -> bool) -> bool {
    suite.options.wait_until(condition)
}

/// Asserts that `outcome` is an error of this kind whose text holds all of `words`.
#[track_caller]
fn assert_error<T>(
    outcome: weftline::Result<T>,
    kind: weftline::ErrorKind,
    words: &[&str],
) -> weftline::Error {
    let Err(error) = outcome else { panic!("there was no {kind:?} error that says {words:?}") };
    let text = error.to_string();
    assert!(
        error.kind() == kind && words.iter().all(|word| text.contains(word)),
        "the error should be {kind:?} and say {words:?}, but is {error:?}"
    );
    error
}
