//! The operations of inference on cudarc's slices and streams. The values are small, so every result is exact.

use std::sync::Arc;

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DeviceRepr};
use weftline::cuda::{DeviceCounts, ExpertRows, OnStream, RmsNorm, Scale};
use weftline::{Communicator, ErrorKind, ExpertShape, F8E4M3};

use super::assert_error;
use super::cuda::need_cuda;
use crate::harness::{Outcome, Suite, tests};

tests! {
    Processes: [
        the_fused_norm_works_in_every_form,
        experts_work_whole_and_in_halves,
        a_dispatch_quantises,
        counts_come_from_a_slice,
        a_captured_layer_replays_with_new_choices,
    ],
}

/// One of two ranks. The slices belong to another stream than the calls.
struct Client {
    communicator: Communicator,
    rank: usize,
    home: Arc<CudaStream>,
    stream: Arc<CudaStream>,
}

impl Client {
    /// The ranks are processes, because cudarc may wait for the whole device when it frees a slice.
    fn on_two_ranks(suite: &Suite, body: impl FnOnce(&Self, OnStream<'_>)) -> Outcome {
        need_cuda(suite)?;
        suite.in_processes(2, || {
            let context = CudaContext::new(0).unwrap();
            let communicator = suite.setup(2).builder().device(0).connect_from_env().unwrap();
            let [home, stream] = [(); 2].map(|()| context.new_stream().unwrap());
            let client = Self { rank: communicator.rank().index(), communicator, home, stream };
            let calls = OnStream::new(&client.communicator, &client.stream).unwrap();
            body(&client, calls);
            calls.completion().unwrap().wait().unwrap();
        })
    }

    fn slice<T: DeviceRepr>(&self, values: &[T]) -> CudaSlice<T> {
        self.home.clone_htod(values).unwrap()
    }

    /// Only the loans order this read after the calls.
    fn read<T: DeviceRepr>(&self, slice: &CudaSlice<T>) -> Vec<T> {
        let values = self.home.clone_dtoh(slice).unwrap();
        self.home.synchronize().unwrap();
        values
    }

    fn read_codes(&self, slice: &CudaSlice<u8>) -> Vec<f32> {
        self.read(slice).into_iter().map(|code| F8E4M3(code).to_f32()).collect()
    }
}

fn the_fused_norm_works_in_every_form(suite: &Suite) -> Outcome {
    Client::on_two_ranks(suite, |client, calls| {
        // The sums are two rows, whose mean squares are 4 and 16.
        let input = || client.slice(&[[3.0_f32, 1.0, 5.0, 1.0], [-1.0, -3.0, -1.0, 3.0]][client.rank]);
        let (weight, mut output) = (client.slice(&[7.0_f32, 3.0, 5.0]), client.slice(&[0.0; 4]));
        let weight = weight.slice(..2);
        let norm = || RmsNorm::new(&weight, 0.0);
        calls.all_reduce_rmsnorm(&input(), &mut output, norm()).unwrap();
        assert_eq!(client.read(&output), [7.0, -3.0, 7.0, 3.0]);

        // The mean squares are now 1 and 1, which the epsilon brings to 4.
        let (mut data, mut residual) = (input(), client.slice(&[-3.0, 1.0, -3.0, -5.0]));
        let with_all = RmsNorm::new(&weight, 3.0).bias(1.0).residual(&mut residual);
        calls.all_reduce_rmsnorm_in_place(&mut data, with_all).unwrap();
        assert_eq!(client.read(&residual), [-1.0, -1.0, 1.0, -1.0]);
        assert_eq!(client.read(&data), [-4.0, -2.0, 4.0, -2.0]);

        let (mut codes, mut scales) = (client.slice(&[0; 4]), client.slice(&[0.0; 2]));
        let quarter = client.slice(&[0.25]);
        for (scale, factor) in
            [(Scale::fixed(0.5), 2.0), (Scale::at(&quarter), 4.0), (Scale::per_row(&mut scales), 64.0)]
        {
            calls.all_reduce_rmsnorm_fp8(&input(), norm(), &mut codes, scale).unwrap();
            assert_eq!(client.read_codes(&codes), [7.0, -3.0, 7.0, 3.0].map(|value| value * factor));
        }
        assert_eq!(client.read(&scales), [1.0 / 64.0; 2]);

        let refusal = calls.all_reduce_rmsnorm(&input().slice(..3), &mut output.slice_mut(..3), norm());
        assert_error(refusal, ErrorKind::InvalidArgument, &["3"]);
    })
}

fn experts_work_whole_and_in_halves(suite: &Suite) -> Outcome {
    Client::on_two_ranks(suite, |client, calls| {
        let rank = client.rank;
        let experts = client.communicator.experts::<f32>(ExpertShape::new(4, 2, 1, 2)).unwrap();
        let choices = [[3_i32, 0, 1, -1], [0, 2, 2, 3]][rank];
        for in_halves in [false, true] {
            let tokens = client.slice(&[[1.0, 2.0], [3.0, 4.0]][rank]);
            let (mut rows, mut counts) = (client.slice(&[0.0; 4]), client.slice(&[0; 2]));
            let received = ExpertRows::new(&mut rows, &mut counts);
            if in_halves {
                calls.dispatch_send(&experts, &tokens, &client.slice(&choices.map(i64::from))).unwrap();
                drop(tokens);
                calls.dispatch_receive(&experts, received).unwrap();
            } else {
                calls.dispatch(&experts, &tokens, &client.slice(&choices), received).unwrap();
            }
            let expected: &[f32] = [&[1.0, 3.0, 2.0][..], &[3.0, 4.0, 1.0, 4.0]][rank];
            assert_eq!(client.read(&rows)[..expected.len()], *expected);
            assert_eq!(client.read(&counts), [[2, 1], [2, 2]][rank]);

            let answers = client.slice(&[[10.0, 20.0, 30.0, 0.0], [40.0, 50.0, 60.0, 70.0]][rank]);
            let (weights, mut output) = (client.slice(&[1.0, 2.0, 3.0, 4.0]), client.slice(&[0.0; 2]));
            if in_halves {
                calls.combine_send(&experts, &answers).unwrap();
                drop(answers);
                calls.combine_receive(&experts, &weights, &mut output).unwrap();
            } else {
                calls.combine(&experts, &answers, &weights, &mut output).unwrap();
            }
            assert_eq!(client.read(&output), [[80.0, 90.0], [100.0, 430.0]][rank]);
        }
    })
}

fn a_dispatch_quantises(suite: &Suite) -> Outcome {
    Client::on_two_ranks(suite, |client, calls| {
        let experts = client.communicator.experts::<f32>(ExpertShape::new(2, 1, 128, 1).fp8()).unwrap();
        let peer = 1 - client.rank;
        let token = client.slice(&[[7.0, -3.5], [-14.0, 7.0]][client.rank].repeat(64));
        let (mut codes, mut scales) = (client.slice(&[0; 128]), client.slice(&[0.0]));
        let mut counts = client.slice(&[0]);
        let rows = ExpertRows::fp8(&mut codes, &mut scales, &mut counts);
        calls.dispatch(&experts, &token, &client.slice(&[peer as i32]), rows).unwrap();
        assert_eq!(client.read_codes(&codes), [[448.0, -224.0], [-448.0, 224.0]][peer].repeat(64));
        assert_eq!(client.read(&scales), [[1.0 / 64.0, 1.0 / 32.0][peer]]);
        assert_eq!(client.read(&counts), [1]);
    })
}

fn counts_come_from_a_slice(suite: &Suite) -> Outcome {
    Client::on_two_ranks(suite, |client, calls| {
        let rank = client.rank;
        let input = client.slice(&[[1_i32, 2, 3, 4, 5, 6], [7, 8, 9, 10, 11, 12]][rank]);
        let send = client.slice(&[[1_i64, 2], [0, 1]][rank]);
        let (mut output, mut receive) = (client.slice(&[0; 6]), client.slice(&[-1; 2]));
        calls.all_to_all_counted(&input, &mut output, DeviceCounts::new(&send, &mut receive).row(2)).unwrap();
        drop((input, send));
        assert_eq!(client.read(&receive), [[1, 0], [2, 1]][rank]);
        assert_eq!(client.read(&output), [[1, 2, 0, 0, 0, 0], [3, 4, 5, 6, 7, 8]][rank]);
    })
}

fn a_captured_layer_replays_with_new_choices(suite: &Suite) -> Outcome {
    Client::on_two_ranks(suite, |Client { communicator, rank, stream, .. }, calls| {
        // SAFETY: the slices are used on one stream. A capture cannot wait for cudarc's events.
        unsafe { stream.context().disable_event_tracking() };
        let experts = communicator.experts::<f32>(ExpertShape::new(2, 1, 1, 1)).unwrap();
        let floats = |values: &[f32]| stream.clone_htod(values).unwrap();
        let (token, weight) = (floats(&[1.0 + *rank as f32]), floats(&[10.0]));
        let (mut rows, mut output) = (floats(&[0.0; 2]), floats(&[0.0]));
        let [mut choice, mut count] = [(); 2].map(|()| stream.alloc_zeros::<i32>(1).unwrap());

        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
        let refusal = calls.dispatch(&experts, &token, &choice, ExpertRows::new(&mut rows, &mut count));
        assert_error(refusal, ErrorKind::InvalidArgument, &["allowing_capture"]);
        // SAFETY: the slices outlive the graph's launches, and are used only between them.
        let capturing = unsafe { calls.allowing_capture() };
        capturing.dispatch(&experts, &token, &choice, ExpertRows::new(&mut rows, &mut count)).unwrap();
        capturing.combine(&experts, &rows, &weight, &mut output).unwrap();
        let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        let graph = stream.end_capture(flags).unwrap().unwrap();

        for (choices, counts, outputs) in
            [([1, 0], [1, 1], [10.0, 20.0]), ([0, 0], [2, 0], [10.0, 20.0]), ([-1, 1], [0, 1], [0.0, 20.0])]
        {
            stream.memcpy_htod(&[choices[*rank]], &mut choice).unwrap();
            graph.launch().unwrap();
            calls.completion().unwrap().wait().unwrap();
            let found = (stream.clone_dtoh(&count).unwrap(), stream.clone_dtoh(&output).unwrap());
            stream.synchronize().unwrap();
            assert_eq!(found, (vec![counts[*rank]], vec![outputs[*rank]]), "choices {choices:?}");
        }
    })
}
