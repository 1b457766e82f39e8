//! `weftline run` as the first process of a service, and `weftline status` on its job.

use std::io::{BufRead, BufReader};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, Uid, kill_process};
use serde_json::Value;

use crate::command::{End, PROGRAM, isolated, weftline};
use crate::{BENCH, assert_one_job, assert_refused, finish, free_root, prepare};

fn run_script(options: &str, script: &str) -> End {
    weftline(options.split(' ').chain(["--", "sh", "-c", script]), &[])
}

/// Sends the launcher a signal once both its ranks have printed a line.
fn signalled(options: &str, script: &str, signal: Signal) -> End {
    // The tests may have been started with the signal ignored, as under `nohup`.
    let mut run = prepare("env", "--default-signal", "");
    run.arg(PROGRAM).args(format!("run -n 2 {options} -- bash -c").split(' ')).arg(script);
    let mut run = run.spawn().unwrap();
    let mut stdout = BufReader::new(run.stdout.take().unwrap());
    (0..2).for_each(|_| assert_ne!(stdout.read_line(&mut String::new()).unwrap(), 0));
    kill_process(Pid::from_child(&run), signal).unwrap();
    End { stdout: std::io::read_to_string(stdout).unwrap(), ..finish(run) }
}

/// The end of a rank's script, in which a trap can run at any time for a minute.
const WORK: &str = "echo ready; for _ in {1..1200}; do sleep 0.05; done 2>/dev/null";

#[test]
fn signals_reach_the_handlers_of_ranks_and_of_their_children() {
    let handler = &format!("trap 'sleep 0.3; echo saved; exit 0' TERM INT; {WORK}");
    for signal in [Signal::TERM, Signal::INT] {
        let end = signalled("--grace 30", handler, signal);
        assert_eq!((end.status, &*end.stdout), (0, "saved\nsaved\n"), "{}", end.stderr);
    }
    // The wrapper dies at once, and the launcher still waits for what it had started.
    let end = signalled("--grace 30", &format!("bash -c \"{handler}\"; true"), Signal::TERM);
    assert_eq!((end.status, &*end.stdout), (143, "saved\nsaved\n"), "{}", end.stderr);
}

#[test]
fn a_hangup_ends_only_ranks_that_do_not_handle_it() {
    let reloads = &format!("trap 'sleep 0.5; echo reloaded; exit 0' HUP; {WORK}");
    let end = signalled("--grace 0", reloads, Signal::HUP);
    assert_eq!((end.status, &*end.stdout), (0, "reloaded\nreloaded\n"), "{}", end.stderr);
    assert_eq!(signalled("--restart 5", "echo ready; exec sleep 600", Signal::HUP).status, 129);
}

#[test]
fn ranks_that_outstay_the_grace_are_killed() {
    let end = signalled("--grace 0.2", "trap '' TERM; echo ready; sleep 600", Signal::TERM);
    assert_eq!(end.status, 137, "{}", end.stderr);
}

#[test]
fn a_ranks_status_is_passed_on_and_the_others_are_stopped_or_go_on() {
    let script = "[ $WEFTLINE_RANK = 0 ] || exit 42; sleep 3.5; echo done";
    let end = run_script("run -n 2", &script.replace("3.5", "600"));
    assert_eq!((end.status, &*end.stdout), (42, ""));
    assert!(end.stderr.contains("rank 1 ended with exit status: 42"), "{}", end.stderr);
    let end = run_script("run -n 2 --keep-going", script);
    assert_eq!((end.status, &*end.stdout), (42, "done\n"));
    assert_eq!(run_script("run -n 1", "kill -SEGV $$").status, 139);
}

#[test]
fn a_failed_rank_is_restarted_so_many_times() {
    let folder = tempfile::tempdir().unwrap();
    for (restarts, status) in [(1, 7), (2, 0)] {
        let file = folder.path().join(restarts.to_string()).display().to_string();
        let end = run_script(
            &format!("run -n 1 --restart {restarts}"),
            &format!("echo >> {file}; [ $(wc -l < {file}) = 3 ] || exit 7"),
        );
        assert_eq!((end.status, end.stderr.matches("is started again").count()), (status, restarts));
    }
}

#[test]
fn no_rank_is_restarted_for_a_job_that_is_over() {
    let end = run_script("run -n 3 --restart 1000000", "[ $WEFTLINE_RANK = 0 ] || exit 7; sleep 1");
    assert_eq!(end.status, 7, "{}", end.stderr);
}

#[test]
fn lines_are_tagged_and_ranks_are_bound() {
    let end = run_script(
        "run -n 2 --tag --bind",
        "grep Cpus_allowed_list /proc/self/status; printf unfinished >&2",
    );
    let sorted =
        |text: &str| Vec::from_iter(std::collections::BTreeSet::from_iter(text.lines().map(String::from)));
    assert_eq!(sorted(&end.stderr), ["[0] unfinished", "[1] unfinished"]);
    let [first, second] = &sorted(&end.stdout)[..] else { panic!("{}", end.stdout) };
    let has_several = rustix::thread::sched_getaffinity(None).unwrap().count() > 1;
    assert_eq!(first.strip_prefix("[0] ").unwrap() != second.strip_prefix("[1] ").unwrap(), has_several);
}

