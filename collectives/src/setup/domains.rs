//! From what each rank says it can reach to the link domains that all agree on.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weftline_hal_core::links::{Link, LinkKind};
use weftline_hal_core::topology::{Domain, Site, Topology};
use weftline_hal_core::{Absent, Capability, DeviceInfo, LocalRank, Rank, Result};

use super::Setup;
use super::arena::Broken;
use super::settings::Agreed;
use crate::config::Features;

/// The links that each rank believes it has.
pub(super) struct Reach {
    pub sites: Vec<Site>,
    links: Vec<Runs>,
    /// For each rank that can use shared host memory, the first rank of its backend.
    by_host_memory: Vec<Option<usize>>,
    pub obstacles: Obstacles,
}

/// One rank's links, as runs of peers that have the same. A list of every peer would make what each rank is sent grow
/// with the square of a host's ranks.
#[derive(Default, Serialize, Deserialize)]
struct Runs(Vec<(Range<u32>, Link)>);

impl Runs {
    /// Adds a peer above all others.
    fn push(&mut self, Rank(peer): Rank, link: Link) {
        match self.0.last_mut() {
            Some((run, same)) if run.end == peer && *same == link => run.end += 1,
            _ => self.0.push((peer..peer + 1, link)),
        }
    }

    fn get(&self, Rank(peer): Rank) -> Option<Link> {
        self.0
            .get(self.0.partition_point(|(run, _)| run.end <= peer))
            .filter(|(run, _)| run.contains(&peer))
            .map(|&(_, link)| link)
    }

    fn iter(&self) -> impl Iterator<Item = (Rank, Link)> {
        self.0.iter().flat_map(|(run, link)| run.clone().map(|peer| (Rank(peer), *link)))
    }

    fn remove(&mut self, peer: Rank) {
        std::mem::take(self)
            .iter()
            .filter(|&(other, _)| other != peer)
            .for_each(|(other, link)| self.push(other, link));
    }
}

/// For each peer to which this rank has no link, the reason.
pub(crate) struct Obstacles {
    me: Rank,
    /// By rank. Neighbours share an allocation, since a large job has few distinct reasons.
    reasons: Vec<Option<Arc<Absent>>>,
}

impl Obstacles {
    /// Keeps the first reason for a peer, which is the nearest to the cause.
    fn note(&mut self, peer: Rank, reason: Absent) {
        let earlier =
            self.reasons[..peer.index()].last().cloned().flatten().filter(|earlier| **earlier == reason);
        self.reasons[peer.index()].get_or_insert_with(|| earlier.unwrap_or_else(|| Arc::new(reason)));
    }

    pub fn to(&self, topology: &Topology, peer: Rank) -> Capability {
        let Some(reason) = self.reasons.get(peer.index()) else {
            return Err(Absent::because(format!("there is no {peer} among {} ranks", self.reasons.len())));
        };
        match (topology.link(self.me, peer).kind, reason) {
            (LinkKind::Network | LinkKind::HostMemory, Some(reason)) => Err(Absent::clone(reason)),
            (LinkKind::Network | LinkKind::HostMemory, None) => {
                Err(Absent::because("the two have a link, but not both to all the ranks of one domain"))
            }
            _ => Ok(()),
        }
    }
}

/// This rank's link to `device`. A feature that is turned off is not even asked about.
fn link(setup: &Setup, disabled: Features, device: &DeviceInfo, same_host: bool) -> Capability<Link> {
    let off = |what: &str| Err(Absent::because(format!("{what} turned off")));
    if device.backend != setup.device.info().backend {
        return Err(Absent::because(format!("the peer uses the {} backend", device.backend)));
    }
    let is_host = setup.device.memory().is_host_memory();
    if is_host && disabled.contains(Features::SHM) {
        return off("shared memory is");
    }
    if !is_host && disabled.contains(Features::P2P) {
        return off("peer access is");
    }
    if !same_host && [Features::FABRIC, Features::VMM].into_iter().any(|needed| disabled.contains(needed)) {
        return off("the ranks are on different hosts, and fabric handles or virtual memory are");
    }
    let link = setup.device.links().link(device, same_host)?;
    // Drivers offer PCIe peer access between sockets, where it can be far slower than host memory, or lose data.
    if let (LinkKind::Pcie, Some(ours), Some(theirs)) =
        (link.kind, setup.device.info().numa_node, device.numa_node)
        && ours != theirs
        && !disabled.contains(Features::NUMA)
        && setup.device.memory().shared_host().is_ok()
    {
        return Err(Absent::because(
            "PCIe peer access is not trusted between NUMA nodes; WEFTLINE_DISABLE=numa allows it",
        ));
    }
    Ok(link)
}

