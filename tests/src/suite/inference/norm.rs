//! The all-reduce with RMSNorm against the model. Every test also checks that all ranks get the same bits.

use std::sync::Arc;

use weftline::hal::plan::StepKinds;
use weftline::{Algorithm, Bytes, DataType, ErrorKind, Group};

use super::norm_calls::{Issue, as_group, assert_same_bits, blocking, call, check, join, one_by_one, verify};
use super::{HOSTS, across_hosts, either, need, need_graphs, on_one_host_and_two, record, replay, setups};
use crate::harness::{Outcome, Skip, Suite, tests};
use crate::model::{Draw, FLOATS, Form, NormCase, NormSpec, Placement, Scaling, Storage};
use crate::suite::collectives::need_multicast;
use crate::suite::{KIB, assert_error};
use crate::world::World;
use crate::world::{Setup, Tally};

tests! {
    AnyRanks: [
        any_call_is_right,
        every_type_and_option_is_right,
        every_sort_of_width_is_right,
        the_commonest_calls_are_right,
        many_rows_are_right,
        a_nan_spoils_only_its_row,
        blocking_calls_are_right,
        a_group_may_mix_it_with_other_calls,
    ],
    Threads: [
        every_forced_algorithm_is_right,
        nvls_is_right,
        calls_across_hosts_are_right,
        forced_algorithms_are_right_across_hosts,
        the_widest_rows_are_right_on_any_machine,
        the_widest_rows_are_reproducible,
        one_worker_and_little_scratch_are_enough,
        a_call_is_one_launch,
        a_graph_replays_with_new_values,
    ],
    Processes: [processes_are_right],
}

pub const SCALINGS: [Scaling; 4] =
    [Scaling::Unscaled, Scaling::Fixed(0.01), Scaling::InMemory(0.02), Scaling::PerRow];

/// `number` calls of up to `most` elements, or of one row. Each power of two is as likely as any other, for the width
/// and for the rows.
fn any_calls(draw: &mut Draw, number: usize, most: usize) -> Vec<NormSpec> {
    let any = |_| {
        let width = 32_768_f64.powf(draw.rng.f64()) as usize;
        let width = width.next_multiple_of([1, 8, 128][draw.rng.usize(..3)]);
        let rows = ((most / width + 2) as f64).powf(draw.rng.f64()) as usize;
        let rows = if draw.rng.u8(..16) == 0 { 0 } else { rows };
        draw.norm(rows, width)
    };
    (0..number).map(any).collect()
}

/// Verifies `number` calls of any sort, and one with more rows than ranks and workers.
fn verify_any(setup: &Setup<'_>, number: usize) {
    let (world, suite) = (setup.connect(), setup.suite);
    let mut draw = world.draw(suite);
    let mut specs = any_calls(&mut draw, suite.cases(number), 32 * KIB);
    specs.push(draw.norm(either(suite, 67, 37), 1000));
    if setup.reproducible || matches!(setup.algorithm, Some(Algorithm::OneShot | Algorithm::TwoShot)) {
        specs.iter_mut().step_by(2).for_each(|spec| spec.in_order = true);
    }
    verify(&world, specs, one_by_one);
}

fn any_call_is_right(suite: &Suite) -> Outcome {
    need(suite, StepKinds::NORM)?;
    setups(suite, &[1, 2, 3, 4, 5, 6, 7, 8]).iter().for_each(|setup| verify_any(setup, 30));
    Ok(())
}

fn every_type_and_option_is_right(suite: &Suite) -> Outcome {
    need(suite, StepKinds::NORM)?;
    let world = suite.setup(2).connect();
    let (mut draw, mut specs) = (world.draw(suite), Vec::new());
    for &(rows, width) in either(suite, &[(3, 264), (2, 77), (17, 2048)][..], &[(3, 264)]) {
        for (data_type, scaling) in
            FLOATS.into_iter().flat_map(|float| SCALINGS.map(|scaling| (float, scaling)))
        {
            for (has_residual, bias) in [(false, None), (false, Some(1.0)), (true, None), (true, Some(1.0))] {
                specs.push(NormSpec { data_type, scaling, has_residual, bias, ..draw.norm(rows, width) });
            }
        }
    }
    verify(&world, specs, one_by_one);
    Ok(())
}

