//! Finding out which rank is at fault, and going on without it.

use std::os::unix::process::ExitStatusExt;

use rustix::process::{Pid, Signal, getpid, kill_process};
use serde_json::Value;
use weftline::{Buffers, Builder, Communicator, ErrorKind, Operation, Operator, Rank, RankState};

use super::failures::{barrier, brief, endless, let_others_pass};
use super::{KIB, assert_error, eventually};
use crate::harness::{Outcome, Suite, tests};
use crate::model::Form;
use crate::world::{Setup, World};

tests! {
    Threads: [
        a_healthy_communicator_shrinks_and_stays_usable,
        ranks_that_exclude_different_ranks_are_told,
        a_failure_saves_each_ranks_last_calls,
        a_rank_that_leaves_fails_only_the_calls_that_need_it,
    ],
    TimedThreads: [a_timeout_names_the_rank_at_the_end_of_a_chain_of_waits],
    Processes: [survivors_shrink_twice_after_rank_0_is_killed],
    TimedProcesses: [
        a_warning_names_a_late_rank_and_the_call_goes_on,
        a_stopped_rank_0_is_named_and_left_behind,
        stopped_ranks_that_nobody_excludes_are_left_behind_too,
    ],
}

/// Checks that communicators have the ranks `parents` of an earlier one, and that all calls work on them.
pub(super) fn verify_descendants(suite: &Suite, communicators: Vec<Communicator>, parents: &[u32]) -> World {
    let parents: Vec<Rank> = parents.iter().copied().map(Rank).collect();
    communicators.iter().for_each(|each| assert_eq!(each.parent_ranks(), Some(&parents[..])));
    let world = World::new(communicators, None, false);
    world.verify(&world.draw(suite).several(&Form::ALL, Form::ALL.len(), KIB..=64 * KIB));
    world
}

fn a_timeout_names_the_rank_at_the_end_of_a_chain_of_waits(suite: &Suite) -> Outcome {
    for setup in suite.linked_and_networked(4) {
        let world = brief(setup).connect();
        let buffers = world.buffers::<u8>(5);
        world.each(|player| {
            barrier(player).unwrap();
            if player.index == 3 {
                return assert!(eventually(suite, || player.status().is_err()));
            }
            // Rank 0 is the first to give up, and the only one with a deadline.
            let (buffer, next) = (&mut *buffers.of(player), player.index as u32 + 1);
            let receive = if player.index == 0 { Operation::receive } else { Operation::receive_patiently };
            let words = ["on rank 0", "for rank 3 (host", "is late", "last call was #1 barrier"];
            let error =
                assert_error(player.call(receive(Buffers::output(buffer), next)), ErrorKind::Timeout, &words);
            assert_eq!(error.peer(), Some(Rank(3)));
        });
    }
    Ok(())
}

fn a_warning_names_a_late_rank_and_the_call_goes_on(suite: &Suite) -> Outcome {
    let ends = suite.ends_of_processes(2, || {
        for setup in suite.linked_and_networked(2) {
            let timeout = suite.options.step_time() * 2 / 5;
            let world = Setup { timeout, ..setup }.connect();
            let (player, buffers) = (&world.players[0], world.buffers::<f32>(7));
            if player.number() == 1 {
                std::thread::sleep(timeout * 3 / 5);
            }
            player
                .call(Operation::all_reduce(Buffers::in_place(&mut *buffers.of(player)), Operator::Max))
                .unwrap();
        }
    });
    if let Some(ends) = ends {
        let words = ["WARN", "all_reduce(count 7, f32, max", "for rank 1 (host", "is late"];
        let said = String::from_utf8_lossy(&ends[0].stderr);
        let warnings = said.lines().filter(|line| words.iter().all(|word| line.contains(word))).count();
        let is_right =
            ends.iter().all(|end| end.status.success()) && warnings == suite.linked_and_networked(2).len();
        assert!(is_right, "{}", Suite::describe(&ends));
    }
    Ok(())
}

