//! Gives up the ranks of a host that has been silent for too long.
//!
//! A rank has links only to its neighbours, but a power cut or a partition takes many hosts at once. So as soon as one
//! host is silent, all the communicator's hosts are probed, and their times run side by side.

use std::collections::BTreeMap;

use weftline_hal_core::Rank;

use super::Member;
use crate::bootstrap::node::Hosts;
use crate::bootstrap::peer::Fate;

impl Member {
    pub(super) fn watch_hosts(&mut self, hosts: &mut Hosts) {
        let (directory, recently) = (self.directory.clone(), self.silence / 16);
        let (peers, dialler) = (&directory.peers, &directory.dialler);
        let is_watched = |rank: &Rank| !self.tree.is_gone(*rank) && !dialler.is_local(&peers[rank.index()]);
        for rank in std::mem::take(&mut self.doubted).into_iter().filter(is_watched) {
            hosts.probe(&peers[rank.index()], dialler, recently);
        }
        let mut by_host = BTreeMap::<u32, Vec<Rank>>::new();
        for rank in (0..peers.len() as u32).map(Rank).filter(is_watched) {
            by_host.entry(peers[rank.index()].host).or_default().push(rank);
        }
        if by_host.values().all(|ranks| hosts.silent_for(&peers[ranks[0].index()]).is_none()) {
            return;
        }
        for ranks in by_host.into_values() {
            let peer = &peers[ranks[0].index()];
            match hosts.silent_for(peer) {
                Some(silence) if silence >= self.silence => {
                    ranks.into_iter().for_each(|rank| self.presume(rank, Fate::Silent))
                }
                _ => hosts.probe(peer, dialler, recently),
            }
        }
    }
}
