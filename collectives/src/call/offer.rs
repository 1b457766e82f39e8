//! Offers a call's registered buffers to the local ranks, so that its direct plan can run.

use weftline_hal_core::exec::{Keep, PeerArguments, Work};

use super::Caller;
use super::arguments::Sides;
use super::work_list::WorkList;
use crate::algorithms::direct;
use crate::sync::lock;

/// Tells the local ranks where they see this rank's buffers, if all that it uses are registered.
pub(super) fn offer_buffers(
    work: &mut Work,
    caller: &Caller<'_>,
    sides: &Sides,
    local_ranks: usize,
    work_list: &mut WorkList,
) -> bool {
    let (sides, data_type) = ([sides.input, sides.output], work.call.signature.data_type);
    let found = {
        let registry = lock(&caller.memory.registry);
        if registry.is_empty() {
            return false;
        }
        sides.map(|side| registry.find(side.address, side.size(data_type)).filter(|_| side.count.0 != 0))
    };
    if sides.iter().zip(&found).any(|(side, entry)| side.count.0 != 0 && entry.is_none()) {
        return false;
    }
    let view = |local_rank, side: usize| {
        found[side].as_ref().map_or(0, |entry| entry.view(local_rank, sides[side].address))
    };
    let mut views = work_list.spare_pairs();
    views.extend((0..local_ranks).map(|local_rank| [view(local_rank, 0), view(local_rank, 1)]));
    work.call.peers = PeerArguments::Buffers(views);
    work.keep = found.map(|entry| entry.map(|entry| entry as Keep));
    true
}

/// Gives the work the names and the multicast addresses of the buffers that the switch would use, if those are bound.
pub(super) fn offer_symmetric_buffers(work: &mut Work, caller: &Caller<'_>, sides: &Sides) -> bool {
    let (signature, registry) = (work.call.signature, lock(&caller.memory.registry));
    let (mut names, mut addresses, mut keep) = ([0; 2], [0; 2], [None, None]);
    for (index, side) in [sides.input, sides.output].into_iter().enumerate() {
        if direct::multicast_sides(signature.collective)[index] {
            let Some((entry, alias)) = registry.find_symmetric(side.address, side.size(signature.data_type))
            else {
                return false;
            };
            (names[index], addresses[index], keep[index]) =
                (alias.name, alias.address.0, Some(entry as Keep));
        }
    }
    (work.call.peers, work.keep) = (PeerArguments::Symmetric([names, addresses]), keep);
    true
}
