//! Faults that dispatch and combine find on the device, and ranks that fail. Outputs get all bits set, and nothing is
//! overrun.

use weftline::hal::plan::StepKinds;
use weftline::{DataType, ErrorKind, Result};

use super::expert_calls::{Call, HALVES, Rig, Turn, WHOLE};
use super::experts::{SMALL, verify};
use super::{
    abort_during, assert_fails_soon, either, need, need_graphs, on_one_host_and_two, record, replay,
};
use crate::harness::{Outcome, Suite, tests};
use crate::model::{Layer, Placement, Round, RoundSpec, Routing, Storage};
use crate::suite::assert_error;
use crate::suite::failures::endless;
use crate::world::{Setup, World};

tests! {
    Threads: [
        an_expert_out_of_range_is_named,
        a_replay_finds_an_expert_out_of_range,
        halves_that_are_replayed_out_of_turn_are_an_error,
        more_rows_than_the_buffer_holds_are_an_error,
        more_rows_than_max_rows_are_an_error,
        more_rows_than_an_expert_holds_are_an_error,
        a_combine_with_too_few_rows_is_an_error,
        a_combine_with_other_tokens_is_an_error,
        ranks_that_make_different_calls_get_a_mismatch,
        an_abort_fills_the_outputs_of_every_call,
        survivors_of_a_lost_peer_make_a_new_handle,
    ],
}

/// What must have become of a call's outputs.
#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Untouched,
    Right,
    Poisoned,
    /// The call may have ended before the failure reached this rank.
    RightOrPoisoned,
}

fn check(turn: &Turn<'_>, dispatched: Fate, combined: Fate) {
    let (Turn { round, .. }, rank, mut found) = (turn, turn.player.number(), turn.placed.read());
    let calls = [
        (dispatched, round.dispatched(), Round::expect_dispatched as fn(&Round, usize, &mut _)),
        (combined, &["output"], Round::expect_combined),
    ];
    for (fate, names, expect_right) in calls {
        match fate {
            Fate::Untouched => {}
            Fate::Right => expect_right(round, rank, &mut found),
            Fate::RightOrPoisoned if !names.iter().all(|name| found.is_poisoned(name)) => {
                expect_right(round, rank, &mut found);
            }
            Fate::Poisoned | Fate::RightOrPoisoned => found.expect_poisoned(names),
        }
    }
    found.finish();
}

/// Asserts that the rank's calls have found a fault in the data if it is the `culprit`, and else that it is told.
#[track_caller]
fn assert_fault(turn: &Turn<'_>, outcome: Result<()>, culprit: usize, words: &[&str]) {
    if turn.player.index == culprit {
        assert_error(outcome.clone(), ErrorKind::InvalidArgument, words);
    }
    assert_fails_soon(turn.player, outcome, ErrorKind::InvalidArgument, words);
}

/// Each of two ways to make a round's calls, with ranks on one host and on two. A quick run has each way once.
fn variants(suite: &Suite) -> Vec<(Setup<'_>, &'static [Call])> {
    let [near, far] = on_one_host_and_two(suite).map(endless);
    let mut variants =
        vec![(near.clone(), &WHOLE[..]), (far.clone(), &HALVES), (near, &HALVES), (far, &WHOLE)];
    variants.truncate(either(suite, 4, 2));
    variants
}

/// Makes a round whose dispatch finds a fault on `culprit`, and queues its combine regardless.
fn verify_faulty_dispatch(world: &World, spec: RoundSpec, calls: &[Call], culprit: usize, words: &[&str]) {
    let rig = Rig::new(world, [spec], 1);
    world.each(|player| {
        let turn = rig.turn(player, 0);
        assert_fault(&turn, turn.call(calls), culprit, words);
        // No rank has all its rows without the culprit's tokens.
        let is_certain = player.index == culprit || turn.round.spec.bad_choice.is_some();
        check(&turn, if is_certain { Fate::Poisoned } else { Fate::RightOrPoisoned }, Fate::Poisoned);
    });
}

fn an_expert_out_of_range_is_named(suite: &Suite) -> Outcome {
    need(suite, StepKinds::EXPERTS)?;
    // The second would be expert 1 if it were cut to 32 bits.
    let choices = [
        (DataType::I32, 7),
        (DataType::I64, (1 << 32) + 1),
        (DataType::I32, -2),
        (DataType::I32, i32::MAX.into()),
    ];
    for ((setup, calls), (choice_type, expert)) in variants(suite).into_iter().zip(choices) {
        let world = setup.connect();
        let layer = Layer { fp8: calls == HALVES, max_tokens: either(suite, 300, 40), ..SMALL };
        let spec = RoundSpec {
            choice_types: vec![choice_type; 3],
            bad_choice: Some((1, 37 * layer.top_k + 2, expert)),
            ..world.draw(suite).full_round(layer, Routing::Scattered)
        };
        verify_faulty_dispatch(
            &world,
            spec,
            calls,
            1,
            &[&format!("token 37 chooses expert {expert}"), "rank 1"],
        );
    }
    Ok(())
}

