//! The plans that move rows by counts in device memory.
//!
//! A sending step writes to the inboxes of the local ranks, and waits for nobody. The receiving step that follows starts
//! with a handshake, which proves that all have sent. It ends with flags, which free the inboxes for the next send.

use weftline_hal_core::LocalRank;
use weftline_hal_core::plan::{Action, Flag, Lane, Plan, Routing, StepKinds, Turn};

use super::builder::Steps;
use super::direct::{CONFIRMED, DONE};

/// The plan of `me` among so many local ranks, whose executors run these `kinds` of step.
pub(crate) fn plan(routing: Routing, me: LocalRank, local_ranks: usize, kinds: StepKinds) -> Plan {
    let closing = match routing {
        _ if !routing.receives() => &[][..],
        // A peer may have lent its own buffer. As in a direct plan, it either outlasts this rank's reads even if it fails,
        // or must confirm that it stayed.
        _ if kinds.contains(StepKinds::PEER_WRITES) => &[DONE],
        _ => &[DONE, CONFIRMED],
    };
    let peers = (0..local_ranks as u16).map(LocalRank).filter(|&peer| peer != me);
    let (mut steps, once) = (Steps::default(), Turn { period: 0, phase: 0 });
    steps.push(0, false, Action::Route(routing));
    for &index in closing {
        let flags: Vec<_> = peers.clone().map(|peer| Flag { peer, index, guard: None }).collect();
        steps.push(0, false, Action::Signal(once, flags.clone()));
        steps.push(0, false, Action::Wait(once, flags));
    }
    Plan::new(vec![Lane::new(steps.0)])
}
