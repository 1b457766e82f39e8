//! Shapes and calls for experts that are refused at once, after which the communicator goes on.

use weftline::hal::plan::StepKinds;
use weftline::{DataType, ErrorKind, Group, Operation};

use super::expert_calls::{Call, HALVES, Rig, Turn, WHOLE, enqueue_with, try_handle};
use super::experts::{SMALL, verify};
use super::need;
use crate::harness::{Outcome, Suite, tests};
use crate::model::{Layer, Placement, RoundSpec, Routing, Storage};
use crate::suite::assert_error;
use crate::world::{Placed, World};

tests! {
    Threads: [
        a_bad_shape_is_refused,
        shapes_that_differ_are_a_mismatch_on_every_rank,
        too_many_tokens_are_refused,
        wrong_lengths_and_overlaps_are_refused,
        rows_must_be_quantised_as_the_handle_is,
        calls_out_of_order_are_refused,
        another_communicators_handle_is_refused,
        a_call_must_be_alone_in_its_group,
    ],
}

/// A round in which every rank has 6 tokens, and room for 60 rows.
fn full_round(world: &World, suite: &Suite, layer: Layer) -> RoundSpec {
    let placements = Placement::aligned(Storage::Ordinary, world.size());
    RoundSpec {
        placements,
        echoes: false,
        capacity: Some(60),
        ..world.draw(suite).full_round(layer, Routing::Scattered)
    }
}

/// Asserts that each of `calls` is refused, and changes no memory. Only rank 0 tries, so that a refusal that waited for a
/// peer would hang.
#[track_caller]
fn assert_refused(turn: &Turn<'_>, calls: &[Call], words: &[&str]) {
    for &call in calls.iter().filter(|_| turn.player.index == 0) {
        let before = turn.placed.read();
        assert_error(turn.enqueue(&[call]), ErrorKind::InvalidArgument, words);
        turn.player.finish().unwrap();
        assert!(turn.placed.read() == before, "{call:?} has written to memory");
    }
}

fn a_bad_shape_is_refused(suite: &Suite) -> Outcome {
    need(suite, StepKinds::EXPERTS)?;
    let world = suite.setup(2).connect();
    let shapes: [(Layer, &[&str]); 12] = [
        (Layer { experts: 0, ..SMALL }, &["experts"]),
        (Layer { experts: 1025, ..SMALL }, &["experts", "1025", "1024"]),
        (Layer { top_k: 0, ..SMALL }, &["top_k is 0"]),
        (Layer { experts: 64, top_k: 33, ..SMALL }, &["33", "32"]),
        (Layer { width: 0, ..SMALL }, &["width"]),
        (Layer { width: usize::MAX / 2, ..SMALL }, &["width"]),
        (Layer { max_tokens: (1 << 20) + 1, ..SMALL }, &["1048577", "1048576"]),
        (Layer { align: Some(0), ..SMALL }, &["align"]),
        (Layer { rows_per_expert: Some(usize::MAX / 2), ..SMALL }, &["rows"]),
        (Layer { align: Some(4), rows_per_expert: Some(18), ..SMALL }, &["rows_per_expert", "alignment"]),
        (Layer { experts: 64, rows_per_expert: Some(1 << 30), ..SMALL }, &["rows", "the most"]),
        (Layer { data_type: DataType::I32, ..SMALL }, &["i32"]),
    ];
    for (layer, words) in shapes {
        world.each(|player| assert_error(try_handle(player, layer), ErrorKind::InvalidArgument, words));
    }
    verify(&world, [full_round(&world, suite, SMALL)]);
    Ok(())
}

