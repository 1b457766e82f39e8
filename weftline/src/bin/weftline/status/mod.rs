//! `weftline status`: shows every rank of a live job, and names the one that holds the others up.

mod find;

use std::cmp::Reverse;
use std::io::{IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

use indicatif::BinaryBytes;
use serde::Serialize;
use weftline::{JobStatus, RankState, RankStatus, Result};

const REFRESH: Duration = Duration::from_secs(1);
/// Clears a terminal.
const CLEAR: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Arguments {
    /// The process of one of the job's ranks on this host, or of their launcher
    pid: u32,
    /// Print one JSON object, or with --watch one to a line
    #[arg(long)]
    json: bool,
    /// Show the job every second until it ends. The straggler is then that of the last second
    #[arg(long)]
    watch: bool,
}

#[derive(Serialize)]
struct Report<'a> {
    /// The largest communicator that works, which stands for the job.
    #[serde(flatten)]
    main: &'a JobStatus,
    /// The process's other communicators.
    others: &'a [JobStatus],
}

pub fn main(&Arguments { pid, json, watch }: &Arguments) -> Result<ExitCode> {
    let (mut jobs, mut earlier) = (find::jobs(pid)?, Vec::<JobStatus>::new());
    loop {
        let processes =
            |job: &JobStatus| Vec::from_iter(job.ranks.iter().map(|rank| (rank.host.clone(), rank.pid)));
        let mut shown = jobs.clone();
        for (job, earlier) in
            shown.iter_mut().zip(&earlier).filter(|(job, earlier)| processes(job) == processes(earlier))
        {
            job.straggler = job.straggler_since(earlier);
        }
        shown.sort_by_key(|job| {
            (job.failure.is_some(), Reverse((job.ranks.len(), job.ranks.iter().map(|rank| rank.calls).max())))
        });
        let text = match &shown[..] {
            [] => String::new(),
            [main, others @ ..] if json => {
                serde_json::to_string(&Report { main, others }).unwrap_or_default() + "\n"
            }
            [main, others @ ..] => {
                let start = if !watch {
                    ""
                } else if std::io::stdout().is_terminal() {
                    CLEAR
                } else {
                    "\n"
                };
                format!("{start}{}", describe(main, others))
            }
        };
        if !watch {
            return crate::print(&text).map(|()| ExitCode::SUCCESS);
        }
        if std::io::stdout().write_all(text.as_bytes()).is_err() {
            return Ok(ExitCode::SUCCESS);
        }
        std::thread::sleep(REFRESH);
        // A launcher may be between two starts of its ranks.
        earlier = std::mem::replace(&mut jobs, find::jobs(pid).unwrap_or_default());
        if jobs.is_empty() && find::has_ended(pid) {
            return Ok(ExitCode::SUCCESS);
        }
    }
}

/// The table of the `main` communicator, and of those of the `others` that have something to show.
fn describe(main: &JobStatus, others: &[JobStatus]) -> String {
    let (notable, quiet): (Vec<_>, Vec<_>) = others.iter().partition(|job| !findings(job).is_empty());
    let mut text = table(main);
    notable.into_iter().for_each(|job| {
        text += &format!("\nanother communicator, of {} ranks:\n{}", job.ranks.len(), table(job))
    });
    if !quiet.is_empty() {
        text += &format!("\nother communicators with nothing to report: {}\n", quiet.len());
    }
    text
}

fn table(job: &JobStatus) -> String {
    let header = ["rank", "host", "pid", "state", "calls", "bytes", "waiting", "awaited", "last call"]
        .map(String::from);
    let row = |rank: &RankStatus| {
        let awaited =
            Vec::from_iter(rank.waiting_for.iter().take(4).map(|peer| peer.0.to_string())).join(",");
        let state = match rank.state {
            RankState::Waiting => {
                format!("waiting for {awaited}{}", if rank.waiting_for.len() > 4 { ",..." } else { "" })
            }
            state => state.to_string().replace('_', " "),
        };
        let [waiting, awaited] =
            [rank.seconds_waiting, rank.seconds_awaited].map(|seconds| format!("{seconds:.2} s"));
        let (bytes, last_call) =
            (BinaryBytes(rank.bytes).to_string(), rank.last_call.clone().unwrap_or_default());
        [
            rank.rank.0.to_string(),
            rank.host.clone(),
            rank.pid.to_string(),
            state,
            rank.calls.to_string(),
            bytes,
            waiting,
            awaited,
            last_call,
        ]
    };
    let rows = Vec::from_iter([header].into_iter().chain(job.ranks.iter().map(row)));
    let widths: [usize; 9] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    let line = |row: &[String; 9]| {
        String::from_iter(row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")))
    };
    let lines = rows.iter().map(line).chain(findings(job));
    lines.map(|line| line.trim_end().to_owned() + "\n").collect()
}

fn findings(job: &JobStatus) -> Vec<String> {
    let name = |rank: &RankStatus| format!("{} (host {}, pid {})", rank.rank, rank.host, rank.pid);
    let straggler = job.straggler.and_then(|rank| job.ranks.get(rank.index())).map(|rank| {
        format!(
            "straggler: {}. Others have waited {:.2} s for it, and it {:.2} s for them",
            name(rank),
            rank.seconds_awaited,
            rank.seconds_waiting
        )
    });
    let silent = job.ranks.iter().filter(|rank| rank.state == RankState::NotAnswering).take(8);
    let silent = silent.map(|rank| format!("no answer: {} is stopped or cut off", name(rank)));
    straggler
        .into_iter()
        .chain(silent)
        .chain(job.failure.iter().map(|failure| format!("failed: {failure}")))
        .collect()
}