impl Reach {
    pub fn discover(setup: &Setup, agreed: &Agreed) -> Result<Self> {
        let (peers, me, devices) = (setup.bootstrap.peers(), setup.rank, &agreed.devices);
        let ranks = || (0..devices.len() as u32).map(Rank);
        let (mut ours, mut obstacles) =
            (Runs::default(), Obstacles { me, reasons: vec![None; devices.len()] });
        for rank in ranks().filter(|&rank| rank != me) {
            let same_host = peers[rank.index()].host == peers[me.index()].host;
            match link(setup, agreed.disabled, &devices[rank.index()], same_host) {
                Ok(link) => ours.push(rank, link),
                Err(reason) => {
                    tracing::trace!("{me} has no link to {rank}: {reason}");
                    obstacles.note(rank, reason);
                }
            }
        }
        let shares_host =
            !agreed.disabled.contains(Features::SHM) && setup.device.memory().shared_host().is_ok();
        let first_of_backend =
            devices.iter().position(|device| device.backend == setup.device.info().backend);
        let found =
            setup.bootstrap.agree("finding links", Ok((ours, first_of_backend.filter(|_| shares_host))))?;
        let (links, by_host_memory): (Vec<Runs>, _) = found.into_iter().unzip();

        // Where only one end lacks a link, only that end knows why, so it tells the other.
        let is_one_way = |from: Rank, to: Rank| {
            links[from.index()].get(to).is_some() && links[to.index()].get(from).is_none()
        };
        if ranks().any(|from| links[from.index()].iter().any(|(to, _)| is_one_way(from, to))) {
            let owed = ranks().filter(|&rank| is_one_way(rank, me));
            let owed: Vec<_> =
                owed.map(|rank| (rank, obstacles.reasons[rank.index()].as_deref().cloned())).collect();
            for (reasons, peer) in
                setup.bootstrap.agree("explaining missing links", Ok(owed))?.into_iter().zip(ranks())
            {
                if let Some((_, Some(reason))) = reasons.into_iter().find(|(rank, _)| *rank == me) {
                    obstacles.note(peer, Absent::because(format!("on {peer}: {reason}")));
                }
            }
        }

        let sites = peers.iter().zip(devices).map(|(peer, device)| {
            let mut site = Site::on_host(peer.host);
            site.numa_node = device.numa_node;
            site
        });
        Ok(Self { sites: sites.collect(), links, by_host_memory, obstacles })
    }

    /// Forgets the links of `topology` that failed their trial.
    pub fn sever(&mut self, topology: &Topology, broken: Vec<Broken>) {
        for Broken { reader, owner, reason } in broken {
            if topology.link(reader, owner).kind == LinkKind::HostMemory {
                self.by_host_memory[reader.index()] = None;
            } else {
                self.links[reader.index()].remove(owner);
            }
            match self.obstacles.me {
                me if me == reader => self.obstacles.note(owner, reason),
                me if me == owner => self.obstacles.note(reader, reason),
                _ => {}
            }
        }
    }

    /// Puts each rank in the first group with all of whose local ranks it is linked both ways.
    fn groups(&self) -> Vec<Vec<Rank>> {
        let reaches = |from: Rank, to: Rank| self.links[from.index()].get(to).is_some();
        let mut groups: Vec<Vec<Rank>> = Vec::new();
        for rank in (0..self.sites.len() as u32).map(Rank) {
            let fits = |group: &&mut Vec<Rank>| {
                group.len() < LocalRank::LIMIT
                    && group.iter().all(|&other| reaches(rank, other) && reaches(other, rank))
            };
            match groups.iter_mut().find(fits) {
                Some(group) => group.push(rank),
                None => groups.push(vec![rank]),
            }
        }
        groups
    }

    /// Makes each group a domain, except that the groups of one host merge over its shared memory if they can.
    pub fn topology(&self, multicast: bool) -> Result<Topology> {
        let mut domains: Vec<(Vec<Rank>, bool)> = Vec::new();
        let mut by_home = HashMap::<_, usize>::new();
        let home = |rank: &Rank| Some((self.sites[rank.index()].host, self.by_host_memory[rank.index()]?));
        for group in self.groups() {
            let common = home(&group[0]).filter(|&first| group.iter().all(|rank| home(rank) == Some(first)));
            match common.and_then(|home| by_home.get(&home)).map(|&index| &mut domains[index]) {
                Some((ranks, is_joined)) if ranks.len() + group.len() <= LocalRank::LIMIT => {
                    ranks.extend(group);
                    *is_joined = true;
                }
                _ => {
                    by_home.extend(common.map(|home| (home, domains.len())));
                    domains.push((group, false));
                }
            }
        }
        let domain = |(ranks, is_joined): (Vec<Rank>, bool)| {
            let multicast = multicast && ranks.len() > 1;
            Domain::new(ranks, multicast, |from, to| match is_joined {
                true => LinkKind::HostMemory.into(),
                false => self.links[from.index()].get(to).unwrap_or(LinkKind::Network.into()),
            })
        };
        Topology::new(self.sites.clone(), domains.into_iter().map(domain).collect())
    }
}