fn shapes_that_differ_are_a_mismatch_on_every_rank(suite: &Suite) -> Outcome {
    need(suite, StepKinds::EXPERTS)?;
    let world = suite.setup(3).connect();
    let odd_ones = [
        Layer { experts: 8, ..SMALL },
        Layer { top_k: 2, ..SMALL },
        Layer { width: 256, ..SMALL },
        Layer { max_tokens: 5, ..SMALL },
        Layer { data_type: DataType::F16, ..SMALL },
        Layer { fp8: true, ..SMALL },
        Layer { align: Some(4), ..SMALL },
        Layer { rows_per_expert: Some(18), ..SMALL },
        Layer { max_rows: Some(10), ..SMALL },
    ];
    for odd in odd_ones {
        world.each(|player| {
            assert_error(try_handle(player, [SMALL, odd][player.index / 2]), ErrorKind::Mismatch, &["rank 2"])
        });
    }
    // The others do not wait for a rank whose own shape is bad.
    world.each(|player| {
        let layer = [SMALL, Layer { experts: 0, ..SMALL }][player.index / 2];
        assert_error(try_handle(player, layer), ErrorKind::InvalidArgument, &["experts is 0", "rank 2"])
    });
    verify(&world, [full_round(&world, suite, SMALL)]);
    Ok(())
}

fn too_many_tokens_are_refused(suite: &Suite) -> Outcome {
    need(suite, StepKinds::EXPERTS)?;
    let world = suite.setup(2).connect();
    let good = full_round(&world, suite, SMALL);
    let rig = Rig::new(&world, [good.clone(), RoundSpec { tokens: vec![7, 6], ..good }], 2);
    world.each(|player| {
        let turns = rig.load(player, &rig.rounds);
        assert_refused(&turns[1], &[Call::Dispatch, Call::DispatchSend], &["7 tokens", "6"]);
        turns[0].call(&[Call::Dispatch]).unwrap();
        assert_refused(&turns[1], &[Call::Combine], &["7 tokens", "6"]);
        turns[0].verify(&[Call::Combine]);
    });
    Ok(())
}

fn wrong_lengths_and_overlaps_are_refused(suite: &Suite) -> Outcome {
    need(suite, StepKinds::EXPERTS)?;
    let world = suite.setup(2).connect();
    for fp8 in [false, true] {
        let rig = Rig::new(&world, [full_round(&world, suite, Layer { fp8, ..SMALL })], 1);
        world.each(|player| {
            let turn = rig.turn(player, 0);
            let all = &turn.placed;
            let refuses = |calls: &[Call], placed: Placed<'_>, words: &[&str]| {
                assert_refused(&Turn { placed, ..turn.clone() }, calls, words);
            };
            // Rank 0 has 6 tokens of 128 elements with 3 choices each, and 3 experts.
            let sending = |calls: &[Call]| {
                refuses(calls, all.shortened("tokens", 1), &["767", "128"]);
                refuses(calls, all.shortened("choices", 1), &["choices", "17"]);
                refuses(calls, all.shortened("choices", 3), &["choices", "15"]);
                refuses(calls, all.moved("choices", "choices", 1), &["aligned"]);
            };
            let receiving = |calls: &[Call]| {
                refuses(calls, all.shortened("rows", 1), &["7679", "128"]);
                refuses(calls, all.shortened("counts", 1), &["counts", "2", "3"]);
                refuses(calls, all.moved("counts", "rows", 512), &["overlap"]);
                if fp8 {
                    refuses(calls, all.shortened("scales", 1), &["scales", "59"]);
                    refuses(calls, all.moved("scales", "rows", 512), &["overlap"]);
                }
            };
            let returning =
                |calls: &[Call]| refuses(calls, all.shortened("expert rows", 1), &["7679", "128"]);
            let adding = |calls: &[Call]| {
                refuses(calls, all.shortened("output", 1), &["767", "128"]);
                refuses(calls, all.shortened("weights", 1), &["weights", "17"]);
                refuses(calls, all.moved("weights", "output", 256), &["overlap"]);
            };

            // A refused half is as if it had not been tried.
            sending(&[Call::Dispatch, Call::DispatchSend]);
            receiving(&[Call::Dispatch]);
            refuses(&[Call::Dispatch], all.moved("tokens", "rows", 256), &["overlap"]);
            refuses(&[Call::Dispatch], all.moved("choices", "rows", 256), &["overlap"]);
            turn.call(&[Call::DispatchSend]).unwrap();
            receiving(&[Call::DispatchReceive]);
            turn.call(&[Call::DispatchReceive]).unwrap();
            returning(&[Call::Combine, Call::CombineSend]);
            adding(&[Call::Combine]);
            refuses(&[Call::Combine], all.moved("output", "expert rows", 256), &["overlap"]);
            turn.call(&[Call::CombineSend]).unwrap();
            adding(&[Call::CombineReceive]);
            turn.verify(&[Call::CombineReceive]);
        });
    }
    Ok(())
}

