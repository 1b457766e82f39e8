//! Dispatch and combine against the model.

use std::time::Duration;

use weftline::hal::plan::StepKinds;
use weftline::{Algorithm, Bytes, DataType, Group, Rank, Result};

use super::expert_calls::{Call, HALVES, Rig, Turn, WHOLE, enqueue_with, try_handle};
use super::{across_hosts, either, need, need_graphs, on_one_host_and_two, record, replay, setups};
use crate::harness::{Outcome, Suite, tests};
use crate::model::{Draw, FLOATS, Form, Layer, Placement, Round, RoundSpec, Routing, Storage};
use crate::suite::KIB;
use crate::world::{Setup, World};

tests! {
    AnyRanks: [
        any_layer_is_right,
        every_layout_and_routing_is_right,
        the_limits_of_a_shape_are_right,
        a_usual_layer_is_right,
        a_long_batch_is_right,
        max_rows_are_enough_for_the_worst_routing,
        blocking_calls_are_right,
        other_collectives_may_come_between_halves,
        two_handles_may_overlap,
        a_send_half_is_done_with_its_buffers,
        a_dispatch_may_have_no_combine_or_several,
    ],
    Threads: [
        rounds_across_hosts_are_right,
        other_settings_do_not_matter,
        one_thread_may_call_for_all_ranks_in_a_group,
        a_slow_rank_is_not_overtaken,
        a_handle_is_remade_after_a_shrink,
        one_graph_is_right_for_every_routing,
        a_graph_replays_across_hosts,
        a_graph_outlives_its_handle,
    ],
    Processes: [processes_are_right],
}

/// A small layer of any sort. Ranks may have unequal numbers of experts, or none.
fn any_layer(draw: &mut Draw, most_tokens: usize) -> Layer {
    let (rng, size) = (&mut draw.rng, draw.size);
    let experts =
        [size, 4 * size, rng.usize(1..=size), rng.usize(1..=70), rng.usize(1..=300)][rng.usize(..5)];
    let (fp8, max_tokens) = (rng.u8(..3) == 0, rng.usize(1..=most_tokens));
    let widths = [rng.usize(1..=9), rng.usize(1..=700), 8 * rng.usize(1..=80), 128 * rng.usize(1..=5)];
    let width = widths[rng.usize(..4)];
    let layout = rng.u8(..4);
    Layer {
        data_type: FLOATS[rng.usize(..3)],
        fp8,
        align: (layout == 0).then(|| [2, 3, 16][rng.usize(..3)]),
        rows_per_expert: (layout == 1 && experts <= 4 * size).then(|| size * max_tokens + rng.usize(..2)),
        ..Layer::new(experts, rng.usize(1..=experts.min(9)), width, max_tokens)
    }
}

/// Queues three rounds at a time on one handle, as whole calls and as halves in turn, and checks them.
pub fn verify(world: &World, specs: impl IntoIterator<Item = RoundSpec>) {
    let mixed = [Call::Dispatch, Call::CombineSend, Call::CombineReceive];
    let other = [Call::DispatchSend, Call::DispatchReceive, Call::Combine];
    let rig = Rig::new(world, specs, 3);
    world.each(|player| {
        let mut ways = [&WHOLE[..], &HALVES, &WHOLE, &mixed, &other].into_iter().cycle();
        for rounds in rig.rounds.chunks(3) {
            let turns = rig.load(player, rounds);
            let queued = turns.iter().zip(&mut ways).try_for_each(|(turn, calls)| turn.enqueue(calls));
            queued
                .and(player.finish())
                .unwrap_or_else(|error| panic!("{error:?}, near {:?}", rounds[0].spec));
            turns.iter().for_each(|turn| turn.check());
        }
    });
}

/// Verifies `number` layers of any sort, with a few rounds each.
fn verify_any(world: &World, suite: &Suite, number: usize) {
    let mut draw = world.draw(suite);
    for _ in 0..suite.cases(number) {
        let layer = any_layer(&mut draw, either(suite, 40, 9));
        let mut routings = Routing::ALL;
        draw.rng.shuffle(&mut routings);
        routings[0] = Routing::Scattered;
        verify(world, routings[..either(suite, 5, 3)].iter().map(|&routing| draw.round(layer, routing)));
    }
}

fn any_layer_is_right(suite: &Suite) -> Outcome {
    need(suite, StepKinds::EXPERTS)?;
    for setup in setups(suite, &[1, 2, 3, 4, 5, 8]) {
        verify_any(&setup.connect(), suite, 12);
    }
    Ok(())
}

