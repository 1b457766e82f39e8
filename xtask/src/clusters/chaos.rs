//! Chaos rounds over the host backend's links and over each network provider, and on hosts that come and go.

use std::process::Command;

use anyhow::Result;

use super::hosts::Cluster;
use super::job::Job;
use super::{Runner, mpi, ofi, outages, ucx};
use crate::shell;

#[derive(clap::Args)]
pub struct Arguments {
    /// The number of rounds, which are shared out among the links and the providers
    #[arg(long, value_name = "N", default_value_t = 1000)]
    rounds: u64,
    /// The first round's seed
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Run all rounds on this backend's links instead
    #[arg(long, value_name = "NAME")]
    backend: Option<String>,
    /// Run only the rounds of the providers whose names contain this, or `outages`
    filter: Option<String>,
}

type Preparation = fn(Job) -> Result<Job>;

/// The percentage of the rounds that have [outages].
const OUTAGES: u64 = 25;

/// The links and the providers, each with its percentage of the rounds.
const SHARES: [(&str, u64, Preparation); 9] = [
    ("links", 20, Ok),
    ("tcp", 15, |job| Ok(job.arguments("--net tcp"))),
    ("ofi:tcp", 10, |job| ofi::system(job.arguments("--net ofi:tcp"))),
    ("ofi:shm", 5, |job| ofi::system(job.arguments("--net ofi:shm"))),
    // PSM3 serves one communicator at a time, so the survivors go on over TCP.
    ("ofi:psm3", 5, |job| {
        ofi::with_psm3(job.arguments("--net ofi:psm3,tcp").env("PSM3_DEVICES", "self,shm"))
    }),
    ("ucx:system", 5, |job| ucx::system(job.arguments("--net ucx"))),
    ("ucx:newest", 5, |job| ucx::newest(job.arguments("--net ucx"))),
    ("open_mpi", 5, |job| Ok(under(job, &mpi::open_mpi()?))),
    ("mpich", 5, |job| Ok(under(job, &mpi::mpich()?))),
];

fn under(job: Job, launcher: &Job) -> Job {
    job.arguments("--net mpi --jobs 1 --launcher").argument(launcher.line())
}

pub fn main(Arguments { rounds, seed, backend, filter }: &Arguments) -> Result<()> {
    if let Some(backend) = backend {
        let mut chaos = Command::new(shell::program("chaos")?);
        return shell::run(chaos.args([
            "--backend",
            backend,
            "--rounds",
            &rounds.to_string(),
            "--seed",
            &seed.to_string(),
        ]));
    }
    let (mut runner, mut seed) = (Runner::new(filter.as_deref(), false)?, *seed);
    for (name, percentage, prepare) in SHARES {
        let rounds = (rounds * percentage).div_ceil(100);
        runner.scenario(&format!("chaos::{name}"), |runner| {
            let job = prepare(runner.program("chaos", &format!("--rounds {rounds} --seed {seed}")))?;
            Cluster::alone(job)?.succeeded().map(|ending| print!("\n{}", ending.stdout))
        });
        seed = seed.wrapping_add(rounds);
    }
    runner.scenario("chaos::outages", |runner| {
        outages::play_all(runner, seed, (rounds * OUTAGES).div_ceil(100))
    });
    runner.conclude()
}
