//! Every operation and algorithm against the reference.

use weftline::{Algorithm, Bytes, DataType, ErrorKind, Operator};

use super::{KIB, MIB, assert_error};
use crate::harness::{Outcome, Skip, Suite, tests};
use crate::model::{Case, Form, Storage};
use crate::world::{Setup, World};

tests! {
    AnyRanks: [
        the_chosen_algorithms_are_right,
        one_shot_is_right,
        two_shot_is_right,
        ring_is_right,
        tree_is_right,
        nvls_is_right,
        large_calls_are_right,
        every_small_count_is_right,
        the_commonest_calls_are_right,
        a_repeated_call_uses_its_own_buffers_and_factor,
        calls_over_the_network_are_right,
    ],
    Threads: [
        hierarchical_is_right,
        nvls_is_right_inside_several_domains,
        other_algorithms_are_right_across_domains,
        one_worker_and_little_scratch_are_enough,
        a_forced_algorithm_says_why_it_cannot_serve_a_call,
    ],
    Processes: [two_processes_are_right, four_processes_are_right],
}

/// Equal and unequal domains, some of them interleaved or of one rank.
const DOMAINS: [&[u8]; 5] =
    [&[0, 0, 1, 1, 1], &[0, 0, 1, 1], &[0, 1, 2, 0, 1, 2], &[0, 1, 1, 1], &[0, 0, 0, 0, 1, 1, 2, 2, 2]];

/// The forms that work with these settings.
pub fn forms(setup: &Setup<'_>) -> Vec<Form> {
    Form::ALL
        .into_iter()
        .filter(|form| setup.algorithm.is_none_or(|forced| form.is_served_by(forced)))
        .collect()
}

/// Leaves out the reductions that a forced switch cannot do.
pub fn without_unswitchable(setup: &Setup<'_>, mut cases: Vec<Case>) -> Vec<Case> {
    if setup.algorithm == Some(Algorithm::Nvls) {
        // A launcher's ranks may be on several hosts.
        let has_domains = setup.domains.is_some() || setup.suite.launch.is_some();
        let device = setup.suite.device(0);
        let switch = device.memory().multicast().unwrap();
        cases.retain(|case| {
            // A real switch's trial may rule these out. `nvlink_domain` tests them if it has not.
            let is_doubtful = !device.memory().is_host_memory()
                && case.data_type.is_float()
                && matches!(case.operator, Operator::Min | Operator::Max);
            // The switch would add up a domain's values, and the sum could overflow.
            let needs_means =
                has_domains && case.operator == Operator::Average && case.data_type.keeps_means();
            !case.form.collective().reduces()
                || (switch.reduces(case.data_type, case.operator) && !is_doubtful && !needs_means)
        });
    }
    cases
}

pub fn need_multicast(suite: &Suite) -> Outcome {
    suite.device(0).memory().multicast()?;
    if suite.options.net_only { Err(Skip("multicast needs links".into())) } else { Ok(()) }
}

/// An accelerator can be only one member of a multicast object.
fn suits_multicast(suite: &Suite, size: usize) -> bool {
    suite.launch.is_some()
        || suite.device(0).memory().is_host_memory()
        || size <= suite.backend.device_count().unwrap()
}

/// Verifies `number` random calls of up to 2 MiB, in any order.
pub fn verify_random(setup: &Setup<'_>, number: usize) -> World {
    let (world, forms, number) = (setup.connect(), forms(setup), setup.suite.cases(number));
    let mut draw = world.draw(setup.suite);
    let mut cases = draw.several(&forms, number - number / 3, 0..=64 * KIB);
    cases.extend(draw.several(&forms, number / 3, 64 * KIB..=2 * MIB));
    draw.rng.shuffle(&mut cases);
    world.verify(&without_unswitchable(setup, cases));
    world
}

fn verify_sizes(suite: &Suite, algorithm: Option<Algorithm>, number: usize) -> Outcome {
    for size in suite
        .sizes(1)
        .into_iter()
        .filter(|&size| algorithm != Some(Algorithm::Nvls) || suits_multicast(suite, size))
    {
        // With few workers, calls of this size take several rounds even on a large accelerator.
        let max_workers = (size % 2 == 1).then_some(3);
        verify_random(&Setup { algorithm, max_workers, ..suite.setup(size) }, number);
    }
    Ok(())
}

fn domains(suite: &Suite) -> &'static [&'static [u8]] {
    &DOMAINS[..suite.cases(DOMAINS.len())]
}