fn every_layout_and_routing_is_right(suite: &Suite) -> Outcome {
    need(suite, StepKinds::EXPERTS)?;
    let world = suite.setup(3).connect();
    let (mut draw, size) = (world.draw(suite), world.size());
    let packed = Layer::new(2 * size + 1, 3, 256, either(suite, 19, 5));
    let layers = [
        Layer { width: 77, ..packed },
        Layer { fp8: true, width: 301, align: Some(8), ..packed },
        Layer { data_type: DataType::F32, rows_per_expert: Some(size * packed.max_tokens), ..packed },
        Layer { data_type: DataType::F16, experts: size.div_ceil(2), top_k: 1, width: 1, ..packed },
        Layer { data_type: DataType::F16, align: Some(128), ..packed },
        Layer { data_type: DataType::F32, fp8: true, ..packed },
        Layer {
            data_type: DataType::F16,
            fp8: true,
            rows_per_expert: Some(size * packed.max_tokens),
            ..packed
        },
    ];
    for (index, &layer) in layers[..either(suite, 7, 4)].iter().enumerate() {
        let mut specs = Vec::from(Routing::ALL.map(|routing| draw.full_round(layer, routing)));
        for tokens in [vec![0; size], (0..size).map(|rank| rank % 2 * 3).collect()] {
            specs.push(RoundSpec { tokens, ..draw.round(layer, Routing::Scattered) });
        }
        // In a quick run the layers share the rounds out.
        verify(&world, specs.into_iter().skip(either(suite, 0, index)).step_by(either(suite, 1, 4)));
    }
    Ok(())
}

fn the_limits_of_a_shape_are_right(suite: &Suite) -> Outcome {
    need(suite, StepKinds::EXPERTS)?;
    let world = suite.setup(2).connect();
    let mut draw = world.draw(suite);
    // The most experts and choices, more tokens than 16 bits count, and a long odd row.
    let many = either(suite, 70_000, 1100);
    for layer in [
        Layer::new(1024, 32, 8, either(suite, 70, 5)),
        Layer::new(3, 1, 1, many),
        Layer::new(4, 2, 33_001, 2),
    ] {
        verify(&world, [Routing::Scattered, Routing::OneRank].map(|routing| draw.full_round(layer, routing)));
    }
    Ok(())
}

/// Backends have special ways for a model's usual shapes in aligned buffers, and others for registered ones.
fn a_usual_layer_is_right(suite: &Suite) -> Outcome {
    need(suite, StepKinds::EXPERTS)?;
    for setup in setups(suite, &[2, 8]) {
        let world = setup.connect();
        let mut draw = world.draw(suite);
        for fp8 in [false, true] {
            let layer =
                Layer { fp8, ..Layer::new(256, 8, 7168, either(suite, 64_usize, 3).div_ceil(world.size())) };
            let stored = |storage| RoundSpec {
                placements: Placement::aligned(storage, world.size()),
                ..draw.full_round(layer, Routing::Scattered)
            };
            verify(&world, [Storage::Registered, Storage::Ordinary].map(stored));
        }
    }
    Ok(())
}

/// So many choices are counted in a launch of their own, by many workers.
fn a_long_batch_is_right(suite: &Suite) -> Outcome {
    need(suite, StepKinds::EXPERTS)?;
    for setup in near_and_far(suite) {
        let world = setup.connect();
        let layer = Layer::new(11, 5, 24, either(suite, 5000, 700));
        let spec = world.draw(suite).full_round(layer, Routing::Scattered);
        let stored =
            |storage| RoundSpec { placements: Placement::aligned(storage, world.size()), ..spec.clone() };
        verify(&world, [Storage::Registered, Storage::Ordinary].map(stored));
    }
    Ok(())
}

fn max_rows_are_enough_for_the_worst_routing(suite: &Suite) -> Outcome {
    need(suite, StepKinds::EXPERTS)?;
    let world = suite.setup(3).connect();
    let (mut draw, size) = (world.draw(suite), world.size());
    let packed = Layer::new(4 * size, 3, 24, 5);
    let layers = [
        (packed, Some(size * 5 * 3)),
        (Layer { top_k: 4, experts: 4 * size - 1, align: Some(4), ..packed }, None),
        (Layer { rows_per_expert: Some(5 * size), ..packed }, Some(4 * 5 * size)),
        // One expert's rows are exactly as many.
        (Layer { max_rows: Some(5 * size), ..packed }, Some(5 * size)),
    ];
    for (layer, expected) in layers.into_iter().step_by(either(suite, 1, 3)) {
        let routing = if layer.max_rows.is_some() { Routing::OneExpert } else { Routing::OneRank };
        let rig = Rig::new(&world, (0..2).map(|_| draw.full_round(layer, routing)), 1);
        world.each(|player| {
            let most = rig.handles[player.index].max_rows();
            assert!(
                expected.is_none_or(|expected| most == expected),
                "{most} rows are the most for {layer:?}"
            );
            for (number, round) in rig.rounds.iter().enumerate() {
                assert!(
                    round.needed_rows(player.number()) <= most,
                    "{most} rows are too few for {:?}",
                    round.spec
                );
                rig.turn(player, number).verify(&WHOLE);
            }
        });
    }
    Ok(())
}

