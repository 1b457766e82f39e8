//! Hierarchical: inside each domain, across domains, and inside again.
//!
//! Each part has one *gateway* in every domain, and only gateways use the network. Parts are dealt out
//! to the local ranks, so all NICs work at once and data crosses into a domain only once. For all-reduce,
//! broadcast and reduce, the gateways of a part form a [double binary tree](super::tree) over the
//! domains. For all-gather and reduce-scatter, they talk straight to the part's owner.

use weftline_hal_core::plan::{Part, Step};
use weftline_hal_core::{Algorithm, Collective, Rank};

use super::builder::Port::{self, Input, Multicast, Output, Pipe, Pool};
use super::builder::{Builder, Row, Term};
use super::tree::{Branch, Trees};
use super::{Arrange, Load, Outline, Refusal, Request};
use crate::topology_facts::TopologyFacts;

/// The stage in which the first gateway reduces. A multicast reduction takes the two stages before it.
const FIRST_FOLD: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Hierarchical {
    /// Whether domains that have multicast use it.
    pub multicast: bool,
}

impl Arrange for Hierarchical {
    fn algorithm(&self) -> Algorithm {
        Algorithm::Hierarchical
    }

    fn uses_multicast(&self) -> bool {
        self.multicast
    }

    fn outline(&self, facts: &TopologyFacts, request: &Request) -> Result<Outline, Refusal> {
        if facts.domains == 1 {
            return Err("all ranks are in one link domain");
        }
        if self.multicast && request.keeps_means {
            return Err("the switch's sum of a domain could overflow before it is divided");
        }
        match request.collective {
            Collective::AllReduce | Collective::Barrier => Ok(self.outline_shards(facts, None)),
            Collective::Broadcast | Collective::Reduce => Ok(self.outline_shards(facts, Some(0))),
            Collective::AllGather | Collective::ReduceScatter => self.outline_owned(facts),
            _ => Err("it serves only all_reduce, all_gather, reduce_scatter, broadcast and reduce"),
        }
    }

    fn write(&self, lane: &mut Builder<'_>) {
        let domain = lane.topology.domain_of(lane.me);
        let multicast = self.multicast && domain.has_multicast() && domain.ranks().len() > 1;
        let own_domain = OwnDomain { local_ranks: domain.ranks(), multicast };
        match lane.request.collective {
            Collective::AllGather => all_gather(lane, &own_domain),
            Collective::ReduceScatter => reduce_scatter(lane, &own_domain),
            _ => (0..lane.parts).for_each(|part| climb(lane, &own_domain, Part(part))),
        }
    }
}

impl Hierarchical {
    /// The smallest domain limits the network's speed, so there is a part for each of its local ranks.
    fn outline_shards(&self, facts: &TopologyFacts, root: Option<u32>) -> Outline {
        let trees = Trees { nodes: facts.domains, root };
        let (parts, ways) = (facts.smallest, if root.is_some() { 1 } else { 2 });
        // Each lane runs one tree. Between two domains, one tree already loads both directions evenly.
        let lanes = if facts.domains > 2 && facts.lanes > 1 { 2 } else { 1 };
        let sent = match lanes {
            1 => f64::from((ways + 1).min(facts.domains - 1)),
            _ => f64::from(trees.busiest()) / 2.0,
        };
        // A gateway exchanges its part with every other local rank, unless multicast does that for it.
        let inner = if self.multicast { parts + 1 } else { ways * (facts.largest - 1) };
        let network_hops = ways * trees.height();
        let load = Load {
            linked_hops: if facts.largest > 1 { 2 } else { 0 },
            network_hops,
            link: facts.mesh(inner),
            nic: facts.shared_nic(1) * sent,
            local: f64::from(ways * parts),
            piped: 2.0 * (f64::from(inner) + sent),
            messages: sent,
            fill: f64::from(network_hops + 1),
        };
        Outline {
            parts,
            lanes,
            stages: FIRST_FOLD + 2 * trees.height() + 2,
            inboxes: facts.largest + parts + 1,
            // A gateway has a parent and two children at most, and only other domains to choose them from.
            network_pipes: ways * (facts.domains - 1).min(3),
            breadth: facts.largest,
            ..Outline::hop(load)
        }
    }

