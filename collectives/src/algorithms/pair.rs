//! The plans that need no algorithm: a send and its receive, a copy, and the bare handshake.

use weftline_hal_core::plan::{Action, Direction, Lane, Part, Place, Plan, Step, Transfer};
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
        normalizes: false,
    };
    let mut lane = Builder::new(facts, me, request, &Outline::hop(Load::default()), protocol, 0);
    match direction {
        Direction::Send => lane.pass(0, Part(0), [Port::Input], [Port::Pipe(peer, 0)]),
        Direction::Receive => lane.pass(1, Part(0), [Port::Pipe(peer, 0)], [Port::Output]),
    }
    Plan::new(vec![lane.finish()])
}

/// The pipelined plan of a send over the network, changed so that the NIC reads the input itself. Each piece must have
/// at least two chunks.
///
/// A NIC cannot be stopped when a call fails, and may then read a buffer that the caller is reusing. So a piece's last
/// chunk is still copied, once the one before it has left. A receive that gets it knows that the others were read in time.
pub(crate) fn lending(send: &Plan) -> Plan {
    let mut steps = send.lanes()[0].steps().to_vec();
    let mut previous = Vec::new();
    for step in &mut steps {
        match &step.action {
            Action::Move(_) => step.last_only = true,
            Action::Settle(messages) => previous.clone_from(messages),
            _ => {}
        }
    }
    previous.iter_mut().for_each(|message| message.slot.turn.phase -= message.slot.turn.period as i32);
    steps.insert(0, Step { action: Action::Settle(previous), lag: 0, last_only: true });
    Plan::new(vec![Lane::new(steps)])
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