/// A layer for the tests that are about the order of calls.
pub const SMALL: Layer = Layer::new(7, 3, 128, 6);

fn blocking_calls_are_right(suite: &Suite) -> Outcome {
    need(suite, StepKinds::EXPERTS)?;
    let world = suite.setup(2).connect();
    let mut draw = world.draw(suite);
    for (fp8, choice_type) in [(false, DataType::I64), (true, DataType::I32)] {
        let spec = draw.full_round(Layer { fp8, ..SMALL }, Routing::Scattered);
        let rig = Rig::new(&world, [RoundSpec { choice_types: vec![choice_type; world.size()], ..spec }], 1);
        world.each(|player| {
            for calls in [&WHOLE[..], &HALVES] {
                let turn = rig.turn(player, 0);
                calls.iter().try_for_each(|&call| turn.handle.run(call, &turn)).unwrap();
                turn.check();
            }
        });
    }
    Ok(())
}

/// One host and two, or the launcher's ranks. A quick run has only the two hosts, of which one has links inside it.
fn near_and_far(suite: &Suite) -> Vec<Setup<'_>> {
    let [near, far] = on_one_host_and_two(suite);
    if suite.launch.is_some() { vec![near] } else { either(suite, vec![near, far.clone()], vec![far]) }
}

fn other_collectives_may_come_between_halves(suite: &Suite) -> Outcome {
    need(suite, StepKinds::EXPERTS)?;
    for setup in near_and_far(suite) {
        let world = setup.connect();
        let mut draw = world.draw(suite);
        let rig = Rig::new(&world, (0..suite.cases(5)).map(|_| draw.round(SMALL, Routing::Scattered)), 1);
        let others = draw.several(&Form::ALL, HALVES.len() * rig.rounds.len(), 0..=128 * KIB);
        let stages = world.stages(&others);
        world.each(|player| {
            for (number, others) in others.chunks(HALVES.len()).enumerate() {
                let (turn, batch) = (rig.turn(player, number), stages[player.index].load(others));
                for (index, call) in HALVES.into_iter().enumerate() {
                    turn.enqueue(&[call])
                        .and_then(|()| batch.enqueue_one(index, player, player.stream))
                        .unwrap();
                }
                player.finish().unwrap();
                turn.check();
                batch.check();
            }
        });
    }
    Ok(())
}

/// A runtime splits its batch in two, and computes on one part while the other travels.
fn two_handles_may_overlap(suite: &Suite) -> Outcome {
    need(suite, StepKinds::EXPERTS)?;
    for setup in near_and_far(suite) {
        let world = setup.connect();
        let mut draw = world.draw(suite);
        let rigs = [0, 1].map(|_| Rig::new(&world, [draw.full_round(SMALL, Routing::Scattered)], 1));
        world.each(|player| {
            let turns = rigs.each_ref().map(|rig| rig.turn(player, 0));
            for (index, half) in [(0, 0), (1, 0), (0, 1), (0, 2), (1, 1), (1, 2), (1, 3), (0, 3)] {
                turns[index].enqueue(&[HALVES[half]]).unwrap();
            }
            player.finish().unwrap();
            turns.iter().for_each(|turn| turn.check());
        });
    }
    Ok(())
}

fn a_send_half_is_done_with_its_buffers(suite: &Suite) -> Outcome {
    need(suite, StepKinds::EXPERTS)?;
    for setup in near_and_far(suite) {
        let world = setup.connect();
        let mut draw = world.draw(suite);
        // Peers could read registered buffers in place.
        let placements = Placement::aligned(Storage::Registered, world.size());
        let spec = RoundSpec { placements, echoes: false, ..draw.full_round(SMALL, Routing::Scattered) };
        let rig = Rig::new(&world, [spec], 1);
        world.each(|player| {
            let turn = rig.turn(player, 0);
            turn.call(&[Call::DispatchSend]).unwrap();
            ["tokens", "choices"].into_iter().for_each(|name| turn.placed.scribble(name));
            turn.call(&[Call::DispatchReceive, Call::CombineSend]).unwrap();
            turn.placed.scribble("expert rows");
            turn.call(&[Call::CombineReceive]).unwrap();
            ["tokens", "choices", "expert rows"].into_iter().for_each(|name| turn.placed.restore(name));
            turn.check();
        });
    }
    Ok(())
}

