//! The backend as a guest of a program that has Level Zero objects of its own.

use std::ptr::NonNull;

use weftline::{Address, Buffers, Bytes, DataType, ErrorKind, Operation, Operator};

use super::client::Client;
use super::{need_level_zero, need_stand_in, own_rank, with_a_file_each};
use crate::harness::{Outcome, Skip, Suite};
use crate::suite::{assert_error, eventually};

pub fn calls_are_ordered_on_the_callers_list_in_the_callers_context(suite: &Suite) -> Outcome {
    const COUNT: usize = 100_001;
    need_stand_in(suite)?;
    // Each process sees one tile, on a card of its own.
    let prepare = |rank: usize, command: &mut std::process::Command| {
        command.env("ZE_AFFINITY_MASK", (2 * rank).to_string());
    };
    suite.in_prepared_processes(2, prepare, || {
        let (mut client, rank) = (Client::new(), own_rank(suite));
        let context = NonNull::new(client.context.cast()).unwrap();
        // SAFETY: the context is destroyed last.
        unsafe { suite.backend.use_context(context) }.unwrap();
        let device = suite.backend.open(0).unwrap();
        let handles = device.handles().unwrap();
        assert_eq!((handles.context, handles.device), (context.as_ptr(), client.device.cast()));
        let (input, output) = (client.allocate(4 * COUNT), client.allocate(4 * COUNT));
        let communicator = suite.setup(2).builder().connect_from_env().unwrap();
        let mut registrations = Vec::new();
        for round in 0..4 {
            let value = |rank: usize, index: usize| ((index + round) % 1021 * (rank + 1)) as f32;
            let (sent, mut sums) =
                (Vec::from_iter((0..COUNT).map(|index| value(rank, index))), vec![0_f32; COUNT]);
            // SAFETY: all ranges have `COUNT` floats and outlive the wait, and the registrations too.
            unsafe {
                if round == 2 {
                    registrations.extend(
                        [input, output].map(|start| communicator.register(start, Bytes(4 * COUNT)).unwrap()),
                    );
                }
                client.copy(input, Address::of(sent.as_ptr()), 4 * COUNT);
                let buffers = Buffers::raw(DataType::F32, (input, COUNT), (output, COUNT));
                communicator.enqueue(Operation::all_reduce(buffers, Operator::Sum), client.stream()).unwrap();
                client.copy(Address::of(sums.as_mut_ptr()), output, 4 * COUNT);
            }
            client.finish();
            assert!(
                sums.iter().enumerate().all(|(index, &sum)| sum == value(0, index) + value(1, index)),
                "in round {round}"
            );
        }
        registrations.iter().for_each(|registration| registration.zero_copy().unwrap());
        assert!(!suite.backend.is_idle());
        drop((registrations, communicator, device));
        assert!(eventually(suite, || suite.backend.is_idle()), "the backend has kept the context");
        client.close();
    })
}

pub fn another_contexts_stream_and_another_cards_buffer_are_refused(suite: &Suite) -> Outcome {
    const INVALID: ErrorKind = ErrorKind::InvalidArgument;
    need_stand_in(suite)?;
    let (world, client) = (suite.setup(1).connect(), Client::new());
    let player = &world.players[0];
    // SAFETY: the list is live, and the context is refused.
    unsafe {
        assert_error(
            player.enqueue(Operation::barrier(), client.stream()),
            INVALID,
            &["another", "use_context"],
        );
        let context = NonNull::new(client.context.cast()).unwrap();
        assert_error(suite.backend.use_context(context), INVALID, &["already open"]);
    }
    client.close();

    let [near, far] = [1, 2].map(|tile| suite.device(tile).memory().allocate(Bytes(64)).unwrap());
    let call = |start: Address, count| {
        // SAFETY: a call that is not refused stays inside the 64 bytes.
        player.call(Operation::broadcast(
            unsafe { Buffers::raw(DataType::U8, (start, count), (start, count)) },
            0,
        ))
    };
    assert_error(call(far.address(), 64), INVALID, &["on tile 2", "another card"]);
    assert_error(call(near.address(), 65), INVALID, &["past the end"]);
    call(near.address(), 64).unwrap();
    Ok(())
}

pub fn memory_reaches_past_4_gib(suite: &Suite) -> Outcome {
    const FAR: Bytes = Bytes((4 << 30) + 48);
    need_level_zero(suite)?;
    let world = suite.setup(2).connect();
    let blocks = world.each(|player| player.device().memory().allocate(Bytes(FAR.0 + 8)));
    let blocks = match blocks.into_iter().collect::<Result<Vec<_>, _>>() {
        Err(error) if error.kind() == ErrorKind::Exhausted => return Err(Skip(error.to_string())),
        blocks => blocks.unwrap(),
    };
    world.each(|player| {
        let (memory, start, mut sum) = (player.device().memory(), blocks[player.index].address(), [0; 8]);
        // SAFETY: both words are inside the block.
        unsafe {
            memory.write(start + FAR, &(7 + player.index as u64).to_le_bytes()).unwrap();
            let buffers = Buffers::raw(DataType::U64, (start + FAR, 1), (start + Bytes(48), 1));
            player.call(Operation::all_reduce(buffers, Operator::Product)).unwrap();
            memory.read(start + Bytes(48), &mut sum).unwrap();
        }
        assert_eq!(u64::from_le_bytes(sum), 56);
    });
    assert_error(suite.device(0).memory().allocate(Bytes(1 << 50)), ErrorKind::Exhausted, &["tile 0 has"]);
    Ok(())
}

pub fn a_lost_device_ends_a_completion(suite: &Suite) -> Outcome {
    with_a_file_each(suite, "STAND_IN_LOST_WHILE_EXISTS", |lost| {
        let (world, seen) = (suite.setup(2).connect(), lost.with_file_name("seen"));
        let player = &world.players[0];
        if own_rank(suite) == 0 {
            // SAFETY: the stream lives as long as the process, and a barrier has no buffers.
            let completion = unsafe {
                player.enqueue(Operation::barrier(), player.stream).unwrap();
                player.completion(player.stream).unwrap()
            };
            std::fs::write(&lost, "").unwrap();
            assert_error(completion.wait(), ErrorKind::System, &["DEVICE_LOST"]);
            std::fs::rename(lost, seen).unwrap();
        } else {
            assert!(eventually(suite, || seen.exists()));
            player.call(Operation::barrier()).unwrap();
        }
        player.call(Operation::barrier()).unwrap();
    })
}
