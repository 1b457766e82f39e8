//! The plans that move rows by counts in device memory.
//!
//! A sending step writes to the inboxes of the local ranks, and waits for nobody. The receiving step that follows starts
//! with a handshake, which proves that all have sent. It ends with flags, which free the inboxes for the next send.

use weftline_hal_core::LocalRank;
use weftline_hal_core::plan::{Action, Flag, Lane, Plan, Routing, Turn};

use super::builder::Steps;
use super::direct::{CONFIRMED, DONE};

/// The plan of `me` among so many local ranks.
pub(crate) fn plan(routing: Routing, me: LocalRank, local_ranks: usize) -> Plan {
    let closing = match routing {
        Routing::ReceiveTokens => &[DONE][..],
        // A peer may have lent its own buffer, so it must confirm that it stayed, as in a direct plan that pulls.
        Routing::ReceiveRows => &[DONE, CONFIRMED],
        _ => &[],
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