    fn outline_owned(&self, facts: &TopologyFacts) -> Result<Outline, Refusal> {
        let (size, remote) = (facts.size, facts.domains - 1);
        if (facts.domains + facts.largest) as usize >= Step::MAX_PLACES {
            return Err("one transfer cannot reach that many domains");
        }
        let sizes = || facts.topology.domains().iter().map(|domain| domain.ranks().len() as u32);
        let rows = |local_ranks: u32| facts.domains * facts.largest.div_ceil(local_ranks);
        let inboxes =
            sizes().map(|local_ranks| rows(local_ranks) * (local_ranks - 1)).fold(size + 1, u32::max);
        let forwarded = remote * facts.largest.div_ceil(facts.smallest);
        let inner = if self.multicast { size } else { size - facts.domains };
        let load = Load {
            linked_hops: u32::from(facts.largest > 1),
            network_hops: 1,
            link: facts.mesh(inner),
            nic: facts.shared_nic(forwarded),
            local: f64::from(size + 1),
            piped: f64::from(if self.multicast { 1 } else { 2 } * inner + 2 * forwarded),
            messages: f64::from(forwarded),
            fill: 1.0,
        };
        let (stages, network_pipes) = (FIRST_FOLD + 2, remote + forwarded);
        Ok(Outline { parts: size, stages, inboxes, network_pipes, breadth: size, ..Outline::hop(load) })
    }
}

/// Takes `part` up its tree of gateways, down it, or both.
fn climb(lane: &mut Builder<'_>, own_domain: &OwnDomain<'_>, part: Part) {
    let (topology, me) = (lane.topology, lane.me);
    let Request { collective, root, .. } = lane.request;
    let shard = part.0 as usize;
    let root_domain = collective.is_rooted().then(|| topology.domain_index(root) as u32);
    let trees = Trees { nodes: lane.facts.domains, root: root_domain };
    let Branch { parent, children, depth, .. } = trees.branch(lane.index, topology.domain_index(me) as u32);
    let across = |domain: u32| Pipe(topology.domains()[domain as usize].ranks()[shard], 0);
    let ranks_in = |domain: u32| topology.domains()[domain as usize].ranks().len() as u32;
    let partial =
        |&(child, _): &(u32, u32)| across(child).of(trees.subtree(lane.index, child).map(ranks_in).sum());
    let children: Vec<_> = children.iter().map(partial).collect();
    let gateway = own_domain.local_ranks[shard];

    let (rises, falls) = (collective != Collective::Broadcast, collective != Collective::Reduce);
    let turn = if rises { FIRST_FOLD + trees.height() } else { 1 };
    let (inward, outward, hold) = (0, lane.facts.largest + part.0, lane.facts.largest + lane.parts);

    let mut sources = Vec::new();
    if rises {
        sources = own_domain.collect(lane, turn - depth, part, gateway, inward, hold);
        sources.extend(&children);
    } else if parent.is_none() {
        sources.push(if gateway == root { Input } else { Pipe(root, inward) }.into());
        if me == root && gateway != root {
            lane.pass(0, part, [Input], [Pipe(gateway, inward)]);
        }
    }
    if let Some(parent) = parent.map(across) {
        let partial = std::mem::replace(&mut sources, vec![parent.into()]);
        if rises && me == gateway {
            lane.pass(turn - depth, part, partial, [parent]);
        }
    }

    let finishes = rises && parent.is_none();
    if falls {
        let mut targets = own_domain.spread(lane, turn + depth, part, gateway, outward);
        if me == gateway {
            targets.extend(children.iter().map(|child| child.port));
            lane.transfer(turn + depth, part, sources, targets, finishes);
        }
    } else if finishes && me == gateway {
        lane.complete(turn, part, sources, [if me == root { Output } else { Pipe(root, outward) }]);
    } else if me == root {
        lane.pass(turn + 1, part, [Pipe(gateway, outward)], [Output]);
    }
}

fn all_gather(lane: &mut Builder<'_>, own_domain: &OwnDomain<'_>) {
    for owner in lane.topology.ranks() {
        let (part, gateway) = (Part(owner.0), gateway(lane, own_domain.local_ranks, owner));
        let stage = u32::from(gateway != owner);
        let mut targets = own_domain.spread(lane, stage, part, gateway, part.0);
        if lane.me == owner {
            targets.extend(foreign_gateways(lane).iter().map(|gateway| gateway.port));
            lane.pass(stage, part, [Input], targets);
        } else if lane.me == gateway {
            lane.pass(stage, part, [Pipe(owner, 0)], targets);
        }
    }
}

