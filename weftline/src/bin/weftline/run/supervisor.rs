//! Watches a host's ranks: passes signals on, starts failed ranks again, and stops the rest when it is over.

use std::collections::BTreeSet;
use std::ffi::{OsString, c_int};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use rustix::process::{self, Pid, Signal, WaitOptions};
use signal_hook::consts::{SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;
use weftline::{Error, Result};
use weftline_hal_support::clock::{LONGEST_SLEEP, Moment};
use weftline_hal_support::wait::outlasts;

use super::rank::{self, Starter};
use super::{Policy, cores};
use crate::share::Share;

/// How long ranks get to end by themselves after one has failed. Most will have an error of their own to show.
const AFTER_FAILURE: Duration = Duration::from_secs(3);
const BEFORE_RESTART: Duration = Duration::from_millis(500);
/// How long tagged output may take after the last rank, whose children may hold its pipes open for ever.
const LAST_LINES: Duration = Duration::from_secs(2);

/// Runs `command` as each rank of `share`. Returns the ranks that failed for good, in the order seen.
pub fn launch(share: &Share, policy: &Policy, command: &[OsString]) -> Result<Vec<(u32, ExitStatus)>> {
    let signals = listen().map_err(|cause| Error::system("listening for signals", cause))?;
    // The ranks' orphans come to this process, which can then tell when a rank's whole group has ended.
    let _ = process::set_child_subreaper(Some(process::getpid()));
    let cpus = if policy.bind { cores::divide(share.ranks.len())? } else { Vec::new() };
    let starter = Starter { share, command, cpus, taggers: policy.tag.then(Vec::new) };
    let due = |number| Rank { number, restarts: 0, failure: None, state: State::Due(Moment::now()) };
    let mut supervisor = Supervisor {
        policy,
        starter,
        ranks: share.ranks.clone().map(due).collect(),
        stage: Stage::Running,
        passed_on: BTreeSet::new(),
        failures: Vec::new(),
    };
    while supervisor.step()? {
        if let Ok(signal) = signals.recv_timeout(LONGEST_SLEEP / 4) {
            supervisor.pass_on(signal);
        }
    }
    let taggers = supervisor.starter.taggers.take().unwrap_or_default();
    let is_tagging = || taggers.iter().any(|tagger| !tagger.is_finished());
    // A reader that is slow, such as a pager, is waited for.
    while outlasts(LAST_LINES, is_tagging)
        && rank::is_output_stuck()
        && signals.try_iter().all(|signal| signal == SIGCHLD)
    {}
    Ok(std::mem::take(&mut supervisor.failures))
}

fn listen() -> std::io::Result<Receiver<c_int>> {
    let is_ignored = |signal: c_int| {
        // SAFETY: all zeroes is a valid `sigaction`, and with no new one the call only reads the old into it.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action) == 0
                && action.sa_sigaction == libc::SIG_IGN
        }
    };
    // Under `nohup`, say, the ranks are to ignore a signal too.
    let optional =
        [SIGHUP, SIGQUIT, SIGTSTP, SIGUSR1, SIGUSR2].into_iter().filter(|&signal| !is_ignored(signal));
    let (mut signals, (sender, receiver)) =
        (Signals::new(optional.chain([SIGCHLD, SIGCONT, SIGINT, SIGTERM]))?, channel());
    std::thread::Builder::new()
        .spawn(move || signals.forever().try_for_each(|signal| sender.send(signal)))?;
    Ok(receiver)
}

struct Rank {
    number: u32,
    restarts: u32,
    /// Why it was last started again.
    failure: Option<ExitStatus>,
    state: State,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// To be started then.
    Due(Moment),
    Running(Pid),
    /// Its process has ended while the job is being stopped, and others of its group may not have.
    Lingering(Pid),
    Succeeded,
    Ended,
}

#[derive(Clone, Copy)]
enum Stage {
    Running,
    /// A rank has failed for good, and the others are stopped at this moment.
    Failing(Moment),
    /// The ranks have been told to stop, and are killed at this moment.
    Stopping {
        kill_at: Moment,
        is_for_failure: bool,
    },
}

struct Supervisor<'a> {
    policy: &'a Policy,
    starter: Starter<'a>,
    ranks: Vec<Rank>,
    stage: Stage,
    /// The signals that end the job if a rank dies of them.
    passed_on: BTreeSet<c_int>,
    failures: Vec<(u32, ExitStatus)>,
}

