//! Ranks that are late, lost or aborted, and tear-down at any moment.

use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Signal, kill_process};
use weftline::hal::links::LinkKind;
use weftline::{Buffers, Builder, Communicator, ErrorKind, Operation, Operator, Rank, Result, UniqueId};

use super::late_access::{another, peer_process};
use super::{KIB, MIB, assert_error, eventually};
use crate::harness::{Outcome, Suite, tests};
use crate::model::Form;
use crate::world::{Player, Setup, Tally, World, meet};

tests! {
    Threads: [
        a_rank_that_drops_its_communicator_is_named,
        a_rank_may_leave_as_soon_as_its_last_call_has_ended,
        an_abort_from_another_thread_ends_every_rank,
        a_meeting_of_all_ranks_ends_when_either_rank_leaves,
        a_failure_in_any_step_of_set_up_is_an_error_on_every_rank,
        communicators_and_their_memory_drop_in_any_order,
    ],
    TimedThreads: [
        a_late_rank_times_out_by_name,
        a_rank_that_never_joins_times_out_by_name,
        a_patient_receive_outlasts_the_timeout,
        patient_calls_wait_for_a_rank_that_lives,
        a_patient_rank_waits_for_one_to_join_and_can_leave_a_split,
    ],
    Processes: [a_killed_rank_is_named, exit_is_clean_with_registrations_alive],
    TimedProcesses: [patient_calls_give_up_on_a_rank_that_does_not_answer],
}

/// Holds `rank` back until all other processes have come this far, so that it can then harm itself.
/// The others do not wait for `rank`, which may be dead or stopped by the time they return.
pub(super) fn let_others_pass(side: &Communicator, rank: u32) {
    if side.rank().0 == rank {
        let mut others = (0..side.size() as u32).filter(|&other| other != rank);
        others.try_for_each(|other| side.receive(&mut [0_u8], other)).unwrap();
    } else {
        // The harm may come before this call has ended.
        let _ = side.send(&[0_u8], rank);
    }
}

