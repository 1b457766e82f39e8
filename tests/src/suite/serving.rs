//! What a job that runs for months needs: timeouts that fit each call, growth, agreed shrinks, and a view of itself.

use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use rustix::process::{Pid, Signal, getpid, kill_process};
use weftline::{Buffers, Builder, ErrorKind, Operation, Operator, Rank, RankState, UniqueId};

use super::failures::{barrier, brief, endless, let_others_pass};
use super::recovery::verify_descendants;
use super::{KIB, assert_error, eventually};
use crate::harness::{Outcome, Suite, reserve_port, tests};
use crate::model::Form;
use crate::world::{World, side_by_side};

tests! {
    Threads: [
        an_operation_with_a_short_timeout_of_its_own_fails_by_name,
        a_hanging_job_shows_who_waits_for_whom,
        ranks_that_blame_each_other_agree_on_the_survivors,
        a_rank_that_was_left_out_forms_no_second_job,
        a_job_grows_by_an_id,
        a_replacement_takes_its_place_at_the_root_address,
    ],
    TimedThreads: [
        an_operation_may_outlast_the_communicators_timeout,
        the_counters_name_a_rank_that_is_late_to_each_call,
        calls_work_after_the_network_has_gone_idle,
    ],
    Processes: [status_shows_a_rank_that_was_killed_and_not_one_that_has_exited],
    TimedProcesses: [a_suspension_does_not_count_towards_a_deadline],
}

fn an_operation_with_a_short_timeout_of_its_own_fails_by_name(suite: &Suite) -> Outcome {
    for setup in suite.linked_and_networked(2) {
        let world = endless(setup).connect();
        let (player, buffers) = (&world.players[0], world.buffers::<u8>(9));
        let buffer = &mut *buffers.of(player);
        let receive = Operation::receive(Buffers::output(buffer), 1).timeout(Duration::from_millis(300));
        let words = [": receive(count 9, u8", "waited 300ms for rank 1", "the operation's timeout"];
        assert_eq!(assert_error(player.call(receive), ErrorKind::Timeout, &words).peer(), Some(Rank(1)));
    }
    Ok(())
}

fn an_operation_may_outlast_the_communicators_timeout(suite: &Suite) -> Outcome {
    for setup in suite.linked_and_networked(3) {
        let setup = brief(setup);
        let world = setup.connect();
        let buffers = world.buffers::<u32>(1);
        world.each(|player| {
            let (buffer, mut found) = (&mut *buffers.of(player), [0]);
            buffer.write(0, &[player.index as u32 + 5]).unwrap();
            // The second call is like the first in all but its timeout.
            player.call(Operation::broadcast(Buffers::in_place(buffer), 0)).unwrap();
            if player.index == 0 {
                std::thread::sleep(setup.timeout + Duration::from_millis(1500));
            }
            let timeout = (player.index == 1).then_some(setup.timeout * 100);
            player.call(Operation::broadcast(Buffers::in_place(buffer), 0).timeout(timeout)).unwrap();
            buffer.read(0, &mut found).unwrap();
            assert_eq!(found, [5]);
        });
    }
    Ok(())
}

fn calls_work_after_the_network_has_gone_idle(suite: &Suite) -> Outcome {
    let world = suite.setup(2).net_only().connect();
    for _ in 0..2 {
        std::thread::sleep(Duration::from_millis(1300));
        world.verify(&world.draw(suite).several(&Form::ALL, 4, KIB..=512 * KIB));
    }
    Ok(())
}

fn the_counters_name_a_rank_that_is_late_to_each_call(suite: &Suite) -> Outcome {
    const CALLS: u64 = 30;
    for setup in suite.linked_and_networked(3) {
        let world = setup.connect();
        let buffers = world.buffers::<f32>(256);
        world.each(|player| {
            for _ in 0..CALLS {
                std::thread::sleep(Duration::from_millis(if player.index == 1 { 30 } else { 0 }));
                player
                    .call(Operation::all_reduce(Buffers::in_place(&mut *buffers.of(player)), Operator::Max))
                    .unwrap();
            }
        });
        let status = world.players[2].job_status().unwrap();
        assert_eq!(status.straggler, Some(Rank(1)), "{status:#?}");
        for rank in &status.ranks {
            assert_eq!((rank.calls, rank.bytes), (CALLS, CALLS * 1024));
            assert_eq!(rank.last_call.as_deref(), Some("#1 to #30 all_reduce(count 256, f32, max)"));
        }
    }
    Ok(())
}