fn a_stopped_rank_0_is_named_and_left_behind(suite: &Suite) -> Outcome {
    suite.in_processes(3, || {
        let side = Builder::new().backend("host").connect_from_env().unwrap();
        let mut first = [std::process::id() as i32];
        side.broadcast(&mut first, 0).unwrap();
        let setup = suite.setup(3);
        let world = Setup { timeout: suite.options.step_time() * 2 / 5, ..setup }.connect();
        let player = &world.players[0];
        let_others_pass(&side, 0);
        if player.number() == 0 {
            kill_process(getpid(), Signal::STOP).unwrap();
            // The others have gone on, which rank 0 must find in its status.
            return assert!(eventually(suite, || player.status().is_err()));
        }
        let _waker = Waker(Pid::from_raw(first[0]).unwrap(), &side);
        let error =
            assert_error(barrier(player), ErrorKind::Timeout, &["for rank 0 (host", "stopped or cut off"]);
        verify_descendants(suite, vec![player.shrink(error.peer()).unwrap()], &[1, 2]);
    })
}

fn stopped_ranks_that_nobody_excludes_are_left_behind_too(suite: &Suite) -> Outcome {
    suite.in_processes(5, || {
        let (side, mut pids) = (Builder::new().backend("host").connect_from_env().unwrap(), [0; 5]);
        side.all_gather(&[std::process::id() as i32], &mut pids).unwrap();
        let builder = endless(suite.setup(5)).builder().silence(suite.options.step_time() / 5);
        let communicator = builder.connect_from_env().unwrap();
        let_others_pass(&side, 2);
        if communicator.rank().0 < 2 {
            side.run(Operation::receive_patiently(Buffers::output(&mut [0_u8]), 2)).unwrap();
            // Two of five are no majority, and the others have gone on.
            assert!(eventually(suite, || communicator.status().is_err()));
            return drop(assert_error(communicator.shrink([]), ErrorKind::Aborted, &["without this one"]));
        }
        let signal_both = |signal| {
            pids[..2].iter().for_each(|&pid| kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap())
        };
        if communicator.rank().0 == 2 {
            signal_both(Signal::STOP);
            (3..5).try_for_each(|other| side.send(&[0_u8], other)).unwrap();
        } else {
            side.receive(&mut [0_u8], 2).unwrap();
        }
        communicator.abort();
        let shrunk = communicator.shrink([]);
        if communicator.rank().0 == 2 {
            signal_both(Signal::CONT);
            (0..2).try_for_each(|other| side.send(&[0_u8], other)).unwrap();
        }
        verify_descendants(suite, vec![shrunk.unwrap()], &[2, 3, 4]);
        // Ranks whose processes have ended would count as dead.
        assert!(eventually(suite, || side.job_status().unwrap().ranks[..2]
            .iter()
            .all(|rank| rank.state == RankState::Left)));
    })
}

/// Lets a stopped rank go on however the test ends, once both other ranks have come this far.
struct Waker<'a>(Pid, &'a Communicator);

impl Drop for Waker<'_> {
    fn drop(&mut self) {
        let other = 3 - self.1.rank().0;
        let _ = self.1.send(&[0_u8], other).and_then(|()| self.1.receive(&mut [0_u8], other));
        let _ = kill_process(self.0, Signal::CONT);
    }
}

fn survivors_shrink_twice_after_rank_0_is_killed(suite: &Suite) -> Outcome {
    let ends = suite.ends_of_processes(4, || {
        let mut world = endless(suite.setup(4)).connect();
        for survivors in [&[1, 2, 3][..], &[1, 2]] {
            let player = &world.players[0];
            if player.number() == 0 {
                // Rank 0 dies only once the others are past their checks.
                for peer in 1..player.size() as u32 {
                    player.receive(&mut player.allocate::<u8>(1).unwrap(), peer).unwrap();
                }
                kill_process(getpid(), Signal::KILL).unwrap();
            }
            // Another survivor may already have failed the communicator.
            let _ = player.allocate::<u8>(1).and_then(|byte| player.send(&byte, 0));
            assert_error(barrier(player), ErrorKind::PeerLost, &["rank 0 (host", "pid"]);
            world = verify_descendants(suite, vec![player.shrink([]).unwrap()], survivors);
        }
    });
    if let Some(ends) = ends {
        let statuses: Vec<_> = ends.iter().map(|end| end.status.signal().or(end.status.code())).collect();
        assert_eq!(statuses, [Some(9), Some(9), Some(0), Some(0)], "{}", Suite::describe(&ends));
    }
    Ok(())
}