/// A timeout that a test can wait for, and that still leaves time to connect.
pub(super) fn brief(setup: Setup<'_>) -> Setup<'_> {
    Setup { timeout: setup.suite.options.step_time() / 5, ..setup }
}

/// A timeout that the watchdog would not wait for.
pub(super) fn endless(setup: Setup<'_>) -> Setup<'_> {
    Setup { timeout: setup.timeout * 100, ..setup }
}

pub(super) fn barrier(player: &Player) -> Result<()> {
    player.call(Operation::barrier())
}

fn a_late_rank_times_out_by_name(suite: &Suite) -> Outcome {
    for setup in suite.linked_and_networked(3) {
        let world = brief(setup).connect();
        let buffers = world.buffers::<f32>(1000);
        world.each(|player| {
            if player.index == 1 {
                assert!(eventually(suite, || player.status().is_err()), "the late rank was not told");
            }
            let outcome = player
                .call(Operation::all_reduce(Buffers::in_place(&mut *buffers.of(player)), Operator::Sum));
            let error =
                assert_error(outcome, ErrorKind::Timeout, &["all_reduce", "for rank 1", "WEFTLINE_TIMEOUT"]);
            assert_eq!(error.peer(), Some(Rank(1)));
            let link = player.topology().link(error.rank().unwrap(), Rank(1));
            assert_eq!(
                error.to_string().contains("shares this GPU"),
                link.kind == LinkKind::SameDevice,
                "{error}"
            );
        });
    }
    Ok(())
}

fn a_rank_that_never_joins_times_out_by_name(suite: &Suite) -> Outcome {
    let builder = suite.setup(2).builder().timeout(suite.options.step_time() / 10);
    assert_error(builder.connect(UniqueId::loopback().unwrap(), 0, 2), ErrorKind::Timeout, &["rank 1"]);
    Ok(())
}

fn patient_calls_wait_for_a_rank_that_lives(suite: &Suite) -> Outcome {
    for setup in suite.linked_and_networked(2) {
        let setup = Setup { timeout: suite.options.step_time() / 10, ..setup };
        let mut world = World::new(setup.builder().patient(true).connect_all(2).unwrap(), None, false);
        let be_late = |player: &Player| std::thread::sleep(setup.timeout * 3 / 2 * player.index as u32);
        world.each(|player| {
            be_late(player);
            barrier(player).unwrap();
        });
        world.each(|player| {
            be_late(player);
            player.split(Some(0), 0).unwrap()
        });
        world.players.truncate(1);
        assert_error(barrier(&world.players[0]), ErrorKind::PeerLost, &["rank 1"]);
    }
    Ok(())
}

fn a_meeting_of_all_ranks_ends_when_either_rank_leaves(suite: &Suite) -> Outcome {
    let meetings: [fn(&Communicator) -> Result<()>; 2] =
        [|rank| rank.split(Some(0), 0).map(drop), |rank| rank.window::<u32>(1).map(drop)];
    for meeting in meetings {
        for (leaver, kind, words) in [(0, ErrorKind::Aborted, "aborted"), (1, ErrorKind::PeerLost, "rank 1")]
        {
            let ranks = endless(suite.setup(2)).builder().connect_all(2).unwrap();
            std::thread::scope(|scope| {
                let waiting = scope.spawn(|| meeting(&ranks[0]));
                std::thread::sleep(Duration::from_millis(100));
                ranks[leaver].leave();
                assert_error(waiting.join().unwrap(), kind, &[words]);
            });
        }
    }
    Ok(())
}

fn a_patient_rank_waits_for_one_to_join_and_can_leave_a_split(suite: &Suite) -> Outcome {
    let setup = Setup { timeout: suite.options.step_time() / 10, ..suite.setup(2) };
    let ranks = meet(2, |id, rank| {
        std::thread::sleep((setup.timeout + Duration::from_secs(3)) * rank as u32);
        setup.builder().patient(true).connect(id, rank as u32, 2).unwrap()
    });
    std::thread::scope(|scope| {
        let splitting = scope.spawn(|| ranks[0].split(Some(0), 0));
        std::thread::sleep(Duration::from_millis(100));
        ranks[0].leave();
        assert_error(splitting.join().unwrap(), ErrorKind::Aborted, &[]);
    });
    Ok(())
}

fn patient_calls_give_up_on_a_rank_that_does_not_answer(suite: &Suite) -> Outcome {
    suite.in_processes(2, || {
        let communicator = brief(suite.setup(2)).builder().patient(true).connect_from_env().unwrap();
        let world = World::new(vec![communicator], None, false);
        // Rank 1 may be stopped before it has ended the broadcast of its process, so that has its own communicator.
        let bystander = another(&world);
        let (player, peer) = (&world.players[0], peer_process(&bystander));
        if player.number() == 1 {
            return assert!(eventually(suite, || player.status().is_err()));
        }
        kill_process(peer, Signal::STOP).unwrap();
        let outcome = barrier(player);
        kill_process(peer, Signal::CONT).unwrap();
        assert_error(outcome, ErrorKind::Timeout, &["barrier", "rank 1", "does not answer"]);
    })
}

fn a_patient_receive_outlasts_the_timeout(suite: &Suite) -> Outcome {
    for setup in suite.linked_and_networked(2) {
        let setup = brief(setup);
        let world = setup.connect();
        let buffers = world.buffers::<u32>(1);
        world.each(|player| {
            let (buffer, mut found) = (&mut *buffers.of(player), [0]);
            if player.index == 0 {
                std::thread::sleep(setup.timeout * 5 / 4);
                buffer.write(0, &[6]).unwrap();
                player.call(Operation::send(Buffers::input(buffer), 1)).unwrap();
            } else {
                player.call(Operation::receive_patiently(Buffers::output(buffer), 0)).unwrap();
            }
            buffer.read(0, &mut found).unwrap();
            assert_eq!(found, [6]);
        });
    }
    Ok(())
}

fn a_rank_that_drops_its_communicator_is_named(suite: &Suite) -> Outcome {
    for (setup, receives) in
        suite.linked_and_networked(3).iter().flat_map(|setup| [(setup, false), (setup, true)])
    {
        let mut world = endless(setup.clone()).connect();
        let buffers = world.buffers::<u8>(1);
        drop(world.players.pop());
        for Player { communicator, .. } in &world.players {
            assert!(eventually(suite, || communicator.peer_status(2).is_err()));
            assert_error(communicator.peer_status(2), ErrorKind::PeerLost, &["rank 2", "dropped"]);
            assert_error(communicator.peer_status(3), ErrorKind::InvalidArgument, &["no rank 3"]);
            assert_eq!((communicator.peer_status(1), communicator.status()), (Ok(()), Ok(())));
        }
        world.each(|player| {
            let buffer = &mut *buffers.of(player);
            let operation = if receives {
                Operation::receive_patiently(Buffers::output(buffer), 2)
            } else {
                Operation::barrier()
            };
            let error = assert_error(player.call(operation), ErrorKind::PeerLost, &["rank 2", "dropped"]);
            assert_eq!(error.peer(), Some(Rank(2)));
        });
    }
    Ok(())
}

fn a_rank_may_leave_as_soon_as_its_last_call_has_ended(suite: &Suite) -> Outcome {
    for setup in suite.linked_and_networked(3) {
        let mut world = setup.connect();
        let mut draw = world.draw(suite);
        let cases = [draw.message(2, 0, 1), draw.message(0, 1, 100_000)];
        let stages = world.stages(&cases);
        let leaver = world.players.pop().unwrap();
        stages[2].load(&cases).verify(&leaver);
        drop(leaver);
        // The peers get time to hear that rank 2 has gone, before they receive what it sent.
        std::thread::sleep(Duration::from_millis(100));
        world.each(|player| stages[player.index].load(&cases).verify(player));
    }
    Ok(())
}

fn an_abort_from_another_thread_ends_every_rank(suite: &Suite) -> Outcome {
    for setup in suite.linked_and_networked(3) {
        let world = endless(setup).connect();
        world.each(|player| {
            if player.index == 2 {
                std::thread::sleep(Duration::from_millis(100));
                world.players[1].abort();
                world.players[1].abort();
                assert!(eventually(suite, || player.status().is_err()), "the idle rank was not told");
            }
            assert_error(barrier(player), ErrorKind::Aborted, &["rank 1", "aborted"]);
        });
        world.each(|player| {
            assert_error(barrier(player), ErrorKind::Aborted, &["rank 1"]);
            assert_error(player.split(Some(0), 0), ErrorKind::Aborted, &["rank 1"]);
            assert_error(player.window::<u8>(1), ErrorKind::Aborted, &["rank 1"]);
        });
    }
    Ok(())
}

fn a_failure_in_any_step_of_set_up_is_an_error_on_every_rank(suite: &Suite) -> Outcome {
    let mut setup = endless(suite.setup(0).in_domains(&[0, 1, 1]));
    // A failure while trying multicast is no error: the ranks go without.
    setup.disabled |= weftline::Features::NVLS;
    let with = |tally: &Arc<Tally>| Setup { tally: Some(tally.clone()), ..setup.clone() };
    let healthy = Arc::new(Tally::default());
    with(&healthy).connect();
    assert!(healthy.requests() >= 3);
    for request in 0..healthy.requests() {
        for outcome in with(&Arc::new(Tally::refusing(request))).connect_observed() {
            assert_error(outcome, ErrorKind::Exhausted, &[Tally::REFUSAL, "rank 2"]);
        }
    }
    Ok(())
}

fn communicators_and_their_memory_drop_in_any_order(suite: &Suite) -> Outcome {
    let mut rng = suite.rng(());
    for round in 0..suite.cases(4) {
        let world = if round < 2 { suite.setup(3) } else { suite.setup(0).in_domains(&[0, 0, 1]) }.connect();
        let cases = world.draw(suite).several(&Form::ALL, Form::ALL.len(), KIB..=MIB);
        let (stages, buffers) =
            (world.stages(&cases), world.each(|player| player.allocate::<u8>(MIB).unwrap()));
        let mut survivor = world.players[0].allocate::<u64>(1).unwrap();
        world.each(|player| stages[player.index].load(&cases).verify(player));
        if round % 2 == 0 {
            world.players[1].abort();
        }
        fn boxed(values: Vec<impl Send + 'static>) -> impl Iterator<Item = Box<dyn Send>> {
            values.into_iter().map(|value| Box::new(value) as Box<dyn Send>)
        }
        let mut resources: Vec<_> = boxed(world.players).chain(boxed(stages)).chain(boxed(buffers)).collect();
        rng.shuffle(&mut resources);
        for (resource, value) in resources.into_iter().zip(1..) {
            let mut found = [0];
            drop(resource);
            survivor.write(0, &[value]).and_then(|()| survivor.read(0, &mut found)).unwrap();
            assert_eq!(found, [value]);
        }
    }
    Ok(())
}

fn a_killed_rank_is_named(suite: &Suite) -> Outcome {
    let ends = suite.ends_of_processes(3, || {
        let worlds: Vec<_> =
            suite.linked_and_networked(3).into_iter().map(|setup| endless(setup).connect()).collect();
        let players = || worlds.iter().map(|world| &world.players[0]);
        let side = Builder::new().backend("host").connect_from_env().unwrap();
        players().for_each(|player| barrier(player).unwrap());
        let_others_pass(&side, 1);
        if worlds[0].players[0].number() == 1 {
            // The others are most likely in their next call by then, and the outcome is the same if not.
            std::thread::sleep(Duration::from_millis(300));
            rustix::process::kill_process(rustix::process::getpid(), Signal::KILL).unwrap();
        }
        for player in players() {
            let error = assert_error(barrier(player), ErrorKind::PeerLost, &["rank 1"]);
            assert_eq!(error.peer(), Some(Rank(1)));
        }
    });
    if let Some(ends) = ends {
        let statuses: Vec<_> = ends.iter().map(|end| (end.status.code(), end.status.signal())).collect();
        let (well, killed) = ((Some(0), None), (None, Some(Signal::KILL.as_raw())));
        assert_eq!(statuses, [well, killed, well], "{}", Suite::describe(&ends));
    }
    Ok(())
}

fn exit_is_clean_with_registrations_alive(suite: &Suite) -> Outcome {
    suite.in_processes(3, || {
        let world = suite.setup(3).connect();
        let cases = world.draw(suite).several(&Form::ALL, 4, KIB..=MIB);
        let (player, stages, _buffers) = (&world.players[0], world.stages(&cases), world.buffers::<u8>(MIB));
        stages[0].load(&cases).verify(player);
        // No rank gets past this before all have verified, so it may fail because of what follows.
        let _ = barrier(player);
        match player.number() {
            0 => player.abort(),
            1 => drop(world),
            _ => {}
        }
        std::process::exit(0)
    })
}
