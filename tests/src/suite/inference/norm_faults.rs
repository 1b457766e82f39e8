//! An all-reduce with RMSNorm that is refused, that differs between ranks, or that fails.

use weftline::hal::plan::StepKinds;
use weftline::{Buffers, DataType, ErrorKind, Operation, Operator, RmsNorm, bf16, f16};

use super::norm::SCALINGS;
use super::norm_calls::{Issue, as_group, call, check, one_by_one};
use super::{abort_during, assert_fails_soon, either, need, on_one_host_and_two};
use crate::harness::{Outcome, Suite, tests};
use crate::model::{Draw, NormCase, NormSpec, Placement, Scaling, Storage};
use crate::suite::assert_error;
use crate::suite::failures::endless;
use crate::world::{Placed, Player};

tests! {
    Threads: [
        bad_arguments_are_refused,
        other_types_are_refused,
        ranks_that_differ_get_a_mismatch,
        a_plain_all_reduce_does_not_match,
        a_call_that_fails_fills_all_its_outputs,
        calls_after_a_failure_fill_all_their_outputs,
    ],
}

/// A call in `bf16` with a residual and separate, aligned buffers.
fn plain(draw: &mut Draw, rows: usize, width: usize) -> NormSpec {
    NormSpec {
        data_type: DataType::Bf16,
        epsilon: 1e-5,
        bias: None,
        has_residual: true,
        scaling: Scaling::Unscaled,
        in_place: vec![false; draw.size],
        placements: Placement::aligned(Storage::Ordinary, draw.size),
        ..draw.norm(rows, width)
    }
}

/// Asserts that a refusal has changed nothing: the memory is untouched, and the good call still works.
fn assert_goes_on(player: &Player, case: &[NormCase; 1], placed: &[Placed<'_>]) {
    player.finish().unwrap();
    placed[0].check_untouched();
    one_by_one(player, case, placed).and(player.finish()).unwrap();
    check(player, case, placed);
}

fn bad_arguments_are_refused(suite: &Suite) -> Outcome {
    need(suite, StepKinds::NORM)?;
    let world = suite.setup(2).connect();
    let mut draw = world.draw(suite);
    let good = plain(&mut draw, 4, 96);
    let case = [NormCase::new(good.clone())];
    let too_wide = NormCase::new(plain(&mut draw, 1, 32_769));
    let (stages, wide_stages) = (world.stages_for([&case]), world.stages_for([[&too_wide]]));
    world.each(|player| {
        let placed = player.load(&stages, &case);
        let all = &placed[0];
        let refuses = |spec: &NormSpec, placed: Placed<'_>, words: &[&str]| {
            assert_error(
                player.call(call(player, spec, &placed).operation()),
                ErrorKind::InvalidArgument,
                words,
            );
        };
        let scaled = |scaling| NormSpec { scaling, ..good.clone() };
        // Only one rank makes the bad calls, so a refusal that waited for a peer would hang.
        if player.index == 0 {
            refuses(&too_wide.spec, player.load_one(&wide_stages, &too_wide), &["32769", "32768"]);
            refuses(&good, all.resized("weight", 0), &["weight"]);
            refuses(&good, all.resized("weight", 95), &["384", "95"]);
            refuses(&good, all.shortened("output", 96), &["output", "288"]);
            refuses(&good, all.shortened("residual", 1), &["residual", "383"]);
            refuses(&scaled(Scaling::Fixed(1.0)), all.shortened("output", 1), &["output", "383"]);
            refuses(&scaled(Scaling::PerRow), all.resized("scales", 3), &["scales has 3", "needs 4"]);
            refuses(&scaled(Scaling::InMemory(1.0)), all.resized("scales", 0), &["scale"]);
            for (name, other) in
                [("output", "input"), ("residual", "input"), ("residual", "output"), ("weight", "output")]
            {
                refuses(&good, all.moved(name, other, 16), &["overlap"]);
            }
            refuses(&good, all.moved("residual", "output", 0), &["overlap"]);
            refuses(&scaled(Scaling::Fixed(1.0)), all.moved("output", "input", 0), &["overlap"]);
            refuses(&scaled(Scaling::PerRow), all.moved("scales", "residual", 0), &["overlap"]);
            for name in ["residual", "weight"] {
                refuses(&good, all.moved(name, name, 1), &["aligned"]);
            }
            for epsilon in [f32::NAN, -1.0] {
                refuses(&NormSpec { epsilon, ..good.clone() }, all.clone(), &["epsilon"]);
            }
            refuses(
                &NormSpec { bias: Some(f32::INFINITY), ..good.clone() },
                all.clone(),
                &["bias", "finite"],
            );
            for scale in [0.0, -1.0, f32::NAN] {
                refuses(&scaled(Scaling::Fixed(scale)), all.clone(), &["scale"]);
            }
        }
        assert_goes_on(player, &case, &placed);
    });
    Ok(())
}

