//! One-shot: data goes straight to every rank that needs it. It has the fewest hops, and for an
//! all-reduce the most traffic.

use weftline_hal_core::plan::{Part, Step};
use weftline_hal_core::{Algorithm, Collective, Rank};

use super::builder::Port::{Input, Output};
use super::builder::{Builder, Row};
use super::{Arrange, Load, Outline, Refusal, Request};
use crate::topology_facts::TopologyFacts;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct OneShot {
    /// The most network peers that a rank exchanges distinct parts with at once. More are served in waves. Few at a
    /// time get longer messages, but each wave pays the network's latency.
    pub wave: u32,
}

impl Arrange for OneShot {
    fn algorithm(&self) -> Algorithm {
        Algorithm::OneShot
    }

    fn folds_in_order(&self) -> bool {
        true
    }

    fn outline(&self, facts: &TopologyFacts, request: &Request) -> Result<Outline, Refusal> {
        use Collective::*;
        let (size, linked, remote) = (facts.size, facts.largest - 1, facts.size - facts.smallest);
        let collective = request.collective;
        let personal = matches!(collective, AllToAll | Gather | Scatter);
        if !personal && size as usize >= Step::MAX_PLACES {
            return Err("one transfer cannot reach that many ranks");
        }
        let waves = if personal { self.waves(facts) } else { 1 };
        if self.wave == 1 && waves == 1 {
            return Err("there is no need for waves");
        }
        // Two ranks halve an all-reduce, so that its direct plan can give each of them a half.
        let halves =
            collective == AllReduce && size == 2 && linked == 1 && !request.ll && !request.normalizes;
        let copies = if halves { 2 } else { 1 };
        let (ranks, peers) = (f64::from(size), f64::from(size - 1));
        // Ranks that share their memory all read one copy of a broadcast.
        let is_written_once = collective == Broadcast && facts.shares_memory && remote == 0 && !request.ll;
        let (local, piped) = match collective {
            Broadcast if is_written_once => (2.0, 1.0),
            AllReduce | Barrier => (3.0, 2.0 * peers),
            AllGather | ReduceScatter => (ranks + 1.0, 2.0 * peers),
            AllToAll => (2.0 * ranks, 2.0 * peers),
            Broadcast | Reduce => (2.0, peers),
            _ => (ranks + 1.0, peers),
        };
        let load = Load {
            linked_hops: u32::from(remote == 0),
            network_hops: if remote == 0 { 0 } else { waves.min(remote) },
            link: facts.mesh(if is_written_once { linked.min(1) } else { copies * linked }),
            nic: if collective.is_rooted() { facts.nic(remote) } else { facts.shared_nic(remote) },
            local: local * f64::from(copies),
            piped: piped * f64::from(copies),
            messages: f64::from(remote),
            fill: 0.0,
        };
        let one_writer = matches!(collective, Broadcast | Scatter);
        let peers_at_once = if waves > 1 { self.wave } else { remote };
        Ok(Outline {
            parts: if matches!(collective, AllReduce | Barrier | Broadcast | Reduce) { copies } else { size },
            lanes: 1,
            stages: waves + 1,
            sequential: waves > 1 || request.is_ragged(),
            inboxes: if one_writer { 1 } else { copies * linked },
            duplex: request.is_duplex(facts),
            shallow: waves > 1,
            network_pipes: peers_at_once * if collective.is_rooted() { 1 } else { 2 },
            breadth: if collective == Broadcast {
                1
            } else {
                copies * (linked + peers_at_once).min(size - 1)
            },
            load,
        })
    }

    fn write(&self, lane: &mut Builder<'_>) {
        match lane.request.collective {
            Collective::AllGather => all_gather(lane),
            Collective::ReduceScatter => reduce_scatter(lane),
            Collective::Broadcast => broadcast(lane),
            Collective::Reduce => reduce(lane),
            Collective::AllToAll => self.all_to_all(lane),
            Collective::Gather => self.gather(lane),
            Collective::Scatter => self.scatter(lane),
            _ => all_reduce(lane),
        }
    }
}

