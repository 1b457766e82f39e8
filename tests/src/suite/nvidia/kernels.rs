//! Which code runs a call. An edit of a plan could lose a fast path with every result still right.

use std::collections::HashMap;
use std::io::{Read, Seek};
use std::process::Command;

use weftline::{DataType, Operator};

use super::stand_in::StandIn;
use crate::harness::{Outcome, Suite, tests};
use crate::model::{Case, Form, Storage};
use crate::suite::cuda::need_cuda;
use crate::suite::{KIB, MIB};
use crate::world::World;

tests! {
    Threads: [each_common_call_uses_its_kernel, a_short_exchange_of_sends_uses_the_ll_kernel],
    Processes: [
        set_up_needs_no_compiler,
        the_driver_compiles_ptx_if_it_refuses_the_machine_code,
        sm_90_launches_early_and_in_the_remote_domain,
        an_r535_driver_launches_in_the_remote_domain,
        sm_80_launches_with_no_attribute,
    ],
}

/// Makes the call, checks its result, and gives what each rank has logged meanwhile.
fn logs_of(world: &World, case: Case) -> Vec<String> {
    let cases = [case];
    let stages = world.stages(&cases);
    world.each(|player| {
        let (batch, mut file, mut log) =
            (stages[player.index].load(&cases), tempfile::tempfile().unwrap(), String::new());
        let subscriber = tracing_subscriber::fmt()
            .with_ansi(false)
            .with_max_level(tracing::Level::TRACE)
            .with_writer(file.try_clone().unwrap());
        tracing::subscriber::with_default(subscriber.finish(), || batch.verify(player));
        file.rewind().and_then(|()| file.read_to_string(&mut log)).unwrap();
        log
    })
}

fn each_common_call_uses_its_kernel(suite: &Suite) -> Outcome {
    use Form::{AllGather, AllReduce, AllToAll, Broadcast, ReduceScatter};
    use Storage::{Ordinary, Window};
    need_cuda(suite)?;
    let calls = [
        (AllReduce, DataType::F32, KIB, Ordinary, "one-shot LL"),
        (AllReduce, DataType::Bf16, KIB, Window, "one-shot LL"),
        (AllGather, DataType::U8, KIB, Ordinary, "LL"),
        (ReduceScatter, DataType::F16, KIB, Ordinary, "LL"),
        (AllToAll, DataType::F32, KIB, Ordinary, "LL"),
        (Broadcast, DataType::I64, KIB, Ordinary, "LL"),
        (AllReduce, DataType::Bf16, 4 * MIB, Window, "direct"),
        (AllGather, DataType::F32, 4 * MIB, Window, "direct"),
        (ReduceScatter, DataType::F32, 4 * MIB, Window, "direct"),
        (AllReduce, DataType::F32, 4 * MIB, Ordinary, "interpreter"),
        (AllReduce, DataType::I32, KIB, Ordinary, "interpreter"),
    ];
    for size in [2, 4] {
        let world = suite.setup(size).connect();
        for (form, data_type, bytes, storage, kernel) in calls {
            let mut case = world.draw(suite).case(form, data_type, Operator::Sum, bytes / data_type.size().0);
            for manner in &mut case.manners {
                (manner.storage, manner.in_place, manner.skew) = (storage, false, [0; 2]);
            }
            for log in logs_of(&world, case) {
                let call = format!("{form:?} of {bytes} bytes of {data_type}, {storage:?}, on {size} ranks");
                assert!(
                    log.contains(&format!("kernel={kernel:?}")),
                    "{call} should use the {kernel} kernel:\n{log}"
                );
            }
        }
    }
    Ok(())
}

/// This is how PyTorch makes an uneven all-to-all: each rank has a send and a receive for every rank, itself included.
fn a_short_exchange_of_sends_uses_the_ll_kernel(suite: &Suite) -> Outcome {
    need_cuda(suite)?;
    // Each message needs a block, and the stand-in has too few for eight ranks.
    for size in [2, if StandIn::open(suite).is_ok() { 1 } else { 8 }] {
        let world = suite.setup(size).connect();
        let mut case = world.draw(suite).case(Form::Messages, DataType::F64, Operator::Sum, 64);
        case.counts.iter_mut().flatten().zip(0..).for_each(|(count, index)| *count = 1 + index);
        for manner in &mut case.manners {
            (manner.storage, manner.in_place, manner.skew) = (Storage::Ordinary, false, [0; 2]);
        }
        for log in logs_of(&world, case) {
            assert!(log.contains("kernel=\"LL\""), "{size} ranks should use the LL kernel:\n{log}");
        }
    }
    Ok(())
}

fn connects_despite(suite: &Suite, trouble: &str) -> Outcome {
    StandIn::open(suite)?;
    let prepare = |_, command: &mut Command| _ = command.env("STAND_IN_TROUBLE", trouble);
    suite.in_prepared_processes(1, prepare, || {
        let world = World::new(suite.setup(2).builder().connect_all(2).unwrap(), None, false);
        world.verify(&[world.draw(suite).case(Form::AllReduce, DataType::F32, Operator::Sum, 1001)]);
    })
}

fn set_up_needs_no_compiler(suite: &Suite) -> Outcome {
    connects_despite(suite, "ptx_is_refused")
}

fn the_driver_compiles_ptx_if_it_refuses_the_machine_code(suite: &Suite) -> Outcome {
    connects_despite(suite, "machine_code_is_refused")
}

/// Asserts which attributes an eager launch and a captured one have, on a machine of the stand-in.
fn launches_with(suite: &Suite, machine: &str, attributes: &[&str]) -> Outcome {
    let driver = StandIn::open(suite)?;
    let prepare = |_, command: &mut Command| _ = command.env("STAND_IN_MACHINE", machine);
    suite.in_prepared_processes(1, prepare, || {
        let world = World::new(suite.setup(2).builder().connect_all(2).unwrap(), None, false);
        let cases = [world.draw(suite).case(Form::AllReduce, DataType::F32, Operator::Sum, 1001)];
        let stages = world.stages(&cases);
        driver.called();
        world.each(|player| {
            stages[player.index].load(&cases).verify(player);
            let (batch, recorder) =
                (stages[player.index].load(&cases), player.device().executor().recorder().unwrap());
            // SAFETY: the stream is live and is not the default one, and the stage outlives the replay.
            unsafe {
                let graph = recorder.record(player.stream, &mut || batch.enqueue(player)).unwrap();
                graph.replay(player.stream).and_then(|()| player.finish()).unwrap();
            }
            batch.check();
        });
        let called = HashMap::<_, _>::from_iter(driver.called());
        assert_eq!(called["cuLaunchKernelEx"], 4);
        for attribute in ["remote_domain", "early_start"] {
            assert_eq!(called.get(attribute), attributes.contains(&attribute).then_some(&4), "{attribute}");
        }
    })
}

fn sm_90_launches_early_and_in_the_remote_domain(suite: &Suite) -> Outcome {
    launches_with(suite, "h100_nvswitch", &["remote_domain", "early_start"])
}

fn an_r535_driver_launches_in_the_remote_domain(suite: &Suite) -> Outcome {
    launches_with(suite, "r535", &["remote_domain"])
}

fn sm_80_launches_with_no_attribute(suite: &Suite) -> Outcome {
    launches_with(suite, "a100_pcie", &[])
}