fn a_replay_finds_an_expert_out_of_range(suite: &Suite) -> Outcome {
    need(suite, StepKinds::EXPERTS)?;
    need_graphs(suite)?;
    let world = endless(suite.setup(2)).connect();
    let good = world.draw(suite).full_round(SMALL, Routing::Scattered);
    let rig = Rig::new(&world, [good.clone(), RoundSpec { bad_choice: Some((0, 4, 99)), ..good }], 1);
    let graphs = world.each(|player| {
        let turn = rig.turn(player, 0);
        record(player, || turn.enqueue(&WHOLE))
    });
    let replay_round =
        |number| world.each(|player| (rig.turn(player, number), replay(player, &*graphs[player.index])));
    for (turn, outcome) in replay_round(0) {
        outcome.unwrap();
        turn.check();
    }
    for (turn, outcome) in replay_round(1) {
        assert_error(outcome, ErrorKind::InvalidArgument, &["token 1 chooses expert 99"]);
        check(&turn, Fate::Poisoned, Fate::Poisoned);
    }
    Ok(())
}

fn halves_that_are_replayed_out_of_turn_are_an_error(suite: &Suite) -> Outcome {
    need(suite, StepKinds::EXPERTS)?;
    need_graphs(suite)?;
    // Indices into HALVES: a receive with no send, twice, of the other kind, and two sends in a row.
    let orders: [&[usize]; 4] = [&[1], &[0, 1, 1], &[0, 1, 2, 1], &[0, 0, 1]];
    for order in orders {
        let world = endless(suite.setup(2)).connect();
        let rig = Rig::new(&world, [world.draw(suite).full_round(SMALL, Routing::Scattered)], 1);
        let graphs = world.each(|player| {
            let turn = rig.turn(player, 0);
            HALVES.map(|half| record(player, || turn.enqueue(&[half])))
        });
        world.each(|player| {
            let turn = rig.turn(player, 0);
            let outcomes: Vec<_> =
                order.iter().map(|&half| replay(player, &*graphs[player.index][half])).collect();
            assert_error(
                outcomes[order.len() - 1].clone(),
                ErrorKind::InvalidArgument,
                &["do not alternate"],
            );
            check(&turn, Fate::Poisoned, Fate::Untouched);
        });
    }
    Ok(())
}

/// Sends all 18 tokens of 3 ranks to one expert, where they do not fit.
fn verify_overflow(
    suite: &Suite,
    layer: Layer,
    capacity: usize,
    words: impl Fn(usize) -> Vec<String>,
) -> Outcome {
    need(suite, StepKinds::EXPERTS)?;
    for (setup, calls) in variants(suite) {
        let world = setup.connect();
        // Each rank has one expert.
        let layer = Layer { experts: 3, fp8: calls == HALVES, ..layer };
        let spec =
            RoundSpec { capacity: Some(capacity), ..world.draw(suite).full_round(layer, Routing::OneExpert) };
        let round = Round::new(spec.clone());
        let culprit = (0..3).find(|&rank| round.needed_rows(rank) != 0).unwrap();
        let words = words(culprit);
        verify_faulty_dispatch(
            &world,
            spec,
            calls,
            culprit,
            &Vec::from_iter(words.iter().map(String::as_str)),
        );
    }
    Ok(())
}

fn more_rows_than_the_buffer_holds_are_an_error(suite: &Suite) -> Outcome {
    verify_overflow(suite, SMALL, 17, |rank| {
        vec!["18 rows".into(), "allows 17".into(), format!("rank {rank}")]
    })
}

fn more_rows_than_max_rows_are_an_error(suite: &Suite) -> Outcome {
    verify_overflow(suite, Layer { max_rows: Some(10), ..SMALL }, 20, |_| {
        vec!["18 rows".into(), "max_rows allows 10".into()]
    })
}

fn more_rows_than_an_expert_holds_are_an_error(suite: &Suite) -> Outcome {
    let layer = Layer { rows_per_expert: Some(17), ..SMALL };
    verify_overflow(suite, layer, 17, |expert| {
        vec![format!("expert {expert} has 18 rows"), "rows_per_expert".into()]
    })
}

/// After a good dispatch, rank 1 gives its combine `fields` that are each shorter by so many elements.
fn verify_faulty_combine(suite: &Suite, fields: &[(&str, usize)], words: &[&str]) -> Outcome {
    need(suite, StepKinds::EXPERTS)?;
    for (setup, calls) in variants(suite) {
        let world = setup.connect();
        let spec = RoundSpec { echoes: false, ..world.draw(suite).full_round(SMALL, Routing::Scattered) };
        let rig = Rig::new(&world, [spec], 1);
        let turns = world.each(|player| rig.turn(player, 0));
        world.each(|player| turns[player.index].call(&calls[..calls.len() / 2]).unwrap());
        world.each(|player| {
            let turn = &turns[player.index];
            let mut faulty = turn.clone();
            if player.index == 1 {
                let exact = turn.placed.resized("expert rows", turn.round.needed_rows(1) * SMALL.width);
                faulty.placed = fields.iter().fold(exact, |placed, &(name, by)| placed.shortened(name, by));
            }
            assert_fault(turn, faulty.call(&calls[calls.len() / 2..]), 1, words);
            if player.index != 1 {
                return check(turn, Fate::Right, Fate::RightOrPoisoned);
            }
            // The part of the output that the call was not given stays as it was.
            let mut found = turn.placed.read();
            turn.round.expect_dispatched(1, &mut found);
            found.expect("output", 0, &vec![0xff; 2 * faulty.placed.locate("output").1]);
            found.finish();
        });
    }
    Ok(())
}

