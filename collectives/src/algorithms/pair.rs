//! The plans that need no algorithm: a send and its receive, a copy, and the bare handshake.

use weftline_hal_core::plan::{Direction, Lane, Part, Place, Plan, Transfer};
use weftline_hal_core::{Collective, Rank};

use super::builder::{Builder, Port, Protocol, Steps};
use super::{Load, Outline, Request};
use crate::topology_facts::TopologyFacts;

/// The outline of a send and its receive.
pub(crate) fn outline(facts: &TopologyFacts, linked: bool) -> Outline {
    // Writing and reading overlap only once the first chunk has arrived.
    let load = Load { local: 1.0, piped: 1.0, fill: 1.0, ..Load::default() };
    Outline::hop(if linked {
        Load { linked_hops: 1, link: facts.pair(1), ..load }
    } else {
        Load { network_hops: 1, nic: facts.nic(1), messages: 1.0, ..load }
    })
}

/// One end of a transfer between `me` and `peer`.
pub(crate) fn plan(
    facts: &TopologyFacts,
    me: Rank,
    peer: Rank,
    direction: Direction,
    protocol: Protocol,
) -> Plan {
    let ll = protocol == Protocol::Ll;
    let request = Request {
        collective: Collective::SendRecv,
        root: Rank(0),
        uneven: false,
        ll,
        keeps_means: false,
        calls: 1,
    };
    let mut lane = Builder::new(facts, me, request, &Outline::hop(Load::default()), protocol, 0);
    match direction {
        Direction::Send => lane.pass(0, Part(0), [Port::Input], [Port::Pipe(peer, 0)]),
        Direction::Receive => lane.pass(1, Part(0), [Port::Pipe(peer, 0)], [Port::Output]),
    }
    Plan::new(vec![lane.finish()])
}

/// A copy from the input to the output, which also serves every collective of a single rank.
pub(crate) fn copy() -> Plan {
    let part = Some(Part(0));
    let (input, output) = (Place::Input { peer: None, part }, Place::Output { peer: None, part });
    let transfer = Transfer::new(vec![input], vec![output], Part(0), false);
    let mut steps = Steps::default();
    steps.moves(0, vec![transfer]);
    Plan::new(vec![Lane::new(steps.0)])
}

/// Nothing but the handshake, which is a barrier within a domain.
pub(crate) fn handshake() -> Plan {
    Plan::new(vec![Lane::default()])
}
