//! The CUDA backend as a guest of a program that uses the driver by itself, here through cudarc.

use std::sync::Arc;

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaStream, result};
use weftline::{Address, Buffers, Bytes, DataType, Operation, Operator, Stream};

use super::KIB;
use crate::harness::{Outcome, Skip, Suite, tests};
use crate::model::Form;
use crate::world::{Player, World};

tests! {
    Threads: [
        calls_are_ordered_on_the_callers_stream_and_buffers,
        the_current_context_is_left_alone,
        a_capture_in_global_mode_replays,
    ],
}

const COUNT: usize = 300_001;

/// cudarc panics where there is no driver, so nothing may touch it before this has passed.
pub(super) fn need_cuda(suite: &Suite) -> Outcome {
    if suite.backend.name() == "cuda" { Ok(()) } else { Err(Skip("it is about the cuda backend".into())) }
}

/// What one rank's program owns: a stream in the primary context, and two buffers from `cuMemAlloc`.
struct Client {
    stream: Arc<CudaStream>,
    input: u64,
    output: u64,
}

impl Client {
    fn all(suite: &Suite, world: &World) -> Vec<Self> {
        world.each(|player| {
            let context = CudaContext::new(player.index % suite.backend.device_count().unwrap()).unwrap();
            let stream = context.new_stream().unwrap();
            // SAFETY: the context is current, and the memory is written before it is read.
            let [input, output] = [(); 2].map(|()| unsafe { result::malloc_sync(4 * COUNT) }.unwrap());
            Self { stream, input, output }
        })
    }

    fn values(rank: usize, round: usize) -> impl Iterator<Item = f32> {
        (0..COUNT).map(move |index| ((index + round) % 1021 * (rank + 1)) as f32)
    }

    /// Queues a copy of this round's values to the input.
    fn upload(&self, rank: usize, round: usize) {
        let values: Vec<f32> = Self::values(rank, round).collect();
        self.stream.context().bind_to_thread().unwrap();
        // SAFETY: the values fit, and the driver has staged pageable memory by the time it returns.
        unsafe { result::memcpy_htod_async(self.input, &values, self.stream.cu_stream()) }.unwrap();
    }

    fn all_reduce(&self, player: &Player) {
        // SAFETY: the stream and the buffers are the client's, which outlives the calls.
        unsafe {
            let buffers =
                Buffers::raw(DataType::F32, (Address(self.input), COUNT), (Address(self.output), COUNT));
            player.enqueue(
                Operation::all_reduce(buffers, Operator::Sum),
                Stream(self.stream.cu_stream() as usize),
            )
        }
        .unwrap();
    }

    fn check(&self, player: &Player, round: usize) {
        let mut found = vec![f32::NAN; COUNT];
        self.stream.synchronize().unwrap();
        player.status().unwrap();
        // SAFETY: the output has as many elements, and the copy ends while `found` is borrowed.
        unsafe { result::memcpy_dtoh_async(&mut found, self.output, self.stream.cu_stream()) }.unwrap();
        self.stream.synchronize().unwrap();
        let expected = Self::values(player.size() * (player.size() + 1) / 2 - 1, round);
        assert_eq!(
            expected.zip(found).position(|(expected, found)| expected != found),
            None,
            "round {round}"
        );
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let _ = self.stream.context().bind_to_thread();
        // SAFETY: the memory is the client's, and freeing waits for the device.
        let _ = unsafe { result::free_sync(self.input).and(result::free_sync(self.output)) };
    }
}

fn calls_are_ordered_on_the_callers_stream_and_buffers(suite: &Suite) -> Outcome {
    need_cuda(suite)?;
    let world = suite.setup(2).connect();
    let clients = Client::all(suite, &world);
    let run = |round| {
        world.each(|player| clients[player.index].upload(player.index, round));
        world.each(|player| {
            clients[player.index].all_reduce(player);
            clients[player.index].check(player, round);
        });
    };
    run(0);
    let _registrations = world.each(|player| {
        [clients[player.index].input, clients[player.index].output].map(|address| {
            // SAFETY: the clients are dropped after the registrations.
            let registration = unsafe { player.register(Address(address), Bytes(4 * COUNT)) }.unwrap();
            registration.zero_copy().unwrap();
            registration
        })
    });
    run(1);
    Ok(())
}

fn the_current_context_is_left_alone(suite: &Suite) -> Outcome {
    need_cuda(suite)?;
    // One rank, so that all of set-up, the calls and tear-down happen on the one thread.
    let exercise = || {
        let before = result::ctx::get_current().unwrap();
        let unchanged =
            |after: &str| assert_eq!(result::ctx::get_current().unwrap(), before, "after {after}");
        let id = weftline::UniqueId::loopback().unwrap();
        let world = World::new(vec![suite.setup(1).builder().connect(id, 0, 1).unwrap()], None, false);
        unchanged("connecting");
        let (player, cases) =
            (&world.players[0], world.draw(suite).several(&Form::ALL, Form::ALL.len(), KIB..=KIB));
        let stage = crate::world::Stage::new(player, 64 * KIB);
        unchanged("allocating");
        let batch = stage.load(&cases);
        batch.enqueue(player).unwrap();
        unchanged("queueing calls");
        player.finish().unwrap();
        batch.check();
        player.abort();
        drop(stage);
        drop(world);
        unchanged("tearing down");
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            assert_eq!(result::ctx::get_current().unwrap(), None);
            exercise();
            let context = CudaContext::new(0).unwrap();
            context.bind_to_thread().unwrap();
            exercise();
        });
    });
    Ok(())
}

/// In this mode, which is PyTorch's, a call that could synchronise ends the capture, from any thread.
fn a_capture_in_global_mode_replays(suite: &Suite) -> Outcome {
    need_cuda(suite)?;
    let world = suite.setup(2).connect();
    let clients = Client::all(suite, &world);
    let ranks = || clients.iter().zip(&world.players);
    let capture = |(client, player): (&Client, &Player)| {
        client.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        client.all_reduce(player);
        // The communicators' own threads get time to do whatever they do.
        std::thread::sleep(std::time::Duration::from_millis(150));
        let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        let graph = client.stream.end_capture(flags).unwrap().unwrap();
        graph.upload().unwrap();
        graph
    };
    let graphs: Vec<_> = ranks().map(capture).collect();
    for round in 0..3 {
        ranks().for_each(|(client, player)| client.upload(player.index, round));
        graphs.iter().for_each(|graph| graph.launch().unwrap());
        ranks().for_each(|(client, player)| client.check(player, round));
    }
    Ok(())
}
