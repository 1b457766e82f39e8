//! The tests.

mod bad_input;
mod collectives;
mod completions;
mod cuda;
mod cudarc;
mod failed_outputs;
mod failures;
mod graphs;
mod groups;
mod huge;
mod late_access;
mod levelzero;
mod memory;
mod mismatches;
mod numerics;
mod nvidia;
mod rdma;
mod recovery;
mod resources;
mod surroundings;
mod typed;
mod windows;

use std::time::{Duration, Instant};

pub use self::levelzero::note_end_to_stand_in;
use crate::harness::{Suite, Test};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

pub fn all() -> Vec<Test> {
    [
        collectives::tests,
        numerics::tests,
        typed::tests,
        groups::tests,
        windows::tests,
        graphs::tests,
        completions::tests,
        cuda::tests,
        nvidia::tests,
        levelzero::tests,
        cudarc::tests,
        memory::tests,
        rdma::tests,
        resources::tests,
        bad_input::tests,
        mismatches::tests,
        failures::tests,
        failed_outputs::tests,
        late_access::tests,
        recovery::tests,
        surroundings::tests,
        huge::tests,
    ]
    .into_iter()
    .flat_map(|tests| tests())
    .collect()
}

/// Whether `condition` comes to hold within the suite's timeout.
fn eventually(suite: &Suite, mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > suite.options.timeout() {
            return false;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    true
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
