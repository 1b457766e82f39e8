//! Groups, splits, and the order of calls.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use weftline::{Algorithm, DataType, Error, ErrorKind, Group, Operation, Operator};

use super::collectives::forms;
use super::{KIB, MIB, assert_error};
use crate::harness::{Outcome, Skip, Suite, tests};
use crate::model::{Case, Form};
use crate::world::{Setup, Stage, Tally, World, stream};

tests! {
    AnyRanks: [any_mix_of_calls_is_right_as_a_group, any_pair_can_send_while_the_others_do_nothing, a_split_outlives_its_parent],
    Threads: [
        communicators_may_be_grouped_in_opposite_orders,
        one_thread_can_drive_all_ranks,
        a_hundred_reduce_scatters_are_one_launch_with_tracing_on_or_off,
        short_collectives_of_a_group_share_their_plans,
        fused_calls_with_different_counts_are_a_mismatch,
        sends_need_not_be_grouped_like_their_receives,
        a_long_receive_does_not_wait_for_another_in_its_group,
        a_split_orders_ranks_by_key_and_both_generations_work,
        a_rank_that_declines_a_split_fails_it_for_all_and_the_next_one_works,
        two_streams_on_one_communicator_are_ordered,
        no_rank_leaves_a_barrier_before_all_have_entered,
    ],
}

fn verify_groups(setup: &Setup<'_>) {
    let (world, suite) = (setup.connect(), setup.suite);
    let mut draw = world.draw(suite);
    let group = |index| draw.several(&forms(setup), [14, 2, 5, 30][index % 4], 0..=512 * KIB);
    let groups: Vec<Vec<Case>> = (0..suite.cases(8)).map(group).collect();
    let size = groups.iter().map(|cases| cases.iter().map(Stage::footprint).sum()).max().unwrap();
    let stages = world.each(|player| Stage::new(player, size));
    world.each(|player| {
        for cases in &groups {
            let batch = stages[player.index].load(cases);
            batch.enqueue_together(player).and_then(|()| player.finish()).unwrap();
            batch.check();
        }
    });
}

fn any_mix_of_calls_is_right_as_a_group(suite: &Suite) -> Outcome {
    suite.linked_and_networked(3).iter().for_each(verify_groups);
    verify_groups(&suite.setup(8).with_workers(1));
    verify_groups(&suite.setup(4).forcing(Algorithm::Ring));
    if suite.launch.is_none() {
        verify_groups(&suite.setup(0).in_domains(&[0, 0, 1, 1, 1]));
    }
    Ok(())
}

fn short_collectives_of_a_group_share_their_plans(suite: &Suite) -> Outcome {
    use Form::{AllGather, AllReduce, AllToAll, Broadcast, Gather, Reduce, ReduceScatter, Scatter};
    const CALLS: usize = 24;
    let in_two_domains = || suite.setup(0).in_domains(&[0, 0, 1, 1, 1]);
    let setups = [
        suite.setup(3),
        in_two_domains(),
        suite.setup(2),
        suite.setup(3).net_only(),
        suite.setup(4).forcing(Algorithm::TwoShot),
        suite.setup(4).forcing(Algorithm::Ring),
        suite.setup(5).forcing(Algorithm::Tree),
        in_two_domains().forcing(Algorithm::Hierarchical),
    ];
    for setup in &setups[..suite.cases(setups.len())] {
        let tally = Arc::new(Tally::default());
        let world = Setup { tally: Some(tally.clone()), ..setup.clone().with_workers(2) }.connect();
        let even = [AllReduce, Reduce, Broadcast, ReduceScatter, AllGather, Gather, Scatter, AllToAll];
        for form in forms(setup).into_iter().filter(|form| even.contains(form)) {
            let cases = world.draw(suite).alike(form, CALLS);
            let (stages, before) = (world.stages(&cases), tally.plans());
            world.each(|player| {
                let batch = stages[player.index].load(&cases);
                batch.enqueue_together(player).and_then(|()| player.finish()).unwrap();
                batch.check();
            });
            let plans = tally.plans() - before;
            assert!((1..=4).contains(&plans), "{CALLS} calls of {form:?} took {plans} plans");
        }
    }
    Ok(())
}

/// The counts have the same sum and the same greatest, so only their order tells the groups apart.
fn fused_calls_with_different_counts_are_a_mismatch(suite: &Suite) -> Outcome {
    for setup in suite.linked_and_networked(2) {
        let world = setup.with_workers(1).connect();
        let mut draw = world.draw(suite);
        let groups = [[9, 5, 7], [9, 7, 5]].map(|counts| {
            counts.map(|count| draw.case(Form::AllReduce, DataType::F32, Operator::Sum, count))
        });
        let stages = world.stages(&groups.concat());
        world.each(|player| {
            let batch = stages[player.index].load(&groups[player.index]);
            let outcome = batch.enqueue_together(player).and(player.finish());
            assert_error(outcome, ErrorKind::Mismatch, &["the calls do not match"]);
            batch.check_poisoned();
        });
    }
    Ok(())
}

