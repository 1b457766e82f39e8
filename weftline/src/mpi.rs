//! MPI under the launcher that started this process.

use std::time::Duration;

use weftline_collectives::UniqueId;
use weftline_hal_core::{Error, ErrorKind, Rank, Result};
use weftline_hal_mpi::{Bootstrap, Job, MpiProvider};

use crate::environment::{setting, text};
use crate::launcher::{Launch, Launcher};

fn job(launch: Option<&Launch>) -> Result<Job> {
    let bootstrap = match launch.map(|launch| launch.launcher) {
        None | Some(Launcher::Weftline | Launcher::Torchrun | Launcher::Srun | Launcher::Other(_)) => {
            Bootstrap::None
        }
        Some(Launcher::OpenMpi) => Bootstrap::OpenMpi,
        Some(Launcher::Hydra | Launcher::SrunWithPmi | Launcher::Pals) => Bootstrap::Pmi,
        Some(Launcher::SrunWithPmix | Launcher::PalsWithPmix) => Bootstrap::Pmix,
    };
    let name = launch.map_or("no launcher", Launch::launcher_name);
    let (rank, size) = launch.map_or((Rank(0), 1), |launch| (launch.rank, launch.size));
    let job = Job::new(name, bootstrap, rank, size);
    Ok(match setting(None, "MPI_LIBRARY", text)? {
        // SAFETY: as with `LD_PRELOAD`, whoever sets the variable vouches for the library.
        Some(library) => unsafe { job.with_library(library) },
        None => job,
    })
}

pub(crate) fn provider() -> Result<MpiProvider> {
    job(Launch::from_env()?.as_ref()).map(MpiProvider::new)
}

/// Gives every rank the id that rank 0 makes.
pub(crate) fn share_id(
    launch: &Launch,
    timeout: Duration,
    make: impl FnOnce() -> Result<UniqueId>,
) -> Result<UniqueId> {
    let made = (launch.rank == Rank(0)).then(make).transpose();
    // Rank 0 takes part even if it has failed, so that the others do not wait for it.
    let mut bytes = made.as_ref().ok().and_then(Option::as_ref).map_or([0; _], |id| *id.as_bytes());
    job(Some(launch))?.broadcast(&mut bytes, timeout).map_err(|error| error.during("meeting through MPI"))?;
    made?;
    if bytes.iter().all(|&byte| byte == 0) {
        return Err(Error::new(ErrorKind::Network, "rank 0 could not open a meeting, and says why")
            .with_peer(Rank(0)));
    }
    UniqueId::from_bytes(&bytes)
}
