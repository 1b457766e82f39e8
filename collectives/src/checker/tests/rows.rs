//! The plans that normalise rows and that route tokens.

use weftline_hal_core::plan::{Action, Lane, Norm, Plan, Routing, Step};

use super::*;
use crate::checker::Defect;

fn with_rows(mut limits: Limits) -> Limits {
    limits.steps |= StepKinds::NORM | StepKinds::EXPERTS;
    limits
}

/// A GPU with short pieces and long rounds.
fn large_gpu(workers: u32) -> Limits {
    let mut limits = with_rows(gpu(workers));
    (limits.piece_size, limits.round_size) = (Bytes::kib(2), Bytes::kib(512));
    limits
}

fn norm_case(world: &mut World, rows: usize, width: usize, in_place: bool) -> Result<Case> {
    let shape = CallShape { row: Some(Count(width)), ..shape(Collective::AllReduce, rows * width) };
    Ok(Case::collective(&shape, &world.schedules(&shape)?, |_, _| rows * width, |_| in_place, false))
}

fn steps_of(case: &Case, rank: usize) -> &[Step] {
    case.tasks[rank].as_ref().unwrap().route.plan.lanes()[0].steps()
}

fn changed(case: &Case, change: impl Fn(&mut Vec<Step>), ranks: impl Iterator<Item = usize>) -> Case {
    let mut result = case.clone();
    for rank in ranks {
        let mut steps = steps_of(case, rank).to_vec();
        change(&mut steps);
        result.tasks[rank].as_mut().unwrap().route.plan = Arc::new(Plan::new(vec![Lane::new(steps)]));
    }
    result
}

#[test]
fn every_algorithm_normalises_each_row_whole() {
    let sizes =
        [(0, 64), (1, 1), (5, 3), (1, 4096), (7, 8192), (1000, 7), (333, 5001), (3, 32768), (200, 32768)];
    for domains in &small_worlds() {
        for (limits, kind) in [(cpu(), LinkKind::SharedMemory), (gpu(3), LinkKind::NvSwitch)] {
            for forced in forcings() {
                let mut world = World::new(uniform(domains, kind), with_rows(limits), forced);
                let mut all = Vec::new();
                for (index, (rows, width)) in sizes.into_iter().enumerate() {
                    match norm_case(&mut world, rows, width, index % 2 == 0) {
                        Ok(case) => all.push(case),
                        Err(error) => {
                            assert!(forced.is_some(), "{rows} rows of {width} in {domains:?}: {error}")
                        }
                    }
                }
                if let Err(flaw) = world.check(&all) {
                    panic!("{forced:?} over {kind} in {domains:?}: {flaw}");
                }
            }
        }
    }
}

#[test]
fn the_widest_rows_fit_the_default_scratch_of_large_jobs() {
    for (hosts, each) in [(1, 8), (1, 72), (2, 8), (16, 1), (16, 8), (2, 72)] {
        let domains: Vec<u32> = (0..hosts * each).map(|rank| rank / each).collect();
        let mut world = World::new(uniform(&domains, LinkKind::NvSwitch), with_rows(gpu(32)), None);
        for rows in [1, 8192] {
            let shape = CallShape { row: Some(Count(32768)), ..shape(Collective::AllReduce, rows * 32768) };
            if let Err(error) = world.planners[0].collective(&shape) {
                panic!("{rows} rows on {hosts} hosts of {each}: {error}");
            }
        }
    }
}

#[test]
fn the_widest_rows_fit_the_many_channels_of_ranks_that_share_a_gpu() {
    for size in 2..=8 {
        for multiprocessors in [108, 132, 148, 188] {
            let topology = uniform(&vec![0; size], LinkKind::SameDevice);
            let mut world = World::new(topology, large_gpu((multiprocessors - 4) / size as u32), None);
            let cases = [1, 100].map(|rows| norm_case(&mut world, rows, 32768, false).unwrap());
            world.check(&cases).unwrap();
        }
    }
}

#[test]
fn a_large_call_in_a_wide_domain_is_never_one_shot() {
    let mut world = World::new(uniform(&[0; 72], LinkKind::NvSwitch), with_rows(gpu(32)), None);
    for width in [2048, 4096, 6144, 8192] {
        let shape = CallShape { row: Some(Count(width)), ..shape(Collective::AllReduce, 8192 * width) };
        assert_ne!(world.planners[0].collective(&shape).unwrap().algorithm, Algorithm::OneShot, "{width}");
    }
}