fn the_chosen_algorithms_are_right(suite: &Suite) -> Outcome {
    verify_sizes(suite, None, 280)
}

fn one_shot_is_right(suite: &Suite) -> Outcome {
    verify_sizes(suite, Some(Algorithm::OneShot), 84)
}

fn two_shot_is_right(suite: &Suite) -> Outcome {
    verify_sizes(suite, Some(Algorithm::TwoShot), 60)
}

fn ring_is_right(suite: &Suite) -> Outcome {
    verify_sizes(suite, Some(Algorithm::Ring), 81)
}

fn tree_is_right(suite: &Suite) -> Outcome {
    verify_sizes(suite, Some(Algorithm::Tree), 60)
}

fn nvls_is_right(suite: &Suite) -> Outcome {
    need_multicast(suite)?;
    verify_sizes(suite, Some(Algorithm::Nvls), 72)
}

fn hierarchical_is_right(suite: &Suite) -> Outcome {
    for domains in domains(suite) {
        let world = verify_random(&suite.setup(0).in_domains(domains).forcing(Algorithm::Hierarchical), 108);
        assert_eq!(world.players[0].network(), Some("tcp"));
    }
    Ok(())
}

fn nvls_is_right_inside_several_domains(suite: &Suite) -> Outcome {
    need_multicast(suite)?;
    for domains in
        DOMAINS[..3].iter().filter(|domains| suits_multicast(suite, domains.len())).take(suite.cases(3))
    {
        verify_random(&suite.setup(0).in_domains(domains).forcing(Algorithm::Nvls), 72);
    }
    Ok(())
}

fn other_algorithms_are_right_across_domains(suite: &Suite) -> Outcome {
    let forced = [Algorithm::OneShot, Algorithm::TwoShot, Algorithm::Ring, Algorithm::Tree].map(Some);
    for (algorithm, domains) in [None, None].into_iter().chain(forced).zip(domains(suite).iter().cycle()) {
        verify_random(&Setup { algorithm, ..suite.setup(0).in_domains(domains) }, 70);
    }
    Ok(())
}

fn calls_over_the_network_are_right(suite: &Suite) -> Outcome {
    for size in [3, 2, 8].into_iter().take(if suite.launch.is_some() { 1 } else { suite.cases(3) }) {
        let world = verify_random(&suite.setup(size).net_only(), 98);
        assert_eq!(world.players[0].topology().domains().len(), world.size());
    }
    Ok(())
}

fn large_calls_are_right(suite: &Suite) -> Outcome {
    for size in
        suite.sizes(2).into_iter().filter(|size| suite.launch.is_some() || [2, 3, 4, 8].contains(size))
    {
        let world = suite.setup(size).connect();
        // Every worker gets more rounds than a pipeline has slots.
        let limits = world.players[0].device().executor().limits(world.size());
        let bytes = (4 * limits.parallelism as usize * limits.round_size.0).clamp(4 * MIB, 32 * MIB);
        let mut draw = world.draw(suite);
        let mut cases = draw.several(&Form::ALL, suite.cases(Form::ALL.len()), bytes..=bytes * 5 / 4);
        for storage in [Storage::Ordinary, Storage::Registered] {
            cases.push(draw.any(Form::AllReduce, bytes..=bytes * 5 / 4).stored(storage));
        }
        world.verify(&cases);
    }
    Ok(())
}

fn every_small_count_is_right(suite: &Suite) -> Outcome {
    let world = suite.setup(3).connect();
    let (mut draw, mut cases) = (world.draw(suite), Vec::new());
    let types = [DataType::U8, DataType::Bf16, DataType::F32, DataType::I64];
    for count in 0..suite.cases(70) {
        for (form, index) in Form::ALL.into_iter().zip(count..) {
            cases.push(draw.case(form, types[index % 4], Operator::Sum, count));
        }
    }
    world.verify(&cases);
    Ok(())
}

