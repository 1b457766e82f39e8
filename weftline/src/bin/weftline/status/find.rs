//! From a process id to the communicators of a job, by way of `/proc`.

use std::collections::HashSet;
use std::io::ErrorKind as IoKind;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::Duration;

use weftline::{Error, ErrorKind, JobStatus, Result, STATUS_SOCKET_PREFIX};

/// How long a process has to answer. It gives each rank that is stuck a second.
const PATIENCE: Duration = Duration::from_secs(20);

struct Process {
    pid: u32,
    parent: u32,
    /// Its letter in `ps`.
    state: String,
}

impl Process {
    fn is_stopped(&self) -> bool {
        self.state.eq_ignore_ascii_case("t")
    }
}

pub fn has_ended(pid: u32) -> bool {
    processes().iter().all(|process| process.pid != pid || process.state == "Z")
}

/// The communicators of the process `pid`, or else of the first of its descendants that has any.
pub fn jobs(pid: u32) -> Result<Vec<JobStatus>> {
    let all = processes();
    let process = all
        .iter()
        .find(|process| process.pid == pid)
        .ok_or_else(|| Error::invalid(format!("there is no process {pid}")))?;
    let is_ours = |pid| {
        std::fs::metadata(format!("/proc/{pid}"))
            .is_ok_and(|folder| folder.uid() == rustix::process::geteuid().as_raw())
    };
    if !is_ours(pid) {
        return Err(Error::new(ErrorKind::System, format!("process {pid} belongs to another user"))
            .with_hint("only a job's own user may ask"));
    }
    let mut obstacle = None;
    let mut first_answer = |top, fits: &dyn Fn(&JobStatus) -> bool| {
        let askable = family(&all, top)
            .into_iter()
            .flat_map(|process| sockets(process.pid).into_iter().map(move |name| (process, name)));
        let answers = askable.filter_map(|(process, name)| {
            ask(process, &name).inspect_err(|error| _ = obstacle.get_or_insert(error.clone())).ok()
        });
        answers.map(|jobs| Vec::from_iter(jobs.into_iter().filter(fits))).find(|jobs| !jobs.is_empty())
    };
    // A rank that is stopped cannot answer, but another that its launcher has started can.
    let has_it = |job: &JobStatus| job.ranks.iter().any(|rank| rank.pid == pid);
    let found = first_answer(pid, &|_| true)
        .or_else(|| process.is_stopped().then(|| first_answer(process.parent, &has_it))?);
    found.ok_or_else(|| {
        obstacle.unwrap_or_else(|| {
            Error::new(
                ErrorKind::System,
                format!("neither process {pid} nor any that it has started has a communicator"),
            )
            .with_hint("give the id of a rank, or of the launcher on a rank's host")
        })
    })
}

fn processes() -> Vec<Process> {
    let read = |entry: std::fs::DirEntry| {
        let (pid, text) =
            (entry.file_name().to_str()?.parse().ok()?, std::fs::read(entry.path().join("stat")).ok()?);
        // The name, which may hold any byte, ends at the last bracket.
        let mut fields = str::from_utf8(text.rsplit(|&byte| byte == b')').next()?).ok()?.split_whitespace();
        Some(Process { pid, state: fields.next()?.into(), parent: fields.next()?.parse().ok()? })
    };
    std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(read).collect()
}

/// The process `top` and its descendants, nearest first.
fn family(all: &[Process], top: u32) -> Vec<&Process> {
    let (mut found, mut next) = (Vec::from_iter(all.iter().filter(|process| process.pid == top)), 0);
    while let Some(parent) = found.get(next).map(|process| process.pid) {
        found.extend(all.iter().filter(|process| process.parent == parent));
        next += 1;
    }
    found
}

/// The names of the status sockets that the process has open.
fn sockets(pid: u32) -> HashSet<String> {
    let descriptors = std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    let open: HashSet<_> =
        descriptors.filter_map(|entry| Some(entry.path().read_link().ok()?.into_os_string())).collect();
    let table = std::fs::read(format!("/proc/{pid}/net/unix")).unwrap_or_default();
    let name_if_open = |line: &str| {
        let mut fields = line.split_whitespace().skip(6);
        let (inode, name) = (fields.next()?, fields.next()?.strip_prefix('@')?);
        (name.starts_with(STATUS_SOCKET_PREFIX)
            && open.contains(std::ffi::OsStr::new(&format!("socket:[{inode}]"))))
        .then(|| name.into())
    };
    String::from_utf8_lossy(&table).lines().filter_map(name_if_open).collect()
}

fn ask(process: &Process, name: &str) -> Result<Vec<JobStatus>> {
    let pid = process.pid;
    if process.is_stopped() {
        return Err(Error::new(ErrorKind::Timeout, format!("process {pid} is stopped"))
            .with_hint("ask another of the job's ranks"));
    }
    let read = || {
        let socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        std::io::read_to_string(socket)
    };
    let text = read().map_err(|cause| match cause.kind() {
        IoKind::ConnectionRefused => Error::system(format_args!("asking process {pid}"), cause).with_hint(
            format!("if it is in a container, run this there, or under `nsenter --net --target {pid}`"),
        ),
        IoKind::WouldBlock => {
            Error::new(ErrorKind::Timeout, format!("process {pid} gave no answer in {PATIENCE:?}"))
        }
        _ => Error::system(format_args!("asking process {pid}"), cause),
    })?;
    serde_json::from_str(&text).map_err(|cause| {
        Error::new(ErrorKind::Mismatch, format!("process {pid} gave no status ({cause})"))
            .with_hint("ask as the job's own user, with its release")
    })
}