/// Rank 0 receives from both others in one group, and one of them sends only once the other's send has ended.
fn a_long_receive_does_not_wait_for_another_in_its_group(suite: &Suite) -> Outcome {
    for setup in suite.linked_and_networked(3) {
        let world = setup.connect();
        for (early, late) in [(1, 2), (2, 1)] {
            let mut draw = world.draw(suite);
            let cases = [
                draw.message(early, 0, 3 * MIB),
                draw.message(early, late, 1),
                draw.message(late, 0, 3 * MIB),
            ];
            let stages = world.stages(&cases);
            world.each(|player| {
                let batch = stages[player.index].load(&cases);
                let queued =
                    if player.index == 0 { batch.enqueue_together(player) } else { batch.enqueue(player) };
                queued.and_then(|()| player.finish()).unwrap();
                batch.check();
            });
        }
    }
    Ok(())
}

fn any_pair_can_send_while_the_others_do_nothing(suite: &Suite) -> Outcome {
    for setup in suite.linked_and_networked(4) {
        let world = setup.connect();
        let (ranks, mut draw) = (0..world.size(), world.draw(suite));
        let pairs = ranks.clone().flat_map(|from| ranks.clone().map(move |to| (from, to)));
        let cases: Vec<Case> =
            pairs.map(|(from, to)| draw.message(from, to, 7 << (3 * (from + to) % 16))).collect();
        world.verify(&cases);
    }
    Ok(())
}

fn sends_need_not_be_grouped_like_their_receives(suite: &Suite) -> Outcome {
    for setup in suite.linked_and_networked(2) {
        let world = setup.connect();
        let mut draw = world.draw(suite);
        let cases = [300_000, 1, 70_000, 5].map(|count| draw.message(0, 1, count));
        let stages = world.stages(&cases);
        for grouper in 0..2 {
            world.each(|player| {
                let batch = stages[player.index].load(&cases);
                let queued = if player.index == grouper {
                    batch.enqueue_together(player)
                } else {
                    batch.enqueue(player)
                };
                queued.and_then(|()| player.finish()).unwrap();
                batch.check();
            });
        }
    }
    Ok(())
}

fn communicators_may_be_grouped_in_opposite_orders(suite: &Suite) -> Outcome {
    let worlds = [suite.setup(3).connect(), suite.setup(3).connect(), suite.setup(3).net_only().connect()];
    let mut draw = worlds[2].draw(suite);
    let cases = [(); 3].map(|()| draw.several(&Form::ALL, Form::ALL.len(), 0..=MIB));
    let stages = [0, 1, 2].map(|which| worlds[which].stages(&cases[which]));
    worlds[0].each(|player| {
        let batches = [0, 1, 2].map(|which| stages[which][player.index].load(&cases[which]));
        let mut group = Group::new();
        for which in [[0, 1, 2], [2, 1, 0], [1, 2, 0]][player.index] {
            batches[which].join(&mut group, &worlds[which].players[player.index], player.stream);
        }
        group.run().unwrap();
        batches.iter().for_each(|batch| batch.check());
    });
    Ok(())
}

fn one_thread_can_drive_all_ranks(suite: &Suite) -> Outcome {
    for setup in suite.linked_and_networked(4) {
        let world = setup.connect();
        let cases = world.draw(suite).several(&Form::ALL, Form::ALL.len(), 0..=MIB);
        let stages = world.stages(&cases);
        for share_a_stream in [false, true] {
            let batches: Vec<_> = stages.iter().map(|stage| stage.load(&cases)).collect();
            let mut group = Group::new();
            for (batch, player) in batches.iter().zip(&world.players).rev() {
                batch.join(
                    &mut group,
                    player,
                    if share_a_stream { stream(player.device(), 0) } else { player.stream },
                );
            }
            group.run().unwrap();
            batches.iter().for_each(|batch| batch.check());
        }
    }
    Ok(())
}

