//! The all-to-all whose counts are in device memory.

use weftline::hal::plan::StepKinds;
use weftline::{Buffers, DataType, DeviceCounts, ErrorKind, Group, Operation, Result};

use super::{
    abort_during, across_hosts, assert_fails_soon, either, need, need_graphs, on_one_host_and_two, record,
    replay, setups,
};
use crate::harness::{Outcome, Suite, tests};
use crate::model::{CountedCase, CountedSpec, Draw, Placement, Storage};
use crate::suite::failures::endless;
use crate::suite::{KIB, MIB, assert_error};
use crate::world::{Placed, Player, Setup};

tests! {
    AnyRanks: [any_counts_are_right, the_blocking_call_is_right],
    Threads: [
        counts_across_hosts_are_right,
        a_graph_replays_with_new_counts,
        bad_arguments_are_refused,
        a_negative_count_is_an_error,
        counts_beyond_the_input_are_an_error,
        counts_beyond_the_output_are_an_error,
        ranks_that_differ_get_a_mismatch,
        an_abort_fills_the_output_and_the_counts,
    ],
    Processes: [processes_are_right],
}

/// Hands the case's operation to `issue`.
fn lend(
    spec: &CountedSpec,
    placed: &Placed<'_>,
    issue: impl FnOnce(Operation<'_>) -> Result<()>,
) -> Result<()> {
    let (send, mut receive) = (placed.region::<i64>("send"), placed.region::<i64>("receive"));
    let counts = spec.row.into_iter().fold(DeviceCounts::new(&send, &mut receive), DeviceCounts::row);
    // SAFETY: the fields are in the stage's memory, and serve only this call.
    let buffers = unsafe { Buffers::raw(spec.data_type, placed.locate("input"), placed.locate("output")) };
    issue(Operation::all_to_all_counted(buffers, counts))
}

pub fn enqueue(player: &Player, spec: &CountedSpec, placed: &Placed<'_>) -> Result<()> {
    // SAFETY: the stream is live, and the stage outlives the call.
    lend(spec, placed, |operation| unsafe { player.enqueue(operation, player.stream) })
}

/// Makes `number` calls of any sort, several back to back, and then a long one.
fn verify_any(setup: &Setup<'_>, number: usize) {
    let (world, suite) = (setup.connect(), setup.suite);
    let mut draw = world.draw(suite);
    let mut specs = Vec::from_iter(
        [1, 100, 4 * KIB, 40 * KIB]
            .repeat(suite.cases(number / 4))
            .into_iter()
            .map(|bytes| draw.counted(bytes)),
    );
    specs.push(CountedSpec { counts: vec![vec![0; draw.size]; draw.size], ..draw.counted(1) });
    // One pair has nearly all the data.
    let mut lopsided = CountedSpec { data_type: DataType::U8, row: Some(1001), ..draw.counted(1) };
    lopsided.counts[0][draw.size - 1] = either(suite, 3 * MIB, MIB / 2) / 1001;
    let cases = Vec::from_iter(specs.into_iter().chain([lopsided]).map(CountedCase::new));
    let stages = world.stages_for(cases.chunks(6));
    world.each(|player| {
        for cases in cases.chunks(6) {
            let placed = player.load(&stages, cases);
            cases
                .iter()
                .zip(&placed)
                .try_for_each(|(case, placed)| enqueue(player, &case.spec, placed))
                .unwrap();
            player.finish().unwrap();
            cases.iter().zip(&placed).for_each(|(case, placed)| case.check(player.number(), placed.read()));
        }
    });
}

fn any_counts_are_right(suite: &Suite) -> Outcome {
    need(suite, StepKinds::DEVICE_COUNTS)?;
    for setup in setups(suite, &[1, 2, 3, 5, 8]) {
        verify_any(&Setup { max_workers: (setup.size == 5).then_some(2), ..setup }, 48);
    }
    Ok(())
}

fn counts_across_hosts_are_right(suite: &Suite) -> Outcome {
    need(suite, StepKinds::DEVICE_COUNTS)?;
    across_hosts(suite).iter().for_each(|setup| verify_any(setup, 24));
    Ok(())
}

fn processes_are_right(suite: &Suite) -> Outcome {
    need(suite, StepKinds::DEVICE_COUNTS)?;
    suite.in_processes(2, || verify_any(&suite.setup(2), 8))
}

/// A call of `f32` in which each rank has 5 rows of 4 for every rank, in buffers that hold just those.
pub fn plain(draw: &mut Draw) -> CountedSpec {
    CountedSpec {
        data_type: DataType::F32,
        row: Some(4),
        counts: vec![vec![5; draw.size]; draw.size],
        capacity: Some(20 * draw.size),
        placements: Placement::aligned(Storage::Ordinary, draw.size),
        ..draw.counted(1)
    }
}

fn the_blocking_call_is_right(suite: &Suite) -> Outcome {
    need(suite, StepKinds::DEVICE_COUNTS)?;
    let world = suite.setup(2).connect();
    let mut draw = world.draw(suite);
    let case = CountedCase::new(CountedSpec { counts: draw.counts(5), ..plain(&mut draw) });
    let stages = world.stages_for([[&case]]);
    world.each(|player| {
        let placed = player.load_one(&stages, &case);
        let (send, mut receive) = (placed.region::<i64>("send"), placed.region::<i64>("receive"));
        let (input, mut output) = (placed.region::<f32>("input"), placed.region::<f32>("output"));
        player
            .all_to_all_counted(&input, &mut output, DeviceCounts::new(&send, &mut receive).row(4))
            .unwrap();
        case.check(player.number(), placed.read());
    });
    Ok(())
}

fn a_graph_replays_with_new_counts(suite: &Suite) -> Outcome {
    need(suite, StepKinds::DEVICE_COUNTS)?;
    need_graphs(suite)?;
    for setup in on_one_host_and_two(suite) {
        let world = setup.connect();
        let mut draw = world.draw(suite);
        let most = either(suite, 4000, 500);
        let first = CountedSpec { capacity: Some(3 * most * 4), ..plain(&mut draw) };
        let other = |_| CountedSpec { counts: draw.counts(most), seed: draw.rng.u64(..), ..first.clone() };
        let cases = Vec::from_iter((0..suite.cases(40)).map(other).map(CountedCase::new));
        let recorded = CountedCase::new(first);
        let stages = world.stages_for([[&recorded]]);
        let graphs = world.each(|player| {
            let placed = player.load_one(&stages, &recorded);
            let graph = record(player, || enqueue(player, &recorded.spec, &placed));
            placed.check_untouched();
            graph
        });
        world.each(|player| {
            for case in &cases {
                let placed = player.load_one(&stages, case);
                replay(player, &*graphs[player.index]).unwrap();
                case.check(player.index, placed.read());
            }
        });
    }
    Ok(())
}

fn bad_arguments_are_refused(suite: &Suite) -> Outcome {
    need(suite, StepKinds::DEVICE_COUNTS)?;
    let world = suite.setup(3).connect();
    let case @ CountedCase { spec, .. } = &CountedCase::new(plain(&mut world.draw(suite)));
    let stages = world.stages_for([[case]]);
    world.each(|player| {
        let all = player.load_one(&stages, case);
        let refuses = |spec: &CountedSpec, placed: Placed<'_>, words: &[&str]| {
            assert_error(enqueue(player, spec, &placed), ErrorKind::InvalidArgument, words);
        };
        let in_group = |has_company: bool| {
            lend(spec, &all, |operation| {
                let mut group = Group::new();
                for operation in [operation].into_iter().chain(has_company.then(Operation::barrier)) {
                    // SAFETY: the stream is live.
                    unsafe { group.add_on(player, operation, player.stream) };
                }
                // SAFETY: the stage outlives the call.
                unsafe { group.enqueue() }
            })
        };
        // Only one rank makes the bad calls, so a refusal that waited for a peer would hang.
        if player.index == 0 {
            refuses(spec, all.resized("send", 2), &["counts", "2", "3"]);
            refuses(spec, all.resized("receive", 4), &["counts", "4", "3"]);
            refuses(&CountedSpec { row: Some(0), ..spec.clone() }, all.clone(), &["row"]);
            for (name, other, offset) in [
                ("output", "input", 0),
                ("output", "input", 16),
                ("receive", "send", 8),
                ("receive", "input", 0),
                ("send", "output", 0),
            ] {
                refuses(spec, all.moved(name, other, offset), &["overlap"]);
            }
            refuses(spec, all.moved("send", "send", 4), &["aligned"]);
            assert_error(in_group(true), ErrorKind::InvalidArgument, &["group"]);
        }
        player.finish().unwrap();
        all.check_untouched();
        in_group(false).and(player.finish()).unwrap();
        case.check(player.index, all.read());
    });
    Ok(())
}