fn every_sort_of_width_is_right(suite: &Suite) -> Outcome {
    need(suite, StepKinds::NORM)?;
    // Vectors, warps, blocks and the tree of sums end at powers of two.
    let edges = (1..=15).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1, (1 << power) + 8]);
    let widths = Vec::from_iter(edges.chain([2880, 5120, 7168, 32_760]).filter(|&width| width <= 32_768));
    let world = suite.setup(3).connect();
    let (mut draw, mut specs) = (world.draw(suite), Vec::new());
    for width in either(suite, widths, vec![1, 2, 7, 33, 1025, 7168, 32_767, 32_768]) {
        for &rows in either(suite, &[0, 1, 2, 7][..], &[0, 1, 4]) {
            specs.push(draw.norm(rows, width));
        }
    }
    verify(&world, specs, one_by_one);
    Ok(())
}

/// Backends have special ways for a model's usual widths in aligned buffers, which random cases seldom hit.
fn the_commonest_calls_are_right(suite: &Suite) -> Outcome {
    need(suite, StepKinds::NORM)?;
    for setup in setups(suite, &[2, 4, 8]) {
        let world = setup.connect();
        let (mut draw, mut specs) = (world.draw(suite), Vec::new());
        for &width in either(suite, &[4096, 7168, 8192][..], &[4096]) {
            for &rows in either(suite, &[1, 1, 2, 5, 16][..], &[1, 1, 2, 16]) {
                let storage = [Storage::Ordinary, Storage::Registered, Storage::Window][draw.rng.usize(..3)];
                let mut placements = Placement::aligned(storage, world.size());
                // One rank may be unable to take the special way, and must still get the same bits.
                if draw.rng.u8(..4) == 0 {
                    placements[draw.rng.usize(..world.size())].skews = 1 << (3 * draw.rng.u32(..4));
                }
                let data_type = [DataType::Bf16, DataType::Bf16, DataType::F16][draw.rng.usize(..3)];
                specs.push(NormSpec { data_type, placements, ..draw.norm(rows, width) });
            }
        }
        verify(&world, specs, one_by_one);
    }
    Ok(())
}

fn many_rows_are_right(suite: &Suite) -> Outcome {
    need(suite, StepKinds::NORM)?;
    for setup in setups(suite, &[2, 5]) {
        // With few workers, these calls take more rounds than a pipeline has slots, even on a large accelerator.
        let world = if setup.size == 2 { setup } else { setup.with_workers(2) }.connect();
        let mut draw = world.draw(suite);
        let sizes =
            either(suite, [(257, 4096), (20_001, 8), (259, 1001)], [(67, 4096), (501, 8), (35, 1001)]);
        let storages = [Storage::Registered, Storage::Ordinary, Storage::Ordinary];
        let specs = sizes.into_iter().zip(storages).map(|((rows, width), storage)| NormSpec {
            has_residual: true,
            placements: Placement::aligned(storage, world.size()),
            ..draw.norm(rows, width)
        });
        verify(&world, specs, one_by_one);
    }
    Ok(())
}

fn a_nan_spoils_only_its_row(suite: &Suite) -> Outcome {
    need(suite, StepKinds::NORM)?;
    let world = suite.setup(2).connect();
    let mut draw = world.draw(suite);
    let with = |rows| SCALINGS.map(|scaling| NormSpec { has_nan: true, scaling, ..draw.norm(rows, 1024) });
    verify(&world, [3, either(suite, 200, 20)].into_iter().flat_map(with), one_by_one);
    Ok(())
}

fn blocking_calls_are_right(suite: &Suite) -> Outcome {
    need(suite, StepKinds::NORM)?;
    let world = suite.setup(2).connect();
    let mut draw = world.draw(suite);
    let with = |in_place| {
        SCALINGS.map(|scaling| NormSpec {
            scaling,
            in_place: vec![in_place; world.size()],
            ..draw.norm(3, 100)
        })
    };
    verify(&world, [false, true].into_iter().flat_map(with), blocking);
    Ok(())
}