fn rows_must_be_quantised_as_the_handle_is(suite: &Suite) -> Outcome {
    need(suite, StepKinds::EXPERTS)?;
    let world = suite.setup(2).connect();
    for fp8 in [false, true] {
        let specs = [fp8, !fp8].map(|fp8| full_round(&world, suite, Layer { fp8, ..SMALL }));
        let rig = Rig::new(&world, specs, 1);
        world.each(|player| {
            assert_refused(&rig.turn(player, 1), &[Call::Dispatch], &["rows", "f8e4m3", "bf16"]);
            rig.turn(player, 0).verify(&WHOLE);
        });
    }
    Ok(())
}

fn calls_out_of_order_are_refused(suite: &Suite) -> Outcome {
    use Call::{Combine, CombineReceive, CombineSend, Dispatch, DispatchReceive, DispatchSend};
    need(suite, StepKinds::EXPERTS)?;
    let world = suite.setup(2).connect();
    let rig = Rig::new(&world, [full_round(&world, suite, SMALL)], 1);
    world.each(|player| {
        let turn = rig.turn(player, 0);
        assert_refused(&turn, &[Combine, CombineSend, CombineReceive], &["first needs a dispatch"]);
        assert_refused(&turn, &[DispatchReceive], &["first needs a dispatch_send"]);
        turn.call(&[DispatchSend]).unwrap();
        assert_refused(
            &turn,
            &[Dispatch, DispatchSend, Combine, CombineSend, CombineReceive],
            &["first needs the dispatch_receive"],
        );
        turn.call(&[DispatchReceive]).unwrap();
        assert_refused(&turn, &[DispatchReceive], &["first needs a dispatch_send"]);
        assert_refused(&turn, &[CombineReceive], &["first needs a combine_send"]);
        turn.call(&[CombineSend]).unwrap();
        assert_refused(
            &turn,
            &[Dispatch, DispatchSend, DispatchReceive, Combine, CombineSend],
            &["first needs the combine_receive"],
        );
        turn.verify(&[CombineReceive]);
        assert_refused(&turn, &[CombineReceive], &["first needs a combine_send"]);
    });
    Ok(())
}

fn another_communicators_handle_is_refused(suite: &Suite) -> Outcome {
    need(suite, StepKinds::EXPERTS)?;
    let (world, other) = (suite.setup(2).connect(), suite.setup(2).connect());
    let rig = Rig::new(&world, [full_round(&world, suite, SMALL)], 1);
    world.each(|player| {
        let turn = rig.turn(player, 0);
        let foreign = Turn { player: &other.players[player.index], ..turn.clone() };
        assert_refused(&foreign, &[&WHOLE[..], &HALVES].concat(), &["another communicator"]);
        turn.verify(&WHOLE);
    });
    Ok(())
}

fn a_call_must_be_alone_in_its_group(suite: &Suite) -> Outcome {
    need(suite, StepKinds::EXPERTS)?;
    let world = suite.setup(2).connect();
    let rig = Rig::new(&world, [full_round(&world, suite, SMALL)], 1);
    world.each(|player| {
        for calls in [&WHOLE[..], &HALVES] {
            let turn = rig.turn(player, 0);
            for &call in calls {
                let (mut group, turns) = (Group::new(), std::slice::from_ref(&turn));
                group.add(player, Operation::barrier());
                assert_error(enqueue_with(group, call, turns), ErrorKind::InvalidArgument, &["group"]);
                enqueue_with(Group::new(), call, turns).unwrap();
            }
            player.finish().unwrap();
            turn.check();
        }
    });
    Ok(())
}
