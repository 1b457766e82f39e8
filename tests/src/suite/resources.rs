//! What a communicator uses, and for how long it can be used.

use std::collections::BTreeSet;
use std::sync::Arc;

use weftline::{Bytes, DataType, Operation, Operator};

use super::{KIB, MIB, eventually};
use crate::harness::{Outcome, Skip, Suite, allocations_in, tests};
use crate::model::{Case, Form};
use crate::world::{Setup, Tally};

tests! {
    Threads: [
        scratch_stays_within_its_limit_for_any_size,
        a_warm_call_allocates_nothing,
        sequence_numbers_wrap,
        nothing_is_put_in_dev_shm,
        a_dropped_communicator_leaves_no_thread_or_descriptor,
    ],
}

fn scratch_stays_within_its_limit_for_any_size(suite: &Suite) -> Outcome {
    let setups = [
        suite.setup(2),
        suite.setup(0).in_domains(&[0, 0, 1, 1]),
        Setup { scratch: Some(Bytes::mib(6)), ..suite.setup(3) },
        suite.setup(9),
        suite.setup(2).net_only(),
    ];
    for setup in &setups[..suite.cases(setups.len())] {
        let tally = Arc::new(Tally::default());
        let world = Setup { tally: Some(tally.clone()), ..setup.clone() }.connect();
        let default = Bytes::mib((32 * world.size()).min(256));
        let (scratch, limit) = (tally.allocated(), setup.scratch.unwrap_or(default));
        assert!(Bytes(0) < scratch && scratch <= limit, "{} ranks have {scratch} each", world.size());

        let count = if world.size() == 2 { 17 * MIB } else { MIB };
        let cases =
            [world.draw(suite).case(Form::AllReduce, DataType::F32, Operator::Sum, suite.cases(count))];
        let stages = world.stages(&cases);
        let before = tally.allocated();
        world.each(|player| stages[player.index].load(&cases).verify(player));
        assert_eq!(tally.allocated(), before);
    }
    Ok(())
}

fn a_warm_call_allocates_nothing(suite: &Suite) -> Outcome {
    if allocations_in(|| drop(std::hint::black_box(Box::new(0)))) == 0 {
        return Err(Skip("the program has not installed the counting allocator".into()));
    }
    if suite.options.net_only {
        return Err(Skip("network providers may allocate".into()));
    }
    let world = suite.setup(3).connect();
    let mut draw = world.draw(suite);
    let mut cases: Vec<Case> = [0..=KIB, 64 * KIB..=2 * MIB]
        .into_iter()
        .flat_map(|bytes| draw.several(&Form::ALL, suite.cases(2 * Form::ALL.len()), bytes))
        .filter(|case| case.form != Form::Messages)
        .collect();
    cases.push(draw.message(0, 2, 1000));
    let stages = world.stages(&cases);
    world.each(|player| {
        for round in 0..3 {
            let batch = stages[player.index].load(&cases);
            for (index, case) in cases.iter().enumerate() {
                for operation in batch.operations(index) {
                    let allocations = allocations_in(|| player.call(operation).unwrap());
                    assert!(round < 2 || allocations == 0, "{allocations} allocations in {case:?}");
                }
            }
            batch.check();
        }
    });
    Ok(())
}

fn sequence_numbers_wrap(suite: &Suite) -> Outcome {
    let wraps = [1_u64 << 32, 1 << 30, 1 << 31, 0];
    for wrap in &wraps[..suite.cases(wraps.len())] {
        for setup in suite.linked_and_networked(2) {
            let world = Setup { sequence_origin: wrap.wrapping_sub(256), ..setup.with_workers(2) }.connect();
            let (mut draw, mut cases) = (world.draw(suite), Vec::new());
            for round in 0..270 {
                // Every protocol runs shortly before the wrap, and after it.
                let bytes = if round < 240 { 8..=8 } else { 1..=MIB };
                let count = draw.rng.usize(bytes.clone()).div_ceil(8);
                cases.extend([draw.any(Form::AllReduce, bytes), draw.message(0, 1, count)]);
            }
            world.verify(&cases);
        }
    }
    Ok(())
}

/// The names behind this process's descriptors.
fn open_files() -> Vec<String> {
    let targets = std::fs::read_dir("/proc/self/fd").unwrap().flat_map(|entry| entry?.path().read_link());
    targets.map(|target| target.display().to_string()).collect()
}

/// What a rank never opens or maps there it cannot leave there, however it ends.
fn nothing_is_put_in_dev_shm(suite: &Suite) -> Outcome {
    if suite.options.net_only && suite.options.net != "tcp" {
        return Err(Skip("other network providers have their own ways".into()));
    }
    let used = || -> BTreeSet<String> {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let names = maps.lines().map(String::from).chain(open_files());
        names.filter(|name| name.contains("/dev/shm")).collect()
    };
    let before = (suite.device(0), used()).1;
    let world = suite.setup(3).connect();
    let _memory = (world.buffers::<u8>(MIB), world.each(|player| player.window::<u8>(MIB).unwrap()));
    world.each(|player| player.call(Operation::barrier()).unwrap());
    assert_eq!(used().difference(&before).next(), None);
    Ok(())
}

fn a_dropped_communicator_leaves_no_thread_or_descriptor(suite: &Suite) -> Outcome {
    let cycle = |aborts: bool| {
        for setup in suite.linked_and_networked(3) {
            let world = setup.connect();
            let cases = world.draw(suite).several(&Form::ALL, Form::ALL.len(), KIB..=256 * KIB);
            let stages = world.stages(&cases);
            world.each(|player| stages[player.index].load(&cases).verify(player));
            if aborts {
                world.players[1].abort();
            }
        }
    };
    let held = || [open_files().len(), std::fs::read_dir("/proc/self/task").unwrap().count()];
    // Drivers keep some of their own from the first use on.
    cycle(false);
    let before = held();
    cycle(false);
    cycle(true);
    let is_back = eventually(suite, || held().iter().zip(before).all(|(&now, before)| now <= before));
    assert!(is_back, "descriptors and threads went from {before:?} to {:?}: {:?}", held(), open_files());
    Ok(())
}