fn a_group_may_mix_it_with_other_calls(suite: &Suite) -> Outcome {
    need(suite, StepKinds::NORM)?;
    let world = suite.setup(3).connect();
    let mut draw = world.draw(suite);
    // Short calls that are alike are those that a group would fuse, yet each has its own weights and residual.
    let like = draw.norm(2, 64);
    let mut specs = Vec::from_iter((0..8).map(|seed| NormSpec { seed, ..like.clone() }));
    specs.extend(any_calls(&mut draw, suite.cases(40), 32 * KIB));
    verify(&world, specs, as_group);

    let cases = Vec::from_iter(any_calls(&mut draw, 4, 16 * KIB).into_iter().map(NormCase::new));
    let others = draw.several(&Form::ALL, either(suite, 14, 5), 0..=16 * KIB);
    let (stages, other_stages) = (world.stages_for([&cases]), world.stages(&others));
    let hashes = world.each(|player| {
        let (placed, batch) = (player.load(&stages, &cases), other_stages[player.index].load(&others));
        let mut calls =
            Vec::from_iter(cases.iter().zip(&placed).map(|(case, placed)| call(player, &case.spec, placed)));
        let ((before, after), mut group) = (calls.split_at_mut(2), Group::new());
        join(&mut group, player, before);
        batch.join(&mut group, player, player.stream);
        join(&mut group, player, after);
        // SAFETY: the stages outlive the calls.
        unsafe { group.enqueue() }.and(player.finish()).unwrap();
        batch.check();
        check(player, &cases, &placed)
    });
    assert_same_bits(&world, &cases, &hashes);
    Ok(())
}

fn every_forced_algorithm_is_right(suite: &Suite) -> Outcome {
    need(suite, StepKinds::NORM)?;
    for algorithm in [Algorithm::OneShot, Algorithm::TwoShot, Algorithm::Ring, Algorithm::Tree] {
        for setup in setups(suite, &[1, 2, 5]) {
            // With few workers, each has scratch for the widest rows under any algorithm.
            verify_any(&setup.forcing(algorithm).with_workers(3), 20);
        }
    }
    verify_any(&Setup { reproducible: true, ..suite.setup(4) }, 20);
    Ok(())
}

fn nvls_is_right(suite: &Suite) -> Outcome {
    need(suite, StepKinds::NORM)?;
    need_multicast(suite)?;
    if !suite.device(0).memory().is_host_memory() && suite.backend.device_count().unwrap() < 3 {
        return Err(Skip("each of 3 ranks needs a device of its own for multicast".into()));
    }
    for setup in on_one_host_and_two(suite) {
        verify_norms_in_a_switch(&setup.forcing(Algorithm::Nvls).connect(), suite);
    }
    Ok(())
}

/// Makes random calls whose rows are multiples of 16 bytes, as a switch needs.
pub fn verify_norms_in_a_switch(world: &World, suite: &Suite) {
    let mut draw = world.draw(suite);
    let specs = any_calls(&mut draw, suite.cases(30), 32 * KIB).into_iter().chain([draw.norm(37, 1000)]);
    verify(world, specs.map(|spec| NormSpec { width: spec.width.next_multiple_of(8), ..spec }), one_by_one);
}

fn calls_across_hosts_are_right(suite: &Suite) -> Outcome {
    need(suite, StepKinds::NORM)?;
    across_hosts(suite).iter().for_each(|setup| verify_any(setup, 30));
    Ok(())
}

fn forced_algorithms_are_right_across_hosts(suite: &Suite) -> Outcome {
    need(suite, StepKinds::NORM)?;
    use Algorithm::{Hierarchical, OneShot, Ring, Tree, TwoShot};
    let algorithms = [Hierarchical, Ring, OneShot, Hierarchical, Tree, TwoShot];
    for (algorithm, hosts) in algorithms.into_iter().zip(HOSTS[..2].iter().cycle()).take(either(suite, 6, 1))
    {
        verify_any(&suite.setup(0).in_domains(hosts).forcing(algorithm).with_workers(8), 16);
    }
    Ok(())
}

/// A row is never split, so the widest take the most scratch and staging.
fn the_widest_rows_are_right_on_any_machine(suite: &Suite) -> Outcome {
    need(suite, StepKinds::NORM)?;
    let all = across_hosts(suite)
        .into_iter()
        .chain(suite.linked_and_networked(2))
        .chain(suite.linked_and_networked(8))
        .collect();
    for setup in either(suite, all, Vec::from(on_one_host_and_two(suite))) {
        let world = setup.connect();
        let mut draw = world.draw(suite);
        let widest = |rows| NormSpec { data_type: DataType::F32, ..draw.norm(rows, 32_768) };
        verify(&world, [1, either(suite, 5, 2)].map(widest), one_by_one);
    }
    Ok(())
}

