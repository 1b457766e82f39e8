//! Two-shot: rank `r` owns part `r`. The first hop brings a part to its owner, and the second takes
//! the result to whoever needs it.

use weftline_hal_core::plan::{Part, Step};
use weftline_hal_core::{Algorithm, Collective};

use super::builder::Port::{Input, Output};
use super::builder::{Builder, Row};
use super::{Arrange, Load, Outline, Refusal, Request};
use crate::topology_facts::TopologyFacts;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TwoShot;

impl Arrange for TwoShot {
    fn algorithm(&self) -> Algorithm {
        Algorithm::TwoShot
    }

    fn folds_in_order(&self) -> bool {
        true
    }

    fn outline(&self, facts: &TopologyFacts, request: &Request) -> Result<Outline, Refusal> {
        let (size, linked, remote) = (facts.size, facts.largest - 1, facts.size - facts.smallest);
        let (ranks, peers) = (f64::from(size), f64::from(size - 1));
        let piped = match request.collective {
            Collective::AllReduce => 4.0 * peers,
            Collective::Broadcast | Collective::Reduce => 2.0 * peers,
            _ => return Err("it serves only all_reduce, broadcast and reduce"),
        };
        if 2 * size as usize > Step::MAX_PLACES {
            return Err("one transfer cannot reach that many ranks");
        }
        let load = Load {
            linked_hops: if remote == 0 { 2 } else { 0 },
            network_hops: if remote == 0 { 0 } else { 2 },
            link: facts.mesh(2 * linked),
            nic: facts.shared_nic(2 * remote),
            local: 2.0 * ranks,
            piped,
            messages: f64::from(2 * remote),
            fill: 0.0,
        };
        let (inboxes, network_pipes) = (2 * linked, 4 * remote);
        Ok(Outline {
            parts: size,
            lanes: 1,
            stages: 3,
            sequential: false,
            inboxes,
            duplex: request.is_duplex(facts),
            shallow: false,
            network_pipes,
            breadth: size,
            load,
        })
    }

    fn write(&self, lane: &mut Builder<'_>) {
        let (inward, outward) = (Row::Each(0), Row::Each(lane.facts.largest - 1));
        match lane.request.collective {
            Collective::Broadcast => broadcast(lane, inward, outward),
            Collective::Reduce => reduce(lane, inward, outward),
            _ => all_reduce(lane, inward, outward),
        }
    }
}

fn send_to_owners(lane: &mut Builder<'_>, inward: Row) {
    for owner in lane.others() {
        lane.pass(0, Part(owner.0), [Input], [lane.to(owner, inward)]);
    }
}

fn all_reduce(lane: &mut Builder<'_>, inward: Row, outward: Row) {
    send_to_owners(lane, inward);
    let everyone = lane.to_all(outward).into_iter().chain([Output]);
    lane.complete(1, Part(lane.me.0), lane.inputs(inward), everyone);
    for owner in lane.others() {
        lane.pass(2, Part(owner.0), [lane.heard(owner, outward)], [Output]);
    }
}

fn reduce(lane: &mut Builder<'_>, inward: Row, outward: Row) {
    let (me, root) = (lane.me, lane.request.root);
    send_to_owners(lane, inward);
    let result = if me == root { Output } else { lane.to(root, outward) };
    lane.complete(1, Part(me.0), lane.inputs(inward), [result]);
    for owner in lane.others().filter(|_| me == root) {
        lane.pass(2, Part(owner.0), [lane.from(owner, outward)], [Output]);
    }
}

fn broadcast(lane: &mut Builder<'_>, inward: Row, outward: Row) {
    let (me, root) = (lane.me, lane.request.root);
    let onward: Vec<_> =
        lane.others().filter(|&peer| peer != root).map(|peer| lane.to(peer, outward)).collect();
    let mine = if me == root { Input } else { lane.from(root, inward) };
    lane.pass(1, Part(me.0), [mine], onward.into_iter().chain([Output]));
    for owner in lane.others() {
        if me == root {
            lane.pass(0, Part(owner.0), [Input], [lane.to(owner, inward), Output]);
        } else {
            lane.pass(2, Part(owner.0), [lane.from(owner, outward)], [Output]);
        }
    }
}
