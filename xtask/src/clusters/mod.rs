//! Runs the suite and the failure scenarios on the real network libraries and launchers.
//!
//! Every job runs on [test hosts](hosts), since these libraries listen on whatever interface they find.

pub mod chaos;
pub mod hosts;
pub mod job;
mod launchers;
mod mpi;
mod nccl;
mod networks;
mod ofi;
mod outages;
mod rails;
mod services;
mod tcp;
pub mod tools;
mod ucx;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};

use self::hosts::Cluster;
use self::job::Job;
use self::tools::Missing;
use crate::shell;

/// Which library's scenarios to run.
#[derive(Clone, Copy)]
pub enum Library {
    /// libfabric, and the plain TCP that it falls back to.
    Ofi {
        is_plugin: bool,
    },
    Ucx,
    Mpi,
}

pub fn main(library: Library, filter: Option<&str>, slow: bool) -> Result<()> {
    let mut runner = Runner::new(filter, slow)?;
    match library {
        Library::Ofi { is_plugin } => {
            // "auto" prefers a plug-in, but passes over the built-in libfabric where there is no fast NIC.
            let automatic = if is_plugin { "ofi:tcp" } else { "tcp" };
            tcp::scenarios(&mut runner, automatic);
            networks::scenarios(&mut runner, automatic);
            nccl::scenarios(&mut runner);
            services::scenarios(&mut runner);
            rails::scenarios(&mut runner, "tcp::rails", "tcp", Ok);
            launchers::scenarios(&mut runner);
            ofi::scenarios(&mut runner);
        }
        Library::Ucx => ucx::scenarios(&mut runner),
        Library::Mpi => mpi::scenarios(&mut runner),
    }
    runner.conclude()
}

struct Runner<'a> {
    /// Where cargo has put the workspace's programs.
    programs: PathBuf,
    filter: Option<&'a str>,
    slow: bool,
    passed: usize,
    skipped: usize,
    failed: Vec<String>,
}

impl<'a> Runner<'a> {
    fn new(filter: Option<&'a str>, slow: bool) -> Result<Self> {
        let conformance = shell::program("conformance")?;
        let programs = conformance.parent().map(PathBuf::from).unwrap_or_default();
        Ok(Self { programs, filter, slow, passed: 0, skipped: 0, failed: Vec::new() })
    }

    fn conclude(self) -> Result<()> {
        let Self { passed, skipped, failed, .. } = self;
        println!("\n{passed} scenarios passed, {} failed, {skipped} skipped", failed.len());
        ensure!(failed.is_empty(), "these failed: {}", failed.join(", "));
        Ok(())
    }

    fn scenario(&mut self, name: &str, body: impl FnOnce(&Self) -> Result<()>) {
        if !name.contains(self.filter.unwrap_or_default()) {
            return;
        }
        let (start, is_ci) = (Instant::now(), std::env::var("CI").is_ok_and(|value| value == "true"));
        match body(self) {
            Ok(()) => {
                self.passed += 1;
                println!("{name} ... ok ({:.1?})", start.elapsed());
            }
            Err(error) if error.is::<Missing>() && !is_ci => {
                self.skipped += 1;
                println!("{name} ... skipped: {error:#}");
            }
            Err(error) => {
                self.failed.push(name.into());
                println!("{name} ... FAILED: {error:#}");
            }
        }
    }

    fn slow_scenario(&mut self, name: &str, body: impl FnOnce(&Self) -> Result<()>) {
        if self.slow {
            self.scenario(name, body);
        } else if name.contains(self.filter.unwrap_or_default()) {
            self.skipped += 1;
            println!("{name} ... skipped: it needs --slow");
        }
    }

    /// One of the workspace's programs, with arguments that are separated by spaces.
    fn program(&self, name: &str, arguments: &str) -> Job {
        Job::new(self.programs.join(name)).arguments(arguments)
    }

    /// The conformance suite: every test, with a tenth of its cases unless the slow scenarios run too.
    fn suite(&self, arguments: &str) -> Job {
        self.program("conformance", arguments).arguments(if self.slow { "" } else { "--quick" })
    }

    /// An all-reduce of a short and a long message, whose report is JSON.
    fn bench(&self, arguments: &str) -> Job {
        let bench = self
            .program("weftline", "bench all_reduce --backend host --json -b 8 -e 256K -f 32768 -n 2 -w 0");
        bench.arguments(arguments).env("WEFTLINE_TIMEOUT", "120")
    }

    /// Runs the suite with `layout[h]` ranks on host `h`, where only the pairs on different hosts use `net`.
    fn suite_across_hosts(&self, layout: &[usize], prepare: impl Fn(Job) -> Job, net: &str) -> Result<()> {
        let job = prepare(self.suite(&format!("--net {net}")));
        Cluster::new(layout.len())?.run_ranks(layout, |_| job.clone())?[0].passed_tests()
    }

    /// Kills one of two ranks in the middle of its calls over `net`, and expects the other to name it.
    fn kill_a_peer(&self, prepare: fn(Job) -> Result<Job>, net: &str) -> Result<()> {
        let bench = format!("bench all_reduce --backend host --net {net} -b 1M -e 1M -n 100000000");
        let job = prepare(self.program("weftline", &bench))?;
        // Rank 1 is killed once it has used far more processor time than connecting takes.
        let doomed = Job::new("prlimit").argument("--cpu=3").running(job.clone());
        let endings = Cluster::new(2)?.try_ranks(&[1, 1], |rank, local, size| {
            tcp::under_torchrun([&job, &doomed][rank].clone(), rank, local, size)
        })?;
        endings[0].refused()?.said(1, &["error", "rank 1 (host node1"]).map(drop)
    }
}

/// The program that holds a package's unit tests.
fn unit_tests(package: &str) -> Result<Job> {
    // With the whole workspace's features, so that nothing is built twice.
    shell::build(&["test", "--workspace", "--lib", "--no-run"], &package.replace('-', "_")).map(Job::new)
}
