//! All that a rank needs to know to become part of a communicator.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use weftline_hal_core::net::{AddressFamily, NicFilter, Provider};
use weftline_hal_core::{Bytes, Device, Error, Rank, Result};

use crate::bootstrap::{Rendezvous, UniqueId};
use crate::geometry::MOST_SCRATCH;
use crate::planner::{Algorithms, Exclusions};
use crate::topology_facts::Model;

/// A rank's place in a job, and how it finds the others.
#[derive(Clone)]
#[non_exhaustive]
pub struct Membership {
    /// This rank.
    pub rank: Rank,
    /// The number of ranks.
    pub size: usize,
    /// The longest that any one wait may last, in set-up and afterwards.
    pub timeout: Duration,
    /// Whether this rank, once it has reached the bootstrap root, waits for the others with no deadline.
    pub patient: bool,
    /// How long a host may be silent before all its ranks are lost. A shorter outage heals.
    pub silence: Duration,
    /// Whether a shrink needs more than half of the ranks that may still live, or half and the lowest of them. That
    /// keeps both sides of a partition from going on.
    pub needs_majority: bool,
    /// The network interface that carries this rank's traffic. By default the rank offers all its host's addresses.
    /// TCP stripes its traffic over a list of names with commas.
    pub interface: Option<String>,
    /// The only family of addresses that this rank offers. By default it offers both.
    pub family: Option<AddressFamily>,
    /// The TCP ports on which this rank may listen, other than a root address's. By default any will do.
    pub ports: Option<RangeInclusive<u16>>,
    pub(crate) rendezvous: Rendezvous,
}

impl Membership {
    /// The default timeout.
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
    /// The default for [`Self::silence`].
    pub const DEFAULT_SILENCE: Duration = Duration::from_secs(60);

    /// For ranks that all hold the same id.
    pub fn with_id(id: UniqueId, rank: Rank, size: usize) -> Self {
        Self::new(Rendezvous::Id(id), rank, size)
    }

    /// For ranks that meet at `address`, the `host:port` at which they reach the root. Only those who know
    /// `token` get in. An empty token stands for the user's own secret, in `~/.config/weftline/secret`.
    pub fn with_root(address: impl Into<String>, token: impl Into<String>, rank: Rank, size: usize) -> Self {
        Self::new(
            Rendezvous::Root { address: address.into(), token: token.into(), job: String::new() },
            rank,
            size,
        )
    }

    /// Names the job, so that a root admits no rank of another job with the same secret. It has no effect with an
    /// id, which serves only one job anyway.
    pub fn of_job(mut self, name: impl Into<String>) -> Self {
        if let Rendezvous::Root { job, .. } = &mut self.rendezvous {
            *job = name.into();
        }
        self
    }

    fn new(rendezvous: Rendezvous, rank: Rank, size: usize) -> Self {
        let (timeout, silence) = (Self::DEFAULT_TIMEOUT, Self::DEFAULT_SILENCE);
        Self {
            rank,
            size,
            timeout,
            patient: false,
            silence,
            needs_majority: true,
            interface: None,
            family: None,
            ports: None,
            rendezvous,
        }
    }
}

