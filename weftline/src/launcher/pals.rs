//! The `mpiexec` of HPE Cray's Parallel Application Launch Service (PALS).
//!
//! Its variables give a process's rank, but not always the number of ranks. That, and each rank's host, is
//! in the *apinfo* file that PALS writes on every host.

use std::ffi::CStr;
use std::ops::RangeInclusive;

use weftline_hal_core::{Bytes, Error, Result};
use weftline_hal_support::files;

use super::{LOOPBACK, Launch, Launcher, Root, Variables};

const NAMES: [&str; 3] = ["PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID"];

pub(super) fn application(variables: &Variables<'_>) -> Result<Option<Launch>> {
    let id = variables.text("PALS_APID");
    // `srun --mpi=cray_shasta` sets these variables too, and names the application after its job and step.
    let slurm_job = id.as_ref().and_then(|id| Some(id.split_once('.')?.0.to_owned()));
    if !variables.has(&[NAMES[0]]) || slurm_job.is_some() && slurm_job == variables.text("SLURM_JOB_ID") {
        return Ok(None);
    }
    let layout = match variables.text("PALS_APINFO") {
        Some(path) => Layout::read(&path).map_err(|error| error.during(format_args!("PALS_APINFO={path}"))),
        None => Err(Error::invalid("PALS_APINFO is not set")),
    };
    let (size, is_local, host) = match layout {
        Ok(layout) => (layout.ranks, layout.hosts == 1, Some(layout.first_host)),
        Err(obstacle) => {
            // `PMI_SIZE` may be left from a launcher further out, whose rank would be another.
            let is_ours = variables.text("PMI_RANK") == variables.text(NAMES[0]);
            let size = variables.size(if is_ours { &NAMES[1..2] } else { &[] })?.ok_or_else(|| {
                obstacle
                    .during("PALS has started this process, but the number of ranks is unknown")
                    .with_hint(
                        "let the ranks read PALS's apinfo file (a container needs /var/run/palsd), or set \
                     WEFTLINE_SIZE and WEFTLINE_ROOT",
                    )
            })?;
            (size, variables.number("PALS_LOCAL_SIZE")? == Some(size), None)
        }
    };
    let host = if is_local { Some(LOOPBACK.into()) } else { host };
    let root = host.zip(id).map(|(host, id)| Root::derived(&host, format!("PALS {id}")));
    let launcher = if variables.has(&["PMIX_RANK"]) { Launcher::PalsWithPmix } else { Launcher::Pals };
    Ok(Some(Launch { is_local, root, ..variables.launch_of(size, launcher, NAMES)? }))
}

/// Where a job's ranks run.
struct Layout {
    ranks: usize,
    hosts: usize,
    /// The name of rank 0's host.
    first_host: String,
}

impl Layout {
    /// The versions of the file whose headers start alike.
    const VERSIONS: RangeInclusive<usize> = 1..=5;
    /// Where the header describes the table of ranks, and that of hosts.
    const RANKS_AT: usize = 64;
    const HOSTS_AT: usize = 88;
    /// Where a rank's entry has the index of its host, and a host's entry its name.
    const HOST_INDEX_AT: usize = 8;
    const NAME_AT: usize = 4;

    fn read(path: &str) -> Result<Self> {
        let file = files::read(path.as_ref(), Bytes::mib(256))
            .map_err(|cause| Error::system("reading it", cause))?;
        match int(&file, 0) {
            Some(version) if !Self::VERSIONS.contains(&version) => Err(Error::unsupported(format!(
                "it has version {version}, and {:?} are known",
                Self::VERSIONS
            ))),
            _ => Self::parse(&file).ok_or_else(|| Error::invalid("it is cut short or damaged")),
        }
    }

    fn parse(file: &[u8]) -> Option<Self> {
        let (mut ranks, mut hosts) = (table(file, Self::RANKS_AT)?, table(file, Self::HOSTS_AT)?);
        let (rank_count, host_count) = (ranks.len(), hosts.len());
        let host = hosts.nth(int(ranks.next()?, Self::HOST_INDEX_AT)?)?;
        let name = CStr::from_bytes_until_nul(host.get(Self::NAME_AT..)?).ok()?.to_str().ok()?;
        (!name.is_empty()).then(|| Self { ranks: rank_count, hosts: host_count, first_host: name.into() })
    }
}

/// The entries of the table that the header describes at `at`: by an entry's size and the table's offset,
/// each a C `size_t`, and then the number of entries.
fn table(file: &[u8], at: usize) -> Option<std::slice::ChunksExact<'_, u8>> {
    let size_t = |at: usize| Some(usize::from_ne_bytes(*file.get(at..)?.first_chunk()?));
    let (entry, offset, count) =
        (size_t(at).filter(|&entry| entry > 0)?, size_t(at + 8)?, int(file, at + 16)?);
    Some(file.get(offset..)?.get(..entry.checked_mul(count)?)?.chunks_exact(entry))
}

/// The C `int` at `at`, unless it is negative.
fn int(bytes: &[u8], at: usize) -> Option<usize> {
    i32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?).try_into().ok()
}