fn other_types_are_refused(suite: &Suite) -> Outcome {
    need(suite, StepKinds::NORM)?;
    let world = suite.setup(2).connect();
    let case = [NormCase::new(plain(&mut world.draw(suite), 4, 96))];
    let stages = world.stages_for([&case]);
    world.each(|player| {
        let placed = player.load(&stages, &case);
        let all = &placed[0];
        let refuses = |buffers: Buffers<'_>, norm: RmsNorm<'_>, words: &[&str]| {
            assert_error(
                player.call(Operation::all_reduce_rmsnorm(buffers, norm)),
                ErrorKind::InvalidArgument,
                words,
            );
        };
        let (mut data, weight) = (all.region::<bf16>("input"), all.region::<bf16>("weight"));
        let (other_weight, mut other_residual) = (all.region::<f16>("weight"), all.region::<f16>("residual"));
        refuses(Buffers::in_place(&mut data), RmsNorm::new(&other_weight, 1e-5), &["weight", "f16", "bf16"]);
        let norm = RmsNorm::new(&weight, 1e-5).residual(&mut other_residual);
        refuses(Buffers::in_place(&mut data), norm, &["residual", "f16", "bf16"]);
        let (mut bytes, byte_weight) = (all.region::<u8>("input"), all.region::<u8>("weight"));
        refuses(Buffers::in_place(&mut bytes), RmsNorm::new(&byte_weight, 1e-5), &["u8"]);
        assert_goes_on(player, &case, &placed);
    });
    Ok(())
}

fn ranks_that_differ_get_a_mismatch(suite: &Suite) -> Outcome {
    need(suite, StepKinds::NORM)?;
    type Change = fn(&mut NormSpec, &mut NormSpec);
    let changes: [(Change, &[&str]); 10] = [
        (|_, odd| (odd.rows, odd.width) = (odd.rows * 2, 256), &["width 512", "width 256"]),
        (|_, odd| odd.rows += 1, &["count"]),
        (|_, odd| odd.rows = 0, &["count 0,"]),
        (|_, odd| odd.data_type = DataType::F16, &[" f16", "bf16"]),
        (|_, odd| odd.epsilon = 1e-6, &["do not match"]),
        (|_, odd| odd.bias = Some(1.0), &["do not match"]),
        (|_, odd| odd.has_residual = false, &["do not match"]),
        (|_, odd| odd.scaling = Scaling::Fixed(1.0), &["do not match"]),
        (
            |most, odd| (most.scaling, odd.scaling) = (Scaling::Fixed(1.0), Scaling::Fixed(2.0)),
            &["do not match"],
        ),
        (
            |most, odd| (most.scaling, odd.scaling) = (Scaling::PerRow, Scaling::InMemory(1.0)),
            &["do not match"],
        ),
    ];
    // Short and long calls have different protocols, and so has the network.
    let [one_host, two_hosts] = on_one_host_and_two(suite);
    let settings = [(&one_host, 2), (&two_hosts, 2), (&one_host, either(suite, 300, 40))];
    for (index, (change, words)) in changes.into_iter().enumerate().step_by(either(suite, 1, 4)) {
        for &(setup, rows) in settings.iter().cycle().skip(index).take(either(suite, 2, 1)) {
            let world = endless(setup.clone()).connect();
            let mut most = plain(&mut world.draw(suite), rows, 512);
            let mut odd = most.clone();
            change(&mut most, &mut odd);
            let cases = [most, odd].map(NormCase::new);
            let stages = world.stages_for(cases.chunks(1));
            world.each(|player| {
                let own = &cases[player.index / 2..][..1];
                let placed = player.load(&stages, own);
                let outcome = one_by_one(player, own, &placed).and(player.finish());
                let words = [words, &["all_reduce_rmsnorm", "rank 2"]].concat();
                assert_fails_soon(player, outcome, ErrorKind::Mismatch, &words);
                own[0].check_poisoned(player.index, placed[0].read());
            });
        }
    }
    Ok(())
}

