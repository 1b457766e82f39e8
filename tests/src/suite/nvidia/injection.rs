//! Each driver call of set-up fails in turn, on one rank. All ranks then take one fallback and get right
//! results, or return one error, and none leaks anything.

use std::collections::BTreeSet;

use weftline::{ErrorKind, Features, Rank};

use super::lab::{Job, Lab, Work};
use crate::harness::{Outcome, Suite, tests};

tests! {
    Processes: [
        a_member_of_a_switch_may_fail_at_any_call,
        the_leader_of_a_clique_may_fail_at_any_call,
        legacy_ipc_may_fail_at_any_call,
        host_memory_may_fail_at_any_call,
        a_rank_that_runs_out_of_memory_is_named_on_all,
    ],
}

const OUT_OF_MEMORY: i32 = 2;
/// The unknown error, of both the driver and NVML.
const UNKNOWN: i32 = 999;

/// Fails each call of `rank` in turn. `wanted` must be among those that failed.
fn sweep(suite: &Suite, job: Job, rank: usize, wanted: &[&str]) -> Outcome {
    let (lab, mut job) = (Lab::open(suite)?, job.doing(Work::Least));
    let (mut failed, mut errors, mut calls) = (BTreeSet::new(), 0, 0);
    let made = lab.run(&job)?.set_up_calls.swap_remove(rank);
    for (function, skipped) in
        made.iter().flat_map(|(function, count)| (0..*count).map(move |n| (function, n)))
    {
        job.processes[rank].failure = Some((function.clone(), skipped, UNKNOWN));
        let findings = lab.run(&job)?;
        if let Err(error) = findings.outcome {
            let is_named = error.rank() == Some(Rank(rank as u32)) && error.to_string().contains(function);
            assert!(is_named, "{function} failed on rank {rank}, but the error is {error:?}");
            errors += 1;
        }
        calls += usize::from(findings.failed_call.is_some());
        failed.extend(findings.failed_call);
    }
    println!("{calls} calls of {} functions failed in turn, and {errors} ended set-up", failed.len());
    assert!(wanted.iter().all(|&function| failed.contains(function)), "only {failed:?} failed");
    assert!(0 < errors && errors < calls);
    Ok(())
}

fn a_member_of_a_switch_may_fail_at_any_call(suite: &Suite) -> Outcome {
    let wanted =
        ["cuMemSetAccess", "cuMulticastAddDevice", "cuMulticastBindMem", "cuLaunchKernelEx", "nvmlInit_v2"];
    sweep(suite, Job::new("h100_nvswitch", 1, 2, 1), 1, &wanted)
}

fn the_leader_of_a_clique_may_fail_at_any_call(suite: &Suite) -> Outcome {
    sweep(suite, Job::new("gb200", 2, 1, 1), 0, &["cuMulticastCreate", "cuMemImportFromShareableHandle"])
}

fn legacy_ipc_may_fail_at_any_call(suite: &Suite) -> Outcome {
    let job = Job::new("a100_pcie", 1, 2, 1).without(Features::VMM);
    sweep(suite, job, 1, &["cuMemAlloc_v2", "cuIpcGetMemHandle", "cuIpcOpenMemHandle_v2"])
}

fn host_memory_may_fail_at_any_call(suite: &Suite) -> Outcome {
    sweep(suite, Job::new("a100_isolated", 1, 2, 1), 0, &["cuMemHostRegister_v2"])
}

fn a_rank_that_runs_out_of_memory_is_named_on_all(suite: &Suite) -> Outcome {
    let mut job = Job::new("h100_nvswitch", 1, 3, 1);
    // The first is the trial of descriptors, and the second is the scratch.
    job.processes[2].failure = Some(("cuMemCreate".into(), 1, OUT_OF_MEMORY));
    let error = Lab::open(suite)?.run(&job)?.outcome.unwrap_err();
    assert_eq!((error.kind(), error.rank()), (ErrorKind::Exhausted, Some(Rank(2))), "{error}");
    Ok(())
}