fn a_combine_with_too_few_rows_is_an_error(suite: &Suite) -> Outcome {
    verify_faulty_combine(suite, &[("expert rows", SMALL.width)], &["rows, but the buffer", "rank 1"])
}

fn a_combine_with_other_tokens_is_an_error(suite: &Suite) -> Outcome {
    verify_faulty_combine(
        suite,
        &[("output", SMALL.width), ("weights", SMALL.top_k)],
        &["has 5 tokens", "dispatch had 6", "rank 1"],
    )
}

fn ranks_that_make_different_calls_get_a_mismatch(suite: &Suite) -> Outcome {
    need(suite, StepKinds::EXPERTS)?;
    for setup in on_one_host_and_two(suite).into_iter().take(suite.cases(2)) {
        // Rank 2 combines while the others dispatch again, or dispatches with another handle of the same shape.
        for (odd_rig, odd_call) in [(0, Call::Combine), (1, Call::Dispatch)] {
            let world = endless(setup.clone()).connect();
            let spec = world.draw(suite).full_round(SMALL, Routing::Scattered);
            let rigs = [0, 1].map(|_| Rig::new(&world, [spec.clone()], 1));
            world.each(|player| rigs[0].turn(player, 0).verify(&WHOLE));
            world.each(|player| {
                let (rig, call) = if player.index == 2 { (odd_rig, odd_call) } else { (0, Call::Dispatch) };
                let turn = rigs[rig].turn(player, 0);
                assert_fails_soon(player, turn.call(&[call]), ErrorKind::Mismatch, &["dispatch", "rank 2"]);
                match call {
                    Call::Dispatch => check(&turn, Fate::Poisoned, Fate::Untouched),
                    _ => check(&turn, Fate::Untouched, Fate::Poisoned),
                }
            });
        }
    }
    Ok(())
}

fn an_abort_fills_the_outputs_of_every_call(suite: &Suite) -> Outcome {
    need(suite, StepKinds::EXPERTS)?;
    // The calls, and how many of them both ranks make.
    let rounds = [(&WHOLE[..], 0), (&WHOLE, 1), (&HALVES, 0), (&HALVES, 1), (&HALVES, 2), (&HALVES, 3)];
    for (index, setup) in suite.linked_and_networked(2).into_iter().enumerate() {
        for (calls, made) in rounds.into_iter().skip(either(suite, 0, index)).step_by(either(suite, 1, 2)) {
            let world = endless(setup.clone()).connect();
            // Peers read registered rows in place.
            let spec = RoundSpec {
                placements: Placement::aligned(Storage::Registered, 2),
                ..world.draw(suite).full_round(Layer { fp8: made == 1, ..SMALL }, Routing::Scattered)
            };
            let rig = Rig::new(&world, [spec], 1);
            let turns = world.each(|player| rig.turn(player, 0));
            world.each(|player| turns[player.index].call(&calls[..made]).unwrap());
            abort_during(&world, |player| {
                // Over the network the send half has brought all data, so its receive half would not wait for rank 1.
                if calls == HALVES && made % 2 == 1 && player.network().is_some() {
                    player.abort();
                }
                assert_error(turns[0].call(&calls[made..]), ErrorKind::Aborted, &["aborted"]);
                check(
                    &turns[0],
                    if made < calls.len() / 2 { Fate::Poisoned } else { Fate::Right },
                    Fate::Poisoned,
                );
            });
        }
    }
    Ok(())
}

fn survivors_of_a_lost_peer_make_a_new_handle(suite: &Suite) -> Outcome {
    need(suite, StepKinds::EXPERTS)?;
    for (setup, calls) in variants(suite) {
        let mut world = setup.connect();
        let mut rig = Rig::new(&world, [world.draw(suite).full_round(SMALL, Routing::Scattered)], 1);
        world.each(|player| rig.turn(player, 0).verify(calls));
        rig.truncate(2);
        world.players.truncate(2);
        world.each(|player| {
            let turn = rig.turn(player, 0);
            assert_error(turn.call(calls), ErrorKind::PeerLost, &["rank 2"]);
            check(&turn, Fate::Poisoned, Fate::Poisoned);
        });
        let survivors = World::new(world.each(|player| player.shrink([]).unwrap()), None, false);
        let mut draw = survivors.draw(suite);
        verify(&survivors, [0, 1].map(|_| draw.full_round(SMALL, Routing::Scattered)));
    }
    Ok(())
}
