//! Runs each test on three ranks, against what candle computes in one place.
//!
//! The ranks are threads on the CPU. With the `cuda` feature and a launcher, they are its processes, on their GPUs:
//!
//! ```sh
//! weftline run -n 3 -- target/debug/deps/ranks-HASH --test-threads 1
//! ```

mod checkpoints;
mod collectives;
#[cfg(feature = "cuda")]
mod cuda;
mod failures;
mod layers;
mod model;

use std::sync::LazyLock;
use std::time::Duration;

use candle_core::{DType, Device, Result, Shape, Tensor};
use weftline::{Builder, Communicator, Launch};
use weftline_candle::TensorCommunicator;

const RANKS: usize = 3;

fn builder() -> Builder {
    weftline_candle::builder().timeout(Duration::from_secs(60))
}

/// Runs `test` on each rank of a new communicator.
fn on_ranks(test: impl Fn(&TensorCommunicator) -> Result<()> + Sync) {
    static JOB: LazyLock<TensorCommunicator> = LazyLock::new(|| {
        let job = TensorCommunicator::new(builder().backend("cuda").connect_from_env().unwrap()).unwrap();
        assert!(job.size() == RANKS && job.device().is_cuda(), "the tests need {RANKS} ranks on GPUs");
        job
    });
    if cfg!(feature = "cuda") && Launch::from_env().unwrap().is_some() {
        let communicator = JOB.communicator().split(Some(0), 0).unwrap().unwrap();
        return test(&TensorCommunicator::on_device(communicator, JOB.device()).unwrap()).unwrap();
    }
    on_threads(RANKS, test);
}

fn on_threads(size: usize, test: impl Fn(&TensorCommunicator) -> Result<()> + Sync) {
    let run = |communicator: Communicator| test(&TensorCommunicator::new(communicator).unwrap()).unwrap();
    std::thread::scope(|scope| {
        for communicator in builder().backend("host").connect_all(size).unwrap() {
            scope.spawn(|| run(communicator));
        }
    });
}

/// Values between -1 and 1, on the CPU, that depend only on the seed.
fn noise(seed: usize, shape: impl Into<Shape>) -> Result<Tensor> {
    let shape = shape.into();
    let value = |index: usize| (((index + 7 * seed).pow(2) % 10_007 + seed) as f32).sin();
    Tensor::from_vec((0..shape.elem_count()).map(value).collect(), shape, &Device::Cpu)
}

fn values(tensor: &Tensor) -> Result<Vec<f32>> {
    tensor.to_device(&Device::Cpu)?.to_dtype(DType::F32)?.flatten_all()?.to_vec1()
}

#[track_caller]
fn assert_near(found: &Tensor, expected: &Tensor, tolerance: f32) -> Result<()> {
    assert_eq!((found.shape(), found.dtype()), (expected.shape(), expected.dtype()));
    let (found, expected) = (values(found)?, values(expected)?);
    let is_near = found.iter().zip(&expected).all(|(found, expected)| (found - expected).abs() <= tolerance);
    assert!(is_near, "found {found:?}, but expected {expected:?}");
    Ok(())
}

#[track_caller]
fn assert_same(found: &Tensor, expected: &Tensor) -> Result<()> {
    assert_near(found, expected, 0.0)
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T>, words: &str) {
    let message = outcome.err().expect("the call succeeded").to_string();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}