fn a_hanging_job_shows_who_waits_for_whom(suite: &Suite) -> Outcome {
    for setup in suite.linked_and_networked(2) {
        let world = endless(setup).connect();
        world.each(|player| {
            let is_shown = || {
                let ranks = player.job_status().unwrap().ranks;
                (ranks[0].state, &ranks[0].waiting_for[..], ranks[1].state)
                    == (RankState::Waiting, &[Rank(1)], RankState::Running)
            };
            assert!(player.index == 0 || eventually(suite, is_shown));
            barrier(player).unwrap();
        });
    }
    Ok(())
}

fn ranks_that_blame_each_other_agree_on_the_survivors(suite: &Suite) -> Outcome {
    // Each list has whom each rank blames, and those that stay.
    for (blamed, survivors) in [([2, 0, 1, 3], &[0, 1, 2, 3][..]), ([1, 0, 0, 0], &[1, 2, 3])] {
        let world = endless(suite.setup(4)).connect();
        world.players[3].abort();
        let shrunk = world.each(|player| {
            assert!(eventually(suite, || player.status().is_err()));
            let outcome = player.shrink([Rank(blamed[player.index])]);
            match survivors.contains(&(player.index as u32)) {
                true => Some(outcome.unwrap()),
                false => Some(assert_error(outcome, ErrorKind::Aborted, &["without this one"])).and(None),
            }
        });
        verify_descendants(suite, shrunk.into_iter().flatten().collect(), survivors);
    }
    Ok(())
}

fn a_rank_that_was_left_out_forms_no_second_job(suite: &Suite) -> Outcome {
    for size in [2, 3] {
        let mut world = endless(suite.setup(size)).connect();
        world.players[1].abort();
        let _shrunk = world.each(|player| {
            assert!(eventually(suite, || player.status().is_err()));
            (player.index > 0).then(|| player.shrink([Rank(0)]).unwrap())
        });
        let others = (1..size as u32).map(Rank);
        assert_error(world.players[0].shrink(others), ErrorKind::Aborted, &["without this one"]);
        // Ranks that have dropped the old communicator for a new one do not count as dead.
        world.players.truncate(1);
        assert_error(world.players[0].shrink([]), ErrorKind::Aborted, &["without this one"]);
    }
    Ok(())
}

fn a_job_grows_by_an_id(suite: &Suite) -> Outcome {
    for setup in suite.linked_and_networked(2) {
        let (world, id) = (setup.connect(), UniqueId::loopback().unwrap());
        world.each(|player| {
            assert_error(
                player.grow_by_id(id, 1, 3),
                ErrorKind::InvalidArgument,
                &["rank 1 cannot be rank 1 of 3"],
            )
        });
        assert_error(world.players[0].grow(Duration::ZERO), ErrorKind::Unsupported, &["grow_by_id"]);
        let larger = side_by_side(3, |rank| match rank {
            1 => setup.builder().connect(id, 1, 3).unwrap(),
            _ => world.players[rank / 2].grow_by_id(id, rank as u32, 3).unwrap(),
        });
        assert!(larger.iter().all(|each| each.admitted() == [Rank(1)] && each.parent_ranks().is_none()));
        let larger = World::new(larger, None, false);
        larger.verify(&larger.draw(suite).several(&Form::ALL, Form::ALL.len(), KIB..=64 * KIB));
        world.each(|player| barrier(player).unwrap());
    }
    Ok(())
}