/// Makes a call that fails on `culprit` after `change`, on two hosts and, unless the run is quick, on one.
/// Another rank's call may end well.
fn verify_fault(suite: &Suite, change: impl Fn(&mut CountedSpec), culprit: usize, words: &[&str]) -> Outcome {
    need(suite, StepKinds::DEVICE_COUNTS)?;
    for setup in on_one_host_and_two(suite).into_iter().skip(either(suite, 0, 1)) {
        let world = endless(setup).connect();
        let mut spec = plain(&mut world.draw(suite));
        change(&mut spec);
        let case = CountedCase::new(spec);
        let stages = world.stages_for([[&case]]);
        world.each(|player| {
            let placed = player.load_one(&stages, &case);
            let outcome = enqueue(player, &case.spec, &placed).and(player.finish());
            assert!(outcome.is_err() || player.index != culprit, "the call has ended well");
            assert_fails_soon(player, outcome, ErrorKind::InvalidArgument, words);
            match placed.read() {
                found if player.index == culprit || found.is_poisoned("output") => case.check_poisoned(found),
                found => case.check(player.index, found),
            }
        });
    }
    Ok(())
}

fn a_negative_count_is_an_error(suite: &Suite) -> Outcome {
    // Both the sender and the receiver see the count, and either may be the first to report it.
    verify_fault(suite, |spec| spec.bad_count = Some((1, 2, -3)), 1, &["negative: -3"])
}

