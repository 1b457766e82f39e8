use candle_core::{DType, Error, Module, Tensor, Var};
use weftline::Rank;
use weftline_candle::{AllReduceRmsNorm, Operator, TensorCommunicator};

use crate::{assert_fails, assert_same, on_ranks};

#[test]
fn a_lost_rank_is_named_and_the_others_go_on() {
    on_ranks(|ranks| {
        let ones = Tensor::ones(4, DType::F32, ranks.device())?;
        ranks.to_cpu(&ranks.all_reduce(&ones, Operator::Sum)?)?;
        if ranks.rank() == 1 {
            ranks.communicator().leave();
            return Ok(());
        }
        assert_fails(ranks.all_reduce(&ones, Operator::Sum).and_then(|sum| ranks.to_cpu(&sum)), "rank 1");
        assert_fails(ranks.to_cpu(&ones), "rank 1");
        assert_eq!(ranks.communicator().status().unwrap_err().peer(), Some(Rank(1)));
        #[cfg(feature = "cuda")]
        if let candle_core::Device::Cuda(device) = ranks.device() {
            let stream = device.cuda_stream();
            let end = weftline::cuda::OnStream::new(ranks.communicator(), &stream)
                .and_then(|calls| calls.completion());
            let has_ended = end.unwrap().wait_timeout(std::time::Duration::from_millis(200));
            assert!(!has_ended, "the stream went on past the failed call");
        }

        let rest = ranks.communicator().shrink([Rank(1)]).map_err(Error::wrap)?;
        let rest = TensorCommunicator::on_device(rest, ranks.device())?;
        assert_same(&rest.to_cpu(&rest.all_reduce(&ones, Operator::Sum)?)?, &(ones * 2.0)?)
    });
}

#[test]
fn ranks_that_disagree_get_an_error() {
    on_ranks(|ranks| {
        let mine = Tensor::ones(4 + ranks.rank() / 2, DType::F32, ranks.device())?;
        assert!(ranks.all_reduce(&mine, Operator::Sum).and_then(|sum| ranks.to_cpu(&sum)).is_err());
        assert_eq!(ranks.communicator().status().unwrap_err().kind(), weftline::ErrorKind::Mismatch);
        Ok(())
    });
}

#[test]
fn backward_never_skips_a_collective() {
    on_ranks(|ranks| {
        let variable = Var::ones((3, 2), DType::F32, ranks.device())?;
        let (plain, tracked) = (variable.as_detached_tensor(), (variable.as_tensor() * 1.0)?);
        let norm = AllReduceRmsNorm::new(ranks, plain.get(0)?, 0.0)?;
        let sum = ranks.all_reduce(&tracked, Operator::Sum)?;
        assert_same(&sum, &(&plain * 3.0)?)?;
        for output in [
            sum,
            ranks.all_gather(&tracked, 1)?,
            ranks.reduce_scatter(&tracked, Operator::Sum, 0)?,
            ranks.all_to_all(&tracked, 0)?,
            norm.forward(&tracked)?,
            norm.forward_residual(&plain, &tracked)?.1,
            AllReduceRmsNorm::new(ranks, tracked.get(0)?, 0.0)?.forward(&plain)?,
        ] {
            assert_fails(output.sum_all()?.backward(), "has no gradient");
        }
        assert_fails(ranks.send(&tracked, 0), "detach");
        assert_fails(ranks.reduce(&tracked, Operator::Sum, 0), "detach");
        assert_fails(ranks.gather(&tracked, 0, 0), "detach");
        Ok(())
    });
}
