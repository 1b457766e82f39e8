//! What needs a process of its own: death, stopping, and counting or exhausting descriptors.

use std::io::Read;
use std::os::fd::AsFd;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use super::*;

/// Tells a copy of the test program what to be.
const PART: &str = "BOOTSTRAP_TEST_PART";

/// A copy of this program that runs only the calling test. It is killed when dropped.
struct Twin(Child);

impl Twin {
    fn start(part: &str) -> Self {
        let test = std::thread::current().name().unwrap().to_owned();
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", &test, "--nocapture"]).env(PART, part);
        Self(command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap())
    }
}

impl Drop for Twin {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// Runs `work` where no other test does.
fn alone(work: impl FnOnce()) {
    match std::env::var(PART) {
        Ok(_) => work(),
        Err(_) => assert!(Twin::start("alone").0.wait().unwrap().success()),
    }
}

/// A world whose `remote` ranks share another process, which runs `prepare` and then idles.
fn split_world(size: u32, remote: &[u32], prepare: fn()) -> (Vec<Bootstrap>, Twin) {
    let join_all = |id, ranks: &[u32]| {
        each(ranks, |&rank| join(options(&Rendezvous::Id(id), rank, size as usize)).unwrap())
    };
    if let Ok(id) = std::env::var(PART) {
        let bootstraps = join_all(id.parse().unwrap(), remote);
        let _recorders: Vec<_> = bootstraps.iter().map(Recorder::on).collect();
        each(&bootstraps, |bootstrap| bootstrap.all_gather("linked", ()).unwrap());
        prepare();
        each(&bootstraps, |bootstrap| bootstrap.all_gather("prepared", ()).unwrap());
        let _ = std::io::stdin().read(&mut [0]);
        std::process::exit(0);
    }
    let id = UniqueId::loopback().unwrap();
    let twin = Twin::start(&id.to_string());
    let bootstraps = join_all(id, &Vec::from_iter((0..size).filter(|rank| !remote.contains(rank))));
    for stage in ["linked", "prepared"] {
        each(&bootstraps, |bootstrap| bootstrap.all_gather(stage, ()).unwrap());
    }
    (bootstraps, twin)
}

fn open_descriptors() -> Vec<i32> {
    let entries = std::fs::read_dir("/proc/self/fd").unwrap();
    entries.map(|entry| entry.unwrap().file_name().to_str().unwrap().parse().unwrap()).collect()
}

#[test]
fn every_survivor_hears_of_ranks_killed_with_all_their_neighbours() {
    let victims = [0, 1, 8, 9, 10, 11, 12, 13, 14, 15, 17];
    let (bootstraps, twin) = split_world(20, &victims, || {});
    drop(twin);
    for recorder in Vec::from_iter(bootstraps.iter().map(Recorder::on)) {
        let heard = recorder.wait_for(victims.len());
        assert!(victims.iter().all(|&rank| heard.contains(&Heard::Gone(rank, false))), "{heard:?}");
    }
    let recorder = Recorder::on(&bootstraps[0]);
    bootstraps[bootstraps.len() - 1].fail(Error::invalid("late"));
    assert_eq!(recorder.wait_for(victims.len() + 1).pop(), Some(Heard::Failed(ErrorKind::InvalidArgument)));
}

#[test]
fn a_death_is_noticed_while_a_child_keeps_the_sockets() {
    let (bootstraps, mut twin) = split_world(3, &[0], || {
        for number in open_descriptors() {
            // SAFETY: the ranks are idle, so that only the listing's own descriptor has closed, and a bad
            // number merely fails.
            let descriptor = unsafe { std::os::fd::BorrowedFd::borrow_raw(number) };
            let _ = rustix::io::fcntl_setfd(descriptor, rustix::io::FdFlags::empty());
        }
        // The forked child lives until the test closes the standard input that it inherits.
        std::mem::forget(Command::new("cat").spawn());
    });
    twin.0.kill().unwrap();
    for bootstrap in &bootstraps {
        assert_eq!(Recorder::on(bootstrap).wait_for(1), [Heard::Gone(0, false)]);
        assert_fails(bootstrap.request(Rank(0), b"hi", &[]), ErrorKind::PeerLost, "rank 0 (host");
    }
}

#[test]
fn a_stopped_root_delays_no_goodbye_for_long() {
    let (mut bootstraps, twin) = split_world(3, &[0], || {});
    kill_process(Pid::from_child(&twin.0), Signal::STOP).unwrap();
    rustix::process::waitpid(Some(Pid::from_child(&twin.0)), rustix::process::WaitOptions::UNTRACED).unwrap();
    bootstraps[0].timeout = Duration::from_millis(100);
    assert_fails(bootstraps[0].request(Rank(0), b"hi", &[]), ErrorKind::Timeout, "rank 0 (host");
    bootstraps.pop();
    kill_process(Pid::from_child(&twin.0), Signal::CONT).unwrap();
    assert_eq!(Recorder::on(&bootstraps[0]).wait_for(1), [Heard::Gone(2, true)]);
}

#[test]
fn a_rank_out_of_descriptors_says_so() {
    let (bootstraps, _twin) = split_world(2, &[1], || {
        setrlimit(Resource::Nofile, Rlimit { current: Some(64), maximum: Some(64) }).unwrap();
        std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).for_each(std::mem::forget);
    });
    let outcome = bootstraps[0].request(Rank(1), b"hi", &[std::io::stderr().as_fd()]);
    assert_fails(outcome, ErrorKind::Exhausted, "on rank 1: too many open files");
}

#[test]
fn a_thousand_communicators_leave_nothing_behind() {
    alone(|| {
        let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
        let before = (open_descriptors().len(), threads());
        for _ in 0..1000 {
            each(world(2), |bootstrap| bootstrap.all_gather("x", ()).unwrap());
        }
        // A joined thread takes a moment to leave the kernel's list.
        let deadline = Moment::after(PATIENT);
        while threads() > before.1 && !deadline.has_come() {
            std::thread::yield_now();
        }
        assert_eq!((open_descriptors().len(), threads()), before);
    });
}