fn a_dispatch_may_have_no_combine_or_several(suite: &Suite) -> Outcome {
    need(suite, StepKinds::EXPERTS)?;
    for setup in near_and_far(suite) {
        let world = setup.connect();
        let mut draw = world.draw(suite);
        let rig = Rig::new(&world, [0, 1].map(|_| draw.full_round(SMALL, Routing::Scattered)), 2);
        world.each(|player| {
            let turns = rig.load(player, &rig.rounds);
            turns[0].enqueue(&[Call::Dispatch]).unwrap();
            turns[1].verify(&WHOLE);
            turns[1].placed.restore("output");
            turns[1].verify(&[Call::Combine]);
            let mut found = turns[0].placed.read();
            rig.rounds[0].expect_dispatched(player.number(), &mut found);
            found.finish();
        });
    }
    Ok(())
}

fn rounds_across_hosts_are_right(suite: &Suite) -> Outcome {
    need(suite, StepKinds::EXPERTS)?;
    for setup in across_hosts(suite) {
        let world = setup.connect();
        verify_any(&world, suite, 6);
        // These boxes take the network several rounds.
        let (mut draw, layer) =
            (world.draw(suite), Layer::new(9, 2, 4096, either(suite, 400, 60) / world.size()));
        verify(
            &world,
            [Routing::OneExpert, Routing::Scattered].map(|routing| draw.full_round(layer, routing)),
        );
    }
    Ok(())
}

fn other_settings_do_not_matter(suite: &Suite) -> Outcome {
    need(suite, StepKinds::EXPERTS)?;
    let [one_host, two_hosts] = on_one_host_and_two(suite);
    let setups = [
        Setup { scratch: Some(Bytes::mib(3)), ..one_host.clone().with_workers(1) },
        Setup { reproducible: true, ..two_hosts.with_workers(2) },
        one_host.forcing(Algorithm::OneShot),
    ];
    setups[..suite.cases(3)].iter().for_each(|setup| verify_any(&setup.connect(), suite, 3));
    Ok(())
}

fn one_thread_may_call_for_all_ranks_in_a_group(suite: &Suite) -> Outcome {
    need(suite, StepKinds::EXPERTS)?;
    for setup in near_and_far(suite) {
        let world = setup.connect();
        let rig = Rig::new(&world, [world.draw(suite).full_round(SMALL, Routing::Scattered)], 1);
        for calls in [&WHOLE[..], &HALVES] {
            let turns = world.each(|player| rig.turn(player, 0));
            calls.iter().try_for_each(|&call| enqueue_with(Group::new(), call, &turns)).unwrap();
            world.each(|player| player.finish().unwrap());
            turns.iter().for_each(|turn| turn.check());
        }
    }
    Ok(())
}

/// The other ranks go on to the next round, and overwrite their buffers for it, as soon as their own calls let them.
fn a_slow_rank_is_not_overtaken(suite: &Suite) -> Outcome {
    need(suite, StepKinds::EXPERTS)?;
    for setup in on_one_host_and_two(suite) {
        let world = setup.connect();
        let mut draw = world.draw(suite);
        let routings = Routing::ALL.into_iter().cycle().take(either(suite, 60, 3));
        let rig = Rig::new(&world, routings.map(|routing| draw.round(SMALL, routing)), 1);
        world.each(|player| {
            let mut rng = suite.rng("pauses");
            for number in 0..rig.rounds.len() {
                let (turn, calls) = (rig.turn(player, number), if rng.bool() { &WHOLE[..] } else { &HALVES });
                let (slow_rank, late_call) = (rng.usize(..player.size()), rng.usize(..calls.len()));
                turn.enqueue(&calls[..late_call]).unwrap();
                if player.index == slow_rank {
                    std::thread::sleep(Duration::from_millis(3));
                }
                turn.verify(&calls[late_call..]);
            }
        });
    }
    Ok(())
}

fn a_handle_is_remade_after_a_shrink(suite: &Suite) -> Outcome {
    need(suite, StepKinds::EXPERTS)?;
    for setup in near_and_far(suite) {
        let world = setup.connect();
        let rig = Rig::new(&world, [world.draw(suite).full_round(SMALL, Routing::Scattered)], 1);
        let shrunk = world.each(|player| (player.index != 1).then(|| player.shrink([Rank(1)]).unwrap()));
        let smaller = World::new(shrunk.into_iter().flatten().collect(), None, false);
        let mut draw = smaller.draw(suite);
        verify(&smaller, [0, 1].map(|_| draw.full_round(SMALL, Routing::Scattered)));
        // The first communicator is healthy, so its handle still works.
        world.each(|player| rig.turn(player, 0).verify(&WHOLE));
    }
    Ok(())
}

