//! `weftline doctor`: what works here, and why the rest does not.
//!
//! This process loads no vendor's library. Children do, so that a crash or a hang is a finding.

mod backends;
mod child;
mod job;
mod networks;
mod plugins;
mod surroundings;
mod text;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use weftline::{Error, Launch, Result};

use self::child::Probe;

#[derive(clap::Args)]
pub struct Arguments {
    /// Print one JSON object instead of the text
    #[arg(long)]
    json: bool,
    /// Save the job's topology, or else that of this host's devices, for `weftline plan`
    #[arg(long, value_name = "FILE")]
    save_topology: Option<PathBuf>,
    /// How long one probe may take before it counts as hung
    #[arg(long, value_name = "SECONDS", default_value_t = 120, value_parser = clap::value_parser!(u32).range(1..))]
    patience: u32,
    /// Be a child, and run the probe that is on the standard input
    #[arg(long, hide = true)]
    probe: bool,
}

/// Something that works, or the reason why it does not, with the remedy if one is known.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Finding {
    name: String,
    usable: bool,
    reason: Option<String>,
}

impl Finding {
    fn of<T>(name: &str, outcome: Result<T, impl ToString>) -> Self {
        let reason = outcome.err().map(|reason| reason.to_string());
        Self { name: name.into(), usable: reason.is_none(), reason }
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Report {
    version: String,
    host: String,
    plugins: Vec<plugins::Plugin>,
    backends: Vec<backends::Backend>,
    networks: Vec<Finding>,
    launcher: surroundings::Launcher,
    limits: Vec<surroundings::Limit>,
    job: Option<job::Job>,
}

pub fn main(arguments: &Arguments) -> Result<ExitCode> {
    if arguments.probe {
        return child::serve();
    }
    let (patience, launch) = (Duration::from_secs(arguments.patience.into()), Launch::from_env());
    let (launcher, plugins) = (surroundings::launcher(), plugins::examine(patience)?);
    let (backends, topologies): (Vec<_>, Vec<_>) =
        weftline::backends().iter().map(|backend| backends::examine(backend.name(), patience)).unzip();
    let mut report = Report {
        version: env!("CARGO_PKG_VERSION").into(),
        host: rustix::system::uname().nodename().to_string_lossy().into(),
        plugins,
        backends,
        networks: networks::examine(patience),
        launcher,
        limits: surroundings::limits(),
        job: None,
    };
    let mut topology = topologies.into_iter().flatten().next();
    let launch = launch.unwrap_or_else(|error| {
        job::Outcome::enter(Err(error), &mut report);
        None
    });
    if launch.is_some() {
        // The other ranks may each be waiting for a probe that hangs.
        let outcome = Probe::Job(Box::new(report.clone())).run::<job::Outcome>(4 * patience);
        topology = job::Outcome::enter(outcome, &mut report);
    }

    let failure = report.job.as_ref().and_then(|job| job.finding.reason.clone());
    if launch.is_none_or(|launch| launch.rank.0 == 0) {
        let json = || serde_json::to_string(&report).expect("numbers and names always serialise");
        crate::print(&if arguments.json { json() } else { text::of(&report) })?;
        if let Some(path) = &arguments.save_topology {
            let topology =
                topology.ok_or_else(|| Error::unsupported("no ranks connected, so there is no topology"))?;
            std::fs::write(path, topology)
                .map_err(|cause| Error::system(format!("writing {}", path.display()), cause))?;
        }
    } else if let Some(reason) = &failure {
        // One write, so that the lines of several ranks do not mix.
        let line = format!("error: {reason}\n");
        eprint!("{line}");
    }
    let is_usable = failure.is_none() && report.backends.iter().any(|backend| backend.finding.usable);
    Ok(if is_usable { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
