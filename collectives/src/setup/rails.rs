//! Which NICs each rank uses. Every rank has the same number of them, and the NICs at one position of all ranks form
//! a *rail*.

use std::collections::HashMap;

use weftline_hal_core::Rank;
use weftline_hal_core::net::Nic;
use weftline_hal_core::topology::Site;
use weftline_hal_support::nics;

use crate::bootstrap::Peer;

pub(super) struct Rails {
    /// By rank and rail. A rank whose provider lists no NIC has `None` on the only rail.
    nics: Vec<Vec<Option<Nic>>>,
}

impl Rails {
    /// Shares out the `nearest` NICs of each of the `peers`, on at most `most` rails.
    pub fn new(peers: &[Peer], nearest: &[Vec<Nic>], most: usize) -> Self {
        // Each interface may be on a subnet of its own, and then reaches only the peers' interfaces at the same
        // position. So ranks do not divide interfaces: each takes them all.
        let key = |rank: usize| {
            let has_interfaces = nearest[rank].iter().any(|nic| nic.address.is_some());
            (peers[rank].host, &nearest[rank], has_interfaces.then_some(rank))
        };
        let ranks = Vec::from_iter((0..peers.len()).map(|rank| (key(rank), nearest[rank].len())));
        let pick = |(taken, nearest): (Vec<usize>, &Vec<Nic>)| {
            taken.into_iter().map(|position| nearest.get(position).cloned()).collect()
        };
        Self { nics: nics::share(&ranks, most).into_iter().zip(nearest).map(pick).collect() }
    }

    /// The number of rails.
    pub fn count(&self) -> usize {
        self.nics[0].len()
    }

    /// A rank's NIC on each rail.
    pub fn of(&self, rank: Rank) -> &[Option<Nic>] {
        &self.nics[rank.index()]
    }

    /// Enters each rank's NICs in its site. A host's NICs are numbered in the order in which its ranks use them.
    pub fn enter(&self, sites: &mut [Site]) {
        let mut names_by_host = HashMap::<u32, Vec<Option<&str>>>::new();
        for (site, nics) in sites.iter_mut().zip(&self.nics) {
            let names = names_by_host.entry(site.host).or_default();
            let numbers = nics.iter().map(|nic| {
                let name = nic.as_ref().map(|nic| nic.name.as_str());
                names.iter().position(|&known| known == name).unwrap_or_else(|| {
                    names.push(name);
                    names.len() - 1
                })
            });
            (site.nic, site.nic_count) = (numbers.min().unwrap_or(0) as u32, nics.len() as u32);
            let node = |nic: &Option<Nic>| nic.as_ref()?.numa_node;
            site.nic_numa_node =
                node(&nics[0]).filter(|&first| nics.iter().all(|nic| node(nic) == Some(first)));
        }
    }
}
