//! Zero-copy plans, in which the ranks of one domain read and write each other's registered buffers.

use weftline_hal_core::plan::{Action, Flag, Lane, Part, Place, Plan, Transfer, Turn};
use weftline_hal_core::{Collective, Member, Rank};

use super::Request;
use super::builder::Steps;

/// Whether the plan is right even if some ranks' buffers overlap in the way that the call allows.
pub(crate) fn works_in_place(collective: Collective, parts: u32) -> bool {
    match collective {
        Collective::AllToAll => false,
        Collective::AllReduce => parts > 1,
        _ => true,
    }
}

/// The plan of `me` among `size` ranks, for buffers of one part, or of one per rank.
pub(crate) fn plan(size: u32, me: Rank, request: &Request, parts: u32) -> Plan {
    let (me, root) = (me.0, request.root.0);
    let peer = |rank: u32| (rank != me).then_some(Member(rank as u16));
    let input = |rank, part| Place::Input { peer: peer(rank), part };
    let output = |rank, part| Place::Output { peer: peer(rank), part };
    let extent = Part(if parts == 1 { 0 } else { me });
    let mine = Some(extent);
    let inputs = || (0..size).map(|rank| input(rank, mine)).collect();
    let outputs = || (0..size).map(|rank| output(rank, mine)).collect();
    let finishes = request.collective.reduces();
    let one = |sources, targets| vec![Transfer::new(sources, targets, extent, finishes)];

    let transfers = match request.collective {
        Collective::Broadcast | Collective::Reduce if parts == 1 && me != root => Vec::new(),
        Collective::Broadcast => one(vec![input(root, mine)], outputs()),
        Collective::Reduce => one(inputs(), vec![output(root, mine)]),
        Collective::AllGather => one(vec![input(me, None)], outputs()),
        Collective::ReduceScatter => one(inputs(), vec![output(me, None)]),
        Collective::Gather => one(vec![input(me, None)], vec![output(root, mine)]),
        Collective::Scatter => one(vec![input(root, mine)], vec![output(me, None)]),
        Collective::AllToAll => (1..=size)
            .map(|ahead| (me + ahead) % size)
            .flat_map(|rank| one(vec![input(me, Some(Part(rank)))], vec![output(rank, mine)]))
            .collect(),
        _ if parts == 1 => one(inputs(), vec![output(me, mine)]),
        _ => one(inputs(), outputs()),
    };

    // The handshake opens the buffers. These flags close them: no rank leaves while a peer may still
    // read its input or write its output. A piece with no chunks has none on any rank.
    let flags: Vec<_> = (0..size).filter_map(peer).map(|peer| Flag { peer, index: 0, guard: None }).collect();
    let once = Turn { period: 0, phase: 0 };
    let mut steps = Steps::default();
    steps.moves(0, transfers);
    steps.push(0, true, Action::Signal(once, flags.clone()));
    steps.push(0, true, Action::Wait(once, flags));
    Plan::new(vec![Lane::new(steps.0)])
}