/// Only the algorithms that fold in rank order may serve these, and they need room for a row from every rank.
fn the_widest_rows_are_reproducible(suite: &Suite) -> Outcome {
    need(suite, StepKinds::NORM)?;
    for setup in setups(suite, &[4, 8]) {
        let world = Setup { reproducible: true, ..setup }.connect();
        let widest =
            NormSpec { data_type: DataType::F32, in_order: true, ..world.draw(suite).norm(2, 32_768) };
        verify(&world, [widest], one_by_one);
    }
    Ok(())
}

fn one_worker_and_little_scratch_are_enough(suite: &Suite) -> Outcome {
    need(suite, StepKinds::NORM)?;
    for setup in suite.linked_and_networked(3) {
        let world = Setup { scratch: Some(Bytes::mib(3)), ..setup.with_workers(1) }.connect();
        let mut draw = world.draw(suite);
        verify(&world, [1, either(suite, 300, 40)].map(|rows| draw.norm(rows, 1024)), one_by_one);

        // A row that the scratch cannot hold is refused, and overruns nothing.
        let widest = [NormCase::new(NormSpec { data_type: DataType::F32, ..draw.norm(2, 32_768) })];
        let stages = world.stages_for([&widest]);
        world.each(|player| {
            let placed = player.load(&stages, &widest);
            match one_by_one(player, &widest, &placed).and(player.finish()) {
                Ok(()) => _ = check(player, &widest, &placed),
                refused => {
                    assert_error(refused, ErrorKind::Unsupported, &["scratch is too small for such rows"]);
                    placed[0].check_untouched();
                }
            }
        });
    }
    Ok(())
}

fn a_call_is_one_launch(suite: &Suite) -> Outcome {
    need(suite, StepKinds::NORM)?;
    let tally = Arc::new(Tally::default());
    let world = Setup { tally: Some(tally.clone()), ..suite.setup(2).with_workers(3) }.connect();
    let mut draw = world.draw(suite);
    let cases = [1, either(suite, 128, 16)].map(|rows| NormCase::new(draw.norm(rows, 4096)));
    let stages = world.stages_for([&cases]);
    let before = tally.launches();
    world.each(|player| {
        let placed = player.load(&stages, &cases);
        one_by_one(player, &cases, &placed).and(player.finish()).unwrap();
        check(player, &cases, &placed);
        assert!((1..=3).contains(&player.last_workers()), "{} workers ran", player.last_workers());
    });
    assert_eq!(tally.launches() - before, cases.len());
    Ok(())
}

fn a_graph_replays_with_new_values(suite: &Suite) -> Outcome {
    need(suite, StepKinds::NORM)?;
    need_graphs(suite)?;
    let [one_host, two_hosts] = on_one_host_and_two(suite);
    let ways = [
        (&one_host, one_by_one as Issue),
        (&two_hosts, as_group),
        (&one_host, as_group),
        (&two_hosts, one_by_one),
    ];
    for &(setup, issue) in &ways[..either(suite, 4, 2)] {
        let world = setup.connect();
        let mut draw = world.draw(suite);
        let mut specs = any_calls(&mut draw, suite.cases(8), 32 * KIB);
        specs.extend([1, either(suite, 64, 5)].map(|rows| draw.norm(rows, 4096)));
        // A scale in memory is read by each replay.
        let refreshed = |round: u8| {
            let refresh = |spec: &NormSpec| NormSpec { seed: spec.seed ^ u64::from(round), ..spec.clone() };
            let scaling = Scaling::InMemory(0.01 * f32::from(1 + round));
            let specs =
                specs.iter().map(refresh).chain([NormSpec { scaling, ..refresh(&specs[specs.len() - 2]) }]);
            Vec::from_iter(specs.map(NormCase::new))
        };
        let first = refreshed(0);
        let stages = world.stages_for([&first]);
        let graphs = world.each(|player| {
            let placed = player.load(&stages, &first);
            let graph = record(player, || issue(player, &first, &placed));
            placed.iter().for_each(|placed| placed.check_untouched());
            graph
        });
        for cases in (1..=2).map(refreshed) {
            let hashes = world.each(|player| {
                let placed = player.load(&stages, &cases);
                replay(player, &*graphs[player.index]).unwrap();
                check(player, &cases, &placed)
            });
            assert_same_bits(&world, &cases, &hashes);
        }
    }
    Ok(())
}

fn processes_are_right(suite: &Suite) -> Outcome {
    need(suite, StepKinds::NORM)?;
    suite.in_processes(2, || verify_any(&suite.setup(2), 20))
}
