//! Starts a round's ranks, and judges what they say and how they end.

use std::fs::File;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use weftline::{Error, ErrorKind};

use super::round::{ENDLESS, Event, Harm, Round};
use super::{Options, SEED};
use crate::harness::{copy_of_this_program, reserve_port};

/// What a round that passed has shown.
pub struct Findings {
    pub is_named: bool,
    pub slowest: Duration,
}

/// A round's processes, which are killed when this is dropped.
struct Processes(Vec<Child>);

impl Drop for Processes {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|child| drop(child.kill().and_then(|()| child.wait())));
    }
}

pub fn play(options: &Options, round: &Round) -> Result<Findings, String> {
    let (log, home) = (tempfile::NamedTempFile::new().unwrap(), tempfile::tempdir().unwrap());
    let ((_reservation, root), token) = (reserve_port().unwrap(), fastrand::u128(..).to_string());
    let start = |command: &mut Command| {
        let output = || File::options().append(true).open(log.path()).unwrap();
        command.env(SEED, round.seed.to_string()).stdin(Stdio::piped()).stdout(output()).stderr(output());
        command.spawn().map_err(|cause| format!("starting {command:?}: {cause}"))
    };
    let mut processes = Processes(Vec::new());
    if let Some(launcher) = &options.launcher {
        let mut words = launcher.split_whitespace();
        let mut command = Command::new(words.next().unwrap_or_default());
        command.args(words).args(["-n", &round.size.to_string()]).arg(std::env::current_exe().unwrap());
        processes.0.push(start(command.args(std::env::args_os().skip(1)))?);
    } else {
        for rank in 0..round.size {
            let mut command = copy_of_this_program();
            command.current_dir(&home).env("TMPDIR", home.path());
            command.env("WEFTLINE_ROOT", root.to_string()).env("WEFTLINE_TOKEN", &token);
            command.env("WEFTLINE_RANK", rank.to_string()).env("WEFTLINE_SIZE", round.size.to_string());
            processes.0.push(start(&mut command)?);
        }
    }

    let said = || String::from_utf8_lossy(&std::fs::read(log.path()).unwrap()).into_owned();
    let events = || Vec::from_iter(said().lines().filter_map(|line| serde_json::from_str(line).ok()));
    let outcome = watch(round, &mut processes, events).and_then(|()| judge(round, &events()));
    drop(processes);
    let litter = home.path().read_dir().unwrap().next().map(|file| format!("{file:?} was left behind"));
    litter.map_or(outcome, Err).map_err(|complaint| format!("{complaint}\n{}", said()))
}

/// Lets the ranks go together, and waits until all have ended as they should.
fn watch(round: &Round, processes: &mut Processes, events: impl Fn() -> Vec<Event>) -> Result<(), String> {
    let start = Instant::now();
    loop {
        if processes.0.len() > 1 && processes.0[0].stdin.is_some() && events().len() >= round.size {
            processes.0.iter_mut().for_each(|child| drop(child.stdin.take()));
        }
        if round.harm == Harm::Pause && is_pause_over(round, &events()) {
            // The victim may have yet to stop, so this is repeated.
            let victim = &mut processes.0[round.victim];
            if victim.try_wait().unwrap().is_none() {
                kill_process(Pid::from_child(victim), Signal::CONT).unwrap();
            }
        }
        let mut is_running = false;
        for (rank, child) in processes.0.iter_mut().enumerate() {
            let harm = (rank == round.victim).then_some(round.harm);
            match child.try_wait().unwrap() {
                None => is_running |= harm != Some(Harm::Stop),
                Some(status)
                    if harm == Some(Harm::Kill) && status.signal() == Some(Signal::KILL.as_raw()) => {}
                Some(status) if status.success() => {}
                Some(status) => return Err(format!("process {rank} ended with {status}")),
            }
        }
        if !is_running {
            return Ok(());
        }
        if start.elapsed() > ENDLESS * 3 / 4 {
            return Err("it hung".into());
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Whether all others have reused their buffers. On a stand-in, whose device stops with its process, they wait for the victim.
fn is_pause_over(round: &Round, events: &[Event]) -> bool {
    let is_long =
        |event: &Event| matches!(event, Event::Harmed(at) if at.elapsed().unwrap_or_default().as_secs() >= 3);
    events.iter().filter(|event| matches!(event, Event::Ended(..))).count() >= round.size - 1
        || events.iter().any(is_long)
}

fn judge(round: &Round, events: &[Event]) -> Result<Findings, String> {
    let (mut harmed, mut ends, mut recovered) = (None, Vec::new(), 0);
    for event in events {
        match event {
            Event::Ready => {}
            Event::Harmed(at) => harmed = Some(*at),
            Event::Ended(error, at) => ends.push((error.as_ref(), *at)),
            Event::Recovered => recovered += 1,
        }
    }
    let (survivors, expects_errors) = (round.size - usize::from(round.is_fatal()), round.harm != Harm::Delay);
    if ends.len() != survivors || ends.iter().any(|(error, _)| error.is_some() != expects_errors) {
        return Err(format!(
            "{survivors} ranks should have ended {} an error",
            if expects_errors { "with" } else { "without" }
        ));
    }
    let errors = || ends.iter().filter_map(|(error, _)| *error);
    let victim = format!("rank {}", if round.harm == Harm::Pause { round.aborter() } else { round.victim });
    let names_victim = |error: &Error| match error.peer() {
        Some(peer) if round.is_fatal() => peer.index() == round.victim,
        // The meeting point is rank 0's, and is named by its address.
        _ => {
            error.to_string().contains(&victim)
                || (round.victim == 0 && error.to_string().contains("the root"))
        }
    };
    let is_named = expects_errors && errors().all(names_victim);
    if round.is_in_a_call() && expects_errors {
        let kind = match round.harm {
            Harm::Mismatch => ErrorKind::Mismatch,
            Harm::Stop => ErrorKind::Timeout,
            Harm::Pause => ErrorKind::Aborted,
            _ => ErrorKind::PeerLost,
        };
        // On a busy machine, a healthy rank can be too slow to answer and be taken for the stopped one.
        if errors().any(|error| error.kind() != kind) || !(is_named || round.harm == Harm::Stop) {
            return Err(format!("every error should be {kind:?}, and name {victim}"));
        }
        if recovered != survivors {
            return Err("the survivors did not all recover".into());
        }
    }
    let is_of_regrouping = |error: &&Error| {
        ["splitting", "shrinking", "split\""].iter().any(|word| error.to_string().contains(word))
    };
    if matches!(round.harm, Harm::Kill | Harm::Exit) && !errors().filter(is_of_regrouping).all(names_victim) {
        return Err(format!("every failed split or shrink should name {victim}"));
    }
    let delays = ends.iter().filter_map(|(_, at)| at.duration_since(harmed?).ok());
    Ok(Findings { is_named, slowest: delays.max().unwrap_or_default() })
}