/// Backends have special ways for sums of the usual floats in aligned buffers, which random cases seldom hit.
fn the_commonest_calls_are_right(suite: &Suite) -> Outcome {
    let forms = [
        Form::AllReduce,
        Form::ReduceScatterUneven,
        Form::ReduceScatter,
        Form::AllGather,
        Form::Broadcast,
        Form::Reduce,
        Form::Messages,
    ];
    for size in suite.sizes(1) {
        let world = suite.setup(size).connect();
        let (mut draw, mut cases) = (world.draw(suite), Vec::new());
        for index in 0..suite.cases(240) {
            let form = if index % 2 == 0 { Form::AllReduce } else { forms[index / 2 % forms.len()] };
            let data_type = [DataType::F32, DataType::Bf16, DataType::F16][draw.rng.usize(..3)];
            let operator = if draw.rng.bool() { Operator::Sum } else { Operator::Average };
            let longest = 2 << if draw.rng.bool() { draw.rng.u8(..12) } else { draw.rng.u8(14..17) };
            let count =
                draw.rng.usize(longest / 2..longest).next_multiple_of([1, 64, 64][draw.rng.usize(..3)]);
            let storage = [Storage::Ordinary, Storage::Window][draw.rng.usize(..2)];
            let mut case = draw.case(form, data_type, operator, count).stored(storage);
            case.manners.iter_mut().for_each(|manner| manner.skew = [0; 2]);
            // One rank may be unable to take the special way, which its peers learn only from the handshake.
            let odd = &mut case.manners[draw.rng.usize(..world.size())];
            match draw.rng.u8(..8) {
                0 => odd.skew[draw.rng.usize(..2)] = 1,
                1 => odd.storage = Storage::Ordinary,
                _ => {}
            }
            cases.push(case);
        }
        world.verify(&cases);
    }
    Ok(())
}

fn a_repeated_call_uses_its_own_buffers_and_factor(suite: &Suite) -> Outcome {
    let world = suite.setup(3).connect();
    let (mut draw, mut cases) = (world.draw(suite), Vec::new());
    for form in Form::ALL {
        for count in [3, 2000, 50_000].into_iter().take(suite.cases(3)) {
            for root in [0, 0, 0, 0, world.size() - 1, 0] {
                cases.push(Case { root, ..draw.case(form, DataType::F32, Operator::PreMulSum, count) });
            }
        }
    }
    world.verify(&cases);
    Ok(())
}

fn one_worker_and_little_scratch_are_enough(suite: &Suite) -> Outcome {
    for setup in suite.linked_and_networked(4) {
        verify_random(&Setup { scratch: Some(Bytes::mib(3)), ..setup.with_workers(1) }, 84);
    }
    Ok(())
}

fn a_forced_algorithm_says_why_it_cannot_serve_a_call(suite: &Suite) -> Outcome {
    let refuses = |setup: Setup<'_>, forms: Vec<Form>, why: &str| {
        let (world, algorithm) = (setup.connect(), setup.algorithm.unwrap());
        let cases = world.draw(suite).several(&forms, forms.len(), KIB..=KIB);
        let stages = world.stages(&cases);
        world.each(|player| {
            let batch = stages[player.index].load(&cases);
            for (index, case) in cases.iter().enumerate() {
                let words = [algorithm.name(), "cannot serve", case.form.collective().name(), why];
                assert_error(batch.enqueue_one(index, player, player.stream), ErrorKind::Unsupported, &words);
            }
            player.call(weftline::Operation::barrier()).unwrap();
            batch.check_untouched();
        });
    };
    let forcing = |algorithm| suite.setup(2).forcing(algorithm);
    for algorithm in [Algorithm::TwoShot, Algorithm::Ring, Algorithm::Tree] {
        let unserved = Form::ALL.into_iter().filter(|form| !form.is_served_by(algorithm));
        refuses(forcing(algorithm), unserved.collect(), "it serves only");
    }
    refuses(Setup { reproducible: true, ..forcing(Algorithm::Ring) }, vec![Form::AllReduce], "rank order");
    if !suite.options.net_only {
        refuses(forcing(Algorithm::Hierarchical), vec![Form::AllReduce], "one link domain");
        let without = Setup { disabled: weftline::Features::NVLS, ..forcing(Algorithm::Nvls) };
        refuses(without, vec![Form::AllReduce], "no multicast");
    }
    Ok(())
}

/// Processes that share an accelerator take turns on it, so there they get few cases.
fn verify_processes(suite: &Suite, size: usize) -> Outcome {
    let number = if suite.device(0).memory().is_host_memory() { 140 } else { 28 };
    suite.in_processes(size, || {
        verify_random(&suite.setup(size), number);
        verify_random(&suite.setup(size).forcing(Algorithm::Ring), number / 3);
        verify_random(&suite.setup(size).net_only(), number / 4);
    })
}

fn two_processes_are_right(suite: &Suite) -> Outcome {
    verify_processes(suite, 2)
}

fn four_processes_are_right(suite: &Suite) -> Outcome {
    verify_processes(suite, 4)
}
