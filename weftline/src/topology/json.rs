//! Weftline's own topology files.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use weftline_hal_core::{Error, LocalRank, Rank, Result};

use super::conditions::ConditionsEntry;
use super::{Domain, Link, LinkKind, Site, Topology};

const VERSION: u32 = 1;

/// The one field that all versions have.
#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    version: u32,
    ranks: Vec<RankEntry>,
    domains: Vec<DomainEntry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    job: Option<ConditionsEntry>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct RankEntry {
    host: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    numa_node: Option<u32>,
    nic: u32,
    /// Absent for one NIC.
    #[serde(skip_serializing_if = "Option::is_none")]
    nic_count: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    nic_numa_node: Option<u32>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct DomainEntry {
    ranks: Vec<Rank>,
    #[serde(default)]
    multicast: bool,
    /// The kind of every link that is not listed.
    #[serde(skip_serializing_if = "Option::is_none")]
    kind: Option<LinkKind>,
    #[serde(default = "one")]
    width: u16,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    links: Vec<LinkEntry>,
}

/// A link, which holds both ways, unless the way back is listed too.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct LinkEntry {
    from: Rank,
    to: Rank,
    kind: LinkKind,
    #[serde(default = "one")]
    width: u16,
}

fn one() -> u16 {
    1
}

pub(super) fn parse(text: &str) -> Result<Topology> {
    let invalid = |cause: serde_json::Error| Error::invalid(cause.to_string());
    let Versioned { version } = serde_json::from_str(text).map_err(invalid)?;
    if version != VERSION {
        return Err(Error::invalid(format!(
            "the file has version {version}, and only {VERSION} can be read"
        )));
    }
    let file: File = serde_json::from_str(text).map_err(invalid)?;
    let site = |entry: &RankEntry| {
        let mut site = Site::on_host(entry.host);
        (site.numa_node, site.nic, site.nic_numa_node) = (entry.numa_node, entry.nic, entry.nic_numa_node);
        site.nic_count = entry.nic_count.unwrap_or(1);
        site
    };
    let domains = (file.domains.into_iter().enumerate())
        .map(|(index, entry)| domain(entry).map_err(|error| error.during(format_args!("domain {index}"))));
    let topology = Topology::new(file.ranks.iter().map(site).collect(), domains.collect::<Result<_>>()?)?;
    Ok(topology.under(file.job.unwrap_or_default().read().map_err(|error| error.during("job"))?))
}

fn domain(entry: DomainEntry) -> Result<Domain> {
    if entry.ranks.len() > LocalRank::LIMIT {
        return Err(Error::invalid(format!(
            "it has {} ranks, and the most is {}",
            entry.ranks.len(),
            LocalRank::LIMIT
        )));
    }
    let mut listed = BTreeMap::new();
    for LinkEntry { from, to, kind, width } in entry.links {
        if from == to || !entry.ranks.contains(&from) || !entry.ranks.contains(&to) {
            return Err(Error::invalid(format!(
                "the link from {from} to {to} does not join two of its ranks"
            )));
        }
        if listed.insert((from, to), Link { kind, width }).is_some() {
            return Err(Error::invalid(format!("the link from {from} to {to} is listed twice")));
        }
    }
    let usual = entry.kind.map(|kind| Link { kind, width: entry.width });
    let mut missing = None;
    let domain = Domain::new(entry.ranks, entry.multicast, |from, to| {
        listed.get(&(from, to)).or(listed.get(&(to, from))).copied().or(usual).unwrap_or_else(|| {
            missing.get_or_insert((from, to));
            LinkKind::Network.into()
        })
    });
    missing.map_or(Ok(domain), |(from, to)| {
        Err(Error::invalid(format!("no link joins {from} and {to}"))
            .with_hint("list one, or give the domain a kind"))
    })
}

/// The text of a file that [`parse`](super::parse) reads back as `topology`.
pub fn to_json(topology: &Topology) -> String {
    let rank = |rank| {
        let &Site { host, numa_node, nic, nic_count, nic_numa_node, .. } = topology.site(rank);
        RankEntry { host, numa_node, nic, nic_count: (nic_count != 1).then_some(nic_count), nic_numa_node }
    };
    let domain = |domain: &Domain| {
        let ranks = domain.ranks().to_vec();
        let usual = ranks.get(1).map(|&second| topology.link(ranks[0], second));
        let unusual = |from: Rank, to: Rank| {
            let (there, back) = (topology.link(from, to), topology.link(to, from));
            let needed = there != back || (from < to && Some(there) != usual);
            needed.then_some(LinkEntry { from, to, kind: there.kind, width: there.width })
        };
        let links =
            ranks.iter().flat_map(|&from| ranks.iter().filter_map(move |&to| unusual(from, to))).collect();
        let (kind, width) = (usual.map(|link| link.kind), usual.map_or(1, |link| link.width));
        DomainEntry { multicast: domain.has_multicast(), kind, width, links, ranks }
    };
    let ranks = topology.ranks().map(rank).collect();
    let (domains, job) =
        (topology.domains().iter().map(domain).collect(), ConditionsEntry::of(topology.conditions()));
    let file = File { version: VERSION, ranks, domains, job };
    serde_json::to_string_pretty(&file).expect("numbers and names always serialise") + "\n"
}
