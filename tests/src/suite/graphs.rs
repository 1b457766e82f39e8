//! Calls recorded as graphs.

use std::sync::Arc;
use std::time::Duration;

use weftline::hal::Device;
use weftline::hal::exec::Recording;
use weftline::{Algorithm, DataType, ErrorKind, Operation, Operator, Result, Stream};

use super::collectives::forms;
use super::{KIB, MIB, assert_error};
use crate::harness::{Outcome, Suite, tests};
use crate::model::{Case, Form, Storage};
use crate::world::{Batch, Player, Setup, Stage, World, stream};

tests! {
    Threads: [
        shapes_first_seen_in_capture_replay_with_fresh_results,
        replays_work_over_the_network,
        a_replay_wakes_a_network_that_has_gone_idle,
        a_large_group_replays,
        a_graph_outlives_the_plan_cache,
        a_graph_outlives_its_registrations_and_communicator,
        a_replay_after_an_abort_ends_without_its_peers,
        replays_and_eager_calls_run_in_the_order_issued,
    ],
}

/// One rank's graph.
struct Graph {
    recording: Box<dyn Recording>,
    device: Arc<dyn Device>,
    stream: Stream,
}

impl Graph {
    fn start(&self) {
        // SAFETY: the stream is live, and tests keep their stages until the replay has ended.
        unsafe { self.recording.replay(self.stream) }.unwrap();
    }

    fn finish(&self) {
        // SAFETY: the stream is live.
        unsafe { self.device.executor().synchronize(self.stream) }.unwrap();
    }
}

/// Cases that every rank has recorded.
struct Recorded {
    graphs: Vec<Graph>,
    stages: Vec<Stage>,
    cases: Vec<Case>,
}

