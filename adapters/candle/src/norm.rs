//! An all-reduce, a residual's addition and an RMSNorm, as one call.

use candle_core::{DType, Error, Module, Result, Storage, Tensor, bail};

use crate::call::{Norm, elements};
use crate::communicator::tensor;
use crate::{TensorCommunicator, cpu, gradient};

const NAME: &str = "all_reduce_rmsnorm";

/// Sums the ranks' partial results and normalises the sum along its last dimension, in one launch:
///
/// ```text
/// residual = sum of the ranks' partial results + residual
/// output   = residual / sqrt(mean(residual²) + epsilon) × (weight + bias)
/// ```
///
/// The type is `f32`, `f16` or `bf16`, and the arithmetic is in `f32`. All ranks must have the same weight and residual,
/// and they get the same bits. As a [`Module`] it has no residual. It is for inference: a `backward` that reaches it
/// is an error.
#[derive(Clone, Debug)]
pub struct AllReduceRmsNorm {
    ranks: TensorCommunicator,
    weight: Tensor,
    epsilon: f32,
    bias: f32,
}

impl AllReduceRmsNorm {
    /// A norm with a weight of one dimension.
    pub fn new(ranks: &TensorCommunicator, weight: Tensor, epsilon: f64) -> Result<Self> {
        ranks.check_device(NAME, &weight)?;
        weight.dims1()?;
        if !matches!(weight.dtype(), DType::F32 | DType::F16 | DType::BF16) {
            bail!("{NAME} takes f32, f16 or bf16, but the weight is {}", weight.dtype().as_str());
        }
        Ok(Self { ranks: ranks.clone(), weight: weight.contiguous()?, epsilon: epsilon as f32, bias: 0.0 })
    }

    /// Adds `bias` to every weight. Gemma's norm has a bias of 1.
    #[must_use]
    pub fn with_bias(self, bias: f64) -> Self {
        Self { bias: bias as f32, ..self }
    }

    /// Returns the output and the new residual. `partial` is this rank's term of the sum, such as that of
    /// [`RowParallelLinear::partial`](crate::RowParallelLinear::partial).
    pub fn forward_residual(&self, partial: &Tensor, residual: &Tensor) -> Result<(Tensor, Tensor)> {
        let (output, residual) = self.run(partial, Some(residual))?;
        Ok((output, residual.expect("a call with a residual returns one")))
    }

    fn run(&self, partial: &Tensor, residual: Option<&Tensor>) -> Result<(Tensor, Option<Tensor>)> {
        let (shape, weight) = (partial.shape(), &self.weight);
        if shape.dims().last() != weight.dims().last() {
            bail!("{NAME} got the shape {shape:?}, but its weight has the shape {:?}", weight.shape());
        }
        if let Some(residual) = residual.filter(|residual| residual.shape() != shape) {
            bail!("{NAME} got the shape {shape:?}, but the residual has the shape {:?}", residual.shape());
        }
        let mut inputs = vec![weight.clone()];
        for input in std::iter::once(partial).chain(residual) {
            self.ranks.check_device(NAME, input)?;
            if input.dtype() != weight.dtype() {
                return Err(Error::DTypeMismatchBinaryOp {
                    lhs: input.dtype(),
                    rhs: weight.dtype(),
                    op: NAME,
                }
                .bt());
            }
            inputs.push(input.contiguous()?);
        }
        let (output, residual) = match self.ranks.device() {
            #[cfg(feature = "cuda")]
            candle_core::Device::Cuda(_) => self.call(&inputs, crate::cuda::norm, |storage| match storage {
                Storage::Cuda(storage) => Some(storage),
                _ => None,
            }),
            _ => self.call(&inputs, cpu::norm, |storage| match storage {
                Storage::Cpu(storage) => Some(storage),
                _ => None,
            }),
        }?;
        let finish = |storage| gradient::refused(NAME, tensor(storage, shape.clone()), &inputs);
        Ok((finish(output)?, residual.map(finish).transpose()?))
    }

    /// Calls one device's `norm` on `inputs`: the weight, the partial result, and perhaps the residual.
    fn call<S, R>(
        &self,
        inputs: &[Tensor],
        norm: fn(&weftline::Communicator, Norm<'_, S>) -> Result<R>,
        on_device: fn(&Storage) -> Option<&S>,
    ) -> Result<R> {
        let held = Vec::from_iter(inputs.iter().map(Tensor::storage_and_layout));
        let operand = |index: usize| -> Result<_> {
            let (storage, layout) = &held[index];
            Ok((on_device(storage).expect("the devices were checked"), elements(layout)?))
        };
        let (weight, partial, residual) =
            (operand(0)?, operand(1)?, (held.len() > 2).then(|| operand(2)).transpose()?);
        norm(
            self.ranks.communicator(),
            Norm { partial, residual, weight, epsilon: self.epsilon, bias: self.bias },
        )
    }
}

impl Module for AllReduceRmsNorm {
    fn forward(&self, partial: &Tensor) -> Result<Tensor> {
        Ok(self.run(partial, None)?.0)
    }
}