fn a_plain_all_reduce_does_not_match(suite: &Suite) -> Outcome {
    need(suite, StepKinds::NORM)?;
    let world = endless(suite.setup(2)).connect();
    let case = NormCase::new(plain(&mut world.draw(suite), 2, 512));
    let stages = world.stages_for([[&case]]);
    world.each(|player| {
        let placed = player.load_one(&stages, &case);
        let (input, mut output) = (placed.region::<bf16>("input"), placed.region::<bf16>("output"));
        let outcome = match player.index {
            0 => player.call(call(player, &case.spec, &placed).operation()),
            _ => player.call(Operation::all_reduce(Buffers::new(&input, &mut output), Operator::Sum)),
        };
        assert_error(outcome, ErrorKind::Mismatch, &["all_reduce_rmsnorm(", "all_reduce("]);
        assert!(placed.read().is_poisoned("output"));
    });
    Ok(())
}

fn a_call_that_fails_fills_all_its_outputs(suite: &Suite) -> Outcome {
    need(suite, StepKinds::NORM)?;
    // A backend may have a kernel for short calls and another for long ones.
    let calls: [(usize, usize, Issue); 4] =
        [(1, 0, one_by_one), (2, 3, one_by_one), (64, 3, one_by_one), (3, 0, as_group)];
    for (index, setup) in suite.linked_and_networked(2).into_iter().enumerate() {
        for &(rows, first, issue) in either(suite, &calls[..], [&calls[1..3], &calls[3..]][index]) {
            let world = endless(setup.clone()).connect();
            let mut draw = world.draw(suite);
            let mut scalings = SCALINGS;
            scalings.rotate_left(first);
            let cases =
                scalings.map(|scaling| NormCase::new(NormSpec { scaling, ..plain(&mut draw, rows, 4096) }));
            let stages = world.stages_for([&cases]);
            abort_during(&world, |player| {
                let placed = player.load(&stages, &cases);
                assert_error(
                    issue(player, &cases, &placed).and(player.finish()),
                    ErrorKind::Aborted,
                    &["aborted"],
                );
                cases.iter().zip(&placed).for_each(|(case, placed)| case.check_poisoned(0, placed.read()));
            });
        }
    }
    Ok(())
}

fn calls_after_a_failure_fill_all_their_outputs(suite: &Suite) -> Outcome {
    need(suite, StepKinds::NORM)?;
    for size in [1, 2] {
        let world = endless(suite.setup(size)).connect();
        let mut draw = world.draw(suite);
        let cases = Vec::from_iter((0..either(suite, 24, 8)).map(|rows| NormCase::new(draw.norm(rows, 333))));
        let stages = world.stages_for([&cases]);
        world.each(|player| {
            let placed = player.load(&stages, &cases);
            player.leave();
            assert_error(
                one_by_one(player, &cases, &placed).and(player.finish()),
                ErrorKind::Aborted,
                &["aborted"],
            );
            cases
                .iter()
                .zip(&placed)
                .for_each(|(case, placed)| case.check_poisoned(player.index, placed.read()));
        });
    }
    Ok(())
}