fn a_healthy_communicator_shrinks_and_stays_usable(suite: &Suite) -> Outcome {
    for setup in suite.linked_and_networked(4) {
        let world = setup.connect();
        assert_error(world.players[1].shrink([Rank(1)]), ErrorKind::InvalidArgument, &["excluded"]);
        assert_error(world.players[1].shrink([Rank(4)]), ErrorKind::InvalidArgument, &["rank 4", "range"]);
        let shrunk = world.each(|player| (player.index != 1).then(|| player.shrink([Rank(1)]).unwrap()));
        verify_descendants(suite, shrunk.into_iter().flatten().collect(), &[0, 2, 3]);
        world.each(|player| barrier(player).unwrap());
    }
    Ok(())
}

fn ranks_that_exclude_different_ranks_are_told(suite: &Suite) -> Outcome {
    let world = suite.setup(3).connect();
    world.each(|player| {
        if player.index < 2 {
            let outcome = player.shrink((player.index == 1).then_some(Rank(2)));
            assert_error(outcome, ErrorKind::Mismatch, &["whether rank 2 is excluded"]);
        }
    });
    verify_descendants(suite, world.each(|player| player.shrink([]).unwrap()), &[0, 1, 2]);
    Ok(())
}

fn a_rank_that_leaves_fails_only_the_calls_that_need_it(suite: &Suite) -> Outcome {
    for setup in suite.linked_and_networked(3) {
        let world = endless(setup).connect();
        let cases = [world.draw(suite).message(0, 1, 1000)];
        let stages = world.stages(&cases);
        world.players[2].leave();
        assert_error(barrier(&world.players[2]), ErrorKind::Aborted, &[]);
        std::thread::sleep(std::time::Duration::from_millis(100));
        world.each(|player| (player.index < 2).then(|| stages[player.index].load(&cases).verify(player)));
        assert_error(barrier(&world.players[0]), ErrorKind::PeerLost, &["rank 2"]);
        let first = world.players.into_iter().next().unwrap();
        assert_error(first.communicator.close(), ErrorKind::PeerLost, &["rank 2"]);
    }
    Ok(())
}

fn a_failure_saves_each_ranks_last_calls(suite: &Suite) -> Outcome {
    let folder = tempfile::tempdir().unwrap();
    let communicators =
        suite.setup(2).builder().trace_folder(folder.path().join("new")).connect_all(2).unwrap();
    let world = World::new(communicators, None, false);
    let buffers = world.buffers::<i32>(3);
    world.each(|player| {
        let buffer = &mut *buffers.of(player);
        for _ in 0..150 {
            player.call(Operation::broadcast(Buffers::in_place(buffer), 1)).unwrap();
            barrier(player).unwrap();
        }
        let mut all_reduce =
            |operator| player.call(Operation::all_reduce(Buffers::in_place(buffer), operator));
        (0..5).for_each(|_| all_reduce(Operator::Sum).unwrap());
        assert_error(all_reduce([Operator::Min, Operator::Max][player.index]), ErrorKind::Mismatch, &[]);
    });
    let report = world.players[0].report();
    assert_eq!((report.calls.len(), report.calls[255].number), (256, 306));
    let lines =
        ["but rank", "#299 broadcast(count 3, i32, root 1)", "#301 to #305 all_reduce(count 3, i32, sum)"];
    assert!(lines.iter().all(|line| report.to_string().contains(line)), "{report}");

    let files: Vec<_> =
        folder.path().join("new").read_dir().unwrap().map(|file| file.unwrap().path()).collect();
    assert_eq!(files.len(), 2);
    for file in files {
        let trace: Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
        let [.., run, last, failure] = &trace["traceEvents"].as_array().unwrap()[..] else {
            panic!("{trace}")
        };
        assert_eq!((&run["args"]["times"], &last["args"]["number"]), (&5.into(), &306.into()));
        assert!(run["ts"].as_f64() <= last["ts"].as_f64() && failure["ph"] == "i", "{trace}");
    }
    Ok(())
}
