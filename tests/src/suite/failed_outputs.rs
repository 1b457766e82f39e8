//! What a program finds after a failed call: all bits of the output set, and a stream that waits if it is to.

use std::time::Duration;

use weftline::{Algorithm, Builder, Communicator, DataType, ErrorKind, Operation, Operator};

use super::failures::endless;
use super::{KIB, MIB, assert_error, eventually};
use crate::harness::{Outcome, Skip, Suite, tests};
use crate::model::{Case, Form, Storage};
use crate::world::{Player, Setup, World};

tests! {
    Threads: [
        a_call_that_fails_fills_its_output,
        a_group_that_fails_fills_all_its_outputs,
        calls_after_a_failure_fill_their_outputs,
        a_mismatch_fills_the_outputs_of_both_ranks,
        a_held_stream_waits_until_the_program_acts,
    ],
    Processes: [a_stream_that_nobody_releases_ends_in_a_device_error],
}

/// Long enough for a call to have started, and to be waiting for its peer.
const MOMENT: Duration = Duration::from_millis(100);

/// Rank 0 makes calls that rank 1 never does, and rank 1 aborts.
fn abort_during(world: &World, cases: &[Case], as_group: bool) {
    let stages = world.stages(cases);
    let batch = stages[0].load(cases);
    world.each(|player| {
        if player.index == 1 {
            std::thread::sleep(MOMENT);
            return player.abort();
        }
        let queued = if as_group { batch.enqueue_together(player) } else { batch.enqueue(player) };
        assert_error(queued.and(player.finish()), ErrorKind::Aborted, &["aborted"]);
        batch.check_poisoned();
    });
}

fn a_call_that_fails_fills_its_output(suite: &Suite) -> Outcome {
    // A backend may have a kernel for each of these.
    let calls = [
        (Form::AllReduce, 100, Storage::Ordinary),
        (Form::AllReduce, 8 * KIB, Storage::Ordinary),
        (Form::AllGather, 4 * KIB, Storage::Ordinary),
        (Form::AllReduce, MIB, Storage::Ordinary),
        (Form::AllReduce, MIB, Storage::Registered),
    ];
    for setup in suite.linked_and_networked(2) {
        for (form, count, storage) in calls {
            let world = endless(setup.clone()).connect();
            let mut case = world.draw(suite).case(form, DataType::F32, Operator::Sum, count).stored(storage);
            case.manners.iter_mut().for_each(|manner| manner.skew = [0; 2]);
            abort_during(&world, &[case], false);
        }
    }
    Ok(())
}

fn a_group_that_fails_fills_all_its_outputs(suite: &Suite) -> Outcome {
    for setup in suite.linked_and_networked(2) {
        let world = endless(setup).connect();
        abort_during(
            &world,
            &world.draw(suite).several(&Form::ALL, 2 * Form::ALL.len(), 0..=256 * KIB),
            true,
        );
    }
    // Fused calls have their outputs as parts of one work.
    let world = endless(suite.setup(2).with_workers(2)).connect();
    let mut draw = world.draw(suite);
    abort_during(&world, &Form::ALL.map(|form| draw.alike(form, 4)).concat(), true);
    Ok(())
}

fn calls_after_a_failure_fill_their_outputs(suite: &Suite) -> Outcome {
    for setup in suite.linked_and_networked(3).into_iter().chain([suite.setup(1)]) {
        let world = endless(setup).connect();
        let cases = world.draw(suite).several(&Form::ALL, Form::ALL.len() * suite.cases(10), 0..=MIB);
        let stages = world.stages(&cases);
        world.each(|player| {
            let batch = stages[player.index].load(&cases);
            player.leave();
            // A case of messages may have none for this rank, and is then no call.
            for index in (0..cases.len()).filter(|&index| !batch.operations(index).is_empty()) {
                assert_error(
                    batch.enqueue_one(index, player, player.stream),
                    ErrorKind::Aborted,
                    &["aborted"],
                );
            }
            assert!(player.finish().is_err());
            batch.check_poisoned();
        });
    }
    Ok(())
}

fn a_mismatch_fills_the_outputs_of_both_ranks(suite: &Suite) -> Outcome {
    for count in [10, MIB] {
        let world = endless(suite.setup(2).forcing(Algorithm::OneShot)).connect();
        let mut draw = world.draw(suite);
        let cases = [Operator::Sum, Operator::Max]
            .map(|operator| draw.case(Form::AllReduce, DataType::F32, operator, count));
        let stages = world.stages(&cases);
        world.each(|player| {
            let batch = stages[player.index].load(&cases[player.index..][..1]);
            assert_error(batch.enqueue(player).and(player.finish()), ErrorKind::Mismatch, &["sum", "max"]);
            batch.check_poisoned();
        });
    }
    Ok(())
}

fn holding(suite: &Suite, hold: impl FnOnce(Builder) -> Builder) -> Result<World, Skip> {
    if suite.device(0).executor().limits(1).blocking {
        return Err(Skip("the backend's calls block, so it has no stream to hold".into()));
    }
    let setup: Setup<'_> = endless(suite.setup(2));
    Ok(World::new(hold(setup.builder()).connect_all(2).unwrap(), None, false))
}

fn a_held_stream_waits_until_the_program_acts(suite: &Suite) -> Outcome {
    let releases: [fn(Communicator) -> Option<Communicator>; 4] = [
        |communicator| Some(communicator).inspect(Communicator::abort),
        |communicator| Some(communicator).inspect(Communicator::leave),
        |communicator| Some(communicator).inspect(|communicator| drop(communicator.shrink(None).unwrap())),
        |_| None,
    ];
    for release in releases {
        let mut world =
            holding(suite, |builder| builder.hold(suite.options.timeout() * 100).default_hold(MOMENT))?;
        let cases = world.draw(suite).several(&[Form::AllReduce], 3, KIB..=MIB);
        let stages = world.stages(&cases);
        let batch = stages[0].load(&cases);
        batch.enqueue(&world.players[0]).unwrap();
        world.players.truncate(1);
        let Player { communicator, stream, .. } = world.players.remove(0);
        // SAFETY: the stream lives as long as the process.
        let mark = unsafe { communicator.device().executor().mark(stream) }.unwrap();
        assert!(eventually(suite, || communicator.status().is_err()), "the loss of rank 1 does not show");
        std::thread::sleep(3 * MOMENT);
        assert!(!mark.is_passed().unwrap(), "the stream has gone on");
        let _kept = release(communicator);
        assert!(eventually(suite, || mark.is_passed().unwrap()), "the stream is still held");
        batch.check_poisoned();
    }
    Ok(())
}

fn a_stream_that_nobody_releases_ends_in_a_device_error(suite: &Suite) -> Outcome {
    if std::env::var_os("STAND_IN_RUNTIME").is_some() {
        return Err(Skip("on this stand-in, a device error would end the process".into()));
    }
    drop(holding(suite, |builder| builder)?);
    // The error spoils the device for the whole process.
    suite.in_processes(1, || {
        let Ok(mut world) = holding(suite, |builder| builder.default_hold(3 * MOMENT)) else { return };
        let player = world.players.swap_remove(0);
        // SAFETY: the stream lives as long as the process, and a barrier has no buffers.
        unsafe { player.enqueue(Operation::barrier(), player.stream) }.unwrap();
        drop(world);
        // SAFETY: as above.
        let ended = unsafe { player.device().executor().synchronize(player.stream) };
        assert!(ended.is_err(), "the stream has gone on");
        assert_error(player.status(), ErrorKind::PeerLost, &["barrier", "rank 1"]);
    })
}
