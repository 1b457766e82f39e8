//! Input that cannot be right gets an error that names the cause, before anything is written.

use std::time::Duration;

use weftline::{
    Address, Algorithm, AllToAllLayout, Buffers, Builder, Bytes, DataType, ErrorKind, Group, Operation,
    Operator, Reduction, UniqueId,
};

use super::assert_error;
use crate::harness::{Outcome, Skip, Suite, tests};
use crate::model::Form;
use crate::world::meet;

tests! {
    Threads: [
        a_job_of_no_ranks_is_refused,
        a_rank_out_of_range_or_claimed_twice_is_named_on_every_rank,
        a_bad_setting_on_one_rank_is_named_on_every_rank,
        settings_that_differ_are_named_on_every_rank,
        bad_arguments_write_nothing_and_leave_the_communicator_usable,
        pageable_memory_is_refused_by_an_accelerator,
    ],
}

const INVALID: ErrorKind = ErrorKind::InvalidArgument;

fn a_job_of_no_ranks_is_refused(suite: &Suite) -> Outcome {
    let builder = suite.setup(0).builder();
    assert_error(builder.connect_all(0), INVALID, &["not 0"]);
    assert_error(builder.connect(UniqueId::loopback().unwrap(), 0, 0), INVALID, &["not 0"]);
    assert_error(UniqueId::from_bytes(&[0; 128]), INVALID, &["id"]);
    Ok(())
}

fn a_rank_out_of_range_or_claimed_twice_is_named_on_every_rank(suite: &Suite) -> Outcome {
    let builder = suite.setup(2).builder();
    for (claims, kind, words) in [
        ([(0, 2), (2, 2)], INVALID, "out of range for 2 ranks"),
        ([(1, 2), (1, 2)], INVALID, "rank 1 was claimed twice"),
        ([(0, 2), (1, 3)], ErrorKind::Mismatch, "expects 3"),
    ] {
        for outcome in meet(2, |id, thread| builder.connect(id, claims[thread].0, claims[thread].1)) {
            assert_error(outcome, kind, &[words]);
        }
    }
    Ok(())
}

/// Asserts the error of all three ranks when only rank 1 has the `odd` settings.
fn assert_refused(suite: &Suite, odd: &Builder, kind: ErrorKind, words: &[&str]) {
    let usual = suite.setup(3).builder();
    for outcome in meet(3, |id, rank| if rank == 1 { odd } else { &usual }.connect(id, rank as u32, 3)) {
        assert_error(outcome, kind, &[words, &["rank 1"]].concat());
    }
}

fn a_bad_setting_on_one_rank_is_named_on_every_rank(suite: &Suite) -> Outcome {
    let usual = || suite.setup(3).builder();
    for (odd, words) in [
        (usual().backend("abacus"), &["abacus", "host"][..]),
        (usual().net("pigeon"), &["pigeon", "tcp"]),
        (usual().device(4096), &["4096"]),
        (usual().max_workers(0), &["at least 1 worker"]),
        (usual().scratch(Bytes::mib(1 << 20)), &["scratch"]),
        (usual().timeout(Duration::ZERO), &["timeout"]),
    ] {
        assert_refused(suite, &odd, INVALID, words);
    }
    assert_error(usual().scratch(Bytes(100)).connect_all(2), INVALID, &["100 B of scratch is too little"]);
    Ok(())
}

fn settings_that_differ_are_named_on_every_rank(suite: &Suite) -> Outcome {
    let usual = || suite.setup(3).builder();
    for (odd, words) in [
        (usual().algorithm(Algorithm::Ring), ["algorithm", "auto", "ring"]),
        (usual().reproducible(true), ["reproducible", "false", "true"]),
        (usual().scratch(Bytes::mib(8)), ["scratch", "96 MiB", "8 MiB"]),
    ] {
        assert_refused(suite, &odd, ErrorKind::Mismatch, &words);
    }
    Ok(())
}

