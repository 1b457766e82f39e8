//! Starting jobs: under each launcher, with each source of the secret, and under supervision.
#![cfg(feature = "cli")]

mod apinfo;
#[path = "../command/mod.rs"]
mod command;
mod launchers;
mod preload;
mod remedies;
mod run;
mod secrets;
mod supervision;

use std::net::{Ipv4Addr, TcpListener};
use std::process::{Child, Command, Stdio};

use self::command::{End, PROGRAM};

const BENCH: &str = "bench all_reduce -b 8 -e 8 -n 1 -w 0";

/// A free port on a loopback address of its own, so that no other test can take it meanwhile.
fn free_root() -> String {
    let [a, b] = weftline_hal_support::auth::random().unwrap();
    TcpListener::bind((Ipv4Addr::new(127, a, b, 2), 0)).unwrap().local_addr().unwrap().to_string()
}

/// Splits `A=1 B=2`.
fn pairs(variables: &str) -> Vec<(&str, &str)> {
    variables.split_whitespace().map(|pair| pair.split_once('=').unwrap()).collect()
}

/// The command with these arguments and variables, and a timeout that ends a job which cannot form.
fn prepare(program: &str, arguments: &str, variables: &str) -> Command {
    let mut command = command::isolated(program);
    command.args(arguments.split(' ')).env("WEFTLINE_TIMEOUT", "30").envs(pairs(variables));
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Starts a benchmark that reports in JSON.
fn bench(variables: &str) -> Child {
    prepare(PROGRAM, BENCH, variables).arg("--json").spawn().unwrap()
}

fn finish(child: Child) -> End {
    child.wait_with_output().unwrap().into()
}

/// Checks that the processes, of which the first has rank 0, ran one benchmark of `size` ranks.
#[track_caller]
fn assert_one_job(processes: impl IntoIterator<Item = Child>, size: usize) {
    let ends = Vec::from_iter(Vec::from_iter(processes).into_iter().map(finish));
    for end in &ends {
        assert_eq!((end.status, &*end.stderr), (0, ""));
    }
    assert_eq!(serde_json::from_str::<serde_json::Value>(&ends[0].stdout).unwrap()["ranks"], size);
    assert!(ends[1..].iter().all(|end| end.stdout.is_empty()), "there was a second job");
}

#[track_caller]
fn assert_refused(end: &End, phrases: &[&str]) {
    let is_named = phrases.iter().all(|phrase| end.stderr.contains(phrase));
    assert!(
        end.status != 0 && end.stdout.is_empty() && is_named,
        "{phrases:?}: {}{}",
        end.stdout,
        end.stderr
    );
}
