//! What holds only for calls that are queued on a stream.

use std::time::Duration;

use candle_core::{DType, Device, DeviceLocation, Result, Tensor};
use weftline_candle::{Operator, TensorCommunicator};

use crate::{assert_fails, assert_same, on_ranks};

/// Runs `test` on each rank, with the number of its GPU.
fn on_gpus(test: impl Fn(&TensorCommunicator, usize) -> Result<()> + Sync) {
    on_ranks(|ranks| match ranks.device().location() {
        DeviceLocation::Cuda { gpu_id } => test(ranks, gpu_id),
        _ => {
            eprintln!("skipped, since the ranks are on GPUs only under a launcher");
            Ok(())
        }
    });
}

#[test]
fn a_call_returns_before_the_peers_have_made_it() {
    on_gpus(|ranks, _| {
        let ones = Tensor::ones(1000, DType::F32, ranks.device())?;
        ranks.to_cpu(&ranks.all_reduce(&ones, Operator::Sum)?)?;
        // The ranks meet on the host, so that none is still waiting for that call when rank 0 aborts.
        let meeting = ranks.communicator().split(None, 0);
        if ranks.rank() == 0 {
            meeting.unwrap();
            let sum = ranks.all_gather(&ranks.all_reduce(&ones, Operator::Sum)?, 0)?;
            ranks.communicator().abort();
            assert_fails(ranks.to_cpu(&sum), "abort");
        }
        while ranks.communicator().status().is_ok() {
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    });
}

#[test]
fn calls_keep_their_order_with_kernels_on_the_default_stream() {
    on_gpus(|others, gpu| {
        let ranks = TensorCommunicator::on_device(others.communicator().clone(), &Device::new_cuda(gpu)?)?;
        let mut value = Tensor::zeros(1 << 20, DType::F32, ranks.device())?;
        assert_fails(others.all_reduce(&value, Operator::Sum), "make it on `device()`");
        // Each input is freed while its call is still queued.
        for _ in 0..100 {
            value = ranks.all_reduce(&(value + ranks.rank() as f64)?, Operator::Average)?;
        }
        assert_same(&ranks.to_cpu(&value)?, &Tensor::full(100_f32, 1 << 20, &Device::Cpu)?)
    });
}