fn bad_arguments_write_nothing_and_leave_the_communicator_usable(suite: &Suite) -> Outcome {
    let world = suite.setup(2).connect();
    let player = &world.players[0];
    let (mut memory, original) = (player.allocate::<u32>(256).unwrap(), Vec::from_iter(0..256));
    memory.write(0, &original).unwrap();
    let at = |index: usize| memory.address() + Bytes(4 * index);
    // SAFETY: the calls are refused, and those ranges that are not the point of a test lie in `memory`.
    let raw = |input, output| unsafe { Buffers::raw(DataType::U32, input, output) };
    let apart = |input: usize, output: usize| raw((at(0), input), (at(128), output));
    // SAFETY: as above.
    let factor_at = |address| unsafe { Reduction::premultiplied_sum_at(DataType::U32, address) };
    let sum = Operator::Sum;
    let fours_at = |send_offsets, receive_offsets| AllToAllLayout {
        send_counts: &[4, 4],
        send_offsets,
        receive_counts: &[4, 4],
        receive_offsets,
    };
    let bad_calls = [
        (Operation::all_reduce(apart(8, 9), sum), "the input has 8 elements, but the output has 9"),
        (Operation::all_gather(apart(8, 8)), "the input has 8 elements"),
        (Operation::reduce_scatter(apart(9, 4), sum), "9 elements do not divide among 2 ranks"),
        (Operation::all_to_all(apart(7, 7)), "do not divide"),
        (Operation::all_reduce(raw((at(0), 8), (at(1), 8)), sum), "overlap"),
        (Operation::all_gather(raw((at(4), 4), (at(0), 8))), "overlap"),
        (Operation::all_reduce(raw((at(0) + Bytes(2), 8), (at(128), 8)), sum), "not aligned for u32"),
        (Operation::all_reduce(raw((at(0), 8), (Address(0), 8)), sum), "the output"),
        (Operation::all_reduce(apart(usize::MAX, usize::MAX), sum), "cannot have"),
        (Operation::broadcast(apart(8, 8), 2), "the root, rank 2, is out of range"),
        (Operation::send(apart(8, 0), 2), "the peer, rank 2, is out of range"),
        (Operation::send(apart(8, 0), 0), "to itself"),
        (Operation::all_reduce(apart(8, 8), Operator::PreMulSum), "needs a factor"),
        (Operation::all_reduce(apart(8, 8), Reduction::premultiplied_sum(1.0_f32)), "the factor is f32"),
        (Operation::all_reduce(apart(8, 8), factor_at(Address(0))), "the factor"),
        (Operation::all_reduce(apart(8, 8), factor_at(at(200) + Bytes(1))), "not aligned"),
        (Operation::all_gather_uneven(apart(3, 8), &[3, 4]), "add up to 7"),
        (Operation::all_gather_uneven(apart(3, 8), &[3, usize::MAX]), "add up to"),
        (Operation::gather_uneven(apart(3, 8), 0, &[3, 4]), "add up to 7, but the output has 8"),
        (Operation::gather_uneven(apart(2, 7), 0, &[3, 4]), "the input has 2 elements"),
        (Operation::gather_uneven(raw((at(1), 3), (at(0), 7)), 0, &[3, 4]), "overlap"),
        (Operation::gather_uneven(apart(3, 7), 2, &[3, 4]), "the root, rank 2, is out of range"),
        (
            Operation::gather_uneven(apart(2, 0), 1, &[3, 4]),
            "the input has 2 elements, but this rank's count is 3",
        ),
        (Operation::gather_uneven(apart(3, 0), 1, &[]), "0 counts for 2 ranks"),
        (Operation::scatter_uneven(apart(8, 3), 0, &[3, 4]), "add up to 7, but the input has 8"),
        (
            Operation::scatter_uneven(apart(0, 4), 1, &[3, 4]),
            "the output has 4 elements, but this rank's count is 3",
        ),
        (Operation::scatter_uneven(apart(0, 3), 1, &[3, usize::MAX]), "no buffer can hold"),
        (Operation::reduce_scatter_uneven(apart(8, 8), sum, &[8]), "1 counts for 2 ranks"),
        (Operation::all_to_all_uneven(apart(8, 8), &[3, 5], &[4, 4]), "sends itself 3"),
        (Operation::all_to_all_uneven(raw((at(0), 8), (at(0), 6)), &[3, 5], &[3, 3]), "overlap"),
        (Operation::all_to_all_at(apart(8, 8), fours_at(&[0, 5], &[0, 4])), "leaves the input"),
        (Operation::all_to_all_at(apart(8, 8), fours_at(&[0, 4], &[0, 3])), "overlap"),
    ];
    for (operation, words) in bad_calls {
        assert_error(player.call(operation), INVALID, &[words, "on rank 0"]);
    }
    // One bad operation keeps its whole group from starting.
    let mut group = Group::new();
    let operations = [
        Operation::send(apart(8, 0), 0),
        Operation::receive(apart(0, 8), 0),
        Operation::gather(apart(1, 1), 9),
    ];
    for operation in operations {
        // SAFETY: the stream is live.
        unsafe { group.add_on(player, operation, player.stream) };
    }
    assert_error(group.run(), INVALID, &["gather", "rank 9"]);

    let mut found = vec![0; 256];
    player.finish().and_then(|()| memory.read(0, &mut found)).unwrap();
    assert_eq!(found, original);
    world.verify(&world.draw(suite).several(&Form::ALL, Form::ALL.len(), 0..=4096));
    Ok(())
}

fn pageable_memory_is_refused_by_an_accelerator(suite: &Suite) -> Outcome {
    if suite.device(0).memory().is_host_memory() {
        return Err(Skip("the device can use any memory of the host".into()));
    }
    let world = suite.setup(2).connect();
    let player = &world.players[0];
    let (mut on_device, mut on_heap) = (player.allocate::<f32>(64).unwrap(), vec![1.0_f32; 64]);
    let reduce = |buffers: Buffers<'_>| player.call(Operation::all_reduce(buffers, Operator::Sum));
    assert_error(reduce(Buffers::new(&on_heap, &mut on_device)), INVALID, &["the input", "pageable"]);
    assert_error(reduce(Buffers::new(&on_device, &mut on_heap)), INVALID, &["the output", "pageable"]);
    // SAFETY: the vector outlives the attempt.
    assert_error(
        unsafe { player.register(Address::of(on_heap.as_ptr()), Bytes(256)) },
        INVALID,
        &["pageable"],
    );
    assert_eq!(on_heap, [1.0; 64]);
    player.finish().unwrap();
    Ok(())
}
