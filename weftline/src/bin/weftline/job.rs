//! The ranks of a command that measures: threads, processes of its own, or those of a launcher.

use std::process::ExitCode;

use weftline::{Builder, Communicator, Error, ErrorKind, Features, Launch, Result};

use crate::run;
use crate::share::{self, Place, Share};

/// The hardware queues per GPU that its threads need to run side by side, and the most that CUDA has.
const GPU_QUEUES: u32 = 32;

#[derive(clap::Args)]
pub struct Job {
    /// auto, host, cuda or levelzero [default: auto]
    #[arg(long, value_name = "NAME")]
    backend: Option<String>,
    /// The number of ranks [default: one per device, and at least 2]
    #[arg(long, value_name = "N", value_parser = run::rank_count)]
    ranks: Option<u32>,
    /// Start the ranks as threads, which is the default when they share an accelerator
    #[arg(long)]
    threads: bool,
    /// Start the ranks as processes, even if they share an accelerator
    #[arg(long, conflicts_with = "threads")]
    processes: bool,
    /// The network provider for ranks with no link: auto, tcp, ucx, mpi, ofi, ofi:PROVIDER, or a list [default: auto]
    #[arg(long, value_name = "NAME")]
    net: Option<String>,
    /// Send all traffic through the network provider, even on one host
    #[arg(long)]
    net_only: bool,
}

/// A job whose backend and size are known.
pub struct Ranks<'a> {
    job: &'a Job,
    backend: String,
    pub count: u32,
    /// Whether ranks have to share an accelerator.
    is_crowded: bool,
    is_launched: bool,
}

impl Job {
    /// To be called before the process has a second thread.
    pub fn settle(&self) -> Result<Ranks<'_>> {
        let launch = Launch::from_env()?;
        if self.wants_all_queues(launch.is_some())
            && std::env::var_os("CUDA_DEVICE_MAX_CONNECTIONS").is_none()
        {
            // SAFETY: no other thread exists yet.
            unsafe { std::env::set_var("CUDA_DEVICE_MAX_CONNECTIONS", GPU_QUEUES.to_string()) };
        }
        let backend = match &self.backend {
            Some(name) => weftline::backend(name)?,
            None => weftline::backend_from_env()?.map_or_else(|| weftline::backend("auto"), Ok)?,
        };
        let devices = backend.device_count()? as u32;
        let count = launch.as_ref().map_or(self.ranks.unwrap_or(devices.max(2)), |launch| launch.size as u32);
        if launch.is_some() && (self.threads || self.ranks.is_some_and(|wanted| wanted != count)) {
            return Err(Error::invalid(format!(
                "a launcher has started {count} processes, which --ranks and --threads cannot change"
            )));
        }
        let is_crowded = backend.name() != "host" && count > devices;
        Ok(Ranks {
            job: self,
            backend: backend.name().into(),
            count,
            is_crowded,
            is_launched: launch.is_some(),
        })
    }

    /// Whether ranks that share a GPU would be threads. Under MPS, processes take their queues from one pool, which
    /// four would exhaust if each asked for all.
    fn wants_all_queues(&self, is_launched: bool) -> bool {
        !self.processes && !is_launched
    }
}

impl Ranks<'_> {
    /// Runs `work` on every rank. `work` is told whether its rank is a thread, and says whether all was right.
    pub fn run(
        &self,
        builder: Builder,
        work: impl Fn(&Communicator, bool) -> Result<bool> + Sync,
    ) -> Result<ExitCode> {
        let mut builder = self.job.net.iter().fold(builder.backend(&self.backend), Builder::net);
        if self.job.net_only {
            let others = std::env::var("WEFTLINE_DISABLE").unwrap_or_default().parse::<Features>();
            let others = others.map_err(|error| error.during("WEFTLINE_DISABLE"))?;
            builder = builder.disable(others | Features::P2P | Features::SHM);
        }
        let work = |communicator: &Communicator, is_thread| {
            work(communicator, is_thread).inspect_err(|_| communicator.abort())
        };
        let is_right = if self.is_launched {
            work(&builder.connect_from_env()?, false)?
        } else if self.job.threads || (self.is_crowded && !self.job.processes) {
            share::check_root(share::variable("WEFTLINE_ROOT"))?;
            run_threads(&builder.connect_all(self.count as usize)?, |communicator| work(communicator, true))?
        } else {
            return run_processes(self.count);
        };
        Ok(if is_right { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

fn run_processes(ranks: u32) -> Result<ExitCode> {
    let program = std::env::current_exe().map_err(|cause| Error::system("finding this program", cause))?;
    let command: Vec<_> = std::iter::once(program.into()).chain(std::env::args_os().skip(1)).collect();
    let failures = run::launch(&Share::new(ranks, &Place::default())?, &run::Policy::PLAIN, &command)?;
    // A rank that exits with 1 or 2 has said why.
    for (rank, status) in failures.iter().filter(|(_, status)| !matches!(status.code(), Some(1 | 2))) {
        eprintln!("error: rank {rank} ended with {status}");
    }
    Ok(failures.first().map_or(0, |(_, status)| if status.code() == Some(2) { 2 } else { 1 }).into())
}

fn run_threads(
    communicators: &[Communicator],
    work: impl Fn(&Communicator) -> Result<bool> + Sync,
) -> Result<bool> {
    let outcomes: Vec<Result<bool>> = std::thread::scope(|scope| {
        let threads: Vec<_> =
            communicators.iter().map(|communicator| scope.spawn(|| work(communicator))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    });
    // The rank that met the cause aborted the others.
    let errors = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
    let cause = errors.min_by_key(|error| error.kind() == ErrorKind::Aborted);
    cause.cloned().map_or(Ok(outcomes.iter().all(|outcome| *outcome == Ok(true))), Err)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_threads_ask_for_all_of_a_gpus_queues() {
        let job = |threads, processes| Job {
            backend: None,
            ranks: None,
            threads,
            processes,
            net: None,
            net_only: false,
        };
        assert!(job(false, false).wants_all_queues(false) && job(true, false).wants_all_queues(false));
        assert!(!job(false, true).wants_all_queues(false) && !job(false, false).wants_all_queues(true));
    }
}
