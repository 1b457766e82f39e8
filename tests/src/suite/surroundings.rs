//! What the rest of the process may do around a communicator: fork, run short, or be busy on the device.

use std::fs::File;
use std::sync::Barrier;
use std::time::Duration;

use rustix::process::{
    Pid, Resource, Rlimit, Signal, WaitOptions, getrlimit, kill_process, setrlimit, waitpid,
};
use weftline::{Builder, ErrorKind, Operation, Operator};

use super::failures::{barrier, endless};
use super::{KIB, MIB, assert_error, eventually};
use crate::harness::{Outcome, Skip, Suite, tests};
use crate::model::Form;
use crate::world::World;

tests! {
    Threads: [
        two_threads_on_one_communicator_are_ordered_or_refused,
        aborting_and_freeing_wait_for_no_other_communicator,
    ],
    Processes: [
        a_forked_child_may_exit_or_linger,
        the_first_calls_of_a_process_load_nothing_while_a_peer_spins,
        running_out_of_descriptors_at_any_point_is_an_error_on_every_rank,
        a_container_may_forbid_reaching_into_other_processes,
        a_thousand_communicators_leave_the_process_as_it_was,
    ],
}

fn need_host(suite: &Suite, why: &str) -> Outcome {
    if suite.backend.name() == "host" && suite.options.net == "tcp" { Ok(()) } else { Err(Skip(why.into())) }
}

fn exercise(suite: &Suite, world: &World) {
    world.verify(&world.draw(suite).several(&Form::ALL, Form::ALL.len(), KIB..=MIB));
}

fn two_threads_on_one_communicator_are_ordered_or_refused(suite: &Suite) -> Outcome {
    let world = suite.setup(2).connect();
    let ([first, second], start) = ([0, 1].map(|rank| &world.players[rank]), Barrier::new(2));
    let call = || (start.wait(), barrier(first)).1;
    let outcomes = std::thread::scope(|scope| {
        let threads = [scope.spawn(call), scope.spawn(call)];
        // Rank 1 answers each call that rank 0 has accepted.
        let issued = || first.report().calls.iter().map(|call| call.times).sum::<u64>();
        let is_refused = || threads.iter().any(|thread| thread.is_finished());
        assert!(eventually(suite, || issued() == 2 || (issued() == 1 && is_refused())));
        (0..issued()).for_each(|_| barrier(second).unwrap());
        threads.map(|thread| thread.join().unwrap())
    });
    assert!(outcomes.iter().any(Result::is_ok));
    for refused in outcomes.into_iter().filter(Result::is_err) {
        assert_error(refused, ErrorKind::Busy, &["another thread"]);
    }
    exercise(suite, &world);
    Ok(())
}

fn aborting_and_freeing_wait_for_no_other_communicator(suite: &Suite) -> Outcome {
    let (busy, doomed) = (suite.setup(2).with_workers(2).connect(), suite.setup(2).connect());
    let memory = (doomed.buffers::<u8>(MIB), doomed.each(|player| player.window::<u8>(MIB).unwrap()));
    std::thread::scope(|scope| {
        let spinning = scope.spawn(|| barrier(&busy.players[0]));
        assert!(eventually(suite, || !busy.players[0].report().calls.is_empty()));
        doomed.players[0].abort();
        drop((doomed, memory));
        barrier(&busy.players[1]).and(spinning.join().unwrap()).unwrap();
    });
    Ok(())
}

fn the_first_calls_of_a_process_load_nothing_while_a_peer_spins(suite: &Suite) -> Outcome {
    suite.in_processes(1, || {
        let world = World::new(suite.setup(2).builder().connect_all(2).unwrap(), None, false);
        let mut draw = world.draw(suite);
        let cases = [draw.any(Form::AllReduce, 8..=8), draw.any(Form::AllReduce, MIB..=MIB)];
        let stages = world.stages(&cases);
        for case in cases.chunks(1) {
            world.each(|player| {
                let batch = stages[player.index].load(case);
                std::thread::sleep(Duration::from_millis(100) * player.index as u32);
                batch.verify(player);
            });
        }
    })
}

/// Runs `child` in a copy of this process, which then exits as programs do.
fn fork(child: impl FnOnce()) -> Pid {
    // SAFETY: the C library keeps its allocator usable in the child, and the rest is what is being tested.
    let pid = unsafe { libc::fork() };
    Pid::from_raw(pid).unwrap_or_else(|| {
        child();
        std::process::exit(0)
    })
}

fn a_forked_child_may_exit_or_linger(suite: &Suite) -> Outcome {
    if suite.options.net != "tcp" {
        return Err(Skip("other network providers have their own rules for forking".into()));
    }
    suite.in_processes(2, || {
        let mut world = Some(endless(suite.setup(2)).connect());
        let mut buffer = world.as_ref().map(|world| world.buffers::<u8>(MIB));
        let child = fork(|| drop((buffer.take(), world.take())));
        assert_eq!(waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status(), Some(0));
        let world = world.unwrap();
        exercise(suite, &world);

        // Rank 1 goes without a word, while its child holds all of its sockets open.
        let side = Builder::new().backend("host").connect_from_env().unwrap();
        let mut lingering = [0];
        if side.rank().0 == 1 {
            lingering[0] = fork(|| std::thread::sleep(suite.options.step_time() * 24)).as_raw_nonzero().get();
            side.send(&lingering, 0).unwrap();
            std::process::exit(0);
        }
        side.receive(&mut lingering, 1).unwrap();
        let outcome = barrier(&world.players[0]);
        kill_process(Pid::from_raw(lingering[0]).unwrap(), Signal::KILL).unwrap();
        assert_error(outcome, ErrorKind::PeerLost, &["rank 1", "exited"]);
    })
}