#[test]
fn nodes_make_one_job_and_bad_places_are_refused() {
    let root = free_root();
    let start = |node| {
        let mut run =
            prepare(PROGRAM, &format!("run -n 2 --nodes 2 --node-rank {node} --root {root} --"), "");
        run.arg(PROGRAM).args(BENCH.split(' ')).arg("--json").spawn().unwrap()
    };
    assert_one_job([0, 1].map(start), 4);
    for (arguments, words) in [
        ("run -n 2 --nodes 2 --node-rank 2 -- true", "below 2"),
        ("run -n 2 --nodes 2 --node-rank 1 -- true", "--root"),
        ("run -n 2 --nodes 2 -- true", "--node-rank"),
        ("run -n 2 --nodes 40000 --node-rank 0 -- true", "at most 65536"),
        ("run -n 2 --grace soon -- true", "seconds"),
        ("bench all_reduce --ranks 65537", "at most 65536"),
    ] {
        assert_refused(&weftline(arguments.split(' '), &[]), &[words]);
    }
}

/// A job that is killed when this is dropped.
struct Endless(Child);

impl Drop for Endless {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// The first status of the process that `fits`.
fn status_when(pid: u64, fits: impl Fn(&Value) -> bool) -> Value {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        let end = weftline(["status", &pid.to_string(), "--json"], &[]);
        if let Some(status) = serde_json::from_str(&end.stdout).ok().filter(&fits) {
            return status;
        }
        assert!(Instant::now() < deadline, "{}{}", end.stdout, end.stderr);
        std::thread::sleep(Duration::from_millis(50));
    }
}

#[test]
fn status_shows_a_live_job_from_its_launcher_or_any_rank_also_while_it_hangs() {
    let mut run = isolated(PROGRAM);
    run.args(["run", "-n", "3", "--", PROGRAM]).args("bench all_reduce -b 4K -e 4K -n 4000000000".split(' '));
    let job = Endless(run.stdout(Stdio::null()).spawn().unwrap());
    let status = status_when(job.0.id().into(), |status| status["ranks"][2]["calls"].as_u64() > Some(100));
    assert!(status["ranks"][2]["last_call"].as_str().unwrap().contains("all_reduce(count 1024, f32, sum)"));
    assert!(status["ranks"][0]["bytes"].as_u64() > Some(4096));

    let pid = status["ranks"][1]["pid"].as_u64().unwrap();
    kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::STOP).unwrap();
    let status =
        status_when(pid, |status| status["ranks"][0]["state"] == "waiting" && status["straggler"] == 1);
    assert_eq!(status["ranks"][1]["state"], "not_answering");
    let text = weftline(["status", &status["ranks"][2]["pid"].to_string()], &[]).stdout;
    assert!(text.contains("straggler: rank 1 (host") && text.contains("waiting for"), "{text}");

    let mut watch = prepare(PROGRAM, &format!("status {} --watch --json", job.0.id()), "").spawn().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    assert_eq!(serde_json::from_str::<Value>(&lines.nth(1).unwrap().unwrap()).unwrap()["straggler"], 1);
    drop(job);
    lines.for_each(drop);
    assert_eq!(finish(watch).status, 0);
}

#[test]
fn another_user_gets_no_status() {
    if !rustix::process::geteuid().is_root() {
        return eprintln!("skipped: only root can act as another user");
    }
    let mut bench = isolated(PROGRAM);
    bench.args("bench all_reduce --backend host --threads -b 4K -e 4K -n 4000000000".split(' '));
    let job = Endless(bench.stdout(Stdio::null()).spawn().unwrap());
    status_when(job.0.id().into(), |status| status["ranks"][1]["calls"].as_u64() > Some(0));
    let files = std::fs::read_dir(format!("/proc/{}/fd", job.0.id())).unwrap();
    let files = Vec::from_iter(files.filter_map(|file| std::fs::read_link(file.ok()?.path()).ok()));
    let name_of = |line: &str| {
        let [.., inode, name] = Vec::from_iter(line.split_whitespace())[..] else { return None };
        let is_the_jobs = files.contains(&format!("socket:[{inode}]").into());
        (is_the_jobs && name.contains("-status-")).then(|| name[1..].to_owned())
    };
    let name = std::fs::read_to_string("/proc/net/unix").unwrap().lines().find_map(name_of).unwrap();
    let ask_as = |user| {
        let address = SocketAddr::from_abstract_name(&name).unwrap();
        let asker = std::thread::spawn(move || {
            rustix::thread::set_thread_uid(Uid::from_raw(user)).unwrap();
            std::io::read_to_string(UnixStream::connect_addr(&address).unwrap()).unwrap()
        });
        asker.join().unwrap()
    };
    assert!(ask_as(0).contains("all_reduce"));
    assert_eq!(ask_as(65534), "");
}

#[test]
fn status_says_when_there_is_no_job() {
    assert_refused(&weftline(["status", "4294967295"], &[]), &["there is no process"]);
    let idle = Endless(isolated("sleep").arg("600").spawn().unwrap());
    assert_refused(&weftline(["status", &idle.0.id().to_string()], &[]), &["has a communicator"]);
}