#[test]
fn a_large_call_measures_each_row_once() {
    for size in [2, 4, 8] {
        let shared = (large_gpu(128 / size as u32), LinkKind::SameDevice);
        for (limits, kind) in [(cpu(), LinkKind::SharedMemory), (large_gpu(32), LinkKind::NvSwitch), shared] {
            let mut world = World::new(uniform(&vec![0; size], kind), with_rows(limits), None);
            let cases = [2048, 4096].map(|width| norm_case(&mut world, 1024, width, false).unwrap());
            for (case, rank) in cases.iter().flat_map(|case| (0..size).map(move |rank| (case, rank))) {
                let measured = steps_of(case, rank).iter().flat_map(|step| match &step.action {
                    Action::Normalize(Norm::Measure, transfers) => &transfers[..],
                    _ => &[],
                });
                assert_eq!(measured.map(|transfer| transfer.extent.0).collect::<Vec<_>>(), [rank as u32]);
            }
        }
    }
}

#[test]
fn a_norm_that_is_dropped_repeated_or_of_the_wrong_kind_is_caught() {
    let mut world =
        World::new(uniform(&[0; 4], LinkKind::NvSwitch), with_rows(gpu(1)), Some(Algorithm::TwoShot));
    let case = norm_case(&mut world, 512, 4096, false).unwrap();
    let norms: Vec<_> = (steps_of(&case, 1).iter().enumerate())
        .filter_map(|(index, step)| matches!(step.action, Action::Normalize(..)).then_some(index))
        .collect();
    assert_eq!(norms.len(), 2);
    for index in norms {
        let swap = |steps: &mut Vec<Step>| {
            let Action::Normalize(norm, _) = &mut steps[index].action else { unreachable!() };
            *norm = if *norm == Norm::Measure { Norm::Apply } else { Norm::Measure };
        };
        let dropped = changed(&case, |steps| drop(steps.remove(index)), 1..2);
        let repeated = changed(&case, |steps| steps.insert(index, steps[index].clone()), 1..2);
        for broken in [dropped, repeated, changed(&case, swap, 1..2)] {
            assert!(world.check(&[broken]).is_err());
        }
    }
    let mut cut = case.clone();
    cut.tasks.iter_mut().flatten().for_each(|task| task.route.chunk.0 -= 4);
    assert_eq!(world.check(&[cut]).unwrap_err().defect, Defect::Wrong);
}

fn routing_cases(world: &mut World, volume: usize) -> Vec<Case> {
    use Routing::*;
    let (dispatch, combine) = ([SendTokens, ReceiveTokens], [SendRows, ReceiveRows]);
    let case = |routing| {
        let schedules = world.planners.iter_mut().map(|planner| planner.routing(routing, volume).clone());
        Case::routing(routing, schedules)
    };
    [dispatch, dispatch, combine, combine, dispatch, combine].into_iter().flatten().map(case).collect()
}

#[test]
fn dispatches_and_combines_follow_each_other_with_no_race() {
    for domains in [&[0][..], &[0, 0], &[0; 9], &[0, 1, 2], &[0, 1, 0, 1, 1]] {
        for (limits, kind) in [(cpu(), LinkKind::SharedMemory), (gpu(3), LinkKind::NvSwitch)] {
            for volume in [0, 1 << 30] {
                let mut world = World::new(uniform(domains, kind), with_rows(limits), None);
                let cases = routing_cases(&mut world, volume);
                world.check(&cases).unwrap();
            }
        }
    }
}

#[test]
fn every_flag_of_routing_is_needed() {
    let mut world = World::new(uniform(&[0; 3], LinkKind::SharedMemory), with_rows(cpu()), None);
    let cases = routing_cases(&mut world, 0);
    let mut dropped = 0;
    for call in [1, 5] {
        let steps = steps_of(&cases[call], 0);
        for index in (0..steps.len()).filter(|&index| matches!(steps[index].action, Action::Wait(..))) {
            let mut broken = cases.clone();
            // The later flags go too, since each also proves what the one before it does.
            broken[call] = changed(&cases[call], |steps| steps.truncate(index), 0..3);
            assert_eq!(world.check(&broken).unwrap_err().defect, Defect::Race);
            dropped += 1;
        }
    }
    assert_eq!(dropped, 4);
}
