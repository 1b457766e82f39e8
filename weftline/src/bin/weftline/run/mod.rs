//! `weftline run`: starts the ranks of a job on this host, and sees that none outlives it.

mod cores;
mod preload;
mod rank;
mod supervisor;

use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode};
use std::time::Duration;

use weftline::{Error, MAX_RANKS, Result};

pub use self::rank::tied_to_this_thread;
pub use self::supervisor::launch;
use crate::share::{Place, Share};

#[derive(clap::Args)]
#[command(mut_group("Place", |group| group.requires("ranks")), mut_group("Policy", |group| group.requires("ranks")))]
pub struct Arguments {
    /// The number of ranks to start on this host
    #[arg(short = 'n', long, value_parser = rank_count, required_unless_present = "nccl")]
    ranks: Option<u32>,
    /// Preload Weftline's libnccl. Without -n the command runs once, and may be another launcher, such as torchrun
    #[arg(long)]
    nccl: bool,
    #[command(flatten)]
    place: Place,
    #[command(flatten)]
    policy: Policy,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// How the ranks are run.
#[derive(clap::Args)]
pub struct Policy {
    /// How long ranks have to end after SIGTERM or SIGINT, before they are killed
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    grace: Duration,
    /// Let the other ranks go on when one fails
    #[arg(long)]
    keep_going: bool,
    /// Start a rank that fails again, up to this many times, while the others go on
    #[arg(long, value_name = "N", default_value_t = 0)]
    restart: u32,
    /// Put its rank before each line that a rank prints
    #[arg(long)]
    tag: bool,
    /// Divide this command's cores among the ranks
    #[arg(long)]
    bind: bool,
}

impl Policy {
    /// For the ranks of a command that measures, which have nothing to save.
    pub const PLAIN: Self =
        Self { grace: Duration::from_secs(3), keep_going: false, restart: 0, tag: false, bind: false };
}

pub fn rank_count(text: &str) -> Result<u32, String> {
    let count = text.trim().parse().ok().filter(|count| (1..=MAX_RANKS as u32).contains(count));
    count.ok_or_else(|| format!("a job needs a whole number of ranks, at least 1 and at most {MAX_RANKS}"))
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.ok_or("give a number of seconds, such as 30 or 2.5")
}

pub fn main(Arguments { ranks, nccl, place, policy, command }: &Arguments) -> Result<ExitCode> {
    let preload = nccl.then(preload::value).transpose()?.map(|value| ("LD_PRELOAD", value));
    let Some(ranks) = ranks else {
        let cause = Command::new(&command[0]).args(&command[1..]).envs(preload).exec();
        return Err(Error::system(format!("starting {}", command[0].display()), cause));
    };
    let mut share = Share::new(*ranks, place)?;
    share.variables.extend(preload);
    let failures = launch(&share, policy, command)?;
    for (rank, status) in &failures {
        eprintln!("error: rank {rank} ended with {status}");
    }
    // As in a shell, a death by a signal becomes 128 plus its number.
    let code =
        failures.first().and_then(|(_, status)| status.code().or(status.signal().map(|signal| 128 + signal)));
    Ok((code.unwrap_or(0) as u8).into())
}