/// A rank's hardware and settings.
#[derive(Clone)]
#[non_exhaustive]
pub struct Config {
    /// The device that holds this rank's buffers.
    pub device: Arc<dyn Device>,
    /// The network providers to try, best first, if some ranks have no link between them.
    pub providers: Vec<Arc<dyn Provider>>,
    /// The cards that those providers may use. By default they may use any.
    pub nics: NicFilter,
    /// The algorithms that replace the model's choice.
    pub algorithms: Algorithms,
    /// The algorithms that are not to be chosen. One that any rank excludes is excluded for all.
    pub excluded: Exclusions,
    /// Whether results must depend only on the inputs and the number of ranks.
    pub reproducible: bool,
    /// What must not be used. A feature that any rank turns off is off for all.
    pub disabled: Features,
    /// The most scratch memory for this rank. The default is 32 MiB for each rank of the job, from 64 to 256 MiB.
    pub scratch: Option<Bytes>,
    /// The most workers (thread blocks, on a GPU) for one call.
    pub max_workers: Option<u32>,
    /// The figures behind the choice of algorithm.
    pub model: Model,
    /// Where a failure saves the last calls, as a Chrome trace.
    pub trace_folder: Option<PathBuf>,
    /// Whether a call waits for as long as its peers live. The timeout then bounds only the wait for ranks that
    /// do not answer.
    pub patient: bool,
    /// For how long a failed call holds its stream, unless the program aborts, leaves, shrinks or drops the
    /// communicator first. The stream then ends in a device error. With zero, the stream goes on at once.
    pub hold: Duration,
    /// Whether a graph's replays are ordered with the communicator's other launches. Ordering them takes event
    /// nodes, which are not allowed in the body of a conditional node, or in a graph that the device launches.
    pub graph_mixing: bool,
    /// Where sequence numbers start, so that tests can reach the point where they wrap. It must be a multiple of 256.
    #[doc(hidden)]
    pub sequence_origin: u64,
}

impl Config {
    /// The default settings, with no network provider.
    pub fn new(device: Arc<dyn Device>) -> Self {
        Self {
            device,
            providers: Vec::new(),
            nics: NicFilter::default(),
            algorithms: Algorithms::default(),
            excluded: Exclusions::default(),
            reproducible: false,
            disabled: Features::NONE,
            scratch: None,
            max_workers: None,
            model: Model::default(),
            trace_folder: None,
            patient: false,
            hold: Duration::ZERO,
            graph_mixing: true,
            sequence_origin: 0,
        }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        if let Some(scratch) = self.scratch.filter(|&scratch| scratch > MOST_SCRATCH) {
            return Err(Error::invalid(format!(
                "{scratch} of scratch is more than the {MOST_SCRATCH} allowed"
            )));
        }
        if self.max_workers == Some(0) {
            return Err(Error::invalid("a call needs at least 1 worker"));
        }
        if !self.sequence_origin.is_multiple_of(256) {
            return Err(Error::invalid("the sequence origin is not a multiple of 256"));
        }
        Ok(())
    }
}

/// A set of features that can be turned off. Join them with `|`, or parse a list such as `"nvls,p2p"`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Features(u32);

bitflags::bitflags! {
    impl Features: u32 {
        /// Multicast, and reduction in a switch.
        const NVLS = 1;
        /// Memory handles that reach other hosts.
        const FABRIC = 1 << 1;
        /// Virtual memory management.
        const VMM = 1 << 2;
        /// Access from one accelerator rank to another's memory.
        const P2P = 1 << 3;
        /// Shared host memory.
        const SHM = 1 << 4;
        /// A NIC's access to device memory.
        const RDMA = 1 << 5;
        /// The rule that GPUs on different NUMA nodes meet in host memory, and not by peer access over PCIe.
        const NUMA = 1 << 6;
    }
}

impl Features {
    /// The empty set.
    pub const NONE: Self = Self::empty();
}

impl std::str::FromStr for Features {
    type Err = Error;

    fn from_str(list: &str) -> Result<Self> {
        let feature = |word: &str| {
            Self::from_name(&word.to_ascii_uppercase()).ok_or_else(|| {
                let names =
                    Vec::from_iter(Self::all().iter_names().map(|(name, _)| name.to_ascii_lowercase()));
                Error::invalid(format!("unknown feature {word:?}"))
                    .with_hint(format!("use any of {}", names.join(", ")))
            })
        };
        list.split([',', ' ', '\t']).filter(|word| !word.is_empty()).map(feature).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn features_parse_in_any_case_and_a_wrong_name_lists_the_right_ones() {
        assert_eq!(" nvls,P2P\tShm,".parse(), Ok(Features::NVLS | Features::P2P | Features::SHM));
        assert_eq!("".parse(), Ok(Features::NONE));
        let error = "shm,none".parse::<Features>().unwrap_err().to_string();
        assert!(error.contains("\"none\"") && error.contains("nvls, fabric, vmm, p2p, shm, rdma"), "{error}");
    }
}
