//! Windows that each rank opens by itself.

use std::num::NonZeroU16;
use std::time::Duration;

use weftline::{Buffer, Bytes, ErrorKind, LazyWindow, Rank};

use super::assert_error;
use crate::harness::{Outcome, Suite, tests};
use crate::world::{Player, Setup};

tests! {
    Threads: [puts_reach_sides_of_any_size_in_any_domain, no_call_outlasts_a_peer_that_opens_nothing],
}

const TWICE: NonZeroU16 = NonZeroU16::new(2).unwrap();

/// A window with two signals, and its memory, which is dropped after it.
fn open(player: &Player, size: usize) -> (LazyWindow, Buffer<u8>) {
    let memory = player.allocate::<u8>(size).unwrap();
    // SAFETY: the memory outlives the window, and is only copied from.
    (unsafe { player.lazy_window(memory.address(), Bytes(size), 2) }.unwrap(), memory)
}

fn puts_reach_sides_of_any_size_in_any_domain(suite: &Suite) -> Outcome {
    let world = suite.setup(0).in_domains(&[0, 1, 1, 0]).connect();
    let (size_of, sources) = (|rank: usize| 4 + 1000 * rank, world.buffers::<u8>(1));
    let windows = Vec::from_iter(world.players.iter().map(|player| open(player, size_of(player.number()))));
    world.each(|player| {
        let (me, (window, memory), source) =
            (player.number(), &windows[player.index], &mut *sources.of(player));
        source.write(0, &[1 + me as u8]).unwrap();
        for peer in 0..4 {
            let (rank, size) = (Rank(peer as u32), size_of(peer));
            assert_error(
                player.call(window.put(&*source, rank, size)),
                ErrorKind::InvalidArgument,
                &["do not fit"],
            );
            assert_error(player.call(window.signal(rank, 2)), ErrorKind::InvalidArgument, &["has 2 signals"]);
            let is_mapped = peer == me || player.topology().are_linked(player.rank(), rank);
            assert_eq!(window.peer_address(rank, 0).is_ok(), is_mapped);
            // The second of the signals that are awaited comes only after the put.
            for operation in [0, 1].map(|index| window.signal(rank, index)) {
                player.call(operation).unwrap();
            }
            player.call(window.put(&*source, rank, size - 4 + me)).unwrap();
            player.call(window.signal(rank, 1)).unwrap();
        }
        (0..4).for_each(|peer| player.call(window.wait(peer, 1, TWICE)).unwrap());
        let mut found = [0; 4];
        memory.read(size_of(me) - 4, &mut found).unwrap();
        assert_eq!(found, [1, 2, 3, 4]);
    });
    Ok(())
}

fn no_call_outlasts_a_peer_that_opens_nothing(suite: &Suite) -> Outcome {
    for setup in suite.linked_and_networked(2) {
        let mut world = setup.connect();
        let (window, _memory) = &open(&world.players[0], 1);
        drop(world.players.pop());
        assert_error(world.players[0].call(window.wait(1, 0, TWICE)), ErrorKind::PeerLost, &["rank 1"]);
    }
    let world = Setup { timeout: Duration::from_secs(2), ..suite.setup(2) }.connect();
    let (window, _memory) = &open(&world.players[0], 1);
    assert_error(world.players[0].call(window.signal(1, 0)), ErrorKind::Timeout, &["rank 1", "its window 0"]);
    Ok(())
}
