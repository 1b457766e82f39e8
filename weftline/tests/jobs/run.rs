//! `weftline run` honours the variables that the user has set, or refuses.

use crate::command::{PROGRAM, weftline};
use crate::{BENCH, assert_one_job, assert_refused, free_root, pairs, prepare};

#[test]
fn the_users_root_and_token_reach_the_ranks() {
    let root = free_root();
    let variables = [("WEFTLINE_ROOT", &*root), ("WEFTLINE_TOKEN", "hush"), ("WEFTLINE_SIZE", "1")];
    let end =
        weftline(["run", "-n", "1", "--", "sh", "-c", "echo $WEFTLINE_ROOT $WEFTLINE_TOKEN"], &variables);
    assert_eq!((end.status, end.stdout), (0, format!("{root} hush\n")));
}

#[test]
fn two_commands_start_one_job() {
    let variables = format!("WEFTLINE_SIZE=3 WEFTLINE_ROOT={}", free_root());
    let start = |share| {
        let mut run = prepare(PROGRAM, &format!("run {share} --"), &variables);
        run.arg(PROGRAM).args(BENCH.split(' ')).arg("--json").spawn().unwrap()
    };
    assert_one_job(["-n 1 --first-rank 0", "-n 2 --first-rank 1"].map(start), 3);
}

#[test]
fn what_would_split_a_job_is_refused() {
    // This address is reserved for documentation, so it is no host's own.
    let elsewhere = "WEFTLINE_ROOT=192.0.2.1:29400";
    for (arguments, variables, words) in [
        ("run -n 2 -- true", &*format!("WEFTLINE_SIZE=4 {elsewhere}"), "--first-rank"),
        ("run -n 2 -- true", elsewhere, "on another host"),
        ("bench all_reduce -e 8 --threads", elsewhere, "on another host"),
        ("run -n 2 -- true", "WEFTLINE_ROOT=nonsense", "host:port"),
        ("run -n 2 -- true", "WEFTLINE_SIZE=1", "do not fit"),
        ("run -n 2 -- true", "WEFTLINE_SIZE=many", "WEFTLINE_SIZE=many"),
        ("run -n 2 -- true", "WEFTLINE_RANK=2 WEFTLINE_SIZE=4", "WEFTLINE_RANK is set"),
        ("run -n 2 -- true", "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2", "2 copies"),
        ("run -n 2 --first-rank 2 -- true", "WEFTLINE_SIZE=4", "set WEFTLINE_ROOT"),
        ("run -n 2 --first-rank 2 -- true", "", "do not fit"),
    ] {
        assert_refused(&weftline(arguments.split(' '), &pairs(variables)), &[words]);
    }
}
