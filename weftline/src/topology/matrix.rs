//! What the entries of `nvidia-smi topo -m` and `xpu-smi topology -m` mean.

use weftline_hal_core::Result;
use weftline_hal_support::nics::{self, MOST_RAILS};

use super::paste::{Line, MANGLED, Table};
use super::{Link, LinkKind, Site, Topology, one_domain};

/// The paths over PCIe, nearest first. The last two are names for a path that leaves the NUMA node.
const PCIE: [&str; 6] = ["PIX", "PXB", "PHB", "NODE", "SYS", "SOC"];
const LEAVES_NODE: usize = 4;
/// The most NVLinks that a GPU has. GPUs with this many are of the generations that multicast.
const MOST_NVLINKS: usize = 18;

pub(super) fn topology(table: &Table) -> Result<Topology> {
    let size = table.gpus.len();
    let entry = |from: usize, to: usize| table.rows[from].words[to].as_str();
    let mut links = Vec::new();
    for (from, to) in (0..size).flat_map(|from| (0..size).map(move |to| (from, to))) {
        let (word, row) = (entry(from, to), &table.rows[from]);
        let problem = |what: &str| {
            row.error(format_args!("{} to {} is {word:?}, {what}", table.gpus[from], table.gpus[to]))
        };
        links.push(match link(word) {
            _ if from == to && ["X", "S"].contains(&word) => LinkKind::SameDevice.into(),
            _ if from == to => return Err(problem("but a device's own entry is X or S").with_hint(MANGLED)),
            None => {
                let known = format!("the entries are NV#, MDF, XL#, XL*, {}; {MANGLED}", PCIE.join(", "));
                return Err(problem("which is no link").with_hint(known));
            }
            Some(_) if to < from && word != entry(to, from) => {
                return Err(problem(&format!(
                    "but line {} has {:?}",
                    table.rows[to].number,
                    entry(to, from)
                )));
            }
            Some(link) => link,
        });
    }

    // The matrix does not show switches. There must be a switch if the pairs have more links than a GPU has.
    let between = || links.iter().filter(|link| link.kind != LinkKind::SameDevice);
    let common = between().next().copied().filter(|first| between().all(|link| link == first));
    let switched = common
        .filter(|link| link.kind == LinkKind::NvLink && usize::from(link.width) * (size - 1) > MOST_NVLINKS);
    let multicast = switched.is_some_and(|link| usize::from(link.width) >= MOST_NVLINKS);
    // The matrix does not give the width of a relayed path.
    let lanes =
        between().filter(|link| link.kind == LinkKind::XeLink).map(|link| link.width).min().unwrap_or(1);
    // A job of NVIDIA's GPUs, whose own entries are X, moves to host memory if any two need PCIe between NUMA nodes.
    let sites = sites(table)?;
    let crosses_nodes = |(index, link): (usize, &Link)| {
        let nodes = sites[index / size].numa_node.zip(sites[index % size].numa_node);
        link.kind == LinkKind::Pcie && nodes.is_some_and(|(from, to)| from != to)
    };
    let in_host_memory = entry(0, 0) == "X" && links.iter().enumerate().any(crosses_nodes);
    one_domain(sites, multicast, |from, to| match links[from * size + to] {
        _ if in_host_memory => LinkKind::HostMemory.into(),
        link if switched.is_some() => Link { kind: LinkKind::NvSwitch, ..link },
        link if link.kind == LinkKind::XeLinkMdfi => Link { width: lanes, ..link },
        link => link,
    })
}

fn link(word: &str) -> Option<Link> {
    let bonded = |prefix, kind| {
        let width = word.strip_prefix(prefix)?.parse().ok().filter(|&width| width > 0)?;
        Some(Link { kind, width })
    };
    match word {
        "MDF" | "MDFI" => Some(LinkKind::Mdfi.into()),
        "XL*" => Some(LinkKind::XeLinkMdfi.into()),
        _ if PCIE.contains(&word) => Some(LinkKind::Pcie.into()),
        _ => bonded("NV", LinkKind::NvLink).or_else(|| bonded("XL", LinkKind::XeLink)),
    }
}

/// Gives each GPU its NUMA node, and its share of the nearest NICs, as a live job would.
fn sites(table: &Table) -> Result<Vec<Site>> {
    let (first_nic, nodes) = (table.gpus.len(), numa_nodes(table));
    let distances = |row: &Line| {
        let distance = |word: &String| {
            let distance = PCIE.iter().position(|path| path == word);
            distance.ok_or_else(|| row.error(format_args!("{word:?} is no path to a NIC")).with_hint(MANGLED))
        };
        row.words[first_nic..][..table.nics].iter().map(distance).collect::<Result<Vec<_>>>()
    };
    let distances = table.rows.iter().map(distances).collect::<Result<Vec<_>>>()?;
    let nearest = |distances: &Vec<usize>| {
        let nics =
            Vec::from_iter((0..table.nics).filter(|&nic| Some(&distances[nic]) == distances.iter().min()));
        let count = nics.len();
        (nics, count)
    };
    let nearest = Vec::from_iter(distances.iter().map(nearest));
    let shares = nics::share(&nearest, MOST_RAILS);
    let site = |gpu: usize| {
        let mut site = Site::on_host(0);
        site.numa_node = nodes[gpu];
        if let Some(&nic) = nearest[gpu].0.get(shares[gpu][0]) {
            (site.nic, site.nic_count) = (nic as u32, shares[gpu].len() as u32);
            let neighbour =
                [gpu].into_iter().chain(0..first_nic).find(|&gpu| distances[gpu][nic] < LEAVES_NODE);
            site.nic_numa_node = neighbour.and_then(|gpu| nodes[gpu]);
        }
        site
    };
    Ok((0..first_nic).map(site).collect())
}

/// The NUMA column if it is filled, and otherwise a number for each distinct set of CPUs.
fn numa_nodes(table: &Table) -> Vec<Option<u32>> {
    let column =
        |after: usize| table.rows.iter().map(move |row| row.words.get(table.gpus.len() + table.nics + after));
    let first_number = |word: &String| word.split([',', '-']).next()?.parse::<u32>().ok();
    let stated: Vec<_> =
        column(1).map(|word| word.filter(|_| table.has_numa).and_then(first_number)).collect();
    if stated.iter().all(Option::is_some) {
        return stated;
    }
    let first_cpus: Vec<_> = column(0).map(|word| word.and_then(first_number)).collect();
    let mut distinct: Vec<_> = first_cpus.iter().flatten().collect();
    distinct.sort_unstable();
    distinct.dedup();
    first_cpus
        .iter()
        .map(|cpu| cpu.map(|cpu| distinct.partition_point(|&&other| other < cpu) as u32))
        .collect()
}