fn counts_beyond_the_input_are_an_error(suite: &Suite) -> Outcome {
    verify_fault(
        suite,
        |spec| (spec.counts[1][2], spec.counts[0][2]) = (6, 4),
        1,
        &["64 elements", "input has 60", "rank 1"],
    )?;
    // As elements this is 2^64, which must not wrap around to none. It is too much for both buffers, so either is named.
    verify_fault(
        suite,
        |spec| spec.bad_count = Some((1, 1, 1 << 62)),
        1,
        &["counts add up to", "has 60", "rank 1"],
    )
}

fn counts_beyond_the_output_are_an_error(suite: &Suite) -> Outcome {
    verify_fault(suite, |spec| spec.counts[1] = vec![4, 5, 6], 2, &["64 elements", "output has 60", "rank 2"])
}

fn ranks_that_differ_get_a_mismatch(suite: &Suite) -> Outcome {
    need(suite, StepKinds::DEVICE_COUNTS)?;
    let changes: [(fn(&mut CountedSpec), _); 2] = [
        (|odd| odd.row = Some(2), ["rows of 4", "rows of 2"]),
        (|odd| odd.data_type = DataType::I32, ["f32", "i32"]),
    ];
    for (setup, (change, words)) in on_one_host_and_two(suite).into_iter().zip(changes) {
        let world = endless(setup).connect();
        let most = plain(&mut world.draw(suite));
        let mut odd = most.clone();
        change(&mut odd);
        let cases = [most, odd].map(CountedCase::new);
        let stages = world.stages_for(cases.chunks(1));
        world.each(|player| {
            let case = &cases[player.index / 2];
            let placed = player.load_one(&stages, case);
            let outcome = enqueue(player, &case.spec, &placed).and(player.finish());
            assert_fails_soon(player, outcome, ErrorKind::Mismatch, &words);
            case.check_poisoned(placed.read());
        });
    }
    Ok(())
}

fn an_abort_fills_the_output_and_the_counts(suite: &Suite) -> Outcome {
    need(suite, StepKinds::DEVICE_COUNTS)?;
    for setup in suite.linked_and_networked(2) {
        let world = endless(setup).connect();
        let case = CountedCase::new(plain(&mut world.draw(suite)));
        let stages = world.stages_for([[&case]]);
        // The second call comes after the failure.
        abort_during(&world, |player| {
            for _ in 0..2 {
                let placed = player.load_one(&stages, &case);
                let outcome = enqueue(player, &case.spec, &placed).and(player.finish());
                assert_error(outcome, ErrorKind::Aborted, &["aborted"]);
                case.check_poisoned(placed.read());
            }
        });
    }
    Ok(())
}