fn reduce_scatter(lane: &mut Builder<'_>, own_domain: &OwnDomain<'_>) {
    let local_ranks = own_domain.local_ranks.len() as u32;
    for owner in lane.topology.ranks() {
        let (part, gateway) = (Part(owner.0), gateway(lane, own_domain.local_ranks, owner));
        let stage = FIRST_FOLD + u32::from(gateway == owner);
        // A gateway has a row of inboxes for each part that it serves.
        let row = lane.topology.domain_index(owner) as u32 * lane.facts.largest.div_ceil(local_ranks)
            + u32::from(lane.topology.local_rank(owner).0) / local_ranks;
        if gateway != owner && own_domain.multicast {
            // Nothing is added to the multicast sum here, so that sum goes straight to the network.
            lane.pass(stage - 1, part, [Input], [Pool(gateway, part.0)]);
            if lane.me == gateway {
                lane.pass(stage, part, [Pool(gateway, part.0)], [Pipe(owner, 0)]);
            }
            continue;
        }
        let mut sources = own_domain.collect(lane, stage, part, gateway, row * (local_ranks - 1), lane.parts);
        if lane.me == owner {
            sources.extend(foreign_gateways(lane));
            lane.complete(stage, part, sources, [Output]);
        } else if lane.me == gateway {
            lane.pass(stage, part, sources, [Pipe(owner, 0)]);
        }
    }
}

/// The one of `local_ranks` that serves the part of `owner`.
fn gateway(lane: &Builder<'_>, local_ranks: &[Rank], owner: Rank) -> Rank {
    local_ranks[lane.topology.local_rank(owner).index() % local_ranks.len()]
}

/// The pipes to the gateways of this rank's part in all other domains, each of which speaks for its domain.
fn foreign_gateways(lane: &Builder<'_>) -> Vec<Term> {
    let pipe =
        |local_ranks: &[Rank]| Pipe(gateway(lane, local_ranks, lane.me), 0).of(local_ranks.len() as u32);
    let domains = lane.topology.domains().iter().map(|domain| domain.ranks());
    domains.filter(|local_ranks| !local_ranks.contains(&lane.me)).map(pipe).collect()
}

/// This rank's domain.
struct OwnDomain<'a> {
    local_ranks: &'a [Rank],
    multicast: bool,
}

impl OwnDomain<'_> {
    /// Brings all local ranks' input for `part` to `gateway`, and gives the sources that the gateway folds in
    /// `stage`. Over links the inputs use the inboxes from `row` on. With multicast they use the part's own inbox,
    /// and their sum waits in `hold`.
    fn collect(
        &self,
        lane: &mut Builder<'_>,
        stage: u32,
        part: Part,
        gateway: Rank,
        row: u32,
        hold: u32,
    ) -> Vec<Term> {
        let me = lane.me;
        if self.multicast {
            // A multicast load must be a transfer's only source, so its sum waits a stage for the other sources.
            lane.pass(stage - 2, part, [Input], [Pool(gateway, part.0)]);
            if me == gateway {
                lane.pass(stage - 1, part, [Pool(me, part.0)], [Pipe(me, hold)]);
            }
            return vec![Pipe(me, hold).of(self.local_ranks.len() as u32)];
        }
        if me != gateway {
            lane.pass(stage - 1, part, [Input], [lane.to(gateway, Row::Each(row))]);
            return Vec::new();
        }
        self.local_ranks
            .iter()
            .map(|&rank| if rank == me { Input } else { lane.from(rank, Row::Each(row)) }.into())
            .collect()
    }

    /// Brings `part` from `gateway` to all local ranks' outputs, and gives the targets that it writes in `stage`.
    fn spread(&self, lane: &mut Builder<'_>, stage: u32, part: Part, gateway: Rank, inbox: u32) -> Vec<Port> {
        let me = lane.me;
        let port = |peer| if self.multicast { Multicast(gateway, inbox) } else { Pipe(peer, inbox) };
        if me != gateway {
            lane.pass(stage + 1, part, [port(gateway)], [Output]);
            return Vec::new();
        }
        let mut targets: Vec<_> =
            self.local_ranks.iter().filter(|&&rank| rank != me).map(|&rank| port(rank)).collect();
        targets.dedup();
        targets.push(Output);
        targets
    }
}
