//! Starting one rank's process.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::JoinHandle;

use rustix::process::{Pid, Signal};
use rustix::thread::CpuSet;
use weftline::{Error, Result};

use crate::share::Share;

/// A longer line is passed on in pieces.
const LONGEST_LINE: u64 = 64 << 10;

/// How many threads are in the middle of writing a tagged line.
static WRITING: AtomicUsize = AtomicUsize::new(0);

/// What all of a command's ranks are started with.
pub struct Starter<'a> {
    pub share: &'a Share,
    pub command: &'a [OsString],
    /// Each local rank's CPUs, unless they are not bound.
    pub cpus: Vec<CpuSet>,
    /// The threads that tag the ranks' lines, if those are tagged.
    pub taggers: Option<Vec<JoinHandle<()>>>,
}

impl Starter<'_> {
    /// Starts a rank as the leader of a process group, so that a signal can reach its children too. It gets a session
    /// as well, since a mere group in the background would be stopped for reading the terminal.
    pub fn start(&mut self, rank: u32) -> Result<Pid> {
        let (local_rank, mut command) = (rank - self.share.ranks.start, Command::new(&self.command[0]));
        command.args(&self.command[1..]).stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
        command.envs(self.share.variables.iter().cloned());
        command.env("WEFTLINE_RANK", rank.to_string()).env("WEFTLINE_LOCAL_RANK", local_rank.to_string());
        if self.taggers.is_some() {
            command.stdout(Stdio::piped()).stderr(Stdio::piped());
        }
        let cpus = self.cpus.get(local_rank as usize).copied();
        // SAFETY: the closure only makes system calls, which is safe between fork and exec.
        unsafe {
            command.pre_exec(move || {
                rustix::process::setsid()?;
                Ok(cpus.iter().try_for_each(|cpus| rustix::thread::sched_setaffinity(None, cpus))?)
            })
        };
        let failed = |cause| Error::system(format!("starting {}", self.command[0].display()), cause);
        // The supervisor waits for all its children at once, and not through this value.
        let mut child = tied_to_this_thread(&mut command).spawn().map_err(failed)?;
        if let (Some(taggers), Some(stdout), Some(stderr)) =
            (&mut self.taggers, child.stdout.take(), child.stderr.take())
        {
            taggers.retain(|tagger| !tagger.is_finished());
            taggers.push(
                std::thread::Builder::new().spawn(move || tag(rank, stdout, io::stdout())).map_err(failed)?,
            );
            taggers.push(
                std::thread::Builder::new().spawn(move || tag(rank, stderr, io::stderr())).map_err(failed)?,
            );
        }
        Ok(Pid::from_child(&child))
    }
}

/// Copies lines until either end closes. Each is one write, so that the lines of several ranks do not mix.
fn tag(rank: u32, from: impl Read, mut to: impl Write) {
    let mut from = BufReader::new(from);
    loop {
        let mut line = format!("[{rank}] ").into_bytes();
        let count = from.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line).unwrap_or(0);
        line.extend((!line.ends_with(b"\n")).then_some(b'\n'));
        WRITING.fetch_add(1, Ordering::Relaxed);
        let is_over = count == 0 || to.write_all(&line).is_err();
        WRITING.fetch_sub(1, Ordering::Relaxed);
        if is_over {
            return;
        }
    }
}

/// Whether a tagged line is waiting for the reader of this command's output.
pub fn is_output_stuck() -> bool {
    WRITING.load(Ordering::Relaxed) > 0
}

/// Has the child killed when the thread that starts it ends.
pub fn tied_to_this_thread(command: &mut Command) -> &mut Command {
    // SAFETY: the closure makes one system call, which is safe between fork and exec.
    unsafe { command.pre_exec(|| Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)) }
}