/// Records `calls` once, and replays them with `replays` routings. A graph fixes only the buffers.
fn verify_replays(setup: &Setup<'_>, layer: Layer, calls: &[Call], replays: usize) {
    let world = setup.connect();
    let mut draw = world.draw(setup.suite);
    let mut tokens = vec![layer.max_tokens; world.size()];
    tokens[0] /= 2;
    let capacity = (world.size() * layer.max_tokens + layer.align.unwrap_or(0) * layer.experts) * layer.top_k;
    let first = RoundSpec { tokens, capacity: Some(capacity), ..draw.round(layer, Routing::Nowhere) };
    let rig = Rig::new(&world, [first.clone()], 1);
    let graphs = world.each(|player| {
        let turn = rig.turn(player, 0);
        let graph = record(player, || turn.enqueue(calls));
        turn.placed.check_untouched();
        graph
    });
    let routings = Routing::ALL.into_iter().chain([Routing::Scattered; 4]).cycle().take(replays);
    let specs = Vec::from_iter(routings.map(|routing| RoundSpec {
        routing,
        seed: draw.rng.u64(..),
        ..first.clone()
    }));
    // No rank copies while another's kernel waits for it, since a sanitizer may make the copy wait for that kernel.
    let verify_round = |round: &[Round], run: &(dyn Fn(&Turn<'_>) -> Result<()> + Sync)| {
        let turns = world.each(|player| rig.load(player, round).remove(0));
        world.each(|player| run(&turns[player.index]).unwrap());
        world.each(|player| turns[player.index].check());
    };
    for specs in specs.chunks(50) {
        let rounds = Vec::from_iter(specs.iter().cloned().map(Round::new));
        for round in rounds.chunks(1) {
            verify_round(round, &|turn| replay(turn.player, &*graphs[turn.player.index]));
        }
        // A call that is not recorded may come between replays.
        verify_round(&rounds[..1], &|turn| turn.call(&WHOLE));
    }
}

fn one_graph_is_right_for_every_routing(suite: &Suite) -> Outcome {
    need(suite, StepKinds::EXPERTS)?;
    need_graphs(suite)?;
    let layer = Layer::new(32, 4, 256, either(suite, 16, 4));
    verify_replays(&suite.setup(either(suite, 4, 3)), layer, &WHOLE, either(suite, 1000, 6));
    verify_replays(
        &suite.setup(2),
        Layer { fp8: true, align: Some(2), ..layer },
        &HALVES,
        either(suite, 100, 3),
    );
    Ok(())
}

fn a_graph_replays_across_hosts(suite: &Suite) -> Outcome {
    need(suite, StepKinds::EXPERTS)?;
    need_graphs(suite)?;
    let [_, two_hosts] = on_one_host_and_two(suite);
    verify_replays(&two_hosts, SMALL, &WHOLE, suite.cases(30));
    verify_replays(&two_hosts, Layer { fp8: true, ..SMALL }, &HALVES, suite.cases(30));
    Ok(())
}

fn a_graph_outlives_its_handle(suite: &Suite) -> Outcome {
    need(suite, StepKinds::EXPERTS)?;
    need_graphs(suite)?;
    let world = suite.setup(2).connect();
    let mut rig = Rig::new(&world, [world.draw(suite).full_round(SMALL, Routing::Scattered)], 1);
    let graphs = world.each(|player| {
        let turn = rig.turn(player, 0);
        record(player, || turn.enqueue(&WHOLE))
    });
    // New handles would be given the memory of the old ones, had that been freed.
    rig.handles.clear();
    rig.handles = world.each(|player| try_handle(player, SMALL).unwrap());
    world.each(|player| {
        let turn = rig.turn(player, 0);
        replay(player, &*graphs[player.index]).unwrap();
        turn.check();
        rig.turn(player, 0).verify(&WHOLE);
    });
    Ok(())
}

fn processes_are_right(suite: &Suite) -> Outcome {
    need(suite, StepKinds::EXPERTS)?;
    suite.in_processes(2, || {
        let world = suite.setup(2).connect();
        verify_any(&world, suite, 3);
        // A process reads its peer's registered rows through a mapping of its own.
        let placements = Placement::aligned(Storage::Registered, 2);
        verify(&world, [RoundSpec { placements, ..world.draw(suite).full_round(SMALL, Routing::Scattered) }]);
    })
}