impl Recorded {
    fn new(world: &World, cases: Vec<Case>, issue: fn(&Batch<'_>, &Player) -> Result<()>) -> Self {
        let stages = world.stages(&cases);
        let graphs = world.each(|player| {
            let (batch, device) = (stages[player.index].load(&cases), player.device().clone());
            let recorder = device.executor().recorder().unwrap();
            // SAFETY: the stream is live, and is not the default one.
            let recording = unsafe { recorder.record(player.stream, &mut || issue(&batch, player)) }.unwrap();
            player.finish().unwrap();
            batch.check_untouched();
            Graph { recording, device, stream: player.stream }
        });
        Self { graphs, stages, cases }
    }

    /// Replays on all ranks, with values that depend on `round`, and checks the results.
    fn replay(&self, round: u64) {
        let cases: Vec<Case> = self.cases.iter().map(|case| case.refreshed(round)).collect();
        std::thread::scope(|scope| {
            for (graph, stage) in self.graphs.iter().zip(&self.stages) {
                scope.spawn(|| {
                    let batch = stage.load(&cases);
                    graph.start();
                    graph.finish();
                    batch.check();
                });
            }
        });
    }
}

fn need_graphs(suite: &Suite) -> Outcome {
    suite.device(0).executor().recorder()?;
    Ok(())
}

/// Records calls of every form, and replays them between calls that are not recorded.
fn verify_replays(setup: &Setup<'_>) {
    let (world, forms) = (setup.connect(), forms(setup));
    let mut draw = world.draw(setup.suite);
    let recorded =
        Recorded::new(&world, draw.several(&forms, 28, 0..=MIB), |batch, player| batch.enqueue(player));
    for round in 0..setup.suite.cases(2) as u64 {
        recorded.replay(2 * round);
        recorded.replay(2 * round + 1);
        world.verify(&draw.several(&forms, 3, 0..=64 * KIB));
    }
}

fn shapes_first_seen_in_capture_replay_with_fresh_results(suite: &Suite) -> Outcome {
    need_graphs(suite)?;
    let setups = [suite.setup(2), suite.setup(8), suite.setup(3).forcing(Algorithm::Ring).with_workers(2)];
    setups[..suite.cases(3)].iter().for_each(verify_replays);
    Ok(())
}

fn replays_work_over_the_network(suite: &Suite) -> Outcome {
    need_graphs(suite)?;
    verify_replays(&suite.setup(0).in_domains(&[0, 0, 1]));
    Ok(())
}

fn a_replay_wakes_a_network_that_has_gone_idle(suite: &Suite) -> Outcome {
    need_graphs(suite)?;
    let world = suite.setup(2).net_only().connect();
    let cases = world.draw(suite).several(&Form::ALL, 4, 0..=512 * KIB);
    let recorded = Recorded::new(&world, cases, |batch, player| batch.enqueue_together(player));
    for round in 0..2 {
        std::thread::sleep(Duration::from_millis(1300));
        recorded.replay(round);
    }
    Ok(())
}

fn a_large_group_replays(suite: &Suite) -> Outcome {
    need_graphs(suite)?;
    let world = suite.setup(4).connect();
    let cases = world.draw(suite).several(&Form::ALL, 140, 0..=64 * KIB);
    let recorded = Recorded::new(&world, cases, |batch, player| batch.enqueue_together(player));
    (0..3).for_each(|round| recorded.replay(round));
    Ok(())
}

fn a_graph_outlives_the_plan_cache(suite: &Suite) -> Outcome {
    need_graphs(suite)?;
    let world = suite.setup(2).connect();
    let mut draw = world.draw(suite);
    let recorded =
        Recorded::new(&world, draw.several(&Form::ALL, Form::ALL.len(), 0..=MIB), |batch, player| {
            batch.enqueue(player)
        });
    recorded.replay(0);
    let other = |count| draw.case(Form::AllReduce, DataType::U8, Operator::Max, count);
    world.verify(&(1..=1100).map(other).collect::<Vec<_>>());
    recorded.replay(1);
    Ok(())
}

fn a_graph_outlives_its_registrations_and_communicator(suite: &Suite) -> Outcome {
    need_graphs(suite)?;
    for setup in suite.linked_and_networked(3) {
        let world = setup.connect();
        let cases = world.draw(suite).several(&Form::ALL, Form::ALL.len(), 256 * KIB..=2 * MIB);
        let cases = cases.into_iter().map(|case| case.stored(Storage::Registered)).collect();
        let mut recorded = Recorded::new(&world, cases, |batch, player| batch.enqueue(player));
        recorded.stages.iter_mut().for_each(|stage| stage.registration = None);
        recorded.replay(0);
        drop(world);
        recorded.replay(1);
    }
    Ok(())
}

fn a_replay_after_an_abort_ends_without_its_peers(suite: &Suite) -> Outcome {
    need_graphs(suite)?;
    // A replay that waited for its peer would outlast the watchdog.
    let world = Setup { timeout: suite.options.timeout() * 100, ..suite.setup(2) }.connect();
    let cases = world.draw(suite).several(&[Form::AllReduce, Form::AllGather], 6, KIB..=MIB);
    let recorded = Recorded::new(&world, cases, |batch, player| batch.enqueue(player));
    recorded.replay(0);
    world.players[0].abort();
    let batch = recorded.stages[0].load(&recorded.cases);
    recorded.graphs[0].start();
    assert_error(world.players[0].finish(), ErrorKind::Aborted, &["aborted"]);
    batch.check_poisoned();
    Ok(())
}

fn replays_and_eager_calls_run_in_the_order_issued(suite: &Suite) -> Outcome {
    need_graphs(suite)?;
    // A barrier whose last rank is late holds up one stream of each of the other two.
    let (world, delay) = (suite.setup(2).with_workers(4).connect(), suite.setup(3).connect());
    let mut draw = world.draw(suite);
    let mut alike = || vec![draw.case(Form::AllReduce, DataType::F32, Operator::Sum, 1000); 2];
    let (recorded, eager) = (Recorded::new(&world, alike(), |batch, player| batch.enqueue(player)), alike());
    let stages = world.stages(&eager);
    let spare = world.each(|player| stream(player.device(), 3 + player.index));
    for replays_first in [false, true] {
        let batches = world.each(|player| {
            (stages[player.index].load(&eager), recorded.stages[player.index].load(&recorded.cases))
        });
        for (rank, player) in world.players.iter().enumerate() {
            // SAFETY: the streams live as long as the process, and a barrier has no buffers.
            unsafe { delay.players[rank].enqueue(Operation::barrier(), [spare[rank], player.stream][rank]) }
                .unwrap();
            let issue =
                || (0..2).for_each(|case| batches[rank].0.enqueue_one(case, player, spare[rank]).unwrap());
            if replays_first {
                recorded.graphs[rank].start();
                issue();
            } else {
                issue();
                recorded.graphs[rank].start();
            }
        }
        std::thread::sleep(Duration::from_millis(200));
        delay.players[2].call(Operation::barrier()).unwrap();
        world.each(|player| {
            // SAFETY: the stream lives as long as the process.
            unsafe { player.synchronize(spare[player.index]) }.and(player.finish()).unwrap();
            batches[player.index].0.check();
            batches[player.index].1.check();
        });
    }
    Ok(())
}