impl Supervisor<'_> {
    /// Does what is due, and says whether any rank is left.
    fn step(&mut self) -> Result<bool> {
        let reaped = std::iter::from_fn(|| process::wait(WaitOptions::NOHANG).ok().flatten());
        let mut ended =
            Vec::from_iter(reaped.map(|(pid, status)| (pid, ExitStatus::from_raw(status.as_raw()))));
        // Of ranks that have ended together, one that crashed is the likeliest cause.
        ended.sort_by_key(|(_, status)| status.signal().is_none());
        ended.into_iter().for_each(|(pid, status)| self.note_end(pid, status));

        for index in 0..self.ranks.len() {
            let (is_over, rank) = (self.is_over(), &mut self.ranks[index]);
            match (rank.state, self.stage) {
                (State::Due(_), Stage::Stopping { is_for_failure: false, .. }) => rank.state = State::Ended,
                (State::Due(_), stage) if is_over || !matches!(stage, Stage::Running) => {
                    rank.state = State::Ended;
                    self.failures.extend(rank.failure.map(|status| (rank.number, status)));
                }
                (State::Due(at), _) if at.has_come() => match self.starter.start(rank.number) {
                    Ok(pid) => rank.state = State::Running(pid),
                    Err(error) if rank.restarts == 0 => return Err(error),
                    // The program may be in the middle of an upgrade. Its status is what a shell would give.
                    Err(error) => {
                        tracing::warn!("{error}");
                        self.note_failure(index, ExitStatus::from_raw(127 << 8));
                    }
                },
                (State::Lingering(group), _) if process::test_kill_process_group(group).is_err() => {
                    rank.state = State::Ended
                }
                _ => {}
            }
        }
        let left =
            self.ranks.iter().filter(|rank| !matches!(rank.state, State::Succeeded | State::Ended)).count();
        match self.stage {
            Stage::Failing(at) if left > 0 && at.has_come() => {
                tracing::warn!("a rank has failed, so the {left} that are still running are being stopped");
                self.stop(Signal::TERM, true);
            }
            Stage::Stopping { kill_at, .. } if kill_at.has_come() => self.signal(Signal::KILL),
            _ => {}
        }
        Ok(left > 0)
    }

    fn note_end(&mut self, pid: Pid, status: ExitStatus) {
        let Some(index) = self.ranks.iter().position(|rank| rank.state == State::Running(pid)) else {
            return;
        };
        let Rank { number, state, .. } = &mut self.ranks[index];
        if let Stage::Stopping { is_for_failure, .. } = self.stage {
            *state = State::Lingering(pid);
            let has_obeyed = is_for_failure && matches!(status.signal(), Some(SIGTERM | libc::SIGKILL));
            return self.failures.extend((!status.success() && !has_obeyed).then_some((*number, status)));
        }
        if status.success() {
            return *state = State::Succeeded;
        }
        // A failed rank's children would keep its device, its ports and its connections.
        let _ = process::kill_process_group(pid, Signal::KILL);
        match status.signal().filter(|signal| self.passed_on.contains(signal)) {
            // The terminal has gone or the user has quit, and the program does not handle that.
            Some(_) => {
                *state = State::Ended;
                self.failures.push((*number, status));
                self.stop(Signal::TERM, true);
            }
            None => self.note_failure(index, status),
        }
    }

    /// Whether the job has done its work, so that a rank which came back would wait for the others in vain.
    fn is_over(&self) -> bool {
        let is_working =
            |rank: &Rank| rank.restarts == 0 && matches!(rank.state, State::Due(_) | State::Running(_));
        self.ranks.iter().any(|rank| rank.state == State::Succeeded) && !self.ranks.iter().any(is_working)
    }

    fn note_failure(&mut self, index: usize, status: ExitStatus) {
        self.ranks[index].state = State::Ended;
        let (may_restart, most) =
            (matches!(self.stage, Stage::Running) && !self.is_over(), self.policy.restart);
        let Rank { number, restarts, failure, state } = &mut self.ranks[index];
        if may_restart && *restarts < most {
            (*restarts, *failure, *state) =
                (*restarts + 1, Some(status), State::Due(Moment::after(BEFORE_RESTART)));
            return tracing::warn!(
                "rank {number} ended with {status}, and is started again ({restarts} of {most})"
            );
        }
        self.failures.push((*number, status));
        match self.stage {
            _ if self.policy.keep_going => {
                tracing::warn!("rank {number} ended with {status}, and the others go on")
            }
            Stage::Running => self.stage = Stage::Failing(Moment::after(AFTER_FAILURE)),
            _ => {}
        }
    }

    fn pass_on(&mut self, signal: c_int) {
        match (signal, Signal::from_named_raw(signal)) {
            (SIGINT, _) if matches!(self.stage, Stage::Stopping { is_for_failure: false, .. }) => {
                self.signal(Signal::KILL)
            }
            (SIGTERM | SIGINT, Some(signal)) => self.stop(signal, false),
            // A service may take these as orders to reload or to dump its stacks.
            (SIGHUP | SIGQUIT, Some(named)) => {
                self.passed_on.insert(signal);
                self.signal(named);
            }
            (SIGTSTP, _) => {
                self.signal(Signal::STOP);
                let _ = signal_hook::low_level::emulate_default_handler(SIGTSTP);
                // The first process of a container cannot stop itself, and gets no SIGCONT.
                self.signal(Signal::CONT);
            }
            (SIGCONT | SIGUSR1 | SIGUSR2, Some(signal)) => self.signal(signal),
            _ => {}
        }
    }

    fn stop(&mut self, signal: Signal, is_for_failure: bool) {
        self.signal(signal);
        // A rank that is stopped could not run its handler.
        self.signal(Signal::CONT);
        if !matches!(self.stage, Stage::Stopping { .. }) {
            self.stage = Stage::Stopping { kill_at: Moment::after(self.policy.grace), is_for_failure };
        }
    }

    fn signal(&self, signal: Signal) {
        for rank in &self.ranks {
            if let State::Running(group) | State::Lingering(group) = rank.state {
                let _ = process::kill_process_group(group, signal);
            }
        }
    }
}

impl Drop for Supervisor<'_> {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
    }
}