fn running_out_of_descriptors_at_any_point_is_an_error_on_every_rank(suite: &Suite) -> Outcome {
    need_host(suite, "vendors' libraries do not all survive it")?;
    suite.in_processes(2, || {
        let (side, builder) =
            (Builder::new().backend("host").connect_from_env().unwrap(), suite.setup(2).builder());
        setrlimit(Resource::Nofile, Rlimit { current: Some(256), ..getrlimit(Resource::Nofile) }).unwrap();
        // The connections of the first set-up close by themselves, which would free descriptors unseen.
        std::thread::sleep(Duration::from_millis(300));
        // With no descriptor to spare, a rank cannot even say so, and is named at the deadline.
        for spare in 1.. {
            let open = || File::open("/dev/null").ok().filter(|_| side.rank().0 == 1);
            let mut ballast: Vec<File> = std::iter::from_fn(open).collect();
            ballast.truncate(ballast.len().saturating_sub(spare));
            let outcome = builder.connect_from_env();
            drop(ballast);
            let mut failures = [u8::from(outcome.is_err())];
            side.all_reduce_in_place(&mut failures, Operator::Sum).unwrap();
            if failures == [0] {
                return assert!(spare > 1, "no attempt has run out");
            }
            let error = outcome.expect_err("an error, as on the other rank").to_string();
            let knows_why = side.rank().0 == 0 || error.to_lowercase().contains("too many open files");
            assert!(error.contains("rank 1") && knows_why, "with {spare} to spare: {error}");
        }
    })
}

/// Makes these system calls fail in this thread and in those that it starts.
fn forbid(calls: &[libc::c_long]) {
    let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let refuse = |&call| {
        let refusal = libc::SECCOMP_RET_ERRNO | libc::EPERM as u32;
        [step(libc::BPF_JMP | libc::BPF_JEQ, call as u32, 1), step(libc::BPF_RET, refusal, 0)]
    };
    let mut steps = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    steps.extend(calls.iter().flat_map(refuse).chain([step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0)]));
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the program is whole, and the kernel copies it.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) }, 0);
}

fn a_container_may_forbid_reaching_into_other_processes(suite: &Suite) -> Outcome {
    suite.in_processes(2, || {
        use libc::{
            SYS_pidfd_getfd, SYS_pidfd_open, SYS_process_vm_readv, SYS_process_vm_writev, SYS_ptrace,
        };
        forbid(&[SYS_pidfd_getfd, SYS_pidfd_open, SYS_process_vm_readv, SYS_process_vm_writev, SYS_ptrace]);
        assert!(
            rustix::process::pidfd_open(rustix::process::getpid(), rustix::process::PidfdFlags::empty())
                .is_err()
        );
        let world = suite.setup(2).connect();
        assert_eq!(world.players[0].network().is_some(), suite.options.net_only);
        exercise(suite, &world);
    })
}

fn a_thousand_communicators_leave_the_process_as_it_was(suite: &Suite) -> Outcome {
    let cycles =
        suite.cases(if suite.backend.name() == "host" && suite.options.net == "tcp" { 1000 } else { 20 });
    // glibc would keep a heap and a stack for each thread of the most that ever ran at once, which depends on timing.
    let prepare = |_, command: &mut std::process::Command| {
        command.env("GLIBC_TUNABLES", "glibc.malloc.arena_max=1:glibc.pthread.stack_cache_size=0");
    };
    suite.in_prepared_processes(2, prepare, || {
        let cycle = |_| {
            let world = suite.setup(2).connect();
            let _window = world.players[0].window::<u8>(KIB).unwrap();
            world.players[0].call(Operation::barrier()).unwrap();
        };
        let held = || {
            // The C library keeps freed memory, and libfabric frees tens of megabytes with each endpoint.
            #[cfg(target_env = "gnu")]
            // SAFETY: the function has no preconditions.
            unsafe {
                libc::malloc_trim(0);
            }
            let count = |folder| std::fs::read_dir(folder).unwrap().count();
            let read = |file| std::fs::read_to_string(file).unwrap();
            let pages: usize = read("/proc/self/statm").split(' ').nth(1).unwrap().parse().unwrap();
            let resident = pages * rustix::param::page_size();
            [
                count("/proc/self/fd"),
                count("/proc/self/task"),
                read("/proc/self/maps").lines().count(),
                resident,
            ]
        };
        (0..5).for_each(cycle);
        // A C library that ignores those settings keeps a few stacks and heaps for threads that are yet to come.
        let (before, slack) = (held(), [0, 0, 16, 4 * MIB]);
        (0..cycles).for_each(cycle);
        let is_flat = || (0..4).all(|figure| held()[figure] <= before[figure] + slack[figure]);
        assert!(
            eventually(suite, is_flat),
            "descriptors, threads, mappings and bytes went from {before:?} to {:?}",
            held()
        );
    })
}