fn all_reduce(lane: &mut Builder<'_>) {
    for part in 0..lane.parts {
        let row = Row::Each(part * (lane.facts.largest - 1));
        lane.pass(0, Part(part), [Input], lane.to_all(row));
        let source = |rank| if rank == lane.me { Input } else { lane.heard(rank, row) };
        let sources: Vec<_> = lane.topology.ranks().map(source).collect();
        lane.complete(1, Part(part), sources, [Output]);
    }
}

fn all_gather(lane: &mut Builder<'_>) {
    let row = Row::Each(0);
    lane.pass(0, Part(lane.me.0), [Input], lane.to_all(row).into_iter().chain([Output]));
    for peer in lane.others() {
        lane.pass(1, Part(peer.0), [lane.heard(peer, row)], [Output]);
    }
}

fn reduce_scatter(lane: &mut Builder<'_>) {
    let row = Row::Each(0);
    for peer in lane.others() {
        lane.pass(0, Part(peer.0), [Input], [lane.to(peer, row)]);
    }
    lane.complete(1, Part(lane.me.0), lane.inputs(row), [Output]);
}

fn broadcast(lane: &mut Builder<'_>) {
    let (root, row) = (lane.request.root, Row::One(0));
    if lane.me == root {
        lane.pass(0, Part(0), [Input], lane.to_all(row).into_iter().chain([Output]));
    } else {
        lane.pass(1, Part(0), [lane.heard(root, row)], [Output]);
    }
}

fn reduce(lane: &mut Builder<'_>) {
    let (root, row) = (lane.request.root, Row::Each(0));
    if lane.me == root {
        lane.complete(1, Part(0), lane.inputs(row), [Output]);
    } else {
        lane.pass(0, Part(0), [Input], [lane.to(root, row)]);
    }
}

impl OneShot {
    fn all_to_all(&self, lane: &mut Builder<'_>) {
        let row = Row::Each(0);
        let incoming = if lane.request.is_ragged() { lane.facts.size } else { 0 };
        for peer in lane.others() {
            // In place, a part has left by the time that the peer's takes its room.
            let stage = self.wave_of(lane, peer);
            lane.pass(stage, Part(peer.0), [Input], [lane.to(peer, row)]);
            lane.pass(stage + 1, Part(incoming + peer.0), [lane.from(peer, row)], [Output]);
        }
        lane.pass(1, Part(lane.me.0), [Input], [Output]);
    }

    fn gather(&self, lane: &mut Builder<'_>) {
        let (root, row) = (lane.request.root, Row::Each(0));
        if lane.me != root {
            return lane.pass(self.wave_of(lane, root), Part(lane.me.0), [Input], [lane.to(root, row)]);
        }
        lane.pass(0, Part(root.0), [Input], [Output]);
        for peer in lane.others() {
            lane.pass(self.wave_of(lane, peer) + 1, Part(peer.0), [lane.from(peer, row)], [Output]);
        }
    }

    fn scatter(&self, lane: &mut Builder<'_>) {
        let (root, row) = (lane.request.root, Row::One(0));
        if lane.me != root {
            return lane.pass(
                self.wave_of(lane, root) + 1,
                Part(lane.me.0),
                [lane.from(root, row)],
                [Output],
            );
        }
        for peer in lane.others() {
            lane.pass(self.wave_of(lane, peer), Part(peer.0), [Input], [lane.to(peer, row)]);
        }
        lane.pass(1, Part(root.0), [Input], [Output]);
    }

    fn waves(&self, facts: &TopologyFacts) -> u32 {
        if facts.size - facts.smallest > self.wave {
            (facts.domains * facts.largest).div_ceil(self.wave)
        } else {
            1
        }
    }

    /// The wave in which this rank and `peer` exchange data, which is the same from both ends. Domains meet in pairs, and
    /// while two do, each rank of one has a partner in the other, so that no NIC is idle.
    fn wave_of(&self, lane: &Builder<'_>, peer: Rank) -> u32 {
        let (facts, topology) = (lane.facts, lane.topology);
        if lane.is_linked(peer) || self.waves(facts) == 1 {
            return 0;
        }
        let domains = (topology.domain_index(lane.me) + topology.domain_index(peer)) as u32 % facts.domains;
        let local_ranks =
            u32::from(topology.local_rank(lane.me).0 + topology.local_rank(peer).0) % facts.largest;
        (domains * facts.largest + local_ranks) / self.wave
    }
}
