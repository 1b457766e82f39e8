//! The `weftline` command. It exits with 0 on success, 1 on failure and 2 on bad usage. `run` passes on the
//! status of a rank that fails.

mod bench;
mod doctor;
mod job;
mod links;
mod plan;
mod run;
mod share;
mod status;
mod storage;
mod tune;

use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tracing::level_filters::LevelFilter;
use weftline::{Collective, Error, ErrorKind, Result};

/// Collectives for CPUs and accelerators.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Time an operation over a range of sizes, and check every element
    Bench(bench::Arguments),
    /// Say what works on this machine or in this job, and why the rest does not
    Doctor(doctor::Arguments),
    /// Measure the bandwidth and the latency between every two ranks, and to and from the host
    Links(links::Arguments),
    /// Show the algorithm that a call would use on a machine, and check its plans
    Plan(Box<plan::Arguments>),
    /// Start the ranks of a job on this host, or a program with libnccl preloaded
    Run(run::Arguments),
    /// Show every rank of a running job, and name the one that holds the others up
    Status(status::Arguments),
    /// Time the algorithms for each operation and size, and write a file for WEFTLINE_MODEL
    Tune(tune::Arguments),
}

fn main() -> ExitCode {
    let command = Arguments::parse().command;
    let outcome = start_logging().and_then(|()| match command {
        Command::Bench(arguments) => bench::main(&arguments),
        Command::Doctor(arguments) => doctor::main(&arguments),
        Command::Links(arguments) => links::main(&arguments),
        Command::Plan(arguments) => plan::main(&arguments),
        Command::Run(arguments) => run::main(&arguments),
        Command::Status(arguments) => status::main(&arguments),
        Command::Tune(arguments) => tune::main(&arguments),
    });
    outcome.unwrap_or_else(|error| {
        // One write, so that the lines of several ranks do not mix.
        let line = format!("error: {error}\n");
        eprint!("{line}");
        ExitCode::from(if error.kind() == ErrorKind::InvalidArgument { 2 } else { 1 })
    })
}

/// Prints whole lines. A reader that has had enough, such as `head`, is no failure.
fn print(text: &str) -> Result<()> {
    match std::io::stdout().write_all(format!("{}\n", text.trim_end()).as_bytes()) {
        Err(cause) if cause.kind() != std::io::ErrorKind::BrokenPipe => Err(Error::system("printing", cause)),
        _ => Ok(()),
    }
}

/// The operation called `name`, which must be among the `allowed`.
fn one_of(allowed: &[Collective], name: &str) -> Result<Collective> {
    let unknown = || unknown_operation(name, &Vec::from_iter(allowed.iter().map(|each| each.name())));
    name.parse().ok().filter(|found| allowed.contains(found)).ok_or_else(unknown)
}

fn unknown_operation(name: &str, known: &[&str]) -> Error {
    Error::invalid(format!("unknown operation {name:?}"))
        .with_hint(format!("use one of {}", known.join(", ")))
}

fn start_logging() -> Result<()> {
    let text = std::env::var("WEFTLINE_LOG").unwrap_or_default();
    let level = match text.trim() {
        "" => LevelFilter::WARN,
        level => level.parse().map_err(|_| {
            Error::invalid(format!("WEFTLINE_LOG: unknown level {text:?}"))
                .with_hint("use one of off, error, warn, info, debug, trace")
        })?,
    };
    tracing_subscriber::fmt()
        .with_ansi(false)
        .with_writer(std::io::stderr)
        .with_max_level(level)
        .without_time()
        .with_target(false)
        .init();
    Ok(())
}
