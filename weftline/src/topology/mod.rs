//! Topologies of machines that are not at hand, to [explain](crate::explain) calls on.
//!
//! One comes from a preset, from a JSON file, or from the matrix that `nvidia-smi topo -m` or
//! `xpu-smi topology -m` prints.

mod conditions;
mod json;
mod matrix;
mod paste;
mod presets;

use std::path::Path;

use strum::VariantNames;
use weftline_collectives::MAX_RANKS;
pub use weftline_hal_core::links::{Link, LinkKind};
pub use weftline_hal_core::topology::{Conditions, Domain, Site, Topology};
use weftline_hal_core::{Bytes, Error, LocalRank, Rank, Result};
use weftline_hal_support::files;

pub use self::json::to_json;

/// Enough for the most ranks that a job can have.
const LONGEST_FILE: Bytes = Bytes::mib(256);

/// The topology that `name` stands for: a preset, a file, or `Nx` before either for `N` such machines
/// joined by a network.
pub fn load(name: &str) -> Result<Topology> {
    let single =
        |name: &str| presets::find(name).or_else(|| Path::new(name).exists().then(|| read(Path::new(name))));
    let copies = || {
        let (count, name) = name.trim().split_once(['x', 'X'])?;
        let count = count.parse().ok()?;
        Some(single(name)?.and_then(|machine| repeat(&machine, count)))
    };
    single(name).or_else(copies).unwrap_or_else(|| {
        let presets = presets::Preset::VARIANTS.join(", ");
        Err(Error::invalid(format!("the topology {name:?} is neither a preset nor a file"))
            .with_hint(format!("the presets are {presets}, and NxPRESET for N such machines")))
    })
}

/// Reads JSON, or text that holds a vendor's matrix.
pub fn parse(text: &str) -> Result<Topology> {
    parse_bytes(text.as_bytes())
}

fn parse_bytes(bytes: &[u8]) -> Result<Topology> {
    // A byte order mark wins over UTF-8, since PowerShell redirects output as UTF-16.
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    if text.trim_start().starts_with('{') {
        json::parse(&text)
    } else if text.trim_start().starts_with("```")
        && text.lines().any(|line| line.trim_start().starts_with('{'))
    {
        Err(Error::invalid("its JSON is in a Markdown fence")
            .with_hint("remove the lines that start with ```"))
    } else {
        matrix::topology(&paste::find(&text)?)
    }
}

fn read(path: &Path) -> Result<Topology> {
    let attempt = format!("reading the topology {}", path.display());
    let bytes = files::read(path, LONGEST_FILE).map_err(|cause| Error::system(&attempt, cause))?;
    parse_bytes(&bytes).map_err(|error| error.during(attempt))
}

/// `count` copies of `machine`, each with hosts and link domains of its own.
fn repeat(machine: &Topology, count: usize) -> Result<Topology> {
    let size = machine.size();
    if !(1..=MAX_RANKS / size).contains(&count) {
        let most = MAX_RANKS / size;
        return Err(Error::invalid(format!(
            "there can be 1 to {most} machines of {size} ranks, not {count}"
        )));
    }
    let mut hosts: Vec<_> = machine.ranks().map(|rank| machine.site(rank).host).collect();
    hosts.sort_unstable();
    hosts.dedup();
    let (mut sites, mut domains) = (Vec::new(), Vec::new());
    for copy in 0..count {
        let first = (copy * size) as u32;
        sites.extend(machine.ranks().map(|rank| {
            let mut site = *machine.site(rank);
            site.host = (copy * hosts.len() + hosts.partition_point(|&host| host < site.host)) as u32;
            site
        }));
        domains.extend(machine.domains().iter().map(|domain| {
            let ranks = domain.ranks().iter().map(|rank| Rank(first + rank.0)).collect();
            Domain::new(ranks, domain.has_multicast(), |from, to| {
                machine.link(Rank(from.0 - first), Rank(to.0 - first))
            })
        }));
    }
    Ok(Topology::new(sites, domains)?.under(machine.conditions().clone()))
}

/// One link domain of all `sites`.
fn one_domain(sites: Vec<Site>, multicast: bool, link: impl Fn(usize, usize) -> Link) -> Result<Topology> {
    if sites.len() > LocalRank::LIMIT {
        return Err(Error::invalid(format!("a link domain has at most {} ranks", LocalRank::LIMIT)));
    }
    let ranks = (0..sites.len() as u32).map(Rank).collect();
    Topology::new(sites, vec![Domain::new(ranks, multicast, |from, to| link(from.index(), to.index()))])
}