fn a_replacement_takes_its_place_at_the_root_address(suite: &Suite) -> Outcome {
    let (_reservation, root) = reserve_port().unwrap();
    let builder =
        endless(suite.setup(3)).builder().root(root.to_string()).token(fastrand::u64(..).to_string());
    let mut job = side_by_side(3, |rank| builder.connect_at_root(rank as u32, 3).unwrap());
    // First rank 0 is replaced, which had started the root. Then the job gets a rank that it has never had.
    job.remove(0);
    let mut job = side_by_side(2, |rank| job[rank].shrink([]).unwrap());
    assert!(side_by_side(2, |rank| job[rank].grow(Duration::ZERO).unwrap()).iter().all(Option::is_none));
    for (newcomer, size) in [(0, 3), (3, 4)] {
        job = side_by_side(size, |rank| {
            if rank == newcomer {
                return builder.connect_at_root(rank as u32, size).unwrap();
            }
            let veteran = &job[rank - usize::from(rank > newcomer)];
            assert!(veteran.rank() != Rank(0) || eventually(suite, || veteran.newcomers() == 1));
            veteran.grow(Duration::ZERO).unwrap().unwrap()
        });
        for (communicator, rank) in job.iter().zip((0..).map(Rank)) {
            assert_eq!((communicator.rank(), communicator.admitted()), (rank, vec![Rank(newcomer as u32)]));
            assert_eq!(communicator.original_ranks(), Vec::from_iter(communicator.topology().ranks()));
        }
    }
    let world = World::new(job, None, false);
    world.verify(&world.draw(suite).several(&Form::ALL, Form::ALL.len(), KIB..=64 * KIB));
    Ok(())
}

fn status_shows_a_rank_that_was_killed_and_not_one_that_has_exited(suite: &Suite) -> Outcome {
    let ends = suite.ends_of_processes(3, || {
        let side = Builder::new().backend("host").connect_from_env().unwrap();
        let world = endless(suite.setup(3)).connect();
        let player = &world.players[0];
        let_others_pass(&side, 1);
        match player.number() {
            1 => std::process::exit(0),
            2 => {
                side.receive(&mut [0_u8], 0).map(|()| kill_process(getpid(), Signal::KILL).unwrap()).unwrap()
            }
            _ => {}
        }
        let state_of = |rank: usize| player.job_status().unwrap().ranks[rank].state;
        assert!(eventually(suite, || state_of(1) == RankState::Exited));
        std::thread::sleep(Duration::from_millis(100));
        player.status().unwrap();
        let _ = side.send(&[0_u8], 2);
        assert!(eventually(suite, || state_of(2) == RankState::Killed));
        player.work_status().unwrap();
        assert!(eventually(suite, || player.status().is_err()));
        assert_eq!(
            assert_error(player.status(), ErrorKind::PeerLost, &["rank 2 (host", "killed"]).peer(),
            Some(Rank(2))
        );
    });
    if let Some(ends) = ends {
        let statuses: Vec<_> = ends.iter().map(|end| end.status.signal().or(end.status.code())).collect();
        assert_eq!(statuses, [Some(0), Some(0), Some(9)], "{}", Suite::describe(&ends));
    }
    Ok(())
}

/// Rank 2 stands for the scheduler, and suspends the other two while rank 0 waits for rank 1.
fn a_suspension_does_not_count_towards_a_deadline(suite: &Suite) -> Outcome {
    suite.in_processes(3, || {
        let (side, mut pids) = (Builder::new().backend("host").connect_from_env().unwrap(), [0; 3]);
        side.all_gather(&[std::process::id() as i32], &mut pids).unwrap();
        let signal_both = |signal| {
            pids[..2].iter().for_each(|&pid| kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap())
        };
        for setup in suite.linked_and_networked(3) {
            let setup = brief(setup);
            let world = setup.connect();
            let (player, buffers) = (&world.players[0], world.buffers::<u8>(1));
            let buffer = &mut *buffers.of(player);
            side.barrier().unwrap();
            match player.number() {
                0 => player.call(Operation::receive(Buffers::output(buffer), 1)).unwrap(),
                1 => side
                    .receive(&mut [0_u8], 2)
                    .and_then(|()| player.call(Operation::send(Buffers::input(buffer), 0)))
                    .unwrap(),
                _ => {
                    std::thread::sleep(Duration::from_millis(100));
                    signal_both(Signal::STOP);
                    std::thread::sleep(setup.timeout + Duration::from_millis(1500));
                    signal_both(Signal::CONT);
                    std::thread::sleep(Duration::from_millis(200));
                    side.send(&[0_u8], 1).unwrap();
                }
            }
            side.barrier().unwrap();
        }
    })
}