fn a_hundred_reduce_scatters_are_one_launch_with_tracing_on_or_off(suite: &Suite) -> Outcome {
    let tally = Arc::new(Tally::default());
    let world = Setup { tally: Some(tally.clone()), ..suite.setup(4) }.connect();
    let mut draw = world.draw(suite);
    let case =
        |index: usize| draw.case(Form::ReduceScatter, DataType::Bf16, Operator::Sum, 1 + index * index);
    let cases: Vec<Case> = (0..100).map(case).collect();
    let stages = world.stages(&cases);
    let of_set_up = tally.launches();
    for (level, launches) in [(tracing::Level::ERROR, 1), (tracing::Level::TRACE, 2)] {
        let events = Arc::new(AtomicUsize::new(0));
        world.each(|player| {
            let events = events.clone();
            let subscriber = tracing_subscriber::fmt().with_max_level(level).with_writer(move || {
                events.fetch_add(1, Ordering::Relaxed);
                std::io::sink()
            });
            let _tracing = tracing::subscriber::set_default(subscriber.finish());
            let batch = stages[player.index].load(&cases);
            batch.enqueue_together(player).and_then(|()| player.finish()).unwrap();
            batch.check();
        });
        assert_eq!(tally.launches() - of_set_up, launches);
        assert_eq!(events.load(Ordering::Relaxed) >= 4, level == tracing::Level::TRACE);
    }
    Ok(())
}

fn a_split_orders_ranks_by_key_and_both_generations_work(suite: &Suite) -> Outcome {
    let parent = suite.setup(6).with_workers(8).connect();
    let wishes = [(Some(7), 5), (Some(0), 1), (None, 0), (Some(7), -5), (Some(0), 1), (Some(7), 0)];
    let mut children =
        parent.each(|player| player.split(wishes[player.index].0, wishes[player.index].1).unwrap());
    assert!(children[2].is_none());
    for members in [&[3, 5, 0][..], &[1, 4]] {
        let child =
            World::new(members.iter().map(|&rank| children[rank].take().unwrap()).collect(), None, false);
        child.each(|player| assert_eq!((player.number(), player.size()), (player.index, members.len())));
        for world in [&child, &parent] {
            world.verify(&world.draw(suite).several(&Form::ALL, suite.cases(Form::ALL.len()), 0..=256 * KIB));
        }
    }
    Ok(())
}

fn a_rank_that_declines_a_split_fails_it_for_all_and_the_next_one_works(suite: &Suite) -> Outcome {
    let parent = suite.setup(3).with_workers(8).connect();
    let children = parent.each(|player| {
        let outcome = match player.index {
            1 => Err(player.decline_split(Error::invalid("a bad setting"))),
            _ => player.split(Some(0), 0),
        };
        assert_error(outcome, ErrorKind::InvalidArgument, &["on rank 1", "splitting", "a bad setting"]);
        player.split(Some(0), 0).unwrap().unwrap()
    });
    for world in [&World::new(children, None, false), &parent] {
        world.verify(&world.draw(suite).several(&Form::ALL, 2, 0..=KIB));
    }
    Ok(())
}

fn a_split_outlives_its_parent(suite: &Suite) -> Outcome {
    let parent = suite.setup(suite.sizes(2)[0]).with_workers(8).connect();
    let children: weftline::Result<Vec<_>> =
        parent.each(|player| player.split(Some(0), 0)).into_iter().collect();
    let exercise =
        |world: &World| world.verify(&world.draw(suite).several(&Form::ALL, Form::ALL.len(), 0..=256 * KIB));
    exercise(&parent);
    let children = match children {
        Err(error) if error.kind() == weftline::ErrorKind::Unsupported => {
            return Err(Skip(error.to_string()));
        }
        children => children.unwrap(),
    };
    drop(parent);
    exercise(&World::new(children.into_iter().flatten().collect(), None, false));
    Ok(())
}

/// Calls that ran side by side would share their scratch.
fn two_streams_on_one_communicator_are_ordered(suite: &Suite) -> Outcome {
    let world = suite.setup(3).connect();
    let cases = world.draw(suite).several(&Form::ALL, suite.cases(3 * Form::ALL.len()), 0..=MIB);
    let stages = world.stages(&cases);
    let others = world.each(|player| stream(player.device(), 3 + player.index));
    world.each(|player| {
        let (batch, streams) = (stages[player.index].load(&cases), [others[player.index], player.stream]);
        for index in 0..cases.len() {
            batch.enqueue_one(index, player, streams[(index + player.index) % 2]).unwrap();
        }
        // Only this last call's stream is waited for.
        player.call(Operation::barrier()).unwrap();
        batch.check();
    });
    Ok(())
}

fn no_rank_leaves_a_barrier_before_all_have_entered(suite: &Suite) -> Outcome {
    for setup in suite.linked_and_networked(5) {
        let (world, entered) = (setup.connect(), AtomicUsize::new(0));
        world.each(|player| {
            for late in 0..5 {
                if player.index == late {
                    std::thread::sleep(Duration::from_millis(20));
                }
                entered.fetch_add(1, Ordering::SeqCst);
                player.call(Operation::barrier()).unwrap();
                assert!(entered.load(Ordering::SeqCst) >= 5 * (late + 1), "rank {late} had not entered");
            }
        });
    }
    Ok(())
}
